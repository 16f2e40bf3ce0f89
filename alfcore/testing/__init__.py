"""Checks, probe environments and assertions for spec-driven tests.

`alfcore.testing.strategies` has hypothesis strategies, and needs that package.
"""

from alfcore.testing.agent_probes import CreditProbe, DeathProbe
from alfcore.testing.algorithms import check_algorithm
from alfcore.testing.assertions import assert_matches_spec, assert_nest_close
from alfcore.testing.environments import check_environment
from alfcore.testing.learning import check_learns
from alfcore.testing.networks import check_network
from alfcore.testing.probes import (
    DiscountProbe,
    MaskProbe,
    MemoryProbe,
    MixedActionProbe,
    PolicyProbe,
    Probe,
    TruncationProbe,
    ValueProbe,
)

__all__ = [
    "CreditProbe",
    "DeathProbe",
    "DiscountProbe",
    "MaskProbe",
    "MemoryProbe",
    "MixedActionProbe",
    "PolicyProbe",
    "Probe",
    "TruncationProbe",
    "ValueProbe",
    "assert_matches_spec",
    "assert_nest_close",
    "check_algorithm",
    "check_environment",
    "check_learns",
    "check_network",
]
