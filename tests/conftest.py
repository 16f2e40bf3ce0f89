import gc

import pytest
import torch
from hypothesis import HealthCheck, settings

from alfcore.tracing.backend import toolchain_problem

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
torch.set_num_threads(1)
gc.set_threshold(100_000)  # tracing makes many objects, and would spend a seventh in the collector


def pytest_runtest_setup(item):
    if item.get_closest_marker("compiles") and (problem := toolchain_problem()):
        pytest.skip(problem)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
