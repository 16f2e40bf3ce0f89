"""A dataset's directory: the columns of its rows, and a manifest that is written last."""

import contextlib
import hashlib
from collections.abc import Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from alfcore import nest
from alfcore.data.datasets.columns import Columns, ColumnWriter, read_columns
from alfcore.data.datasets.episodes import Checker, Episode, ending
from alfcore.data.replay.stores import Array
from alfcore.nest import Nest
from alfcore.options.checking import check_option
from alfcore.specs import spec_from_json, spec_to_json
from alfcore.specs.values import outer_shape, require_tensor_specs
from alfcore.storage import UnreadableFileError, files
from alfcore.storage.forms import require_like

MANIFEST = "dataset.safetensors"
_FORM = {"episodes": np.empty(0), "specs": "", "fingerprint": "", "notes": {}, "metadata": {}}
Place: TypeAlias = str | PathLike[str]


class Contents(NamedTuple):
    """All of a dataset. The episodes lie end to end in the columns."""

    observation_spec: Nest
    action_spec: Nest
    columns: Columns
    table: Array
    """`[episodes, 4]`: each episode's first row, length, and terminated and truncated flags."""
    notes: Mapping[int, Any]
    """The metadata of episodes, by their first row."""
    metadata: Mapping[str, Any]
    fingerprint: str
    folder: Path | None


class EpisodeWriter:
    """Takes episodes one at a time, so that they need not fit in memory. `writing` gives one."""

    contents: Contents

    def __init__(self, columns: ColumnWriter, observation_spec: Nest, action_spec: Nest) -> None:
        self._columns, self._checker = columns, Checker(observation_spec, action_spec)
        self._rows = 0
        self.table: list[tuple[int, ...]] = []
        self.notes: dict[int, Any] = {}

    def add(self, episode: Episode | Mapping[str, Any], annotations: Nest = None) -> None:
        try:
            episode = _as_episode(episode)
            rows, flags = self._checker.rows(episode, len(self.table)), ending(episode)
            if episode.metadata:
                self.notes[self._rows] = files.loads(files.dumps(dict(episode.metadata)))
            self._columns.append(rows | {"annotations": annotations or {}})
        except (ValueError, TypeError) as error:
            problem = str(error).rstrip(".")
            raise ValueError(f"Episode {len(self.table)} is malformed: {problem}.") from None
        self.table.append((self._rows, len(rows["rewards"]) - 1, *flags))
        self._rows += len(rows["rewards"])


@contextlib.contextmanager
def writing(
    place: Place | None,
    specs: tuple[Nest, Nest],
    metadata: Mapping[str, Any] | None = None,
    fingerprint: str = "",
) -> Iterator[EpisodeWriter]:
    """After the block, the writer has its `contents`. An error leaves no file behind."""
    metadata = files.loads(files.dumps(dict(metadata or {})))  # fails now, and not at the end
    if isinstance(place, str) and place.startswith("minari:"):
        raise ValueError(f"{place!r} is no directory. Make the dataset, and call its to_minari.")
    folder = None if place is None else _vacant(_folder(place))
    with ColumnWriter(folder) as columns:
        yield (writer := EpisodeWriter(columns, *specs))
        if not writer.table:
            raise ValueError("A dataset needs at least one episode.")
        table, written = np.array(writer.table), columns.finish()
        fingerprint = fingerprint or digest(*written.digests, table)
        rest = table, writer.notes, metadata, fingerprint, folder
        writer.contents = Contents(specs[0], specs[1], written, *rest)
        if folder:
            manifest: dict[str, Any] = {"columns": written.description()}
            manifest |= {"specs": spec_to_json(specs), "fingerprint": fingerprint}
            manifest |= {"episodes": table, "notes": writer.notes, "metadata": metadata}
            files.write(folder / MANIFEST, files.dumps(manifest))


def read(place: Place, verify: bool) -> Contents:
    folder = _folder(place)
    if not (folder / MANIFEST).is_file():
        unfinished = ", whose writing was cut short" if (folder / "0.bin").exists() else ""
        hint = " Dataset.from_transitions makes one from a table's columns." * folder.is_file()
        raise FileNotFoundError(f"There is no dataset in {str(place)!r}{unfinished}.{hint}")
    manifest = files.load(folder / MANIFEST)
    try:
        require_like(manifest, _FORM)
        table = manifest["episodes"].astype(np.int64, casting="safe")
        rows = np.cumsum(table[:, 1] + 1)
        if (
            table.shape[1:] != (4,)
            or (table[:, 1] < 1).any()
            or (table[:, 0] != [0, *rows[:-1]]).any()
        ):
            raise ValueError("its episodes do not lie end to end")
        columns = read_columns(folder, manifest["columns"], int(rows[-1]), verify)
        seen, done = spec_from_json(manifest["specs"])
        _require_fitting(columns.arrays, seen, done)
        if not np.isin(table[:, 2:], (0, 1)).all():
            raise ValueError("the flags of its episodes are not true or false")
        rest = manifest["notes"], manifest["metadata"], manifest["fingerprint"]
        require_like(list(rest[0].values()), [{}] * len(rest[0]), "notes")
        return Contents(seen, done, columns, table, *rest, folder)
    except UnreadableFileError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise UnreadableFileError(
            f"{folder / MANIFEST} describes no dataset: {error!r:.300}."
        ) from None


def digest(*parts: str | Array) -> str:
    data = (part.encode() if isinstance(part, str) else part.tobytes() for part in parts)
    return hashlib.sha256(b" ".join(data)).hexdigest()[:16]


def _require_fitting(arrays: Nest, observation_spec: Nest, action_spec: Nest) -> None:
    require_like(arrays, {"rewards": np.empty(0), "infos": {}, "annotations": {}}, "columns")
    for name, spec in {"observations": observation_spec, "actions": action_spec}.items():
        require_tensor_specs(spec, name)
        rows = nest.array_to_tensor(nest.index(arrays[name], slice(1)))
        if outer_shape(rows, spec, name) != (1,):
            raise ValueError(f"its {name} do not have the shapes of their specs")


def _folder(place: Place) -> Path:
    return Path(check_option("The dataset's path", place, Place)).expanduser().absolute()


def _vacant(folder: Path) -> Path:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"{folder} is in use. A dataset needs a new or empty directory.")
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _as_episode(given: Any) -> Episode:
    if isinstance(given, Episode):
        return given
    if not isinstance(given, Mapping):
        raise ValueError(f"it must be an Episode or a dict of its fields, not {given!r:.60}")
    if not set(Episode._fields[:3]) <= given.keys() <= set(Episode._fields):
        raise ValueError(
            f"it has {list(given)}, but needs the first three of {Episode._fields} and no others"
        )
    return Episode(**given)
