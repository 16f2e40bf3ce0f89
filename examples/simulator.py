"""A tensor simulator with Isaac Lab's contract: many points, each of which must reach the origin.

alfcore train ppo examples.simulator:Reach --num-envs 1024 --critic-only critic
"""

import gymnasium
import numpy as np
import torch

import alfcore
from alfcore.algorithms import PPO


def box(size):
    return gymnasium.spaces.Box(-np.inf, np.inf, (size,))


class Reach:
    is_vector_env = True  # it resets finished rows inside step
    single_observation_space = gymnasium.spaces.Dict(policy=box(2), critic=box(3))
    single_action_space = box(2)

    def __init__(self, num_envs=1024, time_limit=20, final_obs=True, device="cpu"):
        self.num_envs, self.time_limit, self.final_obs = num_envs, time_limit, final_obs
        self.device = device
        self.position = torch.zeros(num_envs, 2, device=device)
        self.age = torch.zeros(num_envs, device=device)

    def reset(self, *, seed=None, options=None):
        self.restart(torch.arange(self.num_envs, device=self.device))
        return self.observe(), {}

    def step(self, action):
        self.position += 0.2 * action.clamp(-1, 1)
        self.age += 1
        distance = self.position.norm(dim=-1)
        terminated, truncated = distance < 0.15, self.age >= self.time_limit
        extras = {"log": {"distance": distance.mean()}, "success": terminated}
        if self.final_obs:
            extras["final_obs"] = {name: group.clone() for name, group in self.observe().items()}
        self.restart((terminated | truncated).nonzero()[:, 0])
        return self.observe(), -distance, terminated, truncated, extras

    def restart(self, rows):
        self.position[rows] = torch.randn(len(rows), 2, device=self.device)
        self.age[rows] = 0

    def observe(self):
        time = self.age[:, None] / self.time_limit
        return {"policy": self.position, "critic": torch.cat([self.position, time], -1)}


if __name__ == "__main__":
    env = alfcore.make_env(Reach(num_envs=1024), seed=0)
    agent = PPO(env.observation_spec(), env.action_spec(), critic_only=["critic"])
    alfcore.train(agent, env, steps=300_000)
    print(alfcore.evaluate(agent, env, episodes=1024))
