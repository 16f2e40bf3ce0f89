"""What users type: arguments for environments and wrappers, config files, and huge numbers."""

import pytest

import alfcore
from alfcore.cli import main
from alfcore.cli.config_file import read_config
from alfcore.cli.values import read_pairs, read_wrapper
from alfcore.options import options_of

STACK = "gymnasium.wrappers:FrameStackObservation"
QUICK = "--steps 8 --unroll-length 4 --eval-episodes 1 --max-episode-steps 3 --no-progress"


def train(env, *flags):
    return main(["train", "ppo", env, *QUICK.split(), *map(str, flags)])


def test_values_mean_what_they_say():
    words = "a=FALSE b=TRUE c=(4,4) d=['x'] e=.5 f=none g=4x4 h=1,2 i=[oops"
    values = [False, True, (4, 4), ["x"], 0.5, "none", "4x4", "1,2", "[oops"]
    assert list(read_pairs(words.split()).values()) == values


@pytest.mark.parametrize("in_file", [False, True])
def test_a_wrapper_takes_arguments_and_the_run_builds_it_again(in_file, tmp_path):
    (file := tmp_path / "a.toml").write_text(
        f'wrappers = [{{name = "{STACK}", stack_size = 2, padding_type = "zero"}}]'
    )
    flag = f"{STACK}(stack_size=2, padding_type=zero)"
    flags = ["--config", file] if in_file else ["--wrappers", flag]
    assert train("Pendulum-v1", *flags, "--run-dir", tmp_path / "run") == 0
    observation = alfcore.load_run(tmp_path / "run").env().reset().observation[0]
    assert observation.any(1).tolist() == [False, True]


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("", "missing a required argument: 'stack_size'"),
        ("(stack_size=2, size=3)", "unexpected keyword argument 'size'"),
        ("(2)", "Expected 'module:Wrapper"),
        ("(stack_size=2", "Expected 'module:Wrapper"),
    ],
)
def test_a_wrapper_that_cannot_be_called_so_is_refused(rest, message):
    with pytest.raises(ValueError, match=message):
        read_wrapper(STACK + rest)


def config(tmp_path, text):
    (path := tmp_path / "a.toml").write_text(text)
    return read_config(path, options_of(alfcore.train), [])


def test_dots_in_comments_and_text_are_no_nesting(tmp_path):
    dots = "a. " * 40
    text = f"# {dots}\nbest_by = '''\n{dots}'''\nrun_dir = 'runs\\new'  # it's \"{dots}"
    assert config(tmp_path, text) == {"best_by": dots, "run_dir": "runs\\new"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (r'run_dir = "runs\new"', "Write the path in single quotes"),
        (r'data = "logs\train"', "Write the path in single quotes"),
        ("LOG-EVERY = 5", "Did you mean 'log_every'"),
        ('"#".' * 10**5 + "a = 1", "32 levels"),
    ],
    ids=["newline", "tab", "capitals", "quoted keys"],
)
def test_a_slip_in_a_config_file_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        config(tmp_path, text)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--num-envs 1e12", "num_envs must be at most"),
        ("--hidden-sizes 1e15", "not enough memory"),
        ("--hidden-sizes 1e18", "not enough memory"),
        ("--device meta", "device 'meta' is not available"),
    ],
)
def test_what_no_machine_can_do_is_an_error_without_a_traceback(flags, message, capsys):
    assert train("CartPole-v1", *flags.split()) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("env", ["CartPole-v1", "alfcore/CartPole"])
def test_a_seed_may_have_any_size(env):
    assert train(env, "--seed", 2**64 - 1) == train(env, "--seed", 2**100) == 0


def test_play_takes_the_environment_that_a_run_on_data_lacks(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    env = alfcore.make_env("CartPole-v1", seed=0, max_episode_steps=3)
    agent = alfcore.algorithms.BC(env.observation_spec(), env.action_spec(), hidden_sizes=[4])
    data = alfcore.record(agent, env, 1)
    alfcore.train(agent, data=data, steps=1, run_dir="run", progress=False)
    play = ["play", "run", "--video", "out.gif", "--max-episode-steps", "2"]
    assert main(play) == 1
    assert "--env" in capsys.readouterr().err
    assert main([*play, "--env", "CartPole-v1"]) == 0
    assert (tmp_path / "out.gif").exists()
