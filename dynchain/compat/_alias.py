"""Making `import chainer` give dynchain."""

import dis
import importlib
import os
import sys
import warnings
from types import FrameType, ModuleType
from typing import Any

from dynchain import _imports
from dynchain.compat._removed_names import supply_removed_names

CHAINER_VERSION = "7.8.1"

_ALIASES = {"chainer": "dynchain", "chainermn": "dynchain.distributed", "chainerx": "dynchain.chainerx"}
_CUPY_MODULES = {"cupy.cudnn": "dynchain.backends.cudnn", "cupy.cuda.cudnn": "dynchain.backends.cudnn.libcudnn"}
_SHIMS = os.path.join(os.path.dirname(__file__), "_shims")
_FINDER = _imports.AliasFinder(_ALIASES)


def install() -> None:
    """Make `import chainer` and `import chainermn` give dynchain's own modules, even if Chainer is installed.

    This also holds in `multiprocessing` workers, and in any other child process once it has imported dynchain.
    `chainer.__version__` reads '7.8.1'. Where CuPy lacks `cupy.cudnn` and `cupy.cuda.cudnn`, dynchain's are supplied.
    """
    os.environ["DYNCHAIN_ALIAS"] = "1"
    if os.environ.get("DYNCHAIN_REMOVED_NAMES") == "1":
        supply_removed_names()
    if _SHIMS not in sys.path:
        # A spawned worker starts with its parent's sys.path and nothing else. Entry 0 stays the script's folder.
        sys.path.insert(1, _SHIMS)
    if _FINDER in sys.meta_path:
        return
    _forget_real_chainer()
    _imports.after_import({"cupy", "cupy.cuda"}.__contains__, _offer_cudnn)
    sys.meta_path.insert(0, _FINDER)
    sys.meta_path.append(_imports.AliasFinder(_CUPY_MODULES))
    package = sys.modules["chainer"] = sys.modules["dynchain"]
    package.__class__ = type("module", (type(package),), {"__version__": property(_get_version, _set_version)})


def _forget_real_chainer() -> None:
    loaded = [name for name in sys.modules if name.partition(".")[0] in _ALIASES]
    if sys.modules.get("chainer") not in (None, sys.modules["dynchain"]):
        warnings.warn(
            "Chainer was imported before dynchain.compat.install(). Modules that already hold it keep using it.",
            stacklevel=3,
        )
    for name in loaded:
        del sys.modules[name]


def _offer_cudnn(module: ModuleType) -> None:
    """Let `cupy.cudnn` be read as an attribute. CuPy's own module is found first where there is one."""
    previous = vars(module).get("__getattr__")

    def __getattr__(name: str) -> Any:
        if name == "cudnn":
            return importlib.import_module(f"{module.__name__}.cudnn")
        if previous is None:
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return previous(name)

    vars(module)["__getattr__"] = __getattr__


def _get_version(package: ModuleType) -> str:
    # Libraries compare `chainer.__version__` to choose an API. Both names are one object, so only the spelling in
    # the reader's code tells which version it asks for.
    return CHAINER_VERSION if _spells_chainer(sys._getframe(1)) else vars(package)["__version__"]


def _set_version(package: ModuleType, version: str) -> None:
    vars(package)["__version__"] = version


def _spells_chainer(frame: FrameType) -> bool:
    """Whether the last variable that `frame` loaded, or module that it imported, is called `chainer`."""
    loads = ("LOAD_NAME", "LOAD_GLOBAL", "LOAD_FAST", "LOAD_DEREF", "IMPORT_NAME")
    name = None
    for instruction in dis.get_instructions(frame.f_code):
        if instruction.offset >= frame.f_lasti:
            break
        if any(load in instruction.opname for load in loads):
            name = instruction.argval[-1] if isinstance(instruction.argval, tuple) else instruction.argval
    return name == "chainer"
