"""Ending a job in which a rank has left, and all the others are waiting for messages that cannot come.

Python tells nobody the status of a bare `raise SystemExit`, and a rank may also leave with success while it is still
needed. So a rank that leaves says so, and the others then tell it whether they are stuck.
"""

import atexit
import collections
import dis
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

PATIENCE = 5.0
"""Seconds for which every remaining rank must sit in one call. Two of them may just be passing a large array."""

nccl_calls = collections.Counter[str]()
"""How many this rank has begun eagerly, by communicator. A replay asks the other ranks through MPI first."""

_LEFT, _BUSY, _STUCK = "left", "busy", "stuck"
_WAITING_CALLS = {
    *("barrier", "bcast", "gather", "gatherv", "allgather", "allgatherv", "scatter", "scatterv", "alltoall"),
    *("alltoallv", "reduce", "allreduce", "sendrecv", "recv", "ssend", "probe", "mprobe", "waitall"),
}
_WAITING_CALLS |= {*map(str.capitalize, _WAITING_CALLS), "Send", "Wait", "Split", "Dup"}


def _is_in_mpi(frame: FrameType) -> bool:
    if str(frame.f_globals.get("__name__")).startswith("mpi4py."):
        return True
    # mpi4py's compiled methods have no frames, so the caller's line must tell.
    line = (
        step for step in dis.get_instructions(frame.f_code) if getattr(step.positions, "lineno", 0) == frame.f_lineno
    )
    return any(step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval in _WAITING_CALLS for step in line)


class Departures:
    """All ranks of `comm` must make one."""

    def __init__(self, mpi: Any, comm: Any, end_job: Callable[[int], None]) -> None:
        self._mpi, self._comm, self._end_job, self._pid = mpi, comm.Dup(), end_job, os.getpid()
        self._others = dict.fromkeys(set(range(comm.size)) - {comm.rank}, _BUSY)
        self._last_nccl_calls: list[tuple[str, int]] = []
        self._heard_at, self._leaving = 0.0, threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="dynchain-departures", daemon=True)

    def watch(self) -> None:
        self._watcher.start()
        atexit.register(self.leave)
        # `MPI.Finalize` calls this first. Python no longer runs when mpi4py does so at exit.
        self._mpi.COMM_SELF.Set_attr(self._mpi.Comm.Create_keyval(delete_fn=lambda *_: self.leave()), True)

    def _listen(self) -> None:
        status = self._mpi.Status()
        while message := self._comm.improbe(status=status):
            self._others[status.source], calls = message.recv()
            self._last_nccl_calls += calls
            self._heard_at = time.monotonic()

    def _tell(self, news: str) -> None:
        for rank in self._others:
            self._comm.send((news, list(nccl_calls.items()) if news == _LEFT else []), rank)

    def _awaits_nccl(self) -> bool:
        """A call that a departed rank has not joined never ends, and then any wait for the GPU is for ever."""
        return any(nccl_calls[name] > count for name, count in self._last_nccl_calls)

    def _watch(self) -> None:
        told, place = _BUSY, None
        while not self._leaving.wait(0.25):
            self._listen()
            if _LEFT in self._others.values():
                frame = sys._current_frames().get(threading.main_thread().ident or 0)
                now = (frame, frame.f_lasti) if frame and (self._awaits_nccl() or _is_in_mpi(frame)) else None
                news, place = _STUCK if now and now == place else _BUSY, now
                if news != told:
                    self._tell(told := news)

    def leave(self) -> None:
        if self._leaving.is_set() or os.getpid() != self._pid:
            return
        self._leaving.set()
        if self._watcher.is_alive():
            self._watcher.join()
        self._tell(_LEFT)
        self._heard_at = time.monotonic()
        while remaining := set(self._others.values()) - {_LEFT}:
            if remaining == {_STUCK} and time.monotonic() - self._heard_at > PATIENCE:
                print(
                    f"Rank {self._comm.rank} has left, and the others wait for it. That ends the job.", file=sys.stderr
                )
                self._end_job(1)
            time.sleep(0.01)
            self._listen()
