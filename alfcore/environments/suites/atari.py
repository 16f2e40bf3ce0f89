"""The usual protocol for Atari games, from Gymnasium's wrappers with their defaults.

An episode is a whole game. Sticky actions and the limit of 108,000 frames come with the id.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import torch
from gymnasium import wrappers

from alfcore.extras import require
from alfcore.nest import Nest
from alfcore.specs import TensorSpec

_FRAMES = 4
WRAPPERS: list[Callable[..., Any]] = [
    wrappers.RecordEpisodeStatistics,  # inside the clipping, so that it has the game's score
    partial(wrappers.ClipReward, min_reward=-1, max_reward=1),
]
"""They go outside a time limit, so that a game that is cut short has its score too."""


def factory(name: Any) -> Callable[..., gymnasium.Env[Any, Any]]:
    """What builds the game with this id, up to its stack of frames."""
    for module in ("ale_py", "cv2"):
        require(module, "atari")
    spec = gymnasium.spec(name.removeprefix("ale_py:")) if isinstance(name, str) else None
    if not (spec and str(spec.entry_point).startswith("ale_py.")):
        raise ValueError(f'The atari preset needs an id such as "ALE/Pong-v5", but got {name!r}.')

    def build(**kwargs: Any) -> gymnasium.Env[Any, Any]:
        # The wrapper skips frames itself, to take the maximum of the last two.
        usual: dict[str, Any] = {"frameskip": 1, "obs_type": "grayscale"}
        game = gymnasium.make(spec, disable_env_checker=True, **usual | kwargs)
        return wrappers.FrameStackObservation(wrappers.AtariPreprocessing(game), _FRAMES)

    build.__name__ = name  # for errors
    return build


def frame_stacks(observation_spec: Nest) -> dict[str, int] | None:
    """The replay's option of that name, unless a wrapper has made something else of the stack."""
    is_pixels = isinstance(observation_spec, TensorSpec) and observation_spec.dtype == torch.uint8
    return {"": 0} if is_pixels and observation_spec.shape == (_FRAMES, 84, 84) else None
