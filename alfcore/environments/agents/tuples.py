"""Gymnasium environments with tuples by agent and a list of rewards, as lbforaging and RWARE."""

import copy
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from alfcore.environments.agents.spaces import StackedSpaces
from alfcore.specs import ACTION_MASK


def may_have_agents(env: Any) -> bool:
    """Whether its spaces are tuples that could go by agent. Only its reward can settle that."""
    if not isinstance(env, gymnasium.Env) or env.has_wrapper_attr("reward_space"):
        return False
    seen, done = (getattr(env, name, None) for name in ("observation_space", "action_space"))
    are_tuples = isinstance(seen, spaces.Tuple) and isinstance(done, spaces.Tuple)
    return are_tuples and len(seen) == len(done) > 1  # type: ignore[arg-type]


def pays_each_agent(env: gymnasium.Env[Any, Any]) -> bool:
    """Whether a trial step gives a list with a reward for each item of the action."""
    actions: Any = copy.deepcopy(env.action_space)
    actions.seed(0)
    try:
        masks = env.reset(seed=0)[1].get(ACTION_MASK)
        legal = None if masks is None else tuple(np.asarray(mask, np.int8) for mask in masks)
        reward: Any = env.step(actions.sample(legal))[1]
        return bool(np.shape(reward) == (len(actions),))
    except Exception:  # the action may be illegal; a real fault shows again, with its context
        return False


def tuple_names(count: int) -> list[str]:
    return [f"agent_{number}" for number in range(count)]


class TupleAgents(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Stacks the tuples. The agents are called agent_0, agent_1 and so on.

    `terminated` and `truncated` may each be one flag, or a list with one for each agent. With
    `has_info_masks`, the info's "action_mask" has a mask for each.
    """

    def __init__(self, env: Any, has_info_masks: bool = False) -> None:
        super().__init__(env)
        self._names = tuple_names(len(env.action_space))
        by_agent = self._by_agent(env.observation_space), self._by_agent(env.action_space)
        self._spaces = StackedSpaces(*by_agent, state_space=None, has_info_masks=has_info_masks)
        self._has_info_masks = has_info_masks
        self.observation_space, self.action_space = self._spaces.observation, self._spaces.action
        self.reward_space = self._spaces.reward
        self.living_agents = self._names

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        observations, info = self.env.reset(seed=seed, options=options)
        self.living_agents = self._names
        return self._stack(observations, info, []), info

    def step(self, action: Any) -> Any:
        actions = tuple(self._spaces.action_of(name, action) for name in self._names)
        observations, rewards, terminated, truncated, info = self.env.step(actions)
        has_died, is_cut = self._flags(terminated), self._flags(truncated)
        cut_off = [name for name in self.living_agents if is_cut[name] and not has_died[name]]
        self.living_agents = [
            name for name in self.living_agents if not (is_cut[name] or has_died[name])
        ]
        return (
            self._stack(observations, info, cut_off),
            self._spaces.rewards(self._by_agent(rewards)),
            not (self.living_agents or cut_off),
            bool(cut_off) and not self.living_agents,
            info,
        )

    def state_dict(self) -> list[str]:
        return list(self.living_agents)

    def load_state_dict(self, state: list[str]) -> None:
        self.living_agents = state

    def _stack(self, observations: Any, info: dict[str, Any], cut_off: list[str]) -> Any:
        has_masks = self._has_info_masks and info.get(ACTION_MASK) is not None
        masks = self._by_agent(info[ACTION_MASK]) if has_masks else {}
        infos = {name: {ACTION_MASK: mask} for name, mask in masks.items()}
        return self._spaces.arrays.stack(
            self._by_agent(observations), infos, self.living_agents, cut_off
        )

    def _by_agent(self, values: Any) -> dict[str, Any]:
        if len(values) != len(self._names):
            raise ValueError(f"There are {len(self._names)} agents, but got {values!r:.100}.")
        return dict(zip(self._names, values, strict=True))

    def _flags(self, flags: Any) -> dict[str, Any]:
        return self._by_agent(flags) if np.ndim(flags) else dict.fromkeys(self._names, flags)
