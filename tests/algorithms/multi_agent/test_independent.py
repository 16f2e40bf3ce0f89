"""Single-agent algorithms on the specs of several agents."""

from functools import partial

import numpy as np
import pytest
import torch

import alfcore
from alfcore import testing
from alfcore.algorithms import DQN, MAPPO, PPO, PQN, QMIX, SAC, VDN, MultiAgent
from alfcore.environments import FunctionalEnvironment
from alfcore.environments.builtin.classic import CartPole
from alfcore.specs import Agents
from alfcore.testing import CreditProbe, DeathProbe
from alfcore.training import Collector, Learner
from alfcore.training.learning.losses import reduce
from tests.on_paper import LINEAR, set_q
from tests.teams import PAIR, Shifts, joint_sequence
from tests.toys import assert_close, assert_same_weights, build, small, small_ppo, stop_at, trained

TWO_TEAMS = {"env_kwargs": {"teams": 2}}
SMALL = {
    "ppo": partial(small_ppo, memory="lstm"),
    "mappo": partial(build, MAPPO, unroll_length=8, epochs=2, batch_size=8, hidden_sizes=[8]),
    "pqn": partial(build, PQN, unroll_length=8, hidden_sizes=[8]),
    "dqn": partial(small, DQN, priorities="proportional"),
    "sac": partial(small, SAC, updates_per_step=0.25),
    "qmix": partial(small, QMIX, memory="gru", updates_per_step=0.25),
}


def weights(module):
    return {name: leaf.clone() for name, leaf in module.state_dict().items() if "_dial" not in name}


def test_a_dead_agents_steps_on_paper():
    """Q is s for action 0. agent_1 dies on its first step, and then sees and earns 100."""
    agent = DQN(*PAIR, **LINEAR, gamma=0.5, n_step=1, dueling=False)
    [learner] = agent.learners.values()
    for critic in (learner.critic, learner.target.network):
        set_q(critic, [[0.0, 0, 1], [0, 0, 0]], [0.0, 0])  # two features are the agent's index
    seen, alive = [[1, 2], [4, 100], [6, 100]], [[1, 1], [1, 0], [1, 0]]
    batch = joint_sequence(agent, seen, alive, [[0, 0]] * 3, [[0, 0], [1, 5], [2, 100]])
    [phase] = agent.phases()
    own = phase.preprocessing()(batch)
    loss = reduce(phase.step(own, phase.initial_state((), 2)), own, 2).losses["value"]
    errors = np.array([1 + 0.5 * 4 - 1, 2 + 0.5 * 6 - 4, 5 - 2])
    assert loss.item() == pytest.approx((errors**2 / 2).mean())


def test_a_dead_agents_observations_reach_no_statistic():
    agent = PPO(*PAIR)
    seen, alive = [[1, 2], [6, 100], [7, 100]], [[1, 1], [1, 0], [1, 0]]
    agent.after_iteration(joint_sequence(agent, seen, alive, [[0, 0]] * 3, [[0, 0]] * 3))
    state = agent.learners["agent"].normalizer.state_dict()
    [mean] = [value for name, value in state.items() if name.endswith("mean")]
    assert mean.tolist() == pytest.approx([(1 + 2 + 6) / 3], abs=1e-3)


@pytest.mark.parametrize("name", SMALL)
def test_whatever_dead_agents_see_do_and_earn_the_weights_are_the_same(name):
    def learned(noise):
        torch.manual_seed(0)
        env = alfcore.make_env("alfcore/Harvest", 4, seed=0)
        agent = SMALL[name](env)
        collector, learner = Collector(agent, env), Learner(agent)
        batch = collector.collect(24)
        own = batch.time_step.observation["agents"]["agent"]
        is_gone = ~own["alive"] & ~own["alive"].roll(1, 0) & ~batch.time_step.is_first()[..., None]
        assert (is_gone & batch.valid[..., None]).any()
        own["observation"][~own["alive"]] = noise
        batch.action["agent"][~own["alive"]] = noise
        if name != "qmix":  # whose team earns all that the environment pays
            batch.time_step.reward[is_gone] = noise
        learner.learn(batch)
        assert learner.updates
        return weights(agent)

    assert_close(learned(3), learned(0), 1e-6)


class Alone(FunctionalEnvironment):
    """CartPole, with its one agent on an axis."""

    def __init__(self):
        super().__init__()
        self.inner = inner = CartPole()
        specs = Agents.specs(["agent_0"], inner.observation_spec, inner.action_spec)
        self.observation_spec, self.action_spec = specs

    def reset(self, batch_size):
        return self.inner.reset(batch_size)

    def step(self, state, action):
        return self.inner.step(state, action["agent"][:, 0])

    def observe(self, state):
        seen = self.inner.observe(state)[:, None]
        return {"agents": {"agent": {"observation": seen, "alive": seen[..., 0].isfinite()}}}


@pytest.mark.parametrize("name", [name for name in SMALL if name != "qmix"])
def test_one_agent_gets_the_weights_of_the_single_agent_algorithm(name):
    single, several = (trained(env, SMALL[name], 100) for env in ("alfcore/CartPole", Alone))
    assert single.learner.updates
    assert_close(several.algorithm.learners["agent"].state_dict(), single.algorithm.state_dict())


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"agent": "red_0 red_1 blue_0 blue_1"}),
        ({"groups": "teams"}, {"red": "red_0 red_1", "blue": "blue_0 blue_1"}),
        ({"groups": "separate"}, {name: name for name in ("red_0", "red_1", "blue_0", "blue_1")}),
        ({"frozen": ["blue"]}, {"red": "red_0 red_1", "blue": "blue_0 blue_1"}),
        ({"groups": {"a": ["red_0", "blue_1"]}}, {"a": "red_0 blue_1", "agent": "red_1 blue_0"}),
    ],
)
def test_groups_hold_their_agents_and_act_for_them(options, expected):
    env = alfcore.make_env("alfcore/Harvest", **TWO_TEAMS)
    agent = build(DQN, env, hidden_sizes=[], dueling=False, **options)
    assert {name: " ".join(x.names) for name, x in agent.agent_groups.items()} == expected
    for number, learner in enumerate(agent.learners.values()):
        set_q(learner.critic, 0.0, [float(choice == number) for choice in range(5)])
    action = agent.predict_step(env.reset(), agent.initial_state(1)).output["agent"][0]
    owners = [
        name
        for agent_name in agent.agents.names
        for name, x in agent.agent_groups.items()
        if agent_name in x.names
    ]
    assert action.tolist() == [list(agent.learners).index(name) for name in owners]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groups": {"all": ["boss", "worker"]}}, "need equal specs"),
        ({"groups": {"a": "worker", "b": "worker_1"}}, "more than one of the groups"),
        ({"frozen": ["bos"]}, "no team or agent 'bos'.*boss"),
        ({"frozen": ["boss", "worker"]}, "All groups are frozen"),
    ],
)
def test_groups_that_cannot_be_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        build(PPO, alfcore.make_env(Shifts), **options)


@pytest.mark.parametrize(
    ("source", "options", "trained_groups", "count"),
    [
        ("alfcore/Harvest", {"groups": "separate", "frozen": ["blue"]}, ["red_0", "red_1"], 4),
        ("alfcore/Harvest", {"frozen": ["blue"], "group_learners": {"blue_0": "dqn"}}, ["red"], 3),
        (Shifts, {"groups": {"rest": ["worker_0"]}, "frozen": ["worker"]}, ["boss"], 3),
    ],
)
def test_freezing_splits_groups_and_merges_none(source, options, trained_groups, count):
    agent = build(
        PPO, alfcore.make_env(source, **({} if source is Shifts else TWO_TEAMS)), **options
    )
    assert (agent.trained, len(agent.learners)) == (trained_groups, count)


def test_self_play_never_draws_a_frozen_side():
    env = alfcore.make_env("alfcore/Harvest", 32, **TWO_TEAMS)
    agent = small_ppo(env, self_play=True, frozen=["red"])
    assert (agent.rollout_step(env.reset(), agent.initial_state(32)).state.side == 1).all()


def test_an_option_for_agents_is_refused_for_one():
    with pytest.raises(TypeError, match="self_play is for several agents"):
        build(PPO, alfcore.make_env("CartPole-v1"), self_play=True)


def test_only_mappos_critic_reads_the_global_state():
    env = alfcore.make_env("alfcore/Harvest", 4, seed=0)
    step = env.reset()
    other = step._replace(observation=step.observation | {"state": step.observation["state"] + 1})
    for kind, critic_reads in [(PPO, False), (MAPPO, True)]:
        agent = build(kind, env)
        learner, group = agent.learners["agent"], agent.agent_groups["agent"]
        seen = [group.time_step(x, torch.zeros(4, 2, dtype=torch.bool)) for x in (step, other)]
        one, two = (learner.estimate(x, learner.initial_state(8))[0] for x in seen)
        assert torch.equal(one.policy.logits, two.policy.logits)
        assert torch.equal(one.value, two.value) != critic_reads


def test_returns_are_by_agent_by_team_and_summed():
    metrics = trained(Shifts, small_ppo, 32).metrics
    expected = {"": 20, "/boss": 12, "/worker_0": 2, "/worker_1": 6, "/worker": 8}
    assert {key: metrics[f"episode/return{key}"] for key in expected} == expected
    assert metrics["episode/return_per_agent"] == pytest.approx(20 / 3)


@pytest.mark.parametrize(
    ("source", "make"),
    [
        (Shifts, SMALL["sac"]),
        ("mpe2.simple_spread_v4:parallel_env", SMALL["qmix"]),
        ("alfcore/Harvest", partial(SMALL["mappo"], self_play=True)),
    ],
    ids=["sac", "qmix", "self-play"],
)
@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
def test_a_resumed_run_is_the_same_run(source, make, tmp_path):
    options = {"steps": 130, "log_every": 1}
    whole = trained(source, make, **options)
    trained(source, make, run_dir=tmp_path, callbacks=[stop_at(60)], **options)
    assert_same_weights(trained(source, make, run_dir=tmp_path, resume="auto", **options), whole)


def test_a_frozen_team_comes_from_a_run_and_stays_as_it_is(tmp_path):
    run = partial(trained, "alfcore/Harvest", env_options=TWO_TEAMS)
    parent = run(make=partial(small_ppo, seed=1), run_dir=tmp_path).algorithm.learners["agent"]
    child = partial(small_ppo, frozen=["blue"])
    learners = run(
        make=child, init_from=tmp_path, init_groups=["blue"], catch_up_steps=0
    ).algorithm.learners
    assert_close(weights(learners["blue"]), weights(parent))
    fresh = child(alfcore.make_env("alfcore/Harvest", **TWO_TEAMS)).learners["red"]
    for other in (fresh, parent):
        assert not torch.equal(*(next(x.actor.parameters()) for x in (other, learners["red"])))


def test_self_play_draws_earlier_weights_and_trains_one_side():
    env = alfcore.make_env("alfcore/Harvest", 8, seed=0, **TWO_TEAMS)
    agent, drawn = small_ppo(env, self_play=True), []
    for version in range(40):
        next(agent.members.parameters()).data.fill_(version)
        agent.past_selves.draw()
        drawn.append(version - next(agent.past_selves.opponent.parameters()).mean().item())
    assert min(drawn) == 0
    assert 10 < sum(age > 0 for age in drawn) < 30
    assert max(drawn) > 16

    batch = Collector(agent, env).collect(1)
    learns = agent.experience_of("agent", batch).valid[0].view(8, 4).int().tolist()
    assert {tuple(row) for row in learns} == {(1, 1, 0, 0), (0, 0, 1, 1)}


def test_a_team_reward_is_the_sum_over_those_that_learn():
    agent = PPO(*PAIR, team_reward=True)
    batch = joint_sequence(agent, [[0, 0]] * 2, [[1, 1]] * 2, [[0, 0]] * 2, [[0, 0], [1, 5]])
    assert agent.experience_of("agent", batch).time_step.reward[1].tolist() == [6, 6]


@pytest.mark.parametrize("probe", [CreditProbe, DeathProbe])
@pytest.mark.parametrize("kind", [MultiAgent, MAPPO, VDN, QMIX])
def test_it_learns_the_probes(kind, probe):
    testing.check_learns(kind, probe())
