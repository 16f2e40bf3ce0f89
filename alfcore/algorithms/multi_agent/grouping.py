"""Which agents share weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from alfcore.specs import Agents


def members_by_group(
    agents: Agents, groups: str | Mapping[str, Any], singled_out: Sequence[str]
) -> dict[str, list[str]]:
    """The names of each group's agents.

    Args:
        agents: Those of the environment.
        groups: The option of that name.
        singled_out: Groups, teams or agents that other options name. Each ends up as a group.
    """
    if isinstance(groups, Mapping):
        named = {name: _members(agents, given) for name, given in groups.items()}
    else:
        each_alone = {name: [name] for name in agents.names}
        named = dict({"kinds": {}, "teams": agents.teams, "separate": each_alone}[groups])
    placed = [name for names in named.values() for name in names]
    for name in {name for name in placed if placed.count(name) > 1}:
        raise ValueError(f"The agent {name!r} is in more than one of the groups.")

    for name in singled_out:
        if name not in named:
            own = agents.members(name)
            named = {key: [x for x in names if x not in own] for key, names in named.items()}
            named[name], placed = own, placed + own

    for kind, names in agents.kinds.items():
        if rest := [name for name in names if name not in placed]:
            whole_team = next((team for team, own in agents.teams.items() if own == rest), kind)
            named[next(key for key in (whole_team, *rest) if key not in named)] = rest
    return {name: names for name, names in named.items() if names}


def _members(agents: Agents, given: str | Sequence[str]) -> list[str]:
    names = [given] if isinstance(given, str) else given
    return [member for name in names for member in agents.members(name)]
