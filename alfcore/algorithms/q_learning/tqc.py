"""Truncated quantile critics (Kuznetsov et al. 2020)."""

from typing import Any

from torch import Tensor
from typing_extensions import override

from alfcore.algorithms.q_learning.sac import SAC
from alfcore.algorithms.toolkit.critic import Critic
from alfcore.networks import NamedValueHead, QuantileValue
from alfcore.options import Whole


class TruncatedCritic(Critic):
    """A critic whose members pool their quantiles, of which the lowest `kept` make the target."""

    def __init__(self, critic: Critic, kept: int) -> None:
        super().__init__(critic.encoder, critic.values)
        self.kept = kept

    @override
    def cautious(self, outputs: Tensor) -> Tensor:
        pooled = outputs.movedim(0, -2).flatten(-2)
        return pooled.sort(-1).values[..., : self.kept]


class TQC(SAC):
    """SAC with quantile critics, whose targets leave out the highest quantiles of all.

    It is off-policy, and takes continuous, discrete and mixed actions with finite bounds.
    """

    value_head: NamedValueHead | None = QuantileValue(25)
    dropped_quantiles: Whole = 2
    """How many of the highest quantiles a target leaves out, for each critic."""

    @override
    def build_critic(self, **options: Any) -> Critic:
        head, dropped = self.value_head, self.dropped_quantiles
        if not isinstance(head, QuantileValue) or head.quantiles <= dropped:
            raise ValueError(
                f"TQC needs a value_head of more than dropped_quantiles={dropped} quantiles, but "
                f"got {head}."
            )
        kept = self.critics * (head.quantiles - dropped)
        return TruncatedCritic(super().build_critic(**options), kept)

    @override
    def combine_critics(self, q: Tensor) -> Tensor:
        """The critics' mean, as their targets are cautious already."""
        return q.mean(0)
