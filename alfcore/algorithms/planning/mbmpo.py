"""Model-based meta-policy optimisation (Clavera et al. 2018)."""

from collections.abc import Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from alfcore import nest, ops
from alfcore.algorithms.base.actor_critic import ActorCritic, ActorCriticState, Advantages
from alfcore.algorithms.base.model_based import build_model, model_fits
from alfcore.algorithms.base.replaying import replay_source
from alfcore.algorithms.toolkit.option_groups import ModelOptions, WindowOptions
from alfcore.distributions import compute_entropy, compute_log_probability
from alfcore.models import WorldModel, imagine
from alfcore.nest import Nest
from alfcore.networks import Weights, mode
from alfcore.options import Count, Fraction, NonNegative, Positive
from alfcore.specs import flatten_params, params_packer
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep, eager
from alfcore.updates import Fit, LinearSchedule, Phase, Replay, Scheduled


class Tasks(NamedTuple):
    """The `extras` of the rollouts that the adapted policies have made."""

    targets: Advantages
    before: Experience
    """The rollouts of the policy itself, which it adapts by, with their own targets."""


class MBMPO(ModelOptions, WindowOptions, ActorCritic):
    """Learns a policy that one gradient step adapts to any member of a learned ensemble.

    It trains on imagined rollouts alone, and takes any actions.
    """

    omitted_options: ClassVar = {"share_features", "sequence_length"}
    skipped_checks: ClassVar = {"termination", "truncation"}  # its policy trains on no real step

    learning_rate: Scheduled = Scheduled(LinearSchedule(3e-3))
    fit_every: Count = 1000
    updates_per_step: Positive | None = 1 / 128
    """Rounds of imagined rollouts for each transition that is collected."""
    data_share: Fraction | None = None
    """The share of the rollouts that start from the dataset, if there is one. None means half."""
    rollouts: Count = 16
    """Imagined rollouts of each member in a round. They branch off from replayed steps."""
    imagined_steps: Count = 32
    """The length of the imagined rollouts. A critic values what follows them."""
    epochs: Count = 8
    """Outer gradient steps on each round of rollouts."""
    inner_rate: NonNegative = 0.03
    """The size of the step that adapts the policy."""
    clip: Scheduled = Scheduled(0.2)
    """How far from 1 the outer probability ratio may move before it gains nothing."""

    def build(self) -> None:
        super().build()
        self.world = build_model(self)
        self.members = self.world.members if isinstance(self.world, WorldModel) else 1
        if self.memory:  # a compiled memory has no second derivative
            self.eager_methods.add("train_step")
        self._adapting = Weights(
            self.actor, [p for p in self.actor.parameters() if p.requires_grad]
        )

    @eager
    def preprocess_experience(self, experience: Experience) -> Experience:
        state, branch = nest.index(experience.state, 0), self.burn_in if self.memory else 0
        branch = min(branch, len(experience.valid) - 2)
        real = experience._replace(rollout_info=(), extras=())
        with mode(self, training=False):
            policy = partial(self.adapted_policy, [self._adapting.read()])
            before = self._imagined(real, branch, policy)
            policy = partial(self.adapted_policy, nest.detach(self.adapt(before, state)))
            after = self._imagined(real, branch, policy)
        return after._replace(extras=Tasks(after.extras, before._replace(state=())))

    def adapt(self, rollouts: Experience, state: ActorCriticState) -> list[list[Tensor]]:
        """The actor's weights after one policy-gradient step for each member, differentiably."""
        weights, steps, adapted = self._adapting.read(), rollouts.time_step, []
        with torch.enable_grad():
            policy, _ = self.actor(self.percept(steps), state.actor, steps.is_first())
            gain = self._ratio(policy, rollouts.action, rollouts.extras) * rollouts.extras.advantage
            for own in self._columns(gain.shape[1], self.members):
                mean = ops.masked_mean(gain[:, own], rollouts.valid[:, own])
                slopes = torch.autograd.grad(mean, weights, create_graph=True)
                adapted.append(
                    [w + self.inner_rate * s for w, s in zip(weights, slopes, strict=True)]
                )
        return adapted

    def adapted_policy(
        self, adapted: Sequence[Sequence[Tensor]], steps: TimeStep, state: ActorCriticState
    ) -> tuple[Nest, ActorCriticState]:
        """Column i acts by the weights of member i mod M, whose model it steps by."""
        axis, results = steps.step_type.ndim - 1, []
        columns = self._columns(steps.step_type.shape[axis], len(adapted))
        inputs = self.percept(steps), steps.is_first()
        for weights, own in zip(adapted, columns, strict=False):
            percept, first = nest.index(inputs, (slice(None), own)[1 - axis :])
            with self._adapting.replaced(weights):
                results.append(self.actor(percept, nest.index(state.actor, own), first))
        order = torch.cat(
            [torch.arange(steps.step_type.shape[axis])[own] for own in columns]
        ).argsort()

        def joined(parts: Sequence[Nest], axis: int) -> Nest:
            leaves = zip(*map(flatten_params, parts), strict=True)
            return params_packer(parts[0])(
                torch.cat(x, axis).index_select(axis, order.to(x[0].device)) for x in leaves
            )

        policies, memories = zip(*results, strict=True)
        return joined(policies, axis), state._replace(actor=joined(memories, 0))

    def train_step(self, experience: Experience, state: ActorCriticState) -> AlgStep:
        (targets, before), steps = experience.extras, experience.time_step
        policy, later = self.adapted_policy(self.adapt(before, state), steps, state)
        value, critic = self._values(steps, state)
        info = self.policy_loss(experience._replace(extras=targets), policy).with_losses(
            value=self.value_weight * (value - targets.value).square(),
            entropy=-self.entropy_weight * compute_entropy(policy),
        )
        return AlgStep(state=later._replace(critic=critic), info=info)

    def policy_loss(self, experience: Experience, policy: Nest) -> LossInfo:
        ratio = self._ratio(policy, experience.action, experience.extras)
        loss = ops.clipped_surrogate_loss(ratio, experience.extras.advantage, self.clip)
        return LossInfo({"policy": loss}, {"clip_fraction": (ratio - 1).abs() > self.clip})

    def replay(self, **changes: Any) -> Replay:
        """Windows as long as the imagined rollouts, one for each of those."""
        size, window = self.members * self.rollouts * self.imagined_steps, self.imagined_steps
        fields = {"batch_size": size, "window": window, "epochs": self.epochs}
        return replay_source(self, **fields | changes)

    def phases(self) -> list[Phase]:
        updates = [self.update_for(self.parameters_apart_from(self.world))]
        return [self.phase(source=self.replay(), updates=updates)]

    def fits(self) -> list[Fit]:
        return model_fits(self, self.world, self.replay())

    def _imagined(self, real: Experience, branch: int, policy: Any) -> Experience:
        """Rollouts of the policy in the model, with their advantages as `extras`."""
        rollouts = imagine(self.world, real, branch, policy, self.reward_weights)
        state = nest.index(real.state, 0)
        steps = rollouts.time_step
        log_prob = compute_log_probability(policy(steps, state)[0], rollouts.action)
        value, _ = self._values(steps, state)
        advantage = self.advantage(self.with_scalar_reward(steps), value)
        targets = Advantages(
            ops.standardize(advantage, rollouts.valid), value + advantage, log_prob
        )
        return rollouts._replace(extras=targets)

    def _values(self, steps: TimeStep, state: ActorCriticState) -> tuple[Tensor, Nest]:
        features, memory = self.critic_features(steps, state)
        return self.value_head(features), memory

    @staticmethod
    def _ratio(policy: Nest, action: Nest, targets: Advantages) -> Tensor:
        return ops.probability_ratio(compute_log_probability(policy, action) - targets.log_prob)

    @staticmethod
    def _columns(count: int, members: int) -> list[slice]:
        return [slice(member, None, members) for member in range(min(members, count))]
