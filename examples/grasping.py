"""Five methods learn to grasp from a log of random tries, as in Quillen et al. (2018).

python -m examples.grasping                          a toy, which needs mujoco
python -m examples.grasping --task kuka --workers 2  the paper's benchmark, which needs pybullet
"""

import statistics
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import imageio
import matplotlib.figure
import torch
import tyro
from torch import Tensor, nn

import alfcore
from alfcore import AlgStep, TimeStep
from alfcore.algorithms import (
    DDPG,
    Algorithm,
    CorrectedMonteCarloQ,
    MonteCarloQ,
    QTOpt,
    SupervisedQ,
)
from alfcore.data import Dataset
from alfcore.environments import AlfEnvironment
from alfcore.networks import MLP
from alfcore.options import options_of
from alfcore.specs import TensorSpec
from alfcore.updates import LinearSchedule

ROWS, TEST_SEED = 8, 1_000_000
METHODS = QTOpt, MonteCarloQ, CorrectedMonteCarloQ, SupervisedQ, DDPG
OPTIONS = {
    "gamma": 0.9,
    "hidden_sizes": (128, 64),
    "batch_size": 128,
    "updates_per_step": 1.0,
    "epsilon": 0.1,
    "target_optimizer": "random",  # as in the paper. A thorough search finds the critic's errors
    "correction": LinearSchedule(0.0, 0.5),  # at 1, those errors add up along an episode
    "critic_backbone": MLP(norm="layer"),  # without it, DDPG's actor sticks in a corner
    "interleave": True,
}
"""Each method takes those that it has."""


class SometimesDown(Algorithm):
    """The toy's logging policy: uniform actions, which go down more often than up."""

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        x, y, z, turn = self.action_spec.sample(time_step.discount.shape).unbind(-1)
        return AlgStep(torch.stack([x, y, 0.6 * z - 0.4, turn], -1))


class MostlyDown(Algorithm):
    """The paper's logging policy: uniform actions, of which nine in ten go down at full speed."""

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        x, y, z, turn = self.action_spec.sample(time_step.discount.shape).unbind(-1)
        z = torch.where(torch.rand_like(z) < 0.9, -1.0, z)
        return AlgStep(torch.stack([x, y, z, turn], -1))


class Patches(nn.Module):
    """A CNN for the toy. Its kernels do not overlap, so each layer is one cheap matrix product."""

    def __init__(self, _: TensorSpec) -> None:
        super().__init__()
        self.sides, self.layers = (3, 2), nn.ModuleList([nn.Linear(9, 16), nn.Linear(4 * 16, 16)])

    def forward(self, images: Tensor) -> Tensor:
        """From `[N, 24, 24]` to `[N, 256]`."""
        cells = images[..., None]
        for side, layer in zip(self.sides, self.layers, strict=True):
            patches = cells.unflatten(2, (-1, side)).unflatten(1, (-1, side)).transpose(2, 3)
            cells = layer(patches.flatten(3)).relu()
        return cells.flatten(1)


class Task(NamedTuple):
    env: str
    logger: type[Algorithm]
    env_options: dict[str, Any]
    options: dict[str, Any]


TASKS = {
    "toy": Task(
        "examples.grasp_env:Grasping", SometimesDown, {}, {"encoders": {"heights": Patches}}
    ),
    "kuka": Task(
        "examples.kuka_env:Kuka",
        MostlyDown,
        {"step_index": True, "wrappers": ["examples.kuka_env:UnderTheGripper"]},
        # Success is mostly luck here, which the weight decay keeps a critic from explaining.
        {"gamma": 0.8, "batch_size": 512, "optimizer": partial(torch.optim.AdamW, weight_decay=1)},
    ),
}


def make(task: Task, pool: str, seed: int, workers: int) -> AlfEnvironment:
    options = {"workers": workers, "env_kwargs": {"pool": pool}, **task.env_options}
    return alfcore.make_env(task.env, ROWS, seed, **options)


def log_of(task: Task, episodes: int, seed: int, workers: int, path: Path | None) -> Dataset:
    """The logging policy's tries. A log that is in `path` already is not made again."""
    if path and path.exists():
        return Dataset.load(path)
    with make(task, "train", seed, workers) as env:
        logger = task.logger(env.observation_spec(), env.action_spec())
        return alfcore.record(logger, env, episodes, out=path, seed=seed)


def build(method: type[Algorithm], task: Task, log: Dataset, seed: int) -> Algorithm:
    options = {k: v for k, v in (OPTIONS | task.options).items() if k in options_of(method)}
    return method(log.observation_spec, log.action_spec, seed=seed, **options)


def with_own_tries(agent: Algorithm, env: AlfEnvironment, log: Dataset, episodes: int) -> Dataset:
    own = alfcore.record(agent, env, episodes, explore=True)
    return Dataset.from_episodes([*log, *own], log.observation_spec, log.action_spec)


def draw_tries(agent: Algorithm, task: Task, path: Path) -> None:
    arguments, frames = {"pool": "test", "render_mode": "rgb_array"}, []
    with alfcore.make_env(task.env, env_kwargs=arguments, **task.env_options) as env:
        alfcore.evaluate(
            agent, env, 5, seed=TEST_SEED, on_step=lambda _: frames.append(env.render())
        )
    imageio.mimwrite(path, frames, duration=250, loop=0)


def draw_rates(rates: dict[str, float], path: str) -> None:
    figure = matplotlib.figure.Figure((6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="Success on unseen objects", xlim=(0, 1))
    axes.bar_label(axes.barh(list(rates)[::-1], list(rates.values())[::-1]), fmt="{:.0%}")
    figure.savefig(path)


def main(
    episodes: int = 10_000,
    steps: int = 10_000,
    tests: int = 500,
    seed: int = 0,
    out: str = "grasping.png",
    task: Literal["toy", "kuka"] = "toy",
    methods: tuple[str, ...] = tuple(method.__name__ for method in METHODS),
    repeats: int = 1,
    rounds: int = 0,
    workers: int = 0,
    log: Path | None = None,
    gif: Path | None = None,
) -> None:
    """Log, train and test.

    Args:
        episodes: Random tries in the log.
        steps: Updates of each method.
        tests: Tries of each method, on objects that are not in the log.
        seed: Of the log and of the first training.
        out: The picture of the results.
        task: Which gripper.
        methods: Which methods to train.
        repeats: How many times each is trained on the one log, with successive seeds.
        rounds: On-policy rounds after that. Each adds a tenth as many of the method's own tries
            to its log, and a tenth as many updates.
        workers: Processes for the environments.
        log: A directory that keeps the log for the next call.
        gif: Draw some tries of the best method in this file. It needs the task kuka.
    """
    known, setting = {method.__name__: method for method in METHODS}, TASKS[task]
    if unknown := set(methods) - known.keys():
        raise SystemExit(f"There are no methods {sorted(unknown)}. Choose from {list(known)}.")
    if gif and task != "kuka":
        raise SystemExit("The toy draws no pictures. --gif needs --task kuka.")
    data = log_of(setting, episodes, seed, workers, log)
    print(data)

    def trained(method: type[Algorithm], seed: int) -> Algorithm:
        agent, own, extra = build(method, setting, data, seed), data, max(steps // 10, 1)
        options = {"seed": seed, "progress": False}
        alfcore.train(agent, data=own, steps=steps, **options)
        for number in range(1, rounds + 1):
            with make(setting, "train", 1000 * (seed + 1) + ROWS * number, workers) as env:
                own = with_own_tries(agent, env, own, max(len(data) // 10, 1))
            alfcore.train(agent, data=own, steps=extra, **options)
        return agent

    agents = {"Logging policy": [setting.logger(data.observation_spec, data.action_spec)]}
    rates = {}
    with make(setting, "test", TEST_SEED, workers) as unseen:
        for name in [*agents, *methods]:
            if name in known:
                agents[name] = [trained(known[name], seed + each) for each in range(repeats)]
            results = (alfcore.evaluate(one, unseen, tests, seed=TEST_SEED) for one in agents[name])
            each = [result.mean_return for result in results]
            rates[name] = statistics.mean(each)
            spread = f" ({', '.join(f'{rate:.1%}' for rate in each)})" * (len(each) > 1)
            print(f"{name}: success {rates[name]:.1%}{spread}", flush=True)
    draw_rates(rates, out)
    if gif:
        draw_tries(agents[max(rates, key=rates.__getitem__)][0], setting, gif)


if __name__ == "__main__":
    tyro.cli(main)
