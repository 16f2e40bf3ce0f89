"""The critic and the actor of an off-policy algorithm."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.algorithms.toolkit.transitions import Transitions
from alfcore.nest import Nest
from alfcore.networks import (
    ActionHeads,
    ActionValues,
    EncodingNetwork,
    Keyed,
    frozen,
    mode,
    without_keys,
)
from alfcore.networks.network import without_gradient
from alfcore.search import ActionOptimizer
from alfcore.steps import LossInfo


class Critic(nn.Module):
    """An encoder of observations, and an ensemble of M Q-networks on its features.

    `OffPolicy.build_critic` builds one. Below, `outputs` are those of `values.outputs`:
    `[M, W, B, *shape]`, with the `shape` of the value head.

    Args:
        encoder: Maps a percept to features, with the memory if there is one.
        values: The Q-networks.
    """

    def __init__(self, encoder: EncodingNetwork, values: ActionValues) -> None:
        super().__init__()
        self.encoder, self.values, self.head = encoder, values, values.head

    @torch.no_grad()
    def bellman_target(
        self, batch: Transitions, next_outputs: Tensor, bonus: Tensor | None = None
    ) -> Tensor:
        """The target for reward + discount (next return + `bonus`), without gradient.

        The next return is the `cautious` one of the members' outputs.
        """
        return self.head.target(batch.reward, batch.discount, self.cautious(next_outputs), bonus)

    def cautious(self, outputs: Tensor) -> Tensor:
        """The outputs of the member with the lowest Q, as in clipped double Q-learning."""
        if outputs.shape[0] == 1:
            return outputs[0]
        if not self.head.shape:
            return outputs.amin(0)
        member = self.head.mean(outputs).argmin(0, keepdim=True)
        return outputs.take_along_dim(member.unsqueeze(-1), 0)[0]

    def loss(self, outputs: Tensor, target: Tensor, name: str = "critic") -> LossInfo:
        """The members' summed loss under `name`, with their mean Q and their mean error."""
        head = self.head
        if outputs.shape[0] == 1 and target.ndim < outputs.ndim:  # nothing to sum or average
            outputs = outputs.squeeze(0)
            plain = outputs.detach()
            metrics = {"value": head.mean(plain), **head.metrics(target)}
            priority = head.priority(plain, target)
            return LossInfo({name: head.loss(outputs, target)}, metrics, priority)
        plain = outputs.detach()
        metrics = {"value": self.values.mean(plain), **head.metrics(target)}
        priority = head.priority(plain, target).mean(0)
        return LossInfo({name: head.loss(outputs, target).sum(0)}, metrics, priority)

    def score(self, features: Tensor | Keyed, action: Nest) -> Tensor:
        """Q, `[M, W, B]`, for an actor's loss: in eval mode, with a gradient for `action` alone."""
        with mode(self.values, training=False), frozen(self.values):
            return self.values.of(nest.detach(features), action)

    def best(
        self,
        features: Tensor | Keyed,
        masks: Sequence[Tensor | None],
        optimizer: ActionOptimizer | None = None,
    ) -> tuple[Nest, Tensor]:
        """The best legal action, and its outputs. The discrete leaves are exact, given the others.

        Args:
            features: The encoder's output.
            masks: Those of the action's leaves, as `ActionMasks` gives them.
            optimizer: Searches for the continuous leaves. Only an action with such leaves needs it.
        """
        values = self.values

        def best_value(candidates: list[Tensor]) -> Tensor:
            _, outputs = values.maximize(features, candidates, masks)
            return values.mean(outputs)

        floats: list[Tensor] = []
        with without_gradient():
            if specs := [spec for spec in values.specs if spec.is_continuous]:
                if optimizer is None:
                    raise ValueError(
                        "The best continuous action can only be found with an optimizer."
                    )
                like = without_keys(features)
                floats, _ = optimizer(best_value, specs, like.shape[:-1], like.device)
            return values.maximize(features, floats, masks)


class Actor(nn.Module):
    """An encoder of observations, and a backbone and heads that make a policy of its features.

    Args:
        encoder: Maps a percept to features, with the memory if there is one.
        layers: The backbone, as `build_backbone` gives it.
        heads: They make a distribution for each leaf of the action.
    """

    def __init__(self, encoder: EncodingNetwork, layers: nn.Module, heads: ActionHeads) -> None:
        super().__init__()
        self.encoder, self.layers, self.heads = encoder, layers, heads

    def forward(self, features: Tensor | Keyed, observation: Nest) -> Any:
        """The nest of distributions for the encoder's features, under the observation's masks."""
        if isinstance(features, Keyed):
            return self.heads(Keyed(self.layers(features.features), features.keys), observation)
        return self.heads(self.layers(features), observation)
