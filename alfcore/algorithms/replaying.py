"""The options of the algorithms that learn from replay."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from alfcore.algorithms.neural import Neural
from alfcore.networks.layers import Activation
from alfcore.options import Count, Fraction, NonNegative, Positive, Whole
from alfcore.updates import LinearSchedule, Phase, Replay, Scheduled


class Replaying(Neural):
    memory_options: ClassVar = {
        "memory",
        "memory_size",
        "sequence_length",
        "burn_in",
        "state_stride",
    }

    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    max_grad_norm: Positive | None = None
    activation: Activation = "relu"
    batch_size: Count = 256
    """Transitions in a minibatch."""
    updates_per_step: Positive | None = None
    """Updates for each transition that is collected. By default 1, or with memory 0.25."""
    unroll_length: Count | None = None
    """Steps of each environment between rounds of updates. By default 64 over all."""
    warmup_steps: Whole = 1000
    """Steps with random legal actions, before the first update."""
    n_step: Count = 1
    """Rewards that a target adds up before it bootstraps."""
    replay_size: Count | None = None
    """Steps to keep. By default a million, or as many as fit in 2 GB."""
    data_share: Fraction | None = None
    """Online, the part of each minibatch that comes from the dataset. By default half."""
    priorities: Literal["proportional", "rank"] | None = None
    """Replay transitions with large errors more often."""
    priority_alpha: NonNegative = 0.6
    """How much priorities count; 0 is uniform."""
    priority_beta: Scheduled = Scheduled(LinearSchedule(0.4, 1.0))
    """How far the losses' weights correct for that; 1 is fully."""
    sequence_length: Count = 16
    """With memory, the successive steps that are trained on together."""
    burn_in: Whole = 4
    """With memory, the steps before those that bring the stored state up to date."""
    state_stride: Count | None = 1
    """With memory, store the state of every so many steps; with none, start from zeros."""
    frame_stacks: Mapping[str, Any] | None = None
    """By observation path, the axis of stacked frames, which are then stored once."""

    def replay(self, **changes: Any) -> Replay:
        """The source that the options describe, with `changes`."""
        names = ["priorities", "priority_alpha", "priority_beta", "data_share", "frame_stacks"]
        names += ["batch_size", "unroll_length", "warmup_steps", "replay_size"]
        options = {name: getattr(self, name) for name in names if name in self.options}
        options["updates_per_step"] = self.updates_per_step or (0.25 if self.memory else 1.0)
        options["lookahead"] = self.n_step
        return Replay(**options | (self.windows() if self.memory else {}) | changes)

    def windows(self) -> dict[str, Any]:
        """The options of a `Replay` for training with memory."""
        return {
            "window": self.sequence_length,
            "burn_in": self.burn_in,
            "state_stride": self.state_stride,
        }

    def phases(self) -> list[Phase]:
        return [self.phase(source=self.replay())]
