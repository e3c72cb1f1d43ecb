"""Writing a file so that readers see the old one or the new one, and never a part."""

import contextlib
import os
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[str]:
    """Give a temporary path with the same file name. If the block succeeds, the file written there becomes `path`.

    So do any files written beside it.
    """
    folder, name = os.path.split(os.path.abspath(path))
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder, ignore_cleanup_errors=True) as scratch:
        yield os.path.join(scratch, name)
        for written in sorted(os.listdir(scratch), key=name.__eq__):
            source = os.path.join(scratch, written)
            if os.path.isfile(source):
                with open(source, "rb+") as file:
                    os.fsync(file.fileno())
            os.replace(source, os.path.join(folder, written))
