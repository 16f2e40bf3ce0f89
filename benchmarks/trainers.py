"""The contenders of `benchmarks.speed`. Each function builds one, ready to take turns."""

import copy
import importlib
import math
from collections.abc import Callable
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces

import alfcore
from alfcore.algorithms import PPO
from alfcore.training import Collector, Learner, Run

Trainer = Callable[[int], int]
"""Works for about this many more steps, and says how many it took."""

LIKE_THE_PEERS = {"learning_rate": 3e-4, "normalize_observations": False}


def ours(
    kind: type, source: Any, num_envs: int, compile: bool, autocast: bool = False, **options: Any
) -> Trainer:
    env = alfcore.make_env(source, num_envs, seed=0)
    agent = kind(env.observation_spec(), env.action_spec(), **LIKE_THE_PEERS | options)
    learner = Learner(agent, compile=compile, autocast=autocast)
    run = Run(Collector(agent, env, compile=compile), learner, 10**9)

    def advance(steps: int) -> int:
        before = run.steps
        while run.steps < before + steps:
            run.iterate()
        run.record()
        if any(is_compiled != compile for is_compiled in run.compiled.values()):
            raise RuntimeError(f"Part of the run is not compiled: {run.compiled}")
        return run.steps - before

    return advance


def baselines(
    package: str, kind: str, policy: str, source: Any, num_envs: int, **options: Any
) -> Trainer:
    """Stable-Baselines3, or a package with its interface."""
    from stable_baselines3.common.env_util import make_vec_env

    model = getattr(importlib.import_module(package), kind)(
        policy,
        make_vec_env(source, num_envs, seed=0),
        **{"learning_rate": 3e-4, "seed": 0, "device": "cpu"} | copy.deepcopy(options),
    )

    def advance(steps: int) -> int:
        before = model.num_timesteps
        model.learn(steps, reset_num_timesteps=False)
        return model.num_timesteps - before

    return advance


def rejax_ppo(num_envs: int) -> Trainer:
    import jax
    import rejax

    sizes = {"num_envs": num_envs, "num_steps": 128, "num_epochs": 4, "num_minibatches": 4}
    ppo = rejax.PPO.create(env="CartPole-v1", agent_kwargs={"activation": "tanh"}, **sizes)
    state = ppo.init_state(jax.random.PRNGKey(0))
    iterate = jax.jit(lambda n, s: jax.lax.fori_loop(0, n, lambda _, s: ppo.train_iteration(s), s))

    def advance(steps: int) -> int:
        nonlocal state
        iterations = math.ceil(steps / (128 * num_envs))
        state = jax.block_until_ready(iterate(iterations, state))
        return iterations * 128 * num_envs

    return advance


def pong() -> gymnasium.Env:
    """Four grey frames of 84 x 84."""
    env = gymnasium.make("ale_py:ALE/Pong-v5", frameskip=1)
    return gymnasium.wrappers.FrameStackObservation(gymnasium.wrappers.AtariPreprocessing(env), 4)


class ManyLeaves(gymnasium.Env):
    """Costs next to nothing itself, so that collecting from it shows the cost of its leaves."""

    action_space = spaces.Discrete(4)

    def __init__(self, leaves: int = 20) -> None:
        self.observation_space = spaces.Dict(
            {f"leaf{i}": spaces.Box(-1, 1, (4,)) for i in range(leaves)}
        )

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict]:
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict]:
        self._steps += 1
        return self._observe(), 1.0, self._steps == 200, False, {}

    def _observe(self) -> dict[str, np.ndarray]:
        values = self.np_random.random((len(self.observation_space), 4), np.float32)
        return dict(zip(self.observation_space, values, strict=True))


def our_collector(compile: bool) -> Trainer:
    env = alfcore.make_env(ManyLeaves, 8, seed=0)
    plain = {"normalize_observations": False, "normalize_rewards": False}
    agent = PPO(env.observation_spec(), env.action_spec(), **plain)
    collector = Collector(agent, env, compile=compile)
    return lambda steps: sum(int(collector.collect(128).valid.sum()) for _ in range(steps // 1024))


def torchrl_collector(vectorized: bool) -> Trainer:
    from tensordict.nn import TensorDictModule
    from torchrl import collectors, envs, modules

    def wrapped(env: Any) -> Any:
        return envs.GymWrapper(env, categorical_action_encoding=True)

    env = (
        wrapped(gymnasium.vector.SyncVectorEnv([ManyLeaves] * 8, autoreset_mode="SameStep"))
        if vectorized
        else envs.SerialEnv(8, lambda: wrapped(ManyLeaves()))
    )
    layers = modules.MLP(80, 4, num_cells=[64, 64])  # it joins its inputs
    network = TensorDictModule(layers, list(ManyLeaves().observation_space), ["logits"])
    policy = modules.ProbabilisticActor(
        network, ["logits"], distribution_class=torch.distributions.Categorical
    )
    batches = iter(collectors.Collector(env, policy, frames_per_batch=1024, total_frames=-1))
    return lambda steps: sum(next(batches).numel() for _ in range(steps // 1024))


def our_stepping(name: str, workers: int) -> Trainer:
    env = alfcore.make_env(name, 8, seed=0, workers=workers)
    return _stepping(env, torch.from_numpy)


def async_stepping(name: str) -> Trainer:
    return _stepping(gymnasium.make_vec(name, 8, "async"), np.asarray)


def _stepping(env: Any, convert: Callable[[np.ndarray], Any]) -> Trainer:
    """Random actions for 8 of HalfCheetah."""
    env.reset()
    random = np.random.default_rng(0)

    def advance(steps: int) -> int:
        for action in random.uniform(-1, 1, (steps // 8, 8, 6)).astype(np.float32):
            env.step(convert(action))
        return steps // 8 * 8

    return advance
