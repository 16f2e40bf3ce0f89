"""DIAYN finds skills on a point mass, with no reward from the task: python -m examples.skills"""

from os import PathLike

import torch

import alfcore
from alfcore.algorithms import DIAYN, SAC, Agent
from alfcore.environments import FunctionalEnvironment, Transition
from alfcore.specs import BoundedTensorSpec


class PointMass(FunctionalEnvironment):
    """A point in a square. It starts in the middle, and the action is its velocity."""

    observation_spec = action_spec = BoundedTensorSpec(2, torch.float32, -1, 1)
    max_episode_steps = 40

    def reset(self, batch_size: int) -> torch.Tensor:
        return torch.zeros(batch_size, 2, device=self.device)

    def step(self, state: torch.Tensor, action: torch.Tensor) -> Transition:
        nothing = torch.zeros_like(state[:, 0])
        return Transition((state + 0.05 * action).clamp(-1, 1), nothing, nothing > 0)


def make_agent(observation_spec: object, action_spec: object, seed: int = 0) -> Agent:
    return Agent(observation_spec, action_spec, reward=DIAYN, controller=SAC, seed=seed)


def paths(agent: Agent, episodes: int) -> tuple[torch.Tensor, torch.Tensor, float]:
    """Exploring episodes: their positions, `[T, B, 2]`, and skills, `[B]`.

    Also the share of all their steps at which the discriminator names the right skill.
    """
    collector = alfcore.training.Collector(agent, alfcore.make_env(PointMass, episodes, seed=1))
    experience = collector.collect(PointMass.max_episode_steps)
    skills, guesses = (
        experience.rollout_info["reward"],
        agent.parts.reward.guess(experience.time_step),
    )
    accuracy = (guesses.mode == skills)[1:].float().mean().item()
    return experience.time_step.observation, skills[0], accuracy


def main(out: str | PathLike[str] = "skills.png") -> None:
    from matplotlib.figure import Figure

    env = alfcore.make_env(PointMass, num_envs=8)
    agent = make_agent(env.observation_spec(), env.action_spec())
    alfcore.train(agent, env, steps=30_000)
    positions, skills, accuracy = paths(agent, 100)
    figure = Figure(figsize=(5, 5))
    axes = figure.add_subplot(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05), title="One colour a skill")
    for path, skill in zip(positions.unbind(1), skills.tolist(), strict=True):
        axes.plot(*path.T.numpy(), color=f"C{skill}", alpha=0.5)
    figure.savefig(out)
    print(f"The discriminator's success is {accuracy:.0%}. The skills are drawn in {out}.")


if __name__ == "__main__":
    main()
