"""Options that several algorithms share. A group has no behaviour."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, TypeAlias

from alfcore.environments import FunctionalEnvironment
from alfcore.models.world_model import Kind
from alfcore.networks import Backbone, NamedValueHead
from alfcore.options import Count, Fraction, NonNegative, OptionGroup, Positive, Whole
from alfcore.search import ActionOptimizer
from alfcore.updates import LinearSchedule, Scheduled

Rules: TypeAlias = str | FunctionalEnvironment | Callable[[], Any] | None
"""A functional environment, its built-in id, or a function that builds it or a `Game`."""


class RolloutOptions(OptionGroup):
    """The options of training on each rollout for some epochs, in minibatches."""

    search_space: ClassVar[dict[str, Any]] = {
        "unroll_length": [32, 128, 512],
        "epochs": [4, 10, 20],
        "batch_size": [64, 256],
    }

    unroll_length: Count | None = None
    """Steps of each environment in a rollout. None means 128, or 1,024 over all if that is more."""
    epochs: Count = 10
    """Passes over each rollout."""
    batch_size: Count = 256
    """Transitions in a minibatch."""
    sequence_length: Count = 16
    """With memory: how many successive steps gradients flow back through."""


class SoftReturnOptions(OptionGroup):
    """The options of an on-policy algorithm that may maximise the entropy-regularised return."""

    entropy_reward: NonNegative = 0.0
    """Each action also earns so much reward for each nat of the policy's entropy. Unlike
    `entropy_weight`, that leads the policy to states in which it can keep its choices open."""


class BatchOptions(OptionGroup):
    """The options that say how large and how frequent the replayed minibatches are."""

    search_space: ClassVar[dict[str, Any]] = {"batch_size": [64, 128, 256]}

    batch_size: Count = 256
    """Transitions in a minibatch."""
    updates_per_step: Positive | None = None
    """Updates for each transition that is collected. None means 1, or with memory 0.25."""
    unroll_length: Count | None = None
    """Steps of each environment between rounds of updates. None means 64 over all of them."""


class BufferOptions(OptionGroup):
    """The options that say how the replay buffer is filled."""

    unroll_length: Count | None = None
    """Steps of each environment between rounds of updates. None means 64 over all of them."""
    warmup_steps: Whole = 1000
    """Steps with random legal actions, before the first update."""
    replay_size: Count | None = None
    """Steps that the replay buffer keeps. None means a million, or as many as fit in 2 GB."""
    frame_stacks: Mapping[str, Any] | None = None
    """For an observation that stacks frames, its path and axis. Each frame is then stored once."""


class WindowOptions(OptionGroup):
    """The options of replaying windows of successive steps, which a network with memory needs."""

    sequence_length: Count = 16
    """With memory: how many successive steps are trained on together, as one window."""
    burn_in: Whole = 4
    """With memory: how many steps are replayed without gradients before each training window, to
    refresh the stored state."""
    state_stride: Count | None = 1
    """With memory: store the recurrent state once in this many steps. With None no state is stored,
    and windows start from zeros."""


class ReplayOptions(BatchOptions, BufferOptions, WindowOptions):
    """All options of learning from a replay buffer."""

    search_space: ClassVar = {"n_step": [1, 3, 5]}

    n_step: Count = 1
    """How many rewards a target adds up before it bootstraps."""
    data_share: Fraction | None = None
    """The share of each minibatch that comes from the dataset, if there is one. None means half."""
    priorities: Literal["proportional", "rank"] | None = None
    """Prioritised replay: draw transitions with large errors more often."""
    priority_alpha: NonNegative = 0.6
    """The exponent of the priorities. At 0, drawing is uniform."""
    priority_beta: Scheduled = Scheduled(LinearSchedule(0.4, 1.0))
    """The exponent of the importance weights. At 1, they fully undo the bias of the priorities."""


class CriticOptions(OptionGroup):
    """The options of a critic whose backbone may differ from the actor's."""

    critic_backbone: Backbone | None = None
    """The critic's layers. None means that `backbone` builds them too."""


class ValueHeadOptions(OptionGroup):
    """The options of a Q-network that may learn the distribution of the return."""

    value_head: NamedValueHead | None = None
    """How the critic represents a return: as a scalar (which None means), or as a categorical or
    quantile distribution."""


class RewardOptions(OptionGroup):
    """The options of a Q-network that may learn returns in units of their usual size."""

    normalize_rewards: bool = False
    """Scale rewards by their running discounted sum, so that returns lie between -5 and 5."""


class ActorOptions(OptionGroup):
    """The options of an actor that learns from a critic's Q-values."""

    actor_delay: Count = 1
    """Updates of the critic for each update of the actor."""
    noise_hold: Count = 1
    """Keep the exploration noise of continuous actions for up to this many steps. The chance of a
    run of k steps falls as 1 / k^2."""


class ActionOptimizerOptions(OptionGroup):
    """The options of finding the best continuous action without an actor."""

    action_optimizer: Literal["cem", "random"] | ActionOptimizer = "cem"
    """Finds the best continuous action. From Python, also a search.CEM or search.RandomSearch."""


class TargetOptimizerOptions(ActionOptimizerOptions):
    """The options of finding the best continuous action, both for acting and for targets."""

    target_optimizer: Literal["cem", "random"] | ActionOptimizer | None = None
    """Finds it for the critic's targets, where a cheap search saves most of the time, and
    overestimates less. None means that action_optimizer does."""


class AgentOptions(OptionGroup):
    """The options for several agents, which every algorithm takes if its specs are of several."""

    groups: Literal["kinds", "teams", "separate"] | Mapping[str, Any] = "kinds"
    """Which agents share weights: those with equal specs, those of one team (red_0 and red_1), or
    none. Or the names of groups with their agents or teams; all other agents go by their specs."""
    frozen: Sequence[str] = ()
    """Groups, teams or agents that do not learn, and take their best actions. Load their weights
    with init_from."""
    group_learners: Mapping[str, Any] | None = None
    """For some groups, teams or agents another algorithm: a name, or a callable of the specs."""
    self_play: bool = False
    """In each episode one team learns, and earlier weights of the algorithm play the others."""
    team_reward: bool = False
    """Each agent learns from the sum of the rewards of all that learn, and not from its own."""


class ModelOptions(BufferOptions):
    """The options of learning a model of the environment from the replay buffer."""

    model: Kind | Rules = "ensemble"
    """The kind of model to learn; or the true rules, such as alfcore/Pendulum."""
    model_options: Mapping[str, Any] | None = None
    """Arguments for the WorldModel, such as members=7, or from Python a known reward."""
    fit_every: Count = 250
    """Steps between fits of the model."""
    warmup_steps: Whole = 250
