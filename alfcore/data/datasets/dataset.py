"""Recorded episodes, and the ways to go through them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import gymnasium
import numpy as np
import torch

from alfcore import nest
from alfcore.data.datasets import episode_files, minari_format
from alfcore.data.datasets.columns import Columns, ColumnWriter
from alfcore.data.datasets.episode_files import Contents, Place
from alfcore.data.datasets.episodes import Episode, padded_rows, split_transitions
from alfcore.data.replay.stores import Array, Store
from alfcore.nest import Nest
from alfcore.options import Count, Whole
from alfcore.options.checking import check_option
from alfcore.specs import clip_to_spec
from alfcore.specs.spaces import observation_spec_of, tensor_spec_from_gym_space
from alfcore.specs.values import require_tensor_specs
from alfcore.steps import Experience, StepType, TimeStep, valid_mask
from alfcore.steps.experience import RECORDED
from alfcore.steps.time_step import PLAYER

Seed: TypeAlias = int | np.random.Generator | None


class Dataset:
    """An immutable collection of episodes for offline learning, memory-mapped from disk.

    Make one with `from_episodes`, `from_transitions`, `from_minari`, `load` or `alfcore.record`.
    `len`, indexing and iteration go by episodes, and return each `Episode` as it was stored.
    Batches are `Experience`s in the dtypes of the specs, with actions clipped to their bounds.

    Attributes:
        observation_spec: The nest of specs of an observation.
        action_spec: The nest of specs of an action.
        lengths: The number of steps in each episode.
        steps: The number of steps in all episodes together.

    Examples:
        >>> from alfcore.data import Dataset, Episode
        >>> from alfcore.specs import TensorSpec
        >>> episode = Episode(observations=[0.0, 0.5, 1.0], actions=[0.5, 0.5], rewards=[0, 1])
        >>> data = Dataset.from_episodes([episode], TensorSpec(()), TensorSpec(()))
        >>> data
        Dataset of 1 episodes and 2 steps
        >>> data.sample(batch_size=8, seed=0).time_step.observation.shape
        torch.Size([2, 8])
    """

    def __init__(self, contents: Contents) -> None:
        self._contents, self._arrays = contents, contents.columns.arrays
        self._stores = nest.map_structure(Store.over, self._arrays)
        self.observation_spec, self.action_spec = contents.observation_spec, contents.action_spec
        self.metadata, self.path = contents.metadata, contents.folder
        self.fingerprint = contents.fingerprint
        """A digest of the rows, which a saved copy shares."""
        self.lengths = contents.table[:, 1]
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
        """Build a dataset from episodes, which are checked and written one at a time.

        Args:
            episodes: Each is an `Episode`, or a dict of its fields.
            observation_spec: A nest of specs, or a Gymnasium space.
            action_spec: A nest of specs, or a Gymnasium space.
            path: A new directory for the dataset. Without one, its files are temporary.
            metadata: Any plain data to keep with the dataset.

        Raises:
            ValueError: If an episode is malformed. The message says which, and how.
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
        next_observations: Nest = None,
        terminations: Any,
        truncations: Any,
    ) -> "Dataset":
        """Build a dataset from N successive transitions, each field a nest of `[N, ...]` arrays.

        An episode ends where `terminations` or `truncations` is true. Within one, each next
        observation must be the following observation. The specs and `path` are as in
        `from_episodes`.

        Without `next_observations`, as in D4RL's files, an episode that does not terminate loses
        its last step, whose result is unknown. One that terminates repeats its last observation.
        """
        observations = padded_rows(observations, observation_spec, "observations")
        if next_observations is not None:
            next_observations = padded_rows(
                next_observations, observation_spec, "next_observations"
            )
        episodes = split_transitions(
            observations, actions, rewards, next_observations, terminations, truncations
        )
        return cls.from_episodes(episodes, observation_spec, action_spec, path)

    @classmethod
    def from_minari(
        cls, source: Any, path: Place | None = None, *, drop: Sequence[str] = ()
    ) -> "Dataset":
        """Build a dataset from a copy of a Minari dataset.

        Args:
            source: The Minari dataset, or its local id.
            path: A new directory for the copy. Without one, its files are temporary.
            drop: Paths to leave out, such as "observations.mission" or "infos".
        """
        return cls(minari_format.read(source, path, drop))

    @classmethod
    def load(cls, path: Place, *, verify: bool = True) -> "Dataset":
        """Open the dataset in the directory `path`, or copy the Minari dataset "minari:ID".

        With `verify`, every file is read once to compare its checksum. A damaged dataset raises an
        `UnreadableFileError`.
        """
        if isinstance(path, str) and path.startswith(minari_format.PREFIX):
            return cls.from_minari(path.removeprefix(minari_format.PREFIX))
        return cls(episode_files.read(path, verify))

    def save(self, path: Place) -> "Dataset":
        """Write a copy, with its annotations, to the new directory `path`, and return the copy."""
        return self._copy(path)

    def to_minari(self, dataset_id: str) -> Any:
        """Write the episodes, without annotations, as a new local Minari dataset, and return it."""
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
    def has_rewards(self) -> bool:
        """Whether any recorded reward is other than 0."""
        return bool(self._arrays["rewards"].any())

    @property
    def returns(self) -> Array:
        """The undiscounted return of each episode, from its recorded rewards."""
        rewards, spans = self._arrays["rewards"], self._contents.table[:, :2]
        return np.array([rewards[start : start + n + 1].sum(dtype=float) for start, n in spans])

    def select(self, episodes: Any) -> "Dataset":
        """Return a view of some episodes, chosen by a slice, indices or a boolean mask."""
        chosen = np.atleast_1d(np.arange(len(self))[episodes])
        if not len(chosen):
            raise ValueError(f"The selection holds none of the {len(self)} episodes.")
        is_all = np.array_equal(chosen, np.arange(len(self)))
        mark = self.fingerprint if is_all else episode_files.digest(self.fingerprint, chosen)
        table = self._contents.table[chosen]
        return Dataset(self._contents._replace(table=table, fingerprint=mark, folder=None))

    def shard(self, rank: int, ranks: int) -> "Dataset":
        """Return part number `rank` of `ranks` parts, which together hold each episode once."""
        if not 0 <= rank < ranks <= len(self):
            raise ValueError(f"{len(self)} episodes have no shard {rank} of {ranks}.")
        return self.select(slice(rank, None, ranks))

    def batches(
        self,
        batch_size: int,
        window: int | None = 1,
        *,
        shuffle: bool = True,
        seed: Seed = None,
        join_episodes: bool = False,
    ) -> Iterator[Experience]:
        """Yield one epoch of `Experience`s, `[window + 1, batch_size]`, with every step once.

        Args:
            batch_size: The number of windows in a batch. The last batch may have fewer.
            window: The steps in a window, or `None` for whole episodes. A short window is padded
                with its LAST step, and `valid` is false there.
            shuffle: Whether the windows come in random order.
            seed: A seed or a numpy generator for that order.
            join_episodes: Lay the episodes end to end, and cut that into windows. These then need
                no padding: as in a rollout, a LAST step is followed by the next FIRST.
        """
        batch_size = check_option("batch_size", batch_size, Count)
        if join_episodes:
            yield from self._joined_batches(batch_size, window, shuffle, seed)
            return
        piece = check_option("window", window, Count | None) or int(self.lengths.max())
        edges = np.concatenate([[0], np.cumsum(-(-self.lengths // piece))])
        order = np.random.default_rng(seed).permutation(edges[-1]) if shuffle else range(edges[-1])
        for first in range(0, len(order), batch_size):
            pieces = np.asarray(order[first : first + batch_size])
            episodes = edges.searchsorted(pieces, "right") - 1
            steps = window or self.lengths[episodes].max()
            yield self.windows((pieces - edges[episodes]) * piece, episodes, steps)

    def sample(self, batch_size: int, window: int = 1, *, seed: Seed = None) -> Experience:
        """Return random windows, `[window + 1, batch_size]`, with all steps equally likely."""
        batch_size = check_option("batch_size", batch_size, Whole)
        window = check_option("window", window, Count)
        edges = self.window_edges(window)
        numbers = np.random.default_rng(seed).integers(edges[-1], size=batch_size)
        episodes = edges.searchsorted(numbers, "right") - 1
        return self.windows(numbers - edges[episodes] + 1 - window, episodes, window)

    def window_edges(self, window: int) -> Array:
        """Offsets that number all windows: episode i has those from entry i up to entry i + 1."""
        return np.concatenate([[0], np.cumsum(self.lengths + window - 1)])

    def windows(
        self, starts: Array, episodes: Array, window: int, burn_in: int = 0, lookahead: int = 1
    ) -> Experience:
        """`window` steps of each episode from its start, with the rows before and after.

        A window that starts below 0 is moved to 0, and has that many fewer valid steps.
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
        """Return a dataset whose batches also hold the results of `function`, in `extras[name]`.

        Args:
            name: The key in `extras`, with two exceptions: "state" becomes the batches' `state`,
                and "reward" replaces their reward, which moves to `extras["original_reward"]`.
            function: Maps whole episodes, `[T + 1, B]`, to a nest with those leading dimensions.
            batch_size: The most episodes that `function` gets in one call.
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

    def _joined_batches(
        self, batch_size: int, window: int | None, shuffle: bool, seed: Seed
    ) -> Iterator[Experience]:
        window, random = check_option("window", window, Count), np.random.default_rng(seed)
        order = random.permutation(len(self)) if shuffle else np.arange(len(self))
        edges = np.concatenate([[0], np.cumsum(self.lengths[order] + 1)])
        final, offsets = edges[-1] - 1, np.arange(window + 1)[:, None]
        starts = np.arange(0, final, window)
        starts = random.permutation(starts) if shuffle else starts
        for first in range(0, len(starts), batch_size):
            rows = starts[first : first + batch_size] + offsets
            places = edges.searchsorted(rows.clip(max=final), "right") - 1
            batch = self._read(rows - edges[places], order[places])
            valid = valid_mask(batch.time_step.step_type)
            yield batch._replace(valid=valid, weight=torch.ones(valid.shape))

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
        """Rows count from each episode's start. Those outside it repeat its first or last.

        `rows` is `[T, B]`, and `episodes` is that too or `[B]`.
        """
        starts, steps, terminated, _ = np.moveaxis(self._contents.table[episodes], -1, 0)
        inside, column = rows.clip(0, steps), np.zeros_like(rows[0])

        def read(stores: Nest, specs: Nest = None, places: Array = starts + inside) -> Nest:
            found = nest.map_structure(lambda s: torch.from_numpy(s.read(places, column)), stores)
            return nest.map_structure(_narrowed, found) if specs is None else _cast(found, specs)

        stores, is_last = self._stores, inside == steps
        extras = dict(stores["annotations"])
        state = read(extras.pop("state", ()), places=(starts + inside)[:1])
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


def _narrowed(leaf: torch.Tensor) -> torch.Tensor:
    """Batches go to the algorithm's device, and Apple's GPUs have no float64."""
    return leaf.float() if leaf.dtype == torch.float64 else leaf


def _cast(values: Nest, specs: Nest) -> Nest:
    return nest.map_structure(lambda spec, leaf: leaf.to(spec.dtype), specs, values)


def _spec(given: Any, name: str) -> Nest:
    if isinstance(given, gymnasium.Space):
        return (tensor_spec_from_gym_space if name == "action_spec" else observation_spec_of)(given)
    require_tensor_specs(given, name)
    return given
