"""Replaying the outermost calls of links, and the optimizers' updates, of a program whose own Python runs."""

import collections
import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime, unavailable_reason
from dynchain.backends.devices import is_array
from dynchain.backends.ir.recorder import scope
from dynchain.compiler.guards import purity
from dynchain.compiler.parts.ordered import new_part
from dynchain.compiler.recording import Step
from dynchain.compiler.tape import Tape
from dynchain.compiler.trees import array_of
from dynchain.compiler.versions import MANY_SHAPES, ON_THE_CPU, TOO_SMALL, How, Versions
from dynchain.configuration import config, global_config
from dynchain.core import link as link_module
from dynchain.core.clock import clock
from dynchain.core.link import Link
from dynchain.core.thread_state import is_observed, state
from dynchain.optimizers import GradientMethod

_FEWEST_OPERATIONS, _FEW_OPERATIONS = 3, 6
"""A replay costs the host about as much as the first. Below the second it is not worth making many times a step."""
_FEW_CALLS, _SHORT_REST = 3, 8
_MOST_OPERATIONS = 50_000
"""A method with more is a loop of its own, in which there may be parts."""
_CHANCES = 16
"""If a method's shapes never recur, and nothing inside it is replayed in so many calls, its parts are seldom tried."""
_CALLS = ("__call__", "forward")


class Tally:
    """How the calls of one function have run."""

    def __init__(self, name: str, calls: collections.Counter[str] | None = None) -> None:
        self.name, self.calls = name, collections.Counter[str]() if calls is None else calls
        self.reason: str | None = None
        self.skipped = 0
        """Further eager calls, which are quicker to count so."""

    def note(self, reason: str | None) -> None:
        self.reason = reason or self.reason
        for tallies in (_everywhere, activity.tallies):
            if tallies is not None:
                tallies[self] = None

    def __str__(self) -> str:
        replayed, total = self.calls["replayed"], self.calls.total() + self.skipped
        is_explained = self.reason is not None and replayed < 0.9 * total
        return f"{self.name}, {replayed} of {total} calls" + f" ({self.reason})" * is_explained


class _Activity(threading.local):
    is_on = False
    replays = 0
    tallies: dict[Tally, None] | None = None


activity = _Activity()
_everywhere: dict[Tally, None] | None = None
_installation = threading.Lock()


def gpu_is_in_use() -> bool:
    return runtime.host_types != type(runtime).host_types or ("cupy" in sys.modules and unavailable_reason() is None)


def is_watched() -> bool:
    """Hooks, debug mode, forward mode and `forget` have to see every operation."""
    return is_observed() or bool(state.link_hooks) or config.in_recomputing


def undivided(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    own, activity.is_on = vars(activity).get("is_on"), False
    try:
        return function(*args, **kwargs)
    finally:
        delattr(activity, "is_on") if own is None else setattr(activity, "is_on", own)


class _Method:
    """One method of one link or optimizer."""

    def __init__(self, method: Callable[..., Any], name: str, is_update: bool) -> None:
        step = Step(method, [(name, method)], new_part, may_sever=False)
        self.versions = Versions(step, is_worthwhile=self._is_worthwhile, longest=_MOST_OPERATIONS)
        self.tally, self.is_running, self._is_update = Tally(name), False, is_update
        self._operations = self._calls_since_an_update = self._busy_steps = self._calls_in_vain = 0
        self._time = -1

    def _is_worthwhile(self, tape: Tape) -> bool:
        self._operations = max(self._operations, tape.operations)
        return self._is_update or tape.operations >= _FEWEST_OPERATIONS

    def _count_a_small_call(self) -> None:
        """One that is busy only now and then, as in an evaluation, is still replayed for the rest."""
        if self._time != clock.now:
            self._busy_steps = self._busy_steps + 1 if self._calls_since_an_update > _FEW_CALLS else 0
            self._time, self._calls_since_an_update = clock.now, 0
        self._calls_since_an_update += 1
        if self._calls_since_an_update > _FEW_CALLS:
            self.versions.rest(TOO_SMALL, sys.maxsize if self._busy_steps > 1 else _SHORT_REST)

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        versions, tally = self.versions, self.tally
        if 0 < self._operations < _FEW_OPERATIONS and not (self._is_update or versions.resting):
            self._count_a_small_call()
        if type(outcome := versions.attempt(args, kwargs)) is tuple:
            tally.calls["replayed"] += 1
            activity.replays += 1
            return outcome[0]
        tally.calls["eager"] += 1
        tally.note(outcome.reason)
        self.is_running, replays = True, activity.replays
        try:
            if outcome.how is How.UNDIVIDED:
                return undivided(versions.step.run, args, kwargs)
            return (
                versions.step.run(*args, **kwargs) if outcome.how is How.PLAIN else versions.run(outcome, args, kwargs)
            )
        finally:
            self.is_running = False
            tally.reason = versions.why_it_rests() or tally.reason
            is_in_vain = versions.sightings.new_shapes >= MANY_SHAPES and activity.replays == replays
            self._calls_in_vain = self._calls_in_vain + 1 if is_in_vain else 0

    def rest(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A call that is not tried, of a method whose shapes never recur."""
        if self._calls_in_vain < _CHANCES:
            return self(args, kwargs)
        self.versions.resting -= 1
        self.tally.skipped += 1
        return undivided(self.versions.step.run, args, kwargs)


class _Methods:
    """Kept by the link or optimizer itself, so that they go when it does. A copy of that starts without them.

    It is no dict, which a program that saves its link's settings would take for one of those.
    """

    __slots__ = ("owner", "parts")

    def __init__(self, owner: Any) -> None:
        self.owner, self.parts = id(owner), dict[Any, _Method]()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return type(None), ()


def _has_gpu_array(values: Any) -> bool:
    arrays = [array_of(x[0] if type(x) in (list, tuple) and x else x) for x in values]
    return any(is_array(x) and on_gpu(x) for x in arrays)


def _call(method: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], is_update: bool = False) -> Any:
    owner = args[0]
    methods = owner.__dict__.get("_compiled_methods")
    if methods is None or methods.owner != id(owner):
        if not gpu_is_in_use():
            return method(*args, **kwargs)
        methods = owner.__dict__["_compiled_methods"] = _Methods(owner)
    if (part := methods.parts.get(method)) is None:
        name, is_call = type(owner).__name__, method.__name__ in _CALLS
        calls = [each for key, each in methods.parts.items() if is_call and key.__name__ in _CALLS]
        if any(each.is_running or each.versions.resting for each in calls):
            return method(*args, **kwargs)
        if not (is_call or is_update or _has_gpu_array([*args, *kwargs.values()])):
            return method(*args, **kwargs)
        part = methods.parts[method] = _Method(method, name if is_call else f"{name}.{method.__name__}", is_update)
    if part.is_running or is_watched():
        return method(*args, **kwargs)
    return part(args, kwargs)


def _splitting(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        if activity.is_on and not scope.in_compiled_step and args and isinstance(args[0], Link):
            # Most calls in a tree network are of small or recursive methods, and cannot spare any time.
            methods = args[0].__dict__.get("_compiled_methods")
            if methods is None or (part := methods.parts.get(method)) is None:
                return _call(method, args, kwargs)
            if not part.is_running:
                if (versions := part.versions).resting < 2:
                    return _call(method, args, kwargs)
                if versions.sightings.new_shapes >= MANY_SHAPES:
                    return part.rest(args, kwargs)
                versions.resting -= 1
                part.tally.skipped += 1
        return method(*args, **kwargs)

    call.__signature__ = inspect.signature(method)  # type: ignore[attr-defined]  # `getfullargspec` does not unwrap.
    return call


def _splitting_update(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def update(self: Any, lossfun: Any = None, *args: Any, **kwds: Any) -> None:
        if not activity.is_on or scope.in_compiled_step or self._loss_scale_growth is not None or self._hooks is None:
            return method(self, lossfun, *args, **kwds)
        if lossfun is not None:
            loss = lossfun(*args, **kwds)
            self._clear_gradients()
            loss.backward(loss_scale=self._loss_scale)
            del loss
        return _call(method, (self,), {}, is_update=True)

    return update


def _is_an_operation(function: Any) -> bool:
    """As in `activation = F.relu`, which a program may compare."""
    return (function.__module__ or "").startswith("dynchain.functions")


def _split(kind: type) -> None:
    """Programs define `__call__` as well as `forward`, and methods such as `encode` or `loss`."""
    for name, member in list(vars(kind).items()) if not purity.is_trusted(purity.module_of(kind)) else ():
        is_own = name in _CALLS or not (name.startswith("__") or hasattr(Link, name))
        is_method = type(member) is types.FunctionType and not inspect.isgeneratorfunction(member)
        if is_own and is_method and member.__code__ is not _SPLITTING_CODE and not _is_an_operation(member):
            setattr(kind, name, _splitting(member))


_SPLITTING_CODE = _splitting(_split).__code__


def _subclasses(kind: Any) -> Iterator[type]:
    for each in kind.__subclasses__():
        yield each
        yield from _subclasses(each)


def _install() -> None:
    """Only now, so that programs that compile nothing pay nothing."""
    with _installation:
        if _split not in link_module.subclass_observers:
            link_module.subclass_observers.append(_split)
            sys.setrecursionlimit(3 * sys.getrecursionlimit())  # A link's method now takes up to three frames.
            for kind in set(_subclasses(Link)):
                _split(kind)
            Link.__call__ = _splitting(Link.__call__)  # type: ignore[method-assign]
            GradientMethod.update = _splitting_update(GradientMethod.update)  # type: ignore[method-assign]


@contextlib.contextmanager
def in_parts(tallies: dict[Tally, None] | None = None) -> Iterator[None]:
    """On this thread. `tallies` gets those of the parts that are tried."""
    _install()
    before, had_parts = dict(vars(activity)), "has_parts" in vars(scope)
    activity.is_on, activity.tallies, scope.has_parts = True, tallies, True
    try:
        yield
    finally:
        activity.tallies = before.get("tallies")
        if "is_on" not in before:
            del activity.is_on
        if not had_parts:
            del scope.has_parts


@contextlib.contextmanager
def everywhere() -> Iterator[None]:
    """Compile what can be of a program that knows nothing of it, and say on leaving what was replayed.

    Each `StandardUpdater` compiles its step. In any other updater or loop, links and updates are replayed.
    """
    global _everywhere
    _install()
    before = _everywhere, _Activity.is_on, global_config.compile_updaters
    _everywhere = tallies = dict[Tally, None]()
    _Activity.is_on = type(scope).has_parts = global_config.compile_updaters = True
    try:
        yield
    finally:
        _everywhere, _Activity.is_on, global_config.compile_updaters = before
        type(scope).has_parts = _Activity.is_on
        print(f"dynchain --compile: {summary(list(tallies))}", file=sys.stderr)


def summary(tallies: list[Tally]) -> str:
    merged: dict[str, Tally] = {}
    for each in tallies:
        total = merged.setdefault(each.name, Tally(each.name))
        total.calls += each.calls + collections.Counter(eager=each.skipped)
        total.reason = total.reason or each.reason
    ordered = sorted(merged.values(), key=lambda each: (each.reason in (TOO_SMALL, ON_THE_CPU), -each.calls.total()))
    replayed, others = ([str(x) for x in ordered if bool(x.calls["replayed"]) is wanted] for wanted in (True, False))
    if not ordered:
        return f"nothing was replayed: {'no link or update ran on a GPU' if gpu_is_in_use() else ON_THE_CPU}"

    def listed(names: list[str]) -> str:
        return "; ".join(names[:5]) + f"; and {len(names) - 5} more" * (len(names) > 5)

    lines = [f"replayed {listed(replayed)}" if replayed else "nothing was replayed"]
    return " ".join(". ".join(lines + [f"Not replayed: {listed(others)}"] * bool(others)).split())
