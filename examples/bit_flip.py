"""A goal that random play never reaches, learned with hindsight.

Run it with `python examples/bit_flip.py`.
"""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

import alfcore
from alfcore.algorithms import DQN
from alfcore.data import Hindsight


class BitFlip(gymnasium.Env):
    """Flip one bit a step until all match the goal, in as many steps as there are bits.

    The task is that of Andrychowicz et al. (2017). Every step that misses the goal costs 1.
    """

    def __init__(self, bits: int = 15) -> None:
        row = spaces.MultiBinary(bits)
        self.observation_space = spaces.Dict(achieved_goal=row, desired_goal=row)
        self.action_space, self.bits = spaces.Discrete(bits), bits

    @staticmethod
    def compute_terminated(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return (achieved == desired).all(-1)

    @staticmethod
    def compute_reward(achieved: np.ndarray, desired: np.ndarray, info: Any) -> np.ndarray:
        return (achieved == desired).all(-1) - 1.0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.time = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict]:
        self.state[action] ^= 1
        self.time += 1
        reached = bool(self.compute_terminated(self.state, self.goal, {}))
        return (
            self._observe(),
            reached - 1.0,
            reached,
            self.time == self.bits,
            {"is_success": reached},
        )

    def _observe(self) -> Any:
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}


def main(steps: int = 150_000) -> None:
    env = alfcore.make_env(BitFlip, num_envs=8, seed=0)
    hindsight = Hindsight(BitFlip.compute_reward, BitFlip.compute_terminated)
    agent = DQN(env.observation_spec(), env.action_spec(), hindsight=hindsight)
    alfcore.train(agent, env, steps=steps, seed=0)
    print(alfcore.evaluate(agent, alfcore.make_env(BitFlip, seed=100), episodes=100))


if __name__ == "__main__":
    main()
