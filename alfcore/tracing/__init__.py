"""Tracing whole steps into graphs and compiling them, without ever freezing a Python value."""

from alfcore.tracing.compiled import Compiled, CompileWarning, can_compile
from alfcore.tracing.inner import InnerSteps, compile_model
from alfcore.tracing.unroll import Unroll

__all__ = ["CompileWarning", "Compiled", "InnerSteps", "Unroll", "can_compile", "compile_model"]
