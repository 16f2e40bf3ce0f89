import re
import shutil
import subprocess

import pytest

import alfcore
from tests.toys import trained


@pytest.fixture(autouse=True)
def _local_and_silent(monkeypatch, tmp_path):
    settings = {"MLFLOW_DISABLE_TELEMETRY": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
    settings |= {"MLFLOW_TRACKING_URI": (tmp_path / "store").as_uri(), "DO_NOT_TRACK": "true"}
    settings |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
    settings |= dict.fromkeys(
        ["WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"], str(tmp_path)
    )
    for name, value in settings.items():
        monkeypatch.setenv(name, value)


def test_mlflow_gets_the_config_and_a_resumed_runs_metrics_in_one_run(tmp_path):
    import mlflow

    trained(run_dir=tmp_path / "run", trackers=["mlflow"], steps=32, log_every=16)
    with pytest.warns(alfcore.training.ResumeWarning):
        history = alfcore.resume(tmp_path / "run", 64).history
    client = mlflow.MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("alfcore").experiment_id])
    assert (run.data.params["options.epochs"], run.info.status) == ("2", "FINISHED")
    logged = client.get_metric_history(run.info.run_id, "train/entropy")
    assert [(x.step, x.value) for x in logged] == [
        (x["steps"], x["train/entropy"]) for x in history
    ]


def test_wandb_gets_them_under_one_id(tmp_path):
    import wandb

    trained(run_dir=tmp_path / "run", trackers=["wandb"], steps=32, log_every=16)
    with pytest.warns(alfcore.training.ResumeWarning):
        alfcore.resume(tmp_path / "run", 64)
    wandb.teardown()
    logs = list((tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {
        f"run-{(tmp_path / 'run' / 'wandb-run-id').read_text()}.wandb"
    }
    assert all(text in logs[-1].read_bytes() for text in (b"options.epochs", b"train/entropy"))


@pytest.mark.parametrize("method", ["create_run", "log_batch", "set_terminated"])
def test_a_tracker_that_fails_stops_no_run(method, tmp_path, monkeypatch):
    import mlflow

    def fail(*_, **__):
        raise RuntimeError("The server is gone.")

    monkeypatch.setattr(mlflow.MlflowClient, method, fail)
    with pytest.warns(UserWarning, match="Cannot write to MLflow.*server is gone") as warned:
        assert trained(run_dir=tmp_path / "run", trackers=["mlflow"], log_every=16).is_done
    assert sum("MLflow" in str(each.message) for each in warned) == 1


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_run_records_its_commit_and_keeps_it_when_resumed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git = "git -c user.name=test -c user.email=test@example.com -c commit.gpgsign=false"
    for command in ("init -q", "commit -q --allow-empty -m first"):
        subprocess.run(f"{git} {command}".split(), check=True)
    trained(run_dir="run", steps=16)
    first = subprocess.check_output(["git", "rev-parse", "HEAD"], text=True).strip()
    subprocess.run(f"{git} commit -q --allow-empty -m second".split(), check=True)
    with pytest.warns(alfcore.training.ResumeWarning) as warned:
        alfcore.resume("run", 32)
    assert not re.search("origin", str(warned[0].message))
    assert alfcore.load_run("run").config["origin"]["commit"] == first
