"""Episodes as users hand them over, checked and turned into rows."""

import itertools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from alfcore import nest
from alfcore.data.replay.stores import Array
from alfcore.nest import Nest
from alfcore.nest.structure import children, join_path, require_depth, with_children
from alfcore.specs import ActionMasks, BoundedTensorSpec, PointerSpec, TensorSpec, pad_to_spec
from alfcore.specs.padded import padded_parts
from alfcore.specs.tensor_spec import numpy_dtype
from alfcore.specs.text import TEXT_SPEC, encode_text
from alfcore.specs.values import clipped_zeros


class Episode(NamedTuple):
    """One episode of T steps as Gymnasium reports them, in arrays with time first.

    Attributes:
        observations: A nest of `[T + 1, ...]`, from the reset's observation to the final one. In
            the place of a set or a graph, also a list of T + 1 values as Gymnasium gives them.
        actions: A nest of `[T, ...]`.
        rewards: `[T]`, or `[T, R]` for a vector reward.
        terminations: `[T]` flags, of which only the last may be true.
        truncations: Flags of the same form. An episode with neither flag counts as truncated.
        infos: Numeric arrays, `[T + 1, ...]`, under the same keys in all episodes.
        metadata: Any plain data, such as the seed.
    """

    observations: Nest
    actions: Nest
    rewards: Any
    terminations: Any = None
    truncations: Any = None
    infos: Mapping[str, Nest] | None = None
    metadata: Mapping[str, Any] | None = None


class Checker:
    """Turns episodes into T + 1 rows each, or raises a `ValueError` that says what is wrong.

    Row t holds the observation and action of step t, and the reward that led there.
    """

    def __init__(self, observation_spec: Nest, action_spec: Nest) -> None:
        self._observation_spec, self._action_spec = observation_spec, action_spec
        self._masks = ActionMasks(observation_spec, action_spec)
        self._no_action = nest.tensor_to_array(clipped_zeros(action_spec, 1))
        self._has_outliers: set[str] = set()

    def rows(self, episode: Episode, number: int) -> dict[str, Nest]:
        require_depth(episode.infos, "its info", parts=_entries)
        rewards = _numbers(episode.rewards, "rewards")
        if not rewards.ndim or not len(rewards):
            raise ValueError(f"it needs a reward for each of its steps, but has {rewards.tolist()}")
        steps, shape = len(rewards), () if rewards.size == len(rewards) else rewards.shape[1:]
        rewards = _leaf(episode.rewards, TensorSpec(shape), "rewards", steps, steps)
        seen = padded_rows(episode.observations, self._observation_spec, "observations")
        seen = _fitted(seen, self._observation_spec, "observations", steps, 1)
        done = _fitted(episode.actions, self._action_spec, "actions", steps, 0)
        self._require_legal(seen, done)
        self._warn_of_units(done)
        self._warn_of_outliers({"observations": seen}, self._observation_spec, number)
        self._warn_of_outliers({"actions": done}, self._action_spec, number)
        actions = nest.map_structure(
            lambda leaf, last: np.concatenate([leaf, last.astype(leaf.dtype)]),
            done,
            self._no_action,
        )
        rewards = np.concatenate([np.zeros_like(rewards[:1]), rewards])
        infos = _infos(episode.infos or {}, "infos", steps)
        return {"observations": seen, "actions": actions, "rewards": rewards, "infos": infos}

    def _warn_of_units(self, actions: Nest) -> None:
        leaves = nest.flatten_with_path({"actions": actions}), nest.flatten(self._action_spec)
        for (path, leaf), spec in zip(*leaves, strict=True):
            if spec.is_continuous and getattr(spec, "is_finite", False):
                center, radius = spec.center_and_radius()
                if np.mean(np.abs(leaf - center) > 5 * radius) > 0.25:
                    message = f"Many {path} lie far outside {spec}, and training clips them."
                    self._has_outliers.add(path)
                    warnings.warn(f"{message} Are they in other units?", stacklevel=1)

    def _warn_of_outliers(self, named: dict[str, Nest], specs: Nest, episode: int) -> None:
        """A few markers for a missing value, such as -9999, are enough to ruin the normaliser."""
        leaves = nest.flatten_with_path(named), nest.flatten(specs)
        for (path, leaf), spec in zip(*leaves, strict=True):
            is_bounded = spec.is_continuous and isinstance(spec, BoundedTensorSpec)
            if is_bounded and path not in self._has_outliers:
                low, high = spec.minimum.astype(float), spec.maximum.astype(float)
                margin = 2 * (high - low)
                is_far = (margin > 0) & ((leaf < low - margin) | (leaf > high + margin))
                if is_far.any():
                    self._has_outliers.add(path)
                    step, *element = np.argwhere(is_far)[0].tolist()
                    warnings.warn(
                        f"{path}{element or ''} holds {leaf[is_far][0]:g} at step {step} of "
                        f"episode {episode}, far outside {spec}. If that marks missing values, "
                        "replace all of them, or end the episodes before them.",
                        stacklevel=1,
                    )

    def _require_legal(self, observations: Nest, actions: Nest) -> None:
        if not self._masks:
            return
        masks = self._masks(nest.map_structure(lambda x: torch.tensor(x[:-1]), observations))
        leaves = nest.flatten_with_path({"actions": actions}), nest.flatten(self._action_spec)
        for (path, leaf), spec, mask in zip(*leaves, masks, strict=True):
            if mask is not None:
                chosen = (leaf.astype(np.int64) - spec.minimum)[..., None]
                allowed = np.take_along_axis(mask.numpy(), chosen, -1)
                wanted = "an item that is " * isinstance(spec, PointerSpec)
                wanted += "allowed by that step's action_mask"
                _require_all(allowed, leaf[..., None], path, wanted)


def padded_rows(observations: Nest, spec: Nest, name: str) -> Nest:
    """Observations with arrays in the place of each list of raw sequences or graphs."""
    for path, part in padded_parts(spec).items():
        rows, where = nest.get_field(observations, path), join_path(name, path)
        if type(rows) is type(part):
            continue
        if not isinstance(rows, list | tuple) or not rows:
            raise ValueError(f"{where} must be a list with a value a step, but is {rows!r:.60}")
        padded = [pad_to_spec(row, part, name=f"{where}[{t}]") for t, row in enumerate(rows)]
        stacked = nest.map_structure(lambda *leaves: np.stack(leaves), *padded)
        observations = nest.set_field(observations, path, stacked)
    return observations


def ending(episode: Episode) -> tuple[bool, bool]:
    """Whether the episode terminated, and whether it was truncated."""
    steps, last = len(episode.rewards), []
    for name in ("terminations", "truncations"):
        flags = _flags(getattr(episode, name), name, steps)
        if flags[:-1].any():
            raise ValueError(f"{name} is true at step {flags.nonzero()[0][0]}, before its end")
        last.append(bool(flags[-1]))
    return last[0], last[1]


def split_transitions(
    observations: Nest,
    actions: Nest,
    rewards: Any,
    next_observations: Nest,
    terminations: Any,
    truncations: Any,
) -> Iterator[Episode]:
    """The episodes in N successive transitions. The data's end cuts the last one short."""
    given = dict(locals())
    if next_observations is None:
        given["next_observations"] = ()
    fields = {name: _arrays(value, name) for name, value in given.items()}
    count = len(np.atleast_1d(fields["rewards"]))
    for path, leaf in nest.flatten_with_path(fields):
        if leaf.shape[:1] != (count,):
            raise ValueError(f"{path} has shape {leaf.shape}, but there are {count} rewards.")
    for name in ("terminations", "truncations"):
        fields[name] = _flags(fields[name], name, count)
    flagged = fields["terminations"] | fields["truncations"]
    edges = sorted({0, count, *(np.flatnonzero(flagged) + 1).tolist()})
    if next_observations is None and (lost := len(edges) - 1 - fields["terminations"].sum()):
        warnings.warn(
            f"Without next_observations, the {lost:,} episodes that do not terminate each lose "
            "their last step.",
            stacklevel=1,
        )
    for number, (start, stop) in enumerate(itertools.pairwise(edges)):
        seen, done, paid, after, *flags = nest.index(list(fields.values()), slice(start, stop))
        if next_observations is None:
            yield from _completed(Episode(seen, done, paid, *flags))
            continue
        for old, new in zip(nest.flatten(seen), nest.flatten(after), strict=True):
            jumps = (old[1:] != new[:-1]) & (old[1:] == old[1:])  # a NaN has a better message
            if jumps.any():
                raise ValueError(
                    f"Episode {number} is malformed: the next observation of transition "
                    f"{start + jumps.nonzero()[0][0]} is not the observation of the one after it. "
                    "If an episode ends there, mark it in truncations."
                )
        seen = nest.map_structure(lambda old, new: np.concatenate([old, new[-1:]]), seen, after)
        yield Episode(seen, done, paid, *flags)


def _completed(episode: Episode) -> Iterator[Episode]:
    """An episode that lacks its final observation as a whole one, if it has a step left then."""
    seen, done, paid, terminations, truncations, *_ = episode
    if terminations[-1]:  # no value is bootstrapped from this observation
        seen = nest.map_structure(lambda leaf: np.concatenate([leaf, leaf[-1:]]), seen)
        yield episode._replace(observations=seen)
    elif len(paid) > 1:
        yield Episode(seen, nest.index(done, slice(-1)), paid[:-1], None, truncations[1:])


def _flags(given: Any, name: str, steps: int) -> Array:
    flags = np.zeros(steps) if given is None else _in_shape(_numbers(given, name), ())
    if flags.shape != (steps,):
        raise ValueError(f"{name} has shape {flags.shape}, but there are {steps} rewards")
    _require_all((flags == 0) | (flags == 1), flags, name, "true or false")
    return flags.astype(bool)


def _arrays(value: Nest, name: str) -> Nest:
    """Convert the leaves to arrays. A list counts as an array, and not as a nest."""
    if isinstance(value, Mapping | tuple):
        parts = {key: _arrays(item, join_path(name, key)) for key, item in children(value).items()}
        return with_children(value, parts)
    return _numbers(value, name)


def _fitted(value: Nest, spec: Nest, name: str, steps: int, extra: int) -> Nest:
    """`value` in the structure of `spec`, with `steps + extra` rows."""
    if isinstance(spec, TensorSpec):
        return _leaf(value, spec, name, steps, steps + extra)
    wanted, given = children(spec), children(value)
    if isinstance(spec, tuple) and isinstance(value, list | tuple):
        given = dict(zip(wanted, value, strict=True)) if len(value) == len(spec) else {}
    if given.keys() != wanted.keys():
        raise ValueError(
            f"{name} must hold an array at each of {list(wanted)} and no other, but is "
            + (f"a dict of {list(value)}" if isinstance(value, Mapping) else f"{value!r:.60}")
        )
    parts = {k: _fitted(given[k], wanted[k], join_path(name, k), steps, extra) for k in wanted}
    return with_children(spec, parts)


def _leaf(value: Any, spec: TensorSpec, name: str, steps: int, rows: int) -> Array:
    if spec == TEXT_SPEC and np.iterable(value) and all(isinstance(row, str) for row in value):
        value = np.array(list(map(encode_text, value)))
    array = _in_shape(_numbers(value, name), spec.shape)
    if array.shape != (rows, *spec.shape):
        hint = ". Add the final one" if array.shape == (steps, *spec.shape) else ""
        raise ValueError(
            f"{name} has shape {array.shape}, but {steps} rewards call for "
            f"{(rows, *spec.shape)}{hint}"
        )
    with np.errstate(all="ignore"):
        cast = array.astype(numpy_dtype(spec.dtype), copy=False)
    if spec.is_continuous:
        _require_all(np.isfinite(cast), array, name, f"a finite {spec.dtype}")
        # A list of whole numbers does not promise that the next episode's will be whole.
        return array if hasattr(value, "dtype") else array.astype(float)
    fits = cast == array
    if isinstance(spec, BoundedTensorSpec):
        fits &= (cast >= spec.minimum) & (cast <= spec.maximum)
    _require_all(fits, array, name, f"inside {spec}")
    return array


def _in_shape(array: Array, shape: tuple[int, ...]) -> Array:
    """With rows of `shape`, if its own differ from that only by axes of length 1."""
    theirs, ours = ([size for size in each if size != 1] for each in (array.shape[1:], shape))
    return array.reshape(len(array), *shape) if array.ndim and theirs == ours else array


def _entries(value: Any) -> Iterable[Any]:
    return value.values() if isinstance(value, Mapping) else ()


def _infos(value: Nest, name: str, steps: int) -> Nest:
    if isinstance(value, Mapping):
        return {key: _infos(item, join_path(name, key), steps) for key, item in value.items()}
    array = _numbers(value, name)
    if array.shape[:1] != (steps + 1,):
        raise ValueError(f"{name} has shape {array.shape}, but needs {steps + 1} rows")
    return array


def _numbers(value: Any, name: str) -> Array:
    try:
        array = np.asarray(value.numpy(force=True) if isinstance(value, torch.Tensor) else value)
        if array.dtype == object:  # as pandas gives a column of arrays, or one of mixed types
            array = np.array(array.tolist())
    except ValueError:
        raise ValueError(f"the rows of {name} differ in shape") from None
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must be an array of numbers, but is {value!r:.60}")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _require_all(good: Array, array: Array, name: str, wanted: str) -> None:
    if not good.all():
        place = tuple(np.argwhere(~good)[0])
        raise ValueError(f"{name} holds {array[place]} at step {place[0]}, which is not {wanted}")
