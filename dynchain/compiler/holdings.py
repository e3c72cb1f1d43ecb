"""A function's recordings follow the arrays that the program rebinds, and let go of what it has replaced."""

import weakref
from collections.abc import Mapping
from typing import Any

from dynchain.compiler.homes import Moves
from dynchain.compiler.inputs import Ranges, span
from dynchain.compiler.recording import Call, Step
from dynchain.compiler.replay import Replay
from dynchain.compiler.trees import objects_in
from dynchain.core.link import Link
from dynchain.optimizers import Optimizer


class Holdings:
    """Each of the `signatures` has `replays`. A backward's do not follow by themselves, but move with its forward's."""

    def __init__(self, step: Step, signatures: Mapping[Any, Any], follows: bool) -> None:
        self._step, self._signatures, self._follows = step, signatures, follows
        self._let_go = weakref.WeakValueDictionary[int, Any]()

    def follow(self, replays: list[Replay]) -> bool:
        """Whether any of these has taken up arrays that were rebound."""
        if rebound := [old for replay in replays for old in self._follow_with(replay)]:
            # An array that has only changed places is still the program's.
            present = {id(x) for replay in replays for x in replay.homes.present()}
            self.drop_holders([x for x in rebound if id(x) not in present])
        return bool(rebound)

    def _follow_with(self, replay: Replay) -> list[Any]:
        if not self._follows:
            return []
        if replaced := replay.homes.follow(may_copy=not self._step.is_limited):
            self._step.moving |= replay.homes.restless
        return replaced

    def drop_holders(self, arrays: list[Any]) -> None:
        """Recordings would keep what the program has replaced on the GPU."""

        def lets_go(replay: Replay) -> bool:
            return gone.isdisjoint(map(id, replay.homes.arrays))

        if gone := self._let_go_of(arrays):
            for each in self._signatures.values():
                each.replays = [x for x in each.replays if lets_go(x) or (self._follow_with(x) and lets_go(x))]

    def move(self, moves: Moves) -> None:
        """Of a backward, when its forward's arrays get new homes."""
        old = Ranges([span(x) for x, _ in moves.pairs])
        for each in self._signatures.values():
            each.replays = [
                replay
                for replay in each.replays
                if not any(old.meet(*x) for x in (*replay.pinned_spans(), *map(span, replay.homes.arrays)))
            ]
            for replay in each.replays:
                replay.move(moves)

    def of_other_models(self, call: Call, long_use: int) -> list[Any]:
        """The signatures to drop. A program that has given one link as an argument for `long_use` replays, and now
        gives another, may be done with the first."""
        given = set(map(id, objects_in(call.description)))
        others = {
            key: [x for x in objects_in(key[0]) if id(x) not in given and isinstance(x, Link | Optimizer)]
            for key in (self._signatures if given else ())
        }
        paid = [key for key in others if self._signatures[key].replayed >= long_use]
        gone = self._let_go_of([x for key in paid for x in others[key]])
        return [key for key, objects in others.items() if not gone.isdisjoint(map(id, objects))]

    def _let_go_of(self, values: list[Any]) -> set[int]:
        """The ids of those not given up before. What a program has brought back, it will probably bring back again."""
        new = {id(x): x for x in values if id(x) not in self._let_go}
        self._let_go.update(new)
        return set(new)
