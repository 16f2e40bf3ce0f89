"""What `auto` knows of a task. Its name is not among that."""

from dataclasses import dataclass
from typing import Any

import torch

from alfcore import nest
from alfcore.data import Dataset
from alfcore.environments import AlfEnvironment
from alfcore.environments.functional import FunctionalBatch
from alfcore.nest import Nest
from alfcore.networks.inputs.encoders import MAX_BOARD_SIDE, image_axes
from alfcore.specs import Agents, TensorSpec
from alfcore.specs.masks import is_for_networks


@dataclass(frozen=True)
class Task:
    """An environment or a dataset or both, and the means for learning from them."""

    env: AlfEnvironment | None
    data: Dataset | None
    steps: int
    device: torch.device
    num_envs: int | None
    """None while the command may still choose it."""
    has_parent: bool = False
    """Whether the run will start from another's policy."""

    @property
    def specs(self) -> tuple[Nest, Nest]:
        if self.env is not None:
            return self.env.observation_spec(), self.env.action_spec()
        if self.data is None:
            raise ValueError("auto needs an env, or data to learn from.")
        return self.data.observation_spec, self.data.action_spec

    @property
    def agents(self) -> Agents:
        return Agents(*self.specs)

    @property
    def is_discrete(self) -> bool:
        return all(leaf.is_discrete for leaf in nest.flatten(self.specs[1]))

    @property
    def is_bounded(self) -> bool:
        return all(getattr(leaf, "is_finite", False) for leaf in nest.flatten(self.specs[1]))

    @property
    def grids(self) -> list[str]:
        """The paths of the observation's small images."""
        return [path for path, side in self._image_sides().items() if side <= MAX_BOARD_SIDE]

    @property
    def has_pictures(self) -> bool:
        return any(side > MAX_BOARD_SIDE for side in self._image_sides().values())

    @property
    def is_game(self) -> bool:
        return self.env.players == 2 if self.env else bool(self.data and self.data.is_game)

    @property
    def rules(self) -> Any:
        """Those of a functional environment, by their id if they have one, as a run can save it."""
        if not isinstance(self.env, FunctionalBatch):
            return None
        recipe = self.env.remake.keywords if self.env.remake else {}
        is_named = str(recipe.get("env")).startswith("alfcore/") and not recipe["env_kwargs"]
        return recipe["env"] if is_named else self.env.rules

    def _image_sides(self) -> dict[str, int]:
        leaves: list[tuple[str, TensorSpec]] = nest.flatten_with_path(self.specs[0])
        return {
            path: max(leaf.shape[axis] for axis in image_axes(leaf)[-2:])
            for path, leaf in leaves
            if image_axes(leaf) and is_for_networks(path)
        }
