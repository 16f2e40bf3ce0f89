"""torch lets an optimizer keep its state in several places, and all of them count."""

from functools import partial

import pytest
import torch

from alfcore.storage import files
from alfcore.updates.rules import Optimize


class Quickening(torch.optim.Optimizer):
    """Its n-th step subtracts n."""

    def __init__(self, parameters, lr, place, label="old"):
        super().__init__(parameters, {"lr": lr, "count": 0, "label": label})
        self.place = place

    def step(self):
        [group] = self.param_groups
        [parameter] = group["params"]
        if self.place == "new slots":
            self.state[parameter] = dict(self.state[parameter])
        holder = {"state": self.state, "group": group}.get(self.place, self.state[parameter])
        holder["count"] = holder.get("count", 0) + 1
        parameter -= holder["count"]


@pytest.mark.parametrize("place", ["state", "group", "new slots"])
def test_it_lasts_between_steps_and_across_a_resume(place):
    weights, saved = [torch.zeros(1)], None
    for label in ("old", "new"):
        rule = Optimize(1.0, partial(Quickening, place=place, label=label))
        state = rule.restore(saved, weights) if saved else rule.initial_state(weights)
        for _ in range(2):
            rule.apply(weights, [torch.ones(1)], state)
        saved = files.loads(files.dumps(rule.save(state)))
    assert (weights[0].item(), state.optimizer.param_groups[0]["label"]) == (-10, "new")
