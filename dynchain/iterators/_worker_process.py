"""A child process that answers requests, and that neither hangs its parent nor outlives it."""

import contextlib
import functools
import gc
import io
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import stat
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

from dynchain.iterators._reachable import reachable

_POLL_SECONDS = 0.2
Offsets = dict[int, tuple[int, int]]
"""By descriptor, a file's offset and the flags that open it again."""

# A child forked while another's socket is half set up would hold it open, and hide that other's death.
_starting = threading.Lock()
_children: weakref.WeakSet[Any] = weakref.WeakSet()


def _disown() -> None:
    """In a forked copy of this process, whose exit would otherwise end the original's workers."""
    global _starting
    _starting = threading.Lock()
    multiprocessing.process._children.difference_update(_children)  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_disown)


def process_context() -> Any:
    """The start method that the program chose, and otherwise 'fork' on Linux.

    From Python 3.14 the default there is 'forkserver'. Any lock or queue settles it, so it cannot count as a choice.
    """
    default = multiprocessing.get_all_start_methods()[0]
    method = multiprocessing.get_start_method(allow_none=True) or default
    return multiprocessing.get_context("fork" if method == default and sys.platform == "linux" else method)


class Sendable:
    """A function for a child process. It may refer to local functions and classes, even if the child is not forked."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._function(*args, **kwargs)

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            pickled = bytes(ForkingPickler.dumps(self._function))
        except (AttributeError, pickle.PicklingError):
            import cloudpickle  # Not always: it would send the script's functions with every global that they name.

            pickled = cloudpickle.dumps(self._function)
        return pickle.loads, (pickled,)


class WorkerProcess:
    """Runs `handler(*request)` in a child process."""

    def __init__(self, handler: Callable[..., Any], description: str, context: Any = None) -> None:
        self._description, context = description, context or process_context()
        offsets = _offsets_of_open_files(handler) if context.get_start_method() == "fork" else {}
        with _starting:
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._socket.setblocking(True)
                arguments = Sendable(handler), theirs, offsets
                self._process = context.Process(target=_serve, args=arguments, name=description, daemon=True)
                self._process.start()
            _children.add(self._process)

    @property
    def alive(self) -> bool:
        return self._socket.fileno() >= 0

    def request(self, *arguments: Any) -> None:
        message = pickle.dumps(arguments, pickle.HIGHEST_PROTOCOL)
        try:
            self._socket.sendall(message)
        except OSError:
            raise self._died() from None

    def result(self) -> Any:
        """The answer to the last request. An exception of the handler is raised here, with the child's traceback."""
        try:
            while not multiprocessing.connection.wait([self._socket], _POLL_SECONDS):
                if not self._process.is_alive():
                    raise EOFError
            succeeded, value = _receive(self._socket)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError) as error:
            raise self._died() from error
        except BaseException:
            self.close()  # The rest of this answer would be taken for the next.
            raise
        if not succeeded:
            raise value
        return value

    def _died(self) -> RuntimeError:
        self._process.join(1.0)
        code = self._process.exitcode
        self.close()
        if code is not None and code < 0:
            advice = "; the machine may be out of memory" if code == -9 else ""
            return RuntimeError(f"A {self._description} was killed by signal {-code}{advice}")
        return RuntimeError(f"A {self._description} exited unexpectedly, with code {code}")

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._socket.close()


def tie_to_parent() -> None:
    """Have this child process end when its parent does, and leave Ctrl-C to the parent."""
    gc.freeze()  # Collecting the parent's garbage here would run finalizers that need its threads or its GPU.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _descriptors_of(handler: Any) -> set[int]:
    found = set()
    for file in reachable(handler, io.IOBase):
        with contextlib.suppress(AttributeError, OSError, ValueError):  # It has none, or is closed.
            found.add(file.fileno())
    return found - {1, 2}


def _offsets_of_open_files(handler: Any) -> Offsets:
    """For the regular files that are open for reading. Of those that are open for writing too, only the handler's own
    count: any other may be a log, whose writers must share a position."""
    import fcntl

    offsets, own = {}, functools.cache(lambda: _descriptors_of(handler))
    for descriptor in map(int, os.listdir("/dev/fd")):
        with contextlib.suppress(OSError):  # The listing's own is closed by now.
            flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
            mode = flags & os.O_ACCMODE
            is_readable = mode != os.O_WRONLY and stat.S_ISREG(os.fstat(descriptor).st_mode)
            if is_readable and (mode == os.O_RDONLY or descriptor in own()):
                offsets[descriptor] = os.lseek(descriptor, 0, os.SEEK_CUR), flags & (os.O_ACCMODE | os.O_APPEND)
    return offsets


def _reopen(offsets: Offsets) -> None:
    """Forked processes share each file's offset, so that one would read where another has just sought."""
    for descriptor, (offset, flags) in offsets.items():
        with contextlib.suppress(OSError):
            if stat.S_ISREG(os.fstat(descriptor).st_mode):  # Another thread may have closed it before the fork.
                with open(os.open(f"/proc/self/fd/{descriptor}", flags), "rb", buffering=0) as own:
                    own.seek(offset)
                    os.dup2(own.fileno(), descriptor, inheritable=False)


def _receive(channel: socket.socket) -> Any:
    # Arrays are read straight into place. `multiprocessing.Pipe` copies them, which doubled the wait for a batch.
    with channel.makefile("rb") as stream:
        return pickle.load(stream)


def _serve(handler: Callable[..., Any], channel: socket.socket, offsets: Offsets) -> None:
    tie_to_parent()
    _reopen(offsets)
    channel.setblocking(True)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = _receive(channel)
            try:
                answer = pickle.dumps((True, handler(*request)), pickle.HIGHEST_PROTOCOL)
            except Exception as error:
                answer = pickle.dumps((False, _portable(error)))
            channel.sendall(answer)


def _exit_with_parent(parent_id: int) -> None:
    parent = multiprocessing.parent_process()
    while parent is not None and parent.is_alive() and os.getppid() == parent_id:
        parent.join(_POLL_SECONDS)
    os._exit(1)


def _portable(error: Exception) -> Exception:
    """`error` with its traceback as a note, or a RuntimeError in its place if it does not survive pickling."""
    note = "In a worker process:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickle.loads(pickle.dumps(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(note)
    return error
