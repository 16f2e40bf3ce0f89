"""A learner's replay buffer: a ring for each stream of experience."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

from alfcore.data.replay.ring import Ring
from alfcore.data.replay.sampler import Sampler
from alfcore.specs import map_params
from alfcore.steps import Experience
from alfcore.storage.shelf import Shelf

MAIN_STREAM = ""


class ReplayBuffer:
    """Keeps each stream in a ring of its own, so that no window runs from one into another.

    The arguments are those of each `Ring`.
    """

    def __init__(
        self,
        replay_size: int | None,
        state_stride: int | None,
        frame_stacks: Mapping[str, int] | None,
        rings: int = 1,
    ) -> None:
        self._layout: dict[str, Any] = {"state_stride": state_stride, "frame_stacks": frame_stacks}
        self._layout["rings"] = rings
        self._replay_size = replay_size
        self.rings: dict[str, Ring] = {}
        self._samplers: list[tuple[dict[str, Any], dict[str, Sampler]]] = []
        self.ring(MAIN_STREAM)

    def ring(self, stream: str) -> Ring:
        """The ring of a stream, which is created if it is new."""
        if stream not in self.rings:
            self.rings[stream] = ring = Ring(self._replay_size, **self._layout)
            for options, samplers in self._samplers:
                samplers[stream] = Sampler(ring, **options)
        return self.rings[stream]

    def samplers(self, **options: Any) -> dict[str, Sampler]:
        """A `Sampler` with these options for each stream. Later streams join the same dict."""
        samplers = {stream: Sampler(ring, **options) for stream, ring in self.rings.items()}
        self._samplers.append((options, samplers))
        return samplers

    def add(self, experience: Experience, stream: str) -> None:
        is_joined = self.ring(stream).add(experience)
        if not (is_joined or experience.time_step.is_first()[0].all()):
            warnings.warn(
                "This experience does not continue the last of its stream, so the episodes are cut "
                "there. With several collectors, name each: observe(experience, stream=name).",
                stacklevel=1,
            )

    def save(self, shelf: Shelf) -> dict[str, Any] | None:
        """Put what is new on a shelf. The result is for `load`, and lists all its "files"."""
        saved = {stream: self._save(stream, shelf) for stream, r in self.rings.items() if r.stop}
        if not saved:
            return None
        files = [entry["samplers"] for entry in saved.values()]
        files += [name for entry in saved.values() for *_, name in entry["ring"]["pieces"]]
        main = saved.pop(MAIN_STREAM, {})
        return main | {"files": files} | ({"streams": saved} if saved else {})

    def load(self, saved: Mapping[str, Any] | None, shelf: Shelf, like: Experience) -> bool:
        """Fill the rings, for rows `like` these. False if nothing is saved, or it does not fit."""
        self.ring(MAIN_STREAM).prepare(like)
        if not saved or ("ring" in saved and not self._load(MAIN_STREAM, saved, shelf)):
            return False
        for stream, entry in saved.get("streams", {}).items():
            columns = torch.zeros(entry["width"], dtype=torch.int64)
            self.ring(stream).prepare(map_params(lambda leaf: leaf[:, columns], like))  # noqa: B023
            if not self._load(stream, entry, shelf):
                return False
        return True

    def _save(self, stream: str, shelf: Shelf) -> dict[str, Any]:
        ring = self.rings[stream]
        states = [samplers[stream].state_dict() for _, samplers in self._samplers]
        return {"ring": ring.save(shelf), "samplers": shelf.put(states), "width": ring.width}

    def _load(self, stream: str, entry: Mapping[str, Any], shelf: Shelf) -> bool:
        if not self.rings[stream].load(entry["ring"], shelf):
            return False
        for (_, samplers), state in zip(self._samplers, shelf.get(entry["samplers"]), strict=True):
            samplers[stream].load_state_dict(state)
        return True
