"""Environments and batches of several agents, whose right answers are plain to see."""

import numpy as np
import torch
from gymnasium import spaces

from alfcore import Experience, TimeStep, nest
from alfcore.specs import Agents
from alfcore.specs.distribution_spec import flatten_params, params_packer
from alfcore.steps import valid_mask
from tests.on_paper import CHOICE, SEEN

PAIR = Agents.specs(["agent_0", "agent_1"], SEEN, CHOICE)


class Shifts:
    """PettingZoo's parallel API, over 4 steps. Each agent sees the time, and is paid its number.

    worker_0 dies on step 2, and worker_1 appears on step 1. The boss has other spaces, and is cut
    off at the end, with worker_1. A worker may take only the action `time % 3`.
    """

    possible_agents = ("worker_0", "worker_1", "boss")

    def __init__(self, masks_in="info"):
        self.masks_in = masks_in

    def observation_space(self, agent):
        clock = spaces.Box(0, 9, (2 if agent == "boss" else 1,))
        if self.masks_in == "observation" and agent != "boss":
            return spaces.Dict(clock=clock, action_mask=spaces.MultiBinary(3))
        return clock

    def action_space(self, agent):
        return spaces.Box(-1, 1, (1,)) if agent == "boss" else spaces.Discrete(3)

    def reset(self, seed=None, options=None):
        if seed is not None or not hasattr(self, "np_random"):
            self.np_random = np.random.default_rng(seed)
        self.time, self.agents = 0, ["worker_0", "boss"]
        return self.observe(self.agents)

    def step(self, actions):
        assert set(actions) == set(self.agents)
        assert all(x == self.time % 3 for name, x in actions.items() if name != "boss")
        assert self.action_space("boss").contains(actions["boss"])
        self.time += 1
        shown = self.agents + ["worker_1"] * (self.time == 1)
        pay = {name: 1.0 + self.possible_agents.index(name) for name in actions}
        died = {name: name == "worker_0" and self.time == 2 for name in shown}
        cut_off = dict.fromkeys(shown, self.time == 4)
        self.agents = [name for name in shown if not (died[name] or cut_off[name])]
        observations, infos = self.observe(shown)
        return observations, pay, died, cut_off, infos

    def observe(self, names):
        mask = {"action_mask": (np.arange(3) == self.time % 3).astype(np.int8)}
        clock = np.array([self.time], np.float32)
        in_info = self.masks_in == "info"
        seen = {name: clock if in_info else {"clock": clock} | mask for name in names}
        seen["boss"] = np.array([self.time, self.np_random.random()], np.float32)
        return seen, {name: mask if in_info and name != "boss" else {} for name in names}

    def state(self):
        return np.array([10.0 * self.time], np.float32)

    def close(self):
        pass


def joint_sequence(agent, observations, alive, actions, rewards, discount=None):
    """A `[T, 1]` batch of `PAIR`. Each argument is `[T, 2]`, and `rewards[t]` arrives at row t.

    With a `discount`, the last row ends the episode.
    """
    rows, ends = len(observations), discount is not None
    own = {"observation": torch.tensor(observations).float()[..., None]}
    own["alive"], action = torch.tensor(alive).bool(), {"agent": torch.tensor(actions)}
    steps = TimeStep(
        torch.tensor([0, *[1] * (rows - 2), 2 if ends else 1], dtype=torch.int32),
        torch.tensor(rewards).float(),
        torch.tensor([*[1.0] * (rows - 1), discount if ends else 1.0]),
        {"agents": {"agent": own}},
        {"agent": action["agent"].roll(1, 0)},
        env_id=torch.zeros(rows, dtype=torch.int64),
    )
    steps, action = nest.map_structure(lambda leaf: leaf[:, None], (steps, action))
    state, states, infos = agent.initial_state(1), [], []
    with torch.no_grad():
        for step in nest.unstack(steps):
            states.append(state)
            _, state, info = agent.rollout_step(step, state)
            infos.append(info)
    valid = valid_mask(steps.step_type)
    return Experience(steps, action, stack(infos), stack(states), valid, torch.ones(rows, 1))


def stack(rows):
    columns = zip(*map(flatten_params, rows), strict=True)
    return params_packer(rows[0])(map(torch.stack, columns))
