"""Ending the whole job when one rank fails. Left alone, that rank would wait in MPI's shutdown for ranks that are
waiting for it."""

import contextlib
import functools
import sys
import threading
import time
from typing import Any, NoReturn

from dynchain.utils._optional import require

__all__ = ["add_hook"]


def _abort(world: Any, status: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    time.sleep(0.2)  # The launcher drops the output that it has not yet passed on.
    world.Abort(status)


class _FailedExit(SystemExit):
    """No hook sees an exit. But if nothing catches one, the interpreter reads `code` with no Python caller."""

    @property
    def code(self) -> Any:  # type: ignore[override]
        if sys._getframe().f_back is None:
            require("mpi4py.run", "mpi", "add_hook").set_abort_status(self.args[0])
        return self.args[0]


@functools.cache
def add_hook() -> None:
    """Make an uncaught exception, or `sys.exit` with a failure status, end every rank.

    `create_communicator` calls this. It does nothing in a job of one rank.
    """
    world = require("mpi4py.MPI", "mpi", "add_hook").COMM_WORLD
    if world.size == 1:
        return
    show, leave, heading = sys.excepthook, sys.exit, f"Rank {world.rank} of {world.size} failed, which ends the job."

    def show_and_abort(*exception: Any) -> None:
        try:
            print(heading, file=sys.stderr)
            show(*exception)
        finally:
            _abort(world, 1)

    def exit_or_abort(status: Any = None, /) -> NoReturn:
        if status in (None, 0) or threading.current_thread() is not threading.main_thread():
            leave(status)
        raise _FailedExit(status)

    sys.excepthook, sys.exit = show_and_abort, exit_or_abort
