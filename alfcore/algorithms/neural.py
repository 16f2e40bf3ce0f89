"""What the algorithms with networks share: their options, and how they read a step."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from alfcore import nest, ops
from alfcore.algorithms.algorithm import Algorithm, UnsupportedSpecError
from alfcore.networks import ObservationNormalizer, Percept
from alfcore.networks.encoding import Encoders
from alfcore.networks.heads import Heads
from alfcore.networks.layers import Activation, mlp
from alfcore.networks.memories import Memory
from alfcore.options import Count, Fraction
from alfcore.steps import Experience, TimeStep


class Neural(Algorithm):
    """The options of networks, and what they read. A subclass extends `build`."""

    gamma: Fraction = 0.99
    """The discount factor."""
    hidden_sizes: Sequence[Count] = (64, 64)
    """The layers of each network."""
    activation: Activation = "tanh"
    """What follows each layer."""
    memory: Memory = None
    """A recurrent core in each network. From Python, also the class of your own core."""
    memory_size: Count = 64
    """The width of the core."""
    encoders: Encoders = None
    """Encoders by observation path. A module is shared; a function builds one for each network."""
    critic_only: Sequence[str] = ()
    """Paths of observation leaves that the actor must not read."""
    normalize_observations: bool = True
    """Standardise numeric observations by their running statistics."""
    reward_weights: Sequence[float] | None = None
    """Weighs the parts of a vector reward. By default they are added."""

    def build(self) -> None:
        spec = self.observation_spec
        self.normalizer = ObservationNormalizer(spec) if self.normalize_observations else None
        seen = self.normalizer.output_spec if self.normalizer else spec
        self.percept_spec = Percept(seen, self.action_spec)

    def after_iteration(self, experience: Experience) -> None:
        if self.normalizer:
            self.normalizer.update(experience.time_step.observation, experience.valid)

    def percept(self, time_step: TimeStep) -> Percept:
        """What the networks read."""
        raw = time_step.observation
        return Percept(self.normalizer(raw) if self.normalizer else raw, time_step.prev_action)

    def with_scalar_reward(self, time_step: TimeStep) -> TimeStep:
        """The step with the weighted sum of its vector reward, if it has one."""
        reward = ops.scalar_reward(time_step.reward, time_step.step_type.ndim, self.reward_weights)
        return time_step._replace(reward=reward)

    def encoder_options(self) -> dict[str, Any]:
        """The arguments of an `EncodingNetwork`."""
        names = ("hidden_sizes", "activation", "encoders", "memory", "memory_size")
        return {name: getattr(self, name) for name in names}

    def scalar_network(self, input_size: int) -> nn.Module:
        """The layers that the options describe, from `[T, B, input_size]` to `[T, B]`."""
        layers = mlp(input_size, self.hidden_sizes, self.activation, gain=None)
        return layers.extend([nn.Linear([input_size, *self.hidden_sizes][-1], 1), nn.Flatten(-2)])

    def parameters_apart_from(self, part: nn.Module) -> list[nn.Parameter]:
        """All that `part` does not hold, those of a subclass's own modules too."""
        held = set(part.parameters())
        return [parameter for parameter in self.parameters() if parameter not in held]

    def require_density(self, heads: Heads) -> None:
        if heads == "deterministic":
            name = type(self).__name__
            raise ValueError(f"heads='deterministic' has no density, which {name} needs.")

    def require_bounded_actions(self) -> None:
        self.require_actions(
            "finite bounds", lambda leaf: getattr(leaf, "is_finite", False), "PPO, or a wrapper"
        )

    def require_actions(self, kind: str, fits: Callable[[Any], bool], alternative: str) -> None:
        """Refuse the action spec unless `fits(leaf)` holds for all its leaves."""
        for path, leaf in nest.flatten_with_path({"action": self.action_spec}):
            if not fits(leaf):
                raise UnsupportedSpecError(
                    f"{type(self).__name__} needs {kind}, but {path} is {leaf}. Use {alternative}."
                )
