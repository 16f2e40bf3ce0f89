"""Running the command, or Python, in another process."""

import subprocess
import sys
import time
from pathlib import Path

from alfcore import load_run

ROOT = Path(__file__).parents[1]
TORCHRUN = [
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]
SMALL = "--num-envs 2 --unroll-length 8 --epochs 2 --batch-size 8 --hidden-sizes 8 --memory-size 8"


def start(*arguments, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)], **pipes | {"cwd": ROOT} | options
    )


def finish(process, status=0):
    """Its standard output and error."""
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert process.returncode == status, err
    return out, err


def command(text, status=0):
    return finish(start("-m", "alfcore", *text.split()), status)


def wait_for(condition, *processes):
    deadline = time.monotonic() + 300
    while not condition():
        assert all(process.poll() is None for process in processes), finish(processes[0])
        assert time.monotonic() < deadline
        time.sleep(0.005)


def has_records(run_dir):
    return lambda: (path := Path(run_dir, "metrics.jsonl")).exists() and path.stat().st_size


def weights(run_dir, **options):
    return load_run(run_dir, **options).contents["state"]["weights"]
