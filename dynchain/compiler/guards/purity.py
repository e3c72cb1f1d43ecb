"""The code that is trusted to depend on nothing but its arguments, and to do nothing but return and launch."""

import builtins
import copy
import dataclasses
import functools
import operator
import sys
import types
from typing import Any

from dynchain.compiler.user_code import is_library, is_standard

_PURE_STANDARD = {
    *("abc", "array", "bisect", "builtins", "cmath", "collections", "collections_abc", "contextlib", "copy", "copyreg"),
    *("dataclasses", "enum", "fractions", "functools", "heapq", "itertools", "json", "math", "numbers", "operator"),
    *("re", "sre", "string", "struct", "textwrap", "types", "typing", "weakref", "weakrefset"),
}
_IMPURE_NAMES = {
    "builtins": "__import__ breakpoint compile eval exec globals input locals open print",
    "weakref": "finalize",
    "numpy": "datetime64 fromfile fromregex genfromtxt info load loadtxt memmap save savetxt savez savez_compressed "
    "get_printoptions array2string array_repr array_str set_printoptions seterr geterr setbufsize "
    "shares_memory may_share_memory byte_bounds",
    "cupy": "fromfile genfromtxt loadtxt clear_memo get_default_memory_pool get_default_pinned_memory_pool "
    "show_config reset_states seed set_random_state default_rng from_dlpack",
}
_PURE_OF_NUMPY = {
    *("", "char", "core", "dtypes", "exceptions", "fft", "globals", "lib", "linalg", "ma", "matrixlib", "polynomial"),
    *("rec", "strings", "typing", "utils"),
}
_IMPURE_MODULES = (
    *("cupy._io", "cupy.cuda", "cupy.testing"),
    *("numpy.lib.format", "numpy.lib._format", "numpy.lib.npyio", "numpy.lib._npyio", "numpy.lib._datasource"),
    *("cupy.random._generator_api", "cupy.random._bit_generator", "cupyx.profiler", "cupyx.distributed"),
    *("cupy.fft", "cupyx.scipy.fft"),  # A graph would not keep their plans alive.
    *("cupy_backends", "cuda.", "cudnn", "nvmath", "mpi4py"),
)
_PURE_ALL_THE_SAME = {("cupy.cuda.device", "Device"), ("cupy.cuda.device", "get_device_id"), ("posix", "fspath")}
_PURE_ALL_THE_SAME |= {("_thread", "_local")}
_AROUND_A_STEP = tuple(
    f"dynchain.{name}"
    for name in (
        *("training", "dataset", "iterators", "serializers", "onnx", "inspection", "testing", "function_hooks"),
        *("gradient_check", "computational_graph", "_runtime_info", "_cli", "link_hooks._timer"),
        *("distributed.extensions", "distributed.iterators", "distributed.datasets"),
    )
)
"""These parts of dynchain read files and clocks, so they get no more trust than the user's code."""

INITIALISATION = "dynchain.initializers._generate", "generate_array"
EFFECTS = {
    ("logging", "_log"): "it logs",
    ("dynchain.backends.seeding", "seed"): "it sets the seed",
    ("dynchain.backends.seeding", "set_random_state"): "it sets the seed",
    ("cupy.random._generator", "seed"): "it sets the seed",
    ("dynchain.optimizers._optimizer", "new_epoch"): "it starts a new epoch",
    INITIALISATION: "it initialises a parameter",
    ("dynchain.initializers._random", "__call__"): "it draws random numbers on the host",
}
"""What functions with these modules and names do on the host."""
WAITS = {("dynchain.core.variable", "item"), ("dynchain.backends.cuda._transfer", "to_cpu")}
IMPURE_ATTRIBUTES = {
    *("tofile", "dump", "cache_clear", "cache_info", "mpi_comm", "observation", "__array_namespace__"),
    *("__globals__", "__closure__", "__subclasses__", "f_back", "f_globals", "f_builtins", "f_locals"),
}
"""Objects that are otherwise trusted have these."""
WHERE_AN_ARRAY_LIES = {
    "base",
    "ctypes",
    "owndata",
    "writeable",
    "ptr",
    "__cuda_array_interface__",
    "__array_interface__",
}
"""An argument's copy would give other answers than the argument."""
_REFLECTING = (getattr, hasattr, setattr, delattr, vars, dir, operator.attrgetter, operator.methodcaller)
_COPYING = (copy.copy, copy.deepcopy, dataclasses.asdict, dataclasses.astuple, dataclasses.replace)
_REFLECTING_IDS = set(map(id, _REFLECTING + _COPYING))
_HEAP_TYPE = 1 << 9
_C_METHODS = (types.WrapperDescriptorType, types.MethodDescriptorType)


def is_trusted(module: str | None) -> bool:
    """Whether its code accounts for itself, and so need not be traced."""
    if module is None or not is_library(module):
        return False
    if is_standard(module):
        return module.lstrip("_").partition(".")[0] in _PURE_STANDARD or module.startswith("namedtuple_")
    return not module.startswith(_AROUND_A_STEP)


def is_trusted_class(kind: type) -> bool:
    """One that `make_dataclass` or `ABCMeta` makes for the user names Python's module as its own."""
    if not is_trusted(module := module_of(kind)):
        return False
    is_made_there = is_standard(module or "") and is_written_in_python(kind)
    return not is_made_there or getattr(sys.modules.get(module or ""), kind.__name__, None) is kind


def is_pure(module: str | None, name: str) -> bool:
    """Whether a step may use the function or class `name` of that module."""
    if (module, name) in _PURE_ALL_THE_SAME:
        return True
    if module is None or not is_trusted(module) or module.startswith(_IMPURE_MODULES):
        return False
    package, part, *_ = *module.split("."), ""
    if package == "numpy" and part.lstrip("_") not in _PURE_OF_NUMPY:
        return False
    return name not in _IMPURE_NAMES.get(package, "").split()


def reflects(value: Any) -> bool:
    """Whether calling it reads attributes that the caller does not name."""
    return id(value) in _REFLECTING_IDS or type(value) in (operator.attrgetter, operator.methodcaller)


def tells_identity(value: Any) -> bool:
    return value is id or value is operator.is_ or value is operator.is_not


@functools.lru_cache(4096)
def is_written_in_python(kind: type) -> bool:
    """If so, all that this class adds to an instance lies in its `__dict__` and its slots."""
    members = vars(kind)
    if not kind.__flags__ & _HEAP_TYPE or getattr(members.get("__new__"), "__self__", None) is kind:
        return False
    return not any(isinstance(x, _C_METHODS) and x.__objclass__ is kind for x in members.values())


def module_of(kind: type) -> str | None:
    """None for a class that was made by `exec`, which would pass for a built-in one."""
    module = getattr(kind, "__module__", None)
    return None if module == builtins.__name__ and is_written_in_python(kind) else module


def complaint(module: str | None, path: str) -> str:
    """Why a step cannot use something of `module`, which it has reached by `path`."""
    parts = (module or "").lstrip("_").split(".")
    if "random" in parts:
        return f"it draws random numbers on the host, with {path}"
    if parts[:2] == ["cupy", "cuda"]:
        return f"it uses a stream, an event or memory of its own: {path}"
    return f"it uses {path}, which may have effects or state that a replay would miss"
