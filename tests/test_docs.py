"""Every code block of the docs and every example runs, at a small size, and really trains."""

import dataclasses
import itertools
import math
import re
import shlex
import sys
from pathlib import Path

import imageio.v3
import numpy as np
import pytest
from matplotlib.figure import Figure

import alfcore
from alfcore import cli, testing
from alfcore.algorithms import naming
from alfcore.algorithms.base import algorithm
from alfcore.experiments import tuning
from alfcore.options.checking import resolve_options
from alfcore.training.running import loop
from examples import bit_flip, cue_task, grasping, kuka_env, sample_efficiency, scheduling, skills
from examples.grasp_env import Grasping
from tests.processes import ROOT, TORCHRUN, finish, start

pytestmark = pytest.mark.slow

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
MOST_STEPS, WARMUP = 500, 16
SMALL_FLAGS = {
    "--steps": "128",
    "--schedule-steps": "128",
    "--offline-steps": "32",
    "--episodes": "2",
    "--trials": "1",
    "--num-envs": "2",
    "--compile": "false",
}
RESUMED_FLAGS = SMALL_FLAGS | {"--steps": "256", "--schedule-steps": "256"}
# No algorithm that is built in this process gets more than these.
LIMITS = {
    "warmup_steps": WARMUP,
    "batch_size": 64,
    "updates_per_step": 1 / 16,
    "epochs": 2,
    "simulations": 4,
    "eval_simulations": 4,
    "horizon": 2,
}


def small_options(kind, given):
    options = resolve_options(kind, given)
    for option in LIMITS.keys() & options.keys():
        value = options[option]
        options[option] = LIMITS[option] if value is None else min(value, LIMITS[option])
    if "warmup_steps" in options:  # an on-policy rollout stays long enough for episodes to end
        options["unroll_length"] = WARMUP
    if options.get("model") == "ensemble":
        options["model_options"] = {**(options["model_options"] or {}), "max_updates": 5}
    return options


@pytest.fixture(autouse=True)
def learners(monkeypatch, tmp_path):
    """Shrinks all training. It lists the learners of `train`, the command and hand-made loops."""
    made, evaluate = [], alfcore.evaluate
    run_training, learner_class = loop.run_training, alfcore.training.Learner

    def make_learner(*arguments, **options):
        made.append(learner_class(*arguments, **options))
        return made[-1]

    def run_briefly(config):
        brief = dataclasses.replace(config, steps=min(config.steps, MOST_STEPS))
        return run_training(brief, make_learner)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    monkeypatch.setattr(sys, "path", sys.path.copy())  # the command adds its folder
    monkeypatch.setattr(algorithm, "resolve_options", small_options)
    monkeypatch.setattr(tuning, "_FRESH_SEEDS", 1)
    monkeypatch.setattr(loop, "run_training", run_briefly)
    monkeypatch.setattr(alfcore.training, "Learner", make_learner)
    monkeypatch.setattr(
        alfcore, "evaluate", lambda agent, env, episodes=2, **rest: evaluate(agent, env, 2, **rest)
    )
    return made


@pytest.fixture
def figures(monkeypatch):
    """The figures that have been saved, by the names of their files."""
    saved, savefig = {}, Figure.savefig

    def save(figure, path):
        savefig(figure, path)
        saved[str(path)] = figure

    monkeypatch.setattr(Figure, "savefig", save)
    return saved


def assert_trained(learners):
    """Each update of each phase has been made, and each fit. Planning by true rules has neither."""
    for learner in learners:
        kind = type(learner.algorithm).__name__
        for runner in learner.runners:
            assert runner.updates > 0, f"{kind} made no update in its phase {runner.phase.name!r}."
            assert runner.batches >= max(update.every for update in runner.phase.updates), kind
        assert all(fitter.updates > 0 for fitter in learner.fitters), f"{kind} fitted no model."


def shrunk(words):
    if "--seeds" in words:  # each is a process of its own, which `LIMITS` do not reach
        first = words.index("--seeds") + 1
        words[first : first + 5] = ["0"]
    if words[0] == "tune":
        words += ["--eval-episodes", "1", "--eval-every", "128", "--unroll-length", "32"]
    if words[0] == "train":
        words += ["--eval-episodes", "1", *["--steps", "1"] * ("--steps" not in words)]
        words += ["--max-episode-steps", "10"] * ("--seeds" in words)  # so that some end
        words += ["--max-episode-steps", "20"] * (words[1] == "mpc")  # each step is a search
    flags = RESUMED_FLAGS if words[0] == "resume" else SMALL_FLAGS
    return [flags.get(flag, word) for flag, word in itertools.pairwise(["", *words])]


def saved_updates(run_dir):
    state = alfcore.load_run(run_dir).contents["state"]
    return np.array([phase["updates"] for phase in state["learner"]["phases"]])


def run_on_two_ranks(words):
    """`LIMITS` do not reach other processes, so flags shrink these, and the saved run is read."""
    resumes = words[0] == "resume"
    run_dir = words[1] if resumes else words[words.index("--run-dir") + 1]
    before = saved_updates(run_dir) if resumes else 0
    if "--controller" in words:  # few environments, so that each has steps enough for a window
        words += ["--num-envs", "2"]
        words += ["--controller-options", f"warmup_steps={WARMUP}", "updates_per_step=0.0625"]
    finish(start(*TORCHRUN, "-m", "alfcore", *shrunk(words), cwd="."))
    assert min(saved_updates(run_dir) - before) > 0, words


def run_line(line):
    match shlex.split(line, comments=True):
        case []:
            pass
        case ["alfcore", *words, "--help"]:
            with pytest.raises(SystemExit, match="^0$"):
                cli.main([*words, "--help"])
        case ["alfcore", *words]:
            assert cli.main(shrunk(words)) == 0, line
        case ["torchrun", "--standalone", "--nproc-per-node", "2", "-m", "alfcore", *words]:
            run_on_two_ranks(words)
        case ["pytest", name]:  # this test run includes it
            assert (ROOT / "examples" / name).exists()
        case ["make", target]:  # CI has begun with make test; of the rest, run our own command
            recipe = re.search(rf"^{target}:.*\n\t(.*)", (ROOT / "Makefile").read_text(), re.M)[1]
            if target != "test":
                run_line(recipe.removeprefix("$(BIN)/"))
        case _:
            pytest.fail(f"No test runs {line!r}.")


def run_block(language, code, namespace):
    if named := re.match(r"# (\w+\.(py|toml))\n", code):
        Path(named[1]).write_text(code := code[named.end() :])
        assert language == "toml" or code == (ROOT / "examples" / named[1]).read_text()
    elif language == "sh":
        for line in code.replace("\\\n", "").splitlines():
            run_line(line)
    else:
        assert language == "python", code
        exec(compile(code.replace("10_000", str(MOST_STEPS)), "the page", "exec"), namespace)


def name(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_code_runs_and_trains(page, learners):
    namespace = {"__name__": "page"}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M):
        learners.clear()
        run_block(language, code, namespace)
        assert learners or not re.search(r"alfcore\.train\(|Learner\(", code), code
        assert_trained(learners)


@pytest.mark.parametrize("page", PAGES, ids=name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]
    assert page.name == "README.md" or f"({name(page)})" in (ROOT / "README.md").read_text("utf-8")


def test_each_algorithm_has_a_section():
    pages = "algorithms", "search", "agents", "data", "models", "multi-agent"
    text = "\n".join((ROOT / "docs" / f"{page}.md").read_text("utf-8") for page in pages)
    titles = re.findall(r"^##+ (\w+)$", text.lower(), re.M)
    assert set(naming.built_in()) <= set(titles)


def printed_evaluation(capsys):
    pattern = r"mean return (\S+) .* mean length (\S+), success (\d+)%"
    return map(float, re.search(pattern, capsys.readouterr().out).groups())


def test_the_bit_flip_example_reports_a_return_that_fits_its_episodes(learners, capsys):
    bit_flip.main()
    mean_return, length, success = printed_evaluation(capsys)
    assert len(learners) == 1
    assert_trained(learners)
    assert 1 <= length <= 15
    assert mean_return == pytest.approx(success / 100 - length)  # only the goal's step is free


def test_the_cue_example_reports_a_return_that_fits_its_episodes(learners, capsys):
    cue_task.main()
    mean_return, length, success = printed_evaluation(capsys)
    assert len(learners) == 1
    assert_trained(learners)
    assert length == 6
    assert success in (0, 50, 100)
    # Aiming at the middle earns 1/6 on average, and perfect aim 1/2.
    assert -0.5 < mean_return - 0.5 * success / 100 <= 0.5


def test_the_skills_example_draws_a_path_for_each_episode(learners, figures, capsys):
    skills.main()
    assert len(learners) == 1
    assert_trained(learners)
    assert 0 < int(re.search(r"success is (\d+)%", capsys.readouterr().out)[1]) <= 100
    lines = figures["skills.png"].axes[0].lines
    paths = np.array([line.get_xydata() for line in lines])
    assert paths.shape == (100, 41, 2)
    assert not paths[:, 0].any()
    assert 0 < np.abs(np.diff(paths, axis=1)).max() <= 0.05 + 1e-6
    assert len({line.get_color() for line in lines}) == 8


def test_the_grasping_example_draws_the_rates_that_it_reports(learners, figures, capsys):
    grasping.main(episodes=5, steps=1, tests=2)
    assert [type(learner.algorithm) for learner in learners] == list(grasping.METHODS)
    assert_trained(learners)
    printed = re.findall(r"^(.+): success (\S+)%$", capsys.readouterr().out, re.M)
    rates = {method: float(rate) / 100 for method, rate in printed}
    assert list(rates) == ["Logging policy", *(method.__name__ for method in grasping.METHODS)]
    assert all(0 <= rate <= 1 for rate in rates.values())
    [axes] = figures["grasping.png"].axes
    bars = zip(axes.get_yticklabels(), axes.patches, strict=True)
    assert {label.get_text(): bar.get_width() for label, bar in bars} == pytest.approx(rates)


def test_the_sample_efficiency_example_draws_each_methods_return(learners, figures):
    sample_efficiency.main(steps=200)
    assert len(learners) == 3
    assert_trained(learners)
    [axes] = figures["sample_efficiency.png"].axes
    labels = [text.get_text() for text in axes.get_legend().get_texts()]
    assert labels == [f"{method} Pendulum-v1" for method in ("MBPO", "MPC", "SAC")]
    steps, returns = np.concatenate([line.get_xydata() for line in axes.lines]).T
    assert len(set(returns)) == 3
    assert all((steps >= 200) & (steps < 200 + WARMUP))
    assert all((returns > -16.3 * 200) & (returns < 0))  # a step of Pendulum costs up to 16.3


def test_the_scheduling_example_reports_costs_above_the_optimum(learners, capsys):
    scheduling.main(tests=2)
    assert_trained(learners)
    *costs, optimum = map(float, re.findall(r"cost (\S+) with 10", capsys.readouterr().out))
    assert len(costs) == 1 + len(scheduling.RULES)
    assert 0 < optimum <= min(costs)


def test_the_schedules_rewards_and_optimum_agree_with_trying_every_order():
    env, costs = scheduling.Scheduling(5, 5), []
    for order in map(list, itertools.permutations(range(5))):
        jobs, _ = env.reset(seed=0)
        duration, weight, due = jobs[order].T
        costs.append(weight @ np.maximum(duration.cumsum() - due, 0))
        rows = [sum(later < job for later in order[place:]) for place, job in enumerate(order)]
        assert -sum(env.step(row)[1] for row in rows) == pytest.approx(costs[-1], abs=1e-5)
    assert scheduling.least_cost(jobs) == pytest.approx(min(costs), abs=1e-5)


def test_the_gripper_lifts_what_it_is_aimed_at_and_nothing_else():
    testing.check_environment(Grasping)
    env, lifted = Grasping(), {}
    for offset in (0.0, 0.3):
        for seed in range(10):
            env.reset(seed=seed)
            place, axes = env.data.xpos[-1, :2], env.data.xmat[-1]
            across = math.atan2(axes[3], axes[0]) + math.pi / 2
            env.data.qpos[[0, 1, 3]] = env.data.ctrl[[0, 1, 3]] = *(place + offset), across
            rewards = [env.step(np.array([0, 0, -1, 0]))[1] for _ in range(4)]
            lifted[offset] = lifted.get(offset, 0) + sum(rewards)
    assert lifted[0.0] >= 7
    assert lifted[0.3] == 0


def test_the_kuka_example_runs_in_workers_adds_its_own_tries_and_draws_a_gif(learners):
    options = {"methods": ("MonteCarloQ",), "rounds": 1, "workers": 2, "gif": Path("tries.gif")}
    grasping.main(episodes=2, steps=1, tests=1, task="kuka", log=Path("log"), **options)
    assert [len(learner.data) for learner in learners] == [2, 3]
    assert_trained(learners)
    frames = imageio.v3.imread("tries.gif")
    assert frames.shape[1:3] == (240, 240)
    assert (frames[0] != frames[3]).any()


def test_the_kuka_arm_lifts_what_lies_under_it_and_nothing_else():
    assert not set(kuka_env.POOLS["train"]) & set(kuka_env.POOLS["test"])
    env, lifted = kuka_env.Kuka("test"), {}
    for y in (0.0, 0.2):
        for seed in range(4):
            env.reset(seed=seed)
            for other in env.objects[1:]:
                env.world.removeBody(other)
            del env.objects[1:]
            env.world.resetBasePositionAndOrientation(
                env.objects[0], [0.55, y, -0.13], [0, 0, 0, 1]
            )
            results = [env.step(np.array([0, 0, -1, 0]))[1:3] for _ in range(7)]
            assert [ended for _, ended in results] == [False] * 6 + [True]
            lifted[y] = lifted.get(y, 0) + sum(reward for reward, _ in results)
    assert lifted[0.0] >= 3
    assert lifted[0.2] == 0
    assert (env.reset(seed=0)[0]["image"] == kuka_env.Kuka("test").reset(seed=0)[0]["image"]).all()


def test_the_crop_shows_an_object_where_it_lies_from_the_gripper():
    env = kuka_env.UnderTheGripper(world := kuka_env.Kuka())
    env.reset(seed=0)
    for rank, body in enumerate(world.objects):
        place = [0.537 + 0.05, -0.075, -0.15 - rank]  # all but one are out of sight
        world.world.resetBasePositionAndOrientation(body, place, [0, 0, 0, 1])
    view = env.observation(world.observe())["view"][2:, :9]  # the table shows at the edges
    centre = np.argwhere(view > 128).mean(0) + np.array([2, 0])
    assert centre == pytest.approx([6 + 2, 6 - 3], abs=1)  # a cell is 2.5 cm
