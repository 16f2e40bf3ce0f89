"""Update rules: from a loss to new parameters."""

import abc
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.optim.adam import adam

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks.network import without_gradient
from alfcore.steps.experience import is_readable
from alfcore.storage.forms import require_like
from alfcore.unstable import has_step_hooks

OptimizerLike: TypeAlias = (
    Literal["adam", "adamw", "rmsprop", "sgd"] | Callable[..., torch.optim.Optimizer]
)
"""A name, or anything called as `(parameters, lr=...)` that gives a `torch.optim` optimizer."""

_OPTIMIZERS: dict[str, tuple[Callable[..., torch.optim.Optimizer], dict[str, Any]]] = {
    "adam": (torch.optim.Adam, {"eps": 1e-5, "fused": True}),
    "adamw": (torch.optim.AdamW, {"eps": 1e-5, "fused": True}),
    "rmsprop": (torch.optim.RMSprop, {"eps": 1e-5}),
    "sgd": (torch.optim.SGD, {}),
}
_ADAM_SETTINGS = "eps", "weight_decay", "decoupled_weight_decay", "amsgrad", "maximize", "fused"


class Outcome(NamedTuple):
    """A step's losses and metrics on one batch, as scalars by dotted name."""

    losses: dict[str, Tensor]
    metrics: dict[str, Tensor]
    priority: Any = ()


class Objective:
    """The loss on one batch as a function of the parameters, as an `UpdateRule` receives it.

    The learner builds it. `parameters` lists the tensors that the rule trains.
    """

    def __init__(
        self,
        parameters: Mapping[str, Tensor],
        loss_names: Sequence[str],
        current: Outcome,
        evaluate: Callable[[Sequence[Tensor]], Outcome],
    ) -> None:
        self.parameters = list(parameters.values())
        self._names, self._loss_names = list(parameters), loss_names
        self._current, self._evaluate = current, evaluate

    def __call__(
        self, parameters: Sequence[Tensor] | None = None
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the differentiable loss and metrics, at `parameters` or at the current values."""
        losses, metrics, _ = self._current if parameters is None else self._evaluate(parameters)
        first, *others = (losses[name] for name in self._loss_names)
        return sum(others, first), metrics

    def gradient(self) -> list[Tensor]:
        """Return the gradient of the loss for each parameter, at the current values.

        Raises:
            ValueError: If a parameter has been frozen, or no gradient reaches it.
        """
        if frozen := [
            n for n, p in zip(self._names, self.parameters, strict=True) if not p.requires_grad
        ]:
            raise ValueError(f"{frozen} were frozen during the run. Freeze them between runs.")
        loss, _ = self()
        gradients: Sequence[Any] = [None] * len(self.parameters)
        if loss.requires_grad:
            gradients = torch.autograd.grad(
                loss, self.parameters, retain_graph=True, allow_unused=True
            )
        if unused := [name for name, g in zip(self._names, gradients, strict=True) if g is None]:
            raise ValueError(
                f"No gradient reaches {unused} from the losses {list(self._loss_names)}. "
                "Train them with a loss, or freeze them with requires_grad_(False)."
            )
        return list(gradients)


class UpdateRule(abc.ABC):
    """The base of the rules that turn a loss into a change of parameters.

    `direction` only reads, and `apply` only writes. In between, the learner checks that all is
    finite. Mark either method `@eager` to let it loop or branch on values, as a line search does.
    """

    def initial_state(self, parameters: Sequence[Tensor]) -> Nest:
        """Return the state that `apply` keeps between updates, which the learner holds."""
        return ()

    def save(self, state: Nest) -> Any:
        """Return `state` as plain data and tensors, for a checkpoint."""
        return nest.flatten(state)

    def restore(self, saved: Any, parameters: Sequence[Tensor]) -> Nest:
        """Return the state that `save` turned into `saved`, on the device of `parameters`."""
        leaves = nest.to_device(saved, parameters[0].device)
        return nest.pack_sequence_as(self.initial_state(parameters), leaves)

    def direction(self, objective: Objective) -> list[Tensor]:
        """Return one tensor for each parameter to pass to `apply`, by default the gradient."""
        return objective.gradient()

    @abc.abstractmethod
    def apply(self, parameters: Sequence[Tensor], direction: Sequence[Tensor], state: Nest) -> None:
        """Update the parameters from `direction`, and the tensors of `state`, in place."""


class OptimizerState(NamedTuple):
    optimizer: torch.optim.Optimizer
    slots: list[dict[str, Any]]
    """The optimizer's tensors for each parameter, which its first step creates."""


class Optimize(UpdateRule):
    """The default update rule, which clips the gradient and steps a `torch.optim` optimizer.

    Args:
        learning_rate: A number, or a tensor such as a scheduled option, which is read at each step.
        optimizer: A name, or a callable `(parameters, lr=...)` that returns an optimizer.
        max_grad_norm: Clip the joint norm of all gradients to this. `None` does not clip.
        rate_factor: A tensor that multiplies the learning rate, and is also read at each step.
    """

    def __init__(
        self,
        learning_rate: float | Tensor,
        optimizer: OptimizerLike = "adam",
        max_grad_norm: float | None = None,
        rate_factor: Tensor | None = None,
    ) -> None:
        if isinstance(optimizer, str) and optimizer not in _OPTIMIZERS:
            raise ValueError(f"optimizer must be one of {list(_OPTIMIZERS)}, not {optimizer!r}.")
        self.learning_rate, self.max_grad_norm = learning_rate, max_grad_norm
        self._is_built_in, self._rate_factor = isinstance(optimizer, str), rate_factor
        self._make, self._settings = (
            _OPTIMIZERS[optimizer] if isinstance(optimizer, str) else (optimizer, {})
        )

    def _rate(self) -> float | Tensor:
        factor = self._rate_factor
        return self.learning_rate if factor is None else self.learning_rate * factor

    def initial_state(self, parameters: Sequence[Tensor]) -> OptimizerState:
        optimizer = self._make(parameters, lr=float(self.learning_rate), **self._settings)
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if len(optimizer.param_groups) != 1 or (closure and closure.default is closure.empty):
            raise ValueError(
                f"optimizer must have one parameter group and step without a closure, unlike this "
                f"{type(optimizer).__name__}. Use an Update for each group, or your own UpdateRule."
            )
        return OptimizerState(optimizer, [{} for _ in parameters])

    def save(self, state: OptimizerState) -> Any:
        saved = {"kind": type(state.optimizer).__name__, "slots": state.slots}
        shared = {"state": _shared_state(state.optimizer), "group": _group_state(state.optimizer)}
        return saved | {name: entries for name, entries in shared.items() if entries}

    def restore(self, saved: Any, parameters: Sequence[Tensor]) -> OptimizerState:
        state = self.initial_state(parameters)
        if saved["kind"] != type(state.optimizer).__name__:
            return state
        if any(saved["slots"]):
            self._require_fitting(saved["slots"], parameters)
            # The optimizer knows each slot's device and dtype.
            groups = state.optimizer.state_dict()["param_groups"]
            loaded = {"state": dict(enumerate(saved["slots"])), "param_groups": groups}
            state.optimizer.load_state_dict(loaded)
            for parameter, slots in zip(parameters, state.slots, strict=True):
                for name, slot in state.optimizer.state.pop(parameter).items():
                    is_alike = isinstance(slot, Tensor) and slot.shape == parameter.shape
                    slots[name] = _laid_out_like(parameter, slot) if is_alike else slot
        for name, own in (
            ("state", state.optimizer.state),
            ("group", state.optimizer.param_groups[0]),
        ):
            own.update(nest.to_device(saved.get(name, {}), parameters[0].device))
        return state

    def apply(
        self, parameters: Sequence[Tensor], direction: Sequence[Tensor], state: OptimizerState
    ) -> None:
        if self.max_grad_norm is not None:
            direction = _clipped(direction, self.max_grad_norm)
        gradients = [_laid_out_like(*pair) for pair in zip(parameters, direction, strict=True)]
        if self._is_built_in and _is_plain_adam(state) and not torch.compiler.is_compiling():
            with without_gradient():
                _step_adam(parameters, gradients, state, float(self._rate()))
        else:
            self._step(parameters, gradients, state)

    def _step(
        self, parameters: Sequence[Tensor], gradients: Sequence[Tensor], state: OptimizerState
    ) -> None:
        """Lend the optimizer these tensors, which in a trace are not those it was built with."""
        optimizer, [group] = state.optimizer, state.optimizer.param_groups
        lent: dict[str, Any] = {"params": list(parameters), "lr": self._rate()}
        if torch.compiler.is_compiling():  # the compiler does its own fusing
            lent |= {name: False for name in ("fused", "foreach") if name in group}
        else:
            lent["lr"] = float(lent["lr"])
        kept, own_state = {name: group[name] for name in lent}, optimizer.state
        try:
            group.update(lent)
            optimizer.state = own_state.copy()
            for parameter, gradient, slots in zip(parameters, gradients, state.slots, strict=True):
                # Some optimizers create their state when they are built, not at the first step.
                slots.update(own_state.pop(parameter, {}))
                parameter.grad, optimizer.state[parameter] = gradient, slots
            optimizer.step()
            if not self._is_built_in:  # others may add entries to their state, or replace them
                own_state.update(_shared_state(optimizer))
                for parameter, slots in zip(parameters, state.slots, strict=True):
                    slots.update(optimizer.state[parameter])
        finally:
            group.update(kept)
            optimizer.state = own_state
            for parameter in parameters:
                parameter.grad = None

    def _require_fitting(self, saved: list[dict[str, Any]], parameters: Sequence[Tensor]) -> None:
        """A fused optimizer would write past the end of a slot that is too small."""
        twins = [parameter.detach().clone() for parameter in parameters]
        with torch.no_grad():
            self.apply(twins, list(map(torch.ones_like, twins)), trial := self.initial_state(twins))
        for own, slots in zip(trial.slots, saved, strict=True):
            require_like(slots, own, "the optimizer's state", same_shapes=True)


def _is_plain_adam(state: OptimizerState) -> bool:
    """Whether it is an Adam that has made its slots, and whose `step` nothing hooks or wraps."""
    optimizer = state.optimizer
    if type(optimizer) not in (torch.optim.Adam, torch.optim.AdamW) or not all(state.slots):
        return False
    return not (has_step_hooks(optimizer) or "step" in vars(optimizer))


def _step_adam(
    parameters: Sequence[Tensor], gradients: list[Tensor], state: OptimizerState, lr: float
) -> None:
    """What `Adam.step` does, without its wrappers, which cost more than a small network's step."""
    [group], slots = state.optimizer.param_groups, state.slots
    adam(
        list(parameters),
        gradients,
        [own["exp_avg"] for own in slots],
        [own["exp_avg_sq"] for own in slots],
        [own["max_exp_avg_sq"] for own in slots] if group["amsgrad"] else [],
        [own["step"] for own in slots],
        lr=lr,
        beta1=group["betas"][0],
        beta2=group["betas"][1],
        **{name: group[name] for name in _ADAM_SETTINGS},
    )


def _shared_state(optimizer: torch.optim.Optimizer) -> dict[Any, Any]:
    """What an optimizer keeps under keys other than parameters, as MADGRAD does its step count."""
    return {key: value for key, value in optimizer.state.items() if not isinstance(key, Tensor)}


def _group_state(optimizer: torch.optim.Optimizer) -> dict[str, Any]:
    """What an optimizer has written to its parameter group, as Prodigy does its step size."""
    [group], defaults = optimizer.param_groups, optimizer.defaults
    return {
        name: value
        for name, value in group.items()
        if name not in ("params", "lr")
        and (name not in defaults or isinstance(value, Tensor) or value != defaults[name])
    }


def total_norm(tensors: Sequence[Tensor]) -> Tensor:
    """The Euclidean norm of all entries together."""
    return torch.linalg.vector_norm(torch.cat([tensor.flatten() for tensor in tensors]))  # type: ignore[no-any-return]


def _clipped(gradients: Sequence[Tensor], limit: float) -> Sequence[Tensor]:
    """The gradients, scaled down to a joint norm of `limit` if theirs is larger."""
    norm = total_norm(gradients)
    if is_readable(norm) and norm.item() + 1e-6 <= limit:
        return gradients
    scale = (limit / (norm + 1e-6)).clamp_max(1)
    return [gradient * scale for gradient in gradients]


def _laid_out_like(parameter: Tensor, gradient: Tensor) -> Tensor:
    """Fused optimizers walk raw memory, so a gradient needs the strides of its parameter."""
    same = gradient.stride() == parameter.stride()
    return gradient if same else torch.empty_like(parameter).copy_(gradient)
