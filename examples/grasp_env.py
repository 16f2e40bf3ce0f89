"""A gripper over a few objects, in MuJoCo, as a Gymnasium environment. It needs no display."""

from typing import Any

import gymnasium
import mujoco
import numpy as np
from gymnasium import spaces

MAX_STEPS, OBJECTS, PIXELS = 15, 2, 24
POOLS = {"train": range(900), "test": range(900, 1000)}
"""The numbers of the objects in each pool. A number decides an object's shape and size."""

STRIDE = np.array([0.03, 0.03, 0.03, 0.5])  # of one step: metres along x, y and z, and radians
REACH, START_HEIGHT, LIFTED, VIEW, TALLEST = 0.15, 0.1, 0.1, 0.12, 0.05  # metres

SCENE = """
<mujoco>
  <option timestep="0.005" integrator="implicitfast" cone="elliptic" impratio="10"/>
  <default>
    <geom condim="4" friction="1 0.02 0.001"/>
    <default class="gripper">
      <geom type="box" size="0.004 0.01 0.03" mass="0.05" group="1"/>
      <joint type="slide" armature="0.1"/>
      <position kp="4000" dampratio="1" forcerange="-30 30"/>
    </default>
  </default>
  <worldbody>
    <geom type="plane" size="1 1 1"/>
    <body name="hand" pos="0 0 0.032" childclass="gripper" gravcomp="1">
      <joint name="x" axis="1 0 0"/> <joint name="y" axis="0 1 0"/> <joint name="z" axis="0 0 1"/>
      <joint name="turn" type="hinge" axis="0 0 1" armature="0.01"/>
      <geom pos="0 0 0.04" size="0.045 0.01 0.005"/>
      <body pos="-0.04 0 0" gravcomp="1"> <joint name="left" axis="1 0 0"/> <geom/> </body>
      <body pos="0.04 0 0" gravcomp="1"> <joint name="right" axis="-1 0 0"/> <geom/> </body>
    </body>
    {objects}
  </worldbody>
  <equality> <joint joint1="left" joint2="right"/> </equality>
  <actuator>
    <position class="gripper" joint="x"/> <position class="gripper" joint="y"/>
    <position class="gripper" joint="z" forcerange="-10 30"/>
    <position class="gripper" joint="turn" kp="100"/>
    <position class="gripper" joint="left" kp="300" forcerange="-5 5"/>
  </actuator>
</mujoco>
"""


def make_object(number: int, x: float, y: float, degrees: float) -> str:
    random = np.random.default_rng(number)
    length, width, height = random.uniform([0.015, 0.008, 0.008], [0.045, 0.018, 0.018])
    shape = random.choice(
        [
            f'type="box" size="{length} {width} {height}"',
            f'type="ellipsoid" size="{length} {width} {height}"',
            f'type="cylinder" size="{width} {height}"',
            f'type="capsule" size="{height} {0.7 * length}" euler="0 90 0"',
        ]
    )
    place = f'pos="{x} {y} {height}" euler="0 0 {degrees}"'
    return f'<body {place}> <freejoint/> <geom {shape} condim="6"/> </body>'


class Grasping(gymnasium.Env):
    """The action moves and turns the gripper, in its own frame. At the floor it closes and lifts.

    That ends the episode, and pays 1 if an object comes up. The camera looks down from the wrist.
    """

    observation_space = spaces.Dict(
        heights=spaces.Box(0, 255, (PIXELS, PIXELS), np.uint8),
        altitude=spaces.Box(0, 1, ()),
        steps=spaces.Box(0, MAX_STEPS, ()),
    )
    action_space = spaces.Box(-1, 1, (4,))

    def __init__(self, pool: str = "train") -> None:
        self.numbers = POOLS[pool]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)  # all chance comes from self.np_random
        random, objects = self.np_random, []
        first = random.uniform(0, 2 * np.pi)
        for index in range(OBJECTS):  # around the middle, so that they do not overlap
            angle, radius = first + 2 * np.pi * index / OBJECTS, random.uniform(0.045, 0.08)
            place = radius * np.cos(angle), radius * np.sin(angle), random.uniform(0, 180)
            objects.append(make_object(random.choice(self.numbers), *place))
        self.model = mujoco.MjModel.from_xml_string(SCENE.format(objects="\n".join(objects)))
        self.data, self.steps = mujoco.MjData(self.model), 0
        self.data.qpos[:4] = self.data.ctrl[:4] = *random.uniform(-0.06, 0.06, 2), START_HEIGHT, 0
        mujoco.mj_forward(self.model, self.data)
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.steps += 1
        goal, move = self.data.ctrl, STRIDE * action
        goal[:2] = np.clip(goal[:2] + self.rotation() @ move[:2], -REACH, REACH)
        goal[2:4] = np.clip(goal[2] + move[2], 0, START_HEIGHT), goal[3] + move[3]
        mujoco.mj_step(self.model, self.data, 16)
        is_down = bool(goal[2] == 0)
        success = is_down and self.close_and_lift()
        # The observation shows the steps, so running out of them is a termination.
        terminated = is_down or self.steps == MAX_STEPS
        return self.observe(), float(success), terminated, False, {"is_success": success}

    def close_and_lift(self) -> bool:
        self.data.ctrl[4] = 0.04
        mujoco.mj_step(self.model, self.data, 40)
        for height in np.linspace(0.015, 1.5 * LIFTED, 10):
            self.data.ctrl[2] = height
            mujoco.mj_step(self.model, self.data, 8)
        return bool((self.data.xpos[-OBJECTS:, 2] > LIFTED).any())

    def observe(self) -> dict:
        altitude = np.clip(self.data.qpos[2] / START_HEIGHT, 0, 1)
        return {
            "heights": (255 * np.clip(self.heights() / TALLEST, 0, 1)).astype(np.uint8),
            "altitude": np.array(altitude, np.float32),
            "steps": np.array(self.steps, np.float32),
        }

    def heights(self) -> np.ndarray:
        """What rays from a metre above the gripper hit, passing through the gripper itself."""
        across = np.linspace(-VIEW, VIEW, PIXELS)
        ground = np.stack(np.meshgrid(across, across), -1).reshape(-1, 2) @ self.rotation().T
        rays, count = np.pad(ground, ((0, 0), (0, 1)), constant_values=-1), PIXELS**2
        eye, groups = np.array([*self.data.qpos[:2], 1]), np.array([1, 0, 0, 0, 0, 0], np.uint8)
        hit, distance = np.zeros(count, np.int32), np.zeros(count)
        scene = self.model, self.data, eye, rays.ravel(), groups, True, -1
        mujoco.mj_multiRay(*scene, hit, distance, None, count, 2.0)
        return 1 - distance.reshape(PIXELS, PIXELS)

    def rotation(self) -> np.ndarray:
        cos, sin = np.cos(self.data.ctrl[3]), np.sin(self.data.ctrl[3])
        return np.array([[cos, -sin], [sin, cos]])
