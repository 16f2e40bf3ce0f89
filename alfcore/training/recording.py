"""Keeping the episodes that a policy plays."""

from collections import defaultdict
from os import PathLike
from typing import Annotated, Any

import numpy as np

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.data import Dataset, Episode, episode_files, minari_format
from alfcore.options import Count
from alfcore.steps import StepType, TimeStep
from alfcore.training.checks import Environment, require_match
from alfcore.training.evaluation import evaluate


def record(
    algorithm: Algorithm,
    env: Environment,
    episodes: Count = 10,
    out: str | PathLike[str] | None = None,
    **options: Annotated[Any, evaluate],
) -> Dataset:
    """Play episodes as `evaluate` does, and keep them as a dataset.

    Args:
        algorithm: Acts with `predict_step`, unless it is to `explore`.
        env: It is reset first. Its `env_info` becomes the infos.
        episodes: How many to keep.
        out: A new directory for the dataset, or "minari:ID".
        options: Those of `evaluate`. In a game for two it plays itself, unless given an opponent.
    """
    require_match(algorithm, env)
    under_way: defaultdict[int, list[TimeStep]] = defaultdict(list)
    is_minari = isinstance(out, str) and out.startswith(minari_format.PREFIX)
    if is_minari:
        minari_format.require_vacant(str(out).removeprefix(minari_format.PREFIX))
    if env.players == 2 and options.get("opponent") is None:
        options["opponent"] = algorithm
    watch = options.pop("on_step", lambda _: None)

    def keep(time_step: TimeStep) -> None:
        watch(time_step)
        time_step = env.current_time_step()  # a game's own rewards, which are the mover's
        for row, step in enumerate(nest.unstack(nest.map_structure(_copy, time_step))):
            if step.step_type == StepType.FIRST:
                under_way[row].clear()
            under_way[row].append(step)

    def finish(row: int) -> None:
        steps = nest.tensor_to_array(nest.stack(under_way[row]))
        actions, rewards = nest.index((steps.prev_action, steps.reward), slice(1, None))
        is_final = np.arange(1, len(rewards) + 1) == len(rewards)
        has_terminated = steps.step_type[-1] == StepType.LAST and not steps.discount[-1]
        flags = is_final & has_terminated, is_final & (not has_terminated)
        infos = steps.env_info if isinstance(steps.env_info, dict) else None
        writer.add(Episode(steps.observation, actions, rewards, *flags, infos))

    specs = env.observation_spec(), env.action_spec()
    with episode_files.writing(None if is_minari else out, specs) as writer:
        evaluate(algorithm, env, episodes, on_step=keep, on_episode=finish, **options)
    data = Dataset(writer.contents)
    if is_minari:
        data.to_minari(str(out).removeprefix(minari_format.PREFIX))
    return data


def _copy(leaf: Any) -> Any:
    return leaf.to("cpu", copy=True)
