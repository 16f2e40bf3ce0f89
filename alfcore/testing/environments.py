"""Checks of an environment."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any

import gymnasium
import numpy as np
import torch

from alfcore import nest
from alfcore.distributions import RandomActions
from alfcore.environments import AlfEnvironment, make_env
from alfcore.environments.base import NotResumableError
from alfcore.environments.blueprint import exists_already
from alfcore.environments.gym.snapshots import is_replayable, plain_attributes, restore, snapshot
from alfcore.seeding import seeded
from alfcore.specs import validate
from alfcore.specs.agents import kinds_in
from alfcore.specs.values import clipped_zeros
from alfcore.steps import TimeStep
from alfcore.storage import Stateful, files
from alfcore.storage.plain import to_json
from alfcore.testing.assertions import failing, require, require_same


def check_environment(env: Any, steps: int = 200, **options: Any) -> None:
    """Test an environment with random legal actions, and raise an `AssertionError` at any fault.

    It checks specs and bounds, the order of steps, seeding, aliasing, and `state_dict` if there is
    one. Given an id or a factory, it also checks that two copies share no state.

    Args:
        env: Anything that `make_env` takes. An environment that is built here is also closed.
        steps: The number of steps in each of several rollouts.
        options: Passed to `make_env`.

    Examples:
        >>> from alfcore import testing
        >>> testing.check_environment("CartPole-v1", steps=20)
    """
    is_built = exists_already(env)
    with contextlib.ExitStack() as stack, failing("The environment is refused."):
        made = make_env(env, **options)
        if not is_built:
            stack.enter_context(made)
        played = _check_steps(made, steps)
        require_same(
            list(_play(made, steps)),
            played,
            f"With the same seed and actions the steps differ. {_how_to_seed(made)}, and let reset "
            "clear all state. Step",
        )
        _check_state_dict(made, steps)
        if made.remake:
            pairs = zip(
                _play(made, steps), _play(stack.enter_context(made.remake()), steps, 1), strict=True
            )
            message = "Two copies share state, such as an attribute of the class. Step"
            require_same([step for step, _ in pairs], played, message)
        for inner in getattr(getattr(made, "_driver", None), "envs", [])[:1]:
            _check_raw_steps(inner, made)
            _warn_of_unsaved_attributes(inner.unwrapped, made, steps)


def _how_to_seed(env: AlfEnvironment) -> str:
    if kinds_in(env.observation_spec()):
        return "In reset, make a generator from the seed if one is given. Draw from it alone"
    return "Call super().reset(seed=seed), draw from self.np_random"


def _play(
    env: AlfEnvironment, steps: int, seed: int = 0, *, reset: bool = True
) -> Iterator[TimeStep]:
    if reset:
        env.seed(seed)
        yield env.reset()
    choose = RandomActions(env.observation_spec(), env.action_spec())
    for count in range(steps):
        with seeded(seed * steps + count):
            action = choose(env.current_time_step().observation, env.batch_size)
        yield env.step(action)


def _check_steps(env: AlfEnvironment, steps: int) -> list[TimeStep]:
    originals, copies = [], []
    starts = torch.ones(env.batch_size, dtype=torch.bool)
    blank = clipped_zeros(env.action_spec(), env.batch_size)
    for count, step in enumerate(_play(env, steps)):
        with failing(f"At step {count},"):
            validate(step, env.time_step_spec(), env.batch_size, name="time_step")
        require(
            torch.equal(step.is_first(), starts),
            f"At step {count}, step_type is {step.step_type.tolist()}. FIRST must come at a reset "
            "and after LAST, and nowhere else.",
        )
        fresh = {
            "reward": 0 * step.reward,
            "discount": torch.ones_like(step.discount),
            "prev_action": blank,
        }
        require_same(
            nest.index({name: getattr(step, name) for name in fresh}, starts),
            nest.index(fresh, starts),
            f"At step {count}, a FIRST step must have reward 0, discount 1 and a zero prev_action.",
        )
        starts = step.is_last()
        originals.append(step)
        copies.append(nest.map_structure(torch.clone, step))
    require_same(
        originals, copies, "The environment has written to a tensor that it returned. Step"
    )
    return copies


def _check_state_dict(env: AlfEnvironment, steps: int) -> None:
    *_, last = _play(env, 3)
    with contextlib.suppress(NotResumableError):
        state = files.dumps(env.state_dict())
        expected = list(_play(env, steps, reset=False))
        list(_play(env, 4, seed=1))
        env.load_state_dict(files.loads(state))
        env.continue_from(last)
        message = "After load_state_dict the steps differ, so state_dict leaves something out. Step"
        require_same(list(_play(env, steps, reset=False)), expected, message)


def _warn_of_unsaved_attributes(
    env: gymnasium.Env[Any, Any], outer: AlfEnvironment, steps: int
) -> None:
    """Warn of attributes that `load_state_dict` misses. They may be scratch, so it is no error."""
    if not issubclass(type(env), Stateful) or is_replayable(env):
        return

    def attributes() -> set[tuple[str, str]]:
        plain = plain_attributes(env)[0].items()
        return {(name, repr(to_json(v, lambda array, _: array.tobytes()))) for name, v in plain}

    play = _play(outer, steps)
    next(play)
    start, expected, unsaved = snapshot(env), attributes(), set()
    for _ in play:
        now = snapshot(env)
        restore(env, start)
        unsaved |= {name for name, _ in expected - attributes()}
        restore(env, now)
    if unsaved:
        warnings.warn(
            f"load_state_dict does not restore {sorted(unsaved)} of {type(env).__name__}. If a "
            "later step reads that, a resumed run will not be the same run.",
            stacklevel=3,
        )


def _check_raw_steps(env: gymnasium.Env[Any, Any], outer: AlfEnvironment) -> None:
    """What the adapter hides: arrays that are written to later.

    alfcore copies observations, but a wrapper such as a frame stack may keep them.
    """
    seen: list[Any] = []
    step = env.step
    env.step = lambda action: seen.append(result := step(action)) or result  # type: ignore[method-assign, func-returns-value]
    try:
        before: list[tuple[str, Any, Any]] = []
        for _ in _play(outer, 8):
            for path, leaf, kept in before:
                message = f"step writes to an array that it has returned, at {path!r}. Copy it."
                require(np.array_equal(leaf, kept), message)
            leaves = nest.flatten_with_path({"observation": [result[0] for result in seen[-1:]]})
            before = [(path.replace(".0", "", 1), leaf, np.array(leaf)) for path, leaf in leaves]
    finally:
        del env.step
