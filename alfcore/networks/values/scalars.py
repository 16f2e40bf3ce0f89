"""Values and rewards as distributions over a fixed support, so that no loss depends on scale."""

import math

import torch
from torch import Tensor, nn

from alfcore.networks.heads import Projection


class ScalarHead(nn.Module):
    """Predicts a value or reward as a categorical distribution, as MuZero does.

    The bins are the integers of h(x) = sign(x) (sqrt(|x| + 1) - 1) (Schrittwieser et al. 2020), so
    the loss does not grow with the targets' scale. Predictions start near 0.

    Args:
        input_size: The number of features.
        value_limit: The bins cover at least the range from -value_limit to value_limit.
    """

    support: Tensor

    def __init__(self, input_size: int, value_limit: float) -> None:
        super().__init__()
        reach = math.ceil(math.sqrt(value_limit + 1) - 1)
        self.register_buffer("support", torch.arange(-reach, reach + 1.0), persistent=False)
        self.logits = Projection(input_size, (len(self.support),))
        # Mass that is left on far bins would blur small values for a long time.
        self.logits.bias.detach().copy_(-2 * self.support.abs().log1p())

    def forward(self, features: Tensor) -> Tensor:
        """Return the predicted number, `[...]`, for features `[..., input_size]`."""
        mean: Tensor = self.logits(features).softmax(-1) @ self.support
        return mean * (mean.abs() + 2)

    def loss(self, features: Tensor, target: Tensor) -> Tensor:
        """Return the cross-entropy, `[...]`, with `target` split between its two nearest bins."""
        squeezed = (target.sign() * ((target.abs() + 1).sqrt() - 1)).detach()
        squeezed = squeezed.clamp(self.support[0], self.support[-1])
        weights = (1 - (squeezed[..., None] - self.support).abs()).clamp_min(0)
        return -torch.sum(weights * self.logits(features).log_softmax(-1), -1)
