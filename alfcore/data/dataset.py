"""Recorded episodes, and the ways to go through them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch

from alfcore import nest
from alfcore.data import episode_files, minari_format
from alfcore.data.columns import Columns, ColumnWriter
from alfcore.data.episode_files import Contents, Place
from alfcore.data.episodes import Episode, split_transitions
from alfcore.data.stores import Array, Store
from alfcore.nest import Nest
from alfcore.options import Count, check_option
from alfcore.specs import clip_to_spec
from alfcore.specs.spaces import observation_spec_of, tensor_spec_from_gym_space
from alfcore.specs.values import require_tensor_specs
from alfcore.steps import Experience, StepType, TimeStep
from alfcore.steps.experience import RECORDED
from alfcore.steps.time_step import PLAYER

Seed: TypeAlias = int | np.random.Generator | None


class Dataset:
    """Whole episodes, mapped from disk. It never changes; its methods give new ones.

    `len`, indexing and iteration go by episodes, and give them back as they came. Batches are
    `Experience`s in the dtypes of the specs, with actions clipped to their bounds.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents, self._arrays = contents, contents.columns.arrays
        self._stores = nest.map_structure(Store.over, self._arrays)
        self.observation_spec, self.action_spec = contents.observation_spec, contents.action_spec
        self.metadata, self.path = contents.metadata, contents.folder
        self.fingerprint = contents.fingerprint
        """A digest of the rows, which a saved copy shares."""
        self.lengths = contents.table[:, 1]
        """The steps of each episode."""
        self.steps = int(self.lengths.sum())
        self.step_bytes = sum(array[0].nbytes for array in nest.flatten(self._arrays))

    @classmethod
    def from_episodes(
        cls,
        episodes: Iterable[Episode | Mapping[str, Any]],
        observation_spec: Nest,
        action_spec: Nest,
        path: Place | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> "Dataset":
        """Check and store episodes, one at a time. The first malformed one is named in an error.

        Args:
            episodes: Each is an `Episode`, or a dict of its fields.
            observation_spec: A nest of specs, or a Gymnasium space.
            action_spec: The same.
            path: A new directory to keep it in. Without one, its files vanish after use.
            metadata: Any plain data.
        """
        specs = _spec(observation_spec, "observation_spec"), _spec(action_spec, "action_spec")
        with episode_files.writing(path, specs, metadata) as writer:
            for episode in episodes:
                writer.add(episode)
        return cls(writer.contents)

    @classmethod
    def from_transitions(
        cls,
        observation_spec: Nest,
        action_spec: Nest,
        path: Place | None = None,
        *,
        observations: Nest,
        actions: Nest,
        rewards: Any,
        next_observations: Nest,
        terminations: Any,
        truncations: Any,
    ) -> "Dataset":
        """The same from arrays of N successive transitions, which the flags cut into episodes."""
        episodes = split_transitions(
            observations, actions, rewards, next_observations, terminations, truncations
        )
        return cls.from_episodes(episodes, observation_spec, action_spec, path)

    @classmethod
    def from_minari(
        cls, source: Any, path: Place | None = None, *, drop: Sequence[str] = ()
    ) -> "Dataset":
        """Copy a Minari dataset, given as an object or by its local id.

        `drop` names what to leave out, such as "observations.mission" or "infos".
        """
        return cls(minari_format.read(source, path, drop))

    @classmethod
    def load(cls, path: Place, *, verify: bool = True) -> "Dataset":
        """Open a saved one, or copy "minari:ID". `verify` reads all files for their checksums."""
        if isinstance(path, str) and path.startswith(minari_format.PREFIX):
            return cls.from_minari(path.removeprefix(minari_format.PREFIX))
        return cls(episode_files.read(path, verify))

    def save(self, path: Place) -> "Dataset":
        """Write a copy, with its annotations, to a new directory, and return that."""
        return self._copy(path)

    def to_minari(self, dataset_id: str) -> Any:
        """Write the episodes as a new local Minari dataset, without loss, and return that."""
        return minari_format.write(self, self._contents, dataset_id)

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[Episode]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Episode:
        if not isinstance(index, int | np.integer):
            raise TypeError(f"An episode has a number, not {index!r}. For several, use select.")
        start, steps, terminated, truncated = self._contents.table[index].tolist()
        rows, is_final = self._rows_of(index), np.arange(steps) == steps - 1
        return Episode(
            rows["observations"],
            nest.index(rows["actions"], slice(-1)),
            rows["rewards"][1:],
            is_final & bool(terminated),
            is_final & bool(truncated),
            infos=rows["infos"],
            metadata=self._contents.notes.get(start),
        )

    @property
    def is_game(self) -> bool:
        """Whether the infos say which of two players is to move."""
        return PLAYER in self._arrays["infos"]

    def __repr__(self) -> str:
        return f"Dataset of {len(self):,} episodes and {self.steps:,} steps"

    @property
    def returns(self) -> Array:
        """The sum of each episode's own rewards."""
        rewards, spans = self._arrays["rewards"], self._contents.table[:, :2]
        return np.array([rewards[start : start + n + 1].sum(dtype=float) for start, n in spans])

    def select(self, episodes: Any) -> "Dataset":
        """Some episodes, by a slice, numbers or a mask. Nothing is copied."""
        chosen = np.atleast_1d(np.arange(len(self))[episodes])
        if not len(chosen):
            raise ValueError(f"The selection holds none of the {len(self)} episodes.")
        is_all = np.array_equal(chosen, np.arange(len(self)))
        mark = self.fingerprint if is_all else episode_files.digest(self.fingerprint, chosen)
        table = self._contents.table[chosen]
        return Dataset(self._contents._replace(table=table, fingerprint=mark, folder=None))

    def shard(self, rank: int, ranks: int) -> "Dataset":
        """One of `ranks` parts, which together hold each episode once."""
        if not 0 <= rank < ranks <= len(self):
            raise ValueError(f"{len(self)} episodes have no shard {rank} of {ranks}.")
        return self.select(slice(rank, None, ranks))

    def batches(
        self, batch_size: int, window: int | None = 1, *, shuffle: bool = True, seed: Seed = None
    ) -> Iterator[Experience]:
        """One epoch: every step once, in batches `[window + 1, batch_size]` or smaller.

        Episodes are cut into pieces of `window` steps, or with `None` stay whole. A short piece is
        padded with its own LAST step, and `valid` is false there.
        """
        batch_size = check_option("batch_size", batch_size, Count)
        piece = check_option("window", window, Count | None) or int(self.lengths.max())
        edges = np.concatenate([[0], np.cumsum(-(-self.lengths // piece))])
        order = np.random.default_rng(seed).permutation(edges[-1]) if shuffle else range(edges[-1])
        for first in range(0, len(order), batch_size):
            pieces = np.asarray(order[first : first + batch_size])
            episodes = edges.searchsorted(pieces, "right") - 1
            steps = window or self.lengths[episodes].max()
            yield self.windows((pieces - edges[episodes]) * piece, episodes, steps)

    def sample(self, batch_size: int, window: int = 1, *, seed: Seed = None) -> Experience:
        """Random windows, `[window + 1, batch_size]`, in which all steps are equally likely."""
        window = check_option("window", window, Count)
        edges = self.window_edges(window)
        numbers = np.random.default_rng(seed).integers(edges[-1], size=batch_size)
        episodes = edges.searchsorted(numbers, "right") - 1
        return self.windows(numbers - edges[episodes] + 1 - window, episodes, window)

    def window_edges(self, window: int) -> Array:
        """The windows that overlap an episode are numbered from its entry up to the next."""
        return np.concatenate([[0], np.cumsum(self.lengths + window - 1)])

    def windows(
        self, starts: Array, episodes: Array, window: int, burn_in: int = 0, lookahead: int = 1
    ) -> Experience:
        """`window` steps of each episode from its start, with the rows before and after.

        One that starts below 0 is moved to 0, and is valid for as many fewer steps.
        """
        offsets = np.arange(-burn_in, window + lookahead)[:, None]
        rows = np.maximum(starts, 0) + offsets
        valid = (offsets >= 0) & (rows < np.minimum(starts + window, self.lengths[episodes]))
        batch = self._read(rows, episodes)
        return batch._replace(valid=torch.from_numpy(valid), weight=torch.ones(valid.shape))

    def observed(self, path: str, rows: Array, episodes: Array) -> Array:
        """One leaf of the observation."""
        store: Store = nest.get_field(self._stores["observations"], path)
        return store.read(self._contents.table[episodes, 0] + rows, np.zeros_like(episodes))

    def annotate(
        self, name: str, function: Callable[[Experience], Nest], batch_size: int = 16
    ) -> "Dataset":
        """A dataset whose batches also hold `function`'s results, as `extras[name]`.

        It maps whole episodes, `[T + 1, batch_size]`, to a nest with those dimensions. Two names
        are special: "state" is the batches' `state`; and "reward" is their reward, and moves the
        original to `extras["original_reward"]`.
        """
        has_all_rows = self.steps + len(self) == len(self._arrays["rewards"])
        is_in_order = (np.diff(self._contents.table[:, 0]) > 0).all()
        source = self if has_all_rows and is_in_order else self._copy(None)
        with ColumnWriter(None) as writer, torch.no_grad():
            for batch in source.batches(batch_size, None, shuffle=False):
                added = nest.tensor_to_array(function(batch))
                for path, leaf in nest.flatten_with_path({name: added}):
                    if np.shape(leaf)[:2] != batch.valid.shape:
                        raise ValueError(
                            f"The annotation {path} has shape {np.shape(leaf)}, but must start "
                            f"with that of its episodes, {tuple(batch.valid.shape)}."
                        )
                    if not np.isfinite(leaf).all():
                        raise ValueError(f"The annotation {path} is not finite everywhere.")
                for column, steps in enumerate(batch.valid.sum(0).tolist()):
                    writer.append(nest.index(added, (slice(steps + 1), column)))
            new, old = writer.finish(), source._contents.columns
        arrays = old.arrays | {"annotations": old.arrays["annotations"] | {name: new.arrays}}
        columns = Columns(arrays, [])
        mark = episode_files.digest(self.fingerprint, name, *new.digests)
        return Dataset(source._contents._replace(columns=columns, fingerprint=mark, folder=None))

    def _copy(self, path: Place | None) -> "Dataset":
        specs = self.observation_spec, self.action_spec
        with episode_files.writing(path, specs, self.metadata, self.fingerprint) as writer:
            for index, episode in enumerate(self):
                writer.add(episode, self._rows_of(index)["annotations"])
        return Dataset(writer.contents)

    def _rows_of(self, index: int) -> Nest:
        start, steps = self._contents.table[index, :2]
        return nest.index(self._arrays, slice(start, start + steps + 1))

    def _read(self, rows: Array, episodes: Array) -> Experience:
        """Rows count from each episode's start. Those outside it repeat its first or last."""
        starts, steps, terminated, _ = self._contents.table[episodes].T
        inside, column = rows.clip(0, steps), np.zeros_like(episodes)

        def read(stores: Nest, specs: Nest = None, places: Array = starts + inside) -> Nest:
            found = nest.map_structure(lambda s: torch.from_numpy(s.read(places, column)), stores)
            return found if specs is None else _cast(found, specs)

        stores, is_last = self._stores, inside == steps
        extras = dict(stores["annotations"])
        state = read(extras.pop("state", ()), places=starts + inside[:1])
        if "reward" in extras:
            extras["original_reward"] = stores["rewards"]
        reward = read(extras.pop("reward", stores["rewards"])).float()
        is_paid = torch.from_numpy((rows > 0) & (rows <= steps))
        # Before a FIRST row lies some episode's LAST, which holds the action nearest to 0.
        both = read(stores["actions"], self.action_spec, starts + np.stack([inside, inside - 1]))
        action, prev_action = nest.unstack(clip_to_spec(both, self.action_spec))
        step_type = np.select([is_last, inside > 0], [StepType.LAST, StepType.MID], StepType.FIRST)
        time_step = TimeStep(
            torch.from_numpy(step_type).int(),
            nest.where(is_paid, reward, torch.zeros_like(reward)),
            torch.from_numpy(1 - is_last * terminated).float(),
            read(stores["observations"], self.observation_spec),
            prev_action,
            torch.full(rows.shape, RECORDED, dtype=torch.int32),
            read(stores["infos"]) or (),
        )
        return Experience(time_step, action, state=state, extras=read(extras) or ())


def _cast(values: Nest, specs: Nest) -> Nest:
    return nest.map_structure(lambda spec, leaf: leaf.to(spec.dtype), specs, values)


def _spec(given: Any, name: str) -> Nest:
    if isinstance(given, gymnasium.Space):
        return (tensor_spec_from_gym_space if name == "action_spec" else observation_spec_of)(given)
    require_tensor_specs(given, name)
    return given
