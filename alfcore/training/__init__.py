"""Running things: collecting, learning, compiling, evaluating and logging."""

from alfcore.training.collector import Collector
from alfcore.training.evaluation import Evaluation, evaluate
from alfcore.training.learner import Learner
from alfcore.training.policy import Policy
from alfcore.training.run import Run, train
from alfcore.training.tracing import CompileWarning

__all__ = [
    "Collector",
    "CompileWarning",
    "Evaluation",
    "Learner",
    "Policy",
    "Run",
    "evaluate",
    "train",
]
