"""What the algorithms with networks share: their options, and how they read a step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from torch import nn
from typing_extensions import override

from alfcore import nest, ops
from alfcore.algorithms.base.algorithm import Algorithm, UnsupportedSpecError
from alfcore.algorithms.base.declared import group_option
from alfcore.algorithms.toolkit.option_groups import CriticOptions
from alfcore.networks import (
    Activation,
    Backbone,
    Encoders,
    Heads,
    Memory,
    ObservationNormalizer,
    Percept,
    build_backbone,
)
from alfcore.options import Count, Fraction
from alfcore.steps import Experience, TimeStep


class Neural(Algorithm):
    """The base of algorithms with networks: it has their options, and normalises observations.

    A subclass extends `build` with a network such as
    `EncodingNetwork(self.percept_spec, **self.encoder_options())`, and calls that network on
    `self.percept(time_step)`.
    """

    search_space: ClassVar = {"gamma": [0.9, 0.95, 0.98, 0.99, 0.995]}

    gamma: Fraction = 0.99
    """The discount factor."""
    hidden_sizes: Sequence[Count] = (64, 64)
    """The widths of each network's hidden layers."""
    activation: Activation = "tanh"
    """The activation function after each hidden layer."""
    backbone: Backbone | None = None
    """Builds the hidden layers of each network: a built-in backbone by name, or a function from the
    input's size to a module. None means plain layers of `hidden_sizes`."""
    memory: Memory = None
    """A recurrent core in each network. From Python, also the class of your own core."""
    memory_size: Count = 64
    """The width of the recurrent core."""
    encoders: Encoders = None
    """Encoders by observation path. A module is shared; a function builds one for each network."""
    critic_only: Sequence[str] = ()
    """Paths of observation leaves that the actor must not read."""
    normalize_observations: bool = True
    """Standardise numeric observations by their running statistics."""
    reward_weights: Sequence[float] | None = None
    """Weighs the parts of a vector reward. By default they are added."""

    @override
    def build(self) -> None:
        spec, encoders = self.observation_spec, self.encoders
        # A user's encoder scales its images itself.
        encoded = list(encoders) if isinstance(encoders, Mapping) else [""] * (encoders is not None)
        self.normalizer = (
            ObservationNormalizer(spec, raw_images=encoded) if self.normalize_observations else None
        )
        seen = self.normalizer.output_spec if self.normalizer else spec
        self.percept_spec = Percept(seen, self.action_spec)

    @override
    def after_iteration(self, experience: Experience) -> None:
        if self.normalizer:
            self.normalizer.update(experience.time_step.observation, experience.valid)

    def percept(self, time_step: TimeStep) -> Percept:
        """What the networks read of a step: its normalised observation and the previous action."""
        raw = time_step.observation
        return Percept(self.normalizer(raw) if self.normalizer else raw, time_step.prev_action)

    def with_scalar_reward(self, time_step: TimeStep) -> TimeStep:
        """The step with the weighted sum of its vector reward, if it has one."""
        reward = ops.scalar_reward(time_step.reward, time_step.step_type.ndim, self.reward_weights)
        return time_step._replace(reward=reward)

    def backbone_options(self, critic: bool = False) -> dict[str, Any]:
        """The arguments of `build_backbone` for the actor or another network, or for a critic."""
        chosen = group_option(self, CriticOptions, "critic_backbone") if critic else None
        backbone = chosen or group_option(self, Neural, "backbone")
        return {
            "hidden_sizes": self.hidden_sizes,
            "activation": self.activation,
            "backbone": backbone,
        }

    def encoder_options(self) -> dict[str, Any]:
        """The arguments of an `EncodingNetwork`: the encoders, the backbone and the memory."""
        names = ("encoders", "memory", "memory_size")
        return self.backbone_options() | {name: getattr(self, name) for name in names}

    def scalar_network(self, input_size: int, critic: bool = False) -> nn.Module:
        """A backbone and a linear output, from `[..., input_size]` to `[...]`."""
        layers = build_backbone(input_size, **self.backbone_options(critic), gain=None)
        return layers.extend([nn.Linear(layers.output_size, 1), nn.Flatten(-2)])

    def parameters_apart_from(self, part: nn.Module) -> list[nn.Parameter]:
        """All parameters that `part` does not hold, with those of a subclass's own modules."""
        held = set(part.parameters())
        return [parameter for parameter in self.parameters() if parameter not in held]

    def require_density(self, heads: Heads) -> None:
        """Raise a `ValueError` if these heads give no probability density."""
        if heads == "deterministic":
            name = type(self).__name__
            raise ValueError(f"heads='deterministic' has no density, which {name} needs.")

    def require_bounded_actions(self) -> None:
        """Raise an `UnsupportedSpecError` unless every leaf of the action has finite bounds."""
        self.require_actions(
            "finite bounds", lambda leaf: getattr(leaf, "is_finite", False), "PPO, or a wrapper"
        )

    def require_actions(self, kind: str, fits: Callable[[Any], bool], alternative: str) -> None:
        """Raise an `UnsupportedSpecError` unless every leaf of the action fits.

        Args:
            kind: What the algorithm needs, for the message, such as "discrete actions".
            fits: Says whether the spec of a leaf is of that kind.
            alternative: What the message recommends, such as "SAC".
        """
        for path, leaf in nest.flatten_with_path({"action": self.action_spec}):
            if not fits(leaf):
                raise UnsupportedSpecError(
                    f"{type(self).__name__} needs {kind}, but {path} is {leaf}. Use {alternative}."
                )
