"""Stored experience: one ring of sequences, and the ways to draw from it."""

from alfcore.data.hindsight import Hindsight
from alfcore.data.priorities import Priorities
from alfcore.data.ring import Ring
from alfcore.data.sampler import Sampler

__all__ = ["Hindsight", "Priorities", "Ring", "Sampler"]
