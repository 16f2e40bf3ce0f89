"""Neither the order of items nor what lies in the padding reaches a value."""

from functools import partial

import pytest
import torch
from torch import nn

from alfcore import Experience, nest, restart
from alfcore.algorithms import DQN, IQL, PPO, SAC
from alfcore.networks import (
    ActionHeads,
    ActorDistributionNetwork,
    CriticNetwork,
    EncodingNetwork,
    GraphEncoder,
    LeafEncoders,
    ObservationNormalizer,
    QNetwork,
)
from alfcore.seeding import seeded
from alfcore.specs import (
    BoundedTensorSpec,
    PaddedGraph,
    PaddedSet,
    Pointers,
    PointerSpec,
    TensorSpec,
    sample_from_spec,
)
from alfcore.specs.padded import Padding, items_of
from alfcore.steps import StepType

N, E, BATCH = 6, 9, (4, 5)
ITEM = {
    "place": TensorSpec(2),
    "kind": BoundedTensorSpec((), torch.int64, 1, 3),
    "flag": TensorSpec((), torch.bool),
}
POINTER = PointerSpec("things", N)


def specs(kind, nodes=N, edges=E):
    graph = PaddedGraph.spec(ITEM, TensorSpec(1), nodes, edges)
    return {
        "clock": TensorSpec(1),
        "things": graph if kind == "graph" else PaddedSet.spec(ITEM, nodes),
    }


both_kinds = pytest.mark.parametrize("spec", [specs("set"), specs("graph")], ids=["set", "graph"])


@pytest.fixture(autouse=True)
def _seed():
    with seeded(0):
        yield


def shuffled(observation):
    """Also returns, for each new position, the old one. The padding moves in between."""
    things, order = observation["things"], torch.randperm(N)

    def take(leaves, order):
        return nest.index(leaves, (slice(None), slice(None), order))

    if isinstance(things, PaddedSet):
        return observation | {"things": take(things, order)}, order
    nodes, node_mask = take((things.nodes, things.node_mask), order)
    renumbered = order.argsort()[things.edge_links]
    edges, links, edge_mask = take((things.edges, renumbered, things.edge_mask), torch.randperm(E))
    return observation | {"things": PaddedGraph(nodes, edges, links, node_mask, edge_mask)}, order


def littered(observation):
    """With NaNs and numbers out of range in the padding."""
    things = observation["things"]

    def litter(mask, leaves):
        junk = {torch.float32: torch.nan, torch.int64: 10**6, torch.bool: True}
        bad = nest.map_structure(lambda leaf: torch.full_like(leaf, junk[leaf.dtype]), leaves)
        return nest.where(mask, leaves, bad)

    if isinstance(things, PaddedSet):
        return observation | {"things": things._replace(items=litter(things.mask, things.items))}
    edges, links = litter(things.edge_mask, (things.edges, things.edge_links))
    nodes = litter(things.node_mask, things.nodes)
    return observation | {"things": things._replace(nodes=nodes, edges=edges, edge_links=links)}


def assert_near(first, second):
    torch.testing.assert_close(first, second, atol=1e-5, rtol=0)


def stirred(module):
    """Heads start near zero, where everything would agree."""
    with torch.no_grad():
        for parameter in module.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    return module


def experience_of(observation, action):
    first = restart(nest.index(observation, 0), POINTER, batched=True)
    steps = nest.stack([first] * BATCH[0])._replace(observation=observation, prev_action=action)
    steps.step_type[1:], steps.reward[1:] = StepType.MID, 1.0
    return Experience(steps, action, valid=torch.ones(BATCH, dtype=torch.bool))


def results(make, spec, observation, action):
    """An agent's statistics, values, choices, losses and gradients, after seeing these steps."""
    with seeded(1):
        agent = stirred(make(spec, POINTER))
    batch = experience_of(observation, action)
    agent.normalizer.update(observation, batch.valid)
    state = agent.initial_state(BATCH[1])
    found = {"statistics": dict(agent.normalizer.state_dict())}
    found["value"] = agent.value(nest.index(batch.time_step, 0), state)
    choice = agent.predict_step(nest.index(batch.time_step, 0), state).output
    found["choice"] = Pointers(spec, POINTER).chosen(nest.index(observation, 0), choice)
    if isinstance(agent, PPO):
        estimates, _ = agent.estimate(batch.time_step, state)
        losses = [estimates.policy.log_prob(action), estimates.value]
    else:
        losses = agent.train_step(batch, agent.initial_train_state(state, BATCH[1])).info.losses
    sum(loss.mean() for loss in nest.flatten(losses)).backward()
    gradients = {name: p.grad for name, p in agent.named_parameters() if p.grad is not None}
    return found | {"losses": losses, "gradients": gradients}


@both_kinds
@pytest.mark.parametrize(
    "make",
    [
        partial(PPO, memory="gru"),
        partial(DQN, n_step=1),
        partial(DQN, n_step=1, value_head="quantile", dueling=False),
        SAC,
        IQL,
    ],
    ids=["ppo", "dqn", "quantiles", "sac", "iql"],
)
def test_neither_order_nor_padding_changes_a_value_a_statistic_or_a_gradient(make, spec):
    observation = sample_from_spec(spec, BATCH)
    action = items_of(observation["things"]).mask.sum(-1) // 2
    expected = results(make, spec, observation, action)
    assert expected["value"].std() > 1e-3
    assert_near(results(make, spec, littered(observation), action), expected)
    other, order = shuffled(observation)
    assert_near(results(make, spec, other, order.argsort()[action]), expected)


@both_kinds
def test_the_normaliser_pools_the_real_items_and_leaves_the_structure_alone(spec):
    observation, valid = littered(sample_from_spec(spec, BATCH)), torch.rand(BATCH) < 0.7
    normalizer = ObservationNormalizer(spec)
    normalizer.update(observation, valid)
    items, mask = items_of(observation["things"])
    real = items["place"][mask & valid[..., None]]
    seen = normalizer(observation)
    expected = (items["place"][mask] - real.mean(0)) / real.std(0, correction=0)
    assert_near(items_of(seen["things"]).items["place"][mask], expected)
    for position in Padding(spec).structure:
        assert nest.flatten(seen)[position] is nest.flatten(observation)[position]


@both_kinds
def test_networks_score_each_item_wherever_it_stands_and_never_the_padding(spec):
    spec = spec | {"action_mask": TensorSpec(N, torch.bool)}
    observation = sample_from_spec(spec, BATCH)
    observation["action_mask"][..., 0] = True
    other, order = shuffled(observation)
    other["action_mask"] = observation["action_mask"][..., order]
    allowed = observation["action_mask"] & items_of(observation["things"]).mask
    actor, q = stirred(ActorDistributionNetwork(spec, POINTER)), stirred(QNetwork(spec, POINTER))
    assert torch.equal(actor(observation)[0].probs > 0, allowed)
    assert torch.equal(q(observation)[0] > -1e9, allowed)
    assert_near(actor(other)[0].probs, actor(observation)[0].probs[..., order])
    assert_near(q(other)[0], q(observation)[0][..., order])
    critic, first = CriticNetwork(spec, POINTER), torch.zeros(BATCH, dtype=torch.int64)
    assert_near(critic((other, order.argsort()[first]))[0], critic((observation, first))[0])


@pytest.mark.parametrize("kind", ["set", "graph"])
def test_the_same_weights_give_the_same_policy_under_a_higher_limit(kind):
    small, large = specs(kind), specs(kind, 2 * N, 3 * E)
    agents = stirred(PPO(small, POINTER)), PPO(large, PointerSpec("things", 2 * N))
    observation = sample_from_spec(small, 5)
    agents[0].normalizer.update(observation, torch.ones(5, dtype=torch.bool))
    agents[1].load_state_dict(agents[0].state_dict())

    def widened(spec, leaf):
        return torch.cat([leaf, spec.zeros(5)[:, leaf.shape[1] :]], 1)

    narrow, wide = (
        agent.actor(agent.normalizer(seen))[0].probs
        for agent, seen in zip(
            agents, [observation, nest.map_structure(widened, large, observation)], strict=True
        )
    )
    assert_near(wide[:, :N], narrow)


def test_an_empty_set_has_finite_features_and_gradients():
    spec = PaddedSet.spec(TensorSpec(2), 3)
    network = EncodingNetwork(spec)
    features, _ = network(PaddedSet(torch.ones(1, 3, 2), torch.zeros(1, 3, dtype=torch.bool)))
    features.sum().backward()
    assert all(
        each.isfinite().all() for each in [features, *(p.grad for p in network.parameters())]
    )


def test_an_item_gets_the_encoder_that_it_would_get_alone():
    grey, flat = TensorSpec((16, 16), torch.uint8), TensorSpec(16, torch.uint8)
    for item, convolutions in [(grey, 2), (flat, 0)]:
        network = LeafEncoders(spec := PaddedSet.spec(item, 16))
        assert sum(isinstance(part, nn.Conv2d) for part in network.modules()) == convolutions
        assert network(sample_from_spec(spec, BATCH))[0].shape[:-1] == BATCH


def test_a_message_travels_one_edge_a_round_in_either_direction():
    spec = PaddedGraph.spec(TensorSpec(1), (), nodes=6, edges=4)
    nodes, links = torch.randn(1, 6, 1, requires_grad=True), [[0, 1], [1, 2], [3, 2], [3, 4]]
    graph = PaddedGraph(nodes, (), torch.tensor([links]), *(torch.ones(1, n) > 0 for n in (6, 4)))
    output = GraphEncoder(spec, rounds=2)(graph)
    [slopes] = torch.autograd.grad(output[0, 1, 0], nodes)
    assert (slopes.flatten() != 0).tolist() == [True, True, True, True, False, False]


def test_a_torch_geometric_module_sees_each_graph_as_it_would_alone():
    geometric = pytest.importorskip("torch_geometric.nn")
    spec = PaddedGraph.spec(TensorSpec(2), TensorSpec(3), N, E)
    module = geometric.GAT(2, 8, num_layers=2, edge_dim=3)
    graphs = sample_from_spec(spec, 7)
    features, _ = LeafEncoders(spec, module)(graphs)
    for graph, ours in zip(nest.unstack(graphs), features, strict=True):
        links, edges = graph.edge_links[graph.edge_mask], graph.edges[graph.edge_mask]
        alone = module(graph.nodes[graph.node_mask], links.T, edge_attr=edges)
        assert_near(ours[:-1], torch.cat([alone.mean(0), alone.amax(0)]))
    for norm in ("batch_norm", "layer_norm", "graph_norm"):
        with pytest.raises(ValueError, match="GCN lets nodes affect each other without an edge"):
            LeafEncoders(spec, geometric.GCN(2, 8, num_layers=2, norm=norm))


class Summed(nn.Module):
    def forward(self, things):
        return things.items["place"].sum(1)


def test_a_users_encoder_may_pool_and_finds_the_padding_cleared():
    spec = specs("set")
    observation = littered(sample_from_spec(spec, BATCH))
    features, _ = LeafEncoders(spec, {"things": Summed()}, ignore=["clock"])(observation)
    assert_near(features, observation["things"].items["place"].nansum(-2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"encoders": {"things": Summed()}}, r"must give features for each item, \[B, 6, size\]"),
        ({"encoders": {"things.items": nn.Identity()}}, "Give 'things' the encoder"),
        ({"critic_only": ["things"]}, "points into 'things', so the network must read"),
    ],
)
def test_an_encoder_that_cannot_serve_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        PPO(specs("set"), POINTER, **options)


def test_a_head_without_keys_says_how_to_get_them():
    with pytest.raises(ValueError, match="pointers=action_spec"):
        ActionHeads(3, specs("set"), POINTER)(torch.zeros(1, 3), None)
