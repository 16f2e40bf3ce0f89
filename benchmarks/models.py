"""Fitting an ensemble in one pass, and member by member: python -m benchmarks.models"""

import statistics
import time

import torch

from alfcore.models import NetworkPredictor
from alfcore.models.predictor import Examples

MEMBERS, ROWS, INPUTS, OUTPUTS, ROUNDS = 5, 5000, 8, 6, 9


def seconds(members: int, examples: Examples) -> float:
    """Of 200 updates, which are too few for any member to stop early."""
    networks = NetworkPredictor(INPUTS, OUTPUTS, 1, members, hidden_sizes=(64, 64), max_updates=200)
    parts, start = examples.split(), time.perf_counter()
    networks.fit(*parts)
    return time.perf_counter() - start


def main() -> None:
    torch.set_num_threads(1)
    inputs, always = torch.randn(1, ROWS, INPUTS), torch.ones(1, ROWS, dtype=torch.bool)
    targets = inputs[..., :OUTPUTS].sin(), (inputs[..., :1] > 0).float()
    examples = Examples(inputs, inputs, always, *targets, always, torch.arange(ROWS))
    rounds = [
        (seconds(MEMBERS, examples), sum(seconds(1, examples) for _ in range(MEMBERS)))
        for _ in range(ROUNDS + 1)
    ][1:]
    together, apart = map(statistics.median, zip(*rounds, strict=True))
    ratio = statistics.median(slow / fast for fast, slow in rounds)
    print(f"{together:.2f} s together, {apart:.2f} s one after another, ratio {ratio:.2f}")


if __name__ == "__main__":
    main()
