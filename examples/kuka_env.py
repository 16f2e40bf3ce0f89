"""The grasping benchmark of Quillen et al. (2018), as a Gymnasium environment. It needs no display.

The arm, the tray and the 1,000 objects are those in pybullet's wheel: pip install "alfcore[kuka]".
"""

from pathlib import Path
from typing import Any, ClassVar

import gymnasium
import numpy as np
import pybullet
import pybullet_data
import torch
from gymnasium import spaces
from pybullet_utils.bullet_client import BulletClient
from torch.nn.functional import avg_pool2d, grid_sample

MAX_STEPS, OBJECTS, PIXELS = 15, 5, 48
POOLS = {"train": [n for n in range(1000) if n % 10], "test": list(range(0, 1000, 10))}
"""The numbers of the objects in each pool."""

ASSETS = Path(pybullet_data.getDataPath())
STRIDE = np.array([0.06, 0.06, 0.06, 0.25])  # of one step: metres along x, y and z, and radians
START, LOWEST, HIGHEST = [0.537, 0, 0.5, 0], [0.5, -0.17, 0, -np.pi], [0.65, 0.22, 0.5, np.pi]
GRASP_HEIGHT, LIFTED, TRAY_HEIGHT = 0.1, 0.2, -0.19  # metres; the first is that of the wrist
REACH = 0.35  # metres from the wrist, beyond which it holds nothing
OPEN = 0.3  # radians between a finger and the axis of the gripper

WRIST, ARM = 6, range(7)
MOTOR = {"force": 200, "positionGain": 0.3, "maxVelocity": 1}
GRIPPER = {"turn": 7, "left": 8, "left tip": 10, "right": 11, "right tip": 13}
GRIPPER_FORCES = 200, 2, 2, 2.5, 2
REST = 0.0064, 0.4132, -0.0114, -1.5893, 0.0054, 1.1377, -0.0065, 0, -OPEN, 0, 0, OPEN, 0, 0
TICKS_PER_SECOND, SOLVER_ITERATIONS = 120, 30
EPISODES_IN_A_SCENE = 100  # pybullet keeps the memory of a removed object until it starts afresh


def camera(target: list, distance: float, yaw: float, pitch: float, degrees: float) -> tuple:
    """The matrices of its view and its projection."""
    view = pybullet.computeViewMatrixFromYawPitchRoll(target, distance, yaw, pitch, 0, 2)
    return view, pybullet.computeProjectionMatrixFOV(degrees, 1, 0.01, 10)


SHOULDER = camera([0.23, 0.2, 0.54], 1, yaw=245, pitch=-56, degrees=20)
SPECTATOR = camera([0.55, 0, 0.05], 1, yaw=70, pitch=-35, degrees=45)


class Kuka(gymnasium.Env):
    """The action moves the gripper and turns it. Low over the tray, it closes and lifts.

    That ends the episode, and pays 1 if an object comes up. The camera is over the arm's shoulder.
    """

    metadata: ClassVar = {"render_modes": ["rgb_array"], "render_fps": 5}
    observation_space = spaces.Dict(
        image=spaces.Box(0, 255, (PIXELS, PIXELS, 3), np.uint8),
        gripper=spaces.Box(-np.pi, np.pi, (4,)),  # where it has been told to be, and its turn
    )
    action_space = spaces.Box(-1, 1, (4,))

    def __init__(self, pool: str = "train", render_mode: str | None = None) -> None:
        self.numbers, self.render_mode = POOLS[pool], render_mode
        self.world, self.episodes = BulletClient(pybullet.DIRECT), 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        super().reset(seed=seed)  # all chance comes from self.np_random
        if self.episodes % EPISODES_IN_A_SCENE == 0:
            self.build_scene()
        self.episodes += 1
        for body in self.objects:
            self.world.removeBody(body)
        for joint, angle in enumerate(REST):
            self.world.resetJointState(self.arm, joint, angle, 0)
        numbers = self.np_random.choice(self.numbers, OBJECTS)
        self.objects = [self.drop(number, rank) for rank, number in enumerate(numbers)]
        self.goal, self.steps = np.array(START), 0
        self.move(seconds=0.5)  # in which the objects come to rest
        return self.observe(), {}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.steps += 1
        self.goal = np.clip(self.goal + STRIDE * action, LOWEST, HIGHEST)
        self.move(seconds=1 / 6)
        is_down = self.world.getLinkState(self.arm, WRIST)[0][2] <= GRASP_HEIGHT
        success = is_down and self.close_and_lift()
        terminated = is_down or self.steps == MAX_STEPS
        return self.observe(), float(success), terminated, False, {"is_success": success}

    def render(self) -> np.ndarray:
        return self.photograph(SPECTATOR, 240)

    def close(self) -> None:
        if self.world.isConnected():
            self.world.disconnect()

    def build_scene(self) -> None:
        world = self.world
        world.resetSimulation()
        world.setGravity(0, 0, -10)
        world.setTimeStep(1 / TICKS_PER_SECOND)
        world.setPhysicsEngineParameter(
            numSolverIterations=SOLVER_ITERATIONS, deterministicOverlappingPairs=True
        )
        world.loadURDF(str(ASSETS / "table/table.urdf"), [0.5, 0, -0.82])
        world.loadURDF(str(ASSETS / "tray/tray.urdf"), [0.64, 0.075, TRAY_HEIGHT], [0, 0, 1, 0])
        [self.arm] = world.loadSDF(str(ASSETS / "kuka_iiwa/kuka_with_gripper2.sdf"))
        world.resetBasePositionAndOrientation(self.arm, [-0.1, 0, 0.07], [0, 0, 0, 1])
        self.objects: list[int] = []

    def drop(self, number: int, rank: int) -> int:
        """Each object starts above the one before, so that none starts inside another."""
        x, y, turn = self.np_random.uniform([0.4, -0.15, 0.5 * np.pi], [0.7, 0.15, 0.8 * np.pi])
        file = ASSETS / f"random_urdfs/{number:03}/{number:03}.urdf"
        place = x, y, TRAY_HEIGHT + 0.06 * (rank + 1)
        return self.world.loadURDF(str(file), place, pybullet.getQuaternionFromEuler([0, 0, turn]))

    def close_and_lift(self) -> bool:
        for opening in np.linspace(OPEN, 0, 5)[1:]:
            self.move(seconds=0.1, opening=opening)
        for height in np.linspace(self.goal[2], HIGHEST[2] + 0.05, 11)[1:]:
            self.goal[2] = height
            self.move(seconds=0.1, opening=0)
            highest = max(self.world.getBasePositionAndOrientation(x)[0][2] for x in self.objects)
            if highest < height - REACH:
                break  # the fingers are empty
        return highest > LIFTED

    def move(self, seconds: float, opening: float = OPEN) -> None:
        """Drive the motors towards the goal, with the gripper pointing down."""
        world, position_control = self.world, pybullet.POSITION_CONTROL
        down = pybullet.getQuaternionFromEuler([0, -np.pi, 0])
        angles = world.calculateInverseKinematics(self.arm, WRIST, self.goal[:3], down)
        for joint in ARM:
            world.setJointMotorControl2(self.arm, joint, position_control, angles[joint], **MOTOR)
        targets = self.goal[3], -opening, 0, opening, 0
        world.setJointMotorControlArray(
            self.arm, list(GRIPPER.values()), position_control, targets, forces=GRIPPER_FORCES
        )
        for _ in range(round(seconds * TICKS_PER_SECOND)):
            world.stepSimulation()

    def observe(self) -> dict:
        return {"image": self.photograph(SHOULDER, PIXELS), "gripper": self.goal.astype(np.float32)}

    def photograph(self, matrices: tuple, pixels: int) -> np.ndarray:
        flags = pybullet.ER_NO_SEGMENTATION_MASK
        colours = self.world.getCameraImage(pixels, pixels, *matrices, flags=flags)[2]
        return np.array(colours, np.uint8).reshape(pixels, pixels, 4)[..., :3]


class UnderTheGripper(gymnasium.ObservationWrapper):
    """Crops the image to the tray under the gripper, and keeps only how colourful each pixel is.

    Given the whole image, a network learns each of 10,000 tries by heart, by its objects' colours
    and places, long before it learns that an object has to be between the fingers.
    """

    side, metres, height = 13, 0.3, -0.15

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        view = spaces.Box(0, 255, (self.side, self.side), np.uint8)
        self.observation_space = spaces.Dict(view=view, gripper=env.observation_space["gripper"])
        across = torch.linspace(-self.metres / 2, self.metres / 2, self.side)
        self.patch = torch.cartesian_prod(
            across, across, torch.tensor([self.height]), torch.ones(1)
        )
        self.to_image = torch.matmul(*torch.tensor(SHOULDER).view(2, 4, 4))

    def observation(self, observation: dict) -> dict:
        image, (x, y, _, _) = torch.tensor(observation["image"]).float(), observation["gripper"]
        colourful = (5 * (image.amax(-1) - image.amin(-1))).clamp_max(255)  # the tray is grey
        right, up, _, depth = ((self.patch + torch.tensor([x, y, 0, 0])) @ self.to_image).T
        places = torch.stack([right / depth, -up / depth], -1).view(1, self.side, self.side, 2)
        view = grid_sample(avg_pool2d(colourful[None, None], 2, 1), places, align_corners=False)
        return {"view": view[0, 0].byte().numpy(), "gripper": observation["gripper"]}
