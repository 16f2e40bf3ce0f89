"""Warnings about a run that goes on without an error, but is unlikely to learn."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms import ActorCritic, Agent, Algorithm
from alfcore.environments import AlfEnvironment
from alfcore.networks.inputs.encoders import leaf_kind
from alfcore.networks.inputs.normalizers import ImageNormalizer
from alfcore.specs import Agents, BoundedTensorSpec
from alfcore.specs.agents import AGENTS, kinds_in
from alfcore.specs.masks import is_for_networks
from alfcore.specs.padded import Padding
from alfcore.steps import Experience
from alfcore.training.episodes import EpisodeSummary
from alfcore.training.learning.learner import Learner
from alfcore.training.planning import gamma_for
from alfcore.training.running.setback import find_setback

_EVIDENCE = 10_000
"""The steps for which something must hold before it counts as a symptom."""
_FEWEST_EPISODES = 20
_LONGEST_EPISODE = 10_000
_LONGEST_WAIT = 50_000
"""The steps within which each phase should update, and chance should find a rare reward."""
_LARGEST_RAW, _LARGEST_NORMALIZED = 1e3, 1e8
"""Of an observation's elements. float32 keeps no small changes beside the second."""
_LARGEST_REWARD = 1e6
_READ_TOGETHER = 1024
"""Short rollouts wait until they have so many steps, as reading a few costs as much."""
_MARGIN, _SHARE_AT_BOUNDS = 0.01, 0.95
"""An action is at a bound within this share of its range, and too many are above this share."""
_SHARE_AT_LIMITS = 0.5
"""Of a categorical critic's targets, more than this share must not be on its two end atoms."""
_DIVERGENCE = 10.0
"""How many times the largest possible return a mean value may be."""
_SHARE_BEYOND_THE_END = 0.75
"""Of a first step's discounted future, no more than this share should lie beyond its episode."""


class HealthWarning(UserWarning):
    """Warns that a run is unlikely to learn, with the figure that shows it and what to try."""


class Health:
    """Watches a run for the usual symptoms, and warns of each once. It changes nothing."""

    def __init__(self, learner: Learner, env: AlfEnvironment | None) -> None:
        self._learner, self._algorithm = learner, learner.algorithm
        self._algorithms = [x for x in self._algorithm.modules() if isinstance(x, Algorithm)]
        """The algorithm and those that it holds, such as the learners of several agents."""
        self._has_opponents = bool(env and _has_opponents(env))
        self._reward_parts = env.reward_spec().numel if env else 1
        self._reported: set[str] = set()
        self._steps = self._steps_of_each = self._episodes = 0
        self._lengths: set[int] = set()
        self._has_terminated = False
        self._lowest_reward, self._highest_reward = math.inf, -math.inf
        specs = {"observation": self._algorithm.observation_spec}
        self._padding, paths = Padding(specs), [path for path, _ in nest.flatten_with_path(specs)]
        self._observation_specs = dict(zip(paths, self._padding.unpadded_specs(), strict=True))
        self._flags_of_agents = {
            f"observation.{AGENTS}.{kind}.{flag}"
            for kind in kinds_in(self._algorithm.observation_spec)
            for flag in ("alive", "truncated")
        }
        self._constant: dict[str, Tensor] = {}
        """The one value of each leaf that has not changed yet."""
        self._largest: dict[str, float] = {}
        self._latest: Experience | None = None
        self._unread: list[Experience] = []
        self._last_inside_bounds = 0

    def observe(self, rollout: Experience, episodes: Sequence[EpisodeSummary]) -> None:
        """Take in a rollout, and the episodes that ended in it."""
        self._lengths.update(episode.length for episode in episodes)
        self._latest, self._episodes = rollout, self._episodes + len(episodes)
        self._unread.append(rollout)
        if len(self._unread) * rollout.valid.numel() >= _READ_TOGETHER:
            self._read()

    def huge_values(self) -> list[str]:
        """A sentence on each input that is large enough to explain an overflow."""
        self._read()
        return [message for _, message in self._huge_values()]

    def check(self, history: Sequence[Mapping[str, float]], is_finished: bool) -> None:
        """Warn of each symptom that is new, given the run's records."""
        self._read()
        symptoms = [
            *self._no_update(is_finished),
            *self._no_episode(),
            *self._no_signal(is_finished),
            *self._constant_observations(),
            *self._huge_values(),
            *self._actions_at_bounds(),
            *self._long_horizon(),
            *self._diverging_values(history[-1]),
            *self._clipped_values(history[-1]),
            *(self._setback(history) if is_finished else ()),
        ]
        for name, message in symptoms:
            if name not in self._reported:
                self._reported.add(name)
                warnings.warn(message, HealthWarning, stacklevel=2)

    def _read(self) -> None:
        """Bring the figures up to date with the rollouts that have come since the last time."""
        rollouts, self._unread = self._unread, []
        if not rollouts:
            return
        seen = (self._padding.clear(nest.flatten(each.time_step.observation)) for each in rollouts)
        columns = zip(self._observation_specs, zip(*seen, strict=True), strict=True)
        for position, (path, column) in enumerate(columns):
            is_structure = position in self._padding.structure  # which may well stay the same
            is_structure = is_structure or path in self._flags_of_agents
            if is_for_networks(path.removeprefix("observation.")) and not is_structure:
                self._read_leaf(path, _joined(column))
        rewards = _joined([each.time_step.reward for each in rollouts])
        valid = _joined([each.valid for each in rollouts])
        # A rollout's final row is never valid, so no reward is paired across two of them.
        rewards = rewards[1:][valid[:-1]]
        if rewards.numel():
            lowest, highest = map(float, rewards.aminmax())
            self._lowest_reward = min(self._lowest_reward, lowest)
            self._highest_reward = max(self._highest_reward, highest)
        if not self._has_terminated:
            discounts = _joined([each.time_step.discount for each in rollouts])
            self._has_terminated = bool((discounts[1:][valid[:-1]] == 0).any())
        self._steps += len(rewards)
        self._steps_of_each += len(valid) - len(rollouts)

    def _read_leaf(self, path: str, leaf: Tensor) -> None:
        if not self._steps_of_each:
            self._constant[path] = leaf[0, 0].clone()
        if path in self._constant and (leaf != self._constant[path]).any():
            del self._constant[path]
        if leaf.is_floating_point() and leaf.numel():
            lowest, highest = map(float, leaf.aminmax())
            self._largest[path] = max(self._largest.get(path, 0.0), -lowest, highest)

    def _no_update(self, is_finished: bool) -> Iterator[tuple[str, str]]:
        learner, name = self._learner, type(self._algorithm).__name__
        if not (is_finished or learner.steps > learner.warmup_steps + _LONGEST_WAIT):
            return
        idle = [runner.phase.name for runner in learner.runners if not runner.updates]
        idle += [fitter.name for fitter in learner.fitters if not fitter.updates]
        if not idle:
            return
        if learner.steps <= learner.warmup_steps:
            remedy = (
                f"The first {learner.warmup_steps:,} are a warm-up, which each call of train "
                "starts anew. Train for more steps, or lower warmup_steps. To train in rounds, "
                "pass the run that the last call returned as resume=, and raise steps each time."
            )
        elif any(source.replay and source.replay.whole_episodes for source in learner.sources):
            remedy = (
                "It learns from whole episodes, and none has ended within replay_size / num_envs "
                "steps. Raise replay_size, or set max_episode_steps."
            )
        else:
            remedy = "Train for more steps, or use fewer environments."
        where = f" in {', '.join(filter(None, idle))}" if learner.updates else ""
        yield "update", f"{name} made no update{where} in {learner.steps:,} steps. {remedy}"

    def _no_episode(self) -> Iterator[tuple[str, str]]:
        if not self._episodes and self._steps_of_each >= _LONGEST_EPISODE:
            message = (
                f"No episode has ended in {self._steps_of_each:,} steps of each environment, so "
                "there is no return to report. Check that step() sets terminated or truncated, or "
                "give make_env a max_episode_steps."
            )
            yield "episode", message

    def _no_signal(self, is_finished: bool) -> Iterator[tuple[str, str]]:
        is_flat = self._lowest_reward == self._highest_reward and len(self._lengths) == 1
        wait = _EVIDENCE if is_finished else _LONGEST_WAIT
        is_evident = self._steps >= wait and self._episodes >= _FEWEST_EPISODES
        if is_flat and is_evident and self._learns_from_these_rewards():
            message = (
                f"In {self._steps:,} steps, every reward was {self._lowest_reward:g} and every "
                f"episode had {min(self._lengths):,} steps, so no action looks better than "
                "another. Check the reward. If success is rare, reward progress towards it, or "
                "start some episodes close to it."
            )
            yield "signal", message

    def _constant_observations(self) -> Iterator[tuple[str, str]]:
        if self._steps >= _EVIDENCE and self._episodes >= _FEWEST_EPISODES:
            for path in self._constant:
                message = (
                    f"{path} has not changed in {self._steps:,} steps, so it tells the agent "
                    "nothing. Check that the environment fills it in, or remove it."
                )
                yield f"constant {path}", message

    def _huge_values(self) -> Iterator[tuple[str, str]]:
        for path, largest in self._largest.items():
            is_image = leaf_kind(self._observation_specs[path]) == "image"
            if False in self._values_of("normalize_observations"):
                limit, remedy = _LARGEST_RAW, "Leave normalize_observations on, or scale it"
            elif is_image and not self._standardizes_images():
                limit = _LARGEST_RAW
                remedy = "Its shape makes it an image, which is read as it is. Flatten or scale it"
            else:
                limit = _LARGEST_NORMALIZED
                remedy = "float32 keeps no detail beside that. Clip it, or fix the environment"
            if largest > limit:
                yield f"large {path}", f"{path} has reached a size of {largest:.3g}. {remedy}."
        if self._largest_reward > _LARGEST_REWARD and not self._algorithm.ignores_rewards:
            message = (
                f"A reward has reached a size of {self._largest_reward:.3g}, which drowns out all "
                "ordinary ones. Clip it, or scale the rewards if most are that large."
            )
            yield "large reward", message

    def _actions_at_bounds(self) -> Iterator[tuple[str, str]]:
        """This goes by the latest rollout at each record, as a sample."""
        if self._latest is None:
            return
        pairs = zip(
            nest.flatten(self._algorithm.action_spec),
            nest.flatten(self._latest.action),
            strict=True,
        )
        at_bounds = [
            _is_at_bound(spec, leaf[self._latest.valid]).flatten()
            for spec, leaf in pairs
            if isinstance(spec, BoundedTensorSpec) and spec.is_continuous and spec.is_finite
        ]
        share = float(torch.cat(at_bounds).float().mean()) if at_bounds else 0.0
        if not share > _SHARE_AT_BOUNDS:
            self._last_inside_bounds = self._steps
        elif (steps := self._steps - self._last_inside_bounds) >= _EVIDENCE:
            message = (
                f"{share:.0%} of the actions are at their bounds, as for the last {steps:,} steps. "
                "Unless the task calls for that, the policy has stopped exploring. Check the "
                "bounds of the action space, or lower learning_rate."
            )
            yield "bounds", message

    def _long_horizon(self) -> Iterator[tuple[str, str]]:
        """An on-policy critic bootstraps from the last observations, but never trains on them."""
        if self._has_terminated or self._steps < _EVIDENCE or self._episodes < _FEWEST_EPISODES:
            return
        gammas = [each.gamma for each in self._algorithms if isinstance(each, ActorCritic)]
        gamma, length = max(gammas, default=0.0), max(self._lengths)
        if gamma > gamma_for(length) and gamma**length > _SHARE_BEYOND_THE_END:
            message = (
                f"Every episode has been cut off within {length} steps. With gamma={gamma:g}, "
                f"{gamma**length:.0%} of the discounted future lies beyond that, where the critic "
                f"can only guess. Set gamma={gamma_for(length):g}, or, if the task truly ends "
                "there, let step() set terminated in place of truncated."
            )
            yield "horizon", message

    def _diverging_values(self, record: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        gamma = max((x for x in self._values_of("gamma") if isinstance(x, float)), default=1.0)
        if not (gamma < 1 and self._steps):
            return
        if not self._learns_from_these_rewards() or any(self._values_of("reward_weights")):
            return
        # The 1 leaves room for an entropy bonus and for values that have yet to be trained.
        largest_reward = self._largest_reward
        limit = (self._reward_parts * largest_reward + 1) / (1 - gamma)
        for name, value in record.items():
            is_value = name.startswith("train/") and name.endswith("/value") and "loss/" not in name
            if is_value and abs(value) > _DIVERGENCE * limit:
                message = (
                    f"The values diverge: {name} is {value:.3g}, but no reward has been larger "
                    f"than {largest_reward:.3g} in size. Lower learning_rate, gamma or "
                    'updates_per_step, or try backbone={"name": "mlp", "norm": "layer"}.'
                )
                yield "values", message

    def _clipped_values(self, record: Mapping[str, float]) -> Iterator[tuple[str, str]]:
        """Early on, a critic's histogram is still flat, and its scale still settles."""
        if self._learner.steps < _EVIDENCE:
            return
        for name, share in record.items():
            if name.endswith("/target_at_limits") and share > _SHARE_AT_LIMITS:
                message = (
                    f"{share:.0%} of the critic's targets lie at an end of its range, so it cannot "
                    "tell better returns from those. Give the value_head a wider range, or use "
                    'value_head="quantile", which needs none.'
                )
                yield "limits", message

    def _setback(self, history: Sequence[Mapping[str, float]]) -> Iterator[tuple[str, str]]:
        if self._has_opponents or self._algorithm.ignores_rewards:
            return
        if setback := find_setback(history):
            message = (
                f"The return has fallen from {setback.best:.4g}, near step {setback.steps:,}, to "
                f'{setback.last:.4g}. With a run_dir, checkpoint="best" has the earlier policy. To '
                "keep it from falling, lower learning_rate or gamma."
            )
            yield "setback", message

    def _values_of(self, option: str) -> list[Any]:
        """The algorithm's own, or else those of the algorithms that it holds."""
        if option in self._algorithm.options:
            return [self._algorithm.options[option]]
        return [each.options[option] for each in self._algorithms if option in each.options]

    @property
    def _largest_reward(self) -> float:
        return max(-self._lowest_reward, self._highest_reward)

    def _standardizes_images(self) -> bool:
        modules = self._algorithm.modules()
        return any(isinstance(each, ImageNormalizer) and each.is_active for each in modules)

    def _learns_from_these_rewards(self) -> bool:
        """Whether it learns from no other rewards than those that `observe` has seen."""
        algorithm = self._algorithm
        has_own = isinstance(algorithm, Agent) and algorithm.options["reward"]
        relabels = any(
            source.replay and source.replay.hindsight for source in self._learner.sources
        )
        has_data = self._learner.data is not None
        return not (algorithm.ignores_rewards or has_own or relabels or has_data)


def _has_opponents(env: AlfEnvironment) -> bool:
    """Against those, a return can fall because they have learned."""
    return env.players == 2 or len(Agents(env.observation_spec(), env.action_spec()).teams) > 1


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def _is_at_bound(spec: BoundedTensorSpec, actions: Tensor) -> Tensor:
    low, high = (torch.tensor(bound).to(actions) for bound in (spec.minimum, spec.maximum))
    margin = _MARGIN * (high - low)
    return (actions <= low + margin) | (actions >= high - margin)
