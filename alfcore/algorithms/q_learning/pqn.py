"""The parallelised Q-network (Gallici et al. 2025)."""

from collections.abc import Sequence

from torch import Tensor
from typing_extensions import override

from alfcore import ops
from alfcore.algorithms.base.value_based import ValueBased
from alfcore.algorithms.toolkit.exploration import EpsilonGreedy
from alfcore.algorithms.toolkit.option_groups import RewardOptions, RolloutOptions, ValueHeadOptions
from alfcore.nest import Nest
from alfcore.networks import MLP, Activation, Backbone
from alfcore.options import Count, Fraction, Positive
from alfcore.specs import ActionMasks
from alfcore.steps import AlgStep, Experience, TimeStep
from alfcore.updates import LinearSchedule, Phase, Rollout, Scheduled


class PQN(RolloutOptions, ValueHeadOptions, RewardOptions, ValueBased):
    """Q-learning on the latest rollout, with LayerNorm in place of replay and a target network.

    It takes discrete actions, and wants 16 or more environments, so that its batches are varied.

    Examples:
        >>> import alfcore
        >>> env = alfcore.make_env("CartPole-v1", num_envs=16, seed=0)
        >>> agent = PQN(env.observation_spec(), env.action_spec())
        >>> alfcore.train(agent, env, steps=400, progress=False).metrics["train/loss/value"] > 0
        True
    """

    hidden_sizes: Sequence[Count] = (128, 128)
    activation: Activation = "relu"
    backbone: Backbone | None = MLP(norm="layer")
    learning_rate: Scheduled = Scheduled(LinearSchedule(1e-3))
    max_grad_norm: Positive | None = 10.0
    unroll_length: Count | None = 32
    epochs: Count = 2
    batch_size: Count = 128
    td_lambda: Fraction = 0.65
    """The lambda of the returns: from one-step targets (0) to the rollout's own returns (1)."""
    epsilon: Scheduled = Scheduled(LinearSchedule(1.0, 0.01, until=0.1), Fraction)
    """The probability of a random legal action."""

    @override
    def build(self) -> None:
        super().build()
        self.require_actions("discrete actions", lambda leaf: leaf.is_discrete, "SAC or PPO")
        if self.critic_only:
            raise ValueError("PQN acts by its critic, so no leaf can be critic_only. Use PPO.")
        self.critic = self.build_critic(dueling=False)
        self.masks = ActionMasks(self.observation_spec, self.action_spec)
        self.epsilon_greedy = EpsilonGreedy(self.observation_spec, self.action_spec)
        self.state_spec = self.critic.encoder.state_spec

    def greedy_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        """The best legal action, with its Q as the `info`."""
        features, state = self.critic.encoder(self.percept(time_step), state, time_step.is_first())
        action, outputs = self.critic.best(features, self.masks(time_step.observation))
        return AlgStep(action, state, self.critic.values.mean(outputs))

    @override
    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        greedy = self.greedy_step(time_step, state)
        return greedy._replace(output=self.epsilon_greedy(greedy.output, time_step, self.epsilon))

    @override
    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        return self.greedy_step(time_step, state)._replace(info=())

    def value(self, time_step: TimeStep, state: Nest) -> Tensor:
        """The largest Q of a step, `[B]`."""
        return self.unscaled(self.greedy_step(time_step, state).info)

    @override
    def preprocess_experience(self, experience: Experience) -> Experience:
        """The `extras` are the lambda-returns, which bootstrap from the best Q while acting."""
        steps = self.with_scalar_reward(experience.time_step)
        terms = steps.reward, experience.rollout_info, steps.step_type, steps.discount
        return experience._replace(extras=ops.td_lambda_return(*terms, self.gamma, self.td_lambda))

    @override
    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        steps, critic = experience.time_step, self.critic
        features, state = critic.encoder(self.percept(steps), state, steps.is_first())
        outputs = critic.values.outputs(features, experience.action)
        info = critic.loss(outputs, critic.head.target_for(experience.extras), name="value")
        return AlgStep(features, state, info)

    @override
    def phases(self) -> list[Phase]:
        window = self.sequence_length if self.memory else 1
        source = Rollout(self.unroll_length, self.epochs, self.batch_size, window, bootstrap=False)
        return [self.phase(source=source)]
