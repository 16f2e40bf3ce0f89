"""Rollouts of equal length from columns that grow at different rates.

When a row of a tensor simulator ends, one step gives it two entries: its LAST, and the FIRST of its
next episode. Columns with many episodes so run ahead of the others.
"""

from typing import Any

import torch
from torch import Tensor

from alfcore import nest
from alfcore.specs.distribution_spec import flatten_params, map_params, params_packer
from alfcore.steps import Experience, StepType

REPLAY_SLACK = 16
"""How far ahead a column may run, where it does no harm that an entry is handed over later."""


class Backlog:
    """The entries that each of B columns has finished, but that no rollout has held yet.

    A column that falls more than `slack` behind is padded with LAST copies of its present step, so
    its values bootstrap there. It then goes on from that same step, and no transition is lost.
    """

    def __init__(self, batch_size: int, slack: int, device: torch.device) -> None:
        self._slack, self._device = slack, device
        self._counts = torch.zeros(batch_size, dtype=torch.int64, device=device)
        self._waiting: list[Tensor] = []
        """The leaves of the entries, `[K, B, ...]`. Column b has `_counts[b]` of them."""
        self._noted: list[Tensor] = []
        """The step types that have come since the last rollout."""
        self._look_at = 0
        """With fewer noted steps than this, no rollout can be due."""

    def note(self, step_type: Tensor) -> None:
        """Count one step of the simulator. Where it has come to FIRST, a LAST lies before that."""
        self._noted.append(step_type)

    def is_full(self, length: int) -> bool:
        """Whether a rollout of `length` is due."""
        if len(self._noted) < self._look_at:
            return False
        totals = self._counts + len(self._noted)
        if self._noted:
            totals += (torch.stack(self._noted) == StepType.FIRST).sum(0).to(self._device)
        fewest, most = map(int, totals.aminmax())
        room = min(length - fewest, length + self._slack - most)
        self._look_at = len(self._noted) + room // 2
        # The last rollout has shown the present step of an empty column, so padding cannot hide it.
        return room <= 0 < fewest

    def rollout(self, length: int, acted: Experience, lasts: Experience | None) -> Experience:
        """Take in the noted steps, and return the next `[length + 1, B]` entries.

        Args:
            length: The entries that each column hands over. One more follows, to bootstrap.
            acted: `[S + 1, B]`, the steps that the policy has acted on, and the present one.
            lasts: `[N]`, the LAST entries that belong before the FIRST steps of `acted[1:]`.
        """
        ended = acted.time_step.is_first()[1:]
        rows = torch.cat([self._counts[None], 1 + ended]).cumsum(0)
        present = rows[-1]
        least = max(length, int(present.max()) - self._slack - 1)
        padded = torch.where(present < least, least + self._slack // 2, present)
        ranks = torch.arange(int(padded.max()) + 1, device=self._device)[:, None]
        sources = self._sources(ranks, rows, ended)

        parts = [self._waiting, flatten_params(acted)]
        parts = [[leaf.flatten(0, 1) for leaf in part] for part in parts if part]
        parts += [flatten_params(lasts)] if lasts else []
        leaves = (
            torch.cat(same).index_select(0, sources.flatten()).unflatten(0, sources.shape)
            for same in zip(*parts, strict=True)
        )
        entries: Experience = params_packer(acted)(leaves)
        is_padding = (ranks >= present) & (ranks < padded)
        entries.time_step.step_type.masked_fill_(is_padding, StepType.LAST)
        entries.time_step.reward.masked_fill_(is_padding & (ranks > present), 0)

        self._waiting = [leaf[length:-1].clone() for leaf in flatten_params(entries)]
        self._counts, self._noted, self._look_at = padded - length, [], 0
        return map_params(lambda leaf: leaf[: length + 1], entries)  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        return {"counts": self._counts, "waiting": self._waiting}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._counts, self._waiting = nest.to_device(
            (state["counts"], state["waiting"]), self._device
        )

    def _sources(self, ranks: Tensor, rows: Tensor, ended: Tensor) -> Tensor:
        """For each place in the columns, the index of its entry in one list of all entries.

        That list holds the waiting entries, then those that were acted on, which belong in `rows`,
        and then the LAST ones. A place that has none gets its column's present step.
        """
        width, device = len(self._counts), self._device
        columns = torch.arange(width, device=device)
        waiting = len(self._waiting[0]) * width if self._waiting else 0
        acted = waiting + torch.arange(rows.numel(), device=device).view_as(rows)
        sources = torch.where(ranks < self._counts, ranks * width + columns, acted[-1])
        sources.scatter_(0, rows, acted)
        times, enders = ended.nonzero().unbind(1)
        lasts = waiting + rows.numel() + torch.arange(len(times), device=device)
        sources[rows[times + 1, enders] - 1, enders] = lasts
        return sources
