import re
from functools import partial

import pytest
import torch

from alfcore import testing
from alfcore.networks.network import has_batch_norm
from alfcore.testing.contract import CHECKS
from alfcore.testing.subject import Subject
from tests.matrix import ACTIONS, ALGORITHMS, CELLS, PADDED, PAGE, Cell, covering, page, richest
from tests.toys import assert_same_weights

pytestmark = pytest.mark.slow

# What each method has no form for, as its paper defines it.
LACKS = {
    **{name: {"continuous", "mixed"} for name in ("dqn", "rainbow", "pqn", "vdn", "qmix")},
    **dict.fromkeys(["ddpg", "td3", "td7", "rebrac"], ACTIONS.keys() - {"continuous"}),
    "muzero": {"pointer"},
    **dict.fromkeys(["merlin", "mpc", "mbpo", "mbmpo"], PADDED),
}
SUPPORTED = [
    cell
    for cell in CELLS
    if not LACKS.get(cell.algorithm, set()).intersection(cell)
    and not (cell.agents and cell.algorithm in ("mcts", "alphazero"))  # their rules have one mover
]
AGENTS_SAMPLE = [c for c in SUPPORTED if c.agents and c.algorithm in ("ppo", "dqn", "sac", "gail")]
# Sets and graphs are slow, so one cell stands for each way in which algorithms read them.
PADDED_SAMPLE = [
    Cell("ppo", "graph", "pointer", True, "lstm"),
    Cell("sac", "set", "pointer", False, None),
    Cell("dqn", "graph", "pointer", False, None),
    Cell("td3", "set", "continuous", False, None),
    Cell("qreps", "set", "pointer", True, None),
    Cell("gail", "set", "pointer", False, None),
]


def quick_and_full(quick):
    others = [pytest.param(cell, marks=pytest.mark.full) for cell in SUPPORTED if cell not in quick]
    return pytest.mark.parametrize("cell", [*quick, *others], ids=str)


def test_every_cell_is_built_or_refused_with_a_way_out():
    for cell in CELLS:
        if cell.observation in PADDED and (cell.masked or cell.memory):
            continue
        refusal = cell.refusal()
        assert (refusal is None) == (cell in SUPPORTED), cell
        way_out = "Use MAPPO" if ALGORITHMS[cell.algorithm].takes_agents else "Use SAC"
        if refusal and not cell.agents:
            assert re.search(f", but (action|observation).*{way_out}", refusal)


def test_the_support_table_is_up_to_date():
    assert PAGE.read_text() == page(SUPPORTED)


@quick_and_full(
    covering([cell for cell in SUPPORTED if cell.observation not in PADDED and not cell.agents])
    + PADDED_SAMPLE
    + AGENTS_SAMPLE
    + [Cell("mbmpo", "image", "discrete", False, None)]  # no fit improves its model of the noise
)
def test_a_cell_passes_the_checks(cell):
    testing.check_algorithm(cell.make, *cell.specs, skip=["learning", "schedule", "tracing"])


@quick_and_full(
    [*map(richest, ALGORITHMS), Cell("ppo", "image", "discrete", False, None), PADDED_SAMPLE[2]]
)
def test_a_cell_can_be_traced_and_runs_on_its_own_schedule(cell):
    skip = {*CHECKS, "learning"} - {"schedule", "tracing"}
    testing.check_algorithm(cell.make, *cell.specs, skip=skip)


@pytest.mark.parametrize(
    "cell",
    [
        Cell("sac", "nested", "mixed", True, None),
        Cell("dqn", "flat", "multi-discrete", True, "gru"),
        *(pytest.param(richest(name), marks=pytest.mark.full) for name in ALGORITHMS),
        pytest.param(Cell("td3", "image", "continuous", False, "lstm"), marks=pytest.mark.full),
        pytest.param(Cell("sac", "graph", "pointer", True, None), marks=pytest.mark.full),
    ],
    ids=str,
)
@pytest.mark.compiles
@pytest.mark.filterwarnings("error::alfcore.training.CompileWarning")
def test_compiled_it_trains_as_it_does_eagerly(cell):
    make, tolerance = cell.make, 1e-3
    # A bias before a BatchNorm has only rounding errors as its gradient, which Adam would follow.
    if has_batch_norm(Subject(make, *cell.specs).algorithm):
        make, tolerance = partial(make, optimizer=torch.optim.SGD), 1e-5  # its steps are smaller
    compiled, eager = (Subject(make, *cell.specs).train(compile=c) for c in (True, False))
    assert any(compiled.compiled.values())  # a search and a line search are eager by design
    assert compiled.learner.updates > 3 or not compiled.learner.runners
    assert_same_weights(compiled, eager, tolerance)
