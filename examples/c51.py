import torch
from torch import Tensor, nn

from alfcore import AlgStep, Experience, LossInfo, TimeStep, algorithms, networks, options, specs
from alfcore.distributions import Categorical
from alfcore.nest import Nest
from alfcore.updates import LinearSchedule, Scheduled


class C51(algorithms.OffPolicy):
    """Learns each action's distribution of returns (Bellemare et al. 2017)."""

    atoms: options.Count = 51
    value_limit: options.Positive = 10.0
    """The largest return in size."""
    epsilon: Scheduled = Scheduled(LinearSchedule(1.0, 0.02, until=0.15))

    def build(self) -> None:
        super().build()
        spec, encoder = self.action_spec, self.build_encoder()
        if not isinstance(spec, specs.BoundedTensorSpec) or spec.is_continuous or spec.shape:
            raise algorithms.UnsupportedSpecError(f"C51 needs one discrete action, not {spec}.")
        self.support = nn.Buffer(torch.linspace(-1, 1, self.atoms))  # in units of value_limit
        head = networks.build_backbone(encoder.output_spec.numel, **self.backbone_options())
        head.append(nn.Linear(head.output_size, spec.num_choices * self.atoms))
        head.append(nn.Unflatten(-1, (spec.num_choices, self.atoms)))
        self.critic = nn.ModuleDict({"encoder": encoder, "head": head})
        self.target = self.build_target(self.critic)
        self.masks = specs.ActionMasks(self.observation_spec, spec)
        self.explore = algorithms.EpsilonGreedy(self.observation_spec, spec)
        self.state_spec = encoder.state_spec

    def policy(self, logits: Tensor, observation: Nest) -> Categorical:
        """From `[..., choices, atoms]`. Its mode is the best legal action."""
        mean = logits.softmax(-1) @ self.support
        return Categorical(mean, self.action_spec, *self.masks(observation))

    def logits_of(self, logits: Tensor, action: Tensor) -> Tensor:
        index = action.long() - int(self.action_spec.minimum)
        return logits.take_along_dim(index[..., None, None], -2).squeeze(-2)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        features, state = self.critic.encoder(self.percept(time_step), state, time_step.is_first())
        return AlgStep(self.policy(self.critic.head(features), time_step.observation).mode, state)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        greedy, state, _ = self.predict_step(time_step, state)
        return AlgStep(self.explore(greedy, time_step, self.epsilon), state)

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        batch, target = self.transitions(experience), self.target.network
        later = target.head(batch.next_features(target.encoder, state)[0])
        chances = self.logits_of(later, self.policy(later, batch.next_observation).mode).softmax(-1)
        returns = batch.reward / self.value_limit + batch.discount * self.support[:, None, None]
        distance = returns.movedim(0, -1).clamp(-1, 1)[..., None] - self.support
        wanted = (chances[..., None] * (1 - distance.abs() * (self.atoms - 1) / 2).relu()).sum(-2)
        features, state = batch.features(self.critic.encoder, state)
        logits = self.logits_of(self.critic.head(features), batch.action)
        loss = -(wanted * logits.log_softmax(-1)).sum(-1)
        return AlgStep(state=state, info=LossInfo({"value": loss}, priority=loss))
