"""The rules by which `auto` chooses. docs/auto.md has the experiments behind their numbers."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from alfcore import nest
from alfcore.algorithms import (
    BC,
    CQL,
    DQN,
    IQL,
    MAPPO,
    PPO,
    PQN,
    QMIX,
    RLPD,
    SAC,
    Algorithm,
    AlphaZero,
    MuZero,
    ReBRAC,
    SimbaV2,
)
from alfcore.data import Hindsight
from alfcore.environments.suites.goals import is_goal_env
from alfcore.networks import MLP, PatchEncoder, Spherical
from alfcore.training.checks import has_privileged_group
from alfcore.training.choosing.task import Task
from alfcore.training.planning import gamma_for

_FEW_STEPS, _MANY_STEPS = 50_000, 1_000_000
"""Below the first, replay is worth its cost for any task. Above the second, rollouts are enough."""
_MOST_STEPS_FOR_REPLAY = 5_000_000
_MOST_UPDATES = 1_000_000
_MANY_ROWS, _FEWEST_ROWS_FOR_PQN = 256, 16
_FEW_INPUTS = 6


class Recipe(NamedTuple):
    algorithm: type[Algorithm]
    reason: str
    """It follows "auto chose PPO, as"."""
    options: dict[str, Any]
    num_envs: int = 8
    """How many environments the command builds."""


def recipes_for(task: Task, given: Mapping[str, Any]) -> Iterator[Recipe]:
    """The recipes that suit a task, the best first. `given` are the user's own options."""
    if task.data and not (task.env and task.data.has_rewards and task.is_bounded):
        yield from _from_data(task)
    elif task.is_game:
        yield _self_play(task)
    else:
        shared = _for_every_algorithm(task)
        for recipe in (_for_agents if task.agents else _by_trial_and_error)(task, given):
            yield recipe._replace(options=shared | recipe.options)


def _by_trial_and_error(task: Task, given: Mapping[str, Any]) -> Iterator[Recipe]:
    if not task.is_bounded:
        yield _ppo(task, "the actions have no bounds")
        return
    replaying = _dqn if task.is_discrete and not _needs_actor(task, given) else _simba
    if task.data:
        reason = "replay can mix the data with new experience"
        if replaying is _simba and not (task.has_pictures or given.get("memory")):
            rate = min(4.0, _MOST_UPDATES / task.steps)
            yield Recipe(RLPD, reason, {"updates_per_step": rate} | _replay_options(task), 1)
        yield replaying(task, given, reason)
        return
    if is_goal_env(task.env):
        yield replaying(task, given, "the task has goals, which hindsight can replay")
    elif (task.num_envs or 1) >= _MANY_ROWS and not _suits_pqn(task, given):
        yield _ppo(task, f"{task.num_envs:,} rows give steps faster than replay could use them")
    elif not task.is_discrete and task.steps > _MOST_STEPS_FOR_REPLAY:
        yield _ppo(task, f"{task.steps:,} steps are more than replay could use in good time")
    elif not task.is_discrete:
        yield _simba(task, given, "replay learns continuous actions from the fewest steps")
    elif _suits_pqn(task, given):
        yield _pqn(task, "with images and many steps, Q-learning needs no replay")
    elif task.steps < _FEW_STEPS or task.grids or task.has_pictures:
        yield replaying(task, given, f"replay makes the most of {task.steps:,} steps")
    yield _ppo(task, "it is the quickest for discrete actions and plain observations")
    yield replaying(task, given, "")


def _for_agents(task: Task, given: Mapping[str, Any]) -> Iterator[Recipe]:
    """Specs do not tell whether agents with a reward each cooperate, so each learns for its own."""
    can_mix = task.is_discrete and not given.get("critic_only")
    has_one_reward = bool(task.env and not task.env.reward_spec().shape)
    is_team = has_one_reward or given.get("team_reward")
    if can_mix and is_team:
        reason = "the agents share one reward, which it divides among them"
        yield Recipe(QMIX, reason, _replay_options(task), 16)
    hint = "" if is_team else ". Each learns from its own reward; for a team, set team_reward"
    if task.data or (task.steps < _FEW_STEPS and task.is_bounded):
        gain = "can use the data" if task.data else f"makes the most of {task.steps:,} steps"
        reason = f"replay {gain}, with the agents as independent learners{hint}"
        yield Recipe(DQN if can_mix else SAC, reason, _replay_options(task))
    yield Recipe(MAPPO, f"it suits agents that cooperate and agents that compete{hint}", {}, 16)
    if can_mix:
        yield Recipe(QMIX, "", _replay_options(task), 16)
    if task.is_bounded:
        yield Recipe(DQN if can_mix else SAC, "", _replay_options(task))


def _for_every_algorithm(task: Task) -> dict[str, Any]:
    """A discount need not look further ahead than an episode lasts."""
    limit = task.env and task.env.time_limit
    options: dict[str, Any] = {}
    if limit and limit < 100:
        options["gamma"] = gamma_for(limit)
    if has_privileged_group(task.env):
        options["critic_only"] = ("critic",)
    return options


def _simba(task: Task, given: Mapping[str, Any], reason: str) -> Recipe:
    """SimbaV2, as small as it can be without learning less from a step."""
    inputs = sum(leaf.numel for leaf in nest.flatten(task.specs))
    width = 64 if inputs <= _FEW_INPUTS else 128
    options: dict[str, Any] = {
        "backbone": MLP((width, width), norm="layer", unit_weights=True),
        "critic_backbone": Spherical((width,), expansion=2),
    }
    if task.env and not task.env.may_terminate:  # no fall is there to be overlooked
        options["critics"] = 1
    elif not is_goal_env(task.env):  # longer returns make up for the caution of two critics
        options["n_step"] = 2
    if task.device.type != "cpu":  # where width costs next to nothing
        options |= {"critic_backbone": Spherical((2 * width,) * 2), "batch_size": 256}
    rate = 0.25 if given.get("memory") else 0.5 if task.has_pictures else 2.0
    options["updates_per_step"] = min(rate, _MOST_UPDATES / task.steps)
    if given.get("memory") or rate * task.steps > _MOST_UPDATES:  # enough windows, or less noise
        options["batch_size"] = 256
    if task.data or is_goal_env(task.env):  # whose returns the collected ones say little about
        options |= {"value_head": None, "normalize_rewards": False}
    return Recipe(SimbaV2, reason, options | _replay_options(task), num_envs=1)


def _dqn(task: Task, _: Mapping[str, Any], reason: str) -> Recipe:
    options = _grid_encoders(task) | _replay_options(task)
    if task.has_pictures:
        options |= {"batch_size": 32, "hidden_sizes": (256,), "learning_rate": 1e-4}
    else:
        options |= {"hidden_sizes": (128, 128)}
    return Recipe(DQN, reason, options)


def _replay_options(task: Task) -> dict[str, Any]:
    options: dict[str, Any] = {"hindsight": Hindsight()} if is_goal_env(task.env) else {}
    return options | {"warmup_steps": min(task.steps // 10, 1000)}


def _suits_pqn(task: Task, given: Mapping[str, Any]) -> bool:
    has_rows = task.num_envs is None or task.num_envs >= _FEWEST_ROWS_FOR_PQN
    has_images = bool(task.grids or task.has_pictures)
    is_long_and_discrete = task.steps >= _MANY_STEPS and task.is_discrete
    return is_long_and_discrete and has_images and has_rows and not _needs_actor(task, given)


def _needs_actor(task: Task, given: Mapping[str, Any]) -> bool:
    """A Q-learner acts by its critic, so it can neither hide a leaf nor be taught a policy."""
    return task.has_parent or bool(given.get("critic_only")) or has_privileged_group(task.env)


def _pqn(task: Task, reason: str) -> Recipe:
    return Recipe(PQN, reason, _grid_encoders(task) | {"hidden_sizes": (128,)}, num_envs=64)


def _grid_encoders(task: Task) -> dict[str, Any]:
    if task.grids == [""]:  # the observation is that one grid
        return {"encoders": PatchEncoder}
    return {"encoders": dict.fromkeys(task.grids, PatchEncoder)} if task.grids else {}


def _ppo(task: Task, reason: str) -> Recipe:
    options: dict[str, Any] = {}
    if task.has_pictures and not has_privileged_group(task.env):
        options |= {"share_features": True, "epochs": 4}
    return Recipe(PPO, reason, options, num_envs=8 if task.steps <= _MANY_STEPS else 32)


def _self_play(task: Task) -> Recipe:
    if task.rules is None:
        return Recipe(MuZero, "it is a game for two whose rules must be learned", {})
    reason = "it is a game for two, with rules to search by"
    return Recipe(AlphaZero, reason, {"model": task.rules}, num_envs=64)


def _from_data(task: Task) -> Iterator[Recipe]:
    if not (task.data and task.data.has_rewards):
        yield Recipe(BC, "the data has no rewards, and can only be imitated", {})
    elif task.is_game or not task.is_bounded:
        yield Recipe(BC, "no offline Q-learner takes a game for two or actions without bounds", {})
    else:
        reason = "there is only data, with rewards that tell the better actions"
        if task.is_discrete:
            yield Recipe(CQL, reason, {})
        elif all(leaf.is_continuous for leaf in nest.flatten(task.specs[1])):
            yield Recipe(ReBRAC, reason, {})
        yield Recipe(IQL, reason, {})
        yield Recipe(BC, "", {})
