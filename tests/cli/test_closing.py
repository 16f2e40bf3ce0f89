import pytest
import torch

import alfcore
from alfcore import AlgStep
from alfcore.algorithms import A2C
from alfcore.cli.closing import print_evaluation
from tests.toys import Counter, build


class PaysTheAction(Counter):
    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(action), *rest


class Stubborn(A2C):
    likeliest: int | None = None

    def predict_step(self, time_step, state):
        if self.likeliest is None:
            return self.rollout_step(time_step, state)
        return AlgStep(torch.full_like(time_step.prev_action, self.likeliest), state)


@pytest.mark.parametrize(
    ("likeliest", "first", "why"),
    [(0, "0.00", "repeat a move"), (1, "100.00", "Training explores"), (None, "", None)],
)
def test_both_scores_are_shown_if_they_are_far_apart(likeliest, first, why, capsys):
    env = alfcore.make_env(PaysTheAction, 4, env_kwargs={"length": 100})
    agent = build(Stubborn, env, likeliest=likeliest, learning_rate=1e-9)
    run = alfcore.train(agent, env, 420, compile=False, progress=False)
    print_evaluation(run, env, {"seed": 0, "eval_episodes": 8})
    score, *rest = capsys.readouterr().out.splitlines()
    assert score.startswith(f"mean return {first}")
    if why:
        assert float(rest[0].split("mean return ")[1].split()[0]) == pytest.approx(50, abs=6)
        assert why in rest[1]
    else:
        assert not rest
