"""VDN and QMIX."""

import numpy as np
import pytest
import torch

import alfcore
from alfcore.algorithms import QMIX, VDN, UnsupportedSpecError
from alfcore.algorithms.multi_agent.mixing import Mixer
from alfcore.specs import TensorSpec
from benchmarks.two_step import TwoStepGame
from tests.on_paper import CHOICE, LINEAR, SEEN, assert_rows, set_q, train_info
from tests.teams import PAIR, joint_sequence
from tests.toys import build


def vdn_on_paper(**options):
    """An agent's Q is s for action 0 and 2 s for action 1, and the target's is twice that."""
    agent = VDN(*PAIR, **LINEAR, backbone=None, gamma=0.5, normalize_rewards=False, **options)
    [learner] = agent.team.learners.values()
    for critic, scale in [(learner.critic, 1.0), (learner.target.network, 2.0)]:
        set_q(critic, [[0, 0, scale * x] for x in (1.5, -0.5, 0.5)], 0.0)  # V and two advantages
    return agent


@pytest.mark.parametrize(("discount", "final"), [(0.0, 0), (1.0, 4 * 5)])
@pytest.mark.parametrize(
    ("later_action", "cut_traces", "trace"), [(0, True, 0), (1, True, 0.25), (0, False, 0.25)]
)
def test_the_loss_on_paper(discount, final, later_action, cut_traces, trace):
    """agent_1 dies on its first step. The rewards are 1 + 2, and then 4. Action 1 is greedy."""
    agent = vdn_on_paper(td_lambda=0.25, cut_traces=cut_traces)
    seen, alive = [[1, 2], [3, 100], [5, 100]], [[1, 1], [1, 0], [1, 0]]
    actions, rewards = [[0, 1], [later_action, 0], [0, 0]], [[0, 0], [1, 2], [4, 0]]
    batch = joint_sequence(agent, seen, alive, actions, rewards, discount)
    loss = train_info(agent, agent.preprocess_experience(batch)).losses["value"]

    second = 4 + 0.5 * final
    first = 3 + 0.5 * ((1 - trace) * 4 * 3 + trace * second)
    errors = np.array([1 + 2 * 2 - first, (1 + later_action) * 3 - second])
    assert_rows(loss, errors**2 / 2)


def test_the_mixer_rises_with_each_value_and_depends_on_the_state():
    mixer, state = Mixer(TensorSpec(3), agents=4, size=8), 3 * torch.randn(200, 3)
    values = (5 * torch.randn(200, 4)).requires_grad_()
    [slopes] = torch.autograd.grad(mixer(values, state).sum(), values)
    assert (slopes >= 0).all()
    assert (mixer(values, state) != mixer(values, -state)).all()


def test_the_teams_value_does_not_grow_with_the_distance_of_the_state():
    mixer, state, values = (
        Mixer(TensorSpec(3), agents=4, size=8),
        torch.randn(9, 3),
        torch.ones(9, 4),
    )
    torch.testing.assert_close(
        mixer(values, 1e6 * state), mixer(values, 1e3 * state), atol=0.1, rtol=0.1
    )


@pytest.mark.parametrize(("kind", "expected"), [(VDN, 7), (QMIX, 8)])
def test_the_two_step_game(kind, expected):
    env = alfcore.make_env(TwoStepGame, 16, seed=0)
    quick = {"hidden_sizes": [32], "warmup_steps": 200, "learning_rate": 3e-3, "target_rate": 0.05}
    agent = build(kind, env, epsilon=1.0, **quick)
    alfcore.train(agent, env, 6000, progress=False, compile=False)
    assert alfcore.evaluate(agent, env, 2).mean_return == expected


def test_one_agent_is_refused_with_a_way_out():
    with pytest.raises(UnsupportedSpecError, match="several agents. Use DQN"):
        QMIX(SEEN, CHOICE)
