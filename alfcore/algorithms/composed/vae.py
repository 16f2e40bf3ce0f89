"""Representations that learn by decoding: the VAE (Kingma and Welling 2014), and MERLIN's
memory-based predictor (Wayne et al. 2018).
"""

from collections.abc import Sequence
from typing import ClassVar

import torch
from torch import Tensor

from alfcore import ops
from alfcore.algorithms.composed.parts import Part
from alfcore.nest import Nest
from alfcore.networks import (
    Belief,
    Decoders,
    EncodingNetwork,
    Evidence,
    GaussianLatent,
    LatentMemory,
    LeafDecoders,
    LeafEncoders,
    ScalarHead,
    mlp,
)
from alfcore.options import Count, Fraction, Positive
from alfcore.specs import TensorSpec
from alfcore.steps import AlgStep, Experience, LossInfo, TimeStep
from alfcore.updates import Scheduled


class VAE(Part):
    """A variational autoencoder: a representation from which the observation can be decoded."""

    omitted_options: ClassVar = {"memory", "memory_size", "sequence_length", "gamma"}

    hidden_sizes: Sequence[Count] = (64,)
    latent_size: Count = 16
    """The width of the latent, which is what the controller sees."""
    latent_weight: Scheduled = Scheduled(0.02)
    """The weight of the KL divergence. At 1, decoders take a normalised leaf for mere noise."""
    decoders: Decoders = None
    """Replacements for the default decoders, by observation path."""

    def build(self) -> None:
        super().build()
        seen, layers = self.percept_spec.observation, (self.hidden_sizes, self.activation)
        self.encoder = EncodingNetwork(seen, encoders=self.encoders, **self.backbone_options())
        self.decoder = LeafDecoders(self.latent_size, seen, *layers, self.decoders)
        self.output_spec = TensorSpec(self.latent_size)
        self.build_latent()

    def build_latent(self) -> None:
        self.latent = GaussianLatent(self.encoder.output_spec.numel, self.latent_size)

    def infer(self, time_step: TimeStep, state: Nest, noise: Tensor) -> tuple[Belief, Nest]:
        """The latent of a step or a sequence, drawn with this standard normal noise."""
        return self.latent(self.encoder(self.percept(time_step))[0], noise), state

    def noise(self, time_step: TimeStep) -> Tensor:
        return torch.randn_like(self.no_noise(time_step))

    def no_noise(self, time_step: TimeStep) -> Tensor:
        like = time_step.discount
        return torch.zeros(*like.shape, self.latent_size, device=like.device)

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        belief, state = self.infer(time_step, state, noise := self.noise(time_step))
        return AlgStep(belief.latent, state, noise)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        belief, state = self.infer(time_step, state, self.no_noise(time_step))
        return AlgStep(belief.latent, state)

    def train_step(self, experience: Experience, state: Nest) -> AlgStep:
        belief, state = self.infer(experience.time_step, state, experience.rollout_info)
        return AlgStep(belief.latent, state, self.loss(experience, belief))

    def loss(self, experience: Experience, belief: Belief) -> LossInfo:
        errors = self.decoder.losses(belief.latent, self.percept(experience.time_step).observation)
        losses = {"kl": self.latent_weight * belief.kl, "observation": errors.get("", errors)}
        return LossInfo(losses, {"kl": belief.kl})


class MemoryBasedPredictor(VAE):
    """A VAE whose prior reads a memory of earlier latents. It also decodes rewards and returns."""

    memory = "external"

    gamma: Fraction = 0.99
    memory_size: Count = 64
    sequence_length: Count = 16
    memory_rows: Count = 32
    """How many earlier latents the memory holds."""
    read_keys: Count = 2
    """How many latents are looked up in the memory at each step."""
    td_lambda: Fraction = 0.8
    """The lambda of the returns that are decoded."""
    value_limit: Positive = 2000.0
    """The largest absolute value of a return or a reward that can be decoded."""

    def build_latent(self) -> None:
        self.action_encoder = LeafEncoders(self.action_spec)
        acted, size, width = self.action_encoder.output_spec, self.latent_size, self.memory_size
        inputs = Evidence(self.encoder.output_spec, acted, self.output_spec)
        self.core = LatentMemory(inputs, width, self.memory_rows, self.read_keys)
        self.state_spec = self.core.state_spec
        self.before_action = mlp(size, [width], self.activation)
        self.after_action = mlp(size + acted.numel, [width], self.activation)
        self.value_head, self.return_head, self.reward_head = (
            ScalarHead(width, self.value_limit) for _ in range(3)
        )

    def evidence(self, time_step: TimeStep, noise: Tensor) -> Evidence:
        """The input of the core."""
        seen, _ = self.encoder(self.percept(time_step))
        return Evidence(seen, self.action_encoder(time_step.prev_action)[0], noise)

    def infer(self, time_step: TimeStep, state: Nest, noise: Tensor) -> tuple[Belief, Nest]:
        return self.core(self.evidence(time_step, noise), state, time_step.is_first())

    def loss(self, experience: Experience, belief: Belief) -> LossInfo:
        steps = self.with_scalar_reward(experience.time_step)
        before = self.before_action(belief.latent)
        action = self.action_encoder(steps.prev_action)[0].roll(-1, 0)
        after = self.after_action(torch.cat([belief.latent, action], -1))
        terms = steps.reward, self.value_head(before), steps.step_type, steps.discount
        returns = ops.td_lambda_return(*terms, self.gamma, self.td_lambda)
        losses = {
            "reward": self.reward_head.loss(after, steps.reward.roll(-1, 0)),
            "value": self.value_head.loss(before, returns),
            "return": self.return_head.loss(after, returns),
        }
        return super().loss(experience, belief).with_losses(**losses)
