"""MuZero (Schrittwieser et al. 2020), with sampled actions (Hubert et al. 2021), reanalysis, and
the consistency loss of Ye et al. (2021).
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm

from alfcore import nest, ops
from alfcore.algorithms.base.replaying import Replaying
from alfcore.algorithms.base.searching import Findings, Searching, signed_discount
from alfcore.distributions import compute_entropy
from alfcore.nest import Nest
from alfcore.networks import (
    ActionHeads,
    EncodingNetwork,
    Heads,
    LeafEncoders,
    Projection,
    ScalarHead,
    build_backbone,
    mode,
)
from alfcore.options import Count, Fraction, NonNegative, Positive, Whole
from alfcore.search import Node
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep, eager
from alfcore.updates import Phase


class ModelState(NamedTuple):
    latent: Tensor
    player: Tensor
    """0 for whoever moves at the root."""


class MuZero(Searching, Replaying):
    """Tree search in a learned model, which predicts only rewards, values and policies.

    It needs no rules, plays games for one or two, and takes any actions.
    """

    max_grad_norm: Positive | None = 10.0
    simulations: Count = 16
    hidden_sizes: Sequence[Count] = (64,)
    latent_size: Count = 64
    """The width of the model's state."""
    heads: Heads = "squashed"
    """The distribution of continuous actions. From Python, also heads by action path."""
    value_limit: Positive = 2000.0
    """The largest absolute value of a return or a reward that the model can predict."""
    imagined_steps: Count = 4
    """The steps that the model is unrolled for in training."""
    consistency_weight: NonNegative = 1.0
    """Weighs the squared distance of each unrolled state from that of the real observation."""
    entropy_weight: NonNegative = 0.005
    """The weight of the entropy bonus."""
    reanalyze_share: Fraction = 0.125
    """The share of replayed windows that are searched again, with the present weights."""
    n_step: Count = 5
    batch_size: Count = 128
    updates_per_step: Positive | None = 0.125
    warmup_steps: Whole = 500
    replay_size: Count | None = 50_000

    def build(self) -> None:
        if self.critic_only:
            raise ValueError("MuZero acts by its values, so no leaf can be critic_only. Use SAC.")
        super().build()
        size, layers = self.latent_size, self.backbone_options()
        self.encoder = EncodingNetwork(self.percept_spec, shortcut=True, **self.encoder_options())
        self.to_latent = nn.Linear(self.encoder.output_spec.numel, size)
        self.action_encoder = LeafEncoders(self.action_spec)
        inputs = size + self.action_encoder.output_spec.numel
        self.dynamics = build_backbone(inputs, **layers)
        self.prediction = build_backbone(size, **layers)
        self.change = Projection(self.dynamics.output_size, (size,), 0.1)
        self.reward_head = ScalarHead(self.dynamics.output_size, self.value_limit)
        # The logits that the episode terminates, and that the turn passes to the opponent.
        self.events = Projection(self.dynamics.output_size, (2,))
        nn.init.constant_(self.events.bias, -3.0)
        self.value_head = ScalarHead(self.prediction.output_size, self.value_limit)
        self.policy = ActionHeads(
            self.prediction.output_size, self.observation_spec, self.action_spec, self.heads
        )
        self.state_spec = self.encoder.state_spec
        self.build_search()

    def represent(self, time_step: TimeStep, state: Nest) -> tuple[Tensor, Nest]:
        """The model's state for a step or a sequence."""
        features, state = self.encoder(self.percept(time_step), state, time_step.is_first())
        return layer_norm(self.to_latent(features), [self.latent_size]), state

    def imagine(self, latent: Tensor, action: Nest) -> tuple[Tensor, Tensor]:
        """The next state, and the features that the reward and the events are read from."""
        features = self.dynamics(torch.cat([latent, self.action_encoder(action)[0]], -1))
        return layer_norm(latent + self.change(features), [self.latent_size]), features

    def root(self, time_step: TimeStep, state: Nest) -> tuple[Node, Nest]:
        latent, state = self.represent(time_step, state)
        return self._root(latent, time_step.observation), state

    def successor(self, state: ModelState, action: Nest) -> Node:
        latent, features = self.imagine(state.latent, action)
        ends, passes = (self.events(features) > 0).unbind(-1)
        state = ModelState(latent, state.player ^ passes)
        return self._node(state, None, reward=self.reward_head(features), terminated=ends)

    @eager
    def preprocess_experience(self, experience: Experience) -> Experience:
        """Replace the findings of some windows, on the rows that the unrolled model reaches."""
        if not self.reanalyze_share:
            return experience
        count = experience.valid.shape[1]
        columns = torch.arange(0, count, 1 / self.reanalyze_share).long().clamp_max(count - 1)
        part = slice(len(experience.valid) - self.n_step), columns.unique()
        steps = nest.index(experience.time_step, part)
        with mode(self, training=False):
            latent, _ = self.represent(steps, nest.index(experience.state, (0, part[1])))
            latent, steps = nest.map_structure(lambda leaf: leaf.flatten(0, 1), (latent, steps))
            root = self._root(latent, steps.observation)
            result = self.search(root, steps, explore=True)
        found = nest.map_structure(torch.clone, experience.rollout_info)
        fresh = Findings(result.policy, result.value, root.actions)
        for old, new in zip(nest.flatten(found), nest.flatten(fresh), strict=True):
            old[part] = new.unflatten(0, (-1, len(part[1])))
        return experience._replace(rollout_info=found)

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        steps = self.with_scalar_reward(experience.time_step)
        discount = signed_discount(steps)
        rows = max(len(discount) - self.imagined_steps - self.n_step, 0)  # none in a burn-in
        real, state = self.represent(steps, state)
        with torch.no_grad():
            values = self.value_head(self.prediction(real)) * (steps.discount != 0)
            returns = ops.n_step_return(
                steps.reward, values, steps.step_type, discount, self.gamma, self.n_step
            )

        def ahead(sequences: Nest) -> Nest:
            """`[T, B]` as `[imagined_steps + 1, rows, B]`, in which `[k, t]` is row t + k."""
            return nest.stack(
                [nest.index(sequences, slice(k, k + rows)) for k in range(self.imagined_steps + 1)]
            )

        latents, transitions = [real[:rows]], []
        for k in range(1, self.imagined_steps + 1):
            action = nest.index(steps.prev_action, slice(k, k + rows))
            latent, features = self.imagine(latents[-1], action)
            latents.append(latent)
            transitions.append(features)
        latent, transition = torch.stack(latents), torch.stack(transitions)
        features = self.prediction(latent)
        policy = self.policy(features, None)
        goes_on = (ahead(steps.is_last()).cumsum(0) == 0).float()
        reached = goes_on[:-1]
        reward, discount, target, returns = ahead((steps.reward, discount, real.detach(), returns))
        events = torch.stack([discount == 0, discount < 0], -1).float()[1:]
        event_loss = binary_cross_entropy_with_logits(
            self.events(transition), events, reduction="none"
        )
        value_loss = self.value_head.loss(features, returns)
        each = {
            "policy": goes_on * self.imitation_loss(policy, ahead(experience.rollout_info)),
            "entropy": goes_on * -self.entropy_weight * compute_entropy(policy),
            "value": torch.cat([goes_on[:1], reached]) * value_loss,
            "reward": reached * self.reward_head.loss(transition, reward[1:]),
            "events": reached * event_loss.sum(-1),
            "consistency": goes_on * self.consistency_weight * (latent - target).square().mean(-1),
        }
        losses = {name: loss.mean(0) for name, loss in each.items()}
        error = (values[:rows] - returns[0]).abs()
        return AlgStep(real[:rows], state, LossInfo(losses, {"value_error": error}, error))

    def phases(self) -> list[Phase]:
        return [self.phase(source=self.replay(lookahead=self.imagined_steps + self.n_step))]

    def _root(self, latent: Tensor, observation: Nest) -> Node:
        player = torch.zeros(len(latent), dtype=torch.int64, device=latent.device)
        return self._node(ModelState(latent, player), observation)

    def _node(self, state: ModelState, observation: Nest, **facts: Any) -> Node:
        features = self.prediction(state.latent)
        policy, value = self.policy(features, observation), self.value_head(features)
        return self.node(state, policy, value, player=state.player, **facts)
