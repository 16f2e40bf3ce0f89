"""Distributions over integer leaves."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from alfcore.distributions.base import Family, Shape, kl_within
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.specs.masks import choices_per_element
from alfcore.specs.tensor_spec import as_operand

# The logit of a masked choice. Like -inf it has probability 0, but products with it are not NaN.
_FORBIDDEN = -1e9


class Categorical(Family, parameters=["logits"], settings=["spec"]):
    """An independent categorical distribution for each element of a discrete action, with masks.

    Args:
        logits: `[*batch, *spec.shape, num_choices]`. Position 0 stands for the spec's minimum.
        spec: The spec of one sample. Its elements may differ in minimum and in number of choices.
            By default a sample is one int64 that starts at 0.
        mask: True where a choice is allowed, shaped like `logits`. An element with no allowed
            choice, as on a final step, is left unmasked.

    Examples:
        >>> import torch
        >>> from alfcore.distributions import Categorical
        >>> Categorical(torch.zeros(1, 3), mask=torch.tensor([[True, False, True]])).probs
        tensor([[0.5000, 0.0000, 0.5000]])
    """

    def __init__(
        self, logits: Tensor, spec: BoundedTensorSpec | None = None, mask: Tensor | None = None
    ) -> None:
        if mask is not None and mask.shape != logits.shape:
            raise ValueError(
                f"mask has shape {tuple(mask.shape)}, but logits has {tuple(logits.shape)}."
            )
        exists = None
        if spec is not None and (spec.minimum.ndim or spec.maximum.ndim):
            choices = torch.arange(logits.shape[-1], device=logits.device)
            exists = choices < as_operand(choices_per_element(spec)[..., None], choices)
            logits = torch.where(exists, logits, _FORBIDDEN)
        if mask is not None:
            mask = mask.bool() if exists is None else mask.bool() & exists
            logits = torch.where(mask | ~mask.any(-1, keepdim=True), logits, _FORBIDDEN)
        self.logits, self.spec = logits, spec
        self._is_offset = spec is not None and (spec.minimum.ndim > 0 or bool(spec.minimum))
        super().__init__(logits.shape[:-1], 0 if spec is None else spec.ndim)

    @property
    def log_probs(self) -> Tensor:
        """The log-probability of each choice, `[*batch, *spec.shape, num_choices]`."""
        return self.logits.log_softmax(-1)

    @property
    def probs(self) -> Tensor:
        """The probability of each choice, `[*batch, *spec.shape, num_choices]`."""
        return self.logits.softmax(-1)

    @property
    def mode(self) -> Tensor:
        return self._to_value(self.logits.argmax(-1))

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        # The Gumbel-max trick, which compiles to far less than torch.multinomial does.
        uniform = torch.rand((*sample_shape, *self.logits.shape), device=self.logits.device)
        noise = uniform.clamp_min_(1e-30).log_().neg_().log_()
        return self._to_value((self.logits - noise).argmax(-1))

    def log_prob(self, value: Tensor) -> Tensor:
        index = value.long()
        if self.spec and self._is_offset:
            index = index - as_operand(self.spec.minimum, index)
        log_probs = self.log_probs
        if index.ndim >= log_probs.ndim:  # several draws
            log_probs = log_probs.expand(*index.shape, -1)
        return self._sum_event(log_probs.gather(-1, index.unsqueeze(-1)).squeeze(-1))

    def entropy(self) -> Tensor:
        log_probs = self.log_probs.clamp_min(_FORBIDDEN)
        return -self._sum_event((log_probs.exp() * log_probs).sum(-1))

    def max_entropy(self) -> Tensor:
        """Return the entropy, `[*batch]`, of a uniform distribution over the allowed choices."""
        return self._sum_event((self.logits > _FORBIDDEN).sum(-1).log())

    def kl_from_uniform(self) -> Tensor:
        """Return KL(u || self), `[*batch]`, where u is uniform over the allowed choices.

        Unlike the entropy, it grows without limit as the probability of a choice nears 0.
        """
        is_allowed = self.logits > _FORBIDDEN
        count = is_allowed.sum(-1)
        mean_log_prob = torch.where(is_allowed, self.log_probs, 0.0).sum(-1) / count
        return -self._sum_event(mean_log_prob + count.log())

    def _to_value(self, index: Tensor) -> Tensor:
        if self.spec is None:
            return index
        if self._is_offset:
            index = index + as_operand(self.spec.minimum, index)
        return index if self.spec.dtype == torch.int64 else index.to(self.spec.dtype)


def is_index(spec: BoundedTensorSpec) -> bool:
    """Whether every value is the position of its choice, as `argmax` gives that."""
    is_uniform = not (spec.minimum.ndim or spec.maximum.ndim)
    return is_uniform and spec.dtype == torch.int64 and not spec.minimum


class Bernoulli(Family, parameters=["logits"], settings=["spec"]):
    """An independent Bernoulli distribution, over 0 and 1, for each element of a tensor.

    Args:
        logits: The log-odds of a 1, `[*batch, *spec.shape]`.
        spec: The shape and dtype of one sample.
    """

    def __init__(self, logits: Tensor, spec: TensorSpec) -> None:
        self.logits, self.spec = logits, spec
        super().__init__(logits.shape, spec.ndim)

    @property
    def mode(self) -> Tensor:
        return (self.logits > 0).to(self.spec.dtype)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        uniform = torch.rand((*sample_shape, *self.logits.shape), device=self.logits.device)
        return (uniform < self.logits.sigmoid()).to(self.spec.dtype)

    def log_prob(self, value: Tensor) -> Tensor:
        return self._sum_event(logsigmoid(torch.where(value.bool(), self.logits, -self.logits)))

    def entropy(self) -> Tensor:
        return self._cross_entropy(self)

    def _cross_entropy(self, other: "Bernoulli") -> Tensor:
        one = self.logits.sigmoid()
        return -self._sum_event(
            one * logsigmoid(other.logits) + (1 - one) * logsigmoid(-other.logits)
        )


@kl_within(Categorical)
def _categorical_kl(p: Categorical, q: Categorical) -> Tensor:
    log_p, log_q = p.log_probs.clamp_min(_FORBIDDEN), q.log_probs.clamp_min(_FORBIDDEN)
    return p._sum_event((log_p.exp() * (log_p - log_q)).sum(-1))


@kl_within(Bernoulli)
def _bernoulli_kl(p: Bernoulli, q: Bernoulli) -> Tensor:
    return p._cross_entropy(q) - p.entropy()
