"""From the `LossInfo` of a step to scalars."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alfcore import nest
from alfcore.nest.fields import is_under
from alfcore.options.checking import suggest
from alfcore.steps import AlgStep, Experience, LossInfo, Masked
from alfcore.updates import Update
from alfcore.updates.rules import Outcome


def reduce(step: AlgStep, batch: Experience, rows: int | None = None) -> Outcome:
    """Average each loss and metric over the valid steps. Losses are weighted; scalars stay.

    If only the first `rows` can be valid, losses and metrics may leave out the others.
    """
    info = step.info if isinstance(step, AlgStep) else None
    if not isinstance(info, LossInfo) or not isinstance(info.losses, Mapping) or not info.losses:
        raise TypeError(
            "A training step must return AlgStep(info=LossInfo({name: loss, ...})), "
            f"but got {step!r:.200}."
        )
    valid = _first_rows(batch.valid, rows)
    counted = valid.float()
    share = counted / counted.sum().clamp_min(1)
    losses = _named(info.losses, "loss", batch.valid, rows)
    metrics = _named(info.metrics, "metric", batch.valid, rows)
    weight = share * _first_rows(batch.weight, rows) if isinstance(batch.weight, Tensor) else share
    zero = share.new_zeros(())
    for name, loss in losses.items():
        if loss.ndim:
            losses[name] = (torch.where(valid, loss, zero) * weight).sum()
    # Metrics are reduced together, as a small eager update is bound by its number of operations.
    per_step = [name for name, metric in metrics.items() if metric.ndim]
    if len(per_step) == 1:
        metrics[per_step[0]] = (torch.where(valid, metrics[per_step[0]], zero) * share).sum()
    elif per_step:
        stacked = torch.stack([metrics[name] for name in per_step])
        metrics |= zip(
            per_step, (torch.where(valid, stacked, zero) * share).sum((1, 2)), strict=True
        )
    return Outcome(losses, metrics, info.priority)


def window_priorities(priority: Any, valid: Tensor, rows: int | None) -> Tensor:
    """0.9 max + 0.1 mean of each window's valid steps, `[N]` (Kapturowski et al. 2019)."""
    if not isinstance(priority, Tensor) or not priority.ndim:
        raise ValueError("Prioritised replay needs a priority for each step in the LossInfo.")
    [steps] = _named({"priority": priority.detach()}, "field", valid, rows).values()
    steps = torch.where(valid[:rows], steps, 0.0)
    return 0.9 * steps.amax(0) + 0.1 * steps.sum(0) / valid.sum(0).clamp_min(1)


def _named(
    values: Mapping[str, nest.Nest], kind: str, valid: Tensor, rows: int | None
) -> dict[str, Tensor]:
    named = {}
    for name, value in nest.flatten_with_path(dict(values)):
        if isinstance(value, Masked):
            value = _per_step(value, f"The {kind} {name!r}", valid, rows)
        elif not isinstance(value, Tensor):
            value = torch.tensor(value, device=valid.device)
        if value.ndim and value.shape not in (valid.shape, (rows, valid.shape[1])):
            raise ValueError(
                f"The {kind} {name!r} has shape {tuple(value.shape)}, but must be a scalar or have "
                f"one entry for each step, {tuple(valid.shape)}. Steps that are not valid are "
                "masked for you. If further axes are meant, wrap it in alfcore.Masked."
            )
        named[name] = (_first_rows(value, rows) if value.ndim else value).float()
    return named


def _first_rows(values: Tensor, rows: int | None) -> Tensor:
    """`values[:rows]`. A slice that keeps all would still cost an operation in each pass."""
    return values if rows in (None, values.shape[0]) else values[:rows]


def _per_step(masked: Masked, label: str, valid: Tensor, rows: int | None) -> Tensor:
    """A number for each step, whose mean over the valid steps is that of the entries that count."""
    values, mask = masked.values, masked.mask
    if values.shape[:2] not in (valid.shape, (rows, valid.shape[1])):
        raise ValueError(
            f"{label} has shape {tuple(values.shape)}, which must start with that of the steps, "
            f"{tuple(valid.shape)}."
        )
    if mask is not None and (mask.ndim < 2 or mask.shape != values.shape[: mask.ndim]):
        raise ValueError(
            f"{label} has shape {tuple(values.shape)}, and its mask {tuple(mask.shape)}. The mask "
            "needs the same shape, or the start of it."
        )

    def like_values(flags: Tensor) -> Tensor:
        return flags.bool()[(slice(rows), ..., *[None] * (values.ndim - flags.ndim))]

    counts = like_values(valid) if mask is None else like_values(valid) & like_values(mask)
    counts = counts.expand_as(values[:rows])
    sums = torch.where(counts, values[:rows], 0.0).reshape(*counts.shape[:2], -1).sum(-1)
    return sums * (valid[:rows].sum() / counts.sum().clamp_min(1))


def assign_losses(updates: Sequence[Update], names: Sequence[str]) -> list[list[str]]:
    """For each update, the names of its losses. Every loss must belong to some update."""
    if len(updates) == 1 and not (updates[0].losses or updates[0].without):
        return [list(names)]

    def under(prefixes: Sequence[str]) -> list[str]:
        for prefix in prefixes:
            if not any(is_under(name, prefix) for name in names):
                raise ValueError(
                    f"The step has no loss {prefix!r} for an Update. {suggest(prefix, names)}"
                )
        return [name for name in names if any(is_under(name, prefix) for prefix in prefixes)]

    chosen = []
    for update in updates:
        wanted, left_out = under(update.losses or [""]), under(update.without)
        chosen.append([name for name in wanted if name not in left_out])
    if idle := [name for name in names if not any(name in group for group in chosen)]:
        raise ValueError(
            f"No Update uses the losses {idle}. Add them to one, or make them metrics."
        )
    return chosen
