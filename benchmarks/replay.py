"""The cost of replay as it grows: python -m benchmarks.replay

One turn draws 256 transitions by priority, reads them and updates their priorities. The sizes take
turns, so that a noisy machine slows them alike.
"""

import statistics
import time

import numpy as np
import torch

from alfcore import Experience, TimeStep
from alfcore.data import Ring, Sampler

SIZES, ENVS, BATCH, TURNS, ROUNDS = (100_000, 1_000_000), 8, 256, 1000, 15


def filled(size: int, observation: torch.Tensor, **options: object) -> Ring:
    ring, outer = Ring(size, **options), observation.shape[:2]
    steps = TimeStep(torch.ones(outer, dtype=torch.int32), *torch.ones(2, *outer), observation)
    ring.add(Experience(steps, torch.zeros(outer, dtype=torch.int64)))
    return ring


def microseconds(sampler: Sampler, random: np.random.Generator) -> float:
    start = time.perf_counter()
    for _ in range(TURNS):
        sampler.read(draw := sampler.draw(BATCH, random))
        sampler.update(draw, random.random(BATCH))
    return (time.perf_counter() - start) / TURNS * 1e6


def main() -> None:
    random = np.random.default_rng(0)
    for kind in ("proportional", "rank"):
        rings = (filled(size, torch.rand(size // ENVS, ENVS, 4)) for size in SIZES)
        samplers = [Sampler(ring, priorities=kind) for ring in rings]
        rounds = [
            [microseconds(sampler, random) for sampler in samplers] for _ in range(ROUNDS + 1)
        ]
        small, large = map(statistics.median, zip(*rounds[1:], strict=True))
        ratio = statistics.median(second / first for first, second in rounds[1:])
        print(f"{kind}: {small:.0f} us at 100k steps, {large:.0f} us at 1M, ratio {ratio:.2f}")
    ring = filled(100_000, torch.zeros(2, ENVS, 4, 84, 84, dtype=torch.uint8), frame_stacks={"": 0})
    print(f"stacks of 4 frames: {ring.nbytes / (100_000 * 84 * 84):.3f} bytes for each new pixel")


if __name__ == "__main__":
    main()
