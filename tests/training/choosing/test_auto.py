import json
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import alfcore
from alfcore import nest
from alfcore.algorithms import BC, CQL, DQN, IQL, PPO, PQN, RLPD, AlphaZero, ReBRAC, SimbaV2
from alfcore.cli import main
from alfcore.data import Dataset, Episode
from alfcore.networks import PatchEncoder
from alfcore.specs import zeros_from_spec
from examples.simulator import Reach
from tests.toys import Counter


class Spaces(gymnasium.Env):
    """It has spaces, and fails if it is stepped."""

    def __init__(self, seen=(3,), action=None, dtype=np.float32):
        self.observation_space = spaces.Box(0, 255 if dtype == np.uint8 else 1, seen, dtype)
        self.action_space = action or spaces.Discrete(3)


DIALS, CHOICES, GRID = spaces.Box(-1, 1, (2,)), spaces.Discrete(2), (8, 8, 2)


def chosen(steps=None, num_envs=1, options=None, **task):
    env = alfcore.make_env(Spaces, num_envs, env_kwargs=task)
    return alfcore.auto(env, steps, **options or {})


@pytest.mark.parametrize(
    ("case", "kind"),
    [
        ({}, PPO),
        ({"steps": 10_000}, DQN),
        ({"action": DIALS}, SimbaV2),
        ({"action": spaces.Dict(dials=DIALS, gear=spaces.Discrete(2))}, SimbaV2),
        ({"action": spaces.Box(-np.inf, np.inf, (2,))}, PPO),
        ({"action": DIALS, "num_envs": 256}, PPO),
        ({"action": DIALS, "steps": 10**7}, PPO),
        ({"seen": GRID}, DQN),
        ({"seen": GRID, "steps": 10**6, "num_envs": 16}, PQN),
        ({"seen": GRID, "steps": 10**6, "num_envs": 4}, DQN),
        ({"seen": (40, 40, 3), "dtype": np.uint8}, DQN),
        ({"action": DIALS, "options": {"clip": 0.1}}, PPO),
        ({"options": {"priorities": "rank"}}, DQN),
        ({"seen": (40, 40, 3), "options": {"clip": 0.1, "critic_backbone": "residual"}}, PPO),
    ],
)
def test_it_chooses_by_specs_steps_rows_and_options_and_says_why(case, kind, capsys):
    agent = chosen(**case)
    assert type(agent) is kind
    assert agent.chosen_because
    assert f"auto chose {kind.__name__}, as {agent.chosen_because}." in capsys.readouterr().err


def test_an_option_overrides_what_it_chooses_in_every_network():
    def widths(agent):
        return [agent.actor.layers.output_size, agent.critic.values.members[0][-1].in_features]

    given = {"hidden_sizes": [7], "critics": 3, "seed": 5}
    agent = chosen(action=DIALS, options=given)
    assert (widths(agent), len(agent.critic.values.members), agent.seed) == ([7, 7], 3, 5)
    own = chosen(action=DIALS, options={"backbone": {"name": "mlp", "hidden_sizes": [9]}})
    assert widths(own) == [9, 9]


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ({"options": {"gama": 0.9}}, "has no option 'gama'.*Did you mean 'gamma'"),
        ({"steps": 0}, "steps must be"),
        ({"options": {"device": "cuda:99"}}, "device 'cuda:99' is not available"),
    ],
)
def test_bad_arguments_are_named(arguments, text):
    with pytest.raises((TypeError, ValueError), match=text):
        chosen(**arguments)


def test_it_needs_an_environment_of_ours_or_data():
    with pytest.raises(ValueError, match="make_env gives one"):
        alfcore.auto(Spaces())
    with pytest.raises(ValueError, match="needs an env, or data"):
        alfcore.auto(None)


@pytest.mark.parametrize(
    ("source", "options", "limit", "gamma"),
    [
        (Spaces, {}, None, 0.99),
        ("CartPole-v1", {"num_envs": 2, "workers": 1}, 500, 0.99),
        (Spaces, {"max_episode_steps": 99, "action_repeat": 2}, 50, 0.98),
        ("alfcore/Pendulum", {"max_episode_steps": 5}, 5, 0.95),
    ],
)
def test_a_short_time_limit_shortens_the_horizon(source, options, limit, gamma):
    with alfcore.make_env(source, **options) as env:
        assert (env.time_limit, alfcore.auto(env).gamma) == (limit, gamma)


@pytest.mark.parametrize(
    ("source", "critics"),
    [
        ("Pendulum-v1", 2),
        ("shimmy:dm_control/cartpole-swingup-v0", 1),
        ("shimmy:dm_control/lqr-lqr_2_1-v0", 2),  # which ends once it is at rest
    ],
)
def test_one_critic_is_enough_where_no_episode_can_terminate(source, critics):
    assert alfcore.auto(alfcore.make_env(source)).critics == critics


def test_the_kind_of_environment_counts():
    assert alfcore.auto(alfcore.make_env(Reach(512))).critic_only == ("critic",)
    choices = type("Choices", (Reach,), {"single_action_space": spaces.Discrete(2)})
    assert type(alfcore.auto(alfcore.make_env(choices(4)), 1000)) is SimbaV2  # which has an actor
    assert alfcore.auto(alfcore.make_env("gymnasium_robotics:FetchReach-v4")).hindsight
    game = alfcore.auto(alfcore.make_env("alfcore/TicTacToe"))
    assert (type(game), game.model) == (AlphaZero, "alfcore/TicTacToe")
    grid = chosen(10**6, 16, seen=GRID)
    assert any(isinstance(module, PatchEncoder) for module in grid.modules())


@pytest.mark.parametrize(
    ("rewards", "has_env", "action", "kind"),
    [
        (0, False, CHOICES, BC),
        (0, True, CHOICES, BC),
        (1, False, CHOICES, CQL),
        (1, True, CHOICES, DQN),
        (1, False, DIALS, ReBRAC),
        (1, True, DIALS, RLPD),
        (1, False, spaces.Tuple([DIALS, CHOICES]), IQL),
    ],
)
def test_data_is_imitated_without_rewards_and_else_learned_from(rewards, has_env, action, kind):
    env = alfcore.make_env(type("Task", (Counter,), {"action_space": action}))
    actions = zeros_from_spec(env.action_spec(), 2)
    episode = Episode(np.zeros((3, 1)), nest.tensor_to_array(actions), rewards=[0, rewards])
    data = Dataset.from_episodes([episode], env.observation_spec(), env.action_spec())
    agent = alfcore.auto(env if has_env else None, 64, data=data)
    assert type(agent) is kind
    run = alfcore.train(agent, env if has_env else None, 64, data=data, progress=False)
    assert run.learner.updates


def config_after(command, folder):
    assert main([*command.split(), "--run-dir", str(folder), "--eval-episodes", "1"]) == 0
    return json.loads((folder / "config.json").read_text())


def test_the_command_chooses_the_rows_too_and_the_run_keeps_the_choice(tmp_path, capsys):
    config = config_after("train auto tests.toys:Counter --steps 32 --seed 3", tmp_path)
    assert config["algorithm"] == {"$import": "alfcore.algorithms:DQN"}
    assert (config["environment"]["num_envs"], config["options"]["seed"]) == (8, 3)
    assert config["chosen_because"] in capsys.readouterr().err
    assert main(["resume", str(tmp_path), "--steps", "128", "--allow-import"]) == 0
    # By these steps it would choose another warm-up.
    resumed = config_after("train auto tests.toys:Counter --steps 300 --resume auto", tmp_path)
    for entry in ("chosen_because", "algorithm", "options"):
        assert resumed[entry] == config[entry]


def test_flags_and_a_file_override_the_choice_even_with_a_default_value(tmp_path):
    (file := tmp_path / "own.toml").write_text("num_envs = 3\ncritics = 1")
    flags = f"--config {file} --steps 20 --warmup-steps 1000 --no-normalize-rewards"
    config = config_after(f"train auto Pendulum-v1 {flags}", tmp_path / "run")
    pick = partial(map, config["options"].get)
    assert [*pick(["critics", "warmup_steps", "normalize_rewards"])] == [1, 1000, False]
    assert config["environment"]["num_envs"] == 3


@pytest.mark.parametrize(
    ("arguments", "rows"),
    [("Pendulum-v1", 1), ("Pendulum-v1 --workers 2", 2), ("alfcore/TicTacToe --simulations 2", 64)],
)
def test_the_commands_rows_suit_the_algorithm_and_the_workers(arguments, rows, tmp_path):
    config = config_after(f"train auto {arguments} --steps 2 --compile false", tmp_path)
    assert config["environment"]["num_envs"] == rows


def test_the_help_has_the_flags_of_all_that_it_may_choose(capsys):
    with pytest.raises(SystemExit):
        main(["train", "auto", "--help"])
    text = capsys.readouterr().out
    assert all(flag in text for flag in ("--critics", "--clip", "--td-lambda", "chosen for"))
