"""Modules that have moved since a release. Their old names import the very same module objects."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

# The old package, the new one, and the modules that went from one to the other.
_MOVES = [
    ("algorithms", "algorithms.base", "actor_critic algorithm checks declared greedy model_based"),
    ("algorithms", "algorithms.base", "neural off_policy q_actor replaying searching"),
    ("algorithms", "algorithms.composed", "adversarial agent diayn merlin parts vae"),
    ("algorithms", "algorithms.offline", "bc iql"),
    ("algorithms", "algorithms.planning", "alphazero mbmpo mbpo mcts mpc muzero"),
    ("algorithms", "algorithms.policy_gradient", "a2c ppo reps trpo"),
    ("algorithms", "algorithms.q_learning", "ddpg dqn monte_carlo sac"),
    ("data", "data.datasets", "columns dataset dataset_sampler episode_files episodes"),
    ("data", "data.datasets", "minari_format"),
    ("data", "data.replay", "hindsight priorities ring sampler stores sum_tree"),
    ("environments", "environments.builtin", "boards classic games random"),
    ("environments", "environments.gym", "channel drivers exchange gym_wrapper parallel"),
    ("environments", "environments.gym", "snapshots to_gym"),
    ("networks", "networks.inputs", "encoders encoding normalizers"),
    ("networks", "networks.memory", "external memories recurrent transformer"),
    ("networks", "networks.values", "action_values scalars targets"),
    ("training", "training.acting", "collector evaluation opponents policy recording"),
    ("training", "training.deployment", "deploying exporting plotting"),
    ("training", "training.learning", "annotating debugging fitter learner losses phase_runner"),
    ("training", "updates", "feeds replay_feed"),
    ("training", "training.running", "interrupts loop resuming run"),
    ("training.saving", "training.running", "keeper restoring"),
    ("training.tracing", "tracing", "audit backend compiled cuda_graphs kernels loop places watch"),
]
_NEW_NAMES = {"alfcore.training.tracing": "alfcore.tracing"} | {
    f"alfcore.{old}.{module}": f"alfcore.{new}.{module}"
    for old, new, modules in _MOVES
    for module in modules.split()
}


class _OldNames(MetaPathFinder, Loader):
    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in _NEW_NAMES else None

    def exec_module(self, module: ModuleType) -> None:
        # An import returns whatever stands in sys.modules once its loader has run.
        sys.modules[module.__name__] = importlib.import_module(_NEW_NAMES[module.__name__])


# First, or the usual finder would load a second copy of a moved package's files.
sys.meta_path.insert(0, _OldNames())


def restore_attributes() -> None:
    """Make each loaded module an attribute of its old package too, as `alfcore.algorithms.ppo`."""
    for old, new in _NEW_NAMES.items():
        package, _, name = old.rpartition(".")
        if package in sys.modules and new in sys.modules:
            vars(sys.modules[package]).setdefault(name, sys.modules[new])
