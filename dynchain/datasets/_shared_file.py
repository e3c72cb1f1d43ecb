"""An open file that threads and forked workers can all read."""

import os
import threading
from collections.abc import Callable
from typing import Any


class SharedFile:
    """`with shared as file:` gives sole use of `opener()`. Each process opens its own, since a fork shares offsets."""

    def __init__(self, opener: Callable[[], Any]) -> None:
        self._opener = opener
        self._by_process: dict[int, tuple[threading.Lock, list[Any]]] = {}

    def _own(self) -> tuple[Any, list[Any]]:
        return self._by_process.setdefault(os.getpid(), (threading.Lock(), []))

    def __enter__(self) -> Any:
        lock, files = self._own()
        lock.acquire()
        try:
            if not files:
                files.append(self._opener())
        except BaseException:
            lock.release()
            raise
        return files[0]

    def __exit__(self, *exception: object) -> None:
        self._own()[0].release()

    def close(self) -> None:
        lock, files = self._own()
        with lock:
            while files:
                files.pop().close()

    def __reduce__(self) -> tuple[Any, ...]:
        return SharedFile, (self._opener,)
