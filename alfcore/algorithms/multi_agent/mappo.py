"""Multi-agent PPO (Yu et al. 2022)."""

from collections.abc import Mapping
from typing import ClassVar

from typing_extensions import override

from alfcore.algorithms.policy_gradient.ppo import PPO
from alfcore.algorithms.toolkit.agent_group import GlobalState
from alfcore.options import Count, Fraction


class MAPPO(PPO):
    """PPO for several agents, with a critic that sees the global state beside the agent's own view.

    It is on-policy, and takes continuous, discrete and mixed actions. Each agent acts on its own
    observation alone. Without a state from the environment, the critic sees all observations.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("alfcore/Harvest", num_envs=8, seed=0)
        >>> agent = MAPPO(env.observation_spec(), env.action_spec(), epochs=1)
        >>> agent.learners["agent"].critic_only
        ('global_state',)
        >>> "episode/return/agent_1" in alfcore.train(agent, env, 500, progress=False).metrics
        True
    """

    reads_global_state: ClassVar = True

    gae_lambda: Fraction = 0.9
    epochs: Count = 5
    batch_size: Count = 512

    @override
    def build(self) -> None:
        if isinstance(self.observation_spec, Mapping) and GlobalState.key in self.observation_spec:
            self.critic_only = (*self.critic_only, GlobalState.key)
        super().build()
