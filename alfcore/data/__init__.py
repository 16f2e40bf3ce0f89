"""Stored experience: a ring of recent sequences, datasets of episodes, and ways to draw."""

from alfcore.data.datasets.dataset import Dataset
from alfcore.data.datasets.episodes import Episode
from alfcore.data.replay.hindsight import Hindsight
from alfcore.data.replay.priorities import Priorities
from alfcore.data.replay.ring import Ring
from alfcore.data.replay.sampler import Sampler

__all__ = ["Dataset", "Episode", "Hindsight", "Priorities", "Ring", "Sampler"]
