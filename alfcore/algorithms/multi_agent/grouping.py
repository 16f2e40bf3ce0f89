"""Which agents share weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from alfcore.specs import Agents


class Grouping:
    """The names of each group's agents, as `members`.

    Args:
        agents: Those of the environment.
        groups: The option of that name.
        singled_out: Groups, teams or agents that other options name. A group that holds both such
            agents and others is split in two.
    """

    def __init__(
        self, agents: Agents, groups: str | Mapping[str, Any], singled_out: Sequence[str]
    ) -> None:
        self._agents, self._given = agents, _given_groups(agents, groups)
        self.members = dict(self._given)
        placed = [name for names in self.members.values() for name in names]
        for name in {name for name in placed if placed.count(name) > 1}:
            raise ValueError(f"The agent {name!r} is in more than one of the groups.")
        for kind, names in agents.kinds.items():
            if rest := [name for name in names if name not in placed]:
                self._add(rest, kind)
        for name in singled_out:
            self._split_off(name)

    def groups_in(self, name: str) -> list[str]:
        """The groups that make up a group, a team or an agent."""
        own = set(self._agents_of(name))
        groups = [key for key, names in self.members.items() if own & set(names)]
        if any(set(self.members[key]) - own for key in groups):
            raise ValueError(f"{name!r} shares weights with others. The groups are {self.members}.")
        return groups

    def _agents_of(self, name: str) -> list[str]:
        return self._given.get(name) or self._agents.members(name)

    def _split_off(self, name: str) -> None:
        own = self._agents_of(name)
        for key, names in list(self.members.items()):
            inside, outside = [x for x in names if x in own], [x for x in names if x not in own]
            if inside and outside:
                del self.members[key]
                self._add(outside, key)
                self._add(inside, name)

    def _add(self, names: list[str], usual_key: str) -> None:
        """A whole team goes by its own name."""
        key = next((team for team, own in self._agents.teams.items() if own == names), usual_key)
        self.members[next(each for each in (key, *names) if each not in self.members)] = names


def _given_groups(agents: Agents, groups: str | Mapping[str, Any]) -> dict[str, list[str]]:
    if isinstance(groups, str):
        each_alone = {name: [name] for name in agents.names}
        return {"kinds": {}, "teams": agents.teams, "separate": each_alone}[groups]
    listed = {key: [given] if isinstance(given, str) else given for key, given in groups.items()}
    return {
        key: [member for name in names for member in agents.members(name)]
        for key, names in listed.items()
        if names
    }
