"""Every algorithm with every kind of observation, action, mask and memory.

`python -m tests.matrix` writes docs/support.md.
"""

import itertools
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from alfcore.algorithms import (
    DIAYN,
    PPO,
    SAC,
    Agent,
    MemoryBasedPredictor,
    MultiAgent,
    RewardPart,
    UnsupportedSpecError,
)
from alfcore.cli.train import built_in_algorithms
from alfcore.options import options_of
from alfcore.search import CEM
from alfcore.specs import Agents, BoundedTensorSpec, PaddedGraph, PaddedSet, PointerSpec, TensorSpec
from alfcore.testing.learning import build
from alfcore.testing.subject import StillWorld

PAGE = Path(__file__).parents[1] / "docs" / "support.md"
TEXT = """# Support

{table}

An algorithm takes any combination of its "yes" columns. A "no" is a form that the method itself
lacks, and is refused at construction. MCTS and AlphaZero plan from the whole state, so they need no
memory; Merlin always has its own. `Agent` is checked with `MemoryBasedPredictor`, `DIAYN` and
`SAC`, and each reward part with `SAC`. A pointer action chooses in a
[set or a graph](sets-and-graphs.md). On those, `Agent` has no representation, and MPC, MBPO and
MBMPO are refused unless they are given the true rules as their `model`. With
[several agents](multi-agent.md), each single-agent algorithm is checked on one combination.

That makes {count} combinations. `make test-full` runs [`check_algorithm`](testing.md) on each,
without its learning check. CI does so on a selection that covers every pair of values,
except that it has only a few cells of sets, graphs and several agents. It traces, and runs on its
own schedule, only the richest combination of each algorithm. `python -m tests.matrix` writes this
page.
"""
ALGORITHMS = built_in_algorithms()
OBSERVATIONS = {
    "flat": TensorSpec(3),
    "nested": {
        "a": (TensorSpec((2, 2)), BoundedTensorSpec((), torch.int64, -1, 2)),
        "b": TensorSpec(()),
    },
    "image": BoundedTensorSpec((6, 6, 3), torch.uint8, 0, 255),
    "set": PaddedSet.spec({"size": TensorSpec(2), "kind": BoundedTensorSpec((), torch.int64)}, 4),
    "graph": PaddedGraph.spec(TensorSpec(2), TensorSpec(()), nodes=4, edges=6),
}
PADDED = {"set", "graph"}
_CHOICE = BoundedTensorSpec((), torch.int64, -1, 2)
_NUMBERS = BoundedTensorSpec(2, torch.float32, [-1, 0], [1, 5])
ACTIONS = {
    "discrete": (_CHOICE, TensorSpec(4, torch.bool)),
    "multi-discrete": (BoundedTensorSpec(2, torch.int32, 0, [1, 2]), TensorSpec(5, torch.bool)),
    "continuous": (_NUMBERS, None),
    "mixed": ({"choice": _CHOICE, "numbers": _NUMBERS}, {"choice": TensorSpec(4, torch.bool)}),
    "pointer": (PointerSpec("observation", 4), TensorSpec(4, torch.bool)),
}
PADDED_MASKS = {"multi-discrete": TensorSpec((2, 3), torch.bool)}
MEMORIES = [None, "lstm", "transformer", "external"]


def small(kind):
    options = {"hidden_sizes": [16], "memory_size": 8, "latent_size": 8, "memory_rows": 4}
    options |= {"embedding_size": 8}
    options |= {"simulations": 3, "eval_simulations": 2, "playout_steps": 1}
    options |= {"model_options": {"hidden_sizes": [8], "members": 2, "max_updates": 5}}
    options |= {"horizon": 2, "action_optimizer": CEM(4, elites=2, refits=1)}
    return partial(kind, **{name: v for name, v in options.items() if name in options_of(kind)})


def takes_memory(kind):
    return "memory" in options_of(kind) or issubclass(kind, RewardPart | MultiAgent)


class Cell(NamedTuple):
    algorithm: str
    observation: str
    action: str
    masked: bool
    memory: str | None
    agents: bool = False

    def __str__(self):
        marks = "masked" * self.masked, self.memory, "agents" * self.agents
        return "-".join(filter(None, [*self[:3], *marks]))

    @property
    def make(self):
        options = {"memory": self.memory} if self.memory else {}
        if self.algorithm == "agent":
            parts = {"representation": MemoryBasedPredictor, "reward": DIAYN, "controller": SAC}
            if self.observation in PADDED:  # which no decoder gives
                del parts["representation"]
            options |= {name: small(kind) for name, kind in parts.items()}
        if issubclass(kind := ALGORITHMS[self.algorithm], RewardPart):
            return partial(Agent, reward=small(kind), controller=small(SAC), **options)
        if kind is MultiAgent:
            return partial(kind, learner=small(PPO), learner_options=options, self_play=True)
        return partial(small(kind), **options)

    @property
    def specs(self):
        observation, (action, mask) = OBSERVATIONS[self.observation], ACTIONS[self.action]
        if self.agents or (self.algorithm and ALGORITHMS[self.algorithm].takes_agents):
            mask = PADDED_MASKS.get(self.action, mask) if self.masked else ()
            return Agents.specs(["red_0", "red_1", "blue_0"], observation, action, masks=mask)
        if not self.masked:
            return observation, action
        action = action.replace(target="seen") if self.action == "pointer" else action
        return {"seen": observation, "action_mask": mask}, action

    def refusal(self):
        try:
            build(self.make, StillWorld(*self.specs))
        except UnsupportedSpecError as error:
            return str(error)
        return None


CELLS = [
    cell
    for cell in itertools.starmap(
        Cell, itertools.product(ALGORITHMS, OBSERVATIONS, ACTIONS, [False, True], MEMORIES)
    )
    if not (cell.masked and cell.action == "continuous")  # there is nothing to mask
    and not (cell.observation in PADDED and ALGORITHMS[cell.algorithm].takes_agents)
    and (cell.action != "pointer" or cell.observation in PADDED)
    and (cell.memory in (None, "lstm") or cell.observation not in PADDED)  # a core sees no items
    and (not cell.memory or takes_memory(ALGORITHMS[cell.algorithm]))
]


def richest(name):
    """A cell of this algorithm with as many features as it takes. Some have each memory."""
    actions = dict.fromkeys(["dqn", "rainbow", "pqn", "vdn", "qmix"], "multi-discrete")
    action = (actions | dict.fromkeys(["ddpg", "td3", "td7", "rebrac"], "continuous")).get(
        name, "mixed"
    )
    memory = {"ppo": "lstm", "a2c": "transformer", "dqn": "external", "mpc": "gru"}.get(name)
    return Cell(name, "nested", action, action != "continuous", memory)


# A single-agent algorithm meets several agents in shared code, so one cell of each is enough.
CELLS += [
    cell._replace(agents=True, masked=False)
    for cell in map(richest, ALGORITHMS)
    if not ALGORITHMS[cell.algorithm].takes_agents
]


def pairs(cell):
    return set(itertools.combinations(enumerate(cell), 2))


def covering(cells):
    """Few cells, among which any two values of the axes meet that meet in `cells`."""
    chosen, missing = [], set().union(*map(pairs, cells))
    while missing:
        chosen.append(max(cells, key=lambda cell: len(pairs(cell) & missing)))
        missing -= pairs(chosen[-1])
    return chosen


def page(supported):
    columns = [("observation", name) for name in OBSERVATIONS] + [
        ("action", name) for name in ACTIONS
    ]

    titles = [*(f"{value} {axis}" for axis, value in columns), "masks", "memory", "several agents"]
    columns += [("masked", True), ("memory", "lstm"), ("agents", True)]
    lines = ["| | " + " | ".join(titles) + " |", "|---" * (len(columns) + 1) + "|"]
    for name, kind in ALGORITHMS.items():
        own = [cell for cell in supported if cell.algorithm == name]
        own += [own[0]._replace(memory="lstm")] * bool(getattr(kind, "memory", None))
        own += [own[0]._replace(agents=True)] * kind.takes_agents
        marks = (
            "yes" if any(getattr(c, axis) == value for c in own) else "no"
            for axis, value in columns
        )
        lines.append(f"| {kind.__name__} | " + " | ".join(marks) + " |")
    return TEXT.format(table="\n".join(lines), count=len(supported))


if __name__ == "__main__":
    torch.set_num_threads(1)
    PAGE.write_text(page([cell for cell in CELLS if not cell.refusal()]))
