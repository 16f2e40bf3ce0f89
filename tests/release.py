"""`python -m tests.release` writes the folder in formats/ of a new format. Run it once, to release.

It makes a small file of each kind that is new or has changed, and records what the code does.
"""

import contextlib
import json
import warnings
from functools import partial
from pathlib import Path

import torch

import alfcore
from alfcore import algorithms, experiments
from alfcore.algorithms import DQN, PPO, QMIX, SAC, Rainbow, SimbaV2
from alfcore.environments import RandomAlfEnvironment
from alfcore.networks import MLP, GraphEncoder, SetEncoder, Spherical
from alfcore.specs import spec_to_json
from alfcore.storage.files import VERSION
from tests import api, recorded
from tests.toys import build, trained

FORMATS = Path(__file__).with_name("formats")
PICK = recorded.Pick.observation_spec, recorded.Pick.action_spec
TINY = {"hidden_sizes": [4], "unroll_length": 8, "batch_size": 8}
REPLAY = TINY | {"warmup_steps": 20, "replay_size": 200, "updates_per_step": 0.25}
SHORT = {"max_episode_steps": 12}
BACKBONES = {"backbone": MLP((4,), norm="layer"), "critic_backbone": Spherical((4,), expansion=2)}
ENCODERS = {"graph": partial(GraphEncoder, size=4, rounds=1), "set": partial(SetEncoder, size=4)}
HELD, DUEL = SHORT | {"action_repeat": 2}, {"env_kwargs": {"agents": 1, "teams": 2}}


def write_run(name, kind, options, env, env_options, **own):
    """It keeps two checkpoints, so that resuming the earlier must lead to the later."""
    folder, make = Path("resumable", name), partial(build, kind, **options)
    run = trained(env, make, 80, env_options, run_dir=folder, checkpoint_every=48, **own)
    (folder / "checkpoints" / "best.safetensors").unlink(missing_ok=True)
    return run


def write_runs():
    parent = write_run("simbav2", SimbaV2, REPLAY | BACKBONES, "Pendulum-v1", HELD).algorithm
    write_run("warm-start", SAC, REPLAY, "Pendulum-v1", HELD, init_from=parent, catch_up_steps=40)
    write_run("rainbow", Rainbow, REPLAY, "CartPole-v1", SHORT | {"step_index": True})
    write_run("qmix", QMIX, REPLAY | {"mixer_size": 2}, "alfcore/Harvest", {})
    write_run("self-play", PPO, TINY | {"self_play": True, "epochs": 1}, "alfcore/Harvest", DUEL)
    write_run("graph", PPO, TINY | {"encoders": ENCODERS, "epochs": 1}, recorded.Pick, SHORT)
    write_run("actors", DQN, REPLAY, "CartPole-v1", SHORT, actors=2)


def write_experiments():
    setting = TINY | SHORT | {"steps": 32, "epochs": 1, "num_envs": 2, "eval_episodes": 2}
    setting |= {"jobs": 1, "compile": False}
    experiments.train_grid(PPO, "CartPole-v1", run_dir="grid", seeds=[0, 1], **setting)
    experiments.tune(PPO, "CartPole-v1", run_dir="study", trials=1, **setting)
    for unneeded in ["*/**/output.log", "**/.*lock", "study/**/*.safetensors", "grid/**/best.*"]:
        for path in list(Path().glob(unneeded)):
            path.unlink()


def write_datasets():
    for name, specs in {"team": recorded.TEAM, "graph": PICK}.items():
        env = RandomAlfEnvironment(*specs, seed=0, max_episode_steps=3)
        data = alfcore.record(PPO(*specs, hidden_sizes=[4]), env, 2, explore=True)
        data.save(f"datasets/{name}")
    Path("specs.json").write_text(spec_to_json((recorded.TEAM, PICK)))


def write_promises():
    earlier = {n for file in FORMATS.glob("*/updates.json") for n in json.loads(file.read_text())}
    new = [name for name in recorded.CASES if name not in earlier]
    updates = {name: recorded.summary(recorded.trained(name)) for name in new}
    Path("updates.json").write_text(json.dumps(updates, indent=0))
    Path("api.txt").write_text("\n".join([*api.promises(), ""]))
    kinds = {n: x for n, x in api.public()[algorithms.__name__].items() if api.is_algorithm(x)}
    public = api.public()[algorithms.__name__].values()
    bases = {n: [b.__name__ for b in x.__mro__[1:] if b in public] for n, x in kinds.items()}
    Path("bases.json").write_text(json.dumps(bases, indent=0))


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", alfcore.training.HealthWarning)
    (folder := FORMATS / str(VERSION)).mkdir()
    with contextlib.chdir(folder):
        write_runs()
        write_experiments()
        write_datasets()
        write_promises()
