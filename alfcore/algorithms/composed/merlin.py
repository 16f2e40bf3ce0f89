"""MERLIN (Wayne et al. 2018), with PPO's policy loss."""

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from alfcore.algorithms.base.actor_critic import ActorCriticState, Estimates
from alfcore.algorithms.composed.vae import MemoryBasedPredictor
from alfcore.algorithms.policy_gradient.ppo import PPO
from alfcore.distributions import get_mode
from alfcore.networks import (
    ActionHeads,
    Belief,
    Core,
    Decoders,
    Evidence,
    LatentMemory,
    Projection,
    Reader,
    build_backbone,
)
from alfcore.options import Count
from alfcore.specs import TensorSpec, clip_to_spec
from alfcore.steps import AlgStep, Experience, TimeStep
from alfcore.updates import Phase

_SHARED = ["seed", "gamma", "reward_weights", "normalize_observations", "encoders", "decoders"]
_SHARED += ["latent_size", "memory_size", "memory_rows", "read_keys"]


class _SharedMemory(Core):
    """The predictor's step and then the policy's, as the reading of both decides what is kept."""

    def __init__(self, model: LatentMemory, size: int, keys: int) -> None:
        super().__init__(model.input_spec)
        self.model, self.reader = model, Reader(model.memory.dim, model.memory, size, keys)
        self.output_spec = TensorSpec(model.memory.dim + self.reader.output_size), model.output_spec
        self.state_spec = model.state_spec, self.reader.state_spec

    def step(self, inputs: Evidence, state: Any) -> tuple[tuple[Tensor, Belief], Any]:
        belief, model = self.model.step(inputs, state[0])
        latent = belief.latent.detach()
        recalled, reader, memory = self.reader(latent, state[1], model.memory)
        return (torch.cat([latent, recalled], -1), belief), (model._replace(memory=memory), reader)


class Merlin(PPO):
    """PPO whose policy reads the memory of a predictor, which the policy's loss does not train.

    It is on-policy, always has memory, and takes any actions.
    """

    omitted_options: ClassVar = {"memory", "critic_only", "share_features"}
    memory = "external"

    hidden_sizes: Sequence[Count] = (64,)
    epochs: Count = 4
    latent_size: Count = 16
    """The width of a latent."""
    memory_rows: Count = 32
    """How many earlier latents the memory holds."""
    read_keys: Count = 2
    """How many latents are looked up at each step, by the predictor and again by the policy."""
    decoders: Decoders = None
    """Replacements for the default decoders, by observation path."""

    def build_networks(self) -> None:
        specs = self.observation_spec, self.action_spec
        self.predictor = MemoryBasedPredictor(*specs, **{n: self.options[n] for n in _SHARED})
        self.normalizer = None  # the predictor has one
        self.core = _SharedMemory(self.predictor.core, self.memory_size, self.read_keys)
        size = self.core.output_spec[0].numel
        self.policy_layers = build_backbone(size, **self.backbone_options())
        self.value_layers = build_backbone(size, **self.backbone_options(critic=True))
        self.policy = ActionHeads(self.policy_layers.output_size, *specs, self.heads)
        self.value_head = Projection(self.value_layers.output_size, (), 1.0)
        self.state_spec = ActorCriticState(self.core.state_spec)

    def estimate(
        self, time_step: TimeStep, state: ActorCriticState, noise: Tensor | None = None
    ) -> tuple[Estimates, ActorCriticState]:
        noise = self.predictor.noise(time_step) if noise is None else noise
        evidence = self.predictor.evidence(time_step, noise)
        (features, belief), memory = self.core(evidence, state.actor, time_step.is_first())
        policy = self.policy(self.policy_layers(features), time_step.observation)
        value = self.value_head(self.value_layers(features))
        return Estimates(policy, value, (features, belief), noise), state._replace(actor=memory)

    def predict_step(self, time_step: TimeStep, state: ActorCriticState) -> AlgStep:
        recalled, state = self.estimate(time_step, state, self.predictor.no_noise(time_step))
        return AlgStep(clip_to_spec(get_mode(recalled.policy), self.action_spec), state)

    def train_step(self, experience: Experience, state: ActorCriticState) -> AlgStep:
        recalled, state = self.estimate(experience.time_step, state, experience.rollout_info.noise)
        features, belief = recalled.features
        info = self.loss(experience, recalled._replace(features=features))
        predicted = self.predictor.loss(experience, belief)
        info = info.with_losses(predictor=predicted.losses).with_metrics(
            predictor=predicted.metrics
        )
        return AlgStep(features, state, info)

    def after_iteration(self, experience: Experience) -> None:
        super().after_iteration(experience)
        self.predictor.after_iteration(experience)

    def phases(self) -> list[Phase]:
        [phase] = super().phases()
        source = dataclasses.replace(phase.source, bootstrap=True)  # type: ignore[type-var]
        return [dataclasses.replace(phase, source=source)]
