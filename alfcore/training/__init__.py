"""Running things: collecting, learning, compiling, evaluating and logging."""

from alfcore.training.annotating import annotate
from alfcore.training.collector import Collector
from alfcore.training.deploying import load_policy, play
from alfcore.training.evaluation import Evaluation, evaluate
from alfcore.training.exporting import export
from alfcore.training.learner import Learner
from alfcore.training.loop import train
from alfcore.training.plotting import plot
from alfcore.training.policy import Policy
from alfcore.training.ranks import LostRankError
from alfcore.training.recording import record
from alfcore.training.resuming import resume
from alfcore.training.run import Run
from alfcore.training.saving.keeper import ResumeWarning
from alfcore.training.saving.saved import SavedRun, load_run
from alfcore.training.tracing import CompileWarning

__all__ = [
    "Collector",
    "CompileWarning",
    "Evaluation",
    "Learner",
    "LostRankError",
    "Policy",
    "ResumeWarning",
    "Run",
    "SavedRun",
    "annotate",
    "evaluate",
    "export",
    "load_policy",
    "load_run",
    "play",
    "plot",
    "record",
    "resume",
    "train",
]
