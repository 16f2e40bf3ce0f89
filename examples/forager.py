import gymnasium
import numpy as np
from gymnasium import spaces

BERRIES, REACH, STEPS = 3, 0.4, 30


class Forager(gymnasium.Env):
    """Walk to three berries and pick them. Each pays 1, and each step costs a little."""

    def __init__(self) -> None:
        self.observation_space = spaces.Dict(
            place=spaces.Box(-1, 1, (2,)),
            berries=spaces.Dict(
                offsets=spaces.Box(-2, 2, (BERRIES, 2)), left=spaces.MultiBinary(BERRIES)
            ),
            action_mask=spaces.Dict(pick=spaces.MultiBinary(BERRIES + 1)),
        )
        self.action_space = spaces.Dict(
            walk=spaces.Box(-1, 1, (2,)),
            pick=spaces.Discrete(BERRIES + 1, start=-1),  # -1 picks nothing
        )

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self.place, self.basket, self.time = np.zeros(2), [], 0
        self.berries = self.np_random.uniform(-1, 1, (BERRIES, 2))
        return self.observe(), {}

    def step(self, action: dict) -> tuple[dict, float, bool, bool, dict]:
        picks = bool(action["pick"] >= 0)
        self.basket = self.basket + [int(action["pick"])] * picks
        self.place = np.clip(self.place + 0.3 * action["walk"], -1, 1)
        self.time += 1
        is_done = len(self.basket) == BERRIES
        info = {"basket": self.basket, "picked": 1} if picks else {}
        info |= {"is_success": True} if is_done else {}
        return self.observe(), picks - 0.05, is_done, self.time == STEPS, info

    def observe(self) -> dict:
        left = np.array([berry not in self.basket for berry in range(BERRIES)])
        offsets = (self.berries - self.place) * left[:, None]
        can_pick = left & (np.linalg.norm(offsets, axis=1) < REACH)
        return {
            "place": self.place.astype(np.float32),
            "berries": {"offsets": offsets.astype(np.float32), "left": left.astype(np.int8)},
            "action_mask": {"pick": np.array([True, *can_pick], np.int8)},
        }

    def state_dict(self) -> dict:
        return {name: getattr(self, name) for name in ("place", "berries", "basket", "time")}

    def load_state_dict(self, state: dict) -> None:
        vars(self).update(state)
