"""A PettingZoo environment as one Gymnasium environment, whose leaves have an axis of agents."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from alfcore.environments.agents.arrays import mask_in
from alfcore.environments.agents.spaces import StackedSpaces
from alfcore.environments.gym.snapshots import generator_states, set_attributes
from alfcore.specs.agents import STATE
from alfcore.storage import Stateful

_SIGNATURES = {
    "reset": "(observations, infos)",
    "step": "(observations, rewards, terminations, truncations, infos)",
}


def is_pettingzoo(env: Any) -> bool:
    return callable(getattr(env, "observation_space", None)) and hasattr(env, "step")


class ParallelAgents(gymnasium.Env[Any, Any]):
    """The episode lasts while any agent is in it. Its reward is the vector of the agents' rewards.

    Building it resets the environment once, as only that shows masks in the infos, and the state.

    Args:
        env: Of PettingZoo's parallel API, or a turn-based one that can be made parallel.
        has_info_masks: Expect masks in the infos, even if those of the first reset have none.
        needs_state: Whether anything reads the global state, which may be slow to compute.
    """

    def __init__(self, env: Any, has_info_masks: bool = False, needs_state: bool = True) -> None:
        self.parallel_env = env = _as_parallel(env)
        if not getattr(env, "possible_agents", None):
            raise TypeError(f"{type(env).__name__} must list its agents as possible_agents.")
        _, infos = _checked("reset", env.reset())
        self._ids = {str(agent): agent for agent in env.possible_agents}
        self._spaces = StackedSpaces(
            {name: env.observation_space(agent) for name, agent in self._ids.items()},
            {name: env.action_space(agent) for name, agent in self._ids.items()},
            state_space := _state_space(env),
            has_info_masks or any(mask_in(None, info) is not None for info in infos.values()),
        )
        self.observation_space, self.action_space = self._spaces.observation, self._spaces.action
        self.reward_space = self._spaces.reward
        self._reads_state = needs_state and state_space is not None
        self._inner = getattr(env, "unwrapped", env)
        self._max_episode_steps = getattr(self._inner, "max_cycles", None)
        self.metadata = getattr(env, "metadata", {})
        self.render_mode = getattr(self._inner, "render_mode", None)
        self.resumes_by_replay = not isinstance(self._inner, Stateful)
        self.living_agents: list[str] = []

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        observations, infos = _checked("reset", self.parallel_env.reset(seed=seed, options=options))
        self.living_agents = list(map(str, self.parallel_env.agents))
        return self._observe(observations, infos, []), infos

    def step(self, action: Any) -> Any:
        actions = {
            self._ids[name]: self._spaces.action_of(name, action) for name in self.living_agents
        }
        results = _checked("step", self.parallel_env.step(actions))
        observations, rewards, terminations, truncations, infos = results
        # Not every environment removes an agent from its list once that has ended.
        staying = map(str, self.parallel_env.agents)
        self.living_agents = [n for n in staying if not (terminations.get(n) or truncations.get(n))]
        truncated = [n for n, is_cut in truncations.items() if is_cut and not terminations.get(n)]
        is_over = not self.living_agents
        return (
            self._observe(observations, infos, truncated),
            self._spaces.rewards(rewards),
            is_over and not truncated,
            is_over and bool(truncated),
            infos,
        )

    def render(self) -> Any:
        return self.parallel_env.render()

    def close(self) -> None:
        self.parallel_env.close()

    def state_dict(self) -> dict[str, Any]:
        """Its own state if it offers that, and else what a replay of the episode starts from."""
        if self.resumes_by_replay:
            return {"generators": generator_states(self._inner)}
        return {"own": self._inner.state_dict(), "alive": list(self.living_agents)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self.resumes_by_replay:
            set_attributes(self._inner, state["generators"])
        else:
            self._inner.load_state_dict(state["own"])
            self.living_agents = state["alive"]

    def has_wrapper_attr(self, name: str) -> bool:
        return hasattr(self, name) or hasattr(self._inner, name)

    def get_wrapper_attr(self, name: str) -> Any:
        return getattr(self if hasattr(self, name) else self._inner, name)

    def set_wrapper_attr(self, name: str, value: Any, *, force: bool = True) -> bool:
        if is_set := force or hasattr(self._inner, name):
            setattr(self._inner, name, value)
        return is_set

    def _observe(self, observations: Any, infos: Any, truncated: list[str]) -> dict[str, Any]:
        for name in self.living_agents:
            if name not in self._ids:
                raise ValueError(f"Agent {name!r} is in env.agents, but not in possible_agents.")
            if name not in observations:
                raise ValueError(f"Agent {name!r} is in env.agents, but has no observation.")
        # PettingZoo allows further keys, such as "common".
        observations = {name: x for name, x in observations.items() if name in self._ids}
        stacked = self._spaces.arrays.stack(observations, infos, self.living_agents, truncated)
        if self._reads_state:
            try:
                stacked[STATE] = self.parallel_env.state()
            except Exception as error:
                error.add_note(f"To do without the global state, give make_env drop=[{STATE!r}].")
                raise
        return stacked


def _as_parallel(env: Any) -> Any:
    if not hasattr(env, "agent_iter"):
        return env
    if not env.metadata.get("is_parallelizable"):
        raise TypeError(
            f"The agents of {env} take turns, and PettingZoo cannot make it parallel. For a game "
            "of two players, use the search: write it as an alfcore.environments.Game, or take "
            '"alfcore/TicTacToe", "alfcore/ConnectFour" or "alfcore/OpenSpiel", and train '
            "AlphaZero or MuZero."
        )
    from pettingzoo.utils.conversions import aec_to_parallel

    return aec_to_parallel(env)


def _state_space(env: Any) -> spaces.Space[Any] | None:
    try:
        state = env.state() if callable(env.state) else None
    except (AttributeError, NotImplementedError):
        return None
    if state is None:
        return None
    if isinstance(declared := getattr(env, "state_space", None), spaces.Space):
        return declared
    if isinstance(state, Mapping):
        raise TypeError("state() gives a dict, so the environment needs a state_space.")
    return spaces.Box(-np.inf, np.inf, np.shape(state))


def _checked(method: str, result: Any) -> list[dict[str, Any]]:
    """The dicts of a result, by the names of the agents."""
    expected = _SIGNATURES[method]
    is_whole = isinstance(result, tuple | list) and len(result) == expected.count(",") + 1
    if not (is_whole and all(isinstance(part, Mapping) for part in result)):
        raise TypeError(f"{method} must return the dicts {expected}, but gave {result!r:.100}.")
    return [{str(agent): value for agent, value in part.items()} for part in result]
