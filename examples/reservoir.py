from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from alfcore import Experience
from alfcore.algorithms import DQN
from alfcore.specs import flatten_params, map_params, params_packer
from alfcore.updates import Feed, FeedContext, Iteration, Phase, Source


@dataclass(frozen=True)
class Reservoir(Source):
    """A uniform sample of all transitions so far, however old (Vitter 1985)."""

    size: int
    batch_size: int
    updates_per_step: float
    warmup_steps: int
    unroll_length: int | None

    def open(self, context: FeedContext) -> Feed:
        return ReservoirFeed(self, context)

    def updates_per_iteration(self, length: int, num_envs: int) -> float:
        return self.updates_per_step * length * num_envs


class ReservoirFeed(Feed):
    """Keeps each leaf as `[2, size, ...]`: the two steps of each transition."""

    trained_rows = 1

    def __init__(self, source: Reservoir, context: FeedContext) -> None:
        super().__init__(context)
        self.source, self.leaves, self.seen = source, [], 0

    def batches(self, iteration: Iteration) -> Iterator[Experience]:
        source, stored = self.source, min(self.seen, self.source.size)
        if self.seen > source.warmup_steps:
            # Counting from the start keeps the fractions of an update that iterations earn.
            before = int((self.seen - iteration.steps) * source.updates_per_step)
            for _ in range(before, int(self.seen * source.updates_per_step)):
                slots = self.context.random.integers(stored, size=source.batch_size)
                yield self.pack(leaf[:, slots] for leaf in self.leaves)

    def observe(self, rollout: Experience, stream: str) -> None:
        rows, columns = rollout.valid.nonzero(as_tuple=True)
        pairs = map_params(lambda leaf: leaf[torch.stack([rows, rows + 1]), columns], rollout)
        pairs.valid[1] = False  # the second step is only bootstrapped from
        new, size, self.pack = flatten_params(pairs), self.source.size, params_packer(pairs)
        self.leaves = self.leaves or [leaf.new_zeros(2, size, *leaf.shape[2:]) for leaf in new]
        for index in range(len(rows)):
            # Once the reservoir is full, transition n takes a random slot with chance size / n.
            slot = self.seen if self.seen < size else self.context.random.integers(self.seen + 1)
            if slot < size:
                for kept, leaf in zip(self.leaves, new, strict=True):
                    kept[:, slot] = leaf[:, index]
            self.seen += 1

    def state_dict(self) -> dict[str, Any]:
        return {"leaves": self.leaves, "seen": self.seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.leaves = [leaf.to(self.context.device) for leaf in state["leaves"]]
        self.seen = state["seen"]


class ReservoirDQN(DQN):
    """DQN on a reservoir of one-step transitions, in place of a buffer of the latest ones."""

    omitted_options: ClassVar = {"n_step", "data_share", "hindsight", "frame_stacks"}
    omitted_options |= {"priorities", "priority_alpha", "priority_beta"}
    omitted_options |= {"sequence_length", "burn_in", "state_stride"}

    n_step = 1
    replay_size = 20_000

    def phases(self) -> list[Phase]:
        pace = self.updates_per_step, self.warmup_steps, self.unroll_length
        return [self.phase(source=Reservoir(self.replay_size, self.batch_size, *pace))]
