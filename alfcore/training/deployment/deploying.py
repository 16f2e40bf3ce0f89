"""Loading a saved run's policy, and showing it in a window or a video."""

from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import gymnasium
import torch

from alfcore.algorithms import Algorithm
from alfcore.environments import AlfEnvironment
from alfcore.environments.functional import FunctionalBatch
from alfcore.extras import require
from alfcore.options import Count, Positive, Whole
from alfcore.options.checking import checked
from alfcore.steps import TimeStep
from alfcore.training.acting.evaluation import EVAL_SEED_OFFSET, Evaluation, evaluate
from alfcore.training.acting.policy import Policy
from alfcore.training.checks import Environment
from alfcore.training.saving.references import offering_remedy
from alfcore.training.saving.saved import load_run
from alfcore.training.saving.settings import Which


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
    action_repeat: Count | None = None,
) -> Policy:
    """Load a saved run as a `Policy`, which needs none of the environment's code.

    Args:
        run_dir: The run's directory, or one of its checkpoint files.
        checkpoint: Which of the directory's checkpoints to load.
        algorithm: An algorithm built like the run's, needed if the checkpoint cannot rebuild it.
        allow_import: Import the modules that the run names. Allow that only for runs you trust.
        explore: Act with `rollout_step`, as in training.
        seed: Seeds the policy's sampling. With `None`, it draws from torch's global generator.
        action_space: Cast actions to this space's dtypes. By default floats are float32.
        device: Move the algorithm to this device.
        action_repeat: Give each action for this many calls. By default it is the run's. Pass 1 for
            an environment that repeats actions itself.

    Examples:
        >>> import alfcore
        >>> from alfcore.algorithms import PPO
        >>> env = alfcore.make_env("Pendulum-v1", seed=0)
        >>> agent = PPO(env.observation_spec(), env.action_spec())
        >>> _ = alfcore.train(agent, env, steps=8, run_dir="runs/pendulum", progress=False)
        >>> alfcore.load_policy("runs/pendulum")([1.0, 0.0, 0.0]).shape
        (1,)
    """
    saved = load_run(run_dir, checkpoint=checkpoint, allow_import=allow_import)
    return Policy(
        saved.algorithm(algorithm, to_act=True),
        explore=explore,
        seed=seed,
        action_space=action_space,
        device=device,
        action_repeat=action_repeat or saved.config.get("action_repeat", 1),
    )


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
    env: Environment | str | None = None,
    allow_import: bool = False,
) -> Evaluation:
    """Show a saved run's policy in a window or write it as a video, and report its returns.

    Args:
        run_dir: The run's directory, or one of its checkpoint files.
        video: Write this .gif, .webp or .mp4 file, and open no window.
        episodes: How many episodes to play.
        seed: Seeds the episodes. By default it is the seed of the run's evaluations.
        fps: The video's frames per second.
        max_episode_steps: Cut an episode off after this many steps.
        explore: Explore as in training.
        env_kwargs: Changes to the arguments of the environment's constructor.
        checkpoint: Which of the directory's checkpoints to load.
        algorithm: An algorithm built like the run's, needed if the checkpoint cannot rebuild it.
        env: An id or "module:factory" in place of the run's, as a run on data alone needs. From
            Python, also an environment in the right render_mode.
        allow_import: Import the modules that the run names. Allow that only for runs you trust.

    Returns:
        The `Evaluation` of the episodes.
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
    if isinstance(env, AlfEnvironment):
        shown = env
    elif not (env or saved.config["environment"] or saved.config["run"]["eval_env"]):
        raise ValueError("The run has learned from data alone. Name an environment: env= or --env.")
    else:
        other = {"env": env} if env else {}
        shown = saved.eval_env(num_envs=1, workers=0, env_kwargs=changes, **other)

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
        if shown is not env:
            shown.close()
    if video and imageio:
        Path(video).parent.mkdir(parents=True, exist_ok=True)
        pace = {"fps": fps} if suffix == ".mp4" else {"duration": 1000 / fps, "loop": 0}
        imageio.mimwrite(video, frames, **pace)
    return result
