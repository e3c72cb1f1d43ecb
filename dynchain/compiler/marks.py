"""Tells parameters that a replay has changed them, by which backward knows a graph from before that."""

from typing import Any

from dynchain.core.clock import clock


class _Mark(list[int]):
    """A `_last_update` that parameters share. To give each a new one would have all their guards tested again."""

    holders: list[int]


class Marker:
    """`parameters` are the attributes of those that one optimizer, or copying, changes."""

    def __init__(self, author: int, parameters: list[dict[str, Any]]) -> None:
        self.author, self._parameters, self._mark = author, parameters, _Mark([-1, author])
        self._mark.holders = list(map(id, parameters))

    def mark(self) -> None:
        now = clock.tick()
        if now != self._mark[0] + 1:  # Something else has changed parameters meanwhile, perhaps these.
            self._hand_out()
        self._mark[0] = now

    def _hand_out(self) -> None:
        mark, held = self._mark, self._parameters[0].get("_last_update")
        if held is not mark and type(held) is _Mark and (held[1], held.holders) == (mark[1], mark.holders):
            self._mark = mark = held  # That of a recording for another shape.
        for attributes in self._parameters:
            if attributes.get("_last_update") is not mark:
                attributes["_last_update"] = mark
