"""The algorithms that learn from a replay buffer, and how their options describe it."""

import abc
from typing import Any, ClassVar

from typing_extensions import override

from alfcore.algorithms.base.neural import Neural
from alfcore.algorithms.toolkit.option_groups import ReplayOptions, WindowOptions
from alfcore.nest import Nest
from alfcore.networks import Activation
from alfcore.options import Positive
from alfcore.steps import AlgStep, Experience
from alfcore.updates import LinearSchedule, Phase, Replay, Scheduled

_SAME_NAME = ["batch_size", "unroll_length", "warmup_steps", "replay_size", "frame_stacks"]
_SAME_NAME += ["data_share", "priorities", "priority_alpha", "priority_beta"]


class Replaying(ReplayOptions, Neural):
    """The base of algorithms whose networks train on minibatches from a replay buffer.

    A subclass creates its modules in `build`, and defines `rollout_step` and `train_step`.
    """

    replays_whole_episodes: ClassVar[bool] = False
    """Whether each column of a batch is one whole episode, and not a window of fixed length."""

    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    max_grad_norm: Positive | None = None
    activation: Activation = "relu"

    @abc.abstractmethod
    @override
    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        """Compute a `LossInfo`, as the result's `info`, for a replayed `[T, B]` batch."""

    def replay(self, **changes: Any) -> Replay:
        """The source that the options describe, with the fields in `changes` replaced."""
        return replay_source(self, **{"whole_episodes": self.replays_whole_episodes} | changes)

    def windows(self) -> dict[str, Any]:
        """The fields of `Replay` that training with memory sets: the window and its burn-in."""
        # A whole episode starts from an empty memory, so no state is stored for it.
        return {"state_stride": None} if self.replays_whole_episodes else _windows(self)

    @override
    def phases(self) -> list[Phase]:
        return [self.phase(source=self.replay())]


def replay_source(algorithm: Neural, **changes: Any) -> Replay:
    """The `Replay` that an algorithm's options describe, with the fields in `changes` replaced.

    The algorithm may have any of the groups that `ReplayOptions` consists of. For the options that
    it lacks, the defaults count.
    """
    fields = {name: getattr(algorithm, name) for name in _SAME_NAME if name in algorithm.options}
    usual_rate = 0.25 if algorithm.memory else 1.0
    fields["updates_per_step"] = _option(algorithm, "updates_per_step") or usual_rate
    fields["lookahead"] = _option(algorithm, "n_step")
    return Replay(**fields | (replay_windows(algorithm) if algorithm.memory else {}) | changes)


def replay_windows(algorithm: Neural | WindowOptions) -> dict[str, Any]:
    """The fields of `Replay` with which an algorithm would train a memory."""
    return algorithm.windows() if isinstance(algorithm, Replaying) else _windows(algorithm)


def _windows(algorithm: Neural | WindowOptions) -> dict[str, Any]:
    names = {"window": "sequence_length", "burn_in": "burn_in", "state_stride": "state_stride"}
    return {field: _option(algorithm, name) for field, name in names.items()}


def _option(algorithm: Neural | WindowOptions, name: str) -> Any:
    return getattr(algorithm, name, getattr(ReplayOptions, name))
