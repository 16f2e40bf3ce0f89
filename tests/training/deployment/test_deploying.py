import json
import math
import shutil
import sys
from functools import partial

import gymnasium
import imageio.v3 as imageio
import numpy as np
import onnxruntime
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import alfcore
from alfcore import nest
from alfcore.storage import files
from alfcore.training import export, play, plot
from examples.cue_task import CueTask
from tests.processes import finish, start
from tests.toys import Drift, Echo, Reinforce, build, small_ppo, stop_at, trained

LOAD = """
import json, sys, alfcore
policy = alfcore.load_policy(sys.argv[1])
print(json.dumps([int(policy([1000 + x / 10, 1000])) for x in range(-20, 20)]))
assert "tests.toys" not in sys.modules
"""


def test_a_new_process_takes_the_same_actions_without_the_environments_code(tmp_path):
    run = trained(
        partial(Drift, 1000), partial(small_ppo, learning_rate=0.02), 600, run_dir=tmp_path
    )
    policy = alfcore.Policy(run.algorithm)
    expected = [policy([1000 + x / 10, 1000]) for x in range(-20, 20)]
    assert set(expected) == {0, 1}
    assert json.loads(finish(start("-c", LOAD, tmp_path))[0]) == expected


def test_a_policy_takes_only_what_the_actor_reads(tmp_path):
    trained(CueTask, partial(small_ppo, critic_only=["sensors.cue", "clock"]), run_dir=tmp_path)
    policy, (whole, _) = alfcore.load_policy(tmp_path), CueTask().reset(seed=0)
    slim = {"sensors": {"target": whole["sensors"]["target"]}, "action_mask": whole["action_mask"]}
    assert repr(policy(slim)) == repr(policy(whole))
    with pytest.raises(ValueError, match="observation.sensors.target is missing"):
        policy(slim | {"sensors": {}})


def test_a_users_algorithm_loads_only_when_that_is_allowed(tmp_path):
    trained(make=partial(build, Reinforce), run_dir=tmp_path)
    with pytest.raises(ValueError, match=rf"call: load_policy\('{tmp_path}', allow_import=True\)"):
        alfcore.load_policy(tmp_path)
    one, other = (alfcore.load_policy(tmp_path, allow_import=True) for _ in range(2))
    assert [one(np.zeros(4)) for _ in range(20)] == [other(np.zeros(4)) for _ in range(20)]


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("algorithm", {"$import": "planted:Thing"}),
        ("options.activation", {"$import": "alfcore.environments.factory:importlib.import_module"}),
        ("options.activation", {"$import": "alfcore.__main__:main"}),
        ("environment.env", "planted:Thing"),
        ("environment.env", "planted:Unknown-v0"),
        ("environment.wrappers", ["planted:Thing"]),
        ("environment.wrappers", ["gymnasium.wrappers:RecordVideo"]),
        ("environment.env", {"$partial": [{"$import": "gymnasium:make"}, ["planted:A-v0"], {}]}),
        ("environment.env", {"$partial": [{"$import": "alfcore:make_env"}, ["planted:A"], {}]}),
    ],
)
def test_a_file_cannot_have_a_module_imported(path, value, tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text("Thing = 1")
    monkeypatch.syspath_prepend(tmp_path)
    trained(run_dir=tmp_path / "run")
    contents = files.load(latest := tmp_path / "run" / "checkpoints" / "latest.safetensors")
    latest.write_bytes(files.dumps(nest.set_field(contents, f"config.{path}", value)))
    with pytest.raises(ValueError, match="importing that runs its code"):
        alfcore.resume(tmp_path / "run")
    assert "planted" not in sys.modules


def test_an_id_of_another_package_is_saved_with_that_package(tmp_path, monkeypatch):
    (tmp_path / "suite.py").write_text(
        "from tests.toys import *\ngymnasium.register('Mine-v0', 'suite:Drift')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    __import__("suite")
    trained("Mine-v0", run_dir=tmp_path / "run")
    assert alfcore.load_run(tmp_path / "run").env().batch_size == 2
    del gymnasium.registry["Mine-v0"], sys.modules["suite"]
    with pytest.raises(ValueError, match="names 'suite:Mine-v0'"):
        alfcore.load_run(tmp_path / "run").env()
    assert alfcore.load_run(tmp_path / "run", allow_import=True).env().batch_size == 2


def test_an_exported_recurrent_policy_acts_the_same_under_onnxruntime(tmp_path):
    make = partial(small_ppo, memory="lstm", critic_only=["clock"], learning_rate=0.03)
    trained(CueTask, make, 200, run_dir=tmp_path)
    inputs, outputs = export(tmp_path, tmp_path / "policy.onnx")
    assert not [name for name in inputs if "clock" in name or "critic" in name or "return" in name]
    model = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    types = {"tensor(float)": np.float32, "tensor(int64)": np.int64, "tensor(bool)": bool}
    envs, policies = [CueTask(), CueTask()], [alfcore.load_policy(tmp_path) for _ in range(2)]
    observations = [env.reset(seed=seed)[0] for seed, env in enumerate(envs)]
    feed = {
        each.name: np.zeros((2, *each.shape[1:]), types[each.type])
        for each in model.get_inputs()
        if each.name.startswith("state")
    }
    for _ in range(6):
        batch = nest.map_structure(lambda *rows: np.array(rows), *observations)
        feed |= dict(nest.flatten_with_path({"observation": batch}))
        results = dict(zip(outputs, model.run(None, {n: feed[n] for n in inputs}), strict=True))
        feed |= {name.removeprefix("next_"): value for name, value in results.items()}
        for row in range(2):
            action = policies[row](observations[row])
            assert results["action.door"][row] == action["door"]
            assert results["action.aim"][row] == pytest.approx(action["aim"], abs=1e-5)
            observations[row] = envs[row].step(action)[0]


def test_an_export_of_pixels_has_one_input_and_stays_inside_a_float64_space(tmp_path):
    pixels = gymnasium.spaces.Box(0, 255, (8, 8, 3), np.uint8)
    space = gymnasium.spaces.Box(-0.1, 0.1, (2,), np.float64)
    agent = small_ppo(alfcore.make_env(Echo(pixels, space)))
    agent.actor.heads.heads[0].loc.bias.data[0] = 50
    assert export(agent, tmp_path / "p.onnx") == (["observation"], ["action"])
    image = pixels.sample()
    [[action]] = onnxruntime.InferenceSession(tmp_path / "p.onnx").run(
        None, {"observation": image[None]}
    )
    assert space.contains(action)
    assert action == pytest.approx([0.1, alfcore.Policy(agent)(image)[1]], abs=1e-6)
    assert str(tmp_path.home()).encode() + b"/" not in (tmp_path / "p.onnx").read_bytes()


@pytest.mark.parametrize("name", ["CartPole-v1", "alfcore/Pendulum"])
def test_play_writes_a_video_or_draws_in_a_window(name, tmp_path, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    trained(name, run_dir=tmp_path, env_options={"max_episode_steps": 5})
    result = play(tmp_path, video=tmp_path / "out.gif")
    frames = imageio.imread(tmp_path / "out.gif")
    assert 1 < len(frames) <= 6
    assert (frames[0] != frames[-1]).any()
    flips = []
    monkeypatch.setattr("pygame.display.flip", lambda: flips.append(1))
    assert (play(tmp_path), len(flips)) == (result, 6)


def test_runs_that_differ_in_seed_alone_are_one_curve_in_a_band(tmp_path):
    for seed, gamma in [(0, 0.9), (1, 0.9), (2, 0.9), (3, 0.5)]:
        note = [lambda run, seed=seed: run.metrics.update({"$x^$": seed**2 + run.steps})]
        make = partial(small_ppo, seed=seed, gamma=gamma)
        trained(
            "Pendulum-v1",
            make,
            32,
            seed=seed,
            run_dir=tmp_path / str(seed),
            log_every=1,
            callbacks=note,
        )
    with (tmp_path / "0" / "metrics.jsonl").open("a") as file:
        file.write('{"steps": 4')
    runs = sorted(tmp_path.iterdir())
    [axes] = plot(runs, tmp_path / "curves.png", metric="$x^$").axes
    assert [text.get_text() for text in axes.get_legend().get_texts()] == [
        "PPO Pendulum-v1, gamma=0.9 (3 runs)",
        "PPO Pendulum-v1, gamma=0.5",
    ]
    assert axes.lines[0].get_ydata() == pytest.approx([16 + 5 / 3, 32 + 5 / 3])
    assert set(axes.collections[0].get_paths()[0].vertices[:, 1]) == {16, 20, 32, 36}
    twice = shutil.copytree(runs[0], tmp_path / "again")  # the same seeds are no second seed
    assert len(plot([runs[0], twice], metric="steps").axes[0].lines) == 2
    assert imageio.imread(tmp_path / "curves.png").ndim == 3
    assert plot(runs[3:], metric="steps", smooth=2).axes[0].lines[0].get_ydata().tolist() == [
        16,
        24,
    ]
    with pytest.raises(ValueError, match="Did you mean 'train/entropy'"):
        plot(runs, metric="train/entropi")


@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
def test_tensorboard_gets_each_record_once_across_a_resume(tmp_path):
    options = {"log_every": 1, "checkpoint_every": 32, "callbacks": [stop_at(48)]}
    trained("Pendulum-v1", steps=80, run_dir=tmp_path, tensorboard=True, **options)
    history = alfcore.resume(tmp_path, checkpoint="previous").history
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("train/entropy")
    assert [event.step for event in events] == [16, 32, 48, 64, 80]
    assert all(
        map(
            partial(math.isclose, rel_tol=1e-6),
            (e.value for e in events),
            (r["train/entropy"] for r in history),
        )
    )


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install 'alfcore\[tensorboard\]'"):
        trained(run_dir=tmp_path, tensorboard=True)


def normalized_cartpole():
    return gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1"))


def normalized_cartpoles():
    inner = gymnasium.wrappers.vector.NormalizeObservation(gymnasium.make_vec("CartPole-v1", 2))
    return gymnasium.wrappers.vector.ClipReward(inner, -1, 1)


@pytest.mark.parametrize(
    ("source", "workers"),
    [(normalized_cartpole, 0), (normalized_cartpole, 1), (normalized_cartpoles, 0)],
)
def test_training_and_loading_say_that_a_wrappers_statistics_are_lost(source, workers, tmp_path):
    with pytest.warns(UserWarning, match="NormalizeObservation are not part of the policy"):
        trained(source, env_options={"workers": workers}, run_dir=tmp_path)
    with pytest.warns(UserWarning, match="trained behind NormalizeObservation"):
        alfcore.load_policy(tmp_path)
