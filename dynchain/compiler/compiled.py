"""`dynchain.compile`."""

import collections
import contextlib
import functools
import math
import numbers
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any, Generic, ParamSpec, Protocol, TypeVar, overload

from dynchain.backends.ir.recorder import scope
from dynchain.compiler import explain
from dynchain.compiler.compiled_link import CompiledLink
from dynchain.compiler.parts import splitting
from dynchain.compiler.parts.ordered import new_part
from dynchain.compiler.ranks import Agreement
from dynchain.compiler.recording import Step
from dynchain.compiler.rehearsal import Rehearsal
from dynchain.compiler.replay import Replay
from dynchain.compiler.unrounded import unrounded_gradients
from dynchain.compiler.versions import MAX_SIGNATURES, ON_THE_CPU, How, Miss, Versions, as_in_a_graph
from dynchain.core.link import Link
from dynchain.core.thread_state import state

REPLAYED, PARTLY, EAGER = "replayed", "partly replayed", "eager"
P = ParamSpec("P")
R = TypeVar("R")
AnyLink = TypeVar("AnyLink", bound=Link)


class CompileWarning(UserWarning):
    """A compiled step is not replayed whole, and why."""


class CompileError(RuntimeError):
    """Under `strict`, a step would not be replayed whole. The call that raises this has done nothing."""


class Compiled(Generic[P, R]):
    """The callable that `compile` returns. `calls` counts those 'replayed', 'partly replayed' and 'eager'."""

    def __init__(
        self, function: Callable[P, R], strict: bool, name: str | None = None, memory_limit: int | None = None
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._strict, self._memory_limit = function, strict, memory_limit
        self._name = name or getattr(function, "__name__", type(function).__name__)
        self.calls = collections.Counter(dict.fromkeys((REPLAYED, PARTLY, EAGER), 0))
        self._agreement = Agreement()
        step = Step(function, [("the step", function)], new_part, memory_limit=memory_limit)
        self._versions = Versions(step, self._agreement)
        self._rehearsal = Rehearsal(step)
        self._reasons: dict[str, bool] = {}
        """Each with whether it has been warned of."""
        self._parts: dict[splitting.Tally, None] = {}
        self._uses_gpu = False
        self._tally = splitting.Tally(self._name, self.calls)

    def __get__(self, instance: Any, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Compiled, (self._function, self._strict, self._name, self._memory_limit)

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        if scope.in_compiled_step:
            return self._function(*args, **kwargs)
        self._agreement.voted.clear()
        if not self._uses_gpu and not self._find_gpu():
            return self._run_on_cpu(args, kwargs)
        if state.rounded_by_reading and self._may_add_to_gradients():
            with unrounded_gradients():
                return self(*args, **kwargs)
        outcome = Miss(How.PLAIN) if splitting.is_watched() else self._versions.attempt(args, kwargs)
        if type(outcome) is tuple:
            self.calls[REPLAYED] += 1
            splitting.activity.replays += 1
            return outcome[0]
        return self._run_on_cpu(args, kwargs) if outcome.reason is ON_THE_CPU else self._run(outcome, args, kwargs)

    def _may_add_to_gradients(self) -> bool:
        ran_backward = [each.tape.ran_backward for each in self._replays()]
        return any(ran_backward) or not ran_backward

    def _find_gpu(self) -> bool:
        self._uses_gpu = splitting.gpu_is_in_use()
        return self._uses_gpu

    def _run_on_cpu(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._reasons[ON_THE_CPU] = False
        self._tally.note(ON_THE_CPU)
        if self._rehearsal.reason:
            self._complain(self._rehearsal.reason)
        self.calls[EAGER] += 1
        with self._voting(), as_in_a_graph():
            if self._strict and not (self._rehearsal.is_over or splitting.is_watched()):
                return self._rehearsal.run(args, kwargs)
            return self._function(*args, **kwargs)

    def _voting(self) -> contextlib.AbstractContextManager[None]:
        return self._agreement.running_eagerly() if state.before_sum is None else contextlib.nullcontext()

    def _run(self, miss: Miss, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._tally.note(miss.reason)
        if self._memory_limit is not None and miss.how is How.PLAIN and not splitting.is_watched():
            if miss.complains and miss.reason != self._versions.advice():
                raise CompileError(f"{self._name} has a memory limit, so it must be replayed whole: {miss.reason}")
            miss = miss._replace(how=How.WARM)
        if miss.reason is not None:
            self._complain(miss.reason) if miss.complains else self._reasons.setdefault(miss.reason[:400], False)
        replays = splitting.activity.replays
        try:
            with self._voting():
                if miss.how is How.UNDIVIDED:
                    return splitting.undivided(self._function, args, kwargs)
                if miss.how is not How.PLAIN:
                    return self._versions.run(miss, args, kwargs)
                with splitting.in_parts(self._parts):
                    return self._function(*args, **kwargs)
        finally:
            self.calls[EAGER if splitting.activity.replays == replays else PARTLY] += 1

    def _complain(self, reason: str) -> None:
        is_advice = reason == self._versions.advice()
        if self._strict and not (is_advice and self._versions.sightings.new_shapes <= MAX_SIGNATURES // 4):
            raise CompileError(f"{self._name} cannot be compiled: {reason}")
        kind = reason.partition(", lately")[0]
        if not self._reasons.get(kind) and sum(self._reasons.values()) < 16:
            self._reasons[reason] = self._reasons[kind] = True
            warnings.warn(f"{self._name} is not replayed whole: {reason}", CompileWarning, stacklevel=4)

    def _replays(self) -> Iterator[Replay]:
        return (replay for each in self._versions.signatures.values() for replay in each.replays)

    def timed(self, *args: P.args, **kwargs: P.kwargs) -> R:
        """An ordinary call, in which each kernel is timed, for `explain(program=True)`."""
        executables = [each.executable for each in self._replays()]
        for each in executables:
            each.times_next_launch = True
        try:
            return self(*args, **kwargs)
        finally:
            for each in executables:
                each.times_next_launch = False

    def explain(self, program: bool = False) -> str:
        """How the calls so far have run, and why any were not replayed. `program` adds what each graph holds."""
        lines = [f"{self._name}: " + ", ".join(f"{count} {kind}" for kind, count in self.calls.items())]
        lines += [
            "- an eager call did not fit the GPU, so the free memory is its limit"
        ] * self._versions.step.has_overflowed
        for each in self._replays():
            size = each.executable.bytes_held / 2**20
            lines.append(f"- a graph with {len(each.guards)} guards and {size:.0f} MiB, replayed {each.count} times")
            if stopgap := each.executable.stopgap:
                lines.append(f"  {len(stopgap.missing)} of its kernels are not yet worth building, and run unfused")
            for reason, count in each.tape.float8.items():
                lines.append(f"  {count} linear layers " + (f"are not float8: {reason}" if reason else "are float8"))
            lines += [f"  {line}" for line in explain.describe(each.executable).splitlines()] if program else []
        refusals = [each.refusal.reason for each in self._versions.signatures.values()]
        reasons = {
            each.partition(", lately")[0]: each
            for each in filter(None, [*self._reasons, *refusals, self._versions.advice()])
        }
        lines += [f"- not whole: {reason}" for reason in reasons.values()]
        return "\n".join(lines + [f"- a part: {each}" for each in self._parts])


class _Decorator(Protocol):
    def __call__(self, fn: Callable[P, R], /) -> Compiled[P, R]: ...


@overload
def compile(fn: AnyLink, *, strict: bool = False, memory_limit: float | None = None) -> AnyLink: ...  # type: ignore[overload-overlap]
@overload
def compile(fn: Callable[P, R], *, strict: bool = False, memory_limit: float | None = None) -> Compiled[P, R]: ...
@overload
def compile(fn: None = None, *, strict: bool = False, memory_limit: float | None = None) -> _Decorator: ...
def compile(fn: Callable[..., Any] | None = None, *, strict: bool = False, memory_limit: float | None = None) -> Any:
    """Wrap a training step, a link or any function of GPU arrays, so that later calls replay it as a CUDA graph.

    The answer is the eager one, up to rounding, and results can be differentiated unless `fn` runs backward itself.
    What cannot be replayed whole is replayed in parts, with a `CompileWarning` that says why; under `strict` it raises
    `CompileError`. On the CPU it just runs. `.calls` and `.explain()` tell what happened. Also a decorator, with or
    without arguments. See docs/compile.md.

    With `memory_limit`, activations are recomputed and a large output layer is taken in chunks until they, the
    gradients and the arguments take at most that many bytes, in the first call too. A `MemoryLimitError` gives the
    least that is possible. Without it, a step that does not fit the GPU takes the free memory as its limit.
    """
    if memory_limit is not None:
        if (
            not isinstance(memory_limit, numbers.Real)
            or isinstance(memory_limit, bool)
            or not 1 <= memory_limit < math.inf
        ):
            raise ValueError(f"compile: memory_limit must be a positive number of bytes, got {memory_limit!r}")
        memory_limit = int(memory_limit)
    if fn is None:
        return functools.partial(compile, strict=strict, memory_limit=memory_limit)
    if not callable(fn):
        raise TypeError(f"compile: fn must be callable, got {fn!r}")
    compiled = Compiled(fn, strict, memory_limit=memory_limit)
    return CompiledLink(compiled) if isinstance(fn, Link) else compiled
