"""Running things: collecting, learning, compiling, evaluating and logging."""

from alfcore.tracing import CompileWarning, compile_model
from alfcore.training.acting.collector import Collector
from alfcore.training.acting.evaluation import Evaluation, evaluate
from alfcore.training.acting.policy import Decision, Policy
from alfcore.training.acting.recording import record
from alfcore.training.choosing.choice import auto
from alfcore.training.deployment.deploying import load_policy, play
from alfcore.training.deployment.exporting import export
from alfcore.training.deployment.plotting import plot
from alfcore.training.distributed.dispatching import ActorError, ActorWarning
from alfcore.training.learning.annotating import annotate
from alfcore.training.learning.learner import Learner
from alfcore.training.ranks import LostRankError
from alfcore.training.running.health import HealthWarning
from alfcore.training.running.keeper import ResumeWarning
from alfcore.training.running.loop import train
from alfcore.training.running.resuming import resume
from alfcore.training.running.run import Run
from alfcore.training.saving.saved import SavedRun, load_run

__all__ = [
    "ActorError",
    "ActorWarning",
    "Collector",
    "CompileWarning",
    "Decision",
    "Evaluation",
    "HealthWarning",
    "Learner",
    "LostRankError",
    "Policy",
    "ResumeWarning",
    "Run",
    "SavedRun",
    "annotate",
    "auto",
    "compile_model",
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
