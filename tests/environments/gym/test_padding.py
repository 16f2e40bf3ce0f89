"""Sequence and Graph observations, from the environment to a saved policy."""

import json
import warnings
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.spaces import GraphInstance

import alfcore
from alfcore import cli, nest, testing
from alfcore.algorithms import A2C, BC, DQN, MBPO, PPO, VAE, Agent, MuZero, UnsupportedSpecError
from alfcore.data import Dataset, Episode
from alfcore.specs import (
    PaddedGraph,
    PaddedSet,
    PointerSpec,
    TensorSpec,
    pad_to_spec,
    sample_from_spec,
    spec_from_json,
    spec_to_json,
    validate,
)
from alfcore.training.running import health
from tests.toys import Echo, build

NUMBER, KIND = spaces.Box(1, 9, (1,)), spaces.Discrete(3, start=1)
SET, GRAPH = spaces.Sequence(NUMBER), spaces.Graph(NUMBER, KIND)
NODES = np.array([[1.0], [2.0], [3.0]])


class Shows(gymnasium.Env):
    def __init__(self, space, value, action_space=None):
        self.observation_space, self.value = space, value
        self.action_space = action_space or spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return self.value, {"action_mask": [0, 1, 1, 1]} if self.action_space.shape == () else {}


class Largest(gymnasium.Env):
    """Pays for pointing at the largest number of a ring."""

    observation_space = spaces.Dict(ring=spaces.Graph(spaces.Box(0, 1, (1,)), None))
    action_space = spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        reward = float(self.numbers[action, 0] == self.numbers.max())
        return self.observe(), reward, True, False, {}

    def observe(self):
        self.numbers = self.np_random.random((self.np_random.integers(2, 5), 1), np.float32)
        places = np.arange(len(self.numbers))
        return {
            "ring": GraphInstance(self.numbers, None, np.stack([places, np.roll(places, 1)], 1))
        }


largest = partial(alfcore.make_env, Largest, pad_to=5, points_to="ring")


def first_observation(space, value, **options):
    env = alfcore.make_env(Shows(space, value, spaces.Box(0, 1)), **options)
    validate(observation := env.reset().observation, env.observation_spec())
    return nest.map_structure(lambda leaf: leaf[0].tolist(), observation)


@pytest.mark.parametrize(
    ("item", "value", "expected"),
    [
        (KIND, (2, 3), [2, 3, 1]),
        (KIND, np.array([2, 3]), [2, 3, 1]),
        (spaces.Dict(a=KIND), ({"a": 2}, {"a": 3}), {"a": [2, 3, 1]}),
        (spaces.Dict(a=KIND), {"a": np.array([2, 3])}, {"a": [2, 3, 1]}),
        (spaces.Tuple([KIND, KIND]), ((2, 3), (1, 2)), ([2, 1, 1], [3, 2, 1])),
        (spaces.Tuple([KIND, KIND]), (np.array([2, 3]), np.array([1, 2])), ([2, 3, 1], [1, 2, 1])),
    ],
)
def test_a_sequence_is_padded_whether_or_not_it_is_stacked(item, value, expected):
    seen = first_observation(spaces.Sequence(item), value, pad_to=3)
    assert seen == PaddedSet(expected, [True, True, False])


def test_each_space_has_its_own_limit_and_may_be_empty():
    space = spaces.Dict(jobs=SET, map=GRAPH, plain=spaces.Graph(NUMBER, None))
    value = {"jobs": (), "map": GraphInstance(NODES, np.array([3]), np.array([[2, 0]]))}
    value["plain"] = GraphInstance(NODES[:1], None, None)
    limits = {"jobs": 1, "map": 4, "map.edges": 2, "plain": 1}
    assert first_observation(space, value, pad_to=limits) == {
        "jobs": ([[1]], [False]),
        "map": ([[1], [2], [3], [1]], [3, 1], [[2, 0], [0, 0]], [1, 1, 1, 0], [1, 0]),
        "plain": ([[1]], (), [[0, 0]], [True], [False]),
    }
    assert len(first_observation(space, value, pad_to=32)["map"].edge_mask) == 8 * 32


def test_the_leaves_of_an_item_can_be_text_or_be_dropped():
    space = spaces.Sequence(spaces.Dict(name=spaces.Text(5), age=KIND))
    seen = first_observation(space, ({"name": "ab", "age": 2},), pad_to=2, drop=["items.age"])
    assert seen.items == {"name": [alfcore.specs.encode_text("ab").tolist(), [0] * 128]}


@pytest.mark.parametrize(
    ("space", "value", "pad_to", "message"),
    [
        (
            SET,
            tuple(NODES),
            2,
            "step 0 .* observation has 3 items, but the limit is 2. Raise pad_to",
        ),
        (GRAPH, GraphInstance(NODES, None, None), 2, "has 3 nodes, but the limit is 2"),
        (
            GRAPH,
            GraphInstance(NODES, [1, 1], [[0, 1]] * 2),
            {"observation": 3, "edges": 1},
            "has 2 edges, but the limit is 1",
        ),
        (GRAPH, GraphInstance(NODES, [1], [[0, 3]]), 4, "an edge at node 3, but only 3 nodes"),
        (GRAPH, GraphInstance(NODES, None, [[0, 1]]), 4, "has 0 edges, but 1 edge_links"),
        (GRAPH, NODES, 4, "must be a GraphInstance"),
        (SET, 1.0, 4, "must be a sequence of items"),
        (SET, ([1, 2],), 4, r"has shape \(2,\), not \(1,\)"),
        (SET, ([np.nan],), 4, "observation.items holds nan"),
        (spaces.Sequence(KIND), (1.5,), 4, "holds 1.5, which is no int64"),
        (spaces.Sequence(KIND), (4,), 4, "observation.items holds 4"),
        (SET, (), None, "Sequence space at 'observation' needs a limit.* pad_to=32"),
        (SET, (), {"observation": 2, "edges": 2}, "limit for 'edges', but the paths to pad are"),
        (SET, (), {"observation": 0}, "must be a whole number of at least 1"),
        (NUMBER, [1], 4, "pad_to is set, but the observation has no Sequence or Graph"),
        (spaces.Sequence(SET), (), 4, "Sequence space at 'items' has no tensor form"),
    ],
)
def test_what_does_not_fit_is_refused_by_name(space, value, pad_to, message):
    with pytest.raises((ValueError, TypeError), match=message):
        first_observation(space, value, pad_to=pad_to)


def test_a_pointer_is_declared_checked_and_masked():
    make = partial(Shows, SET, tuple(NODES), spaces.Discrete(4))
    pointing = partial(alfcore.make_env, mask_from_info=True, points_to="observation")
    env = pointing(make, pad_to=4)
    masks = alfcore.specs.ActionMasks(env.observation_spec(), env.action_spec())
    assert masks(env.reset().observation)[0].tolist() == [[False, True, True, False]]
    with pytest.raises(ValueError, match="action has 4 choices, but 'observation' is padded to 5"):
        pointing(make, pad_to=5)
    with pytest.raises(ValueError, match=r"'jobs', but .* are \['observation'\]"):
        pointing(make, pad_to=4, points_to="jobs")
    with pytest.raises(ValueError, match="has no item that is allowed"):
        pointing(Shows(SET, (), spaces.Discrete(4)), pad_to=4).reset()
    with pytest.warns(UserWarning, match="pass points_to='observation'"):
        alfcore.make_env(make, pad_to=4)


def test_specs_survive_json_and_their_samples_are_graphs():
    spec = PaddedGraph.spec({"x": TensorSpec(2)}, (), 4, 6), PaddedSet.spec(TensorSpec(1), 2)
    read = spec_from_json(spec_to_json((spec, PointerSpec("0", 4))))
    assert read == (spec, PointerSpec("0", 4))
    assert list(map(type, read[0])) == [PaddedGraph, PaddedSet]
    graphs, _ = sample_from_spec(spec, 100, torch.Generator().manual_seed(0))
    sizes = graphs.node_mask.sum(1)
    assert set(sizes.tolist()) == {1, 2, 3, 4}
    assert (graphs.edge_links < sizes[:, None, None]).all()
    with pytest.raises(ValueError, match="items needs a boolean mask as long as"):
        PPO(PaddedSet(TensorSpec((3, 2)), TensorSpec(4, torch.bool)), TensorSpec(1))


def test_workers_and_vector_environments_give_the_same_steps():
    space = spaces.Dict(jobs=spaces.Sequence(spaces.Dict(kind=KIND), stack=True), map=GRAPH)
    make = partial(Echo, space, spaces.Discrete(2))
    vector = gymnasium.vector.SyncVectorEnv([make] * 2)
    envs = [(make, 2, 0), (make, 2, 1), (gymnasium.wrappers.vector.ClipReward(vector, -9, 9), 1, 0)]
    seen = []
    for source, count, workers in envs:
        with alfcore.make_env(source, count, 0, workers=workers, pad_to=40) as env:
            steps = [env.reset(), *(env.step(torch.zeros(2, dtype=torch.int64)) for _ in range(7))]
            seen.append([step.observation for step in steps])
    torch.testing.assert_close(seen[1:], [seen[0]] * 2)
    testing.check_environment(Largest, 10, pad_to=5, points_to="ring")


def test_dqn_learns_to_point_and_its_saved_policy_takes_raw_graphs(tmp_path):
    agent = build(DQN, env := largest(8, 0), warmup_steps=200, batch_size=32, hidden_sizes=[32])
    alfcore.train(agent, env, 1500, run_dir=tmp_path, compile=False, progress=False)
    policy, world = alfcore.load_policy(tmp_path), Largest()
    assert np.mean([world.step(policy(world.reset(seed=s)[0]))[1] for s in range(100)]) > 0.85
    with pytest.raises(ValueError, match="observation.ring has 6 nodes, but the limit is 5"):
        policy({"ring": GraphInstance(np.zeros((6, 1)), None, None)})


def test_a_graph_whose_shape_never_changes_draws_no_warning(monkeypatch):
    class Fixed(Largest):
        def observe(self):
            self.numbers = self.np_random.random((3, 1), np.float32)
            return {"ring": GraphInstance(self.numbers, None, np.array([[0, 1]]))}

    monkeypatch.setattr(health, "_EVIDENCE", 20)
    env = alfcore.make_env(Fixed, 8, 0, pad_to=5, points_to="ring")
    with warnings.catch_warnings(action="error", category=health.HealthWarning):
        alfcore.train(build(A2C, env), env, 100, compile=False, progress=False)


def test_an_exported_policy_takes_what_pad_to_spec_gives(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    agent, world = build(PPO, largest()), Largest()
    names, _ = alfcore.export(agent, tmp_path / "policy.onnx")
    session = runtime.InferenceSession(tmp_path / "policy.onnx")
    for seed in range(10):
        raw, _ = world.reset(seed=seed)
        padded = nest.flatten_with_path({"observation": pad_to_spec(raw, agent.observation_spec)})
        [action] = session.run(None, {name: x[None] for name, x in padded if name in names})
        assert action[0] == alfcore.Policy(agent)(raw)


def test_the_command_saves_the_limit_and_resumes(tmp_path, capsys):
    flags = ["--pad-to", "5", "--points-to", "ring", "--num-envs", "2", "--compile", "false"]
    flags += ["--run-dir", str(tmp_path), "--eval-episodes", "1", "--unroll-length", "8"]
    assert cli.main(["train", "a2c", f"{__name__}:Largest", "--steps", "16", *flags]) == 0
    assert cli.main(["resume", str(tmp_path), "--steps", "32", "--allow-import"]) == 0
    capsys.readouterr()
    assert cli.main(["eval", str(tmp_path), "--episodes", "2", "--json", "--allow-import"]) == 0
    assert 0 <= json.loads(capsys.readouterr().out)["mean_return"] <= 1


def test_a_dataset_takes_raw_values_and_keeps_them(tmp_path):
    specs = PaddedSet.spec(TensorSpec(()), 3), PointerSpec("observation", 3)
    seen = [(1.0, 2.0), (2.0,), ()]
    Dataset.from_episodes([Episode(seen, [1, 0], [0, 1])], *specs, tmp_path)
    steps = {"actions": [1, 0], "rewards": [0, 1], "terminations": [0, 1], "truncations": [0, 0]}
    made = Dataset.from_transitions(
        *specs, observations=seen[:2], next_observations=seen[1:], **steps
    )
    for data in (Dataset.load(tmp_path), made):
        items, mask = next(data.batches(1, None)).time_step.observation
        assert items[:, 0].tolist() == [[1, 2, 0], [2, 0, 0], [0, 0, 0]]
        assert mask.sum(-1).flatten().tolist() == [2, 1, 0]
    with pytest.raises(ValueError, match="holds 1 at step 1, which is not an item"):
        Dataset.from_episodes([Episode(seen, [1, 1], [0, 1])], *specs)
    with pytest.raises(ValueError, match=r"observations\[1\] has 4 items, but the limit is 3"):
        Dataset.from_episodes([Episode([(), (1, 2, 3, 4)], [0], [0])], *specs)


def test_recorded_graphs_train_offline(tmp_path):
    alfcore.record(build(PPO, env := largest(2, 0)), env, episodes=4, out=tmp_path)
    data = Dataset.load(tmp_path)
    run = alfcore.train(build(BC, env, batch_size=4), data=data, steps=2, progress=False)
    assert run.learner.updates >= 2


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (MBPO, "A learned world model predicts .* observation.ring is a set or a graph"),
        (partial(Agent, representation=VAE), "A decoder predicts"),
        (MuZero, "action is a position in 'ring'"),
    ],
)
def test_a_method_that_needs_an_order_refuses_at_construction(make, message):
    with pytest.raises(UnsupportedSpecError, match=message):
        build(make, largest())
