"""Search speed beside mctx: python -m benchmarks.search

Both search one model with the same weights: a layer of 64 from state and action to the next state,
and from that the logits of 7 actions, a value and a reward. mctx is compiled whole by JAX. Our
model is compiled by `compile_model`, and is also timed as the plain function that it is.
"""

import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
import mctx
import numpy as np
import torch

from alfcore.search import PUCT, Gumbel, Node, Selection, mcts
from alfcore.training import compile_model

WIDTH, ACTIONS, SIMULATIONS, GAMMA, ROUNDS, TURN_SECONDS = 64, 7, 50, 0.99, 15, 0.1
_random = np.random.default_rng(0)
RECUR, EMBED, HEADS = (
    (_random.normal(size=shape) / 8).astype(np.float32)
    for shape in [(WIDTH, WIDTH), (ACTIONS, WIDTH), (WIDTH, ACTIONS + 2)]
)


def ours(rule: Selection, states: np.ndarray, compiled: bool) -> Callable[[], object]:
    recur, embed, heads, states = map(torch.from_numpy, (RECUR, EMBED, HEADS, states))

    def node(state: torch.Tensor) -> Node:
        said = state @ heads
        return Node(state, said[:, 2:], said[:, 0], said[:, 1])

    def model(state: torch.Tensor, action: torch.Tensor) -> Node:
        return node(torch.addmm(embed.index_select(0, action), state, recur).tanh())

    step = compile_model(model) if compiled else model
    return lambda: mcts(node(states), step, SIMULATIONS, rule, gamma=GAMMA, explore=True)


def theirs(policy: Callable[..., mctx.PolicyOutput], states: np.ndarray) -> Callable[[], object]:
    def model(_: None, __: jax.Array, action: jax.Array, state: jax.Array) -> tuple:
        state = jnp.tanh(state @ RECUR + jnp.asarray(EMBED)[action])
        said = state @ HEADS
        discount = jnp.full(len(state), GAMMA)
        return mctx.RecurrentFnOutput(
            reward=said[:, 1], discount=discount, prior_logits=said[:, 2:], value=said[:, 0]
        ), state

    @jax.jit
    def search(key: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        said = state @ HEADS
        root = mctx.RootFnOutput(prior_logits=said[:, 2:], value=said[:, 0], embedding=state)
        result = policy(None, key, root, model, SIMULATIONS)
        return result.action, result.action_weights

    run = partial(search, jax.random.key(0), jnp.asarray(states))
    return lambda: jax.block_until_ready(run())


def searches_a_second(search: Callable[[], object]) -> float:
    start, count = time.perf_counter(), 0
    while (seconds := time.perf_counter() - start) < TURN_SECONDS:
        search()
        count += 1
    return count / seconds


def main() -> None:
    torch.set_num_threads(1)
    for rule, policy in [(PUCT(), mctx.muzero_policy), (Gumbel(), mctx.gumbel_muzero_policy)]:
        for trees in (1, 16, 256):
            states = np.tanh(_random.normal(size=(trees, WIDTH))).astype(np.float32)
            searches = ours(rule, states, True), ours(rule, states, False), theirs(policy, states)
            rounds = [list(map(searches_a_second, searches)) for _ in range(ROUNDS + 1)][1:]
            rate, _, their_rate = trees * SIMULATIONS * np.median(rounds, 0)
            ratio, eager_ratio, _ = np.median([np.divide(r, r[-1]) for r in rounds], 0)
            print(
                f"{type(rule).__name__}, {trees} trees: {rate:,.0f} simulations/s against "
                f"{their_rate:,.0f}, ratio {ratio:.2f} ({eager_ratio:.2f} with the model eager)"
            )


if __name__ == "__main__":
    main()
