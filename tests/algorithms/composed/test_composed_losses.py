import math
from functools import partial

import pytest
import torch

from alfcore import nest
from alfcore.algorithms import AIRL, DIAYN, GAIL, SAC, VAE, Agent, MemoryBasedPredictor, Merlin
from alfcore.algorithms.base.actor_critic import Advantages, Estimates
from alfcore.specs import BoundedTensorSpec
from tests.on_paper import (
    CHOICE,
    LINEAR,
    SEEN,
    TERMINATION,
    TIME_LIMIT,
    assert_rows,
    entropy,
    first_step,
    scalar_loss,
    sequence,
    set_chances,
    set_layer,
    set_scalar_head,
    train_info,
    trained_by,
)

UNIT = BoundedTensorSpec(1, torch.float32, -1, 1)
RECORDED, OWN = -1, 0
NOISE = torch.tensor([1.0, -2, 0])[:, None, None]


def softplus(x):
    return math.log1p(math.exp(x))


def set_posterior(latent):
    """Its mean is 3 above the prior's, and its variance is a quarter of the prior's."""
    set_layer(latent.residual[-1], bias=[3, math.log(0.25)])


def vae():
    """Its latent is normal around 3 with the deviation 1/2, and is decoded as twice itself."""
    agent = VAE(SEEN, CHOICE, latent_size=1, latent_weight=0.1, **LINEAR)
    set_posterior(agent.latent)
    set_layer(decoding_layer(agent), 2)
    return agent


def decoding_layer(agent):
    *_, layer = (m for m in agent.decoder.modules() if isinstance(m, torch.nn.Linear))
    return layer


def test_a_vae_decodes_the_latent_of_the_stored_noise_and_weighs_its_divergence():
    agent, batch = vae(), sequence([1, 8, 0], [0, 0], [0, 0])._replace(rollout_info=NOISE)
    losses, metrics, _ = train_info(agent, batch)
    kl = (3**2 + 0.25 - 1 - math.log(0.25)) / 2
    assert_rows(metrics["kl"], [kl] * 2)
    assert_rows(losses["kl"], [0.1 * kl] * 2)
    assert_rows(losses["observation"], [(2 * 3.5 - 1) ** 2 / 2, (2 * 2 - 8) ** 2 / 2])
    assert trained_by(losses["observation"], agent) == {"latent", "decoder"}


def test_a_vae_decodes_the_normalised_observation():
    agent = VAE(SEEN, CHOICE)
    set_layer(decoding_layer(agent)), agent.normalizer.leaves[0].deviation.fill_(4)
    batch = sequence([8, 0], [0], [0])._replace(rollout_info=torch.zeros(2, 1, 16))
    assert_rows(train_info(agent, batch).losses["observation"], [(8 / 4) ** 2 / 2])


def test_a_vae_draws_its_latent_in_a_rollout_and_takes_the_mean_in_evaluation():
    agent, step = vae(), first_step(0, 4000)
    latent, _, noise = agent.rollout_step(step, ())
    torch.testing.assert_close(latent, 3 + noise / 2)
    assert [noise.mean().item(), noise.std().item()] == pytest.approx([0, 1], abs=0.05)
    assert agent.predict_step(step, ()).output.unique().tolist() == [3]


def set_predictor(agent):
    """Its prior is normal around 1 with the deviation 2, so its latent is 4 plus the noise."""
    set_layer(agent.core.latent.prior, bias=[1, math.log(4)]), set_posterior(agent.core.latent)
    set_layer(decoding_layer(agent))
    set_layer(agent.before_action[0], bias=[1, 0])
    set_layer(agent.after_action[0], [[0, 1, 0], [0, 0, 1]])  # it passes the one-hot choice on


@pytest.mark.parametrize(
    ("end", "returns"),
    [
        # V is 3 throughout, and a return looks ahead to 3/4 of that and 1/4 of the next return.
        (TERMINATION, [1 + 0.5 * (0.75 * 3 + 0.25 * 4), 4]),
        (TIME_LIMIT, [1 + 0.5 * (0.75 * 3 + 0.25 * 5.5), 4 + 0.5 * 3]),
    ],
)
def test_the_predictor_decodes_each_actions_reward_and_lambda_return(end, returns):
    sizes = {"latent_size": 1, "memory_size": 2, "value_limit": 8}
    agent = MemoryBasedPredictor(SEEN, CHOICE, gamma=0.5, td_lambda=0.25, **sizes | LINEAR)
    set_predictor(agent), set_scalar_head(agent.value_head, [1, 0])
    set_scalar_head(agent.reward_head, [1, -1]), set_scalar_head(agent.return_head, [-1, 1])
    batch = sequence([1, 8, 0], [0, 1], [1, 4], {2: end})._replace(rollout_info=NOISE)
    latent, _, (losses, metrics, _) = agent.train_step(batch, agent.initial_state(1))
    assert_rows(latent[..., 0], [4 + 1, 4 - 2])
    assert_rows(metrics["kl"], [(3**2 / 4 + 0.25 - 1 - math.log(0.25)) / 2] * 2)
    assert_rows(losses["observation"], [1 / 2, 8**2 / 2])
    assert_rows(losses["reward"], [scalar_loss(3, 1), scalar_loss(-3, 4)])
    assert_rows(losses["value"], [scalar_loss(3, returns[0]), scalar_loss(3, returns[1])])
    assert_rows(losses["return"], [scalar_loss(-3, returns[0]), scalar_loss(3, returns[1])])


def test_merlin_adds_its_predictors_losses_to_those_of_ppo():
    weights = {"clip": 0.3, "value_weight": 0.3, "entropy_weight": 0.1, "barrier": 0}
    agent = Merlin(SEEN, CHOICE, gamma=0.5, latent_size=1, memory_size=2, **weights | LINEAR)
    set_predictor(agent.predictor), set_chances(agent.policy, 0.8, 0.2)
    set_layer(agent.value_head)
    agent.value_head.weight.data[0, 0] = 1  # V is the latent, which is 5 and then 2
    targets = Advantages(*(torch.full((3, 1), x) for x in (2.0, 1.0, math.log(0.5))))
    batch = sequence([1, 8, 0], [0, 1], [1, 4])
    batch = batch._replace(rollout_info=Estimates((), noise=NOISE), extras=targets)
    losses = dict(nest.flatten_with_path(train_info(agent, batch).losses))
    assert_rows(losses["policy"], [-1.3 * 2, -0.4 * 2])
    assert_rows(losses["value"], [0.3 * (5 - 1) ** 2, 0.3 * (2 - 1) ** 2])
    assert_rows(losses["entropy"], [-0.1 * entropy(0.8, 0.2)] * 2)
    assert_rows(losses["predictor.observation"], [1 / 2, 8**2 / 2])
    assert {f"predictor.{name}" for name in ("kl", "reward", "value", "return")} < losses.keys()
    assert agent.predictor.gamma == 0.5


def test_diayn_classifies_and_pays_for_the_observation_that_a_step_leads_to():
    agent = DIAYN(SEEN, CHOICE, skills=3, task_weight=0.5, **LINEAR)
    set_layer(agent.logits, [[0], [math.log(2)], [0]])  # q(1 | s) = 2^s / (2^s + 2)
    batch = sequence([0, 1, 3], [0, 0], [4, 6])._replace(rollout_info=torch.ones(3, 1).long())
    assert_rows(train_info(agent, batch).losses["skill"], [-math.log(0.5), -math.log(0.8)])
    assert_rows(agent.reward(batch)[1:], [math.log(3 * 0.5) + 2, math.log(3 * 0.8) + 3])


def test_diayn_draws_every_skill_equally_often():
    agent = DIAYN(SEEN, CHOICE, skills=4)
    skill = agent.rollout_step(first_step(0, 40_000), agent.initial_state(40_000)).output
    assert (skill.bincount() / 40_000).tolist() == pytest.approx([0.25] * 4, abs=0.01)


def part(kind, **options):
    reward, controller = partial(kind, **LINEAR | options), partial(SAC, gamma=0.75)
    return Agent(SEEN, UNIT, reward=reward, controller=controller).parts.reward


def gail(**options):
    """Its logit is s + 2 a, or -1 once absorbed."""
    agent = part(GAIL, **options)
    set_layer(agent.judge[0], [1, 2, -1])
    return agent


def episode(end=TIME_LIMIT, env_id=OWN, copies=1):
    """The second action is past its bound, and so counts as -1."""
    batch = sequence([1, -1, 4], [0.5, -7.0], [5, 6], {2: end}, copies)
    batch.time_step.env_id.fill_(env_id)
    return batch


@pytest.mark.parametrize(
    ("task_weight", "pay"), [(0, softplus), (0.5, lambda logit: -softplus(-logit))]
)
def test_gail_pays_by_the_logit_and_for_ever_after_a_termination(task_weight, pay):
    rewards = gail(task_weight=task_weight).reward(episode(TERMINATION))[1:]
    for_ever = 0.75 / (1 - 0.75) * pay(-1)
    assert_rows(rewards, [pay(2) + 5 * task_weight, pay(-3) + for_ever + 6 * task_weight])


def test_gails_bonus_is_the_entropy_of_its_verdict():
    loss = train_info(gail(entropy_weight=0.25), episode()).losses["verdict"]
    chance = 1 / (1 + math.exp(-2))
    assert_rows(loss, [-math.log(1 - chance) - 0.25 * entropy(chance, 1 - chance)])


def test_input_noise_blurs_the_observation_and_the_action_in_training():
    agent = gail(input_noise=0.1).train()
    agent.judge[0].bias.data += 30  # so high that the loss of the controller's step is its logit
    logit = train_info(agent, episode(copies=4000)).losses["verdict"][0]
    assert logit.std().item() == pytest.approx(0.1 * math.hypot(1, 2), rel=0.04)


@pytest.mark.parametrize(("env_id", "sign"), [(RECORDED, -1), (OWN, 1)])
@pytest.mark.parametrize(
    ("use_action", "gains"),
    [
        (False, [3 * 1 + 0.75 * 2 * -1 - 2 * 1, 3 * -1 + 0.75 * 2 * 4 - 2 * -1]),  # r = 3s, h = 2s
        (True, [3 * 1 + 0.5, 3 * -1 - 1]),  # f = 3 s + a
    ],
)
def test_airl_pays_f_and_classifies_by_f_less_each_steps_log_probability(
    use_action, gains, env_id, sign
):
    agent = part(AIRL, use_action=use_action)
    set_layer(agent.gain[0], [3, 1] if use_action else 3)
    if not use_action:
        set_layer(agent.potential[0], 2)
    batch = episode(env_id=env_id)._replace(extras=torch.tensor([[-1.0], [-2], [-9]]))
    assert_rows(agent.reward(batch)[1:], gains)
    loss = train_info(agent, batch).losses["verdict"]
    assert_rows(loss, [softplus(sign * (gains[0] + 1)), softplus(sign * (gains[1] + 2))])


def test_airl_gives_a_terminal_state_no_potential():
    agent = part(AIRL, use_action=False)
    set_layer(agent.gain[0], 3), set_layer(agent.potential[0], 2)
    assert_rows(agent.reward(episode(TERMINATION))[2:], [3 * -1 - 2 * -1])
