"""Replays a library call that launches hundreds of small kernels, once it recurs with the very same addresses.

A training loop gets the same addresses from the memory pool at each step, and a graph costs the host one launch.
"""

import collections
import threading
from typing import Any

from dynchain.backends.cuda import _tuning

_MAX_CALLS, _SIGHTINGS = 128, 3


class _Seen(threading.local):
    def __init__(self) -> None:
        self.calls: collections.OrderedDict[tuple, Any] = collections.OrderedDict()
        """A count of sightings, a launch, or None for a call that cannot be captured. Keys keep descriptors alive."""


_seen = _Seen()


def call(function: Any, handle: int, *arguments: Any) -> None:
    """`function(handle, *arguments)`, where the first of `arguments` is a descriptor."""
    from dynchain.backends.cudnn._handle import get_handle

    # A plain int is somebody else's descriptor, which may change.
    if type(arguments[0]) is int or _tuning.is_capturing() or handle != get_handle():
        function(handle, *arguments)
        return
    calls, key = _seen.calls, (function.__name__, handle, *arguments)
    known = calls.pop(key, 0)
    if known == _SIGHTINGS - 1:
        try:
            known = _tuning.captured(lambda: function(get_handle(), *arguments))
        except RuntimeError:
            known = None
    calls[key] = known + 1 if type(known) is int else known
    if len(calls) > _MAX_CALLS:
        calls.popitem(last=False)
    known() if callable(known) else function(get_handle(), *arguments)
