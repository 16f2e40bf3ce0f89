"""A nest of distributions as one distribution over nests, whose leaves are independent."""

import functools
import operator
from collections.abc import Callable

import torch
import torch.distributions as td
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import join_path


def sample_action_distribution(distributions: Nest) -> Nest:
    """Draw one sample from each distribution of a nest, without gradients."""
    return nest.map_structure(lambda distribution: distribution.sample(), distributions)


def rsample_action_distribution(distributions: Nest) -> Nest:
    """Draw a reparameterised sample, which carries gradients, from each distribution of a nest.

    Raises:
        TypeError: If a distribution has no `rsample`, as discrete ones do not.
    """

    def rsample(path: str, distribution: td.Distribution) -> Tensor:
        if not distribution.has_rsample:
            raise TypeError(
                f"{_name(path)} is a {type(distribution).__name__}, which has no rsample. "
                "Use sample_action_distribution."
            )
        return distribution.rsample()

    return nest.map_structure_with_path(rsample, distributions)


def get_mode(distributions: Nest) -> Nest:
    """Return the most likely value of each distribution of a nest."""
    return nest.map_structure(_mode, distributions)


def epsilon_greedy_sample(distributions: Nest, eps: float | Tensor) -> Nest:
    """Return a sample from the distributions with probability `eps`, and otherwise their mode.

    The exploring action is drawn from the distributions themselves, not uniformly. So this is not
    the epsilon-greedy exploration of Q-learning: for uniform actions, use `RandomActions`.

    Args:
        distributions: A nest of distributions with one batch shape.
        eps: The probability of sampling. Each row of the batch decides once, for all leaves.
    """
    mode, batch_shape = get_mode(distributions), _batch_shape(distributions)
    explore = torch.rand(batch_shape, device=nest.flatten(mode)[0].device) < eps
    return nest.where(explore, sample_action_distribution(distributions), mode)


def compute_log_probability(distributions: Nest, actions: Nest) -> Tensor:
    """Return the joint log-probability of a nest of actions, summed over the leaves.

    Args:
        distributions: A nest of distributions with one batch shape, `[*batch]`.
        actions: A matching nest of `[*batch, *event]`, which gives a result of `[*batch]`. Further
            dimensions in front hold several samples, and are kept. Nothing else broadcasts.

    Examples:
        >>> import torch
        >>> from alfcore.distributions import Categorical, compute_log_probability
        >>> policy = {"a": Categorical(torch.zeros(1, 2)), "b": Categorical(torch.zeros(1, 4))}
        >>> compute_log_probability(policy, {"a": torch.tensor([0]), "b": torch.tensor([3])}).exp()
        tensor([0.1250])
    """
    nest.assert_same_structure(distributions, actions)
    draws = None
    for (path, distribution), action in zip(
        nest.flatten_with_path(distributions), nest.flatten(actions), strict=True
    ):
        shape = (*distribution.batch_shape, *distribution.event_shape)
        draws = action.shape[: max(action.ndim - len(shape), 0)] if draws is None else draws
        if action.shape != (*draws, *shape):
            raise ValueError(
                f"{join_path('action', path)} has shape {tuple(action.shape)}, but its "
                f"distribution gives {shape}."
            )
    return _sum_leaves(lambda p, action: p.log_prob(action), distributions, actions)


def compute_entropy(distributions: Nest) -> Tensor:
    """Return the entropy of a nest of distributions, `[*batch]`, summed over the leaves.

    A leaf whose entropy has no closed form contributes an unbiased estimate from one sample.
    """

    def entropy(p: td.Distribution) -> Tensor:
        try:
            return p.entropy()
        except NotImplementedError:
            return _estimate(p, lambda value: -p.log_prob(value))

    return _sum_leaves(entropy, distributions)


def compute_kl(first: Nest, second: Nest) -> Tensor:
    """Return KL(first || second) of two nests of distributions, `[*batch]`, summed over leaves.

    A leaf whose divergence has no closed form contributes an unbiased estimate from one sample.
    """

    def kl(p: td.Distribution, q: td.Distribution) -> Tensor:
        if (p.batch_shape, p.event_shape) != (q.batch_shape, q.event_shape):
            raise ValueError(f"Cannot compare distributions of different shapes: {p} and {q}.")
        try:
            return td.kl_divergence(p, q)
        except NotImplementedError:
            return _estimate(p, lambda value: p.log_prob(value) - q.log_prob(value))

    nest.assert_same_structure(first, second)
    return _sum_leaves(kl, first, second)


def _estimate(p: td.Distribution, func: Callable[[Tensor], Tensor]) -> Tensor:
    """E[func(x)] under p from one draw. Its gradient is unbiased too."""
    if p.has_rsample:
        return func(p.rsample())
    value = p.sample()
    log_prob = p.log_prob(value)
    # The factor is 1, and its gradient is the score function.
    return func(value) * (log_prob - log_prob.detach()).exp()


def _sum_leaves(func: Callable[..., Tensor], distributions: Nest, *others: Nest) -> Tensor:
    _batch_shape(distributions)
    terms = map(func, nest.flatten(distributions), *map(nest.flatten, others))
    return functools.reduce(operator.add, terms)


def _batch_shape(distributions: Nest) -> torch.Size:
    first, *others = nest.flatten(distributions)
    if any(other.batch_shape != first.batch_shape for other in others):
        leaves = nest.flatten_with_path(distributions)
        shapes = {path: tuple(leaf.batch_shape) for path, leaf in leaves}
        raise ValueError(
            f"The distributions differ in batch shape: {shapes}. Wrap one that has a value for "
            "each element in torch.distributions.Independent."
        )
    return first.batch_shape  # type: ignore[no-any-return]


def _mode(distribution: td.Distribution) -> Tensor:
    """`mode`, also for torch's classes where it is missing or NaN."""
    match distribution:
        case td.Independent():
            return _mode(distribution.base_dist)
        case td.Bernoulli():
            return (distribution.logits > 0).to(distribution.logits.dtype)
        case td.Beta():
            return torch.where(distribution.mode.isnan(), distribution.mean, distribution.mode)
    try:
        return distribution.mode
    except NotImplementedError:
        if not isinstance(distribution, td.TransformedDistribution):
            raise
        return td.ComposeTransform(distribution.transforms)(_mode(distribution.base_dist))  # type: ignore[no-any-return]


def _name(path: str) -> str:
    return f"The distribution at {path!r}" if path else "The distribution"
