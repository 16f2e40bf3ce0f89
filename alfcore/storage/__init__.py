"""Plain data and tensors in files that are versioned, checked, atomic and free of pickle."""

from alfcore.storage.files import UnreadableFileError
from alfcore.storage.forms import Stateful

__all__ = ["Stateful", "UnreadableFileError"]
