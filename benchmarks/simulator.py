"""PPO on a tensor simulator, and collecting beside a bare loop: python -m benchmarks.simulator"""

import statistics
import time
import warnings

import torch

import alfcore
from alfcore.algorithms import PPO
from alfcore.training import Collector
from examples.simulator import Reach

ROWS, LENGTH, TURNS, STEPS = 1024, 24, 9, 300_000


def make(seed=0):
    env = alfcore.make_env(Reach(ROWS, final_obs=False), seed=seed)
    return PPO(env.observation_spec(), env.action_spec(), critic_only=["critic"], seed=seed), env


def bare_loop():
    """The policy and the simulator alone. It stores and checks nothing."""
    agent, env = make()
    first, state = env.reset(), agent.initial_state(ROWS)

    @torch.no_grad()
    def unroll():
        observation = first.observation
        for _ in range(LENGTH):
            action = agent.rollout_step(first._replace(observation=observation), state).output
            observation, *_ = env.simulator.step(action)
        return LENGTH * ROWS

    return unroll


def collecting(compile):
    collector = Collector(*make(), compile=compile)
    return lambda: int(collector.collect(LENGTH).valid.sum())


def rate(unroll):
    """Over several unrolls, so that Python's garbage collections count too."""
    start = time.perf_counter()
    return sum(unroll() for _ in range(30)) / (time.perf_counter() - start)


def speed():
    loops = {"bare loop": bare_loop(), "eager": collecting(False), "compiled": collecting(True)}
    turns = [{name: rate(loop) for name, loop in loops.items()} for _ in range(TURNS + 1)][1:]
    for name in loops:
        share = statistics.median(turn[name] / turn["bare loop"] for turn in turns)
        print(
            f"{name}: {statistics.median(turn[name] for turn in turns):,.0f} steps/s, {share:.0%}"
        )


def learning():
    for seed in range(3):
        agent, env = make(seed)
        before = alfcore.evaluate(agent, env, ROWS, seed=seed)
        alfcore.train(agent, env, STEPS, seed=seed, progress=False)
        print(f"seed {seed}: from {before}\n  to {alfcore.evaluate(agent, env, ROWS, seed=seed)}")


def seconds_to_goal(build, seed):
    """Until 99% of an iteration's episodes reach the goal, with the steps that this took."""
    _, env = make(seed)

    def stop(run):
        if run.metrics.get("episode/success", 0) >= 0.99:
            run.stop()

    start = time.perf_counter()
    run = alfcore.train(build(env, seed), env, STEPS, seed=seed, progress=False, callbacks=[stop])
    return f"{time.perf_counter() - start:.1f} s and {run.steps:,} steps"


def auto_beside_ppo():
    builders = {
        "PPO": lambda _, seed: make(seed)[0],
        "auto": lambda env, seed: alfcore.auto(env, STEPS, seed=seed),
    }
    for seed in range(3):
        for name, build in builders.items():
            print(f"{name}, seed {seed}: {seconds_to_goal(build, seed)}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The simulator gives no final observation")
    speed()
    learning()
    auto_beside_ppo()
