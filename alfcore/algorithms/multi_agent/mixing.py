"""Value decomposition: VDN (Sunehag et al. 2018) and QMIX (Rashid et al. 2018)."""

from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from alfcore import nest, ops
from alfcore.algorithms.base.algorithm import UnsupportedSpecError
from alfcore.algorithms.base.neural import Neural
from alfcore.algorithms.base.replaying import replay_source
from alfcore.algorithms.multi_agent.independent import MultiAgent
from alfcore.algorithms.q_learning.dqn import DQN
from alfcore.algorithms.toolkit.agent_group import GlobalState
from alfcore.algorithms.toolkit.option_groups import (
    AgentOptions,
    BatchOptions,
    BufferOptions,
    RewardOptions,
    WindowOptions,
)
from alfcore.nest import Nest
from alfcore.networks import (
    MLP,
    Activation,
    Backbone,
    EncodingNetwork,
    ObservationNormalizer,
    ReturnScale,
    Target,
    mode,
)
from alfcore.options import Count, Fraction, Positive, Rate, options_of
from alfcore.specs import Agents
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import LinearSchedule, Phase, Scheduled

_OF_EACH_AGENT = (
    "hidden_sizes activation backbone memory memory_size encoders critic_only "
    "normalize_observations target_rate"
)


class Columns(NamedTuple):
    """A replayed batch as one group of agents sees it. Each field is `[T, B * size]`."""

    time_step: TimeStep
    action: Nest
    counts: Tensor
    """Whether the agent's value is part of the team's."""


class VDN(AgentOptions, BatchOptions, BufferOptions, WindowOptions, RewardOptions, Neural):
    """Q-learning for a team, whose value is the sum of its agents' values.

    It is off-policy, takes discrete actions, and maximises the sum of the agents' rewards. Each
    agent acts greedily on its own observation. Targets are Q(lambda) returns, with double Q.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("alfcore/Harvest", num_envs=8, seed=0)
        >>> agent = VDN(env.observation_spec(), env.action_spec(), warmup_steps=200)
        >>> alfcore.train(agent, env, steps=400, progress=False).metrics["train/loss/value"] > 0
        True
    """

    takes_agents: ClassVar = True

    search_space: ClassVar = {"td_lambda": [0.0, 0.3, 0.6, 0.8]}

    # Each agent's maximum adds its own overestimate, which a longer horizon would pile up.
    gamma: Fraction = 0.95
    hidden_sizes: Sequence[Count] = (64, 64)
    activation: Activation = "relu"
    backbone: Backbone | None = MLP(norm="layer")
    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    max_grad_norm: Positive | None = 10.0
    normalize_rewards: bool = True
    batch_size: Count = 256
    updates_per_step: Positive | None = 1 / 16
    """Updates for each step of an environment."""
    sequence_length: Count = 8
    """How many successive steps are replayed together. A lambda-return reaches no further."""
    td_lambda: Fraction = 0.5
    """The lambda of the returns: from one-step targets (0) to the replayed returns (1)."""
    cut_traces: bool = True
    """End a lambda-return where an agent's action is not the greedy one (Watkins). Without the cut
    (Peng), rewards travel back faster, but exploration counts against plans that need everyone."""
    target_rate: Rate = 0.005
    """How far the target networks move towards the trained ones at each update."""
    epsilon: Scheduled = Scheduled(LinearSchedule(1.0, 0.05, until=0.2), Fraction)
    """The probability with which each agent takes a random legal action."""

    @override
    def build(self) -> None:
        if not Agents(self.observation_spec, self.action_spec):
            raise UnsupportedSpecError(f"{type(self).__name__} is for several agents. Use DQN.")
        self.require_actions("discrete actions", lambda leaf: leaf.is_discrete, "MAPPO")
        self.team = MultiAgent(
            self.observation_spec,
            self.action_spec,
            learner=DQN,
            learner_options={name: getattr(self, name) for name in _OF_EACH_AGENT.split()},
            seed=self.seed,
            **{name: self.options[name] for name in options_of(AgentOptions)},
        )
        self._learners = {name: self.team.learners[name] for name in self.team.trained}
        if not all(isinstance(learner, DQN) for learner in self._learners.values()):
            raise ValueError(f"In {type(self).__name__}, group_learners is for frozen groups.")
        self.normalizer = None
        self.return_scale = ReturnScale(self.gamma) if self.normalize_rewards else None
        self.state_spec, self.critic_only = self.team.state_spec, self.team.critic_only

    def mix(self, values: Tensor, observation: Nest, as_target: bool) -> Tensor:
        """The team's value, `[T, B]`, from its agents' values, `[T, B, N]`."""
        return values.sum(-1)

    @override
    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        def explore(learner: DQN, steps: TimeStep, memory: Nest) -> AlgStep:
            greedy, memory, _ = learner.predict_step(steps, memory)
            return AlgStep(learner.epsilon_greedy(greedy, steps, self.epsilon), memory)

        return self.team.explore(explore, time_step, state)

    @override
    def predict_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        return self.team.predict_step(time_step, state)

    @override
    def initial_train_state(self, stored: Any, batch_size: int) -> Nest:
        """By group, the memories of the trained network and of its target."""
        groups = self.team.agent_groups
        return {name: (groups[name].fold(stored.learners[name], 0),) * 2 for name in self._learners}

    @override
    def preprocess_experience(self, experience: Experience) -> Experience:
        """The reward becomes the team's, and the `extras` hold each group's `Columns`."""
        steps, extras = experience.time_step, {}
        learns = self.team.is_learning(experience.rollout_info[1])
        for name in self._learners:
            group, own = self.team.agent_groups[name], self.team.experience_of(name, experience)
            # An agent that has left still counts at the episode's time limit, to bootstrap from.
            is_there = ~own.time_step.is_last() | group.repeat(steps.is_last(), 1)
            is_ours = group.of_all(learns.expand(*steps.discount.shape, -1), 1)
            counts = is_there & (own.time_step.discount > 0) & is_ours
            extras[name] = Columns(own.time_step, own.action, counts)
        reward = self._team_steps(experience).reward
        reward = reward / self.return_scale.value if self.return_scale else reward
        return experience._replace(time_step=steps._replace(reward=reward), extras=extras)

    @override
    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        steps, by_group, memories = experience.time_step, [], {}
        for name, learner in self._learners.items():
            own, group = experience.extras[name], self.team.agent_groups[name]
            values, memories[name] = _values_of(learner, own, *state[name])
            by_group.append(group.unfold([torch.where(own.counts, x, 0.0) for x in values], 1))
        taken, best, explored = nest.concatenate(by_group, -1)
        value = self.mix(taken, steps.observation, as_target=False)
        with torch.no_grad():
            best = self.mix(best, steps.observation, as_target=True)
        td_lambda: Tensor | float = self.td_lambda
        if self.cut_traces:
            next_is_greedy = (explored.sum(-1) == 0).roll(-1, 0)
            td_lambda = td_lambda * next_is_greedy
        terms = steps.reward, best, steps.step_type, steps.discount
        error = value - ops.td_lambda_return(*terms, self.gamma, td_lambda)
        return AlgStep((), memories, LossInfo({"value": error.square() / 2}, {"value": value}))

    @override
    def after_update(self) -> None:
        for learner in self._learners.values():
            learner.after_update()

    @override
    def after_iteration(self, experience: Experience) -> None:
        if self.return_scale:
            self.return_scale.update(self._team_steps(experience), experience.valid)
        self.team.after_iteration(experience)

    @override
    def phases(self) -> list[Phase]:
        return [self.phase(source=replay_source(self, window=self.sequence_length))]

    def _team_steps(self, experience: Experience) -> TimeStep:
        """With the sum of the rewards of the agents that learn."""
        steps = experience.time_step
        if steps.reward.ndim > steps.step_type.ndim:
            learns = self.team.is_learning(experience.rollout_info[1])
            steps = steps._replace(reward=steps.reward * learns)
        return self.with_scalar_reward(steps)


def _values_of(
    learner: DQN, own: Columns, memory: Nest, target_memory: Nest
) -> tuple[list[Tensor], Nest]:
    """Three tensors of `[T, B * size]`, and the next memories.

    They are Q of the action taken, the target's Q of the best action, and in how many of their
    elements those two actions differ.
    """
    critic, target, steps = learner.critic, learner.target.network, own.time_step
    percept, first = learner.percept(steps), steps.is_first()
    features, memory = critic.encoder(percept, memory, first)
    with torch.no_grad(), mode(critic, training=False):
        best, _ = learner.best(critic, features.detach(), steps.observation)
        target_features, target_memory = target.encoder(percept, target_memory, first)
        of_best = target.values.of(target_features, best)[0]
    pairs = zip(nest.flatten(own.action), nest.flatten(best), strict=True)
    differences = torch.cat([(x != y).reshape(*of_best.shape, -1) for x, y in pairs], -1)
    of_taken = critic.values.of(features, own.action)[0]
    return [of_taken, of_best, differences.float().sum(-1)], (memory, target_memory)


class Mixer(nn.Module):
    """A network of the agents' values that rises with each. The global state gives its weights."""

    def __init__(self, state_spec: Nest, agents: int, size: int) -> None:
        super().__init__()
        # The weights multiply each other. With an unbounded activation, an unusual state could be
        # worth any amount, and the agents would learn to seek such states.
        self.encoder = EncodingNetwork(state_spec, (2 * size,), "tanh")
        self._sizes = [agents * size, size, size, 1]
        self.hypernetwork = nn.Linear(2 * size, sum(self._sizes))

    def forward(self, values: Tensor, state: Nest) -> Tensor:
        """From `[..., agents]` to `[...]`."""
        parts = self.hypernetwork(self.encoder(state)[0]).split(self._sizes, -1)
        first_weights, first_bias, last_weights, last_bias = parts
        first_weights = first_weights.abs().unflatten(-1, (values.shape[-1], -1))
        hidden = nn.functional.elu((values[..., None] * first_weights).sum(-2) + first_bias)
        # Unscaled, the sum would magnify the agents' errors, and the targets would run away.
        last_weights = last_weights.abs() / hidden.shape[-1] ** 0.5
        return (hidden * last_weights).sum(-1) + last_bias[..., 0]  # type: ignore[no-any-return]


class QMIX(VDN):
    """Q-learning for a team, whose value is a learned, rising function of its agents' values.

    It is off-policy, and takes discrete actions. The function depends on the global state, or on
    all observations if the environment has none. Each agent acts on its own observation alone.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("alfcore/Harvest", num_envs=8, seed=0)
        >>> agent = QMIX(env.observation_spec(), env.action_spec(), memory="gru", warmup_steps=200)
        >>> alfcore.train(agent, env, steps=400, progress=False).learner.updates > 0
        True
    """

    mixer_size: Count = 32
    """The width of the mixer's hidden layer. Its hypernetwork is twice as wide."""

    @override
    def build(self) -> None:
        super().build()
        self._state = GlobalState(self.team.agents)
        spec = self._state.spec
        self.normalizer = ObservationNormalizer(spec) if self.normalize_observations else None
        agents = sum(self.team.agent_groups[name].size for name in self._learners)
        seen = self.normalizer.output_spec if self.normalizer else spec
        self.mixer = Mixer(seen, agents, self.mixer_size)
        self.target_mixer = Target(self.mixer, self.target_rate)

    @override
    def mix(self, values: Tensor, observation: Nest, as_target: bool) -> Tensor:
        state = self._state(observation)
        mixer = self.target_mixer.network if as_target else self.mixer
        return mixer(values, self.normalizer(state) if self.normalizer else state)  # type: ignore[no-any-return]

    @override
    def after_update(self) -> None:
        super().after_update()
        self.target_mixer.follow()

    @override
    def after_iteration(self, experience: Experience) -> None:
        super().after_iteration(experience)
        if self.normalizer:
            self.normalizer.update(self._state(experience.time_step.observation), experience.valid)
