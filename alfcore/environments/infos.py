"""Finding out which numbers a Gymnasium environment puts in its info."""

from collections.abc import Iterator, Mapping
from typing import Any

import gymnasium
import numpy as np
import torch

from alfcore.distributions import RandomActions
from alfcore.environments.gym.gym_wrapper import AlfGymWrapper
from alfcore.nest.structure import join_path
from alfcore.seeding import GlobalGenerators, seeded
from alfcore.specs import ACTION_MASK, TensorSpec

_TRIAL_STEPS = 200
_NUMERIC = int | float | np.generic | np.ndarray


class _NotingInfos(gymnasium.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self.seen: dict[str, list[np.ndarray]] = {}

    def step(self, action: Any) -> Any:
        *results, info = self.env.step(action)
        for path, value in _numbers(info):
            self.seen.setdefault(path, []).append(value)
        return *results, info


def find_info_specs(spare: Any, options: Mapping[str, Any]) -> dict[str, TensorSpec]:
    """The specs of the infos, by path, from one episode of random actions. It closes `spare`.

    `options` are the `GymOptions`. If they have `info_keys`, only those entries are kept.
    """
    trial, wanted = _NotingInfos(spare), list(options.get("info_keys", ()))
    with AlfGymWrapper(trial, 0, **{**options, "info_keys": ()}) as env:
        draw = RandomActions(env.observation_spec(), env.action_spec())
        with seeded(0), GlobalGenerators(0):
            step = env.reset()
            for _ in range(_TRIAL_STEPS):
                if (step := env.step(draw(step.observation, 1))).is_last():
                    break
    specs = {
        path: _spec_of(values)
        for path, values in trial.seen.items()
        if path != ACTION_MASK and len({value.shape for value in values}) == 1
    }
    if missing := [key for key in wanted if key not in specs]:
        raise ValueError(
            f"A trial episode had no info {missing} of one shape, but only {sorted(specs)}. Drop "
            "find_info, and give info_keys as a mapping from each key to its shape or TensorSpec."
        )
    return {key: specs[key] for key in wanted or specs}


def _numbers(info: Any, path: str = "") -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(info, Mapping):
        for key, value in info.items():
            if isinstance(key, str):
                yield from _numbers(value, join_path(path, key))
    elif isinstance(info, _NUMERIC) and np.asarray(info).dtype.kind in "biuf":
        yield path, np.array(info)


def _spec_of(values: list[np.ndarray]) -> TensorSpec:
    """Floats become float32, as those of an observation do."""
    dtype = np.result_type(*{value.dtype for value in values})
    return TensorSpec(values[0].shape, torch.float32 if dtype.kind == "f" else dtype)
