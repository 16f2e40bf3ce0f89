"""Models of an environment: learned ones, and tables with their exact solvers."""

from alfcore.models.entropy_search import solve_by_qreps, solve_by_reps
from alfcore.models.gaussian_process import GaussianProcess
from alfcore.models.imagination import imagine, model_state, predicts_scalar_reward
from alfcore.models.networks import NetworkPredictor
from alfcore.models.predictor import Predictor
from alfcore.models.scores import Scores
from alfcore.models.tabular import Solution, TabularMDP
from alfcore.models.transforms import Chain, MeanFunction, Standardize, Transform, Variables
from alfcore.models.transitions import transitions_from, transitions_of
from alfcore.models.world_model import Forecast, Prediction, WorldModel

__all__ = [
    "Chain",
    "Forecast",
    "GaussianProcess",
    "MeanFunction",
    "NetworkPredictor",
    "Prediction",
    "Predictor",
    "Scores",
    "Solution",
    "Standardize",
    "TabularMDP",
    "Transform",
    "Variables",
    "WorldModel",
    "imagine",
    "model_state",
    "predicts_scalar_reward",
    "solve_by_qreps",
    "solve_by_reps",
    "transitions_from",
    "transitions_of",
]
