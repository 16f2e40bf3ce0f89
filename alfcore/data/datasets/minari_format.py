"""To and from the datasets of Minari."""

import dataclasses
import re
import shutil
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from alfcore import nest
from alfcore.data.datasets import episode_files
from alfcore.data.datasets.episode_files import Contents, Place
from alfcore.data.datasets.episodes import Episode
from alfcore.extras import require
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.specs.padded import padded_parts
from alfcore.specs.spaces import (
    gym_space_from_tensor_spec,
    is_text,
    leaf_spaces,
    observation_spec_of,
    tensor_spec_from_gym_space,
)

PREFIX = "minari:"
"""Stands before an id where a path is expected."""

# Minari works these out for each dataset that it writes.
_DERIVED = {"dataset_id", "dataset_size", "data_format", "jpeg_encoding", "minari_version"}
_DERIVED |= {"total_episodes", "total_steps"}


def read(source: Any, path: Place | None, drop: Sequence[str]) -> Contents:
    minari = require("minari", "minari")
    source = minari.load_dataset(source) if isinstance(source, str) else source
    if not isinstance(source, minari.MinariDataset):
        raise TypeError(f"Expected a Minari dataset or its id, but got {source!r:.60}.")
    if odd := [name for name in drop if name.partition(".")[0] not in ("observations", "infos")]:
        raise ValueError(f"drop takes paths under 'observations' or 'infos', not {odd[0]!r}.")
    hidden = [name.partition(".")[2] for name in drop if name.startswith("observations.")]
    try:
        seen = observation_spec_of(source.observation_space, hidden)
    except TypeError as error:
        raise TypeError(str(error).replace("drop=['", "drop=['observations.")) from None
    raw = source.storage.read_raw_metadata(source.storage.data_path)
    is_changed = hidden or any(map(is_text, nest.flatten(leaf_spaces(source.observation_space))))
    stale = _DERIVED | ({"observation_space", "env_spec", "eval_env_spec"} if is_changed else set())
    metadata = {"minari": {key: value for key, value in raw.items() if key not in stale}}
    notes = source.storage.get_episode_metadata(source.episode_indices)
    specs = seen, tensor_spec_from_gym_space(source.action_space)
    with episode_files.writing(path, specs, metadata) as writer:
        for episode, note in zip(source.iterate_episodes(), notes, strict=True):
            fields = {name: getattr(episode, name) for name in Episode._fields[:-1]}
            kept = _plain({key: x for key, x in note.items() if key not in ("id", "total_steps")})
            try:
                writer.add(_without(fields, "", drop) | {"metadata": kept})
            except ValueError as error:
                if "infos" in str(error):
                    error.add_note('To leave the infos out, pass drop=["infos"].')
                raise
    return writer.contents


def write(episodes: Iterable[Episode], contents: Contents, dataset_id: str) -> Any:
    minari, arrays = require("minari", "minari"), contents.columns.arrays
    from minari.data_collector import EpisodeBuffer
    from minari.serialization import deserialize_space

    folder = require_vacant(dataset_id)
    for path in padded_parts(contents.observation_spec, "observations"):
        raise ValueError(f"Minari has no place for sets or graphs, but {path} is one. Use save.")
    if names := list(arrays["annotations"]):
        warnings.warn(f"Minari has no place for the annotations {names}.", stacklevel=3)
    metadata, spaces = dict(contents.metadata), {}
    metadata |= metadata.pop("minari", {})
    for name, spec in [
        ("observation", contents.observation_spec),
        ("action", contents.action_spec),
    ]:
        text = metadata.pop(f"{name}_space", None)
        spaces[f"{name}_space"] = (
            deserialize_space(text) if text else _space(spec, arrays[f"{name}s"])
        )
    buffers = (EpisodeBuffer(**_fields(episode)) for episode in episodes)
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # no author is given
            made = minari.create_dataset_from_buffers(
                dataset_id, buffers, jpeg_encoding=False, **spaces
            )
        people = {
            key: _people(metadata[key]) for key in {"author", "author_email"} & metadata.keys()
        }
        made.storage.update_metadata(metadata | people)
        notes = (contents.notes.get(int(start), {}) for start in contents.table[:, 0])
        made.storage.update_episode_metadata(map(_attributes, notes))
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)  # or the id would stay taken
        raise
    return minari.load_dataset(dataset_id)


def require_vacant(dataset_id: str) -> Path:
    """Where Minari would keep a new dataset."""
    require("minari", "minari")
    from minari.storage import get_dataset_path

    if not re.fullmatch(r"([-\w][-\w/]*[-\w]/)?[-\w]+-v\d+", dataset_id):
        raise ValueError(f"A Minari id is like 'lab/grasping-v0', not {dataset_id!r}.")
    if (folder := Path(get_dataset_path(dataset_id))).exists():
        raise FileExistsError(f"Minari has a dataset {dataset_id!r} already, in {folder}.")
    return folder


def env_metadata(recipe: Mapping[str, Any]) -> dict[str, str]:
    """What lets Minari recover an environment that `make_env` built from these arguments.

    It is empty unless that is a registered id as it stands, with arguments that JSON can hold.
    """
    name = recipe.get("env")
    spec = gymnasium.registry.get(name.rpartition(":")[2]) if isinstance(name, str) else None
    changes = ("wrappers", "drop", "mask_from_info", "action_repeat", "reset_options", "preset")
    if spec is None or any(map(recipe.get, changes)) or isinstance(recipe["env_kwargs"], tuple):
        return {}
    kwargs = spec.kwargs | dict(recipe["env_kwargs"] or {})
    limit = kwargs.pop("max_episode_steps", recipe["max_episode_steps"] or spec.max_episode_steps)
    changed = dataclasses.replace(spec, kwargs=kwargs, max_episode_steps=limit)
    try:
        return {"env_spec": changed.to_json()}
    except (TypeError, ValueError):
        return {}


def _fields(episode: Episode) -> dict[str, Any]:
    """An episode with neither flag was cut short, which Minari's readers need to be told."""
    fields = {name: getattr(episode, name) for name in Episode._fields[:-1]}
    fields["truncations"] = np.array(episode.truncations)
    fields["truncations"][-1] |= not episode.terminations[-1]
    return fields


def _people(given: str | Iterable[str]) -> set[str]:
    return {given} if isinstance(given, str) else set(given)


def _plain(value: Any) -> Any:
    """HDF5 gives a list of text back as an array of objects."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) and value.dtype == object else value


def _attributes(note: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Minari nests an episode's metadata by slashes, and has no place for `None`."""
    flat: dict[str, Any] = {}
    for key, value in note.items():
        if isinstance(value, Mapping):
            flat |= _attributes(value, f"{prefix}{key}/")
        elif value is not None:
            flat[f"{prefix}{key}"] = value
    return flat


def _without(value: Nest, path: str, drop: Sequence[str]) -> Nest:
    """As in a spec, a dropped key is gone, and a dropped item of a tuple is `()`."""
    if isinstance(value, Mapping):
        paths = {key: join_path(path, key) for key in value}
        return {key: _without(value[key], at, drop) for key, at in paths.items() if at not in drop}
    if isinstance(value, tuple):
        return tuple(
            () if (at := join_path(path, i)) in drop else _without(item, at, drop)
            for i, item in enumerate(value)
        )
    return value


def _space(specs: Nest, arrays: Nest) -> gymnasium.Space[Any]:
    """The space of the specs, with float64 where the stored arrays have it."""

    def widened(spec: Any, array: Any) -> Any:
        is_double = spec.is_continuous and array.dtype == np.float64
        return spec.replace(dtype=np.float64) if is_double else spec

    return gym_space_from_tensor_spec(nest.map_structure(widened, specs, arrays))
