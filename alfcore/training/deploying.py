"""Using a saved run: as a policy, or on show."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import torch

from alfcore.algorithms import Algorithm
from alfcore.environments.functional import FunctionalBatch
from alfcore.extras import require
from alfcore.options import Count, Positive, Whole, checked
from alfcore.steps import TimeStep
from alfcore.training.checks import Environment
from alfcore.training.evaluation import EVAL_SEED_OFFSET, Evaluation, evaluate
from alfcore.training.policy import Policy
from alfcore.training.saving.directory import Which
from alfcore.training.saving.references import offering_remedy
from alfcore.training.saving.saved import load_run


@offering_remedy
@checked
def load_policy(
    run_dir: str | PathLike[str],
    *,
    checkpoint: Which = "latest",
    algorithm: Algorithm | None = None,
    allow_import: bool = False,
    explore: bool = False,
    seed: Whole | None = 0,
    action_space: gymnasium.Space[Any] | None = None,
    device: str | torch.device | None = None,
) -> Policy:
    """The policy of a saved run. It needs none of the environment's code.

    `load_run` and `Policy` describe the options. `algorithm` is an algorithm built like the run's,
    for where the file cannot build it.
    """
    algorithm = load_run(run_dir, checkpoint=checkpoint, allow_import=allow_import).algorithm(
        algorithm, to_act=True
    )
    return Policy(algorithm, explore=explore, seed=seed, action_space=action_space, device=device)


@offering_remedy
@checked
def play(
    run_dir: str | PathLike[str],
    *,
    video: str | PathLike[str] | None = None,
    episodes: Count = 1,
    seed: Whole | None = None,
    fps: Positive = 30.0,
    max_episode_steps: Count = 2000,
    explore: bool = False,
    env_kwargs: Mapping[str, Any] | None = None,
    checkpoint: Which = "latest",
    algorithm: Algorithm | None = None,
    env: Environment | None = None,
    allow_import: bool = False,
) -> Evaluation:
    """Show a saved run's policy at work, in a window or as a video.

    Args:
        run_dir: The run's directory, or one of its checkpoint files.
        video: Write this file, such as out.gif, and open no window.
        episodes: How many to play.
        seed: Seeds the episodes. By default they are those of the run's evaluation.
        fps: The video's frames a second.
        max_episode_steps: An episode is cut off here.
        explore: Act as in training.
        env_kwargs: Changes to the arguments of the environment's constructor.
        checkpoint: Which of the directory's checkpoints.
        algorithm: An algorithm built like the run's, where the file cannot build it.
        env: An environment in the right render_mode, in place of the run's.
        allow_import: Import the modules that the run names. Allow that only for runs you trust.
    """
    saved = load_run(run_dir, checkpoint=checkpoint, allow_import=allow_import)
    algorithm, frames = saved.algorithm(algorithm, to_act=True), []
    suffix = Path(video or "").suffix.lower()
    if video and suffix not in (".gif", ".webp", ".mp4"):
        raise ValueError(f"video must end in .gif, .webp or .mp4, but is {str(video)!r}.")
    if suffix == ".mp4":
        require("imageio_ffmpeg", "mp4")
    imageio = require("imageio.v2", "video") if video else None
    changes = {"render_mode": "rgb_array" if video else "human"} | dict(env_kwargs or {})
    shown = env or saved.eval_env(num_envs=1, workers=0, env_kwargs=changes)

    def draw(_: TimeStep) -> None:
        if video or isinstance(shown, FunctionalBatch):  # Gymnasium's draw their own window
            frames.append(shown.render())
        if video and getattr(frames[-1], "ndim", 0) not in (2, 3):
            raise ValueError(f"A video needs pictures, but render gave {frames[-1]!r:.50}.")

    try:
        seed = saved.config["run"]["seed"] + EVAL_SEED_OFFSET if seed is None else seed
        limits: dict[str, Any] = {"explore": explore, "max_episode_steps": max_episode_steps}
        result = evaluate(algorithm, shown, episodes, seed=seed, on_step=draw, **limits)
    finally:
        if env is None:
            shown.close()
    if video and imageio:
        Path(video).parent.mkdir(parents=True, exist_ok=True)
        pace = {"fps": fps} if suffix == ".mp4" else {"duration": 1000 / fps, "loop": 0}
        imageio.mimwrite(video, frames, **pace)
    return result
