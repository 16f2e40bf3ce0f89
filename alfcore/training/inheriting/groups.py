"""Starting groups of agents from the learners of a parent."""

from collections.abc import Sequence

from alfcore.algorithms import Algorithm, MultiAgent
from alfcore.training.inheriting import copying


def team_in(algorithm: Algorithm) -> MultiAgent | None:
    """The part that holds the learners of several agents, if there is one."""
    return next((part for part in algorithm.modules() if isinstance(part, MultiAgent)), None)


def copy_groups(parent: MultiAgent, child: MultiAgent, wanted: Sequence[str]) -> list[str]:
    """Give each wanted group the weights that the parent has for its agents. Returns the groups."""
    groups = [group for name in wanted for group in child.grouping.groups_in(name)]
    for name in groups or child.learners:
        agents, learner = set(child.agent_groups[name].names), child.learners[name]
        owners = [key for key, group in parent.agent_groups.items() if agents & set(group.names)]
        if len(owners) > 1:
            raise ValueError(
                f"The group {name!r} has one set of weights, but the parent has several for its "
                f"agents: {owners}. Give it the parent's groups."
            )
        source = parent.learners[owners[0]]
        loaded = copying.copy_alike(source, learner)
        missing = [part for part, _ in copying.parts_of(learner) if part not in loaded]
        if missing:
            raise ValueError(
                f"The {type(learner).__name__} of the group {name!r} is not built like the "
                f"parent's {type(source).__name__}: they differ in {missing}. Give it the parent's "
                "class and networks, by group_learners if the other groups are to differ."
            )
    if child.past_selves:
        child.past_selves.draw()  # or the first opponent would have its initial weights
    return groups or list(child.learners)
