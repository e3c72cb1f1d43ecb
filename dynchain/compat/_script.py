"""What `dynchain run` does."""

import os
import runpy
import sys
from collections.abc import Sequence

from dynchain.compat._alias import install


def run_script(path: str | os.PathLike[str], args: Sequence[str] = ()) -> None:
    """Run a script as `python path *args` would, with `chainer` aliased to dynchain.

    Removed names (`numpy.int`, `collections.Iterable`, `pkg_resources.get_distribution`) are supplied, in workers too.
    """
    path = os.fspath(path)
    if not os.path.exists(path):
        raise FileNotFoundError(f"run_script: there is no script at {path!r}")
    os.environ["DYNCHAIN_REMOVED_NAMES"] = "1"
    install()
    sys.path.insert(0, os.path.dirname(os.path.realpath(path)))
    previous, sys.argv = sys.argv, [path, *args]
    try:
        runpy.run_path(path, run_name="__main__")
    finally:
        sys.argv = previous
