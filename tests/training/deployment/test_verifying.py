import numpy as np
import onnxruntime
import pytest
import torch

import alfcore
from alfcore import AlgStep
from alfcore.algorithms import Algorithm
from alfcore.specs import BoundedTensorSpec, TensorSpec


class Rule(Algorithm):
    rule: object = None

    def rollout_step(self, time_step, state):
        return AlgStep(self.rule(time_step.observation))

    def train_step(self, experience, state):
        raise NotImplementedError


def test_narrow_integers_and_a_batch_from_a_spec_run_at_any_size(tmp_path):
    spec = BoundedTensorSpec(2, torch.int16, -3, 3)

    def rule(seen):
        return torch.where(seen > 0, seen * 2, spec.zeros(seen.shape[0]) - 1)

    alfcore.export(Rule(spec, spec, rule=rule), path := tmp_path / "policy.onnx")
    seen = np.array([[1, 3], [-2, 0]], np.int16)
    [action] = onnxruntime.InferenceSession(path).run(None, {"observation": seen})
    assert (action.dtype, action.tolist()) == (np.int16, [[2, 3], [-1, -1]])


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda seen: seen + torch.zeros(len(seen), 1), "onnxruntime cannot run"),
        (lambda seen: seen + torch.compiler.is_exporting(), "gives another action"),
    ],
)
def test_a_graph_that_is_not_the_policy_is_not_written(rule, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        alfcore.export(Rule(TensorSpec(1), TensorSpec(1), rule=rule), tmp_path / "policy.onnx")
    assert not any(tmp_path.iterdir())
