import gymnasium
import minari
import numpy as np
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import alfcore
from alfcore import nest
from alfcore.data import Dataset
from alfcore.specs import encode_text
from tests.toys import small_ppo

pytestmark = pytest.mark.filterwarnings("ignore:.* is (set to )?None")

OBSERVATION = spaces.Dict(
    camera=spaces.Box(0, 255, (32, 32, 3), np.uint8),
    arm=spaces.Tuple([spaces.Box(-0.1, 0.1, (2,), np.float64), spaces.Discrete(3, start=-1)]),
)
ACTION = spaces.Dict(grip=spaces.MultiBinary(2), move=spaces.Box(-0.1, 0.1, (1,), np.float64))
FIELDS = "observations", "actions", "rewards", "terminations", "truncations", "infos"


@pytest.fixture(autouse=True)
def _local(monkeypatch, tmp_path):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


def written(observation_space=OBSERVATION, infos=lambda n: {"depth": {"z": np.arange(n) / 3}}):
    def draws(space, count):
        space.seed(count)
        each = [space.sample() for _ in range(count)]
        return nest.map_structure(lambda *x: list(x) if type(x[0]) is str else np.stack(x), *each)

    buffers = [
        EpisodeBuffer(
            seed=steps,
            options={"level": steps},
            observations=draws(observation_space, steps + 1),
            actions=draws(ACTION, steps),
            rewards=np.arange(steps),
            terminations=[False] * (steps - 1) + [terminated],
            truncations=[False] * (steps - 1) + [truncated],
            infos=infos(steps + 1),
        )
        for steps, terminated, truncated in [(3, True, False), (1, False, True), (4, True, True)]
    ]
    return minari.create_dataset_from_buffers(
        "lab/first-v0",
        buffers,
        observation_space=observation_space,
        action_space=ACTION,
        author="A lab",
        jpeg_encoding=False,
    )


def test_a_nested_dataset_round_trips_exactly_through_our_files(tmp_path):
    original = written()
    original.storage.update_episode_metadata([{"task": "lift", "rewards_sum": 0.5}] * 3)
    Dataset.from_minari("lab/first-v0", tmp_path / "ours")
    copy = Dataset.load(tmp_path / "ours").to_minari("lab/second-v0")
    assert (copy.observation_space, copy.action_space) == (OBSERVATION, ACTION)
    for one, other in zip(original, copy, strict=True):
        for name in FIELDS:
            pair = getattr(one, name), getattr(other, name)
            nest.map_structure(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), *pair)
    notes = [list(d.storage.get_episode_metadata(range(3))) for d in (original, copy)]
    assert notes[0] == notes[1]
    assert copy.storage.metadata["author"] == {"A lab"}
    [batch] = Dataset.load("minari:lab/second-v0").batches(3, None, shuffle=False)
    assert batch.time_step.discount[-1].tolist() == [0, 1, 0]
    with pytest.raises(FileExistsError, match="already"):
        Dataset.from_minari(original).to_minari("lab/second-v0")
    assert len(minari.load_dataset("lab/second-v0")) == 3


def test_text_is_encoded_and_what_has_no_tensor_form_is_refused_until_it_is_dropped_by_name():
    source = written(
        spaces.Dict(x=spaces.Discrete(2), mission=spaces.Text(5)), lambda n: {"word": ["a"] * n}
    )
    observations = Dataset.from_minari(source, drop=["infos"])[0].observations
    missions = source[0].observations["mission"]
    np.testing.assert_array_equal(observations["mission"], list(map(encode_text, missions)))
    with pytest.raises(ValueError, match=r'(?s)Episode 0 .*infos.word.*drop=\["infos"\]'):
        Dataset.from_minari(source, drop=["observations.mission"])
    data = Dataset.from_minari(source, drop=["observations.mission", "infos"])
    assert data.to_minari("lab/second-v0").observation_space == spaces.Dict(x=spaces.Discrete(2))


def test_recorded_episodes_replay_in_gymnasium():
    env = alfcore.make_env("CartPole-v1")
    alfcore.record(small_ppo(env), env, 1, "minari:lab/pole-v0", seed=5)
    [episode], plain = minari.load_dataset("lab/pole-v0"), gymnasium.make("CartPole-v1")
    seen = [plain.reset(seed=5)[0], *(plain.step(action)[0] for action in episode.actions)]
    np.testing.assert_array_equal(episode.observations, seen)
    assert episode.terminations[-1]


def test_text_in_metadata_and_the_end_of_a_cut_episode_come_back():
    note = {"options": {"goals": ["door", "lamp"]}}
    episode = alfcore.data.Episode([0.0, 1.0, 2.0], [0.0, 0.0], [1, 1], metadata=note)
    box, people = spaces.Box(0, 2, ()), {"author": "Grace", "author_email": "g@example.com"}
    theirs = Dataset.from_episodes([episode], box, box, metadata=people).to_minari("lab/cut-v0")
    assert [theirs.storage.metadata[key] for key in people] == [{"Grace"}, {"g@example.com"}]
    [back] = Dataset.from_minari(theirs)
    assert (back.metadata["options"], back.truncations.tolist()) == (note["options"], [False, True])


def test_minari_recovers_the_environment_of_a_recording():
    env = alfcore.make_env("Pendulum-v1", seed=0, env_kwargs={"g": 3.0}, max_episode_steps=4)
    alfcore.record(small_ppo(env), env, 1, "minari:lab/moon-v0")
    recovered = minari.load_dataset("lab/moon-v0").recover_environment()
    assert (recovered.unwrapped.g, recovered.spec.max_episode_steps) == (3.0, 4)
