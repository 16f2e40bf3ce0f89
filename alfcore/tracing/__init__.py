"""Tracing whole steps into graphs and compiling them, without ever freezing a Python value."""

from alfcore.tracing.compiled import Compiled, CompileWarning, can_compile
from alfcore.tracing.unroll import Unroll

__all__ = ["CompileWarning", "Compiled", "Unroll", "can_compile"]
