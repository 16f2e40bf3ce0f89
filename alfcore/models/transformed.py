"""A predictor between a transform and its inverse: from nests to vectors in their own units."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from alfcore import nest
from alfcore.models.codec import Codec
from alfcore.models.predictor import Examples, Predictor
from alfcore.models.scores import Scores, score
from alfcore.models.transforms import Transform, Variables
from alfcore.nest import Nest
from alfcore.steps import Experience


class Moments(NamedTuple):
    """Each is `[..., size]`: the reals, and then the chances of the bits."""

    mean: Tensor
    scale: Tensor
    epistemic: Tensor


class Transformed(nn.Module):
    def __init__(
        self,
        seen: Codec,
        done: Codec,
        rewards: int,
        make_predictor: Callable[[int, int, int], Predictor],
        make_transform: Callable[[int, int, int], Transform],
    ) -> None:
        super().__init__()
        self.seen, self.done, actions = seen, done, done.reals + done.bits
        self._reals = [seen.reals, rewards]
        self.transform = make_transform(seen.reals, actions, rewards)
        sizes = seen.reals + seen.bits + actions, seen.reals + rewards, seen.bits + 1
        self.predictor = make_predictor(*sizes)

    def inputs(self, observation: Nest, action: Nest) -> tuple[Tensor, Variables]:
        """What the predictor reads, and the transformed variables in that."""
        state, bits = self.seen(observation)
        known = self.transform(Variables(state, torch.cat(self.done(action), -1)))
        return torch.cat([known.state, bits, known.action], -1), known

    def draw(self, observation: Nest, action: Nest, features: Tensor, noisy: bool) -> list[Tensor]:
        """The next reals, the reward, and the bits' chances with the termination's last."""
        inputs, known = self.inputs(observation, action)
        dealt = self._dealt(torch.cat([inputs, features], -1))
        reals, scale, logits = (_undealt(leaf, len(inputs)) for leaf in self.predictor(dealt))
        if noisy:
            noise = torch.randn_like(reals)
            if (factor := self.predictor.correlation(dealt)) is not None:
                noise = (_undealt(factor, len(inputs)) * noise[:, None]).sum(-1)
            reals = reals + scale * noise
        found = self.transform.inverse(Variables(*known[:2], *reals.split(self._reals, -1)))
        return [found.next_state, found.reward, logits.sigmoid()]

    def moments(self, observation: Nest, action: Nest, features: Tensor) -> list[Moments]:
        """The moments of the dynamics, the reward and the termination, over all members."""
        inputs, known = self.inputs(observation, action)
        rows, batch = torch.cat([inputs, features], -1).flatten(0, -2), inputs.shape[:-1]
        mean, noise, logits = self.predictor(rows.expand(self.predictor.members, -1, -1))
        doubt = torch.zeros_like(
            torch.cat([mean, logits], -1)[:1]
        ) + self.predictor.epistemic_variance(rows)
        doubt, bit_doubt = doubt.split([sum(self._reals), logits.shape[-1]], -1)
        scales = torch.cat([noise, doubt.sqrt()]).split(self._reals, -1)
        given = (leaf.flatten(0, -2) for leaf in known[:2])
        found = self.transform.inverse(
            Variables._make([*given, *mean.split(self._reals, -1), *scales])
        )

        def of_reals(means: Tensor, scales: Tensor) -> Tensor:
            unknown = _variance(means) + scales[-1].square()
            return torch.stack([means.mean(0), scales[:-1].square().mean(0) + unknown, unknown])

        chances = logits.sigmoid()
        chance = chances.mean(0)
        bits = torch.stack([chance, chance * (1 - chance), _variance(chances) + bit_doubt[0]])
        dynamics = torch.cat(
            [of_reals(found.next_state, found.next_state_scale), bits[..., :-1]], -1
        )
        parts = dynamics, of_reals(found.reward, found.reward_scale), bits[..., -1:]
        return [
            Moments(part[0], *part[1:].sqrt()) for part in (p.unflatten(1, batch) for p in parts)
        ]

    def covariance(self, observation: Nest, action: Nest, features: Tensor) -> Tensor:
        """Of the next reals and then the rewards, over all members, `[..., size, size]`."""
        inputs, known = self.inputs(observation, action)
        rows = torch.cat([inputs, features], -1).flatten(0, -2)
        rows = rows.expand(self.predictor.members, -1, -1)
        (mean, scale, _), factor = self.predictor(rows), self.predictor.correlation(rows)
        given = (leaf.flatten(0, -2) for leaf in known[:2])
        predicted = *mean.split(self._reals, -1), *scale.split(self._reals, -1)
        found = self.transform.inverse(Variables(*given, *predicted))
        mean, scale = torch.cat(found[2:4], -1), torch.cat(found[4:], -1)
        root = scale.diag_embed() if factor is None else scale[..., None] * factor
        apart = (mean - mean.mean(0))[..., None]
        covariance: Tensor = (
            (root @ root.mT + apart @ apart.mT).mean(0).unflatten(0, inputs.shape[:-1])
        )
        # The variances also hold any doubt that is no disagreement of the members.
        dynamics, reward, _ = self.moments(observation, action, features)
        variances = torch.cat([dynamics.scale[..., : self._reals[0]], reward.scale], -1).square()
        return covariance.diagonal_scatter(variances, 0, -2, -1)

    @torch.no_grad()
    def fit(self, windows: Experience) -> tuple[dict[str, float], Experience]:
        """Returns the predictor's metrics, and the windows that it has not trained on."""
        steps, valid = windows.time_step, windows.valid[:-1]
        variables, bits = self._outcomes(windows)
        self.transform.fit(variables, valid)
        wanted = self.transform(variables)
        inputs, cues = (
            self.inputs(steps.observation, action)[0][:-1]
            for action in (windows.action, steps.prev_action)
        )
        reals, ids = torch.cat([wanted.next_state, wanted.reward], -1), windows.extras[0]
        parts = Examples(inputs, cues, steps.is_first()[:-1], reals, bits, valid, ids).split()
        is_held = torch.isin(ids, parts[1].ids)
        return dict(self.predictor.fit(*parts)), nest.index(windows, (slice(None), is_held))

    @torch.no_grad()
    def validate(self, windows: Experience) -> list[Scores]:
        steps, valid = nest.index((windows.time_step, windows.valid), slice(-1))
        cues, _ = self.inputs(steps.observation, steps.prev_action)
        features, _ = self.predictor.recall(cues, (), steps.is_first())
        moments = self.moments(steps.observation, nest.index(windows.action, slice(-1)), features)
        variables, bits = self._outcomes(windows)
        after = torch.cat([variables.next_state, bits[..., :-1]], -1)
        parts = zip(
            moments, [after, variables.reward, bits[..., -1:]], [*self._reals, 0], strict=True
        )
        return [score(m.mean[valid], m.scale[valid], actual[valid], n) for m, actual, n in parts]

    def _outcomes(self, windows: Experience) -> tuple[Variables, Tensor]:
        """The variables of each transition, and the bits that follow it."""
        steps = windows.time_step
        states, bits = self.seen(steps.observation)
        action, reward = torch.cat(self.done(windows.action), -1), steps.reward
        reward = reward.reshape(*states.shape[:2], -1)
        if reward.shape[-1] != self._reals[1]:
            raise ValueError(
                f"The model predicts rewards of size {self._reals[1]}, but the data's have "
                f"{reward.shape[-1]}. Give it the data's reward_spec."
            )
        bits = torch.cat([bits, (steps.discount == 0)[..., None]], -1)
        return Variables(states[:-1], action[:-1], states[1:], reward[1:]), bits[1:]

    def _dealt(self, rows: Tensor) -> Tensor:
        """Row i goes to member i mod M, so that the ensemble costs no more than one member."""
        members = self.predictor.members
        padded: Tensor = nn.functional.pad(rows, (0, 0, 0, -len(rows) % members))
        return torch.unflatten(padded, 0, (-1, members)).transpose(0, 1)


def _undealt(outputs: Tensor, count: int) -> Tensor:
    return outputs.transpose(0, 1).flatten(0, 1)[:count]


def _variance(members: Tensor) -> Tensor:
    return (members - members.mean(0)).square().mean(0)
