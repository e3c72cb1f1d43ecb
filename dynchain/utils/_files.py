"""Writing a file so that readers see the old one or the new one, and never a part."""

import contextlib
import functools
import os
import pathlib
import platform
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Iterator

if sys.platform != "win32":
    import fcntl

_PREFIX = ".partial-"
_ABANDONED_SECONDS = 600
_ENTRIES_FOR_EACH_SAVE = 1000
"""A larger folder is searched at only some saves, or filling it would take quadratic time."""
_unsearched: dict[str, int] = {}


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Give a temporary path with the same file name. If the block succeeds, the file written there becomes `path`.

    So do any files written beside it. What killed processes left of their attempts at `path` is deleted.
    """
    folder, name = os.path.split(os.path.abspath(path))
    entries = _unsearched.pop(folder, 0) or remove_abandoned(folder, re.compile(re.escape(name)))
    if entries > _ENTRIES_FOR_EACH_SAVE:
        _unsearched[folder] = entries - _ENTRIES_FOR_EACH_SAVE
    with (
        tempfile.TemporaryDirectory(prefix=_own_prefix(), dir=folder, ignore_cleanup_errors=True) as scratch,
        _locking(scratch),
    ):
        yield os.path.join(scratch, name)
        for written in sorted(os.listdir(scratch), key=name.__eq__):
            source = os.path.join(scratch, written)
            if os.path.isfile(source):
                with open(source, "rb+") as file:
                    os.fsync(file.fileno())
            os.replace(source, os.path.join(folder, written))


@functools.cache
def _own_prefix() -> str:
    """It names the machine, since a network file system may keep locks from the others."""
    return f"{_PREFIX}{zlib.crc32(os.fsencode(platform.node())):08x}-"


@contextlib.contextmanager
def _locking(folder: str | os.PathLike[str]) -> Iterator[bool | None]:
    """Gives whether nobody else had the lock, which ends with its process. None where there are no locks."""
    with contextlib.ExitStack() as stack:
        is_free = None
        with contextlib.suppress(OSError):
            if sys.platform != "win32":
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    is_free = True
                except BlockingIOError:
                    is_free = False
        yield is_free


def remove_abandoned(folder: str, names: re.Pattern[str]) -> int:
    """Delete what killed processes left of their attempts to replace files with those names. Counts all entries."""
    entries = []
    with contextlib.suppress(OSError):
        entries = os.listdir(folder)
    for scratch in [pathlib.Path(folder, name) for name in entries if name.startswith(_PREFIX)]:
        with contextlib.suppress(OSError):
            contents = list(scratch.rglob("*"))
            is_old = time.time() - max(path.stat().st_mtime for path in (scratch, *contents)) > _ABANDONED_SECONDS
            # A writer takes its lock before it makes its file, so a new and empty folder is not even probed.
            if any(names.fullmatch(path.name) for path in contents) or (is_old and not contents):
                with _locking(scratch) as is_free:
                    if (is_free and scratch.name.startswith(_own_prefix())) or (is_old and is_free is not False):
                        shutil.rmtree(scratch)
    return len(entries)
