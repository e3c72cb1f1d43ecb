"""Import machinery: second names for modules, modules without a file, and callbacks after an import."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Loader:
    """Loads a module by calling `fill(module)`."""

    def __init__(self, fill: Callable[[ModuleType], object]) -> None:
        self.exec_module = fill

    def create_module(self, spec: ModuleSpec) -> None:
        return None


def exists(name: str) -> bool:
    """Whether there is a module called `name`. Its parents are imported."""
    try:
        return name in sys.modules or importlib.util.find_spec(name) is not None
    except ModuleNotFoundError as error:
        if error.name and f"{name}.".startswith(f"{error.name}."):
            return False
        raise


class AliasFinder:
    """Makes each key of `aliases`, and every module under it, the very module that the value names."""

    def __init__(self, aliases: dict[str, str]) -> None:
        self._aliases = aliases

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        alias = next((alias for alias in self._aliases if name == alias or name.startswith(f"{alias}.")), None)
        if alias is None:
            return None
        real = self._aliases[alias] + name.removeprefix(alias)
        if not exists(real):
            return None
        # `import` returns whatever sys.modules holds afterwards, and the real module keeps its own name and spec.
        return ModuleSpec(name, Loader(lambda _: sys.modules.update({name: importlib.import_module(real)})))  # type: ignore[arg-type]


class _Watcher:
    def __init__(self, wanted: Callable[[str], bool], callback: Callable[[ModuleType], None]) -> None:
        self._wanted, self._callback = wanted, callback

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self._wanted(name):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _WatchedLoader(spec.loader, self._callback)  # type: ignore[assignment]
        return spec


class _WatchedLoader:
    def __init__(self, loader: Any, callback: Callable[[ModuleType], None]) -> None:
        self._loader, self._callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        self._callback(sys.modules[module.__name__])


def after_import(wanted: Callable[[str], bool], callback: Callable[[ModuleType], None]) -> None:
    """Call `callback` on each module whose name is `wanted`: now if it is loaded, and otherwise when it has been."""
    sys.meta_path.insert(0, _Watcher(wanted, callback))
    for name, module in list(sys.modules.items()):
        if module is not None and wanted(name):
            callback(module)
