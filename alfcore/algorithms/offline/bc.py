"""Behaviour cloning (Pomerleau 1991)."""

from collections.abc import Sequence
from typing import Any, ClassVar

from alfcore import nest
from alfcore.algorithms.base.neural import Neural
from alfcore.algorithms.base.replaying import replay_source
from alfcore.algorithms.toolkit.option_groups import BatchOptions, WindowOptions
from alfcore.distributions import compute_log_probability, get_mode, sample_action_distribution
from alfcore.nest import Nest
from alfcore.networks import Activation, ActorDistributionNetwork, Heads
from alfcore.options import Count, Positive
from alfcore.specs import clip_to_spec
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import LinearSchedule, Phase, Replay, Scheduled


class BC(BatchOptions, WindowOptions, Neural):
    """Behaviour cloning: it learns the policy under which the recorded actions are likeliest.

    It needs a dataset, but neither rewards nor an environment, and takes any actions.

    Examples:
        >>> import alfcore
        >>> from alfcore.algorithms import PPO
        >>> env = alfcore.make_env("CartPole-v1", seed=0)
        >>> specs = env.observation_spec(), env.action_spec()
        >>> data = alfcore.record(PPO(*specs), env, episodes=3)
        >>> alfcore.train(BC(*specs), data=data, steps=64, progress=False).learner.updates
        64
    """

    learns_from = "data"
    ignores_rewards: ClassVar = True
    skipped_checks: ClassVar = {"truncation"}
    omitted_options: ClassVar = {"gamma", "reward_weights", "state_stride"}

    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    max_grad_norm: Positive | None = None
    hidden_sizes: Sequence[Count] = (128, 128)
    activation: Activation = "relu"
    updates_per_step: Positive | None = None
    """Updates for each step of the run. None means 1."""
    heads: Heads = "normal"
    """The distribution of continuous actions. From Python, also heads by action path."""

    def build(self) -> None:
        super().build()
        self.require_density(self.heads)
        options = self.encoder_options()
        options.update(heads=self.heads, ignore=self.critic_only)
        self.actor = ActorDistributionNetwork(self.percept_spec, self.action_spec, **options)
        self.state_spec = self.actor.state_spec

    def action_distribution(self, time_step: TimeStep, state: Nest) -> tuple[Nest, Nest]:
        """The policy for a step or a sequence, and the next state."""
        return self.actor(self.percept(time_step), state, time_step.is_first())

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self.action_distribution(time_step, state)
        return AlgStep(sample_action_distribution(policy), state)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        policy, state = self.action_distribution(time_step, state)
        return AlgStep(clip_to_spec(get_mode(policy), self.action_spec), state)

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        # The final row trains nothing, but a burn-in needs the state after it.
        rows = slice(None if self.memory else max(len(experience.valid) - 1, 1))
        steps, action = nest.index((experience.time_step, experience.action), rows)
        policy, state = self.action_distribution(steps, state)
        return AlgStep(
            state=state, info=LossInfo({"action": -compute_log_probability(policy, action)})
        )

    def replay(self, **changes: Any) -> Replay:
        """The source that the options describe, with the fields in `changes` replaced."""
        return replay_source(self, **changes)

    def phases(self) -> list[Phase]:
        rate = self.updates_per_step or 1
        source = self.replay(data_share=1.0, warmup_steps=0, updates_per_step=rate)
        return [self.phase(source=source)]
