"""Tracing whole steps into graphs and compiling them, without ever freezing a Python value."""

from alfcore.tracing.compiled import Compiled, CompileWarning, can_compile

__all__ = ["CompileWarning", "Compiled", "can_compile"]
