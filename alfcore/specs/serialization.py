"""Nests of specs as strict JSON. Reading never imports or runs anything that the text names."""

import collections
import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from alfcore import nest
from alfcore.nest import Nest
from alfcore.nest.structure import MAX_DEPTH, children, is_namedtuple, require_depth
from alfcore.specs.agents import AliveSpec
from alfcore.specs.distribution_spec import Builder, DistributionSpec, registered_families
from alfcore.specs.padded import Padded, PaddedGraph, PaddedSet
from alfcore.specs.pointers import PointerSpec
from alfcore.specs.tensor_spec import BoundedTensorSpec, TensorSpec

_VERSION = 1
# Room for the containers that a dataset puts around an observation.
_MAX_DEPTH = MAX_DEPTH + 4


def spec_to_json(spec: Nest) -> str:
    """Return a nest of specs as JSON text, which `spec_from_json` reads back."""
    require_depth(spec, "The spec", _MAX_DEPTH)
    return json.dumps({"version": _VERSION, "spec": _encode(spec)}, allow_nan=False)


def spec_from_json(text: str) -> Nest:
    """Return the nest of specs that `spec_to_json` wrote, or raise a `ValueError`.

    Nothing is imported, so a named tuple comes back as a new class with the same name and fields.
    """
    try:
        document = json.loads(text)
        if document["version"] != _VERSION:
            raise ValueError(f"its format is {document['version']}; this alfcore reads {_VERSION}")
        require_depth(spec := _decode(document["spec"]), "The spec", _MAX_DEPTH)
        nest.flatten(spec)  # which sorts the keys
    except (LookupError, TypeError, ValueError, ArithmeticError, RecursionError) as error:
        raise ValueError(f"Cannot read the text as specs: {error!r:.200}") from error
    return spec


def _encode(node: Any) -> Any:
    if isinstance(node, TensorSpec):
        fields = {"shape": node.shape, "dtype": str(node.dtype).removeprefix("torch.")}
        if isinstance(node, AliveSpec):
            return {"alive": node.names}
        if isinstance(node, PointerSpec):
            return {"pointer": node.target, "limit": node.num_choices, "dtype": fields["dtype"]}
        if isinstance(node, BoundedTensorSpec):
            fields["bounds"] = [_quote_infinity(b.tolist()) for b in (node.minimum, node.maximum)]
        return {"tensor": fields}
    if isinstance(node, DistributionSpec) and isinstance(node.builder, Builder):
        return {
            "distribution": _family_name(node.builder.family),
            "settings": _encode(node.builder.settings),
            "parameters": _encode(node.input_params_spec),
        }
    items = {key: _encode(child) for key, child in children(node).items()}
    if isinstance(node, Mapping):  # as pairs, because JSON would turn integer keys into text
        return {"dict": list(items.items())}
    if isinstance(node, Padded):
        return {"set" if isinstance(node, PaddedSet) else "graph": items}
    if is_namedtuple(node):
        return {"namedtuple": type(node).__name__, "fields": list(items.items())}
    if isinstance(node, list | tuple):
        return {"list" if isinstance(node, list) else "tuple": list(items.values())}
    if isinstance(node, bool | int | float | str | None):
        return node
    raise TypeError(f"Cannot write {node!r} as JSON: it is not a spec.")


def _decode(node: Any) -> Any:
    match node:
        case {"tensor": {"shape": shape, "dtype": str(name), **rest}}:
            dtype = _dtype(name)
            if "bounds" not in rest:
                return TensorSpec(shape, dtype)
            bounds: Any = rest["bounds"]
            kind = float if dtype.is_floating_point else None
            return BoundedTensorSpec(shape, dtype, *(np.array(b, kind) for b in bounds))
        case {"alive": list(names)}:
            return AliveSpec(names)
        case {"pointer": target, "limit": int(limit), "dtype": str(name)}:
            return PointerSpec(target, limit, _dtype(name))
        case {"set": dict(fields)} | {"graph": dict(fields)}:
            padded = PaddedSet if "set" in node else PaddedGraph
            return padded(**{key: _decode(child) for key, child in fields.items()})
        case {"distribution": name, "settings": settings, "parameters": parameters}:
            families = {_family_name(family): family for family in registered_families()}
            if name not in families:
                raise ValueError(f"the distribution {name} is not registered")
            return DistributionSpec(Builder(families[name], _decode(settings)), _decode(parameters))
        case {"dict": pairs}:
            return {key: _decode(child) for key, child in pairs}
        case {"namedtuple": name, "fields": pairs}:
            kind_of_tuple = collections.namedtuple(name, [key for key, _ in pairs])  # type: ignore[misc]
            return kind_of_tuple(*(_decode(child) for _, child in pairs))
        case {"list": items}:
            return [_decode(item) for item in items]
        case {"tuple": items}:
            return tuple(_decode(item) for item in items)
        case dict() | list():
            raise ValueError(f"{node} is not a spec or a container")
    return node


def _dtype(name: str) -> torch.dtype:
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise ValueError(f"{name!r} is not a dtype")
    return dtype


def _family_name(family: type) -> str:
    return f"{family.__module__.partition('.')[0]}.{family.__qualname__}"


def _quote_infinity(value: Any) -> Any:
    if isinstance(value, list):
        return [_quote_infinity(item) for item in value]
    return str(value) if math.isinf(value) else value
