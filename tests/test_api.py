"""The whole package against Chainer's documented API: a call that fits Chainer's signature means the same here."""

import ast
import contextlib
import inspect
import json

import pytest

import dynchain
from tests.oracle.record_api import DATA, find, method_parameters, parameters

API = json.loads(DATA.read_text())
OUT_OF_SCOPE = {"iterators.DaliIterator"}


def split(texts):
    """The positional parameters and the keyword-only ones, as {name: default}, and the stars of the variadic ones."""
    positional, keywords, stars = {}, {}, set()
    for text in texts:
        name, _, default = text.partition("=")
        if name[0] == "*":
            stars.add(name[: name.count("*")] if name != "*" else "bare")
        else:
            (keywords if stars else positional)[name] = default
    return positional, keywords, stars


def same_default(theirs, ours):
    if theirs in ("", "<object>"):
        return bool(ours) or not theirs
    with contextlib.suppress(ValueError, SyntaxError):
        return ast.literal_eval(theirs) == ast.literal_eval(ours)
    return theirs == ours


def differences(theirs, ours, hidden=()):
    """Why a call that fits `theirs`, or passes the `hidden` keywords, would not mean the same with `ours`."""
    (positional, keywords, stars), (our_positional, our_keywords, our_stars) = split(theirs), split(ours)
    expected, offered = positional | keywords | split(hidden)[0], our_positional | our_keywords
    shared = min(len(positional), len(our_positional)) if "*" in our_stars else len(positional)
    if list(positional)[:shared] != list(our_positional)[:shared]:
        yield f"the positional parameters are {list(our_positional)}, not {list(positional)}"
        return
    for name, default in expected.items():
        if name not in offered:
            if "**" not in our_stars:
                yield f"{name} is missing"
        elif not same_default(default, offered[name]):
            yield f"{name} defaults to {offered[name] or 'nothing'}, not {default}"
    if "*" not in stars:
        yield from (f"{name} is required" for name, default in offered.items() if not default and name not in expected)
    # Beside hidden keywords, Chainer has `*args` only to refuse them with a message of its own.
    elif "*" not in our_stars and len(our_positional) == len(positional) and not hidden:
        yield "it takes no more positional arguments"


def members(value):
    """With the attributes that instances get, if the class declares them."""
    if isinstance(dynchain.global_config, value):
        return dir(dynchain.global_config)
    return [*dir(value), *(name for each in value.__mro__ for name in inspect.get_annotations(each))]


def problems(value, entry):
    hidden = entry.get("keywords", {})
    if "parameters" in entry and not (inspect.isclass(value) and value.__init__ is object.__init__):
        ours = method_parameters(value, "__init__") if inspect.isclass(value) else parameters(value)
        yield from differences(entry["parameters"], ours, hidden.get("", ()))
    for base in entry.get("bases", ()):
        if not (inspect.isclass(value) and issubclass(value, find("dynchain", base))):
            yield f"it is no {base}"
    for name in (*entry.get("members", ()), *entry.get("methods", ())):
        if name not in members(value):
            yield f"{name} is missing"
        elif name in entry.get("methods", ()):
            found = differences(entry["methods"][name], method_parameters(value, name), hidden.get(name, ()))
            yield from (f"{name}: {difference}" for difference in found)


@pytest.mark.parametrize("name", sorted(API.keys() - OUT_OF_SCOPE))
def test_matches_chainer(name):
    value = find("dynchain", name)
    found = list(problems(value, API[name]))
    if (inspect.isclass(value) or inspect.isfunction(value)) and not value.__doc__:
        found.append("it has no docstring")
    assert not found, "; ".join(found)


@pytest.mark.parametrize(
    "ours",
    [
        ["b=1", "a"],
        ["a", "b=2", "c=0"],
        ["a", "b", "c=0"],
        ["a", "b=1"],
        ["a", "*", "b=1", "c=0"],
        ["a", "b=1", "c=0", "d"],
    ],
)
def test_a_different_signature_is_noticed(ours):
    assert not list(differences(["a", "b=1", "**kwargs"], ["a", "b=1.0", "*", "c=0", "d=None"], ["c=0"]))
    assert list(differences(["a", "b=1", "**kwargs"], ours, ["c=0"]))
