"""From launch to a return of 450 on cheetah-run: python -m benchmarks.race

Each contender is a process with its default options and an empty cache, and holds each action for
two steps. It has arrived once its last three training episodes have a mean of 450. A peer is
stopped once it has taken three times as long as `auto`.
"""

import statistics
import tempfile

import tyro

from benchmarks.startup import launch

LEAD = 3
_WATCH = """
import sys, time
who, seed, limit = sys.argv[1], int(sys.argv[2]), float(sys.argv[3])
deadline, returns, task = time.time() + limit, [], "shimmy:dm_control/cheetah-run-v0"
latest = lambda: sum(returns[-3:]) / 3
def is_over(ended):
    returns.extend(ended)
    return latest() >= 450 or time.time() > deadline
"""
_OURS = """
import alfcore
env = alfcore.make_env(task, seed=100 * seed, action_repeat=2)
def watch(run):
    if is_over([episode.total_reward for episode in run.collector.episodes]):
        run.stop()
agent = alfcore.auto(env, 50_000, seed=100 * seed)
alfcore.train(agent, env, 50_000, seed=100 * seed, progress=False, log_every=1, callbacks=[watch])
"""
_THEIRS = """
import gymnasium, importlib
from gymnasium.wrappers import FlattenObservation, RepeatAction
package, kind = who.split(".")
env = RepeatAction(FlattenObservation(gymnasium.make(task)), 2)
model = getattr(importlib.import_module(package), kind)("MlpPolicy", env, seed=seed)
ended = lambda variables: [info["episode"]["r"] for info in variables["infos"] if "episode" in info]
model.learn(10**7, lambda variables, _: not is_over(ended(variables)))
"""
_REPORT = "print(time.time(), latest(), 500 * len(returns))"
PEERS = "stable_baselines3.SAC", "sbx.SAC", "sbx.CrossQ"


def race(who: str, seed: int, limit: float) -> float:
    """The seconds until it has arrived, or infinity."""
    code = _WATCH + (_OURS if who == "auto" else _THEIRS) + _REPORT
    with tempfile.TemporaryDirectory() as cache:
        start, words = launch(code, who, seed, limit, temporary=cache)
    end, latest, steps = map(float, words[-3:])
    print(f"{who}, seed {seed}: {latest:.0f} after {steps:,.0f} steps and {end - start:.0f} s")
    return end - start if latest >= 450 else float("inf")


def main(peers: tuple[str, ...] = PEERS, /, our_seconds: float | None = None) -> None:
    """Launch and time.

    Args:
        peers: Which peers to run.
        our_seconds: The median time of `auto`, if that has been measured already.
    """
    ours = our_seconds or statistics.median(race("auto", seed, float("inf")) for seed in range(3))
    for peer in peers:
        race(peer, 0, LEAD * ours)


if __name__ == "__main__":
    tyro.cli(main)
