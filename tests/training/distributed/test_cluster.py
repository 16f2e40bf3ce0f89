"""The private Ray, and a cluster of two nodes on this machine."""

import contextlib
import importlib
import ipaddress
import os
import signal
import subprocess

import psutil
import pytest
from ray.cluster_utils import Cluster

import alfcore
from alfcore import experiments
from alfcore.experiments import tuning
from alfcore.training import ActorWarning
from alfcore.training.distributed.cluster import NO_PROBED_RESOURCES, on_loopback_only
from tests.processes import SMALL, command, finish, start, wait_for, weights
from tests.toys import assert_close, build
from tests.training.distributed.worlds import Clock, Counter, count_cuts

pytestmark = pytest.mark.slow


def addresses(processes):
    """The hosts of both ends of their sockets."""
    sockets = (socket for process in processes for socket in process.net_connections())
    hosts = {ipaddress.ip_address(end.ip) for x in sockets for end in (x.laddr, x.raddr) if end}
    return {getattr(host, "ipv4_mapped", None) or host for host in hosts}


def assert_ended(processes):
    _, alive = psutil.wait_procs(processes, timeout=120)  # after a kill, Ray's agents linger
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_a_private_ray_stays_on_loopback_and_leaves_nothing_running(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")
    this, handler, started = psutil.Process(), signal.getsignal(signal.SIGTERM), set()
    earlier = set(this.children(recursive=True))

    def inspect(run):
        started.update(set(this.children(recursive=True)) - earlier)
        hosts = addresses([this, *started])
        assert hosts
        assert all(host.is_loopback for host in hosts)
        commands = [" ".join(process.cmdline()) for process in started]
        assert sum(command.startswith("ray::Actor") for command in commands) == 1
        assert not any(
            "dashboard/dashboard.py" in command.partition(" --")[0] for command in commands
        )
        assert signal.getsignal(signal.SIGTERM).__module__.startswith("alfcore")

    env = alfcore.make_env(Counter, 1)
    settings = {"actors": 1, "run_dir": tmp_path, "progress": False, "callbacks": [inspect]}
    alfcore.train(build(Clock, env), env, 20, **settings)
    assert_ended(started)
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_run_with_actors_outlasts_ctrl_c_and_a_kill(tmp_path):
    flags = f"{SMALL} --actors 2 --steps 1500 --log-every 1 --checkpoint-every 200 --compile false"
    training = f"train ppo CartPole-v1 {flags} --run-dir {tmp_path}"
    command(f"{training}/whole")

    def stop_after(steps, text, send, status):
        process = start("-m", "alfcore", *text.split(), start_new_session=True)
        records = tmp_path / "cut" / "metrics.jsonl"
        wait_for(lambda: records.exists() and records.read_text().count("\n") > steps / 16, process)
        children = psutil.Process(process.pid).children(recursive=True)
        send(process)
        finish(process, status)
        assert_ended(children)

    # A terminal sends Ctrl-C to the whole group of processes.
    stop_after(200, f"{training}/cut", lambda process: os.killpg(process.pid, signal.SIGINT), 130)
    stop_after(700, f"resume {tmp_path}/cut", subprocess.Popen.kill, -signal.SIGKILL)
    command(f"resume {tmp_path}/cut")
    assert_close(weights(tmp_path / "cut"), weights(tmp_path / "whole"))


@pytest.fixture
def two_nodes():
    """The cluster, and the node that is not its head."""
    node = {"num_cpus": 2, "resources": dict(NO_PROBED_RESOURCES), "object_store_memory": 10**8}
    with on_loopback_only(), contextlib.ExitStack() as stack:
        cluster = Cluster(enable_token_auth=False)
        stack.callback(cluster.shutdown)
        cluster.add_node(**node | {"num_cpus": 1}, include_dashboard=False)
        yield cluster, cluster.add_node(**node | {"num_cpus": 1})


@pytest.fixture
def users_module(tmp_path, monkeypatch):
    """The name of an environment in a module that only this process has on its path."""
    name = f"game_{tmp_path.name}"
    source = "from tests.training.distributed.worlds import Counter\nclass Game(Counter): pass\n"
    (tmp_path / f"{name}.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    importlib.import_module(name)
    return f"{name}:Game"


def test_the_users_code_reaches_the_nodes_and_a_run_outlives_one(two_nodes, users_module):
    cluster, second = two_nodes
    env, running = alfcore.make_env(users_module, 2, env_kwargs={"delay": 0.005}), []

    def lose_and_regain_a_node(run):
        running.append(run.metrics["actors/running"])
        if len(running) == 3:
            cluster.remove_node(second, allow_graceful=False)
        if running.count(1) == 10 and running[-1] == 1:
            cluster.add_node(num_cpus=1, resources=dict(NO_PROBED_RESOURCES))
        if 1 in running and running[-3:] == [2, 2, 2]:
            run.stop()

    settings = {"ray_address": cluster.address, "callbacks": [lose_and_regain_a_node]}
    with pytest.warns(ActorWarning, match="Its process or its node is lost"):
        run = alfcore.train(
            build(Clock, env), env, 50_000, actors=2, log_every=1, progress=False, **settings
        )
    assert run.is_stopped
    assert count_cuts(run) == 1


def test_the_runs_of_a_grid_take_place_on_the_cluster(two_nodes, users_module, tmp_path):
    cluster, _ = two_nodes
    settings = {"run_dir": tmp_path / "grid", "ray_address": cluster.address, "progress": False}
    # More jobs than CPUs, of which one must wait for a process that has gone idle.
    outcomes = experiments.train_grid(Clock, users_module, 50, seeds=[0, 1, 2], jobs=3, **settings)
    assert [(each.error, each.steps >= 50) for each in outcomes] == [(None, True)] * 3
    assert cluster.address not in (tmp_path / "grid" / "experiment.json").read_text()


def test_a_study_and_the_actors_of_its_runs_share_the_cluster(two_nodes, tmp_path, monkeypatch):
    """There are two CPUs, so each run and its actor must wait for those of the run before."""
    monkeypatch.setattr(tuning, "_FRESH_SEEDS", 1)
    settings = {"run_dir": tmp_path, "ray_address": two_nodes[0].address, "actors": 1}
    settings |= {"num_envs": 1, "unroll_length": 16, "eval_episodes": 1, "max_episode_steps": 9}
    study = experiments.tune("ppo", "CartPole-v1", 64, trials=1, progress=False, **settings)
    assert [trial.error for trial in study.trials] == [None]
    assert '"actors/running": 1' in (study.trials[0].run_dir / "metrics.jsonl").read_text()
    assert min(study.score, study.default_score) >= 8  # no pole falls sooner
