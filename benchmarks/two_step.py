"""The two-step game of Rashid et al. (2018), whose best play a sum of values cannot represent."""

import torch
from torch.nn.functional import one_hot

from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.specs import Agents, BoundedTensorSpec, TensorSpec

START, SAFE, RISKY = range(3)
RISKY_PAYOFFS = torch.tensor([[0.0, 1.0], [1.0, 8.0]])


class TwoStepGame(FunctionalEnvironment):
    """The first agent picks a game. The safe one pays 7. The risky one pays 8 if both choose 1."""

    observation_spec, action_spec = Agents.specs(
        ["agent_0", "agent_1"],
        TensorSpec(3),
        BoundedTensorSpec((), torch.int64, 0, 1),
        state=TensorSpec(3),
    )

    def reset(self, batch_size):
        return torch.full((batch_size,), START)

    def step(self, state, action):
        first, second = action["agent"].unbind(-1)
        reward = 7.0 * (state == SAFE) + RISKY_PAYOFFS[first, second] * (state == RISKY)
        return Transition(torch.where(state == START, SAFE + first, state), reward, state != START)

    def observe(self, state):
        seen = one_hot(state, 3).float()
        own = {"observation": torch.stack([seen, seen], 1), "alive": torch.ones(len(state), 2) > 0}
        return {"agents": {"agent": own}, "state": seen}
