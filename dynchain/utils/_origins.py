"""Telling a program's own modules from those that are installed."""

import functools
import site
import sys


@functools.cache
def is_users_code(module: str | None) -> bool:
    if str(module).partition(".")[0] in ("dynchain", "numpy", *sys.stdlib_module_names - {"__main__"}):
        return False
    file = getattr(sys.modules.get(str(module)), "__file__", None) or ""
    return not file.startswith((*site.getsitepackages(), site.getusersitepackages()))
