"""The one dispatch decision: which of cuDNN, a generated kernel and NumPy runs an operation, and the record of it."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

from dynchain.backends import cudnn
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import routes_as_a_graph
from dynchain.backends.cudnn._availability import refusal
from dynchain.configuration import config
from dynchain.utils._dtypes import Array

NOT_ASKED = "cuDNN has no such operation", "forward did not use cuDNN"
"""The reasons that are recorded where cuDNN had no say."""
_FASTER_IN_A_GRAPH = {f"{name}_declines" for name in ("activation", "batch_normalization", "pooling", "rnn", "softmax")}


class RouteRecord(NamedTuple):
    """An operation that ran; its route, 'cudnn', 'kernel' or 'numpy'; and why each earlier route declined."""

    operation: str
    route: str
    declined: dict[str, str]


class Routes:
    """The modules that implement one family. They offer the same functions, so an operation's body names no backend.

    `declines` names the function of `backends.cudnn` that gives cuDNN's reason to refuse some arguments, or None.
    `level` is the `should_use_cudnn` level from which cuDNN is asked at all.
    """

    def __init__(self, numpy: Any, kernel: Any, declines: str | None = None, level: str = ">=auto") -> None:
        self._numpy, self._kernel, self._declines, self._level = numpy, kernel, declines, level

    def choose(self, x: Array, *args: Any, refuse_cudnn: str | None = None) -> Any:
        """The first route that accepts. `x` and `args` go to `declines`; `refuse_cudnn` is a reason of the caller's."""
        if isinstance(x, runtime.host_types):
            return self._numpy
        if self._declines is None or (refuse_cudnn and config.use_cudnn == "auto" and not recorder.logs):
            return self._kernel
        if cudnn.should_use_cudnn(self._level):
            if self._declines in _FASTER_IN_A_GRAPH and routes_as_a_graph() and config.use_cudnn == "auto":
                refuse_cudnn = "a compiled step prefers dynchain's own kernel"
            reason = refuse_cudnn or getattr(cudnn, self._declines)(x, *args)
            reason = reason or cudnn.device_declines(runtime.device_id(), x.dtype)
        elif not recorder.logs:
            return self._kernel
        else:
            reason = cudnn.unavailable_reason() or f"use_cudnn is {config.use_cudnn!r}"
        refusal.reason = reason
        return self._kernel if reason else cudnn


class _Recorder(threading.local):
    logs: tuple[list[RouteRecord], ...] = ()

    def record(self, operation: str, route: Any, x: Array) -> None:
        reason, refusal.reason = refusal.reason, None
        if isinstance(x, runtime.host_types):
            entry = RouteRecord(operation, "numpy", dict.fromkeys(("cudnn", "kernel"), "the arrays are on the CPU"))
        elif route is cudnn and reason is None:
            entry = RouteRecord(operation, "cudnn", {})
        else:
            reason = reason or NOT_ASKED[bool(route)]
            entry = RouteRecord(operation, "kernel", {"cudnn": reason})
        for log in self.logs:
            log.append(entry)


recorder = _Recorder()


@contextlib.contextmanager
def record_routes() -> Iterator[list[RouteRecord]]:
    """Context manager that gives a list, to which each operation that this thread runs adds a `RouteRecord`."""
    log: list[RouteRecord] = []
    before = recorder.logs
    recorder.logs, refusal.reason = (*before, log), None
    try:
        yield log
    finally:
        recorder.logs = before
