import math
from functools import partial

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn

import alfcore
from alfcore import Experience, TimeStep, nest
from alfcore.algorithms import A2C, IMPALA, PPO
from alfcore.algorithms.base.actor_critic import Advantages
from alfcore.distributions import Categorical, compute_log_probability
from alfcore.specs import sample_from_spec
from alfcore.training import Collector, Learner
from examples.cue_task import CueTask
from tests.toys import Adder, Counter, Echo, assert_close, build, small_ppo, trained


def score(source, algorithm, steps, **options):
    env = alfcore.make_env(source, 8, seed=0)
    agent = build(algorithm, env, **options)
    alfcore.train(agent, env, steps, progress=False, compile=False)
    return alfcore.evaluate(agent, env, 40, seed=100)


@pytest.mark.parametrize(("algorithm", "steps"), [(PPO, 12_000), (A2C, 30_000), (IMPALA, 20_000)])
def test_it_learns_cartpole(algorithm, steps):
    assert score("CartPole-v1", algorithm, steps).mean_return > 150  # random play gets 22


@pytest.mark.slow
def test_ppo_learns_a_nested_masked_mixed_task_that_needs_memory():
    result = score(CueTask, PPO, 40_000, memory="lstm")
    assert result.mean_return > 0.9  # without memory, 0.67 at most
    assert result.metrics["success"] == 1


@pytest.mark.parametrize(("terminated", "value"), [(True, 1), (False, 2)])
def test_the_critic_bootstraps_at_a_time_limit_and_not_at_a_termination(terminated, value):
    class Still(Counter):
        def observe(self):
            return np.ones(1, np.float32)

    make = partial(small_ppo, gamma=0.5, normalize_rewards=False, learning_rate=0.02)
    agent = trained(partial(Still, 1, terminated, not terminated), make, 1200).algorithm
    estimates, _ = agent.estimate(alfcore.make_env(Still).reset(), agent.initial_state(1))
    assert estimates.value.item() == pytest.approx(value, abs=0.1)


@pytest.mark.parametrize("share_features", [False, True])
@pytest.mark.parametrize("memory", [None, "lstm", "gru", Adder])
def test_the_ratio_is_1_before_the_first_update_of_each_rollout(memory, share_features):
    env = alfcore.make_env(CueTask, 3, seed=0)
    agent = small_ppo(
        env, memory=memory, sequence_length=4, share_features=share_features, learning_rate=0.1
    )
    collector, learner, [phase] = Collector(agent, env), Learner(agent), agent.phases()
    for _ in range(2):
        experience = collector.collect(10)
        prepared = agent.preprocess_experience(experience)
        for windows in phase.source.batches(prepared, np.random.default_rng(0)):
            batch = windows.cut(prepared)
            estimates, _ = agent.estimate(batch.time_step, nest.index(batch.state, 0))
            assert_close(
                compute_log_probability(estimates.policy, batch.action), batch.extras.log_prob, 1e-4
            )
        learner.learn(experience)


def test_ppo_losses_on_paper():
    agent = small_ppo(alfcore.make_env(Counter), kl_weight=2.0)
    old, new = (Categorical(torch.tensor([[probs]]).log()) for probs in ([0.5, 0.5], [0.8, 0.2]))
    targets = Advantages(
        advantage=torch.tensor([[3.0]]), value=(), log_prob=old.log_prob(torch.zeros(1, 1))
    )
    experience = Experience(
        TimeStep(), torch.zeros(1, 1), type("Info", (), {"policy": old}), extras=targets
    )
    losses, metrics, _ = agent.policy_loss(experience, new)
    assert losses["policy"].item() == pytest.approx(-1.2 * 3)  # the ratio of 1.6 is clipped
    assert losses["kl"].item() == pytest.approx(2 * math.log(1.25))
    assert metrics["kl"].item() == pytest.approx(0.6 - math.log(1.6))


def test_max_kl_ends_the_epochs_early():
    updates = [
        trained(
            make=partial(small_ppo, epochs=20, learning_rate=0.05, max_kl=limit), steps=1
        ).learner.updates
        for limit in (None, 1e-3)
    ]
    assert 0 < updates[1] < updates[0] == 40


EVERYTHING = spaces.Dict(
    image=spaces.Box(0, 255, (8, 8, 3), np.uint8),
    inner=spaces.Dict(
        pair=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Box(-1, 1, (2,), np.float64)]),
        bits=spaces.MultiBinary(3),
    ),
    dials=spaces.MultiDiscrete([2, 3], start=[5, -5]),
)
ACTIONS = {
    "offset": spaces.Discrete(3, start=-1),
    "grid": spaces.MultiDiscrete([[2, 3], [4, 5]], start=[[1, 0], [-2, 0]]),
    "float64": spaces.Box(-0.1, 0.1, (2,), np.float64),
    "unbounded": spaces.Box(np.float32([-1, -np.inf, 0]), np.float32([1, np.inf, np.inf])),
    "mixed": spaces.Dict(
        b=spaces.Tuple([spaces.MultiBinary(2), spaces.Box(0, 1, ())]), a=spaces.Discrete(2)
    ),
}


@pytest.mark.parametrize("make", [partial(build, A2C, memory="gru"), small_ppo], ids=["a2c", "ppo"])
@pytest.mark.parametrize("action", ACTIONS)
def test_any_spaces_train_and_then_play_the_plain_env(action, make):
    raw = Echo(EVERYTHING, ACTIONS[action])  # which refuses any action outside its space
    agent = trained(partial(Echo, EVERYTHING, ACTIONS[action]), make, 32).algorithm
    for parameter in agent.actor.heads.parameters():
        parameter.data += 10 * torch.randn_like(parameter).clamp(-0.3, 0.3)  # onto the bounds
    for explore in (False, True):
        policy, (observation, _) = alfcore.Policy(agent, explore=explore), raw.reset(seed=0)
        for _ in range(4):
            observation, *_ = raw.step(policy(observation))
    assert len(raw.actions) == 8


def test_taxis_masks_are_honoured_in_training_and_by_the_policy():
    class Strict(gymnasium.Wrapper):
        def step(self, action):
            assert self.unwrapped.action_mask(self.unwrapped.s)[action]
            return self.env.step(action)

    agent = trained(
        "Taxi-v4", steps=200, env_options={"mask_from_info": True, "wrappers": [Strict]}
    ).algorithm
    raw, policy = Strict(gymnasium.make("Taxi-v4")), alfcore.Policy(agent, explore=True)
    observation, info = raw.reset(seed=0)
    for _ in range(30):
        observation, *_, info = raw.step(policy(observation, info))
    with pytest.raises(ValueError, match="action_mask is in neither the observation nor the info"):
        policy(observation)


def test_the_actor_never_reads_what_is_for_the_critic():
    env = alfcore.make_env(CueTask, 4, seed=0)
    agent, step = small_ppo(env, critic_only=["sensors"]), env.reset()
    other = nest.set_field(
        step, "observation.sensors", sample_from_spec(env.observation_spec()["sensors"], 4)
    )
    one, two = (agent.estimate(s, agent.initial_state(4))[0] for s in (step, other))
    assert_close(one.policy, two.policy)
    assert not torch.allclose(one.value, two.value)


def test_a_subclass_adds_a_loss_on_the_features():
    class Decoding(PPO):
        def build(self):
            super().build()
            self.decoder = nn.Linear(self.actor.feature_size, 4)

        def loss(self, experience, estimates):
            error = self.decoder(estimates.features) - experience.time_step.observation
            return super().loss(experience, estimates).with_losses(decoding=error.square().sum(-1))

    history = trained(
        make=partial(build, Decoding, unroll_length=64), steps=1500, log_every=1
    ).history
    assert history[-1]["train/loss/decoding"] < history[0]["train/loss/decoding"] / 3
