"""Gymnasium's CartPole-v1 and Pendulum-v1 as functional environments."""

import math
from typing import Any

import gymnasium
import numpy as np
import torch
from torch import Tensor

from alfcore.environments.functional import FunctionalEnvironment, Transition
from alfcore.specs import BoundedTensorSpec


class _DrawnByGymnasium(FunctionalEnvironment):
    twin: str

    def __init__(self, render_mode: str | None = "rgb_array") -> None:
        super().__init__()
        self.render_mode = render_mode
        self._painter: Any = None

    def render(self, state: Tensor) -> Any:
        self._painter = self._painter or gymnasium.make(self.twin, render_mode=self.render_mode)
        self._painter.unwrapped.state = state.numpy(force=True).astype(float)
        self._painter.unwrapped.last_u = None
        return self._painter.unwrapped.render()


class CartPole(_DrawnByGymnasium):
    """Gymnasium's CartPole-v1 in torch: keep a pole upright by pushing its cart left or right.

    The state is the cart's position and velocity, and the pole's angle and angular velocity (Barto,
    Sutton and Anderson 1983). Each step earns 1, for at most 500 steps.
    """

    twin, max_episode_steps = "CartPole-v1", 500
    track, tilt = 2.4, math.radians(12)
    _high = np.array([2 * track, np.inf, 2 * tilt, np.inf])
    observation_spec = BoundedTensorSpec(4, torch.float32, -_high, _high)
    action_spec = BoundedTensorSpec((), torch.int64, 0, 1)

    def reset(self, batch_size: int) -> Tensor:
        return 0.1 * torch.rand(batch_size, 4, device=self.device) - 0.05

    def step(self, state: Tensor, action: Tensor) -> Transition:
        gravity, mass, pole_mass, half_pole, seconds = 9.8, 1.1, 0.1, 0.5, 0.02
        _, speed, angle, spin = state.unbind(-1)
        sin, cos, lever = angle.sin(), angle.cos(), pole_mass * half_pole / mass
        push = (20.0 * action - 10) / mass + lever * spin.square() * sin
        turning = (gravity * sin - cos * push) / (half_pole * 4 / 3 - lever * cos.square())
        rates = torch.stack([speed, push - lever * turning * cos, spin, turning], -1)
        state = state + seconds * rates
        fell = (state[..., 0].abs() > self.track) | (state[..., 2].abs() > self.tilt)
        return Transition(state, torch.ones_like(speed), fell)


class Pendulum(_DrawnByGymnasium):
    """Gymnasium's Pendulum-v1 in torch: swing a pendulum up with a weak motor, under gravity `g`.

    The observation is the cosine and sine of the angle from upright, and the angular velocity. The
    action is a torque from -2 to 2, and an episode lasts 200 steps.
    """

    twin, max_episode_steps = "Pendulum-v1", 200
    observation_spec = BoundedTensorSpec(3, torch.float32, [-1, -1, -8], [1, 1, 8])
    action_spec = BoundedTensorSpec(1, torch.float32, -2, 2)

    def __init__(self, g: float = 10.0, render_mode: str | None = "rgb_array") -> None:
        super().__init__(render_mode)
        self.g = g

    def reset(self, batch_size: int) -> Tensor:
        angle, spin = 2 * torch.rand(2, batch_size, device=self.device) - 1
        return torch.stack([math.pi * angle, spin], -1)

    def step(self, state: Tensor, action: Tensor) -> Transition:
        (angle, spin), torque, seconds = state.unbind(-1), action[..., 0], 0.05
        angle = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = angle.square() + 0.1 * spin.square() + 0.001 * torque.square()
        spin = (spin + seconds * (1.5 * self.g * angle.sin() + 3 * torque)).clamp(-8, 8)
        state = torch.stack([angle + seconds * spin, spin], -1)
        return Transition(state, -cost, torch.zeros_like(cost, dtype=torch.bool))

    def observe(self, state: Tensor) -> Tensor:
        angle, spin = state.unbind(-1)
        return torch.stack([angle.cos(), angle.sin(), spin], -1)

    def state_from(self, observation: Tensor) -> Tensor:
        cos, sin, spin = observation.unbind(-1)
        return torch.stack([torch.atan2(sin, cos), spin], -1)
