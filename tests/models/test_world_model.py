import numpy as np
import pytest
import torch

import alfcore
from alfcore import testing
from alfcore.algorithms import MCTS, PPO, QTOpt
from alfcore.data import Dataset, Episode
from alfcore.models import NetworkPredictor, WorldModel
from alfcore.models.predictor import Examples
from alfcore.models.scores import score
from alfcore.models.stopping import EarlyStopping
from alfcore.search import Planner
from alfcore.specs import BoundedTensorSpec, TensorSpec
from tests.toys import assert_close, build

SPECS = TensorSpec(2), BoundedTensorSpec(1, torch.float32, -1, 1)
A, B, NOISE = np.array([[0.8, 0.2], [-0.2, 0.7]]), np.array([0.0, 0.5]), np.array([0.1, 0.3])


def linear_gaussian(episodes, seed):
    random, log = np.random.default_rng(seed), []
    for _ in range(episodes):
        states, actions = [random.normal(size=2)], random.uniform(-1, 1, (20, 1))
        for action in actions:
            states.append(A @ states[-1] + B * action + NOISE * random.normal(size=2))
        rewards = np.array(states)[:-1, 0] + 0.2 * random.normal(size=20)
        log.append(Episode(np.array(states), actions, rewards))
    return Dataset.from_episodes(log, *SPECS)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ensemble", {}),
        ("ensemble", {"loss": "mse", "weight_norm": True}),
        ("network", {}),
        ("gp", {"points": 2000, "max_updates": 25}),
    ],
)
def test_intervals_cover_a_linear_gaussian_system_and_doubt_grows_away_from_it(kind, options):
    model, unseen = WorldModel(*SPECS, kind, **options), linear_gaussian(100, seed=1)
    model.fit(linear_gaussian(30 if kind == "gp" else 100, seed=0))
    [batch] = unseen.batches(unseen.steps)
    (state, after), action = batch.time_step.observation, batch.action[0]
    near = model.predict(state, action).dynamics
    normal = near.distribution
    covered = ((after - normal.loc).abs() < 1.645 * normal.scale).float().mean(0)
    assert ((covered > 0.85) & (covered < 0.95)).all()
    scores = model.validate(unseen)
    assert scores["dynamics"][:2] == pytest.approx([(NOISE**2).mean()] * 2, rel=0.2)
    assert scores["reward"].mse == pytest.approx(0.04, rel=0.2)
    assert scores["dynamics"].calibration < 0.002
    far = model.predict(10 * state, action).dynamics.epistemic
    assert far.mean() > 3 * near.epistemic.mean() if kind != "network" else not far.any()


def test_scores_worked_out_on_paper():
    # Every value lies at the 84% quantile, so only the level 0.9 has any below it.
    scores = score(torch.zeros(4, 1), torch.full((4, 1), 2.0), torch.full((4, 1), 2.0), reals=1)
    gaps = [*np.arange(1, 9) / 10, 0.1]
    assert scores == pytest.approx((4, 4, np.mean(np.square(gaps))))


def test_each_member_stops_when_its_average_rises_and_gets_its_best_weights_back():
    weights = torch.zeros(2, 1)
    stopping = EarlyStopping([weights], torch.tensor([5.0, 5.0]))
    for check in range(1, 21):
        weights.fill_(check)
        first = 1.0 if check == 3 else 9.0 if check == 10 else 2.0 if check < 10 else 0.0
        stopping.check(torch.tensor([first, 1 / check]))
        assert stopping.is_active.tolist() == [check < 10, True]
    weights.fill_(99)
    stopping.restore()
    assert weights.tolist() == [[3], [20]]


def examples(ids):
    rows = torch.randn(1, len(ids), 1)
    always = torch.ones(1, len(ids), dtype=torch.bool)
    return Examples(rows, rows, always, rows, (rows > 0).float(), always, ids)


def test_a_row_keeps_its_poisson_weights_and_its_side_as_the_data_grows():
    few, many = examples(torch.arange(100, 200)), examples(torch.arange(20_000))
    weights = many.bootstrap_weights(3)
    assert_close(weights[:, 100:200], few.bootstrap_weights(3))
    assert_close(torch.stack([weights.mean(), weights.var()]), torch.ones(2), 0.02)
    assert (torch.corrcoef(weights) - torch.eye(3)).abs().max() < 0.03
    held = many.split()[1].ids
    assert len(held) == pytest.approx(2000, rel=0.1)
    assert few.split()[1].ids.tolist() == held[(held >= 100) & (held < 200)].tolist()


def test_the_batched_pass_equals_each_member_alone_and_every_member_steps():
    together, inputs = NetworkPredictor(1, 1, 1, members=3), torch.randn(3, 4, 1)
    for member in range(3):
        alone = NetworkPredictor(1, 1, 1, members=1)
        alone.load_state_dict({k: v[member][None] for k, v in together.state_dict().items()})
        assert_close(alone(inputs[member][None]).mean[0], together(inputs).mean[member], 1e-6)
    model = WorldModel(*SPECS, members=3, noisy=False)
    rewards = model.step(model.state_from(torch.ones(7, 2)), torch.ones(7, 1)).reward
    assert len(set(rewards[:3].tolist())) == 3
    assert_close(rewards[3:], rewards[:4], 1e-6)


def explored(probe, episodes=300):
    env = alfcore.make_env(probe, 30, seed=0)
    return alfcore.record(build(QTOpt, env, epsilon=1.0), env, episodes, explore=True)


def test_a_fitted_model_is_an_environment_for_planners_and_algorithms():
    data = explored(testing.MaskProbe())
    model = WorldModel(data.observation_spec, data.action_spec, noisy=False, max_updates=300)
    assert model.fit(data)["termination/mse"] < 0.01
    testing.check_environment(model)
    real, dream = (
        alfcore.make_env(testing.MaskProbe(), 8, seed=1),
        alfcore.make_env(model, 8, seed=0),
    )
    agent = build(PPO, dream)
    alfcore.train(agent, dream, 3000, progress=False, compile=False)
    for player in agent, build(MCTS, real, model=model, simulations=10, playout_steps=0):
        assert alfcore.evaluate(player, real, 16).mean_return == 1
    seen = real.reset().observation
    plan = Planner(model, 2, particles=5)(model.state_from(seen))
    assert plan.action.tolist() == (seen["seen"][:, 0] > 0).long().tolist()


def test_categories_keep_their_chances_and_predictions_stay_in_the_spec():
    spec = {
        "die": BoundedTensorSpec((), torch.int32, -1, 1),
        "x": BoundedTensorSpec(1, torch.float32, 0, 1),
    }
    random, actions = np.random.default_rng(0), BoundedTensorSpec((), torch.int64, 2, 3)
    done = random.integers(2, 4, 2000)
    seen = {"die": np.r_[0, np.where(done == 2, -1, random.choice(2, 2000, p=[0.25, 0.75]))]}
    seen["x"] = random.uniform(0, 1, (2001, 1)).round()
    model = WorldModel(spec, actions, max_updates=300)
    model.fit(Dataset.from_episodes([Episode(seen, done, 0 * done)], spec, actions))
    state, action = model.reset(2000), 2 + torch.arange(2000) % 2
    chances = model.predict(state.observation, action).dynamics.distribution["die"].probs
    assert_close(chances[:2], torch.tensor([[1, 0, 0], [0, 0.25, 0.75]]), 0.06)
    after = model.step(state, action).state.observation
    testing.assert_matches_spec(after, spec)
    assert after["die"][1::2].float().mean() == pytest.approx(0.75, abs=0.08)
    assert model.max_episode_steps == 2000


def test_only_a_recurrent_model_knows_what_a_hidden_cue_pays():
    data, errors = explored(testing.MemoryProbe(), 600), {}
    for kind in ("network", "recurrent"):
        model = WorldModel(
            data.observation_spec,
            data.action_spec,
            kind,
            loss="mse",
            max_updates=400,
            batch_size=512,
        )
        model.window = min(model.window, 4)
        errors[kind] = model.fit(data)["reward/mse"]
    assert errors["recurrent"] < 0.01 < 0.05 < errors["network"]
    [batch] = data.select(slice(8)).batches(8, None)
    paid = model.predict(batch.time_step.observation, batch.action).reward.distribution.loc
    assert_close(paid[3], batch.time_step.reward[4], 0.25)


def still(length, terminated=False, paid=0.0):
    states = np.random.default_rng(length).normal(size=(length + 1, 2))
    ends = (np.arange(length) == length - 1) & terminated
    return Episode(states, np.zeros((length, 1)), paid * states[:-1, 0], ends)


@pytest.mark.parametrize(("tail", "limit"), [(3, None), (30, 30)])
def test_only_a_longest_episode_shows_the_time_limit_and_that_is_saved(tail, limit):
    model, loaded = (WorldModel(*SPECS, "network", max_updates=1) for _ in range(2))
    model.fit(Dataset.from_episodes([still(30, terminated=True), still(tail)], *SPECS))
    loaded.load_state_dict(model.state_dict())
    assert loaded.max_episode_steps == limit


def test_a_gp_learns_a_reward_that_was_constant_in_its_first_fits():
    model = WorldModel(*SPECS, "gp")
    for paid in (0, 0, 0, 1):
        scores = model.fit(Dataset.from_episodes([still(80, paid=paid)], *SPECS))
    assert scores["reward/mse"] < 0.05  # of a variance of 1


@pytest.mark.parametrize(("covariance", "shared"), [("full", 1), ("diagonal", 0)])
def test_a_full_covariance_finds_correlated_noise_and_draws_it(covariance, shared):
    root = torch.tensor([[0.2, 0, 0], [0.4, 0.3, 0], [-3.0, 0, 4.0]])  # two states and the reward
    states, noise = torch.randn(3000, 2), torch.randn(3000, 3) @ root.T
    fields = {"observations": states, "next_observations": states + noise[:, :2]}
    fields |= {"actions": torch.zeros(3000, 1), "rewards": noise[:, 2]}
    ends = {"terminations": np.zeros(3000, bool), "truncations": np.ones(3000, bool)}
    options = {"members": 2, "hidden_sizes": [16], "max_updates": 500, "learning_rate": 0.01}
    model = WorldModel(*SPECS, covariance=covariance, **options)
    model.fit(Dataset.from_transitions(*SPECS, **fields, **ends))
    state, action, units = torch.zeros(5000, 2), torch.zeros(5000, 1), root.norm(dim=1)
    after, reward, _ = model.step(model.state_from(state), action)
    drawn = torch.cat([after.observation, reward[:, None]], 1).detach().T.cov()
    expected = torch.tensor([[1, 0.8, -0.6], [0.8, 1, -0.48], [-0.6, -0.48, 1]])
    for found in (model.covariance(state[:1], action[:1])[0], drawn):
        assert_close(found / units.outer(units), torch.eye(3).lerp(expected, shared), 0.12)
