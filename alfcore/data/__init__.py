"""Stored experience: a ring of recent sequences, datasets of episodes, and ways to draw."""

from alfcore.data.dataset import Dataset
from alfcore.data.episodes import Episode
from alfcore.data.hindsight import Hindsight
from alfcore.data.priorities import Priorities
from alfcore.data.ring import Ring
from alfcore.data.sampler import Sampler

__all__ = ["Dataset", "Episode", "Hindsight", "Priorities", "Ring", "Sampler"]
