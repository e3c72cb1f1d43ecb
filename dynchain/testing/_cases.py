"""Turning one test class into many."""

import itertools
import re
import sys
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any


class Cases:
    """What a multiplying decorator leaves in the place of a class: no test itself, but decorators can go on top."""

    def __init__(self, classes: list[type]) -> None:
        self.classes = classes


def decorate(test: Any, decorator: Callable[[Any], Any]) -> Any:
    """`decorator(test)`. For `Cases`, the decorator is applied to each class, which it must change in place."""
    if not isinstance(test, Cases):
        return decorator(test)
    for cls in test.classes:
        decorator(cls)
    return test


def multiply(test: Any, variants: Callable[[type], Iterable[tuple[str, dict[str, Any]]]]) -> Cases:
    """Put a subclass into the test's module for each name suffix and class body that `variants(cls)` gives."""
    if not isinstance(test, type | Cases):
        raise TypeError(f"this decorator is for test classes, got {test!r}")
    classes: list[type] = []
    for base in test.classes if isinstance(test, Cases) else [test]:
        module = vars(sys.modules[base.__module__])
        if isinstance(test, Cases):
            del module[base.__name__]
        for suffix, body in variants(base):
            name = f"{base.__name__}_{suffix}"
            while any(cls.__name__ == name for cls in classes):
                name += "_"
            module[name] = type(base)(name, (base,), {"__module__": base.__module__, **body})
            classes.append(module[name])
    return Cases(classes)


def _label(value: Any) -> str:
    """Short, the same in every process, and free of the characters that split a test's name."""
    text = value.__name__ if callable(value) and hasattr(value, "__name__") else repr(value)
    text = " ".join(re.sub(r" at 0x[0-9a-f]+", "", text).split())
    return text[:40].translate(str.maketrans(".:[]", "__()"))


def parameterize(*params: Mapping[str, Any]) -> Callable[[Any], Cases]:
    """Class decorator that makes one test class for each dict, with its items as attributes. It can be stacked."""
    for param in params:
        if not isinstance(param, Mapping):
            raise TypeError(f"parameterize: each argument must be a dict (is a * missing?), got {param!r}")

    def variants(base: type) -> Iterable[tuple[str, dict[str, Any]]]:
        for index, param in enumerate(params):
            label = ", ".join(f"{key}={_label(param[key])}" for key in sorted(param))
            body = {k: staticmethod(v) if isinstance(v, types.FunctionType) else v for k, v in param.items()}
            yield f"param_{index}_{{{label}}}", body

    return lambda test: multiply(test, variants)


def product(parameter: Mapping[str, Iterable[Any]] | list[list[dict[str, Any]]]) -> list[dict[str, Any]]:
    """Every combination, as dicts, from a dict of lists of values, or from a list of lists of dicts."""
    if isinstance(parameter, Mapping):
        return product_dict(*([{key: value} for value in parameter[key]] for key in sorted(parameter)))
    if isinstance(parameter, list) and all(isinstance(choices, list) for choices in parameter):
        return product_dict(*parameter)
    raise TypeError(f"product: parameter must be a dict of lists, or a list of lists of dicts, got {parameter!r}")


def product_dict(*parameters: Iterable[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Every way of merging one dict from each list."""
    return [{k: v for part in parts for k, v in part.items()} for parts in itertools.product(*parameters)]


def from_pytest_parameterize(names: str, values: Iterable[Sequence[Any]]) -> list[dict[str, Any]]:
    """The arguments of `pytest.mark.parametrize` as dicts."""
    keys = [name.strip() for name in names.split(",")]
    return [dict(zip(keys, [row] if len(keys) == 1 else row, strict=True)) for row in values]


def parameterize_pytest(names: str, values: Iterable[Sequence[Any]]) -> Callable[[Any], Cases]:
    """`parameterize` with the arguments of `pytest.mark.parametrize`."""
    return parameterize(*from_pytest_parameterize(names, values))
