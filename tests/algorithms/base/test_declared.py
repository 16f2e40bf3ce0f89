import inspect
from typing import ClassVar

import pytest
import torch
from torch import nn

from alfcore import load_run, make_env
from alfcore.algorithms import DQN, PPO, SAC, Agent, UnsupportedSpecError
from alfcore.networks import MLP, QuantileValue, Target
from alfcore.options import options_of
from alfcore.specs import BoundedTensorSpec, TensorSpec
from alfcore.storage import files
from alfcore.training import ResumeWarning
from tests.toys import Reinforce, assert_close, build, small, stop_at, trained

SPECS = TensorSpec(3), BoundedTensorSpec((), torch.int64)


def test_omitted_options_accumulate_until_one_is_declared_again():
    class Plain(DQN):
        omitted_options: ClassVar = {"dueling"}

    class Plainer(Plain):
        omitted_options: ClassVar = {"double_q"}

    class Again(Plainer):
        dueling: bool = False

    assert options_of(DQN).keys() - options_of(Plainer).keys() == {"dueling", "double_q"}
    assert options_of(DQN).keys() - options_of(Again).keys() == {"double_q"}
    with pytest.raises(TypeError, match="Plainer has no option 'dueling'"):
        Plainer(*SPECS, dueling=False)
    with pytest.raises(UnsupportedSpecError, match="Plain needs discrete actions"):
        Plain(TensorSpec(1), BoundedTensorSpec(1))


def test_an_option_may_be_omitted_twice_or_subtracted_again():
    class Twice(DQN):
        omitted_options: ClassVar = {"action_optimizer", "dueling", "n_step"}

    class Again(Twice):
        omitted_options: ClassVar = Twice.omitted_options - {"n_step"}

    assert options_of(DQN).keys() - options_of(Again).keys() == {"dueling"}


def test_a_run_opens_with_an_option_that_its_class_has_no_use_for(tmp_path):
    def run(**options):
        return trained(make=lambda env: small(DQN, env), run_dir=tmp_path, log_every=1, **options)

    run(callbacks=[stop_at(1)])
    latest = tmp_path / "checkpoints" / "latest.safetensors"
    contents = files.load(latest)
    contents["config"]["options"]["action_optimizer"] = "cem"
    latest.write_bytes(files.dumps(contents))
    assert "action_optimizer" not in load_run(tmp_path).algorithm().options
    with pytest.warns(ResumeWarning, match="callbacks") as caught:
        assert run(resume="auto").learner.updates
    assert "action_optimizer" not in str(caught[0].message)


def test_an_omitted_option_counts_with_the_value_that_the_class_fixes():
    class Fixed(DQN):
        omitted_options: ClassVar = {"value_head", "backbone"}
        value_head, backbone = "quantile", MLP([5])

    values = Fixed(*SPECS).critic.values
    assert isinstance(values.head, QuantileValue)
    assert values.members[0][0].out_features == 5


@pytest.mark.parametrize(
    ("annotation", "value", "width"),
    [(str, "residual", 64), (nn.Module, nn.Linear(3, 7), 64), (MLP, MLP([5]), 5)],
)
def test_a_subclass_may_mean_something_else_by_an_options_name(annotation, value, width):
    members = {"__annotations__": {"backbone": annotation}, "backbone": None}
    agent = type("Own", (PPO,), members)(*SPECS, backbone=value)
    assert agent.actor.encoder.layers[0].out_features == width


def test_a_method_may_have_the_name_of_an_option():
    class Own(DQN):
        def value_head(self):
            return "mine"

    assert Own(*SPECS).value_head() == "mine"


def test_omitting_what_is_no_option_is_an_error():
    with pytest.raises(TypeError, match="names 'duelling'.*Did you mean 'dueling'"):
        type("Misspelt", (DQN,), {"omitted_options": {"duelling"}})


def test_a_submodule_may_have_the_name_of_an_option():
    class Own(PPO):
        def build(self):
            self.backbone = nn.Linear(3, 3)
            super().build()

    agent = Own(*SPECS)
    assert agent.backbone.weight is agent.get_parameter("backbone.weight")
    assert agent.actor.encoder.layers[0].out_features == 64


@pytest.mark.parametrize("base", [PPO, SAC])
def test_an_option_that_build_assigns_takes_effect(base):
    class Own(base):
        def build(self):
            self.critic_backbone = MLP([7], norm="layer")
            super().build()

    norms = [module for module in Own(*SPECS).modules() if isinstance(module, nn.LayerNorm)]
    assert {norm.normalized_shape for norm in norms} == {(7,)}


def test_a_constructor_of_ones_own_keeps_its_signature():
    class Sized(Reinforce):
        def __init__(self, size, *, scale=1.0):
            super().__init__(*SPECS)

    assert str(inspect.signature(Sized)) == "(size, *, scale=1.0)"


def test_an_algorithm_may_define_forward():
    class Callable(Reinforce):
        def forward(self, inputs):
            return 2 * inputs

    assert Callable(*SPECS)(3) == 6


def test_a_state_dict_with_old_names_loads_at_any_depth():
    for agent, path in [(SAC(*SPECS), ""), (Agent(*SPECS), "parts.controller.")]:
        old = dict(agent.state_dict())
        del old[f"{path}learned_temperature.log_value"]
        agent.load_state_dict(old | {f"{path}log_temperature": torch.tensor([1.0, 2.0])})
        assert agent.get_submodule(path[:-1]).log_temperature.tolist() == [1, 2]


class Before(Reinforce):
    def build(self):
        super().build()
        self.gain = nn.Parameter(torch.ones(()))

    def scale(self):
        return self.gain


class After(Reinforce):
    """Its parameters have other names, and come in another order."""

    renamed_weights: ClassVar = {"gain": "gains.0"}

    def build(self):
        super().build()
        self.gains = nn.ParameterList([torch.ones(())])

    def scale(self):
        return self.gains[0]


@pytest.mark.filterwarnings("ignore::alfcore.training.ResumeWarning")
def test_a_run_resumes_exactly_under_renamed_weights(tmp_path):
    def run(kind, **options):
        return trained(make=lambda env: build(kind, env), steps=2500, log_every=1, **options)

    run(Before, run_dir=tmp_path, callbacks=[stop_at(1)])
    resumed, whole = run(After, run_dir=tmp_path, resume="auto").algorithm, run(Before).algorithm
    assert_close(resumed.actor.state_dict(), whole.actor.state_dict())
    assert resumed.gains[0] == whole.gain != 1


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_nested_target_moves_once_an_update(by_hand):
    class Nested(DQN):
        def build(self):
            super().build()
            self.more = nn.ModuleList([Target(self.critic)])

        def after_update(self):
            super().after_update()
            if by_hand:
                self.more[0].follow()

    run = trained(make=lambda env: small(Nested, env))
    assert run.algorithm.more[0].calls == run.learner.updates > 0


def test_without_a_target_network_the_critic_is_its_own_target():
    def run(rate):
        return trained(make=lambda env: small(DQN, env, target_rate=rate))

    without, copying = run(None), run(1.0)
    assert not any("target.network" in name for name in without.algorithm.state_dict())
    assert_close(without.algorithm.critic.state_dict(), copying.algorithm.critic.state_dict(), 1e-6)


def test_an_environment_in_place_of_its_specs_is_named():
    with pytest.raises(TypeError, match=r"Write PPO\(env.observation_spec\(\), env.action_spec"):
        PPO(make_env("CartPole-v1"))


def test_a_build_that_skips_its_base_is_named():
    class Reads(PPO):
        def build(self):
            self.extra = nn.Linear(self.percept_spec.observation.numel, 1)

    class Replaces(PPO):
        def build(self):
            self.extra = nn.Linear(1, 1)

    with pytest.raises(AttributeError, match=r"call super\(\).build\(\)"):
        Reads(*SPECS)
    with pytest.raises(TypeError, match=r"Replaces.build must call super\(\).build\(\)"):
        trained(make=lambda env: build(Replaces, env))


def test_assigning_a_rate_that_only_the_parts_have_warns():
    agent = Agent(*SPECS, controller=PPO)
    with pytest.warns(UserWarning, match="no learning_rate of its own.* that of parts.controller"):
        agent.learning_rate = 0.1
