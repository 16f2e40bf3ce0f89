"""Letting the losses of an `Agent`'s controller train its representation too."""

import dataclasses
from typing import Any

from alfcore import nest
from alfcore.nest import Nest
from alfcore.networks import mode
from alfcore.steps import AlgStep, Experience
from alfcore.updates import Phase

_INPUTS, _OUTPUT = "representation_inputs", "representation_output"


def end_to_end(agent: Any, phase: Phase) -> Phase:
    """A phase of the agent's controller, whose first update also trains the representation.

    The phase's view computes the representation without gradient, for the preprocessing. So the
    step computes it again, from inputs that have come along in the `env_info`.
    """
    part, view, burn_in = agent.parts.representation, phase.view, phase.source.burn_in

    def with_inputs(experience: Experience) -> Experience:
        seen = agent.experience_of("representation", experience)
        steps, own = seen.time_step, view(experience) if view else experience
        inputs = steps.observation, steps.reward, seen.rollout_info, state_of_each_row(seen)
        info = {**(own.time_step.env_info or {}), _INPUTS: inputs}
        return own._replace(time_step=own.time_step._replace(env_info=info))

    def state_of_each_row(seen: Experience) -> Nest:
        """A rollout has them all. A replayed window needs only the one after its burn-in."""
        if not phase.source.replay:
            return seen.state
        state = nest.index(seen.state, 0)
        if burn_in:
            with mode(part, training=False):
                before = nest.index(seen._replace(state=()), slice(burn_in))
                state = part.train_step(before, state).state
        return nest.map_structure(lambda leaf: leaf.expand(len(seen.valid), *leaf.shape), state)

    def train_step(experience: Experience, state: Nest) -> AlgStep:
        if not agent.training:  # a burn-in
            return phase.step(experience, state)
        steps = experience.time_step
        observation, reward, info, states = steps.env_info[_INPUTS]
        raw = steps._replace(observation=observation, reward=reward)
        seen = experience._replace(time_step=raw, rollout_info=info, extras=())
        output = part.train_step(seen, nest.index(states, 0)).output
        # An update refuses weights that its loss does not reach, as a decoder's would be.
        output = output + 0 * sum(weight.flatten()[0] for weight in part.parameters())
        steps = steps._replace(observation={**steps.observation, _OUTPUT: output})
        return phase.step(experience._replace(time_step=steps), state)

    first, *others = phase.updates
    if phase.source.preprocessing() or first.step or part.train_state_spec is not None:
        raise ValueError(
            "end_to_end needs a controller that trains on real steps, and a representation with "
            f"one state for acting and training, but has {type(agent.parts.controller).__name__} "
            f"and {type(part).__name__}."
        )
    updates = [dataclasses.replace(first, trains=[*first.trains, part]), *others]
    return dataclasses.replace(phase, step=train_step, view=with_inputs, updates=updates)
