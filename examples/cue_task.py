"""Nested observations, a masked choice, a continuous action and memory, all with plain PPO.

Run it with `python examples/cue_task.py`.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import alfcore
from alfcore.algorithms import PPO

DOORS = 4


class CueTask(gymnasium.Env):
    """Remember which door a cue showed, and keep aiming at a target that jumps about.

    The cue is seen on the first step only. On the last, the right door pays 0.5. Good aim pays up
    to 0.5 over the episode. One wrong door is always locked, so a policy without memory finds the
    right one a third of the time, and gets at most 0.67. The best return is 1.
    """

    def __init__(self, length: int = 6) -> None:
        self.length = length
        self.observation_space = spaces.Dict(
            sensors=spaces.Dict(
                cue=spaces.Discrete(DOORS + 1, start=-1), target=spaces.Box(-1, 1, (2,))
            ),
            clock=spaces.Tuple([spaces.Discrete(length + 1)]),
            action_mask=spaces.Dict(door=spaces.MultiBinary(DOORS)),
        )
        self.action_space = spaces.Dict(door=spaces.Discrete(DOORS), aim=spaces.Box(-1, 1, (2,)))

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.time = 0
        self.door, self.locked = self.np_random.choice(DOORS, 2, replace=False)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        if action["door"] == self.locked:
            raise ValueError("That door is locked.")
        self.time += 1
        is_over, is_right = self.time == self.length, action["door"] == self.door
        aim = 1 - np.square(action["aim"] - self.target).sum()
        reward = 0.5 * aim / self.length + 0.5 * (is_over and is_right)
        return self._observe(), float(reward), is_over, False, {"is_success": is_right}

    def _observe(self) -> Any:
        self.target = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return {
            "sensors": {"cue": self.door if self.time == 0 else -1, "target": self.target},
            "clock": (self.time,),
            "action_mask": {"door": (np.arange(DOORS) != self.locked).astype(np.int8)},
        }


def main(steps: int = 30_000) -> None:
    env = alfcore.make_env(CueTask, num_envs=8, seed=0)
    agent = PPO(env.observation_spec(), env.action_spec(), memory="lstm")
    alfcore.train(agent, env, steps=steps, seed=0)
    print(alfcore.evaluate(agent, alfcore.make_env(CueTask, seed=100), episodes=100))


if __name__ == "__main__":
    main()
