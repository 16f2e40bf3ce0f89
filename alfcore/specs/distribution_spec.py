"""Distributions as nests of their parameters, so that they can be stacked, stored and traced."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch.distributions as td
from torch import Tensor

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import Packer, packer
from alfcore.specs.tensor_spec import TensorSpec


class _Recipe(NamedTuple):
    parameters: dict[str, str]
    """Constructor arguments, each with the attribute that it is read back from."""
    settings: tuple[str, ...]
    constants: dict[str, Any]


_RECIPES: dict[type, _Recipe] = {}


def register_distribution(
    family: type[td.Distribution],
    parameters: Sequence[str] | Mapping[str, str],
    settings: Sequence[str] = (),
) -> None:
    """Register a distribution class, so that its instances can be stacked, stored and traced.

    Args:
        family: The subclass of `torch.distributions.Distribution`.
        parameters: Constructor arguments that are batched tensors or distributions. Each is read
            from the attribute of the same name, or from the one that a mapping gives.
        settings: Constructor arguments that are the same for the whole batch, and hashable.
    """
    if not isinstance(parameters, Mapping):
        parameters = {name: name for name in parameters}
    # Validation doubles the cost of a distribution, and the values passed it once already.
    validates = "validate_args" in inspect.signature(family).parameters
    _RECIPES[family] = _Recipe(
        dict(sorted(parameters.items())),
        tuple(settings),
        {"validate_args": False} if validates else {},
    )


def registered_families() -> list[type]:
    return list(_RECIPES)


def _recipe(family: type) -> _Recipe:
    if family not in _RECIPES:
        raise TypeError(
            f"Cannot store a {family.__name__}: its parameters are unknown. "
            "Name them with alfcore.specs.register_distribution."
        )
    return _RECIPES[family]


def _parameters(distribution: td.Distribution) -> dict[str, Any]:
    names = _recipe(type(distribution)).parameters
    return {name: getattr(distribution, attribute) for name, attribute in names.items()}


@dataclass(frozen=True)
class Builder:
    """A registered class with its settings. Called with parameters, it gives a distribution."""

    family: type
    settings: tuple[tuple[str, Any], ...] = ()

    @classmethod
    def of(cls, distribution: td.Distribution) -> Self:
        names = _recipe(type(distribution)).settings
        return cls(type(distribution), tuple((name, getattr(distribution, name)) for name in names))

    def __call__(self, **parameters: Any) -> Any:
        return self.family(**parameters, **dict(self.settings), **_recipe(self.family).constants)


@dataclass(frozen=True)
class DistributionSpec:
    """Describes a distribution without its batch dimensions, as a `TensorSpec` does a tensor.

    Args:
        builder: Builds the distribution from its parameters, given as keyword arguments.
        input_params_spec: The spec of each parameter, by name.
    """

    builder: Callable[..., td.Distribution]
    input_params_spec: dict[str, Nest]

    @classmethod
    def from_distribution(cls, distribution: td.Distribution, from_dim: int = 0) -> Self:
        """Return the spec of a distribution, without its first `from_dim` (batch) dimensions."""
        return cls(Builder.of(distribution), extract_spec(_parameters(distribution), from_dim))

    def build_distribution(self, input_params: Mapping[str, Nest]) -> td.Distribution:
        """Return the distribution with the given parameter tensors, a dict by name."""
        return self.builder(**params_to_distributions(dict(input_params), self.input_params_spec))

    def __hash__(self) -> int:
        return hash((self.builder, *nest.flatten(self.input_params_spec)))


def extract_spec(nests: Nest, from_dim: int = 1) -> Nest:
    """Return the specs of a nest of tensors and distributions, less `from_dim` batch dimensions."""

    def extract(path: str, leaf: Any) -> TensorSpec | DistributionSpec:
        if isinstance(leaf, td.Distribution):
            return DistributionSpec.from_distribution(leaf, from_dim)
        if not isinstance(leaf, Tensor) or leaf.ndim < from_dim:
            raise ValueError(
                f"Expected a tensor or distribution with {from_dim} batch dimension(s) at "
                f"{path or 'the top level'!r}, but got {leaf!r}."
            )
        return TensorSpec.from_tensor(leaf, from_dim)

    return nest.map_structure_with_path(extract, nests)


def to_distribution_param_spec(specs: Nest) -> Nest:
    """Return the nest with each `DistributionSpec` replaced by a dict of its parameter specs."""

    def convert(spec: Any) -> Nest:
        is_distribution = isinstance(spec, DistributionSpec)
        return to_distribution_param_spec(spec.input_params_spec) if is_distribution else spec

    return nest.map_structure(convert, specs)


def distributions_to_params(nests: Nest) -> Nest:
    """Return the nest with each distribution replaced by the dict of its parameter tensors."""

    def convert(leaf: Any) -> Nest:
        is_distribution = isinstance(leaf, td.Distribution)
        return distributions_to_params(_parameters(leaf)) if is_distribution else leaf

    return nest.map_structure(convert, nests)


def params_to_distributions(nests: Nest, specs: Nest) -> Nest:
    """Undo `distributions_to_params`, building a distribution at each `DistributionSpec`."""

    def convert(spec: Any, part: Nest) -> Any:
        return spec.build_distribution(part) if isinstance(spec, DistributionSpec) else part

    return nest.map_structure_up_to(specs, convert, specs, nests)


def flatten_params(nests: Nest) -> list[Any]:
    """Return the leaves of a nest as a list, with each distribution replaced by its parameters.

    The result equals `flatten(distributions_to_params(nests))`. `params_packer` gives the inverse.
    """
    leaves = nest.flatten(nests)
    if not any(issubclass(kind, td.Distribution) for kind in set(map(type, leaves))):
        return leaves
    flat: list[Any] = []
    for leaf in leaves:
        if isinstance(leaf, td.Distribution):
            flat += flatten_params(_parameters(leaf))
        else:
            flat.append(leaf)
    return flat


def params_packer(nests: Nest) -> Packer:
    """Return a function that undoes `flatten_params` for nests with the structure of `nests`.

    The function takes an iterator over the tensors, and rebuilds the containers and distributions.
    """

    def leaf_packer(leaf: Any) -> Packer:
        if not isinstance(leaf, td.Distribution):
            return next
        builder, pack = Builder.of(leaf), params_packer(_parameters(leaf))

        def build(leaves: Iterator[Any]) -> Any:
            return builder(**pack(leaves))

        return build

    return packer(nests, leaf_packer)


def map_params(func: Callable[[Tensor], Tensor], nests: Nest) -> Nest:
    """Return the nest with `func` applied to each tensor, including those inside distributions.

    For example, `map_params(lambda x: x[0], nests)` takes the first row of a batch. The
    distributions are rebuilt, so their classes must be known to `register_distribution`.
    """
    if type(nests) is tuple and not nests:  # an absent field, as the state is without memory
        return ()
    flat = [func(leaf) if isinstance(leaf, Tensor) else leaf for leaf in flatten_params(nests)]
    return params_packer(nests)(iter(flat))


register_distribution(td.Bernoulli, ["logits"])
register_distribution(td.Beta, ["concentration1", "concentration0"])
register_distribution(td.Categorical, ["logits"])
register_distribution(td.Dirichlet, ["concentration"])
register_distribution(
    td.Independent, {"base_distribution": "base_dist"}, ["reinterpreted_batch_ndims"]
)
register_distribution(td.MixtureSameFamily, ["mixture_distribution", "component_distribution"])
register_distribution(td.MultivariateNormal, ["loc", "scale_tril"])
register_distribution(td.Normal, ["loc", "scale"])
register_distribution(td.OneHotCategorical, ["logits"])
