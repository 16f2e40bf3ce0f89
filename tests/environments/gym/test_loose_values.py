"""What real environments return, though their spaces and Gymnasium's API ask for something else."""

import gc
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces, wrappers
from gymnasium.vector import AutoresetMode, SyncVectorEnv, VectorWrapper

import alfcore
from alfcore import AlgStep, make_env, nest
from alfcore.algorithms import DQN, SAC, Algorithm
from alfcore.environments import OpenSpiel, to_gymnasium
from alfcore.specs import TensorSpec
from alfcore.training import Collector
from tests.toys import Counter, Echo, build, small_ppo, trained


class Script(Counter):
    """Shows `values` in turn, and ends on the last."""

    def __init__(self, space, values, **options):
        super().__init__(len(values) - 1, **options)
        self.observation_space, self.values = space, values

    def observe(self):
        return self.values[self.count]


def play(source, steps, **options):
    with make_env(source, **options) as env:
        action = torch.zeros(env.batch_size, dtype=torch.int64)
        return nest.index(nest.stack([env.step(action) for _ in range(steps)]), (slice(None), 0))


def vector(factory, mode=AutoresetMode.SAME_STEP):
    return VectorWrapper(SyncVectorEnv([factory], autoreset_mode=mode))


@pytest.mark.parametrize(
    ("space", "value", "expected"),
    [
        (spaces.Box(0, 9, (1,)), 3, [3]),
        (spaces.Discrete(9), np.array([3]), 3),
        (spaces.Box(0, 9, (2,)), [[1], [2]], [1, 2]),
        (spaces.Box(0, 9, (2, 2, 1), np.uint8), np.eye(2), [[[1], [0]], [[0], [1]]]),
    ],
)
def test_axes_of_length_one_are_added_and_dropped(space, value, expected):
    env = make_env(Script(space, [value] * 2))
    assert env.reset().observation[0].tolist() == expected
    assert alfcore.Policy(small_ppo(env))(value) in (0, 1)


def test_other_axes_are_never_rearranged():
    with pytest.raises(ValueError, match=r"shape \(3, 2\), but its space has \(2, 3\)"):
        make_env(Script(spaces.Box(0, 9, (2, 3)), [np.zeros((3, 2))] * 2)).reset()


@pytest.mark.parametrize("options", [{}, {"mask_from_info": True}])
def test_an_integer_box_is_clipped_with_one_warning_and_the_policy_agrees(options):
    values = [[1, 1], [9, 1], [-4, 2], [3, 3]]
    info = lambda _: {"action_mask": [1, 1]} if options else {}  # noqa: E731
    make = partial(Script, spaces.Box(0, 5, (2,), np.int32), values, info=info)
    with pytest.warns(UserWarning, match="holds 9.*widen the Box") as caught:
        seen = nest.flatten(play(make, 4, **options).observation)[-1]
    assert (seen.tolist(), len(caught)) == ([[1, 1], [5, 1], [0, 2], [3, 3]], 1)
    with pytest.warns(UserWarning, match="widen the Box"):
        assert alfcore.Policy(small_ppo(make_env(make, **options)))([9, 1], info(0)) in (0, 1)


def test_categories_are_never_clipped():
    with pytest.raises(ValueError, match="observation holds 9"):
        play(Script(spaces.MultiDiscrete([6]), [[1], [9], [1]]), 2)


@pytest.mark.parametrize(
    ("space", "last"),
    [
        (spaces.Box(0, 9, (1,)), [np.nan]),
        (spaces.Box(0, 9, (1,)), None),
        (spaces.Box(0, 9, (1,)), []),
        (spaces.Box(-np.inf, np.inf, (1,), np.int64), [0.5]),
        (spaces.Discrete(9), -1),
    ],
)
def test_only_a_terminal_observation_may_be_unusable(space, last):
    make = partial(Script, space, [1, 2, last])
    assert play(make, 4).observation.flatten().tolist() == [1, 2, 2, 1]
    with pytest.raises(ValueError, match="step 2 of its episode: observation"):
        play(make(terminated=False, truncated=True), 4)


def test_replay_learns_past_a_terminal_observation_that_is_missing():
    make = partial(Script, spaces.Dict(x=spaces.Box(0, 9, (1,))), [{"x": 1}, {"x": 2}, None])
    run = trained(make, partial(build, DQN, warmup_steps=8, batch_size=4, hidden_sizes=[8]), 32)
    assert run.learner.updates
    assert all(weight.isfinite().all() for weight in run.algorithm.parameters())


@pytest.mark.parametrize("name", ["terminated", "truncated"])
@pytest.mark.parametrize("flag", ["False", np.nan, {}, {"lives": 2}, [True, False]])
def test_a_flag_that_is_no_truth_value_is_refused(name, flag):
    with pytest.raises(ValueError, match=f"step 2 of its episode: {name} is .*True or False"):
        play(Counter(**{name: flag}), 3)


@pytest.mark.parametrize(
    ("flag", "step_type"), [(1, 2), (0.0, 1), (None, 1), ([False], 1), (torch.ones(1), 2)]
)
def test_a_flag_may_be_any_one_number(flag, step_type):
    assert play(Counter(terminated=flag), 3).step_type[-1] == step_type


class Maskable(Counter):
    def action_masks(self):
        return [self.count % 2, 1 - self.count % 2]


INFO_MASK = partial(Counter, info=lambda _: {"action_mask": [1, 0]})


@pytest.mark.parametrize(
    ("source", "workers"),
    [(Maskable, 0), (Maskable, 2), (INFO_MASK, 0), (INFO_MASK, 2), (partial(vector, Maskable), 0)],
)
def test_a_mask_that_goes_unused_gets_one_warning(source, workers):
    with pytest.warns(UserWarning, match="is not used.*mask_from_info=True") as caught:
        play(source, 5, num_envs=workers or 1, workers=workers)
    assert len(caught) == 1


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("workers", [0, 1])
def test_the_mask_method_is_obeyed_on_request(workers):
    with make_env(Maskable, workers=workers, mask_from_info=True, max_episode_steps=9) as env:
        actions = Collector(small_ppo(env), env).collect(12).action
    assert actions[:12].reshape(4, 3)[:, :2].tolist() == [[1, 0]] * 4


@pytest.mark.parametrize("workers", [0, 1])
def test_the_score_under_a_reward_wrapper_is_reported(workers):
    halve = partial(wrappers.TransformReward, func=lambda reward: reward / 2)
    options = {"wrappers": [wrappers.RecordEpisodeStatistics, halve], "workers": workers}
    run = trained(Counter, steps=16, env_options=options, eval_every=16)
    for part in ("episode", "eval"):
        assert (run.metrics[f"{part}/return"], run.metrics[f"{part}/score"]) == (1, 2)
    assert "score 2.00" in str(alfcore.evaluate(run.algorithm, make_env(Counter, **options)))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_last_step_has_a_vector_wrappers_info_and_none_of_the_next_episode(mode):
    counter = partial(Counter, info=lambda count: {"level": 7} if count < 2 else {})
    source = wrappers.vector.RecordEpisodeStatistics(vector(counter, mode))
    info = play(source, 3, info_keys=["episode.r", "level"]).env_info
    assert (info["episode.r"].tolist(), info["level"].tolist()) == ([0, 0, 2], [0, 7, 0])


def test_a_missing_final_observation_is_named():
    class Forgetful(VectorWrapper):
        def step(self, actions):
            return *self.env.step(actions)[:4], {}

    with pytest.raises(ValueError, match='lacks "final_obs".*NEXT_STEP'):
        play(Forgetful(vector(Counter)), 3)


def test_a_vector_env_that_is_unpacked_stays_alive():
    freed = []
    kept = SyncVectorEnv([Counter])
    kept.witness = type("Witness", (), {"__del__": lambda _: freed.append(True)})()
    env = make_env(kept)
    del kept
    gc.collect()
    assert (env.batch_size, freed) == (1, [])


def test_a_bool_box_is_an_action_like_any_other():
    make = partial(Echo, spaces.Box(-1, 1, (2,)), spaces.Box(0, 1, (2,), bool))
    sac = partial(build, SAC, warmup_steps=8, batch_size=4, hidden_sizes=[8])
    assert trained(make, sac, 16).learner.updates


def pettingzoo_env():
    return pytest.importorskip("pettingzoo").ParallelEnv()


@pytest.mark.parametrize(
    ("source", "kwargs", "message"),
    [
        (partial(Echo, spaces.Discrete(2), spaces.Dict()), {}, "The action is empty"),
        (partial(Echo, spaces.Dict({"": spaces.Discrete(2)}), spaces.Discrete(2)), {}, "key ''"),
        (pettingzoo_env, {}, "must list its agents as possible_agents"),
        (type("Plain", (), {"step": None}), {}, "Derive its class from gymnasium.Env"),
        (gymnasium.Env, {}, "has no observation_space"),
        ("FrozenLake-v1", {"map_name": "5x5"}, r"building FrozenLake-v1\(map_name='5x5'\)"),
        (Counter, {"info": "none"}, r"The environment is Counter\(info='none'\)"),
    ],
)
def test_an_environment_that_cannot_run_is_named_with_the_cause(source, kwargs, message):
    with pytest.raises((KeyError, TypeError, ValueError), match=message):
        play(source, 2, env_kwargs=kwargs)


class Painter(Counter):
    metadata = {"render_modes": ["rgb_array"], "render_fps": 5}  # noqa: RUF012
    render_mode = "rgb_array"

    def render(self):
        return np.full((2, 2, 3), self.np_random_seed, np.uint8)


@pytest.mark.parametrize("workers", [0, 2])
def test_to_gymnasium_renders_every_row_and_closes(workers):
    env = to_gymnasium(make_env(Painter, 3, seed=4, workers=workers))
    env.reset()
    assert [frame.max() for frame in env.render()] == [4, 5, 6]
    assert (env.render_mode, env.metadata["render_fps"]) == ("rgb_array", 5)
    env.close()
    assert env.closed


@pytest.mark.parametrize("source", [Painter, "alfcore/TicTacToe"])
def test_gymnasiums_rendering_wrappers_take_our_environments(source):
    env = wrappers.RenderCollection(to_gymnasium(make_env(source, seed=0)))
    env.reset()
    assert [frame.ndim for frame in env.render()] == [3]


class Parrot(Algorithm):
    """Its action is the reward that it has just seen."""

    def rollout_step(self, time_step, state):
        return AlgStep(time_step.reward[:, None])


def test_a_policy_shows_the_reward_from_the_second_step_on():
    policy = alfcore.Policy(Parrot(TensorSpec(1), TensorSpec(1)))
    assert [policy([0], reward=reward).item() for reward in (5, 2, np.ones(1))] == [0, 2, 1]
    with pytest.raises(ValueError, match="reward must be finite"):
        policy([0], reward=None)


def test_a_policy_recognises_the_whole_result_of_reset_and_step():
    raw, policy = Counter(), alfcore.Policy(small_ppo(make_env(Counter)))
    with pytest.raises(ValueError, match="observation, info = env.reset"):
        policy(raw.reset())
    with pytest.raises(ValueError, match="result of step"):
        policy(raw.step(0))


def test_an_open_spiel_game_may_be_cut_short_to_keep_its_state_small():
    spec = OpenSpiel("chess", max_moves=300).observation_spec
    assert spec["planner_state"].shape == (300,)
