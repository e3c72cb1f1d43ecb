"""Records the signatures and members of Chainer 7.8.1's documented names.

    oracle/bin/python -m tests.oracle.record_api

The names, and the `keywords` that Chainer takes through `**kwargs`, cannot be introspected, so they are kept.
tests/test_api.py imports the helpers, to describe dynchain in the same way.
"""

import functools
import importlib
import inspect
import json
import re
from pathlib import Path

DATA = Path(__file__).parents[1] / "data" / "chainer_api.json"
_OPERATORS = """abs add and bool call contains delitem enter eq exit floordiv ge getitem gt iadd invert iter le len
lshift lt matmul mod mul ne neg next or pos pow radd rand rfloordiv rlshift rmatmul rmod rmul ror rpow rrshift rshift
rsub rtruediv rxor setitem sub truediv xor"""
_SPECIAL = {f"__{name}__" for name in _OPERATORS.split()}
_OUT_OF_SCOPE = re.compile("chx|chainerx|intel64|ideep|caffe")


def find(package, name):
    return functools.reduce(getattr, name.split("."), importlib.import_module(package))


def _default(value):
    if isinstance(value, (type(None), bool, int, float, str, tuple)):
        return repr(value)
    return f"<{getattr(value, '__name__', 'object')}>"


def parameters(function):
    """As in a definition, with no `self`; a default that is not a literal is `<its name>`."""
    texts = []
    for parameter in inspect.signature(function).parameters.values():
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not any(text[0] == "*" for text in texts):
            texts.append("*")
        default = "" if parameter.default is parameter.empty else f"={_default(parameter.default)}"
        texts.append(stars + parameter.name + default)
    return texts


def method_parameters(owner, name):
    texts = parameters(getattr(owner, name))
    takes_self = inspect.isfunction(inspect.getattr_static(owner, name)) and texts[0][0] != "*"
    return texts[takes_self:]


def _describe(value, documented):
    if not inspect.isclass(value):
        return {"parameters": parameters(value)} if inspect.isfunction(value) else {}
    bases = [base for base in value.__mro__[1:] if base in documented][:1]
    entry = {"bases": [documented[base] for base in bases], "methods": {}, "members": []}
    if inspect.isfunction(value.__init__):
        entry["parameters"] = method_parameters(value, "__init__")
    # What a documented base provides is listed there.
    inherited = {each for base in bases for each in base.__mro__}
    own = [each for each in value.__mro__ if each not in inherited and each.__module__.startswith("chainer")]
    for name in sorted({name for each in own for name in vars(each) if name[0] != "_" or name in _SPECIAL}):
        if _OUT_OF_SCOPE.search(name):
            continue
        member = getattr(value, name)
        if inspect.isroutine(member) and callable(member) and name not in _SPECIAL - {"__call__"}:
            entry["methods"][name] = method_parameters(value, name)
        else:
            entry["members"].append(name)
    return {key: part for key, part in entry.items() if part or key == "parameters"}


def main():
    for module in ("computational_graph", "gradient_check", "link_hooks", "testing", "testing.condition"):
        importlib.import_module(f"chainer.{module}")
    previous = json.loads(DATA.read_text())
    values = {name: find("chainer", name) for name in previous}
    documented = {value: name for name, value in values.items() if inspect.isclass(value)}
    lines = []
    for name, value in values.items():
        entry = _describe(value, documented)
        entry.update({"keywords": previous[name]["keywords"]} if "keywords" in previous[name] else {})
        lines.append(f'"{name}":{json.dumps(entry, separators=(",", ":"))}')
    DATA.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
