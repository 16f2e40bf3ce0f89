"""Open-loop planning: the best sequence of actions in a functional environment."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from alfcore import nest, ops
from alfcore.distributions import Categorical
from alfcore.environments import FunctionalEnvironment
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.networks import Core, scan
from alfcore.options import Count, Fraction
from alfcore.options.checking import checked
from alfcore.search.optimizers import CEM, ActionOptimizer
from alfcore.specs import ActionMasks, TensorSpec, scale_to_spec
from alfcore.specs.values import require_finite_bounds

# The first candidates are the guess plus noise that is smooth in time, as white noise cancels out.
_SPREAD, _CORRELATION = 0.8, 0.8
# Scores that reached the bound would tie, and the first of them would always win.
_SCORE_SPREAD = 0.3


class Plan(NamedTuple):
    """The best sequence of actions that a `Planner` found.

    Attributes:
        action: The first action, `[B, ...]`.
        value: The discounted return of the whole plan, `[B]`.
        guess: The rest of the plan, `[B, horizon, D]`, to warm-start the next call.
    """

    action: Nest
    value: Tensor
    guess: Tensor


class _Follower(Core):
    """One step of a plan. As a core it is compiled once, whatever the horizon."""

    def __init__(self, model: FunctionalEnvironment, gamma: float, weights: Any) -> None:
        specs = nest.flatten(model.action_spec)
        self._shapes = [(*s.shape, s.num_choices) if s.is_discrete else s.shape for s in specs]
        super().__init__(TensorSpec(sum(map(math.prod, self._shapes))))
        self.model, self._specs, self._gamma, self._weights = model, specs, gamma, weights
        self._masks = ActionMasks(model.observation_spec, model.action_spec)

    def spread(self) -> Tensor:
        """The standard deviation of the first candidates, for each number that encodes a step."""
        each = torch.tensor([_SCORE_SPREAD if s.is_discrete else _SPREAD for s in self._specs])
        return each.repeat_interleave(torch.tensor(list(map(math.prod, self._shapes))))

    def action(self, state: Nest, point: Tensor) -> Nest:
        """Decode a point: floats are scaled from [-1, 1], and the best legal choice is taken."""
        masks = self._masks(self.model.observe(state) if self._masks else None)
        parts = point.split([math.prod(shape) for shape in self._shapes], -1)
        leaves = [
            Categorical(part.reshape(-1, *shape), spec, mask).mode
            if spec.is_discrete
            else scale_to_spec(part.reshape(-1, *shape), spec)
            for part, shape, spec, mask in zip(parts, self._shapes, self._specs, masks, strict=True)
        ]
        return nest.pack_sequence_as(self.model.action_spec, leaves)

    def step(self, inputs: Tensor, state: tuple[Nest, Tensor]) -> tuple[Tensor, Nest]:
        world, discount = state
        world, reward, terminated = self.model.step(world, self.action(world, inputs))
        reward = ops.scalar_reward(reward.float(), 1, self._weights)
        gain = torch.where(discount > 0, discount * reward, 0.0)
        return gain, (world, torch.where(terminated, 0.0, self._gamma * discount))


class Planner(nn.Module):
    """Optimises an open-loop sequence of actions in a model, for B states at once.

    Args:
        model: A single-player functional environment, true or learned.
        horizon: The number of steps in a plan.
        action_optimizer: `CEM`, `MPPI`, or `RandomSearch` for random shooting.
        gamma: The discount factor.
        particles: A plan's value is the mean of this many rollouts, in successive batch rows.
        reward_weights: The weights of a vector reward's components. By default all are 1.
    """

    @checked
    def __init__(
        self,
        model: FunctionalEnvironment,
        horizon: Count = 20,
        action_optimizer: ActionOptimizer = CEM(),  # noqa: B008
        *,
        gamma: Fraction = 1.0,
        particles: Count = 1,
        reward_weights: tuple[float, ...] | None = None,
    ) -> None:
        super().__init__()
        if model.players != 1:
            raise ValueError("A plan cannot answer an opponent. Use mcts for a game for two.")
        for path, spec in nest.flatten_with_path(model.action_spec):
            require_finite_bounds(spec, f"Planning {join_path('action', path)}")
        if reward_weights and len(reward_weights) != (parts := model.reward_spec.numel):
            raise ValueError(
                f"reward_weights has {len(reward_weights)} entries, but the reward has {parts}."
            )
        self.horizon, self.action_optimizer, self.particles = horizon, action_optimizer, particles
        self.follower = _Follower(model, gamma, reward_weights)
        self.guess_spec = TensorSpec((horizon, self.follower.input_spec.numel))
        lags = torch.arange(horizon)[:, None] - torch.arange(horizon)
        self.smoothing: Tensor = nn.Buffer(
            torch.linalg.cholesky(_CORRELATION ** lags.abs()), persistent=False
        )
        self.spread: Tensor = nn.Buffer(self.follower.spread(), persistent=False)

    @torch.no_grad()
    def forward(self, state: Nest, guess: Tensor | None = None) -> Plan:
        """Return a `Plan` for model states, `[B, ...]`, warm-started from an earlier `guess`."""
        size, shape, device = (
            len(nest.flatten(state)[0]),
            self.guess_spec.shape,
            self.smoothing.device,
        )
        guess = self.guess_spec.zeros(size, device) if guess is None else guess

        def score(points: Tensor) -> Tensor:
            batch = len(points), size, self.particles

            def tiled(leaf: Tensor) -> Tensor:
                """From `[K or 1, B, ...]` to one row for each try."""
                return leaf[:, :, None].expand(*batch, *leaf.shape[2:]).flatten(0, 2).contiguous()

            plans = tiled(points).unflatten(1, shape).transpose(0, 1).contiguous()
            worlds = nest.map_structure(lambda leaf: tiled(leaf[None]), state)
            gains, _ = scan(self.follower, plans, (worlds, plans.new_ones(plans.shape[1])))
            return gains.sum(0).view(batch).mean(-1)  # type: ignore[no-any-return]

        noise = self.smoothing @ torch.randn(
            self.action_optimizer.samples - 1, *guess.shape, device=device
        )
        points = torch.cat([guess[None], guess + self.spread * noise]).clamp(-1, 1)
        best, value = self.action_optimizer.search(score, points.flatten(2))
        plan = best.unflatten(1, shape)
        rest = torch.cat([plan[:, 1:], torch.zeros_like(plan[:, :1])], 1)
        return Plan(self.follower.action(state, plan[:, 0]), value, rest)
