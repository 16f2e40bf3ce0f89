"""The packages that register the ids of the supported suites."""

import enum
import types
import warnings

import gymnasium
import numpy as np

from alfcore.extras import require

# How an id starts, and the extra and the modules that it needs.
_SUITES = {
    ("ale_py:", "ALE/"): ("atari", ["ale_py"]),
    ("gymnasium_robotics:",): ("robotics", ["gymnasium_robotics"]),
    ("shimmy:dm_control/", "dm_control/"): ("dm-control", ["dm_control", "shimmy"]),
}


def import_suite(name: str) -> None:
    """If `name` is an id of a supported suite, import that, or say which extra has it."""
    if spec := gymnasium.registry.get(name):  # imported already, but perhaps not yet mended
        name = f"{str(spec.entry_point).partition('.')[0]}:{name}"
    for starts, (extra, modules) in _SUITES.items():
        if name.startswith(starts):
            with warnings.catch_warnings():  # training needs no display
                warnings.filterwarnings("ignore", ".*DISPLAY environment variable is missing")
                for module in modules:
                    require(module, extra)
            if extra == "robotics":
                _mend_joint_types()


def imports_by_argument(name: str) -> bool:
    """Whether this is an id of shimmy's that hands its `env_id` on to the old gym package."""
    return name.rpartition(":")[2].startswith(("GymV21Environment", "GymV26Environment"))


def _mend_joint_types() -> None:
    """Let Gymnasium-Robotics 1.4.2 run on MuJoCo 4.2, whose enums equal no numpy integer.

    Its helpers assert that they do. Only that one module gets other joint types.
    """
    helpers = require("gymnasium_robotics.utils.mujoco_utils", "robotics")
    joints = helpers.mujoco.mjtJoint
    if np.int32(int(joints.mjJNT_HINGE)) not in (joints.mjJNT_HINGE,):
        numbers = {name: int(value) for name, value in joints.__members__.items()}
        changed = {"mjtJoint": enum.IntEnum("mjtJoint", numbers)}
        helpers.mujoco = types.SimpleNamespace(**vars(helpers.mujoco) | changed)
