"""A block of memory that processes share, and that no crash can leave behind."""

import mmap
import os
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def new_name() -> Iterator[str]:
    """The name of a new block. All must attach inside the `with`; the block outlives its name."""
    if sys.platform == "win32":  # it cannot delete a mapped file, but frees a named mapping itself
        yield f"alfcore-{uuid.uuid4().hex}"
    else:
        in_memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
        with tempfile.TemporaryDirectory(prefix="alfcore-", dir=in_memory) as folder:
            yield os.path.join(folder, "exchange")


def attach(name: str, size: int) -> Any:
    """Map the block. The first call creates it, full of zeros."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size, tagname=name)
    with open(name, "a+b") as file:
        # Written out, as a full disk under a sparse file would crash a later step.
        file.write(bytes(size - file.tell()))
        file.flush()
        return mmap.mmap(file.fileno(), size)
