"""What Chainer's libraries import and today's Python lacks.

That is parts of `pkg_resources` and `distutils`, and ChainerCV's one extension module, which no longer compiles.
"""

import functools
import importlib.metadata
import re
import shutil
from importlib.machinery import ModuleSpec
from typing import Any

import numpy

from dynchain import _imports

_TRUTH = {
    **dict.fromkeys(("y", "yes", "t", "true", "on", "1"), 1),
    **dict.fromkeys(("n", "no", "f", "false", "off", "0"), 0),
}
_STAGES = {"dev": 0, "a": 1, "b": 2, "rc": 3, "": 4, "post": 5}


def strtobool(value: str) -> int:
    if value.lower() not in _TRUTH:
        raise ValueError(f"strtobool: {value!r} is none of {list(_TRUTH)}")
    return _TRUTH[value.lower()]


@functools.total_ordering
class Version:
    """A version number that compares with others and with strings: 1.9 < 1.10rc1 < 1.10 == 1.10.0."""

    def __init__(self, vstring: str) -> None:
        match = re.match(r"v?(\d+(?:\.\d+)*)(?:\.?(dev|a|b|rc|post)(\d*))?", vstring)
        if match is None:
            raise ValueError(f"{vstring!r} is no version number")
        self.vstring, self.version = vstring, tuple(map(int, match[1].split(".")))
        significant = re.sub(r"(\.0+)+$", "", match[1]).count(".") + 1
        self._key = self.version[:significant], _STAGES[match[2] or ""], int(match[3] or 0)

    def __str__(self) -> str:
        return self.vstring

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, (str, Version)) and self._key == Version(str(other))._key

    def __lt__(self, other: object) -> bool:
        return self._key < Version(str(other))._key


def select_boxes(mask: numpy.ndarray, n_boxes: int, bits: int, n_words: int) -> tuple[numpy.ndarray, int]:
    """The boxes that no earlier selected one suppresses, and their number. Row i of `mask` has a bit for each box that
    box i suppresses, `bits` to a word."""
    suppressed = numpy.zeros(n_words, numpy.uint64)
    selected = []
    for box, row in enumerate(mask.reshape(n_boxes, n_words)):
        if not int(suppressed[box // bits]) >> box % bits & 1:
            selected.append(box)
            suppressed |= row
    return numpy.array(selected, numpy.int32), len(selected)


_MODULES: dict[str, dict[str, Any]] = {
    "chainercv.utils.bbox._nms_gpu_post": {"_nms_gpu_post": select_boxes},
    "distutils": {},
    "distutils.spawn": {"find_executable": lambda executable, path=None: shutil.which(executable, path=path)},
    "distutils.util": {"strtobool": strtobool},
    "distutils.version": {"LooseVersion": Version, "StrictVersion": Version},
    "pkg_resources": {
        "DistributionNotFound": importlib.metadata.PackageNotFoundError,
        "get_distribution": importlib.metadata.distribution,
        "parse_version": Version,
    },
}


class RemovedModuleFinder:
    """Goes last in `sys.meta_path`, so that an installed module wins."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _MODULES:
            return None
        loader = _imports.Loader(lambda module: vars(module).update(_MODULES[name]))
        return ModuleSpec(name, loader, is_package=name == "distutils")  # type: ignore[arg-type]
