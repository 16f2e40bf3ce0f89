"""The batches of a phase that draws from the replay buffer, from a dataset, or from both."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from typing_extensions import override

from alfcore import nest
from alfcore.data import Sampler
from alfcore.data.datasets.dataset_sampler import DatasetSampler
from alfcore.data.replay.buffer import MAIN_STREAM
from alfcore.data.replay.sampler import Draw
from alfcore.environments.suites.goals import goal_functions
from alfcore.specs import flatten_params, map_params, params_packer
from alfcore.steps import Experience, is_eager
from alfcore.storage.forms import require_like
from alfcore.updates.feeds import Feed, FeedContext, Iteration
from alfcore.updates.rollout_feed import side_by_side

if TYPE_CHECKING:
    from alfcore.updates.sources import Replay

# Uniform batches are read several at a time, which costs little more than one, up to this size.
_READ_BYTES = 2**23
_SAMPLER_OPTIONS = "window burn_in lookahead whole_episodes priorities priority_alpha"


class _Part(NamedTuple):
    """The windows of a batch that come from one sampler, and the columns that they fill."""

    sampler: Sampler | DatasetSampler
    draw: Draw
    columns: np.ndarray


class ReplayFeed(Feed):
    def __init__(self, source: "Replay", context: FeedContext) -> None:
        super().__init__(context)
        if context.replay_buffer is None:
            raise ValueError("A source that opens a Replay must return it as its `replay` too.")
        self._source, self._hindsight = source, source.hindsight
        if (hindsight := source.hindsight) and not hindsight.compute_reward:
            functions = goal_functions(context.env, hindsight.achieved, hindsight.desired)
            self._hindsight = hindsight.with_functions(functions)
        # An eager preprocessing runs apart, so that the update can still be compiled.
        self._eager_preprocess = None
        if is_eager(self.preprocess):
            self._eager_preprocess, self.preprocess = self.preprocess, None
        self.wants_priorities = source.priorities is not None
        self.trained_rows = None if source.whole_episodes else source.window
        options = {name: getattr(source, name) for name in _SAMPLER_OPTIONS.split()}
        self._samplers = context.replay_buffer.samplers(**options)
        self.sampler = self._samplers[MAIN_STREAM]
        self._recorded = DatasetSampler(context.dataset, **options) if context.dataset else None
        self._data_share = context.data_share if source.data_share is None else source.data_share
        self._owed, self._waited = 0.0, 0

    @override
    def batches(self, iteration: Iteration) -> Iterator[Experience]:
        for block in self.blocks(iteration):
            pack, each = params_packer(block), map(Tensor.unbind, flatten_params(block))
            yield from (pack(iter(leaves)) for leaves in zip(*each, strict=True))

    @override
    def blocks(self, iteration: Iteration) -> Iterator[Experience]:
        source = self._source
        data_share = 1.0 if iteration.is_offline else self._data_share
        count = self._earn_batches(iteration, needs_warmup=data_share < 1)
        window = self._common_window()
        # Rounded up, so that every rank's share has one shape.
        share = -(-max(source.batch_size // window, 1) // self.context.ranks.size)
        size = self._step_bytes() * (source.burn_in + window + source.lookahead) * share
        together = 1 if self.wants_priorities or source.epochs > 1 else max(_READ_BYTES // size, 1)
        for done in range(0, count, together):
            block = self._read(min(together, count - done), share, data_share, self.context.random)
            yield from [block] * source.epochs if block else ()

    @override
    def report(self, priorities: Tensor) -> None:
        joined = self.context.ranks.side_by_side([priorities[None]])[0][0].numpy(force=True)
        parts, valid = self._latest
        for sampler, draw, columns in parts:
            # A new goal can leave a window without a valid step.
            trained = valid.any(0).numpy(force=True)[columns]
            sampler.update(Draw(*(field[trained] for field in draw)), joined[columns][trained])

    @override
    def state_dict(self) -> Any:
        state = {"owed": self._owed, "waited": self._waited, "window": self.sampler.window}
        return state | {"data": self._recorded and self._recorded.state_dict()}

    @override
    def load_state_dict(self, state: Any) -> None:
        require_like(state, self.state_dict() | {"data": None}, "the replay's state")
        self._owed, self._waited = state["owed"], state["waited"]
        if self._source.whole_episodes:
            self.sampler.window = state["window"]
        if self._recorded and state["data"]:
            self._recorded.load_state_dict(state["data"])

    @override
    def wait_again(self) -> None:
        self._waited = 0

    def _earn_batches(self, iteration: Iteration, needs_warmup: bool) -> int:
        """How many batches are due. Steps of the warm-up earn none, and a fraction is kept."""
        missing = max(self._source.warmup_steps - self._waited, 0)
        self._waited += min(missing, iteration.new_steps)
        steps = iteration.steps
        if missing and needs_warmup:
            steps = min(steps, max(iteration.new_steps - missing, 0))
        self._owed += steps * self._source.updates_per_step
        count = int(self._owed + 1e-9)
        self._owed -= count
        return count

    def _common_window(self) -> int:
        """The length of all samplers' windows. With whole episodes it grows to the longest."""
        windows = [sampler.fit_window() for sampler in self._samplers.values()]
        window = max([*windows, self._recorded.window] if self._recorded else windows)
        for sampler in filter(None, [*self._samplers.values(), self._recorded]):
            sampler.window = window
        return window

    def _step_bytes(self) -> int:
        if self._recorded:
            return self._recorded.dataset.step_bytes
        rings = (sampler.ring for sampler in self._samplers.values() if sampler.ring.stop)
        return max((ring.nbytes // (ring.height * ring.width) for ring in rings), default=1)

    def _read(
        self, count: int, share: int, data_share: float, random: np.random.Generator
    ) -> Experience | None:
        """This rank's `share` of windows for each of `count` batches, `[count, W, share]`."""
        ranks, device = self.context.ranks, self.context.device
        if not (parts := self._draw(count * share * ranks.size, data_share, random)):
            return None
        batch = self._joined(parts, random)
        self._latest = parts, batch.valid
        if ranks.size > 1:
            batch = map_params(lambda leaf: leaf.chunk(ranks.size, 1)[ranks.rank], batch)
        if self._eager_preprocess:
            batch = self._eager_preprocess(map_params(lambda leaf: leaf.to(device), batch))

        def split(leaf: Tensor) -> Tensor:
            sizes = count, leaf.shape[1] // count  # a view may have made a column of each agent
            return torch.unflatten(leaf, 1, sizes).transpose(0, 1).contiguous().to(device)

        return map_params(split, batch)  # type: ignore[no-any-return]

    def _draw(self, count: int, data_share: float, random: np.random.Generator) -> list[_Part]:
        """The dataset's windows are spread evenly, so that every batch has its share of them."""
        is_recorded = np.full(count, data_share == 1)
        if 0 < data_share < 1:
            is_recorded = np.diff(np.floor(random.random() + data_share * np.arange(count + 1))) > 0
        own = self._by_stream(np.flatnonzero(~is_recorded), random)
        parts = []
        for sampler, columns in [*own, (self._recorded, np.flatnonzero(is_recorded))]:
            if sampler and len(columns):
                draw = sampler.draw(len(columns), random, float(self._source.priority_beta))
                if draw is None:
                    return []
                parts.append(_Part(sampler, draw, columns))
        return parts

    def _by_stream(
        self, columns: np.ndarray, random: np.random.Generator
    ) -> list[tuple[Sampler, np.ndarray]]:
        """Deal the columns of a batch to the streams, in proportion to the windows of each."""
        samplers = list(self._samplers.values())
        sizes = np.array([sampler.count for sampler in samplers]) if len(samplers) > 1 else None
        if sizes is None or not sizes.any():
            return [(self.sampler, columns)]
        chosen = random.choice(len(samplers), len(columns), p=sizes / sizes.sum())
        return [(sampler, columns[chosen == index]) for index, sampler in enumerate(samplers)]

    def _joined(self, parts: list[_Part], random: np.random.Generator) -> Experience:
        batches = [self._windows_of(part, random) for part in parts]
        if len(batches) == 1:
            return batches[0]
        batches = map_params(lambda leaf: leaf.to(self.context.device), batches)
        if parts[-1].sampler is self._recorded:
            batch = with_recorded(*_weighted_by_width(side_by_side(batches[:-1]), batches[-1]))
        else:
            batch = side_by_side(batches)
        order = torch.from_numpy(np.concatenate([part.columns for part in parts]).argsort())
        return map_params(lambda leaf: leaf[:, order], batch)  # type: ignore[no-any-return]

    def _windows_of(self, part: _Part, random: np.random.Generator) -> Experience:
        batch = part.sampler.read(part.draw)
        if self._hindsight:
            batch = self._hindsight.relabel(batch, part.sampler, part.draw, random)
        if part.sampler is self._recorded and self.context.as_if_acted:
            batch = self.context.as_if_acted(batch)
        return batch


def _weighted_by_width(*batches: Experience) -> list[Experience]:
    """Let each batch count by its windows, as a dataset's stop at their episode's end."""
    counts = [max(int(batch.valid.sum()), 1) for batch in batches]
    widths = [batch.valid.shape[1] for batch in batches]
    return [
        batch._replace(weight=batch.weight * (width / sum(widths) * sum(counts) / count))
        for batch, count, width in zip(batches, counts, widths, strict=True)
    ]


def with_recorded(own: Experience, recorded: Experience) -> Experience:
    """Both in one batch, with the infos of `own` and the extras of `recorded`, or else zeros."""
    known = dict(nest.flatten_with_path(recorded.time_step.env_info))

    def info(path: str, like: Tensor) -> Tensor:
        zeros = like.new_zeros(*recorded.valid.shape, *like.shape[2:])
        return known[path].to(like) if path in known and known[path].shape == zeros.shape else zeros

    env_info = nest.map_structure_with_path(info, own.time_step.env_info)
    recorded = recorded._replace(time_step=recorded.time_step._replace(env_info=env_info))
    zeros = nest.map_structure(
        lambda x: x.new_zeros(*own.valid.shape, *x.shape[2:]), recorded.extras
    )
    return side_by_side([own._replace(extras=zeros), recorded])
