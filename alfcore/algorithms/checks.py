"""Whether an environment, a model or a saved run fits an algorithm."""

from alfcore import nest
from alfcore.algorithms.algorithm import Algorithm
from alfcore.nest import Nest
from alfcore.nest.structure import join_path


def require_same_specs(algorithm: Algorithm, observation: Nest, action: Nest, whose: str) -> None:
    for name, ours, theirs in [
        ("observation", algorithm.observation_spec, observation),
        ("action", algorithm.action_spec, action),
    ]:
        problem = f"{whose} {name} is not the one that the algorithm was built for."
        try:
            nest.assert_same_structure(ours, theirs)
        except ValueError as error:
            raise ValueError(f"{problem} {error}") from None
        for (path, one), other in zip(
            nest.flatten_with_path(ours), nest.flatten(theirs), strict=True
        ):
            # Networks make no use of the bounds of a float observation.
            is_loose = name == "observation" and one.is_continuous and other.is_continuous
            if one.shape != other.shape or not (is_loose or one == other):
                raise ValueError(f"{problem} {join_path(name, path)} is {other}, not {one}.")
