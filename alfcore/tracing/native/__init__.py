"""A traced graph of CPU tensors as one C++ function, built in about a second.

`lowering` walks the graph. It turns each operation into a lazy `Value`, by the formulas of
`pointwise` and `operations`, and so fuses them. Where a value must be stored, the `schedule` gets a
loop from `loops`. What has no formula is left to torch, which `program` calls in between.
"""

from alfcore.tracing.native.binding import Binding, Stack
from alfcore.tracing.native.lowering import lower
from alfcore.tracing.native.program import Program

__all__ = ["Binding", "Program", "Stack", "lower"]
