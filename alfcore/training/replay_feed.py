"""The batches of a phase that draws from the replay, from a dataset, or from both."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms import Algorithm, NeedsDataError
from alfcore.data import Dataset, Ring, Sampler
from alfcore.data.dataset_sampler import DatasetSampler
from alfcore.data.sampler import Draw
from alfcore.networks.network import device_of
from alfcore.specs.distribution_spec import flatten_params, map_params, params_packer
from alfcore.steps import Experience
from alfcore.steps.experience import is_eager
from alfcore.storage.forms import require_like
from alfcore.training.annotating import AsIfActed
from alfcore.training.feeds import Batch
from alfcore.training.ranks import Ranks
from alfcore.updates import Phase, Replay

# Uniform batches are read several at a time, which costs little more than one, up to this size.
_READ_BYTES = 2**23


class _Part(NamedTuple):
    """The windows of a batch that come from one sampler."""

    sampler: Sampler | DatasetSampler
    draw: Draw
    columns: np.ndarray


class ReplayFeed:
    def __init__(
        self,
        algorithm: Algorithm,
        phase: Phase,
        source: Replay,
        ranks: Ranks,
        ring: Ring,
        data: Dataset | None,
    ) -> None:
        self._source, self._ranks, self._device = source, ranks, device_of(algorithm)
        # An eager one runs apart, so that the update can still be compiled.
        self._first = phase.preprocess if is_eager(phase.preprocess) else None
        self.preprocess = None if self._first else phase.preprocess
        self.burn_in, self.wants_priorities = source.burn_in, source.priorities is not None
        self.trained_rows = None if source.whole_episodes else source.window
        names = ("window", "burn_in", "lookahead", "whole_episodes", "priorities")
        options = {name: getattr(source, name) for name in names}
        options["priority_alpha"] = source.priority_alpha
        self.sampler = Sampler(ring, **options)
        self._recorded = data and DatasetSampler(data, **options)
        self._as_if_acted = data and AsIfActed(algorithm, data)
        usual = 0.5 if data and algorithm.learns_from != "both" else 0.0
        self._data_share = usual if source.data_share is None else source.data_share
        if self._data_share and not data:
            raise NeedsDataError(
                f"{type(algorithm).__name__} learns from recorded episodes. Give a dataset, as "
                "data= or --data."
            )
        self._owed, self._waited = 0.0, 0

    def batches(self, new: Experience | int, random: np.random.Generator) -> Iterator[Batch]:
        """Those that new experience has earned; or, from the dataset alone, a number of steps."""
        source = self._source
        steps = new if isinstance(new, int) else int(new.valid.sum())
        data_share = 1.0 if isinstance(new, int) else self._data_share
        waiting = min(max(source.warmup_steps - self._waited, 0), steps)
        self._waited += waiting
        self._owed += (steps - waiting * (data_share < 1)) * source.updates_per_step
        count, self._owed = int(self._owed + 1e-9), self._owed - int(self._owed + 1e-9)
        window = self._common_window()
        # Rounded up, so that every rank's share has one shape.
        share = -(-max(source.batch_size // window, 1) // self._ranks.size)
        size = self._step_bytes() * (source.burn_in + window + source.lookahead) * share
        together = 1 if self.wants_priorities or source.epochs > 1 else max(_READ_BYTES // size, 1)
        for done in range(0, count, together):
            yield from (
                self._read(min(together, count - done), share, data_share, random) * source.epochs
            )

    def prepare(self, batch: Batch) -> Experience:
        return self.preprocess(batch.experience) if self.preprocess else batch.experience

    def report(self, priorities: Tensor) -> None:
        """New priorities for the windows of the latest batch."""
        joined = self._ranks.side_by_side([priorities[None]])[0][0].numpy(force=True)
        parts, valid = self._latest
        for sampler, draw, columns in parts:
            # A new goal can leave a window without a valid step.
            judged = valid.any(0).numpy(force=True)[columns]
            sampler.update(Draw(*(field[judged] for field in draw)), joined[columns][judged])

    def state_dict(self) -> Any:
        state = {"owed": self._owed, "waited": self._waited, "window": self.sampler.window}
        return state | {"data": self._recorded and self._recorded.state_dict()}

    def load_state_dict(self, state: Any) -> None:
        require_like(state, self.state_dict() | {"data": None}, "the replay's state")
        self._owed, self._waited = state["owed"], state["waited"]
        if self._source.whole_episodes:
            self.sampler.window = state["window"]
        if self._recorded and state["data"]:
            self._recorded.load_state_dict(state["data"])

    def wait_again(self) -> None:
        """Repeat the wait for experience, as the ring has been lost."""
        self._waited = 0

    def _common_window(self) -> int:
        if self._recorded:
            window = max(self.sampler.fit_window(), self._recorded.window)
            self.sampler.window = self._recorded.window = window
        return self.sampler.fit_window()

    def _step_bytes(self) -> int:
        if self._recorded:
            return self._recorded.dataset.step_bytes
        ring = self.sampler.ring
        return ring.nbytes // (ring.height * ring.width)

    def _read(
        self, count: int, share: int, data_share: float, random: np.random.Generator
    ) -> list[Batch]:
        ranks = self._ranks
        if not (parts := self._draw(count * share * ranks.size, data_share, random)):
            return []
        batch = self._joined(parts, random)
        self._latest = parts, batch.valid
        if ranks.size > 1:
            batch = map_params(lambda leaf: leaf.chunk(ranks.size, 1)[ranks.rank], batch)
        if self._first:
            batch = self._first(map_params(lambda leaf: leaf.to(self._device), batch))
        # [W, count * N] -> count contiguous batches of [W, N]
        each = (
            leaf.unflatten(1, (count, share)).transpose(0, 1).contiguous().to(self._device).unbind()
            for leaf in flatten_params(batch)
        )
        pack = params_packer(batch)
        return [Batch(pack(iter(leaves))) for leaves in zip(*each, strict=True)]

    def _draw(self, count: int, data_share: float, random: np.random.Generator) -> list[_Part]:
        """The dataset's windows are spread evenly, so that every batch has its share of them."""
        is_recorded = np.full(count, data_share == 1)
        if 0 < data_share < 1:
            is_recorded = np.diff(np.floor(random.random() + data_share * np.arange(count + 1))) > 0
        parts = []
        for sampler, chosen in [(self.sampler, ~is_recorded), (self._recorded, is_recorded)]:
            if sampler and len(columns := np.flatnonzero(chosen)):
                draw = sampler.draw(len(columns), random, float(self._source.priority_beta))
                if draw is None:
                    return []
                parts.append(_Part(sampler, draw, columns))
        return parts

    def _joined(self, parts: list[_Part], random: np.random.Generator) -> Experience:
        batches: list[Experience] = []
        for sampler, draw, _ in parts:
            batch = sampler.read(draw)
            if self._source.hindsight:
                batch = self._source.hindsight.relabel(batch, sampler, draw, random)
            if sampler is self._recorded and self._as_if_acted:
                batch = self._as_if_acted(batch)
            batches.append(batch)
        if len(batches) == 1:
            return batches[0]
        # A dataset's windows stop with their episode, so fewer of their steps are valid.
        counts = [max(int(batch.valid.sum()), 1) for batch in batches]
        widths = [len(part.columns) for part in parts]
        batches = [
            batch._replace(weight=batch.weight * (width / sum(widths) * sum(counts) / count))
            for batch, count, width in zip(batches, counts, widths, strict=True)
        ]
        order = torch.from_numpy(np.concatenate([part.columns for part in parts]).argsort())
        both = side_by_side(*map_params(lambda leaf: leaf.to(self._device), batches))
        return map_params(lambda leaf: leaf[:, order], both)  # type: ignore[no-any-return]


def side_by_side(own: Experience, recorded: Experience) -> Experience:
    """Both in one batch, with the first's infos and the second's extras: 0 where they lack."""
    known = dict(nest.flatten_with_path(recorded.time_step.env_info))

    def info(path: str, like: Tensor) -> Tensor:
        zeros = like.new_zeros(*recorded.valid.shape, *like.shape[2:])
        return known[path].to(like) if path in known and known[path].shape == zeros.shape else zeros

    env_info = nest.map_structure_with_path(info, own.time_step.env_info)
    recorded = recorded._replace(time_step=recorded.time_step._replace(env_info=env_info))
    zeros = nest.map_structure(
        lambda x: x.new_zeros(*own.valid.shape, *x.shape[2:]), recorded.extras
    )
    own = own._replace(extras=zeros)
    pairs = zip(flatten_params(own), flatten_params(recorded), strict=True)
    return params_packer(own)(torch.cat(pair, 1) for pair in pairs)  # type: ignore[no-any-return]
