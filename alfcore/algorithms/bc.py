"""Behaviour cloning (Pomerleau 1991)."""

from collections.abc import Sequence
from typing import ClassVar

from alfcore import nest
from alfcore.algorithms.replaying import Replaying
from alfcore.distributions import compute_log_probability, get_mode, sample_action_distribution
from alfcore.nest import Nest
from alfcore.networks import ActorDistributionNetwork
from alfcore.networks.heads import Heads
from alfcore.options import Count
from alfcore.specs import clip_to_spec
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import Phase


class BC(Replaying):
    """Behaviour cloning: the policy under which the recorded actions are likeliest."""

    learns_from: ClassVar = "data"
    skipped_checks: ClassVar = {"truncation"}
    omitted_options: ClassVar = {"gamma", "reward_weights", "n_step", "data_share", "state_stride"}
    omitted_options |= {"warmup_steps", "replay_size", "frame_stacks"}
    omitted_options |= {"priorities", "priority_alpha", "priority_beta"}

    hidden_sizes: Sequence[Count] = (128, 128)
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

    def phases(self) -> list[Phase]:
        source = self.replay(
            data_share=1.0, warmup_steps=0, updates_per_step=self.updates_per_step or 1
        )
        return [self.phase(source=source)]
