"""The calling convention of networks, and how a plain module is made to follow it."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks.weights import parts_of
from alfcore.specs import extract_spec, zeros_from_spec
from alfcore.specs.distribution_spec import map_params
from alfcore.specs.tensor_spec import Dims
from alfcore.specs.values import clipped_zeros
from alfcore.unstable import has_hooks

NetworkLike: TypeAlias = nn.Module | Callable[[Nest], nn.Module]
"""A network, a plain module, or a function that builds either from an input spec."""

_NOTHING = nullcontext()


class Network(nn.Module):
    """A module that is called as `output, state = network(inputs, state, first)`.

    The same call takes a step, `[B, ...]`, or a sequence, `[T, B, ...]`. `state` is `[B, ...]`
    and starts at zero if it is left out. `first`, `[B]` or `[T, B]`, is true where a new episode
    resets the state before the step.

    Args:
        input_spec: The specs of `inputs`, without batch dimensions.
        output_spec: The same for the output.
        state_spec: The same for the state. A stateless network has `()`.
    """

    def __init__(self, input_spec: Nest, output_spec: Nest = (), state_spec: Nest = ()) -> None:
        super().__init__()
        self.input_spec, self.output_spec, self.state_spec = input_spec, output_spec, state_spec

    def initial_state(self, batch_size: Dims) -> Nest:
        """The state that an episode starts from: zeros, on the network's device."""
        return zeros_from_spec(self.state_spec, batch_size, device_of(self))

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        """The output for a step or a sequence, and the state after it."""
        raise NotImplementedError(f"{type(self).__name__} must define forward.")

    if TYPE_CHECKING:

        def __call__(
            self, inputs: Nest, state: Nest = (), first: Tensor | None = None
        ) -> tuple[Any, Nest]: ...


class Stateless(Network):
    """A plain module as a network. It sees one batch dimension, `[T * B, ...]`."""

    def __init__(self, module: nn.Module, input_spec: Nest) -> None:
        try:
            with torch.no_grad(), mode(module, training=False):
                output = module(clipped_zeros(input_spec, 2, device_of(module)))
        except Exception as error:
            error.add_note(f"Raised by {type(module).__name__} on a batch of 2 of {input_spec}.")
            raise
        super().__init__(input_spec, extract_spec(output))
        self.module = module

    def forward(
        self, inputs: Nest, state: Nest = (), first: Tensor | None = None
    ) -> tuple[Any, Nest]:
        outer = batch_dims(inputs, self.input_spec)
        if len(outer) == 1:
            return self.module(inputs), ()
        flat = map_params(lambda x: x.reshape(outer.numel(), *x.shape[len(outer) :]), inputs)
        return map_params(lambda y: y.reshape((*outer, *y.shape[1:])), self.module(flat)), ()


def as_network(source: NetworkLike, input_spec: Nest) -> Network:
    """Turn a plain module, or a function that builds one from `input_spec`, into a `Network`.

    The module sees one batch dimension, `[T * B, ...]`. A `Network` is returned as it is.
    """
    module = source if isinstance(source, nn.Module) else source(input_spec)
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected {source} to build a torch.nn.Module, but got {module!r}.")
    return module if isinstance(module, Network) else Stateless(module, input_spec)


def batch_dims(inputs: Nest, spec: Nest) -> torch.Size:
    """`[B]` or `[T, B]`, read off the first leaf."""
    leaf = nest.flatten(inputs)[0]
    return leaf.shape[: leaf.ndim - nest.flatten(spec)[0].ndim]  # type: ignore[no-any-return]


def device_of(module: nn.Module) -> torch.device:
    tensors = itertools.chain(module.buffers(), module.parameters())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


def is_intercepted(module: nn.Module) -> bool:
    """Whether calling a module runs a hook, or another `forward` than that of its class."""
    return has_hooks(module) or "forward" in vars(module)


def has_batch_norm(module: nn.Module) -> bool:
    """Whether a module's output for one row depends on the other rows, in train mode."""
    return any(isinstance(part, nn.BatchNorm1d) for part in parts_of(module))


def without_gradient() -> AbstractContextManager[None]:
    """`torch.no_grad()`, which costs as much as two small operations, unless that holds already."""
    return torch.no_grad() if torch.is_grad_enabled() else _NOTHING


@contextmanager
def mode(module: nn.Module, *, training: bool) -> Iterator[None]:
    """Put a module in train or eval mode inside the block, and restore its modes afterwards.

    A pure step uses this in place of `eval()` and `train()`, which would leave the module changed.
    A part whose parameters are all frozen, such as a target or a pretrained encoder, stays in eval.
    """
    parts: list[nn.Module] = []
    frozen: list[int] = []
    if training:
        _survey(module, parts, frozen)
    else:
        parts = parts_of(module)
    before = [part.training for part in parts]
    if not training and not any(before):
        yield
        return
    wanted = [training] * len(parts)
    for position in frozen:
        wanted[position] = False
    _switch(parts, wanted)
    try:
        yield
    finally:
        if _switch(parts, before):  # a `train` of a part's own may have changed its children
            _set_flags(parts, before)


@contextmanager
def train_mode_for(kind: type[nn.Module], module: nn.Module) -> Iterator[None]:
    """Inside the block, a module's layers of one kind are in train mode, even if they are frozen.

    With `nn.BatchNorm1d` a target network goes by the statistics of its batch, and with `Noisy` an
    acting network explores. All other layers keep their mode.
    """
    parts = [part for part in parts_of(module) if isinstance(part, kind)]
    before = [part.training for part in parts]
    _set_flags(parts, [True] * len(parts))
    try:
        yield
    finally:
        _set_flags(parts, before)


def _survey(module: nn.Module, parts: list[nn.Module], frozen: list[int]) -> set[bool]:
    """List the parts, parents first, and the positions of the frozen ones.

    Returns the values of `requires_grad` in the module.
    """
    start = len(parts)
    found = {p.requires_grad for p in module._parameters.values() if p is not None}
    parts.append(module)
    for child in module._modules.values():
        if child is not None:
            found |= _survey(child, parts, frozen)
    if found == {False}:
        frozen += range(start, len(parts))
    return found


def _switch(parts: list[nn.Module], modes: list[bool]) -> bool:
    """`train(mode)` on each part, far faster. One with a `train` of its own has the last word.

    Returns whether there was such a part.
    """
    _set_flags(parts, modes)
    usual = nn.Module.train
    own = [position for position, part in enumerate(parts) if type(part).train is not usual]
    for position in reversed(own):
        parts[position].train(modes[position])
    return bool(own)


def _set_flags(parts: list[nn.Module], modes: list[bool]) -> None:
    for part, training in zip(parts, modes, strict=True):
        part.__dict__["training"] = training
