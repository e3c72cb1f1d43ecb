"""The words that CPython changes with an object: the address of its class, and a dict's counter of PEP 509."""

import functools
import gc
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy

WORD = 8
CLASS, COUNTER = object.__basicsize__ - WORD, object.__basicsize__ + WORD
"""Offsets in an object: the header ends with the class, and a dict goes on with its length and its counter."""


def reader(addresses: Iterable[int]) -> Callable[[], numpy.ndarray]:
    """The caller must keep alive the objects in which those words lie."""
    layout = {"shape": (sys.maxsize // WORD,), "typestr": "u8", "data": (WORD, True), "version": 3}
    memory = numpy.asarray(types.SimpleNamespace(__array_interface__=layout))
    return functools.partial(memory.__getitem__, numpy.fromiter(addresses, numpy.intp) // WORD - 1)


def change_counters(namespaces: list[dict[Any, Any]]) -> Callable[[], bytes] | None:
    """A function whose result differs after any change to these dicts of classes, which the caller keeps alive.

    None where Python lacks the counters.
    """
    if not _classes_have_stamps():
        return None
    read = reader(id(x) + COUNTER for x in namespaces)
    return lambda: read().tobytes()


@functools.cache
def has_stamps() -> bool:
    """For every object. From 3.13 on, an assignment to an instance's attribute may leave the counter as it is."""
    if sys.version_info >= (3, 13) or not _classes_have_stamps():
        return False
    probe = type("Probe", (), {})()
    return reader([id(probe) + CLASS])().item() == id(type(probe)) and _counts_assignment(probe, vars(probe))


@functools.cache
def _classes_have_stamps() -> bool:
    if sys.implementation.name != "cpython" or sys.maxsize < 1 << 62:
        return False
    kind = type("Probe", (), {"member": 0})
    return _counts_assignment(kind, gc.get_referents(vars(kind))[0])


def _counts_assignment(owner: Any, namespace: dict[str, Any]) -> bool:
    read = reader([id(namespace) + COUNTER])
    before, owner.member = read().item(), 1
    return read().item() != before
