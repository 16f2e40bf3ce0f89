"""Relative entropy policy search on tables, with each dual minimised exactly.

An iteration finds the measure over states and actions with the most reward, less its relative
entropy to the one before over `eta`. A termination leads to one more state, which pays nothing.
"""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

from alfcore.models.tabular import Solution, TabularMDP
from alfcore.options import Count, Positive, checked

# A dual's slope is the flow into each state less the flow out, of a total of 1.
_MOST_IMBALANCE, _RETRIES = 1e-2, 20


@checked
def solve_by_reps(mdp: TabularMDP, eta: Positive = 200.0, iterations: Count = 25) -> Solution:
    """Minimises (1 - g) <start, V> + log <prior, exp(eta d)> / eta (Peters et al. 2010)."""
    whole = _absorbing(mdp)
    log_prior, values = _uniform(whole), torch.zeros_like(whole.start)

    def dual(values: Tensor, eta: float) -> Tensor:
        return _dual(whole, log_prior, values, whole.td_error(values), eta)

    for _ in range(iterations):
        values, eta = _solved(dual, values, eta)
        log_prior = primal(log_prior, eta * whole.td_error(values))
    return mdp.evaluate(log_prior[:-1].softmax(1))


@checked
def solve_by_qreps(mdp: TabularMDP, eta: Positive = 200.0, iterations: Count = 25) -> Solution:
    """The same with R + g P V - Q for d, and V the soft maximum of Q (Bas-Serrano et al. 2021)."""
    whole = _absorbing(mdp)
    log_prior, q = _uniform(whole), torch.zeros_like(whole.rewards)

    def soft_values(q: Tensor, eta: float) -> Tensor:
        return (log_prior.log_softmax(1) + eta * q).logsumexp(1) / eta

    def dual(q: Tensor, eta: float) -> Tensor:
        values = soft_values(q, eta)
        return _dual(whole, log_prior, values, whole.q_values(values) - q, eta)

    for _ in range(iterations):
        q, eta = _solved(dual, q, eta)
        values = soft_values(q, eta)
        visits = primal(log_prior, eta * (whole.q_values(values) - q)).logsumexp(1, keepdim=True)
        log_prior = visits + log_prior.log_softmax(1) + eta * (q - values[:, None])
    return mdp.evaluate(log_prior[:-1].softmax(1))


def primal(log_prior: Tensor, exponent: Tensor) -> Tensor:
    """The log of prior exp(exponent), normalised over all pairs. Nothing underflows."""
    return (log_prior + exponent).flatten().log_softmax(0).view_as(log_prior)


def _dual(mdp: TabularMDP, log_prior: Tensor, values: Tensor, errors: Tensor, eta: float) -> Tensor:
    inflow: Tensor = (1 - mdp.gamma) * mdp.start.dot(values)
    return inflow + torch.logsumexp(log_prior + eta * errors, (0, 1)) / eta


def _solved(
    dual: Callable[[Tensor, float], Tensor], start: Tensor, eta: float
) -> tuple[Tensor, float]:
    """The minimum, and its `eta`. That falls while the dual is too sharp for L-BFGS."""
    for _ in range(_RETRIES):
        point, imbalance = _minimized(partial(dual, eta=eta), start)  # type: ignore[call-arg]
        if imbalance < _MOST_IMBALANCE:
            return point, eta
        eta /= 4
    raise ValueError("An iteration left too sharp a measure to go on from. Use a smaller eta.")


@torch.enable_grad()
def _minimized(function: Callable[[Tensor], Tensor], start: Tensor) -> tuple[Tensor, float]:
    """The point found, and the size of the slope that is left there."""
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
    return point.detach(), float(torch.autograd.grad(function(point), point)[0].abs().sum())


def _absorbing(mdp: TabularMDP) -> TabularMDP:
    transitions = pad(mdp.transitions, (0, 1, 0, 0, 0, 1))
    transitions[..., -1] = (1 - transitions.sum(-1)).clamp_min(0)
    return TabularMDP(
        transitions, pad(mdp.rewards, (0, 0, 0, 1)), pad(mdp.start, (0, 1)), mdp.gamma
    )


def _uniform(mdp: TabularMDP) -> Tensor:
    return primal(torch.zeros_like(mdp.rewards), torch.zeros(()))
