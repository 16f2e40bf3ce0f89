"""Actors against RLlib's env runners, on the same work: python -m benchmarks.rllib"""

import time
from functools import partial

import gymnasium
from ray.rllib.algorithms.ppo import PPOConfig
from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig
from ray.tune.registry import register_env

import alfcore
from alfcore.algorithms import PPO
from alfcore.training.distributed.cluster import connected
from benchmarks.actors import Waiting, timed

NUM_ENVS, UNROLL_LENGTH, EPOCHS, MINIBATCH = 8, 128, 4, 256
BATCH = NUM_ENVS * UNROLL_LENGTH


def ours(wrappers: list, actors: int, steps: int) -> float:
    env = alfcore.make_env("CartPole-v1", NUM_ENVS, 0, wrappers=wrappers)
    kind = partial(PPO, unroll_length=UNROLL_LENGTH, epochs=EPOCHS, batch_size=MINIBATCH)
    return timed(kind, env, steps, actors=actors)[0]


def theirs(wrappers: list, actors: int, steps: int) -> float:
    def make(_) -> gymnasium.Env:
        env = gymnasium.make("CartPole-v1")
        for wrap in wrappers:
            env = wrap(env)
        return env

    runners = {"num_env_runners": actors, "num_envs_per_env_runner": NUM_ENVS // actors}
    sizes = {"train_batch_size_per_learner": BATCH, "minibatch_size": MINIBATCH}
    networks = DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False)
    with connected(None):
        register_env("cartpole", make)
        config = PPOConfig().environment("cartpole").rl_module(model_config=networks)
        config = config.env_runners(**runners, num_cpus_per_env_runner=0)
        algorithm, times = config.training(**sizes, num_epochs=EPOCHS).build_algo(), []
        for _ in range(steps // BATCH):
            algorithm.train()
            times.append(time.perf_counter())
        algorithm.stop()
    times = times[len(times) // 3 :]
    return BATCH * (len(times) - 1) / (times[-1] - times[0])


def main() -> None:
    for title, *work in [("10 ms a step", [Waiting], 8, 20_000), ("no wait", [], 2, 100_000)]:
        mine, other = ours(*work), theirs(*work)
        print(f"{title}: {mine:,.0f} steps a second, RLlib {other:,.0f}: {mine / other:.2f}x")


if __name__ == "__main__":
    main()
