import itertools

import pytest
import torch

from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.search import CEM, MPPI, Planner, RandomSearch
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.testing.subject import StillWorld
from alfcore.tracing import Compiled
from tests.toys import assert_close


class Maze(FunctionalEnvironment):
    """Random tables over 6 states, of which the last ends the episode."""

    action_spec = BoundedTensorSpec((), torch.int64, 1, 3)

    def __init__(self):
        super().__init__()
        self.observation_spec = {
            "at": TensorSpec((), torch.int64),
            "action_mask": TensorSpec(3, torch.bool),
        }
        self.next, self.pays = torch.randint(6, (6, 3)), torch.randn(6, 3) + 1

    def reset(self, batch_size):
        return torch.arange(batch_size) % 5

    def step(self, state, action):
        after = self.next[state, action - 1]
        return Transition(after, self.pays[state, action - 1], after == 5)

    def observe(self, state):
        return {"at": state, "action_mask": torch.arange(3) != state[:, None] % 3}


def test_a_plan_equals_brute_force_with_masks_discounts_and_terminations():
    maze = Maze()

    def worth(state, actions):
        if not actions or state == 5:
            return 0.0
        if actions[0] == state % 3:
            return -torch.inf
        after = int(maze.next[state, actions[0]])
        return float(maze.pays[state, actions[0]]) + 0.9 * worth(after, actions[1:])

    plans = list(itertools.product(range(3), repeat=3))
    best = [max(plans, key=lambda plan: worth(state, plan)) for state in range(5)]
    plan = Planner(maze, 3, RandomSearch(3000), gamma=0.9)(maze.reset(5))
    assert plan.value.tolist() == pytest.approx(list(map(worth, range(5), best)))
    assert plan.action.tolist() == [actions[0] + 1 for actions in best]


class Line(FunctionalEnvironment):
    """Two points move by the action, and pay for their squared distance from 0."""

    observation_spec = TensorSpec(2)
    action_spec = BoundedTensorSpec(2, torch.float32, [-1, -0.25], [1, 3])

    def __init__(self, noise=0.0):
        super().__init__()
        self.noise = noise

    def reset(self, batch_size):
        return torch.tensor([[2.0, 1.0], [0.5, -2.0]])

    def step(self, state, action):
        state = state + action + (self.noise * torch.randn_like(state) if self.noise else 0)
        return Transition(state, -state.square().sum(1), state[:, 0] > 99)


@pytest.mark.parametrize(
    "optimizer",
    [CEM(300, refits=6, elites=20), MPPI(300, refits=9, temperature=0.05), RandomSearch(100_000)],
    ids=repr,
)
def test_each_planner_finds_the_best_action_within_each_bound(optimizer):
    plan = Planner(Line(), 2, optimizer)(Line().reset(2))
    torch.testing.assert_close(
        plan.action, torch.tensor([[-1, -0.25], [-0.5, 2]]), atol=0.25, rtol=0
    )
    assert plan.value.tolist() == pytest.approx([-1 - 0.75**2 - 0.5**2, 0], abs=0.1)


def test_a_warm_start_is_the_plan_moved_on_by_a_step():
    guess = torch.tensor([[[-1.0, -1], [-1, -1], [0, -1]]]).expand(2, 3, 2)
    plan = Planner(Line(), 3, RandomSearch(1))(Line().reset(2), guess)
    assert plan.action[0].tolist() == [-1, -0.25]
    assert plan.guess[0].tolist() == [[-1, -1], [0, -1], [0, 0]]


@pytest.mark.parametrize(("noise", "horizon"), [(0.0, 30), (0.1, 2)])
@pytest.mark.compiles
def test_compiled_it_plans_as_it_does_eagerly(noise, horizon):
    planner, plans = Planner(Line(noise), horizon, CEM(16, refits=1), particles=2), []
    compiled = Compiled(planner, planner, "plan", [planner], True)
    with torch.no_grad():
        for _ in range(2):
            torch.manual_seed(0)
            plans.append(compiled(Line().reset(2)))
    assert not compiled.ran_eagerly
    assert_close(*plans, 1e-4)


def test_the_last_of_many_choices_is_found_too():
    world = StillWorld(TensorSpec(1), BoundedTensorSpec((), torch.int64, 0, 49))
    plan = Planner(world, 1, RandomSearch(192))(torch.zeros(200, 1))
    assert (plan.action == 49).float().mean() > 0.9  # 1 - (49 / 50)^191 is 0.98
    with pytest.raises(ValueError, match="2 entries, but the reward has 1"):
        Planner(world, reward_weights=(1, -3))
