"""Where the docs state a default in prose, the sentence is built here from the code's value."""

import inspect

import pytest

import alfcore
from alfcore import algorithms
from alfcore.algorithms.base import model_based, searching
from alfcore.data.replay import ring
from alfcore.environments.traits import GymOptions
from alfcore.options import options_of
from alfcore.specs import spaces
from alfcore.training import planning, resources
from alfcore.training.choosing import recipes
from alfcore.training.inheriting import warm_start
from tests.processes import ROOT


def default(path):
    """That of an algorithm's option, as in "PPO.clip"."""
    name, option = path.split(".")
    return options_of(getattr(algorithms, name))[option].default


def ends(path):
    return default(path).start, default(path).end


STATED = {
    "actors": [
        ("An unroll has at least {} steps", planning._ACTOR_LENGTH),
        ("At DQN's final {},", default("DQN.epsilon").end),
    ],
    "agents": [("`task_weight`, which is {} by default", default("DIAYN.task_weight"))],
    "algorithms": [
        ("`kl_weight`, which is {} by default", default("PPO.kl_weight")),
        ("PPO's `gae_lambda` is {}, and not", default("PPO.gae_lambda")),
        ("the learning rate falls linearly to {}.", default("PPO.learning_rate").end),
        ("`epsilon` ends at {}, not", default("PQN.epsilon").end),
        ("Its temperature starts at {}.", default("SimbaV2.temperature")),
        ("one narrow block, {} atoms", default("SimbaV2.value_head").atoms),
        ("It has {} layers of {},", len(sizes := default("XQC.hidden_sizes")), sizes[0]),
        ("There are {} critics, not 5", default("TQC.critics")),
        (
            "every {} updates of the critic",
            default("TD7.target_every") * default("TD7.actor_delay"),
        ),
        ("by default rises from {} to {}", *ends("CorrectedMonteCarloQ.correction")),
    ],
    "auto": [
        ("or with under {} steps", recipes._FEW_STEPS),
        ("{} or more rows, or continuous", recipes._MANY_ROWS),
        ("have up to {} numbers in all", recipes._FEW_INPUTS),
        ("one block of width {} and", default("SimbaV2.hidden_sizes")[0]),
        (
            "{} updates of {} transitions for each step",
            default("SimbaV2.updates_per_step"),
            default("SimbaV2.batch_size"),
        ),
        ("and a target rate of {}.", default("SimbaV2.target_rate")),
    ],
    "data": [
        (
            "It has {} critics and {} updates",
            default("RLPD.critics"),
            default("RLPD.updates_per_step"),
        )
    ],
    "environments": [("do not terminate ({})", options_of(GymOptions)["discount"].default)],
    "models": [("to the latest {} steps", model_based._MOST_FITTED)],
    "replay": [
        ("By default {}, or as many as fit in {} GB", ring._USUAL_STEPS, ring._USUAL_BYTES / 1e9),
        ("which by default rises to {}.", default("DQN.priority_beta").end),
    ],
    "runs": [
        ("`checkpoint_seconds` ({})", options_of(alfcore.train)["checkpoint_seconds"].default)
    ],
    "search": [
        ("at most {}, and otherwise {} are", searching._MOST_LISTED, searching._USUAL_CANDIDATES)
    ],
    "sets-and-graphs": [("takes {}N edges by default", spaces._EDGES_PER_NODE)],
    "simulators": [
        ("at most {} steps over all rows", planning._SIMULATOR_STEPS),
        ("no fewer than {} a row", planning._SIMULATOR_LENGTH),
    ],
    "training": [
        ("has fewer than {} parameters", resources._SMALL_NETWORK),
        (
            "after `max_episode_steps` ({})",
            inspect.signature(alfcore.evaluate).parameters["max_episode_steps"].default,
        ),
    ],
    "upgrading": [("PPO's `gae_lambda` is {} in place", default("PPO.gae_lambda"))],
    "warm-starts": [
        ("`epsilon`, which starts at {}.", default("DQN.epsilon").start),
        ("{} rollouts, or with replay {} steps", warm_start._ROLLOUTS, warm_start._REPLAYED_STEPS),
        ("updates that {} more would earn", warm_start._EXTRA_STEPS),
    ],
}


def written(number):
    return f"{number:,.10g}"


@pytest.mark.parametrize("page", STATED)
def test_a_pages_defaults_are_those_of_the_code(page):
    text = " ".join((ROOT / "docs" / f"{page}.md").read_text("utf-8").split())
    sentences = [form.format(*map(written, values)) for form, *values in STATED[page]]
    assert [sentence for sentence in sentences if sentence not in text] == []
