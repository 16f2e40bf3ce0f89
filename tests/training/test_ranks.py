"""Two ranks on loopback. Run as a script, this file is what each of them does."""

import os
import signal
import socket
import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

import alfcore
from alfcore import nest
from alfcore.algorithms import DQN, PPO, TRPO
from alfcore.specs.distribution_spec import flatten_params, params_packer
from alfcore.storage import files
from alfcore.training import Collector, Learner, ResumeWarning
from alfcore.training.ranks import connect
from alfcore.training.reporting import read_metrics
from examples.cue_task import CueTask
from tests.processes import SMALL, TORCHRUN, finish, has_records, start, wait_for, weights
from tests.toys import assert_close, build, small, small_ppo, stop_at, trained

pytestmark = pytest.mark.slow


def on_two_ranks(job, folder):
    finish(start(*TORCHRUN, "-m", "tests.training.test_ranks", job.__name__, folder))
    return [files.load(folder / f"rank{rank}") for rank in range(2)]


MAKERS = {
    "ppo": partial(small_ppo, sequence_length=2, batch_size=10),
    "trpo": partial(build, TRPO, hidden_sizes=[8], memory_size=8, epochs=1, damping=10),
    "dqn": partial(small, DQN, priorities="proportional", batch_size=16, burn_in=1),
}


def iterations(ranks):
    return {name: one_iteration(ranks, name) for name in MAKERS}


def one_iteration(ranks, name):
    """Learn from the experience of these ranks, whose numbers of valid steps differ."""
    parts = []
    for rank in ranks:
        torch.manual_seed(rank)
        source = "CartPole-v1" if name == "dqn" else CueTask
        env = alfcore.make_env(source, 3, seed=3 * rank, max_episode_steps=2 + 9 * rank)
        agent = MAKERS[name](env, memory="gru", learning_rate=0.01)
        parts.append(Collector(agent, env).collect(8))
    columns = zip(*map(flatten_params, parts), strict=True)
    torch.manual_seed(7)
    metrics = Learner(agent).learn(params_packer(parts[0])(torch.cat(c, 1) for c in columns))
    assert metrics
    return {"weights": agent.state_dict(), "metrics": nest.map_structure(torch.tensor, metrics)}


def update(folder):
    connect(60)
    return iterations([int(os.environ["RANK"])])


def test_their_update_is_one_ranks_on_the_joined_batch(tmp_path):
    first, second = on_two_ranks(update, tmp_path)
    assert_close(first, second)
    assert_close(first, files.loads(files.dumps(iterations([0, 1]))), 1e-4)


def solve(folder):
    env = alfcore.make_env("CartPole-v1", 4, seed=0)
    agent = build(PPO, env, seed=int(os.environ["RANK"]))
    run = alfcore.train(agent, env, 25_000, run_dir=folder / "run", eval_every=25_000)
    seen = env.current_time_step().observation
    return {"weights": agent.state_dict(), "return": run.metrics["eval/return"], "seen": seen}


def test_they_hold_the_same_weights_and_solve_cartpole(tmp_path):
    first, second = on_two_ranks(solve, tmp_path)
    assert_close(first["weights"], second["weights"])
    assert first["return"] == second["return"] >= 475
    assert not torch.equal(first["seen"], second["seen"])
    steps = [record["steps"] for record in read_metrics(tmp_path / "run" / "metrics.jsonl")]
    assert steps == sorted(set(steps))  # one rank has logged
    with pytest.warns(ResumeWarning, match="(?s)ranks was 2, and is 1.*new episodes"):
        alfcore.resume(tmp_path / "run", 26_000, progress=False)


def with_batch_norm(env):
    return small_ppo(env, encoders=lambda spec: nn.BatchNorm1d(spec.numel))


RUN = partial(trained, "CartPole-v1", with_batch_norm, 300, log_every=1, compile=True)


def whole_and_half(folder):
    RUN(run_dir=folder / "parts", callbacks=[stop_at(150)])
    run = RUN()
    return {"weights": run.algorithm.state_dict(), "compiled": list(run.compiled.values())}


def other_half(folder):
    return RUN(run_dir=folder / "parts", resume="auto").algorithm.state_dict()


@pytest.mark.compiles
def test_compiled_they_resume_exactly(tmp_path):
    whole = on_two_ranks(whole_and_half, tmp_path)
    assert whole[0]["compiled"] == [True] * 3
    assert alfcore.load_run(tmp_path / "parts").steps < 200
    for resumed in (*on_two_ranks(other_half, tmp_path), weights(tmp_path / "parts")):
        assert_close(resumed, whole[1]["weights"])


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lost_rank_ends_the_job_with_an_error(number, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1])}
    flags = f"train ppo CartPole-v1 --steps 1e9 --compile false --rank-timeout 4 {SMALL}".split()
    first, second = (
        start(
            "-m",
            "alfcore",
            *flags,
            "--run-dir",
            tmp_path,
            env=os.environ | place | {"WORLD_SIZE": "2", "RANK": rank},
        )
        for rank in "01"
    )
    try:
        wait_for(has_records(tmp_path), first, second)
        second.send_signal(number)
        assert "Rank 0 has lost another rank" in finish(first, 1)[1]
    finally:
        first.kill(), second.kill(), second.communicate()


if __name__ == "__main__":
    result = globals()[sys.argv[1]](Path(sys.argv[2]))
    files.write(Path(sys.argv[2], f"rank{os.environ['RANK']}"), files.dumps(result))
