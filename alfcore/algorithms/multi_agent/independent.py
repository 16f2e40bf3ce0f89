"""Independent learners: any single-agent algorithm, for each group of agents."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from typing_extensions import override

from alfcore import nest
from alfcore.algorithms.base.algorithm import Algorithm, UnsupportedSpecError
from alfcore.algorithms.multi_agent.grouping import Grouping
from alfcore.algorithms.naming import Factory, built_in, from_factory
from alfcore.algorithms.toolkit.agent_group import AgentGroup
from alfcore.algorithms.toolkit.option_groups import AgentOptions
from alfcore.algorithms.toolkit.past_selves import PastSelves
from alfcore.nest import Nest
from alfcore.nest.structure import join_path
from alfcore.networks.network import has_batch_norm
from alfcore.options import options_of
from alfcore.seeding import derive_seed
from alfcore.specs import (
    Agents,
    TensorSpec,
    distributions_to_params,
    map_params,
    params_to_distributions,
    to_distribution_param_spec,
)
from alfcore.specs.agents import AGENTS, STATE, with_agent_axis
from alfcore.steps import AlgStep, Experience, TimeStep, eager, is_eager
from alfcore.updates import Fit, Phase

Acting = Callable[[Any, TimeStep, Nest], AlgStep]
"""A step of a learner, as a function of that learner, its agents' steps and their state."""


class MultiAgentState(NamedTuple):
    """What a `MultiAgent` carries from step to step."""

    learners: Nest
    """By group, the state of each of its agents, `[B, size, ...]`."""
    was_alive: Nest
    """By kind, the agents that acted on the step before."""
    side: Any = ()
    """In self-play, the number of the side that learns in this episode, `[B]`."""


class MultiAgent(AgentOptions, Algorithm):
    """Several agents, with a single-agent algorithm as the learner of each group.

    Any such algorithm becomes one of these when it is given the specs of several agents, so `PPO`
    is then IPPO. A learner sees each agent as one more environment, and an absent agent's steps as
    not valid.

    Attributes:
        learners: The algorithm of each group, by its name.
        trained: The names of the groups that are not frozen.
        agent_groups: The `AgentGroup` of each.

    Examples:
        >>> import alfcore
        >>> from alfcore.algorithms import PPO
        >>> env = alfcore.make_env("alfcore/Harvest", num_envs=8, env_kwargs={"teams": 2})
        >>> agent = PPO(env.observation_spec(), env.action_spec(), groups="teams", epochs=1)
        >>> type(agent).__name__, list(agent.learners)
        ('MultiAgent', ['red', 'blue'])
        >>> "episode/return/red" in alfcore.train(agent, env, steps=500, progress=False).metrics
        True
    """

    takes_agents: ClassVar = True
    omitted_options: ClassVar = {"learning_rate", "optimizer", "max_grad_norm"}

    learner: Factory = "ppo"
    """Each group's algorithm. A name, module:Class in a command, or a callable of the two specs."""
    learner_options: Mapping[str, Any] | None = None
    """Options for it, as functools.partial would set them."""

    @override
    def build(self) -> None:
        self.agents = agents = Agents(self.observation_spec, self.action_spec)
        if not agents:
            raise UnsupportedSpecError("These specs are of one agent. Use PPO, DQN or SAC.")
        self.agent_groups: dict[str, AgentGroup] = {}
        self.learners: dict[str, Any] = {}
        others = self.group_learners or {}
        self.grouping = grouping = Grouping(agents, self.groups, [*self.frozen, *others])
        frozen = {group for name in self.frozen for group in grouping.groups_in(name)}
        factories = {group: others[name] for name in others for group in grouping.groups_in(name)}
        for name, members in grouping.members.items():
            self._add(name, members, factories.get(name))
            if name in frozen:
                self.learners[name].requires_grad_(False)
        # A list, as a ModuleDict refuses some names, such as "train".
        self.members = nn.ModuleList(self.learners.values())
        self.trained = [name for name in self.learners if name not in frozen]
        if not self.trained:
            raise ValueError(f"All groups are frozen, {list(self.learners)}, so none could learn.")

        sides = list(agents.sides.values())
        if self.self_play and len(sides) < 2:
            raise ValueError("self_play needs two or more teams or agents.")
        self.past_selves = PastSelves(self.members, self.seed) if self.self_play else None
        side_of = [next(n for n, own in enumerate(sides) if name in own) for name in agents.names]
        learning = {name for group in self.trained for name in self.agent_groups[group].names}
        learns = [name in learning for name in agents.names]
        self._side_of = nn.Buffer(torch.tensor(side_of), persistent=False)
        self._learns = nn.Buffer(torch.tensor(learns), persistent=False)
        learning_sides = [number for number, own in enumerate(sides) if learning & set(own)]
        self._learning_sides = nn.Buffer(torch.tensor(learning_sides), persistent=False)

        self.state_spec = MultiAgentState(
            {
                name: with_agent_axis(
                    to_distribution_param_spec(self.learners[name].state_spec), group.size
                )
                for name, group in self.agent_groups.items()
            },
            {kind: TensorSpec(len(names), torch.bool) for kind, names in agents.kinds.items()},
            TensorSpec((), torch.int64) if self.self_play else (),
        )
        self._adopt_traits()

    @override
    def initial_state(self, batch_size: int) -> Nest:
        def of_group(name: str) -> Nest:
            group = self.agent_groups[name]
            state = self.learners[name].initial_state(batch_size * group.size)
            return group.unfold(distributions_to_params(state), 0)

        learners = {name: of_group(name) for name in self.learners}
        return super().initial_state(batch_size)._replace(learners=learners)

    @override
    def rollout_step(self, time_step: TimeStep, state: MultiAgentState) -> AlgStep:
        return self.explore(lambda learner, *given: learner.rollout_step(*given), time_step, state)

    def explore(self, acting: Acting, time_step: TimeStep, state: MultiAgentState) -> AlgStep:
        """A rollout step in which the learners act by `acting`, and frozen groups by their best."""
        if self.self_play:
            sides = self._learning_sides
            drawn = sides[(len(sides) * torch.rand_like(time_step.discount)).long()]
            state = state._replace(side=torch.where(time_step.is_first(), drawn, state.side))
        steps = {}
        for number, (name, group) in enumerate(self.agent_groups.items()):
            learner, given = self.learners[name], self._given(name, time_step, state)
            if name not in self.trained:
                steps[name] = learner.predict_step(*given)._replace(info=())
                continue
            steps[name] = step = acting(learner, *given)
            if self.past_selves:
                learns = group.of_all(self.is_learning(state.side), 0)
                past = acting(self.past_selves.opponent[number], *given)  # type: ignore[index]
                output, memory = nest.where(
                    learns, *(distributions_to_params(each[:2]) for each in (step, past))
                )
                steps[name] = AlgStep(output, memory, step.info)
        infos = {name: self.agent_groups[name].unfold(x.info, 0) for name, x in steps.items()}
        return self._joined(steps, time_step, state)._replace(info=(infos, state.side))

    @override
    def predict_step(self, time_step: TimeStep, state: MultiAgentState) -> AlgStep:
        steps = {
            name: learner.predict_step(*self._given(name, time_step, state))
            for name, learner in self.learners.items()
        }
        return self._joined(steps, time_step, state)

    def is_learning(self, side: Any) -> Tensor:
        """For each agent whether it learns: `[N]`, or `[*side.shape, N]` in self-play."""
        return self._learns & (side[..., None] == self._side_of) if self.self_play else self._learns

    def experience_of(self, name: str, experience: Experience) -> Experience:
        """The environments' experience as a group's learner sees it, `[T, B * size]`."""
        group, steps = self.agent_groups[name], experience.time_step
        infos, side = experience.rollout_info
        alive = steps.observation[AGENTS][group.kind]["alive"]
        was_alive = torch.cat([experience.state.was_alive[group.kind][:1], alive[:-1]])
        valid = group.repeat(experience.valid, 1) & group.of_kind(alive, 1)
        if self.self_play:
            valid = valid & group.of_all(self.is_learning(side), 1)
        return Experience(
            group.time_step(self._paid(steps, side), was_alive),
            group.of_kind(experience.action[group.kind], 1),
            group.fold(infos[name], 1),
            self._state_of(name, experience.state, 1),
            valid,
            *group.repeat((experience.weight, experience.extras), 1),
        )

    @override
    def after_iteration(self, experience: Experience) -> None:
        for name in self.trained:
            if (own := self.experience_of(name, experience)).valid.any():
                self.learners[name].after_iteration(own)
        if self.past_selves:
            self.past_selves.draw()

    @override
    def phases(self) -> list[Phase]:
        own = {name: self.learners[name].phases() for name in self.trained}
        if len({bool(phases[0].source.replay) for phases in own.values() if phases}) > 1:
            raise ValueError("The groups that learn must be all on-policy, or all off-policy.")
        return [self._nested(name, phase) for name in own for phase in own[name]]

    @override
    def fits(self) -> list[Fit]:
        def nested(name: str, fit: Fit) -> Fit:
            def procedure(windows: Experience) -> Mapping[str, float]:
                own = self.experience_of(name, windows)
                return fit.procedure(_columns(own, own.valid.any(0)))

            return dataclasses.replace(fit, procedure=procedure, name=self._label(name, fit.name))

        return [nested(name, fit) for name in self.trained for fit in self.learners[name].fits()]

    @override
    def logged_learning_rates(self) -> dict[str, float]:
        each = {name: self.learners[name].logged_learning_rates() for name in self.trained}
        return {self._label(name, key): rate for name in each for key, rate in each[name].items()}

    def _add(self, name: str, members: list[str], own_factory: Factory | None) -> None:
        factory = own_factory or self.learner
        options = {} if own_factory else dict(self.learner_options or {})
        kind = (
            built_in().get(factory.lower()) if isinstance(factory, str) else partial(factory).func
        )
        group = AgentGroup(self.agents, members, getattr(kind, "reads_global_state", False))
        # The first keeps the seed, so that one agent gets the weights of the algorithm alone.
        seed = derive_seed(self.seed, len(self.learners)) if self.learners else self.seed
        specs = group.observation_spec, group.action_spec
        learner = from_factory(factory, specs, seed, options)
        self.agent_groups[name], self.learners[name] = group, learner

    def _adopt_traits(self) -> None:
        first = self.learners[self.trained[0]]
        vars(self).update(
            learns_from=first.learns_from,
            ignores_rewards=first.ignores_rewards,
            skipped_checks=first.skipped_checks,
        )
        self.critic_only = [STATE] + [
            join_path(AGENTS, group.kind, "observation", path)
            for name, group in self.agent_groups.items()
            for path in self.learners[name].critic_only
        ]
        for method in ("rollout_step", "predict_step"):
            if any(is_eager(getattr(learner, method)) for learner in self.learners.values()):
                self.eager_methods.add(method)

    def _given(self, name: str, step: TimeStep, state: MultiAgentState) -> tuple[TimeStep, Nest]:
        """The arguments of a learner's step."""
        group = self.agent_groups[name]
        own = group.time_step(self._paid(step, state.side), state.was_alive[group.kind])
        return own, self._state_of(name, state, 0)

    def _state_of(self, name: str, state: MultiAgentState, axis: int) -> Nest:
        folded = self.agent_groups[name].fold(state.learners[name], axis)
        return params_to_distributions(folded, self.learners[name].state_spec)

    def _paid(self, step: TimeStep, side: Any) -> TimeStep:
        """The step with the reward that the agents learn from."""
        shape = step.reward.shape[step.step_type.ndim :]
        if shape not in [(), (len(self.agents.names),)]:
            raise ValueError(
                f"The reward must be one number, or one for each of the {len(self.agents.names)} "
                f"agents, but has shape {tuple(shape)}."
            )
        if not (shape and self.team_reward):
            return step
        return step._replace(reward=(step.reward * self.is_learning(side)).sum(-1))

    def _joined(self, steps: dict[str, AlgStep], step: TimeStep, state: MultiAgentState) -> AlgStep:
        """One action and one state, from those of the groups."""
        action, groups = {}, self.agent_groups
        for kind, names in self.agents.kinds.items():
            own = [name for name, group in groups.items() if group.kind == kind]
            joined = nest.concatenate(
                [groups[name].unfold(steps[name].output, 0) for name in own], 1
            )
            order = [member for name in own for member in groups[name].names]
            if order != list(names):
                by_agent = dict(zip(order, nest.unstack(joined, 1), strict=True))
                joined = nest.stack([by_agent[name] for name in names], 1)
            action[kind] = joined
        learners = {
            n: groups[n].unfold(distributions_to_params(x.state), 0) for n, x in steps.items()
        }
        alive = {kind: own["alive"] for kind, own in step.observation[AGENTS].items()}
        return AlgStep(action, MultiAgentState(learners, alive, state.side))

    def _nested(self, name: str, phase: Phase) -> Phase:
        """A learner's phase, which sees the experience as that learner does."""
        learner = self.learners[name]
        needs_stand_ins = bool(phase.source.replay) and has_batch_norm(learner)

        def view(experience: Experience) -> Experience:
            own = self.experience_of(name, experience)
            own = _with_stand_ins(own) if needs_stand_ins else own
            return phase.view(own) if phase.view else own

        return dataclasses.replace(
            phase,
            name=self._label(name, phase.name),
            view=eager(view) if is_eager(phase.view) else view,
            initial_state=phase.initial_state or learner.initial_train_state,
        )

    def _label(self, group: str, name: str) -> str:
        """Where several groups learn, metrics stand under their names."""
        return "/".join(filter(None, [group, name])) if len(self.trained) > 1 else name


def _columns(experience: Experience, chosen: Tensor) -> Experience:
    return map_params(lambda leaf: leaf[:, chosen], experience)  # type: ignore[no-any-return]


def _with_stand_ins(own: Experience) -> Experience:
    """BatchNorm counts every column, so one with a valid step takes the place of each without."""
    is_used = own.valid.any(0)
    columns = torch.arange(len(is_used), device=is_used.device)
    stand_ins = _columns(own, torch.where(is_used, columns, is_used.int().argmax()))
    return stand_ins._replace(valid=own.valid)


def _for_each_group(kind: type[Algorithm], *specs: Nest, **options: Any) -> MultiAgent:
    """What a single-agent algorithm's constructor gives for the specs of several agents."""
    shared = {"observation_spec", "action_spec", "seed"}
    shared |= options_of(AgentOptions).keys() - options_of(kind).keys()
    own = {name: options.pop(name) for name in shared & options.keys()}
    return MultiAgent(*specs, **own, learner=kind, learner_options=options)


Algorithm._for_agents = staticmethod(_for_each_group)
