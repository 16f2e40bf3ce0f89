"""Starting actors, each with its environments, its seed and the curriculum so far."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import cloudpickle

from alfcore.algorithms import Algorithm
from alfcore.environments import AlfEnvironment
from alfcore.environments.naming import registered_specs
from alfcore.seeding import derive_seed, seed_for_rows
from alfcore.training.distributed.actor import Actor, Start
from alfcore.training.distributed.cluster import Cluster
from alfcore.training.distributed.shares import Share


class Launcher:
    """Knows what each of a run's actors is made of.

    Attributes:
        width: The rows of each actor's environment.
        first_seed: That of actor 0's first row. The others count on, as in one environment.
        replaced: How many actors have been started in the place of one that failed.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        env: AlfEnvironment,
        shares: Sequence[Share],
        epsilon_exponents: Sequence[float],
        seed: int,
        modes: dict[str, bool],
    ) -> None:
        self._algorithm, self._env, self._shares = algorithm, env, shares
        self._exponents, self._seed, self._modes = epsilon_exponents, seed, modes
        self.size, self.width = len(shares), shares[0].rows.stop - shares[0].rows.start
        self.first_seed = seed if env.next_seed is None else env.next_seed
        self.replaced = 0

    def launch(
        self,
        cluster: Cluster,
        number: int,
        resources: Mapping[str, float],
        state: bytes | None = None,
        is_replacement: bool = False,
    ) -> tuple[Any, Any]:
        """The handle of a new actor, and the future of its `start`."""
        self.replaced += is_replacement
        first = derive_seed(self.first_seed, self.replaced) if is_replacement else self.first_seed
        seed = seed_for_rows(first, self.size * self.width) + number * self.width
        device = "cuda" if resources.get("GPU") else "cpu"
        attributes = self.rows_of(number, self.assigned())
        start = Start(
            seed, self._seed, device, self._modes, self._exponents[number], attributes, state
        )
        code, handle = self._code(number), cluster.start(Actor, resources)
        return handle, handle.start.remote(code, start)

    def assigned(self) -> dict[str, list[Any]]:
        """What `set_attr` has given to the run's environment. Each call of it makes a new list."""
        return self._env._assigned_attributes()

    def assigned_since(self, earlier: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        """What it has given since `assigned` returned `earlier`."""
        return {name: new for name, new in self.assigned().items() if new is not earlier.get(name)}

    def rows_of(self, number: int, attributes: Mapping[str, list[Any]]) -> dict[str, list[Any]]:
        return {name: values[self._shares[number].rows] for name, values in attributes.items()}

    def _code(self, number: int) -> bytes:
        recipe = self._shares[number].recipe
        try:
            parts = copy.deepcopy(self._algorithm).cpu(), recipe, registered_specs(recipe["env"])
            return cloudpickle.dumps(parts)  # type: ignore[no-any-return]
        except Exception as error:
            error.add_note("Actors get the algorithm and the environment's factory by pickling.")
            raise
