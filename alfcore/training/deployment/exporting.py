"""Writing a policy as a file that runs without alfcore."""

import copy
import warnings
from collections.abc import Sequence
from os import PathLike
from pathlib import Path

import torch

from alfcore.algorithms import Algorithm
from alfcore.options.checking import checked
from alfcore.specs import spec_to_json
from alfcore.steps.experience import is_eager
from alfcore.storage import files
from alfcore.training.deployment.flat_policy import FlatPolicy
from alfcore.training.deployment.to_onnx import to_onnx
from alfcore.training.deployment.to_pt2 import to_pt2
from alfcore.training.saving.references import offering_remedy
from alfcore.training.saving.saved import load_run
from alfcore.training.saving.settings import Which


@offering_remedy
@checked
def export(
    run_dir: str | PathLike[str] | Algorithm,
    out: str | PathLike[str],
    *,
    checkpoint: Which = "latest",
    algorithm: Algorithm | None = None,
    allow_import: bool = False,
) -> tuple[Sequence[str], Sequence[str]]:
    """Write a policy for ONNX or for plain torch, and return the names of its inputs and outputs.

    The graph maps batched "observation" leaves to "action" leaves. A policy with memory also has
    "state" inputs: pass zeros to start an episode, and after that its "next_state" outputs. An
    algorithm that searches cannot be exported, and raises a `ValueError`. So does a graph that
    cannot be run, or that acts differently; nothing is written then.

    Args:
        run_dir: The run's directory, or a checkpoint file. From Python, also an algorithm.
        out: The file to write, such as policy.onnx. One that ends in .pt2 is for torch.
        checkpoint: Which of the directory's checkpoints to load.
        algorithm: An algorithm built like the run's, needed if the checkpoint cannot rebuild it.
        allow_import: Import the modules that the run names. Allow that only for runs you trust.
    """
    action_repeat = None
    if not isinstance(source := run_dir, Algorithm):
        saved = load_run(source, checkpoint=checkpoint, allow_import=allow_import)
        source = saved.algorithm(algorithm, to_act=True)
        action_repeat = saved.config.get("action_repeat")
    if is_eager(source.predict_step):
        raise ValueError(
            f"{type(source).__name__}.predict_step is eager, as a search is, so no graph can hold "
            "it. Use load_policy."
        )
    metadata = {
        name: spec_to_json(getattr(source, name)) for name in ("observation_spec", "action_spec")
    }
    if action_repeat:
        metadata["action_repeat"] = str(action_repeat)
        warnings.warn(f"Hold each action for {action_repeat} steps, as the run did.", stacklevel=1)
    policy, path = FlatPolicy(copy.deepcopy(source).cpu()).eval(), Path(out)
    policy.requires_grad_(False)  # or the outputs would need a detach
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):  # torch's, of its internals
        policy.prune()
        contents = (to_pt2 if path.suffix.lower() == ".pt2" else to_onnx)(policy, metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    files.write(path, contents)
    return policy.inputs, policy.outputs


class _FlatPolicy(FlatPolicy):
    """Runs of format 1 may name it here."""
