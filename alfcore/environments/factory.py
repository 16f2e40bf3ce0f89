"""`make_env`, which picks the right adapter for whatever it is given."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal

import gymnasium
from gymnasium.vector import VectorEnv

from alfcore.environments.agents.parallel_api import is_pettingzoo
from alfcore.environments.base import AlfEnvironment
from alfcore.environments.blueprint import Blueprint, EnvKwargs, copies_of, exists_already
from alfcore.environments.functional import FunctionalBatch, FunctionalEnvironment
from alfcore.environments.gym.gym_wrapper import AlfGymWrapper
from alfcore.environments.gym.parallel import ParallelAlfEnvironment
from alfcore.environments.gym.wrappers import outer_wrappers
from alfcore.environments.infos import find_info_specs
from alfcore.environments.suites import atari, envpool
from alfcore.environments.tensor import contract
from alfcore.environments.tensor.simulator import TensorSimulator
from alfcore.environments.traits import GymOptions
from alfcore.options import Count, Positive, Whole
from alfcore.options.checking import checked
from alfcore.specs import ActionMasks
from alfcore.specs.agents import STATE

_SAVED_ONLY_IF_USED = {"action_repeat": 1, "step_index": False, "find_info": False} | dict.fromkeys(
    ["reset_options", "preset", "pad_to", "points_to"]
)
"""Runs of format 1 do not list these options, and must still compare equal when they resume."""


@checked
def make_env(
    env: Any,
    num_envs: Count = 1,
    seed: Whole | None = None,
    *,
    workers: Whole = 0,
    env_kwargs: EnvKwargs = None,
    wrappers: Sequence[str | Callable[..., Any]] = (),
    max_episode_steps: Count | None = None,
    action_repeat: Count = 1,
    reset_options: Mapping[str, Any] | None = None,
    step_index: bool = False,
    find_info: bool = False,
    preset: Literal["atari"] | None = None,
    worker_timeout: Positive = 120.0,
    start_method: Literal["fork", "forkserver", "spawn"] | None = None,
    **options: Annotated[Any, GymOptions],
) -> AlfEnvironment:
    """Build a batch of environments that takes and returns tensors.

    Args:
        env: An id (Gymnasium's, or one such as "alfcore/CartPole" or "envpool/Pong-v5"),
            "module:factory", a factory such as the class of an environment or a Game, or an
            existing gymnasium.Env, VectorEnv, FunctionalEnvironment, AlfEnvironment or tensor
            simulator. A PettingZoo environment, or one with tuples by agent and a list of rewards,
            gives several agents. Or a list of ids or factories, which the copies take in turn.
        num_envs: How many copies are stepped together. With a list, 1 means one for each item.
        seed: Seeds the environments. Gymnasium copy i gets seed + i.
        workers: Processes to spread the copies over. With 0 they run in this process.
        env_kwargs: Arguments for the environment's constructor. From Python or a config file, also
            a list of them, which the copies take in turn.
        wrappers: Gymnasium wrappers for each copy, innermost first: callables or "module:Wrapper".
        max_episode_steps: Truncate episodes after this many steps, in place of an id's own limit.
        action_repeat: Hold each action for this many steps of the wrapped environment, and add up
            their rewards. A run then counts decisions.
        reset_options: The `options` of every reset. `set_attr("reset_options", ...)` changes them.
        step_index: Add the number of steps since the reset to the observation, as "step_index". An
            observation that is no Dict moves under "observation". A `Policy` counts for itself.
        find_info: Keep every numeric info entry in `env_info`, or those of `info_keys`, with the
            shape and dtype that it has in a trial episode of a spare copy.
        preset: "atari" is the usual protocol for a game of ALE or EnvPool: frame skip 4, a stack of
            four grey 84 x 84 frames, clipped rewards, and the game's own score reported.
        worker_timeout: Seconds that a worker may take over a step.
        start_method: How worker processes are started; by default as the platform does.
        options: For Gymnasium environments, the fields of `GymOptions`, such as `info_keys`.

    Examples:
        >>> import alfcore, torch
        >>> env = alfcore.make_env("CartPole-v1", num_envs=2, seed=0)
        >>> env.reset().observation.shape
        torch.Size([2, 4])
        >>> env.step(torch.tensor([0, 1])).reward
        tensor([1., 1.])
    """
    # A run saves these arguments, and builds its environment from them again.
    recipe = {"env": env, "num_envs": num_envs, "seed": seed, "workers": workers}
    recipe |= {"env_kwargs": env_kwargs, "wrappers": wrappers}
    recipe |= {"max_episode_steps": max_episode_steps, "worker_timeout": worker_timeout}
    recipe |= {"start_method": start_method, **options}
    recipe |= {"action_repeat": action_repeat, "reset_options": reset_options, "preset": preset}
    recipe |= {"step_index": step_index, "find_info": find_info}
    for name, unused in _SAVED_ONLY_IF_USED.items():
        if recipe[name] == unused:
            del recipe[name]

    copies = copies_of(env, env_kwargs, num_envs)
    num_envs = len(copies) if num_envs == 1 else num_envs
    is_built = any(exists_already(source) for source, _ in copies)
    is_one_row = isinstance(env, gymnasium.Env) or (is_built and is_pettingzoo(env))
    is_single = num_envs > 1 and is_one_row and not contract.is_batch(env)
    if (is_built or isinstance(env, FunctionalEnvironment)) and (
        workers or env_kwargs or is_single
    ):
        raise ValueError(
            f"num_envs, workers and env_kwargs need an id or a factory, but {env} exists already."
        )
    if preset and action_repeat > 1:
        raise ValueError("The atari preset holds each action for 4 frames. Drop action_repeat.")
    if preset and not envpool.names_task(env):
        options["replay_on_resume"] = True
    outer = outer_wrappers(action_repeat, reset_options, step_index)
    agent_options = {
        "has_info_masks": options.get("mask_from_info", False),
        "needs_state": STATE not in options.get("drop", ()),
    }
    blueprint = Blueprint(copies, wrappers, max_episode_steps, seed, outer, agent_options)
    blueprint = blueprint.specialized(num_envs, workers, is_atari=bool(preset))
    if find_info:
        spare = None if is_built else blueprint.build(0)
        if not isinstance(spare, gymnasium.Env) or contract.is_batch(spare):
            raise ValueError(f"find_info needs the id or factory of one gymnasium.Env, not {env}.")
        options["info_keys"] = find_info_specs(spare, options)

    made: AlfEnvironment
    if workers:
        factories = [functools.partial(blueprint.build, row) for row in range(num_envs)]
        made = ParallelAlfEnvironment(
            factories,
            workers,
            seed,
            worker_timeout=worker_timeout,
            start_method=start_method,
            **options,
        )
    else:
        made = _in_this_process(blueprint, num_envs, options)
    if action_repeat > 1:
        _note_repeat(made, action_repeat)
    if preset:
        made.frame_stacks = atari.frame_stacks(made.observation_spec())
    if not is_built:
        made.remake = functools.partial(make_env, **recipe)
    return made


def _in_this_process(
    blueprint: Blueprint, num_envs: int, options: dict[str, Any]
) -> AlfEnvironment:
    """The first copy shows which adapter is needed."""
    first, seed = blueprint.build(0), blueprint.seed
    if isinstance(first, FunctionalEnvironment):
        _refuse_gym_options(first, options)
        return FunctionalBatch(first, num_envs, seed, blueprint.max_episode_steps)
    if contract.is_simulator(first):
        if blueprint.max_episode_steps:
            raise ValueError(
                "A simulator ends its own episodes, so max_episode_steps cannot apply."
            )
        first = TensorSimulator(first, drop=options.pop("drop", ()))
    if isinstance(first, VectorEnv | AlfEnvironment):
        return _adopt_batch(first, num_envs, seed, options)
    return AlfGymWrapper([first, *map(blueprint.build, range(1, num_envs))], seed, **options)


def _adopt_batch(
    env: VectorEnv | AlfEnvironment,
    num_envs: int,
    seed: int | None,
    options: dict[str, Any],
) -> AlfEnvironment:
    if isinstance(env, VectorEnv):
        env = AlfGymWrapper(env, **options)
    else:
        _refuse_gym_options(env, options)
    if num_envs not in (1, env.batch_size):
        raise ValueError(
            f"num_envs is {num_envs}, but the environment is a batch of {env.batch_size}. "
            "Give that number, or 1."
        )
    if seed is not None:
        env.seed(seed)
    return env


def _note_repeat(env: Any, action_repeat: int) -> None:
    if isinstance(env, TensorSimulator):
        raise ValueError("A simulator's rows end one by one, so action_repeat cannot apply.")
    if ActionMasks(env.observation_spec(), env.action_spec()):
        env.close()
        raise ValueError("action_repeat could repeat an action that the action mask has barred.")
    env._action_repeat = action_repeat
    env.time_limit = env.time_limit and math.ceil(env.time_limit / action_repeat)


def _refuse_gym_options(env: Any, options: dict[str, Any]) -> None:
    if changed := [name for name, value in options.items() if value != getattr(GymOptions, name)]:
        raise ValueError(f"{changed[0]} is for Gymnasium environments, but got {env!r}.")
