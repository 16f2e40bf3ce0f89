"""The alfcore command."""

from alfcore.cli.command import main

__all__ = ["main"]
