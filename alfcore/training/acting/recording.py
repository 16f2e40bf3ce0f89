"""Keeping the episodes that a policy plays."""

from collections import defaultdict
from os import PathLike
from typing import Annotated, Any

import numpy as np

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.data import Dataset, Episode
from alfcore.data.datasets import episode_files, minari_format
from alfcore.options import Count
from alfcore.steps import StepType, TimeStep
from alfcore.training.acting.evaluation import evaluate
from alfcore.training.checks import Environment, require_match


def record(
    algorithm: Algorithm,
    env: Environment,
    episodes: Count = 10,
    out: str | PathLike[str] | None = None,
    **options: Annotated[Any, evaluate],
) -> Dataset:
    """Play episodes as `evaluate` does, and return them as a `Dataset`.

    Args:
        algorithm: The algorithm, which acts with `predict_step` unless `explore` is set.
        env: An environment from `make_env`. It is reset first, and its `env_info` is kept as infos.
        episodes: How many episodes to record.
        out: A new directory for the dataset, or "minari:ID". Without one, the files are temporary.
        options: Passed to `evaluate`. In a two-player game, the default opponent is the algorithm.

    Examples:
        >>> import alfcore
        >>> from alfcore.algorithms import PPO
        >>> env = alfcore.make_env("Pendulum-v1", seed=0, max_episode_steps=10)
        >>> alfcore.record(PPO(env.observation_spec(), env.action_spec()), env, episodes=2)
        Dataset of 2 episodes and 20 steps
    """
    require_match(algorithm, env)
    under_way: defaultdict[int, list[TimeStep]] = defaultdict(list)
    started: dict[int, TimeStep] = {}  # a simulator's FIRST steps, which no `step` returns
    is_minari = isinstance(out, str) and out.startswith(minari_format.PREFIX)
    if is_minari:
        minari_format.require_vacant(str(out).removeprefix(minari_format.PREFIX))
    if env.players == 2 and options.get("opponent") is None:
        options["opponent"] = algorithm
    on_step = options.pop("on_step", lambda _: None)
    on_episode = options.pop("on_episode", lambda _: None)

    def keep(time_step: TimeStep) -> None:
        on_step(time_step)
        time_step = env.current_time_step()  # a game's own rewards, which are the mover's
        for row, step in enumerate(_rows_of(time_step)):
            if first := started.pop(row, None):
                under_way[row] = [first]
            if step.step_type == StepType.FIRST:
                under_way[row].clear()
            under_way[row].append(step)
        if (following := env.skip_last()) is not time_step:
            ended = time_step.is_last().nonzero()[:, 0]
            started.update(zip(ended.tolist(), _rows_of(nest.index(following, ended)), strict=True))

    def finish(row: int) -> None:
        on_episode(row)
        steps = nest.tensor_to_array(nest.stack(under_way[row]))
        actions, rewards = nest.index((steps.prev_action, steps.reward), slice(1, None))
        is_final = np.arange(1, len(rewards) + 1) == len(rewards)
        has_terminated = steps.step_type[-1] == StepType.LAST and not steps.discount[-1]
        flags = is_final & has_terminated, is_final & (not has_terminated)
        infos = steps.env_info if isinstance(steps.env_info, dict) else None
        writer.add(Episode(steps.observation, actions, rewards, *flags, infos))

    specs = env.observation_spec(), env.action_spec()
    metadata = minari_format.env_metadata(env.remake.keywords) if env.remake and is_minari else {}
    with episode_files.writing(None if is_minari else out, specs, metadata) as writer:
        evaluate(algorithm, env, episodes, on_step=keep, on_episode=finish, **options)
    data = Dataset(writer.contents)
    if is_minari:
        data.to_minari(str(out).removeprefix(minari_format.PREFIX))
    return data


def _rows_of(time_step: TimeStep) -> list[TimeStep]:
    return nest.unstack(nest.map_structure(lambda leaf: leaf.to("cpu", copy=True), time_step))
