"""Returns and advantages of `[T, B]` sequences.

The arguments are fields of a `TimeStep`: `rewards[t]` and `discounts[t]` result from the action
at `t - 1`, and `values[t]` is the value of the observation at `t`. `step_types` cuts traces and
`discounts` bootstraps, so truncation and termination need no special case. Vector rewards and
values are `[T, B, R]`.

Results have the shape of `values` and carry no gradient. Rows that start no transition (LAST
steps and the final row) hold their own value, which is an advantage of 0.
"""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from alfcore.steps import valid_mask

Scalar: TypeAlias = float | Tensor


@torch.no_grad()
def td_lambda_return(
    rewards: Tensor,
    values: Tensor,
    step_types: Tensor,
    discounts: Tensor,
    gamma: Scalar,
    td_lambda: Scalar,
) -> Tensor:
    """Return the TD(lambda) target of each step of a sequence (Sutton 1988).

    G[t] = r[t+1] + gamma d[t+1] ((1 - lambda) V[t+1] + lambda G[t+1]). On LAST steps and in the
    final row, G is V. The result has the shape of `values`, and no gradient.

    Args:
        rewards: `TimeStep.reward`, `[T, B]` or `[T, B, R]`. Row t results from the action at t - 1.
        values: The value of each step's observation, shaped like `rewards`.
        step_types: `TimeStep.step_type`, `[T, B]`. No return reaches past a LAST step.
        discounts: `TimeStep.discount`, `[T, B]`, which is 0 where an episode terminated.
        gamma: The discount factor.
        td_lambda: From 0 for the one-step target to 1 for the Monte Carlo return. It may be shaped
            like `rewards`, to give each G[t] its own.
    """
    valid, reward, discount = _transitions(rewards, values, step_types, discounts, gamma)
    bias = torch.where(valid, reward + discount * (1 - td_lambda) * _next(values), values)
    return _solve_backwards(bias, gain=valid * discount * td_lambda)


def discounted_return(
    rewards: Tensor, values: Tensor, step_types: Tensor, discounts: Tensor, gamma: Scalar
) -> Tensor:
    """Return the Monte Carlo return of each step: G[t] = r[t+1] + gamma d[t+1] G[t+1].

    It bootstraps from `values` where an episode is truncated or the data ends. The arguments and
    the result are those of `td_lambda_return` with a lambda of 1: `[T, B]`, without gradient.
    """
    return td_lambda_return(rewards, values, step_types, discounts, gamma, 1.0)


@torch.no_grad()
def generalized_advantage(
    rewards: Tensor,
    values: Tensor,
    step_types: Tensor,
    discounts: Tensor,
    gamma: Scalar,
    gae_lambda: Scalar,
) -> Tensor:
    """Return the generalised advantage estimate (GAE) of each step (Schulman et al. 2016).

    A[t] is the TD(lambda) return minus V[t], and is 0 on LAST steps and in the final row. The
    result has the shape of `values`, and no gradient.

    Args:
        rewards: `TimeStep.reward`, `[T, B]` or `[T, B, R]`. Row t results from the action at t - 1.
        values: The value of each step's observation, shaped like `rewards`.
        step_types: `TimeStep.step_type`, `[T, B]`. No estimate reaches past a LAST step.
        discounts: `TimeStep.discount`, `[T, B]`, which is 0 where an episode terminated.
        gamma: The discount factor.
        gae_lambda: From 0 for the one-step TD error to 1 for the Monte Carlo advantage.

    Examples:
        >>> import torch
        >>> from alfcore.ops import generalized_advantage
        >>> rewards, values = torch.tensor([[0.0], [1.0], [1.0]]), torch.zeros(3, 1)
        >>> step_types, discounts = torch.tensor([[0], [1], [2]]), torch.tensor([[1], [1], [0]])
        >>> generalized_advantage(rewards, values, step_types, discounts, 1.0, 0.5).tolist()
        [[1.5], [1.0], [0.0]]
    """
    return td_lambda_return(rewards, values, step_types, discounts, gamma, gae_lambda) - values


@torch.no_grad()
def vtrace(
    rewards: Tensor,
    values: Tensor,
    step_types: Tensor,
    discounts: Tensor,
    gamma: Scalar,
    log_ratios: Tensor,
    td_lambda: Scalar = 1.0,
    max_ratio: float = 1.0,
) -> Tensor:
    """Return the V-trace target of each step, for data of another policy (Espeholt et al. 2018).

    v[t] = V[t] + rho[t] (delta[t] + gamma d[t+1] lambda (v[t+1] - V[t+1])), where delta is the TD
    error and rho the capped probability ratio. v - V is the advantage for the policy gradient, with
    rho in it. The other arguments and the result are as in `td_lambda_return`.

    Args:
        log_ratios: The log-probability of each row's action under the policy that is trained, less
            that under the policy that chose it, `[T, B]`.
        max_ratio: The cap on the ratios.
    """
    _require_shape(rewards.shape[:2], log_ratios=log_ratios)
    valid, reward, discount = _transitions(rewards, values, step_types, discounts, gamma)
    ratio = torch.where(valid, log_ratios.reshape(valid.shape).exp().clamp_max(max_ratio), 0.0)
    error = torch.where(valid, reward + discount * _next(values) - values, 0.0)
    return values + _solve_backwards(ratio * error, gain=ratio * discount * td_lambda)


@torch.no_grad()
def n_step_return(
    rewards: Tensor,
    values: Tensor,
    step_types: Tensor,
    discounts: Tensor,
    gamma: Scalar,
    n_step: int = 1,
) -> Tensor:
    """Return each step's n-step target: `n_step` discounted rewards, plus the value after them.

    Fewer rewards are summed where the episode or the data ends. The other arguments and the result
    are as in `td_lambda_return`: `[T, B]`, without gradient.
    """
    _require_steps(n_step)
    valid, reward, discount = _transitions(rewards, values, step_types, discounts, gamma)
    target = values
    for _ in range(n_step):
        target = torch.where(valid, reward + discount * _next(target), values)
    return target


def n_step_transitions(
    rewards: Tensor, step_types: Tensor, discounts: Tensor, gamma: Scalar, n_step: int = 1
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the parts of the n-step target that need no values, for when values are costly.

    The arguments are as in `td_lambda_return`, with scalar rewards. The result is
    `(reward, discount, row)`, each `[T, B]`, and the target is
    `reward + discount * values.gather(0, row)`.
    """
    _require_steps(n_step)
    if rewards.ndim != 2:
        raise ValueError(f"The rewards must be [T, B], but have shape {tuple(rewards.shape)}.")
    valid, reward, discount = _transitions(rewards, rewards, step_types, discounts, gamma)
    own = torch.arange(len(rewards), device=rewards.device)[:, None].expand_as(rewards)
    total, factor, row = torch.zeros_like(rewards), torch.ones_like(rewards), own
    for _ in range(n_step):
        total = torch.where(valid, reward + discount * _next(total), 0.0)
        factor = torch.where(valid, discount * _next(factor), 1.0)
        row = torch.where(valid, _next(row), own)
    return total, factor, row


@torch.no_grad()
def soft_return(
    rewards: Tensor,
    values: Tensor,
    step_types: Tensor,
    discounts: Tensor,
    gamma: Scalar,
    entropies: Tensor,
    temperature: Scalar,
    ensemble: Literal["min", "mean"] | None = None,
) -> Tensor:
    """Return the entropy-regularised return: G[t] = r[t+1] + temperature H[t] + gamma d G[t+1].

    `entropies` holds the policy's entropy H at each step, shaped like `rewards`. With `ensemble`,
    `values` has a last dimension of members, which is reduced by "min" or "mean". The other
    arguments and the result are as in `td_lambda_return`: `[T, B]`, without gradient.
    """
    if ensemble is not None:
        if ensemble not in ("min", "mean"):
            raise ValueError(f"ensemble must be 'min', 'mean' or None, but got {ensemble!r}.")
        values = values.amin(-1) if ensemble == "min" else values.mean(-1)
    _require_shape(rewards.shape, entropies=entropies)
    rewards = rewards + temperature * entropies.roll(1, 0)
    return discounted_return(rewards, values, step_types, discounts, gamma)


def running_sum(terms: Tensor, gains: Tensor) -> Tensor:
    """Return the discounted cumulative sum over time: x[t] = terms[t] + gains[t] x[t-1].

    Args:
        terms: The values to add up, `[T, ...]`. The result has the same shape.
        gains: The factor on the sum so far, `[T, ...]`, where 0 restarts it. `gains[0]` is unused.
    """
    gains = torch.cat([torch.zeros_like(gains[:1]), gains[1:]])
    return _solve_backwards(terms.flip(0), gains.flip(0)).flip(0)


def _transitions(
    rewards: Tensor, values: Tensor, step_types: Tensor, discounts: Tensor, gamma: Scalar
) -> tuple[Tensor, Tensor, Tensor]:
    """For each row: whether a transition starts there, and its reward and total discount."""
    _require_shape(rewards.shape, values=values)
    _require_shape(rewards.shape[:2], step_types=step_types, discounts=discounts)
    shape = (*step_types.shape, *[1] * (rewards.ndim - step_types.ndim))
    valid, discount = valid_mask(step_types), gamma * _next(discounts)
    return valid.reshape(shape), _next(rewards), discount.reshape(shape)


def _next(sequence: Tensor) -> Tensor:
    return sequence.roll(-1, 0)


def _solve_backwards(bias: Tensor, gain: Tensor) -> Tensor:
    """x[t] = bias[t] + gain[t] x[t+1], where the final gain is 0.

    Each round doubles the span that a row has absorbed, so log T rounds replace a loop over T.
    """
    span = 1
    while span < len(bias):
        bias, gain = bias + gain * bias.roll(-span, 0), gain * gain.roll(-span, 0)
        span *= 2
    return bias


def _require_steps(n_step: int) -> None:
    if n_step < 1:
        raise ValueError(f"n_step must be at least 1, but got {n_step}.")


def _require_shape(shape: torch.Size, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if tensor.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}, but the rewards call for {tuple(shape)}."
            )


def scalar_reward(
    rewards: Tensor, batch_ndim: int, weights: Sequence[float] | None = None
) -> Tensor:
    """Return the weighted sum of a vector reward's components, `[*batch]`.

    Args:
        rewards: `[*batch, ...]`. A scalar reward without weights is returned as it is.
        batch_ndim: The number of batch dimensions.
        weights: One weight for each component. By default all are 1.
    """
    if rewards.ndim == batch_ndim and weights is None:
        return rewards
    parts = rewards.reshape(*rewards.shape[:batch_ndim], -1)
    if weights and len(weights) != parts.shape[-1]:
        raise ValueError(
            f"reward_weights has {len(weights)} entries, but the reward has {parts.shape[-1]}."
        )
    return (parts * parts.new_tensor(weights) if weights else parts).sum(-1)
