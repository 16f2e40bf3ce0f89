"""Acting in an environment to gather experience."""

import torch

from alfcore import nest
from alfcore.algorithms import Algorithm
from alfcore.environments import AlfEnvironment
from alfcore.nest import Nest
from alfcore.nest.structure import Packer
from alfcore.networks.network import device_of, mode
from alfcore.options import Count, check_option
from alfcore.specs.distribution_spec import flatten_params, params_packer
from alfcore.steps import Experience, TimeStep, valid_mask
from alfcore.training.checks import require_match, require_step
from alfcore.training.episodes import Episode, EpisodeTracker
from alfcore.training.tracing import Compiled, can_compile


class Collector:
    """Runs `rollout_step` in an environment, which it resets, on the algorithm's device.

    Episodes and the algorithm's state carry on from one call of `collect` to the next.
    """

    def __init__(
        self,
        algorithm: Algorithm,
        env: AlfEnvironment,
        *,
        compile: bool = False,
        debug: bool = False,
    ) -> None:
        require_match(algorithm, env)
        self.algorithm, self.env, self._debug = algorithm, env, debug
        self.steps = 0
        """The valid transitions collected so far."""
        self.episodes: list[Episode] = []
        """The episodes that ended during the latest `collect`."""
        name = f"{type(algorithm).__name__}.rollout_step"
        enabled = compile and not debug and can_compile()
        self.act = Compiled(self._act, algorithm, name, [algorithm.rollout_step], enabled)
        self._pack_row: Packer | None = None
        self._device, self._tracker = device_of(algorithm), EpisodeTracker(env)
        self._state = algorithm.initial_state(env.batch_size)
        self._time_step = env.reset()

    def collect(self, length: int) -> Experience:
        """Step every row of the environment `length` times, and return `[length + 1, B]`.

        The final row only bootstraps: its action is never carried out, and its time step is the
        first of the next call.
        """
        length = check_option("length", length, Count)
        if self.env.current_time_step() is not self._time_step:
            raise RuntimeError(
                "Something else has stepped or reset the collector's environment. "
                "Evaluate on a separate one."
            )
        rows = []
        with mode(self.algorithm, training=False), torch.no_grad():
            self.act.refresh()
            for time in range(length + 1):
                time_step = self._time_step
                if time_step.step_type.device != self._device:
                    time_step = time_step.to(self._device)
                action, state, *row = self.act(time_step, self._state)
                rows.append(row)
                if time < length:
                    self._time_step, self._state = self.env.step(action), state
                    self._tracker.observe(self._time_step)
        experience: Experience = self._pack_row(map(torch.stack, zip(*rows, strict=True)))  # type: ignore[misc]
        self.episodes = self._tracker.update(nest.index(experience.time_step, slice(1, None)))
        valid = valid_mask(experience.time_step.step_type)
        self.steps += int(valid.sum())
        return experience._replace(valid=valid, weight=torch.ones_like(valid, dtype=torch.float32))

    def _act(self, time_step: TimeStep, state: Nest) -> list[Nest]:
        """The action, the next state, and the row to store, flat so that no step repacks it."""
        step = self.algorithm.rollout_step(time_step, state)
        if self._debug or self._pack_row is None:
            require_step(step, self.algorithm, self.env.batch_size, self.act.name)
        row = Experience(time_step, step.output, step.info, state)
        self._pack_row = self._pack_row or params_packer(row)
        return [step.output, step.state, *flatten_params(row)]
