"""From a traced graph to a schedule: which values stay lazy, and which are stored."""

import contextlib
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.node import map_aggregate, map_arg

from alfcore import nest
from alfcore.tracing.native.indexing import WRITES
from alfcore.tracing.native.normalization import NORMALIZATIONS
from alfcore.tracing.native.operations import OPERATIONS
from alfcore.tracing.native.pointwise import ARITHMETIC, PREDICATES
from alfcore.tracing.native.schedule import Kernel, Schedule, TorchCall
from alfcore.tracing.native.values import C_TYPES, Buffer, Layout, Value

_CHEAP = 1
"""A value of up to this cost is computed again by each reader, which beats storing it."""
_UNWIELDY = 100
"""A value above this cost is stored even for one reader, so that no loop grows too long."""
_CONVOLUTIONS = {"convolution", "convolution_backward"}
_VIEWS_OF_MEMORY = {"as_strided", "view_as_complex", "view_as_real"}
_VIEWS_WITH_A_SIGN = {"_conj", "_neg_view"}  # no layout expresses them, so torch makes a copy
_UNMARKED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"}
_IN_PLACE_VIEWS = {"as_strided_", "squeeze_", "t_", "transpose_", "unsqueeze_", "detach_"}


def lower(graph: Graph, inputs: Sequence[Tensor]) -> Schedule:
    """The steps that compute a graph of ATen operations, for contiguous tensors like `inputs`.

    A node's `meta` must hold a blank result as "val", and the nodes it writes to as "writes".
    """
    return _Lowering(graph, inputs).schedule


class _Lowering:
    def __init__(self, graph: Graph, inputs: Sequence[Tensor]) -> None:
        self.schedule = Schedule()
        self._values: dict[Node, Any] = {}
        """The values that later nodes read. A node with several results has a sequence."""
        self._blanks = {node: _blanks(node.meta.get("val")) for node in graph.nodes}
        self._pinned = _pinned(graph)
        for node, like in zip(graph.find_nodes(op="placeholder"), inputs, strict=True):
            self._values[node] = self.schedule.blank(like.shape, like.dtype)
            self._blanks[node] = self._values[node].layout.blank(like.dtype)
            self.schedule.inputs.append(self._values[node].buffer)
        last_users = {read: node for node in graph.nodes for read in node.all_input_nodes}
        for node in graph.nodes:
            if node.op == "call_function":
                self._values[node] = self._settled(node, self._evaluate(node))
            elif node.op == "output":
                self._hand_out([self._values[result] for result in node.args[0]])
            for done in (node, *node.all_input_nodes):
                if last_users.get(done, node) is node:
                    self._values.pop(done, None)

    def _evaluate(self, node: Node) -> Any:
        if node.target is operator.getitem:
            return self._values[node.args[0]][node.args[1]]  # type: ignore[index]
        if _is_view(node):
            return self._view(node)
        written = node.meta["writes"]
        in_memory = [target for target in written if _owner(target) in self._pinned]
        self._store_readers_of([self._values[target].buffer for target in in_memory], node)
        is_in_place = _name(node).endswith("_") and written == [node.args[0]]
        if not written or is_in_place or (_name(node) in NORMALIZATIONS and in_memory == written):
            with contextlib.suppress(NotImplementedError):
                return self._compute(node, in_place=is_in_place and bool(in_memory))
        return self._leave_to_torch(node)

    def _view(self, node: Node) -> Any:
        source: Any = node.args[0]
        operation, name = node.target, _name(node)
        if name in _IN_PLACE_VIEWS:
            operation = getattr(torch.ops.aten, name.removesuffix("_"))

        def view(tensor: Tensor) -> Any:
            return operation(tensor, *node.args[1:], **node.kwargs)  # type: ignore[operator]

        value, like = self._values[source], self._blanks[node]
        if not isinstance(like, Tensor):
            return [value.viewed(lambda x, n=n: view(x)[n]) for n in range(len(like))]
        if _is_view_of_memory(node):
            blank = view(value.layout.blank(value.dtype))
            return Value.load(value.buffer, Layout.of(blank), blank.dtype)
        try:
            return value.viewed(view)
        except RuntimeError:  # it joins dimensions that lie apart in what the value reads
            return self.schedule.copy(value, Layout.dense(value.shape)).viewed(view)

    def _compute(self, node: Node, in_place: bool) -> Any:
        """By the operation's formula. `in_place` is whether its first argument lies in memory."""
        name, like = _name(node).removesuffix("_"), self._blanks[node]
        args, kwargs = _arguments(node, self._values)
        dtypes = {value.dtype for value in _values_in((args, kwargs))}
        dtypes |= {blank.dtype for blank in nest.flatten(like) if blank is not None}
        if not dtypes <= C_TYPES.keys():
            raise NotImplementedError
        if name in WRITES:
            target = args[0] if in_place else self.schedule.copy(args[0])
            # An index may be a lazy clone of the target.
            others = map_aggregate(args[1:], partial(self._apart_from, [target.buffer]))
            WRITES[name](self.schedule, target, *others, **kwargs)
            return target
        if operation := OPERATIONS.get(name) or NORMALIZATIONS.get(name):
            result = operation(self.schedule, like, *args, **kwargs)
        elif name in ARITHMETIC:
            result = _promoted(ARITHMETIC[name], like.dtype, args, kwargs)
        elif name in PREDICATES:
            blanks, _ = _arguments(node, self._blanks)
            result = _promoted(PREDICATES[name], torch.result_type(blanks[0], blanks[-1]), args, {})
        else:
            raise NotImplementedError
        if in_place:
            self.schedule.write(args[0], result)
            return args[0]
        return result.to(like.dtype).expand(like.shape) if isinstance(result, Value) else result

    def _leave_to_torch(self, node: Node) -> Any:
        def blank_for(like: Tensor | None) -> Value | None:
            return None if like is None else self.schedule.blank(_layout_at(node, like), like.dtype)

        given = {read: self._argument(read, node) for read in node.all_input_nodes}
        buffers = [value.buffer for value in given.values()]
        self._store_readers_of(buffers, node)  # in case it writes without declaring it
        source, operation = _source(node), cast(Callable[..., Any], node.target)
        results = None if source else nest.map_structure(blank_for, self._blanks[node])
        call = TorchCall(operation, *_arguments(node, given), nest.flatten(results), buffers)
        self.schedule.steps.append(call)
        return given[source] if source else results

    def _argument(self, read: Node, call: Node) -> Value:
        """A value as torch is to get it. Its strides matter: they order random draws, for one."""
        value: Value = self._values[read]
        layout = _layout_at(call, self._blanks[read])
        if _owner(read) in self._pinned and _name(call) not in _CONVOLUTIONS:
            return value
        # A lazy clone is still its original, which must not be written to.
        is_ready = value.is_stored and value.layout.strides == layout.strides
        if is_ready and read not in call.meta["writes"]:
            return value
        return self.schedule.copy(value, layout)

    def _settled(self, node: Node, value: Any) -> Any:
        """The value, which is stored if it will be written to, or would be computed twice."""
        if not isinstance(value, Value):
            return value
        if node in self._pinned:
            return self.schedule.copy(value, Layout.of(self._blanks[node]).without_gaps())
        blanks = [self._blanks[user] for user in node.users]
        is_broadcast = any(isinstance(b, Tensor) and b.numel() > value.numel for b in blanks)
        is_cheap = value.cost <= _CHEAP and len(value.buffers) <= 1
        is_repeated = (len(node.users) > 1 or is_broadcast) and not is_cheap
        return self.schedule.copy(value) if is_repeated or value.cost > _UNWIELDY else value

    def _store_readers_of(self, buffers: list[Buffer], writer: Node) -> None:
        """Compute the lazy values that read these buffers, before a write changes them."""
        for node, value in self._values.items() if buffers else ():
            is_read_later = any(user > writer for user in node.users)
            if is_read_later and _owner(node) not in self._pinned:
                self._values[node] = map_aggregate(value, partial(self._apart_from, buffers))

    def _apart_from(self, buffers: list[Buffer], value: Any) -> Any:
        """A copy if it is a value that reads one of the buffers."""
        is_at_risk = isinstance(value, Value) and not value.buffers.isdisjoint(buffers)
        return self.schedule.copy(value) if is_at_risk else value

    def _hand_out(self, results: list[Value]) -> None:
        """Give each result a buffer of its own, which may be the one that it already fills."""
        schedule = self.schedule
        taken = {*schedule.inputs}
        taken |= {b for step in schedule.steps if type(step) is not Kernel for b in step.buffers}
        for value in results:
            fills_buffer = (
                value.is_stored
                and value.layout.blank().is_contiguous()
                and value.buffer.nbytes == value.numel * value.dtype.itemsize
            )
            if value.buffers & taken or not fills_buffer:
                value = schedule.copy(value, Layout.dense(value.shape))
            taken.add(value.buffer)
            schedule.outputs.append(value)


def _arguments(node: Node, values: Mapping[Node, Any]) -> tuple[Any, dict[str, Any]]:
    """A node's positional and keyword arguments, with these values for the nodes among them."""
    args, kwargs = map_arg((node.args, node.kwargs), values.__getitem__)
    return args, dict(kwargs)


def _promoted(function: Callable[..., Value], dtype: torch.dtype, args: Any, kwargs: Any) -> Value:
    return function(*(x.to(dtype) if isinstance(x, Value) else x for x in args), **kwargs)


def _layout_at(call: Node, like: Tensor) -> Layout:
    """The layout of an argument or a result of a call of torch."""
    if _name(call) in _CONVOLUTIONS and like.ndim == 4:  # they are far faster this way
        return Layout.of(torch.empty_like(like, memory_format=torch.channels_last))
    return Layout.of(like).without_gaps()


def _pinned(graph: Graph) -> set[Node]:
    """The nodes that must lie in memory just as traced, as others write to it or reinterpret it."""
    pinned = set(graph.find_nodes(op="placeholder"))
    for node in graph.nodes:
        if _is_view_of_memory(node):
            pinned.add(_owner(node))
        elif not _is_view(node):
            pinned |= {_owner(x) for x in node.meta.get("writes", ()) if not _is_private(x)}
    return pinned


def _is_private(node: Node) -> bool:
    """Whether nothing else sees a result, so that a write to it may as well make a new one."""
    source = _source(node)
    return len(node.users) == 1 and not _is_view(node) and (source is None or _is_private(source))


def _source(node: Node) -> Any:
    """The node whose memory this one shares, if there is one."""
    if _is_view(node):
        return node.args[0]
    written = node.meta.get("writes")
    return written[0] if written and (_name(node).endswith("_") or "out" in node.kwargs) else None


def _owner(node: Node) -> Node:
    while source := _source(node):
        node = source
    return node


def _name(node: Node) -> str:
    """That of an ATen operation, without its overload; and else empty."""
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return node.target.overloadpacket.__name__ if is_aten else ""  # type: ignore[union-attr]


def _is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return _is_view(node.args[0])  # type: ignore[arg-type]
    if (name := _name(node)) in _VIEWS_WITH_A_SIGN:
        return False
    return name in _UNMARKED_VIEWS | _IN_PLACE_VIEWS or getattr(node.target, "is_view", False)


def _is_view_of_memory(node: Node) -> bool:
    is_new_dtype = node.target is torch.ops.aten.view.dtype
    return is_new_dtype or _name(node).removesuffix("_") in _VIEWS_OF_MEMORY


def _blanks(traced: Any) -> Any:
    """A node's results as tensors of the "meta" device, which are much quicker to ask."""
    if isinstance(traced, Tensor):
        return Layout.of(traced).blank(traced.dtype)
    return list(map(_blanks, traced)) if isinstance(traced, list | tuple) else None


def _values_in(arguments: Any) -> list[Value]:
    found: list[Any] = []
    map_aggregate(arguments, found.append)
    return [leaf for leaf in found if isinstance(leaf, Value)]
