"""The evaluation with which `train` and `resume` end."""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from alfcore.environments import AlfEnvironment
from alfcore.training import Evaluation, Run, evaluate
from alfcore.training.acting.evaluation import EVAL_SEED_OFFSET

_FAR_APART = 0.2
"""A difference of two returns, as a share of the larger in size."""
_WHY_SAMPLING_IS_BETTER = (
    "The likeliest action is the same whenever the policy sees the same thing, so it can repeat a "
    "move that changes nothing, where sampling gets out. Train for longer, or act with "
    "explore=True (--explore)."
)
_WHY_LIKELIEST_IS_BETTER = (
    "Training explores, and so its returns are lower. A loaded policy takes the likeliest actions."
)


def print_evaluation(run: Run, env: AlfEnvironment, options: Mapping[str, Any]) -> None:
    """Print the score of the likeliest actions, and that of sampled ones if it is far from it."""
    if run.rank:
        return
    seed = options["seed"] + EVAL_SEED_OFFSET
    play = partial(evaluate, run.algorithm, env, options["eval_episodes"], seed=seed)
    print(likeliest := play())
    returns = [record["episode/return"] for record in run.history if "episode/return" in record]
    # A second evaluation is spent only where training's own returns suggest a gap.
    if env.players == 2 or not returns or not _are_far_apart(returns[-1], likeliest.mean_return):
        return
    sampled = play(explore=True)
    gap = sampled.mean_return - likeliest.mean_return
    is_chance = abs(gap) <= 2 * math.hypot(_standard_error(sampled), _standard_error(likeliest))
    if _are_far_apart(sampled.mean_return, likeliest.mean_return) and not is_chance:
        print(f"That is with the likeliest actions. With sampled ones, as in training: {sampled}")
        print(_WHY_SAMPLING_IS_BETTER if gap > 0 else _WHY_LIKELIEST_IS_BETTER)


def _are_far_apart(one: float, other: float) -> bool:
    return not math.isclose(one, other, rel_tol=_FAR_APART)


def _standard_error(evaluation: Evaluation) -> float:
    return evaluation.std_return / math.sqrt(len(evaluation.returns))
