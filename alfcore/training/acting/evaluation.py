"""Measuring a policy over whole episodes."""

import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.distributions import RandomActions
from alfcore.environments.base import generators_of
from alfcore.networks.network import mode
from alfcore.options import Count, Whole
from alfcore.options.checking import checked
from alfcore.seeding import seeded
from alfcore.specs.agents import kinds_in
from alfcore.steps import AlgStep, TimeStep
from alfcore.training.acting.opponents import OPPONENT_REWARD, Match, Opponent, TeamMatch
from alfcore.training.checks import Environment, require_match, require_step
from alfcore.training.episodes import EpisodeSummary, EpisodeTracker, summarize
from alfcore.training.resources import move, using_threads

EVAL_SEED_OFFSET = 1_000_000
"""Added to a run's seed for evaluation, so that its episodes are not those of training."""
_OUTCOMES = {"wins": 1, "draws": 0, "losses": -1}


@dataclass(frozen=True)
class Evaluation:
    """The result of `evaluate`.

    Attributes:
        returns: The undiscounted return of each episode.
        lengths: The number of steps in each episode.
        metrics: Means over the episodes: "return" and "length", and where they apply "success",
            "score", "wins", "draws", "losses" and the environment's infos.
        capped: How many episodes were cut off at `max_episode_steps`.
    """

    returns: list[float]
    lengths: list[int]
    metrics: dict[str, float]
    capped: int

    @property
    def mean_return(self) -> float:
        """The mean of the episodes' returns."""
        return self.metrics["return"]

    @property
    def std_return(self) -> float:
        """The population standard deviation of the episodes' returns."""
        return statistics.pstdev(self.returns)

    @property
    def mean_length(self) -> float:
        """The mean number of steps in an episode."""
        return self.metrics["length"]

    def __str__(self) -> str:
        shares = (name for name in ("success", *_OUTCOMES) if name in self.metrics)
        score = f"{self.metrics.get('score', self.mean_return):.2f}"
        return (
            f"mean return {self.mean_return:.2f} +/- {self.std_return:.2f} over "
            f"{len(self.returns)} episodes, mean length {self.mean_length:.1f}"
            + (f", score {score}" if score != f"{self.mean_return:.2f}" else "")
            + "".join(f", {name} {value:.2f}" for name, value in self._of_agents().items())
            + "".join(f", {name} {self.metrics[name]:.0%}" for name in shares)
            + (f", {self.capped} cut off" if self.capped else "")
        )

    def _of_agents(self) -> dict[str, float]:
        """With several agents, the mean return is their sum. These tell it apart."""
        names = {"return_per_agent": "per agent", f"info/{OPPONENT_REWARD}/sum": "opponent"}
        return {label: self.metrics[name] for name, label in names.items() if name in self.metrics}


class _RandomPlay(Algorithm):
    takes_agents = True

    def build(self) -> None:
        self._draw = RandomActions(self.observation_spec, self.action_spec)

    def rollout_step(self, time_step: TimeStep, state: Any) -> AlgStep:
        return AlgStep(self._draw(time_step.observation, len(time_step.discount)))


@checked
def evaluate(
    algorithm: Algorithm | Literal["random"],
    env: Environment,
    episodes: Count = 10,
    *,
    seed: Whole | None = None,
    explore: bool = False,
    opponent: Opponent | None = None,
    team: str | None = None,
    max_episode_steps: Count = 30_000,
    device: str | torch.device | None = None,
    on_step: Callable[[TimeStep], Any] = lambda _: None,
    on_episode: Callable[[int], Any] = lambda _: None,
) -> Evaluation:
    """Run an algorithm for whole episodes without training it, and return an `Evaluation`.

    Each row of the environment plays a fixed share of the episodes, so short ones are not favoured.
    The algorithm's weights stay as they were. So do torch's random generator and, if the
    environment has a seed, numpy's and Python's.

    Args:
        algorithm: The algorithm, which acts with `predict_step`. "random" is a baseline that takes
            uniformly random legal actions.
        env: An environment from `make_env`. It is reset first.
        episodes: How many episodes to run.
        seed: Reseeds the environment, and seeds the policy's sampling.
        explore: Act with `rollout_step`, as in training.
        opponent: The other player of a two-player game; by default a random one. The sides
            alternate between episodes, and returns are the algorithm's. With several agents, it
            plays all teams but one, and the higher return wins.
        team: The team or agent that the algorithm plays in every episode against the opponent.
        max_episode_steps: Cut an episode off after this many steps, with a warning.
        device: Move the algorithm to this device first.
        on_step: Called with each `TimeStep` that the environment returns.
        on_episode: Called after `on_step`, with the row of each counted episode that has ended.

    Examples:
        >>> import alfcore
        >>> from alfcore.algorithms import PPO
        >>> env = alfcore.make_env("Pendulum-v1", max_episode_steps=10)
        >>> agent = PPO(env.observation_spec(), env.action_spec())
        >>> alfcore.evaluate(agent, env, episodes=2, seed=0).lengths
        [10, 10]
    """
    if isinstance(algorithm, str):
        algorithm = _RandomPlay(env.observation_spec(), env.action_spec())
    require_match(algorithm, env)
    device = move(algorithm, device)
    if seed is not None:
        env.seed(seed)
    generators = generators_of(env)
    if team is not None and (opponent is None or not kinds_in(env.observation_spec())):
        raise ValueError("team needs an opponent, and an environment of several agents.")
    if opponent is not None and kinds_in(env.observation_spec()):
        env = TeamMatch(env, opponent, team)
    elif opponent is not None or env.players == 2:
        env = Match(env, "random" if opponent is None else opponent)
    quotas = [len(range(row, episodes, env.batch_size)) for row in range(env.batch_size)]
    finished: list[EpisodeSummary] = []
    capped = 0
    act = algorithm.rollout_step if explore else algorithm.predict_step
    with (
        seeded(seed or 0, device),
        generators,
        mode(algorithm, training=False),
        using_threads(algorithm, env),
        torch.no_grad(),
    ):
        while any(quotas):
            # A row cannot be reset alone, so one that is cut off waits until all rows start over.
            playing = {row for row, quota in enumerate(quotas) if quota}
            tracker, state = EpisodeTracker(env), algorithm.initial_state(env.batch_size)
            on_step(time_step := env.reset())
            require_step(act(time_step.to(device), state), algorithm, env.batch_size, act.__name__)
            while playing:
                action, state, _ = act(time_step.to(device), state)
                on_step(time_step := env.step(action))
                tracker.observe(time_step.step_type.tolist())
                just_ended = tracker.update(nest.index(time_step, None))
                ended = {episode.row: episode for episode in just_ended if episode.row in playing}
                too_long = (tracker.lengths >= max_episode_steps).nonzero()[0].tolist()
                cut = playing.intersection(too_long) - ended.keys()
                for episode in (*ended.values(), *map(tracker.end, sorted(cut))):
                    finished.append(episode)
                    quotas[episode.row] -= 1
                    on_episode(episode.row)
                playing = {row for row in playing - cut if quotas[row]}
                capped += len(cut)
                time_step = env.skip_last()
    if capped:
        warnings.warn(
            f"{capped} of {episodes} episodes had not ended after max_episode_steps="
            f"{max_episode_steps} steps. They count with their return so far.",
            stacklevel=3,
        )
    returns, lengths = [e.total_reward for e in finished], [e.length for e in finished]
    metrics = summarize(finished)
    if isinstance(env, Match | TeamMatch):
        theirs = [episode.details.get(f"info/{OPPONENT_REWARD}/sum", 0.0) for episode in finished]
        signs = np.sign(np.subtract(returns, theirs))
        metrics |= {name: float(np.mean(signs == sign)) for name, sign in _OUTCOMES.items()}
    return Evaluation(returns, lengths, metrics, capped)
