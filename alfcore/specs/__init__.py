"""Specs describe tensors and distributions; networks, storage and checks derive from them."""

from alfcore.specs.agents import Agents
from alfcore.specs.distribution_spec import (
    DistributionSpec,
    distributions_to_params,
    extract_spec,
    flatten_params,
    map_params,
    params_packer,
    params_to_distributions,
    register_distribution,
    to_distribution_param_spec,
)
from alfcore.specs.masks import ACTION_MASK, ActionMasks
from alfcore.specs.padded import PaddedGraph, PaddedSet
from alfcore.specs.pointers import Pointers, PointerSpec
from alfcore.specs.ragged import pad_to_spec
from alfcore.specs.serialization import spec_from_json, spec_to_json
from alfcore.specs.tensor_spec import BoundedTensorSpec, TensorSpec
from alfcore.specs.text import encode_text
from alfcore.specs.values import (
    clip_to_spec,
    nans_from_spec,
    sample_from_spec,
    scale_to_spec,
    validate,
    zeros_from_spec,
)

__all__ = [
    "ACTION_MASK",
    "ActionMasks",
    "Agents",
    "BoundedTensorSpec",
    "DistributionSpec",
    "PaddedGraph",
    "PaddedSet",
    "PointerSpec",
    "Pointers",
    "TensorSpec",
    "clip_to_spec",
    "distributions_to_params",
    "encode_text",
    "extract_spec",
    "flatten_params",
    "map_params",
    "nans_from_spec",
    "pad_to_spec",
    "params_packer",
    "params_to_distributions",
    "register_distribution",
    "sample_from_spec",
    "scale_to_spec",
    "spec_from_json",
    "spec_to_json",
    "to_distribution_param_spec",
    "validate",
    "zeros_from_spec",
]
