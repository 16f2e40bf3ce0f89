"""An algorithm that is composed of parts."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor

from alfcore import nest
from alfcore.algorithms.base.algorithm import Algorithm
from alfcore.algorithms.base.replaying import replay_windows
from alfcore.algorithms.composed.end_to_end import end_to_end
from alfcore.algorithms.composed.parts import Part, RewardPart
from alfcore.algorithms.naming import Factory, from_factory
from alfcore.algorithms.toolkit.option_groups import WindowOptions
from alfcore.algorithms.toolkit.protocols import HasMemory
from alfcore.distributions import compute_log_probability
from alfcore.nest import Nest
from alfcore.networks import Backbone, Memory, mode
from alfcore.seeding import derive_seed
from alfcore.specs import ACTION_MASK, clip_to_spec
from alfcore.steps import AlgStep, Experience, TimeStep, is_eager
from alfcore.updates import Fit, Phase, Rollout, Source

ROLES = {"reward": RewardPart, "representation": Part, "controller": Algorithm}
_FOR_CONTROLLER = ("memory", "backbone", "critic_backbone")
_WINDOW, _BURN_IN = 16, 4


class Agent(Algorithm):
    """A controller that acts on a learned representation, or for a learned reward, or both.

    Each part trains by its own losses, and its state, info and metrics stand under its name.

    Examples:
        >>> import alfcore
        >>> from functools import partial
        >>> from alfcore.algorithms import DIAYN, PPO
        >>> env = alfcore.make_env("Pendulum-v1", num_envs=8, seed=0)
        >>> specs = env.observation_spec(), env.action_spec()
        >>> agent = Agent(*specs, reward=DIAYN, controller=partial(PPO, epochs=1))
        >>> "train/reward/accuracy" in alfcore.train(agent, env, steps=500, progress=False).metrics
        True
    """

    omitted_options: ClassVar = {"learning_rate", "optimizer", "max_grad_norm"}

    controller: Factory = "sac"
    """Chooses the actions. A name, module:Class in a command, or a callable of the two specs."""
    representation: Factory | None = None
    """A part whose output the controller sees in place of the observation."""
    reward: Factory | None = None
    """A part that replaces the reward. The controller also sees its output."""
    controller_options: Mapping[str, Any] | None = None
    """Options for the controller, as functools.partial would set them."""
    representation_options: Mapping[str, Any] | None = None
    """Options for the representation."""
    reward_options: Mapping[str, Any] | None = None
    """Options for the reward part."""
    memory: Memory = None
    """A recurrent core in the controller."""
    backbone: Backbone | None = None
    """Builds the hidden layers of the controller's networks."""
    critic_backbone: Backbone | None = None
    """Builds the hidden layers of the controller's critic, if they differ from its actor's."""
    critic_only: Sequence[str] = ()
    """Paths of observation leaves that only the controller's critic reads."""
    end_to_end: bool = False
    """Let the controller's losses train the representation too, beside that part's own."""

    def build(self) -> None:
        self.parts: Any = torch.nn.ModuleDict()
        passed = {name: self.options[name] for name in _FOR_CONTROLLER if self.options.get(name)}
        passed |= {"critic_only": ["critic_only"]} if self.critic_only else {}
        for name in ROLES:
            options = self.options[f"{name}_options"] or {}
            if self.options[name]:
                self._add(name, {**options, **(passed if name == "controller" else {})})
            elif options:
                raise ValueError(f"{name}_options are given, but no {name}.")
        controller: Any = self.parts["controller"]
        if self.end_to_end and not (self.representation and controller.phases()):
            raise ValueError("end_to_end needs a representation, and a controller with a loss.")
        if set(controller.critic_only) - {"critic_only"}:
            raise ValueError("Give critic_only to the Agent, and not to its controller.")
        if self.reward and controller.options.get("reward_weights"):
            raise ValueError("Give reward_weights to the reward part, and not to the controller.")
        self.state_spec = {name: part.state_spec for name, part in self.parts.items()}
        self.train_state_spec = {
            name: part.state_spec if part.train_state_spec is None else part.train_state_spec
            for name, part in self.parts.items()
        }
        parts: list[Any] = list(self.parts.values())
        if self.reward:
            parts[0].adapt_to(controller)
        compares = any(part.learns_from == "both" and part.phases() for part in parts)
        vars(self).update(
            plays_both_seats=controller.plays_both_seats,
            learns_from="both" if compares else controller.learns_from,
            skipped_checks=set().union(*(part.skipped_checks for part in parts)),
        )
        if any(is_eager(part.rollout_step) for part in parts):
            self.eager_methods.add("rollout_step")
        if any(is_eager(part.predict_step) for part in parts):
            self.eager_methods.add("predict_step")

    def initial_train_state(self, stored: Nest, batch_size: int) -> Nest:
        parts = self.parts.items()
        return {name: part.initial_train_state(stored[name], batch_size) for name, part in parts}

    def rollout_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        steps = self._act(time_step, state, lambda part: part.rollout_step)
        info = {name: step.info for name, step in steps.items()}
        info["reward_output"] = steps["reward"].output if self.reward else ()
        return AlgStep(steps["controller"].output, {n: s.state for n, s in steps.items()}, info)

    def predict_step(self, time_step: TimeStep, state: Nest) -> AlgStep:
        steps = self._act(time_step, state, lambda part: part.predict_step)
        return AlgStep(steps["controller"].output, {n: s.state for n, s in steps.items()})

    def after_iteration(self, experience: Experience) -> None:
        seen = {name: self.experience_of(name, experience) for name in self.parts}
        for name, part in self.parts.items():
            part.after_iteration(seen[name])

    def phases(self) -> list[Phase]:
        """The controller's come first, so that they see the representation that acted."""
        own = {name: part.phases() for name, part in reversed(list(self.parts.items()))}
        controller = self.parts["controller"]
        is_recurrent = self.representation and nest.flatten(self.state_spec["representation"])
        if is_recurrent and isinstance(controller, WindowOptions):  # as for a memory of its own
            windows = replay_windows(controller)
            own["controller"] = [
                dataclasses.replace(phase, source=phase.source.with_windows(**windows))
                for phase in own["controller"]
            ]
        first = [*own["controller"], *controller.fits()]
        leading = first[0].source if first else Rollout()
        phases = [self._nested(name, phase, leading) for name in own for phase in own[name]]
        return [end_to_end(self, phases[0]), *phases[1:]] if self.end_to_end else phases

    def fits(self) -> list[Fit]:
        def nested(name: str, fit: Fit) -> Fit:
            def procedure(windows: Experience) -> Mapping[str, float]:
                return fit.procedure(self.experience_of(name, windows))

            return dataclasses.replace(fit, procedure=procedure, name=f"{name}/{fit.name}")

        return [nested(name, fit) for name, part in self.parts.items() for fit in part.fits()]

    def logged_learning_rates(self) -> dict[str, float]:
        each = {name: part.logged_learning_rates() for name, part in self.parts.items()}
        return {f"{name}/{key}": rate for name in each for key, rate in each[name].items()}

    def experience_of(self, name: str, experience: Experience) -> Experience:
        """The agent's experience as one of its parts sees it. Call it without gradient."""
        steps, info = experience.time_step, experience.rollout_info

        def own(name: str) -> Experience:
            seen = steps._replace(observation=self._shown(name, steps.observation, outputs))
            state = experience.state[name]
            return experience._replace(time_step=seen, rollout_info=info[name], state=state)

        outputs = {"reward": info["reward_output"]}
        with mode(self, training=False):
            if self.reward and name != "reward":
                steps = steps._replace(reward=self._paid(own("reward")))
            if self.representation and name == "controller":
                part, batch = self.parts.representation, own("representation")
                state = part.initial_train_state(nest.index(batch.state, 0), batch.valid.shape[1])
                outputs["representation"] = part.train_step(batch, state).output
        return own(name)

    def _paid(self, experience: Experience) -> Tensor:
        part, shape = self.parts.reward, tuple(experience.valid.shape)
        reward = part.reward(experience)
        if not isinstance(reward, Tensor) or reward.shape != shape:
            got = tuple(reward.shape) if isinstance(reward, Tensor) else type(reward).__name__
            raise ValueError(
                f"{type(part).__name__}.reward must return a tensor of [T, B], here {shape}, but "
                f"returned {got}."
            )
        return reward

    def _log_probability(self, experience: Experience) -> Tensor:
        controller, seen = self.parts.controller, self.experience_of("controller", experience)
        with mode(self, training=False), torch.no_grad():
            policy, _ = controller.action_distribution(seen.time_step, nest.index(seen.state, 0))
        return compute_log_probability(policy, clip_to_spec(seen.action, self.action_spec))

    def _has_memory(self) -> bool:
        controller, states = self.parts.controller, self.state_spec.get("representation", ())
        return bool(
            (isinstance(controller, HasMemory) and controller.memory) or nest.flatten(states)
        )

    def _add(self, name: str, options: dict[str, Any]) -> None:
        outputs = {known: part.output_spec for known, part in self.parts.items()}
        specs = self._shown(name, self.observation_spec, outputs), self.action_spec
        seed = derive_seed(self.seed, list(ROLES).index(name))
        part = from_factory(self.options[name], specs, seed, options)
        role = next((role for role, kind in ROLES.items() if isinstance(part, kind)), None)
        if role != name:
            raise ValueError(
                f"The {name} cannot be a {type(part).__name__}, which is "
                f"{f'a {role}' if role else 'no Algorithm'}."
            )
        self.parts[name] = part

    def _shown(self, name: str, observation: Nest, outputs: Mapping[str, Nest]) -> Nest:
        """The observation of a part, or its spec, given the outputs of the parts before it."""
        if name == "reward":
            return observation
        hidden = tuple(nest.get_field(observation, path) for path in self.critic_only)
        for path in self.critic_only:
            observation = nest.set_field(observation, path, ())
        if name == "representation":
            return observation
        entries = observation if isinstance(observation, Mapping) else {"observation": observation}
        if self.representation:
            entries = {key: entries[key] for key in entries.keys() & {ACTION_MASK}}
        added = {f"{part}_output": output for part, output in outputs.items()}
        added = {k: v for k, v in (added | {"critic_only": hidden}).items() if nest.flatten(v)}
        return {**entries, **added} if added else observation

    def _act(
        self, time_step: TimeStep, state: Nest, method: Callable[[Any], Any]
    ) -> dict[str, AlgStep]:
        steps: dict[str, AlgStep] = {}
        for name, part in self.parts.items():
            outputs = {known: step.output for known, step in steps.items()}
            seen = time_step._replace(observation=self._shown(name, time_step.observation, outputs))
            steps[name] = method(part)(seen, state[name])
            if name == "reward":  # whose reward is known only in training
                time_step = time_step._replace(reward=torch.zeros_like(time_step.discount))
        return steps

    def _nested(self, name: str, phase: Phase, leading: Source) -> Phase:
        """A part's phase, which sees the agent's experience as that part does."""
        reads_policy = name == "reward" and self.parts.reward.reads_policy
        source = phase.source if name == "controller" else phase.source.beside(leading)
        if reads_policy and self._has_memory():
            burn_in = leading.burn_in if leading.replay else _BURN_IN
            source = source.with_windows(window=_WINDOW, burn_in=burn_in)

        def view(experience: Experience) -> Experience:
            own = self.experience_of(name, experience)
            if reads_policy:
                own = own._replace(extras=self._log_probability(experience))
            return phase.view(own) if phase.view else own

        return dataclasses.replace(
            phase,
            name=f"{name}/{phase.name}" if phase.name else name,
            source=source,
            view=view,
            initial_state=phase.initial_state or self.parts[name].initial_train_state,
        )
