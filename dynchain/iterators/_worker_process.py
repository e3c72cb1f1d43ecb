"""A child process that answers requests, and that neither hangs its parent nor outlives it."""

import contextlib
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import struct
import threading
import traceback
from collections.abc import Callable
from typing import Any

import numpy

_POLL_SECONDS = 0.2
_ALIGNMENT = 64

# A child forked while another's socket is half set up would hold it open, and hide that other's death.
_starting = threading.Lock()


class WorkerProcess:
    """Runs `handler(*request)` in a child process. `handler` is pickled unless processes start by forking."""

    def __init__(self, handler: Callable[..., Any], description: str, context: Any = multiprocessing) -> None:
        self._description = description
        with _starting:
            self._socket, theirs = socket.socketpair()
            with theirs:
                self._socket.setblocking(True)
                self._process = context.Process(target=_serve, args=(handler, theirs), name=description, daemon=True)
                self._process.start()

    @property
    def alive(self) -> bool:
        return self._socket.fileno() >= 0

    def request(self, *arguments: Any) -> None:
        try:
            self._socket.sendall(_encode(arguments))
        except OSError:
            raise self._died() from None

    def result(self) -> Any:
        """The answer to the last request. An exception of the handler is raised here, with the child's traceback."""
        try:
            while not multiprocessing.connection.wait([self._socket], _POLL_SECONDS):
                if not self._process.is_alive():
                    raise EOFError
            message = _receive(self._socket)
        except (EOFError, OSError, ValueError):
            raise self._died() from None
        succeeded, value = _decode(message)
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
    global _starting
    gc.freeze()  # Collecting the parent's garbage here would run finalizers that need its threads or its GPU.
    _starting = threading.Lock()  # A forked copy is locked for ever.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _serve(handler: Callable[..., Any], channel: socket.socket) -> None:
    tie_to_parent()
    channel.setblocking(True)
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            request = _decode(_receive(channel))
            try:
                answer = _encode((True, handler(*request)))
            except Exception as error:
                answer = _encode((False, _portable(error)))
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


# A message is its length, a table of sizes, a pickle, and the pickle's arrays. It is read in one call, which lets go of
# the interpreter lock, and the arrays are used where they arrive.


def _encode(value: Any) -> bytes:
    buffers: list[pickle.PickleBuffer] = []
    blocks = [memoryview(pickle.dumps(value, protocol=5, buffer_callback=buffers.append))]
    blocks += [buffer.raw() for buffer in buffers]
    table = struct.pack(f"{len(blocks) + 1}q", len(blocks), *map(len, blocks))
    parts: list[Any] = [part for block in (table, *blocks) for part in (block, bytes(-len(block) % _ALIGNMENT))]
    return b"".join([struct.pack("q", sum(map(len, parts))), *parts])


def _receive(channel: socket.socket) -> memoryview:
    return _read(channel, struct.unpack("q", _read(channel, 8))[0])


def _read(channel: socket.socket, size: int) -> memoryview:
    data, done = numpy.empty(size, numpy.uint8).data, 0
    while done < size:
        if not (count := channel.recv_into(data[done:], 0, socket.MSG_WAITALL)):
            raise EOFError
        done += count
    return data


def _decode(message: memoryview) -> Any:
    (count,) = struct.unpack_from("q", message)
    blocks, offset = [], 8 * (count + 1)
    for size in struct.unpack_from(f"{count}q", message, 8):
        offset += -offset % _ALIGNMENT
        blocks.append(message[offset : offset + size])
        offset += size
    return pickle.loads(blocks[0], buffers=blocks[1:])
