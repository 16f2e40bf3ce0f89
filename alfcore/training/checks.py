"""Checks of what an algorithm and an environment hand to each other."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated

from alfcore import nest
from alfcore.algorithms import Algorithm, NeedsDataError, Neural, Part
from alfcore.algorithms.base.checks import require_same_specs
from alfcore.data import Dataset
from alfcore.environments import AlfEnvironment
from alfcore.environments.base import share_a_simulator
from alfcore.environments.tensor.simulator import TensorSimulator
from alfcore.options.checking import check_option
from alfcore.specs import DistributionSpec
from alfcore.specs.values import outer_shape
from alfcore.steps import AlgStep
from alfcore.steps.experience import require_batch
from alfcore.updates import Fit, Phase, Replay

Environment = Annotated[AlfEnvironment, "(make_env gives one)"]


def require_acting(algorithm: Algorithm) -> None:
    if isinstance(check_option("algorithm", algorithm, Algorithm), Part):
        raise ValueError(f"{type(algorithm).__name__} chooses no action. Give it to an Agent.")
    # The library's own `after_iteration` reads what `Neural.build` creates.
    needs_base = type(algorithm).after_iteration.__module__.startswith("alfcore.")
    if isinstance(algorithm, Neural) and needs_base and not hasattr(algorithm, "normalizer"):
        raise TypeError(f"{type(algorithm).__name__}.build must call super().build().")


def require_phases(phases: Sequence[Phase]) -> Sequence[Phase]:
    if not isinstance(phases, Sequence) or not all(isinstance(phase, Phase) for phase in phases):
        raise TypeError(f"phases() must return a list of Phase, but returned {phases!r:.60}.")
    return phases


def require_complete(
    algorithm: Algorithm, phases: Sequence[Phase], fits: Sequence[Fit], trained: Collection[str]
) -> None:
    """Refuse phases and fits that leave a parameter out. The phases train those in `trained`."""
    names = [*(phase.name for phase in phases), *(fit.name for fit in fits)]
    if len(set(names)) < len(names):
        raise ValueError(f"Each phase needs a name of its own, but they are {names}.")
    fitted = {p for fit in fits for module in fit.trains for p in module.parameters()}
    named = algorithm.named_parameters()
    trainable = (name for name, p in named if p.requires_grad and p not in fitted)
    if idle := [name for name in trainable if name not in trained]:
        raise ValueError(
            f"No phase trains {idle}. Add them to an Update, or freeze them with "
            "requires_grad_(False)."
        )


def require_match(algorithm: Algorithm, env: AlfEnvironment) -> None:
    """Refuse an environment that the algorithm was not built for."""
    require_acting(algorithm)
    check_option("env", env, Environment)
    if not env.auto_reset:
        raise ValueError("Training and evaluation need an environment with auto_reset=True.")
    require_same_specs(algorithm, env.observation_spec(), env.action_spec(), "The environment's")


def require_separate(env: AlfEnvironment | None, eval_env: AlfEnvironment) -> AlfEnvironment:
    """Return `eval_env`, unless evaluating in it would break into the episodes of `env`."""
    if env and share_a_simulator(env, check_option("eval_env", eval_env, Environment)):
        raise ValueError(
            "Evaluation needs a separate environment, but would step the same object as training. "
            "Give make_env a factory that builds a new one at each call. If there can be only one, "
            "pass eval_shares_env=True in place of an eval_env."
        )
    return eval_env


def warn_of_wrapper_statistics(env: AlfEnvironment) -> None:
    if env._is_normalized:
        warnings.warn(
            "The statistics of NormalizeObservation are not part of the policy, so evaluation in "
            "another environment, load_policy and export will lack them. Drop that wrapper: the "
            "algorithm's normalize_observations does the same, and is saved with the weights.",
            stacklevel=1,
        )


def has_privileged_group(env: AlfEnvironment | None) -> bool:
    """Isaac Lab's "critic" group holds what a real robot cannot sense."""
    spec = env.observation_spec() if isinstance(env, TensorSimulator) else ()
    return isinstance(spec, Mapping) and "critic" in spec and len(spec) > 1


def warn_of_privileged_group(algorithm: Algorithm, env: AlfEnvironment) -> None:
    is_unused = "critic_only" in algorithm.options and not algorithm.critic_only
    if is_unused and has_privileged_group(env):
        warnings.warn(
            'The actor reads the observation group "critic" too, and will need it when deployed. '
            'To keep it for the critic, pass critic_only=["critic"] or --critic-only critic.',
            stacklevel=1,
        )


def require_data(algorithm: Algorithm, data: Dataset, env: AlfEnvironment | None = None) -> None:
    """Refuse a dataset that fits neither the algorithm nor the environment."""
    require_same_specs(algorithm, data.observation_spec, data.action_spec, "The dataset's")
    if data.is_game and not (algorithm.plays_both_seats or algorithm.ignores_rewards):
        raise ValueError(
            f"The dataset is of a game for two, but {type(algorithm).__name__} would count the "
            "rewards of both as its own. Use AlphaZero, MuZero or BC."
        )
    players = env.players if env else algorithm.model_players
    if players == 2 and not data.is_game:
        raise ValueError("In a game for two, the dataset's infos must name the 'player' to move.")
    if env and (shape := data[0].rewards.shape[1:]) != env.reward_spec().shape:
        raise ValueError(
            f"A reward of the dataset has shape {shape}, and one of the environment "
            f"{env.reward_spec().shape}."
        )


def require_usable_data(
    algorithm: Algorithm, data: Dataset | None, replays: Sequence[Replay]
) -> None:
    """Refuse a dataset that none of the algorithm's sources would read, or a missing one."""
    name = type(algorithm).__name__
    if data:
        require_data(algorithm, data)
    if data and not replays:
        raise ValueError(
            f"{name} learns only from its own rollouts, and would ignore the data. Use BC, "
            "IQL, GAIL or an algorithm with replay, such as SAC."
        )
    if not data and any(replay.data_share for replay in replays):
        raise NeedsDataError(
            f"{name} learns from recorded episodes. Give a dataset, as data= or --data."
        )


def require_step(step: AlgStep, algorithm: Algorithm, batch_size: int, method: str) -> None:
    """Refuse the result of an acting step unless it fits the specs and can be stored."""
    if not isinstance(step, AlgStep):
        raise TypeError(f"{method} must return an AlgStep, but returned a {type(step).__name__}.")
    for name, value, spec in [
        ("output", step.output, algorithm.action_spec),
        ("state", step.state, algorithm.state_spec),
    ]:
        outer = outer_shape(value, spec, f"{method}'s {name}")
        has_tensors = any(not isinstance(leaf, DistributionSpec) for leaf in nest.flatten(spec))
        if has_tensors and outer != (batch_size,):
            raise ValueError(f"{method}'s {name} is a batch of {outer}, not of {batch_size}.")
    require_batch(step.info, (batch_size,), f"{method}'s info")
