"""The order in which backward takes functions under `cudnn_deterministic`: the reverse of that in which they were made.

The functions of one call of a link then follow each other, so a replay can stand for them and change no sum's order.
"""

import functools
import itertools
import operator
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

_THREAD_SHIFT = 48


class _Numbering(threading.local):
    threads = itertools.count()
    may_mislead = False
    """Whether a second thread has made functions, or some node has been given its creator late."""

    @functools.cached_property
    def serials(self) -> Iterator[int]:
        """For this thread's functions. The high bits tell the thread."""
        if thread := next(self.threads):
            distrust_serials()
        return itertools.count((thread << _THREAD_SHIFT) + 1)


numbering = _Numbering()


def distrust_serials() -> None:
    _Numbering.may_mislead = True


def reserve_serials(count: int) -> int:
    """The first of so many in a row."""
    first = next(numbering.serials)
    numbering.serials = itertools.count(first + count)
    return first


def _creators(function: Any) -> list[Any]:
    nodes = [function.inputs[i] for i in function._wanted] if function.inputs else []
    return [node._creator_node for node in nodes if node._creator_node is not None]


def _behind(starts: Sequence[Any]) -> Iterator[Any]:
    """The functions that gradients may reach from these nodes, each after those that it depends on."""
    pending, seen = [(node._creator_node, False) for node in starts], set()
    while pending:
        function, inputs_are_done = pending.pop()
        if inputs_are_done:
            yield function
        elif function is not None and id(function) not in seen:
            seen.add(id(function))
            pending += [(function, True), *[(each, False) for each in _creators(function)]]


def serials_suit(starts: Sequence[Any]) -> bool:
    """Whether one thread has made the graph behind these nodes, from its leaves on. Threads take turns by chance."""
    if not _Numbering.may_mislead:
        return True
    functions = list(_behind(starts))
    is_of_one_thread = len({each._serial >> _THREAD_SHIFT for each in functions}) < 2
    return is_of_one_thread and all(x._serial < each._serial for each in functions for x in _creators(each))


def repeatable_order(starts: Sequence[Any]) -> Callable[[Any], int]:
    """Gives each function behind these nodes a number, which is above those of the functions that it depends on."""
    if serials_suit(starts):
        return operator.attrgetter("_serial")
    numbers = {id(function): i for i, function in enumerate(_behind(starts))}
    return lambda function: numbers[id(function)]
