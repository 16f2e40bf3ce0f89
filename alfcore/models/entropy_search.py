"""Relative entropy policy search on tables, with each dual minimised exactly.

Each iteration finds the state-action distribution that maximises the expected reward minus 1 /
`eta` times its KL divergence from the previous one. Termination leads to an extra absorbing state.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from alfcore.models.tabular import Solution, TabularMDP
from alfcore.options import Count, Positive
from alfcore.options.checking import checked


@checked
def solve_by_reps(mdp: TabularMDP, eta: Positive = 200.0, iterations: Count = 25) -> Solution:
    """Return the `Solution` that relative entropy policy search finds (Peters et al. 2010).

    Each iteration minimises the dual (1 - gamma) <start, V> + log <prior, exp(eta d)> / eta over V,
    where d is the TD error and the prior is the previous state-action distribution.

    Args:
        mdp: The decision process to solve.
        eta: The step size, which is the inverse weight of the KL divergence from the prior.
        iterations: The number of policy updates.

    Raises:
        ValueError: If `eta` is too large for the dual to be minimised at these rewards.
    """
    whole = _absorbing(mdp)
    log_prior, values = _uniform(whole), torch.zeros_like(whole.start)

    def dual(values: Tensor) -> Tensor:
        return _dual(whole, log_prior, values, whole.td_error(values), eta)

    for _ in range(iterations):
        values = _minimized(dual, values)
        log_prior = primal(log_prior, eta * whole.td_error(values))
    return _solution(mdp, log_prior, eta * iterations)


@checked
def solve_by_qreps(mdp: TabularMDP, eta: Positive = 200.0, iterations: Count = 25) -> Solution:
    """Return the `Solution` that Q-REPS, logistic Q-learning, finds (Bas-Serrano et al. 2021).

    The arguments and the dual are those of `solve_by_reps`, but the dual is minimised over Q, with
    V the soft maximum of Q and R + gamma P V - Q as the error.
    """
    whole = _absorbing(mdp)
    log_prior, q = _uniform(whole), torch.zeros_like(whole.rewards)

    def soft_values(q: Tensor) -> Tensor:
        return (log_prior.log_softmax(1) + eta * q).logsumexp(1) / eta

    def dual(q: Tensor) -> Tensor:
        values = soft_values(q)
        return _dual(whole, log_prior, values, whole.q_values(values) - q, eta)

    for _ in range(iterations):
        q = _minimized(dual, q)
        values = soft_values(q)
        visits = primal(log_prior, eta * (whole.q_values(values) - q)).logsumexp(1, keepdim=True)
        log_prior = visits + log_prior.log_softmax(1) + eta * (q - values[:, None])
    return _solution(mdp, log_prior, eta * iterations)


def primal(log_prior: Tensor, exponent: Tensor) -> Tensor:
    """The log of prior exp(exponent), normalised over all pairs. Nothing underflows."""
    return (log_prior + exponent).flatten().log_softmax(0).view_as(log_prior)


def _solution(mdp: TabularMDP, log_measure: Tensor, reach: float) -> Solution:
    """Evaluate the policy, and raise if it misses the bound that exact minimisation ensures."""
    found, best = mdp.evaluate(log_measure[:-1].softmax(1)), mdp.value_iteration().value
    bound = 2 * math.log(log_measure.numel()) / reach / (1 - mdp.gamma)
    if not best - found.value <= bound + 1e-3 * abs(best):
        raise ValueError("At these rewards, eta makes the duals too sharp to minimise. Lower it.")
    return found


def _dual(mdp: TabularMDP, log_prior: Tensor, values: Tensor, errors: Tensor, eta: float) -> Tensor:
    inflow: Tensor = (1 - mdp.gamma) * mdp.start.dot(values)
    return inflow + torch.logsumexp(log_prior + eta * errors, (0, 1)) / eta


@torch.enable_grad()
def _minimized(function: Callable[[Tensor], Tensor], start: Tensor) -> Tensor:
    point = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS(
        [point],
        max_iter=200,
        tolerance_grad=1e-8,
        tolerance_change=1e-14,
        history_size=20,
        line_search_fn="strong_wolfe",
    )

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := function(point)).backward()
        return value

    optimizer.step(closure)
    return point.detach()


def _absorbing(mdp: TabularMDP) -> TabularMDP:
    transitions = pad(mdp.transitions, (0, 1, 0, 0, 0, 1))
    transitions[..., -1] = (1 - transitions.sum(-1)).clamp_min(0)
    return TabularMDP(
        transitions, pad(mdp.rewards, (0, 0, 0, 1)), pad(mdp.start, (0, 1)), mdp.gamma
    )


def _uniform(mdp: TabularMDP) -> Tensor:
    return primal(torch.zeros_like(mdp.rewards), torch.zeros(()))
