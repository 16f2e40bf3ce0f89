"""The kit passes what is right, and names each planted fault."""

from functools import partial
from typing import ClassVar

import gymnasium
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from alfcore import nest, testing
from alfcore.algorithms import A2C, DQN, PPO
from alfcore.environments import RandomAlfEnvironment
from alfcore.networks import GRU, LSTM, MLP, ActorDistributionNetwork, EncodingNetwork, Network
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.testing import strategies
from alfcore.testing.contract import CHECKS
from alfcore.updates import Rollout
from examples.bit_flip import BitFlip
from examples.cue_task import CueTask
from examples.forager import Forager
from tests.matrix import Cell
from tests.toys import Counter, Drift, Reinforce

SPECS = Cell("", "flat", "discrete", True, None).specs


class Counting(A2C):
    calls = 0

    def rollout_step(self, time_step, state):
        self.calls += 1
        return super().rollout_step(time_step, state)


class Normalizing(A2C):
    def train_step(self, experience, state):
        self.normalizer.update(experience.time_step.observation, experience.valid)
        return super().train_step(experience, state)


class Clipping(A2C):
    def preprocess_experience(self, experience):
        experience.time_step.reward.clamp_(-0.1, 0.1)
        return super().preprocess_experience(experience)


class Terminating(DQN):
    def transitions(self, experience):
        steps = experience.time_step
        return super().transitions(
            experience._replace(time_step=steps._replace(discount=1.0 * ~steps.is_last()))
        )


class NeverTerminating(DQN):
    def transitions(self, experience):
        steps = experience.time_step
        return super().transitions(
            experience._replace(time_step=steps._replace(discount=steps.discount + 0.5))
        )


class FromTheReset(DQN):
    def transitions(self, experience):
        steps = experience.time_step
        following = nest.map_structure(lambda leaf: leaf.roll(-1, 0), steps.observation)
        seen = nest.where(steps.is_last(), following, steps.observation)
        return super().transitions(experience._replace(time_step=steps._replace(observation=seen)))


class Unmasked(DQN):
    def rollout_step(self, time_step, state):
        step = super().rollout_step(time_step, state)
        explores = torch.rand(len(step.output)) < self.epsilon
        return step._replace(
            output=torch.where(explores, torch.randint_like(step.output, -1, 3), step.output)
        )


class Leaky(GRU):
    def forward(self, inputs, state=(), first=None):
        return super().forward(inputs, state)


class LeakyInTraining(GRU):
    def forward(self, inputs, state=(), first=None):
        return super().forward(inputs, state, first if inputs.ndim == 2 else None)


class Idle(A2C):
    def build(self):
        super().build()
        self.spare = nn.Linear(1, 1)


class Muted(Idle):
    def loss(self, experience, estimates):
        return super().loss(experience, estimates).with_losses(no=0 * self.spare(torch.ones(1))[0])


class Branching(A2C):
    def loss(self, experience, estimates):
        info = super().loss(experience, estimates)
        return info.with_losses(extra=estimates.value * (1 if self.learning_rate > 0 else 2))


class Forgetful(A2C):
    def build(self):
        super().build()
        self.register_buffer("scale", torch.ones(()), persistent=False)

    def loss(self, experience, estimates):
        return super().loss(experience, estimates).with_losses(extra=self.scale * estimates.value)

    def after_update(self):
        self.scale += 1


class Backwards(A2C):
    def policy_loss(self, experience, policy):
        info = super().policy_loss(experience, policy)
        return info.with_losses(policy=-info.losses["policy"])


class Switching(A2C):
    critic_backbone = MLP(norm="batch")

    def train_step(self, experience, state):
        self.critic.eval()
        return super().train_step(experience, state)


class Decaying(A2C):
    def train_step(self, experience, state):
        if self.training:
            self.value_head.bias.data -= 1
        return super().train_step(experience, state)


class Disagreeing(DQN):
    """The miniature gives both phases one replay_size, and so hides this."""

    def phases(self):
        return [self.phase(name=str(n), source=self.replay(replay_size=n)) for n in (500, 900)]


class Procrastinating(A2C):
    def phases(self):
        rarely = self.update_for([self.critic, self.value_head], ["value"], every=10**6)
        updates = [self.update_for([self.actor], ["policy", "entropy"]), rarely]
        return [self.phase(source=Rollout(1000), updates=updates)]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (Switching, r"changes Switching.critic.*training. .*networks.mode\(module"),
        (Decaying, "train_step is not pure: it writes to self. value_head.bias"),
        (Disagreeing, "fails on its own schedule.*same replay_size"),
        (Procrastinating, "its own schedule, Procrastinating never ran update 1 of its phase"),
        (Counting, "rollout_step is not pure: it changes .*calls"),
        (Normalizing, "train_step is not pure: it writes to self. normalizer.leaves.0.count"),
        (Clipping, "writes to an argument.*time_step.reward"),
        (Terminating, "treats truncation as termination"),
        (NeverTerminating, "bootstraps past a termination"),
        (FromTheReset, "losses depend on the episode after"),
        (Muted, r"leaves \['spare.weight', 'spare.bias'\] as they were"),
        (Unmasked, "rollout_step ignores action_mask"),
        (partial(A2C, memory=Leaky), "rollout_step leaks across episodes"),
        (partial(DQN, memory=LeakyInTraining), "losses depend on the episode before"),
        (Idle, r"No gradient reaches \['spare.weight'"),
        (Branching, "cannot be compiled.*needs a tensor's value.*test_kit.py"),
        (Forgetful, "not the same run"),
        (Backwards, "has not learned PolicyProbe in 3,000 steps: it acts wrongly"),
    ],
)
def test_a_planted_fault_in_an_algorithm_is_named(make, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_algorithm(make, *SPECS, steps=3000)


def test_the_probe_too_catches_truncation_taken_for_termination():
    options = {"warmup_steps": 100, "batch_size": 32}
    with pytest.raises(AssertionError, match="TruncationProbe"):
        testing.check_learns(partial(Terminating, **options), testing.TruncationProbe(), 1500)


@pytest.mark.slow
def test_sound_algorithms_pass():
    testing.check_algorithm(PPO)
    testing.check_algorithm(Reinforce, *SPECS, skip=["truncation", "learning"])
    with pytest.raises(ValueError, match="Did you mean 'masks'"):
        testing.check_algorithm(PPO, skip=["mask"])


class Averaging(A2C):
    """It keeps a running statistic in training, and projects its weights after each update."""

    def build(self):
        super().build()
        self.usual = nn.Buffer(torch.zeros(()))

    def train_step(self, experience, state):
        if self.training:
            self.usual.lerp_(experience.time_step.reward.mean(), 0.1)
        return super().train_step(experience, state)

    def after_update(self):
        self.value_head.weight.div_(self.value_head.weight.norm())


def test_running_statistics_and_projected_weights_are_within_the_contract():
    testing.check_algorithm(Averaging, *SPECS, skip=["learning"])


def test_long_windows_and_frame_stacks_raise_no_false_alarm():
    options = {"burn_in": 40, "sequence_length": 80, "n_step": 5, "frame_stacks": {"seen": 0}}
    testing.check_algorithm(partial(DQN, memory="gru", **options), *SPECS, skip=["learning"])


class OutOfBounds(Counter):
    observation_space = gymnasium.spaces.Box(0, 1, (1,))


class Misshapen(Counter):
    observation_space = gymnasium.spaces.Box(0, 9, (2,))


class Unseeded(Counter):
    def observe(self):
        return np.random.random(1)


class Reusing(Counter):
    def observe(self):
        self.array = getattr(self, "array", np.zeros(1))
        self.array[0] = self.count
        return self.array


class Sharing(Drift):
    shared: ClassVar = {}
    place = property(
        lambda self: self.shared[0], lambda self, value: self.shared.update({0: value})
    )


class HalfSaved(Drift):
    def load_state_dict(self, state):
        pass


class NeverFirst(RandomAlfEnvironment):
    def _step(self, action):
        step = super()._step(action)
        return step._replace(step_type=step.step_type.clamp_min(1))


class Overwriting(RandomAlfEnvironment):
    def _step(self, action):
        self.current_time_step().observation.zero_()
        return super()._step(action)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (OutOfBounds, "At step 2, time_step.observation holds 2.0, which is outside"),
        (Misshapen, r"observation has shape \(1,\)"),
        (Unseeded, "same seed and actions.*Step 0.observation differs"),
        (Reusing, "writes to an array that it has returned, at 'observation'"),
        (Sharing, "Two copies share state"),
        (HalfSaved, "state_dict leaves something out"),
        (NeverFirst(TensorSpec(1), TensorSpec(1)), "FIRST must come"),
        (Overwriting(TensorSpec(1), TensorSpec(1)), "written to a tensor that it returned"),
    ],
)
def test_a_planted_fault_in_an_environment_is_named(env, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_environment(env)


class Tallying(Drift):
    """It ends after more steps than random play takes, and does not save their count."""

    def reset(self, **options):
        self.tally = 0
        return super().reset(**options)

    def step(self, action):
        self.tally += 1
        observation, reward, terminated, *rest = super().step(action)
        return observation, reward, terminated or self.tally > 1000, *rest


def misnamed_mask():
    env = Counter()
    space = gymnasium.spaces.Dict(action_masks=env.observation_space)
    return gymnasium.wrappers.TransformObservation(env, lambda x: {"action_masks": x}, space)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (Tallying, r"does not restore \['tally'\] of Tallying"),
        (misnamed_mask, "'action_masks' masks no action"),
        ("Taxi-v4", "pass mask_from_info=True"),
    ],
)
def test_what_may_be_a_fault_in_an_environment_is_a_warning(env, message):
    with pytest.warns(UserWarning, match=message):
        testing.check_environment(env, 20)


@pytest.mark.filterwarnings("error")
def test_a_sound_environment_gets_no_warning():
    testing.check_environment(Forager, 40)
    testing.check_environment("Taxi-v4", 20, mask_from_info=True)


def test_a_class_for_an_instance_or_the_reverse_is_named():
    with pytest.raises(TypeError, match="pass the class PPO"):
        testing.check_algorithm(PPO(*SPECS), skip="learning")
    with pytest.raises(ValueError, match="probe must be"):
        testing.check_learns(PPO, testing.MaskProbe)


PROBES = [
    kind for kind in vars(testing).values() if isinstance(kind, type) and kind is not testing.Probe
]


@pytest.mark.parametrize(
    "env", [CueTask, BitFlip, Drift(), "Acrobot-v1", "alfcore/CartPole", *PROBES]
)
def test_sound_environments_pass(env):
    testing.check_environment(env, 40)


@pytest.mark.parametrize(
    "kind", [testing.ValueProbe, testing.PolicyProbe, testing.DiscountProbe, testing.MemoryProbe]
)
@pytest.mark.parametrize("gamma", [0.2, 0.9])
def test_a_probes_optimal_value_is_the_best_of_all_plays(kind, gamma):
    def best(state):
        outcomes = (probe.step(state, torch.tensor([choice])) for choice in (0, 1))
        return max(o.reward + (0 if o.terminated else gamma * best(o.state)) for o in outcomes)

    probe = kind()
    for state in nest.unstack(nest.index(probe.reset(8), (slice(None), None))):
        assert probe.optimal_value(state, gamma) == pytest.approx(best(state))


class Centring(nn.Module):
    def forward(self, values):
        return values - values.mean(0)


class Detaching(GRU):
    def forward(self, inputs, state=(), first=None):
        return super().forward(inputs, state.detach(), first)


class Wide(Network):
    def forward(self, inputs, state=(), first=None):
        return inputs, ()


@pytest.mark.parametrize(
    ("network", "message"),
    [
        (Leaky, "leaks across episodes"),
        (Centring(), "depends on the other rows"),
        (Detaching, "differs from single steps. The gradient of from_input"),
        (lambda spec: Wide(spec, TensorSpec(2)), "breaks its specs: output has shape"),
    ],
)
def test_a_planted_fault_in_a_network_is_named(network, message):
    with pytest.raises(AssertionError, match=message):
        testing.check_network(network, TensorSpec(3))


def test_sound_networks_pass():
    specs = Cell("", "nested", "mixed", True, None).specs
    testing.check_network(LSTM(TensorSpec(3)))
    testing.check_network(nn.BatchNorm1d(3), TensorSpec(3))
    testing.check_network(ActorDistributionNetwork(*specs, memory="gru"))
    testing.check_network(partial(EncodingNetwork, memory="lstm", shortcut=True), specs[0])


@given(st.data(), strategies.nests(strategies.tensor_specs()))
def test_drawn_values_match_their_specs(data, spec):
    value = data.draw(strategies.values(spec, 2))
    testing.assert_matches_spec(value, spec, 2)
    testing.assert_nest_close(value, nest.tensor_to_array(value), 0)


def test_assertions_name_the_leaf():
    with pytest.raises(AssertionError, match=r"a\.1 differs.*0\.5"):
        testing.assert_nest_close({"a": [1, torch.ones(2)]}, {"a": [1, torch.tensor([1, 1.5])]})
    with pytest.raises(AssertionError, match="Nests differ at 'a'"):
        testing.assert_nest_close({"a": [1]}, {"a": [1, 2]})
    with pytest.raises(AssertionError, match=r"value\.a has dtype torch.int64"):
        testing.assert_matches_spec({"a": torch.tensor(1)}, {"a": TensorSpec(())})


def test_a_schedule_is_checked_without_its_long_warm_up_or_its_stacks_of_frames():
    make = partial(DQN, warmup_steps=200_000, frame_stacks={"": 0})
    specs = TensorSpec((4, 2)), BoundedTensorSpec((), torch.int64)
    testing.check_algorithm(make, *specs, skip={*CHECKS, "learning"} - {"schedule"})
