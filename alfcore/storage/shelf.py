"""A folder of files that are named by their contents, so that none is written twice."""

import contextlib
import hashlib
import re
import shutil
from collections.abc import Collection
from pathlib import Path
from typing import Any

from alfcore.storage import files

_NAME = re.compile(r"[0-9a-f]{32}")


class Shelf:
    """A content-addressed store: each value is one file in `folder`, named by its hash."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def put(self, value: Any) -> str:
        """Store plain data, and return its name."""
        data = files.dumps(value)
        name = hashlib.sha256(data).hexdigest()[:32]
        self.folder.mkdir(exist_ok=True)
        files.write(self._path(name), data)
        return name

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def get(self, name: str) -> Any:
        return files.load(self._path(name))

    def keep_only(self, names: Collection[str]) -> None:
        for path in self.folder.glob("*.safetensors*"):
            if _NAME.fullmatch(name := path.name.partition(".")[0]) and name not in names:
                with contextlib.suppress(OSError):  # a later call tries again
                    path.unlink()

    def hand_over(self, folder: Path, keep: Collection[str]) -> None:
        """Move all files to `folder`. Those in `keep` are copied, and so stay here too."""
        for path in list(self.folder.glob("*.safetensors")):
            folder.mkdir(exist_ok=True)
            transfer = shutil.copyfile if path.stem in keep else files.rename
            transfer(path, folder / path.name)

    def _path(self, name: str) -> Path:
        if not _NAME.fullmatch(name):
            raise files.UnreadableFileError(f"{name!r} is no name of a file in {self.folder}.")
        return self.folder / f"{name}.safetensors"
