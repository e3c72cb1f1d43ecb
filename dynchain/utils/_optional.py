"""Importing the packages that extras provide."""

import importlib
from typing import Any


def require(module: str, extra: str, purpose: str) -> Any:
    """Import `module`, or raise an ImportError that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}, which did not import ({error}). Install dynchain's '{extra}' extra: "
            f"pip install '.[{extra}]' in a clone of dynchain."
        ) from error
