"""Finds out which of the Variables that a step can reach it really reads."""

import weakref
from collections.abc import Iterable
from typing import Any

from dynchain.compiler.guards.reach import Reach
from dynchain.core.variable import Variable


class _NotingCell(list):
    """Stands in for a Variable's cell. Reading or replacing the array puts both in `read`, which keeps them alive.

    The Variable's graph is set aside meanwhile, so that a step which has to be recorded again has not cut it.
    """

    def __init__(self, variable: Variable, read: dict[int, Any], twins: list["_NotingCell"]) -> None:
        super().__init__(variable._data)
        self.twins = twins
        """All that stand in for the same cell, which a Variable shares with its `copy.copy`."""
        twins.append(self)
        self.own, self.gradient, self.graph = variable._data, variable._grad_var, variable._node
        self._variable, self._read = weakref.ref(variable), read

    def note(self) -> None:
        self._read[id(self._variable())] = self._variable(), self

    def __getitem__(self, index: Any) -> Any:
        self.note()
        return super().__getitem__(index)

    def __setitem__(self, index: Any, value: Any) -> None:
        for each in self.twins:
            each.note()
            list.__setitem__(each, index, value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return list, ([self[0]],)


class Reads:
    """Context manager around a call of the step. Afterwards `used` has the ids of the Variables that mattered to it.

    It keeps those alive, so that they can be put back in their slots.
    """

    def __init__(self, reach: Reach) -> None:
        self._reach, self._read, self.used = reach, dict[int, Any](), set[int]()

    def _variables(self) -> list[Variable]:
        values = [slot.value for slot in self._reach.slots] + [each() for each in self._reach.loose.values()]
        return list({id(value): value for value in values if type(value) is Variable}.values())

    def __enter__(self) -> "Reads":
        self._twins: dict[int, list[_NotingCell]] = {}
        for variable in self._variables():
            variable._data = _NotingCell(variable, self._read, self._twins.setdefault(id(variable._data), []))
            if variable._node is not None and variable._node._creator_node is not None:
                variable._node = None
        return self

    def note_passed_on(self, leaves: Iterable[Any]) -> None:
        """A Variable that the step returned, or stored somewhere else, is as good as read."""
        for leaf in leaves:
            if type(leaf) is Variable and type(leaf._data) is _NotingCell:
                leaf._data.note()

    def __exit__(self, *error: object) -> None:
        cells: dict[int, Any] = {id(x): (x, x._data) for x in self._variables() if type(x._data) is _NotingCell}
        loose = {id(each()) for each in self._reach.loose.values()}
        self.used = set(self._read)
        for each in self._twins.values():  # The cycle would keep their arrays.
            each.clear()
        for key, (variable, cell) in (cells | self._read).items():
            had_graph = cell.graph is not None and cell.graph._creator_node is not None
            if variable._grad_var is not cell.gradient or id(cell.gradient) in self._read:
                self.used.add(key)
            if variable._data is cell:
                variable._data = cell.own
            if had_graph:
                variable._node = cell.graph
            if key in loose:  # No slots lead into it, so nothing else would put it back.
                variable._data, variable._grad_var = cell.own, cell.gradient
            else:
                cell.own[0] = list.__getitem__(cell, 0)
