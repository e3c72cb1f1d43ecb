"""CuPy's calls that refuse capture, replaced on the thread that records a step.

A product runs on dynchain's own route. A random draw and an upload are made before each launch, by CuPy itself, and
enter the graph as arguments do. So the draws are the very ones that eager calls would get.
"""

import collections
import contextlib
import functools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.devices import get_device, is_array
from dynchain.backends.ir.recorder import scope
from dynchain.compiler.changing import Changing, HostArgument, fixed_difference, is_integer, on_device, value_of
from dynchain.compiler.cupy_arithmetic import Override, Site
from dynchain.compiler.guards import purity
from dynchain.compiler.guards.refusals import Again
from dynchain.compiler.guards.trace import Watch
from dynchain.compiler.trees import PLAIN_TYPES, fingerprint
from dynchain.configuration import using_config
from dynchain.utils._dtypes import Array, float32, float64, is_floating


class Supply(NamedTuple):
    """`make(holes)` gives an input for one call. `example()` gives one like it, and has no effect."""

    key: Any
    make: Callable[[list[Any]], Array]
    example: Callable[[], Array]


class _Active(threading.local):
    work: "CupyWork | None" = None


_active, _lock = _Active(), threading.Lock()
_replaced: dict[Any, list[tuple[Any, str, Any]]] = collections.defaultdict(list)
_recordings: collections.Counter[Any] = collections.Counter()


class CupyWork:
    """What one recording needs made outside its graph. That is known only after a first pass over the step."""

    serves_libraries = False

    def __init__(self, kernel_sites: set[Site]) -> None:
        self._kernel_sites = kernel_sites
        self.supplies: list[Supply] = []
        self._examples: dict[Any, Array] = {}
        self._constants: dict[Any, Any] = {}

    def prepare(self) -> list[Array]:
        """Before a pass: an example of each supply."""
        for key, value in self._constants.items():
            if not (is_array(value) and on_gpu(value)):
                self._constants[key] = _uploaded(value)
        for each in self.supplies:
            if each.key not in self._examples:
                self._examples[each.key] = each.example()
        return [array_ops.copy(self._examples[each.key]) for each in self.supplies]

    @contextlib.contextmanager
    def recording(self, stand_ins: list[Array], holes: list[Any], watch: Watch) -> Iterator[None]:
        self._stand_ins, self._holes, self._watch, self._count, self._is_complete = stand_ins, holes, watch, 0, True
        try:
            with serving(self):
                yield
        finally:
            del self._stand_ins, self._holes, self._watch
        if not self._is_complete or self._count < len(self.supplies):
            del self.supplies[self._count :]
            raise Again

    def _take(self, supply: Supply) -> Array:
        number, self._count = self._count, self._count + 1
        if number < len(self._stand_ins) and self._is_complete and self.supplies[number].key == supply.key:
            self.supplies[number] = supply
            return self._stand_ins[number]
        self.supplies[number:], self._is_complete = [supply], False
        if (example := self._examples.get(supply.key)) is None:
            self._watch.end(Again())
        return runtime.empty(example.shape, example.dtype)

    def may_fuse_at(self, site: Site) -> bool:
        return site not in self._kernel_sites

    def leave_to_cupy(self, site: Site, launch: Callable[[], Any]) -> Any:
        """From the next pass on. This one goes on while it can, to find more such sites."""
        self._kernel_sites.add(site)
        self._is_complete = False
        with contextlib.suppress(ValueError):
            return launch()
        self._watch.end(Again())

    def upload(self, value: Any, dtype: Any) -> Array:
        if (alone := _alone_in_lists(value)) is not None:
            example = numpy.asarray(value_of(alone), dtype)
            return on_device(alone, runtime.empty(0, float32), (1,) * _depth(value), example.dtype)
        if type(value) is HostArgument:
            number, example = value.number, self._holes[value.number]
            turn = operator.attrgetter("T") if example.flags.fnc else lambda array: array  # CuPy keeps Fortran order.
            supply = Supply(
                (number, fingerprint(dtype)),
                lambda holes: _uploaded(numpy.asarray(turn(holes[number]), dtype, "C")),
                functools.partial(runtime.empty, turn(example).shape, dtype or example.dtype),
            )
            return turn(self._take(supply))
        if type(value) is numpy.ndarray and value.flags.fnc:
            return self.upload(value.T, dtype).T
        host = numpy.array(value, dtype, order="C")
        if not on_gpu(constant := self._constants.setdefault((host.shape, host.dtype, host.tobytes()), host)):
            self._is_complete = False
            return runtime.empty(host.shape, host.dtype)
        return array_ops.copy(constant)

    def draw(
        self, generator: Any, method: Callable[..., Array], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Array:
        """`method` may give a number: the seed for a kernel whose other parameters are arrays."""
        random = runtime.xp.random
        own = None if generator is random.get_random_state() else generator
        key = method, id(own), fingerprint(args), fingerprint(tuple(kwargs.items()))

        def drawn(source: Any) -> Array:
            result = method(source, *args, **kwargs)
            return array_ops.dense(result) if is_array(result) else _uploaded(numpy.array(result, numpy.uint64))

        return self._take(
            Supply(key, lambda holes: drawn(own or random.get_random_state()), lambda: drawn(random.RandomState(0)))
        )


def _uploaded(host: numpy.ndarray) -> Array:
    return get_device(runtime.device_id()).send(host)


def _depth(value: Any) -> int:
    return 1 + _depth(value[0]) if type(value) in (list, tuple) else 0


def _alone_in_lists(value: Any) -> Changing | None:
    """The changing number in `t`, `[t]`, `[[t]]` and so on."""
    if type(value) in (list, tuple) and len(value) == 1:
        return _alone_in_lists(value[0])
    return value if type(value) is Changing else None


def _is_plain(value: Any) -> bool:
    return (
        all(map(_is_plain, value))
        if type(value) in (tuple, list)
        else type(value) in PLAIN_TYPES or type(value) is type
    )


def _frozen(value: Any) -> Any:
    value = value._converted() if type(value) is Changing else value
    return tuple(map(_frozen, value)) if type(value) in (tuple, list) else value


def _is_on_the_host(value: Any) -> bool:
    if type(value) in (tuple, list):
        return all(map(_is_on_the_host, value))
    return type(value) in (*PLAIN_TYPES, numpy.ndarray, Changing, HostArgument)


def _upload(work: CupyWork, original: Any, value: Any, dtype: Any = None, *others: Any, **options: Any) -> Any:
    # A library may keep what it uploads in a cache, which must not lie in a graph's memory.
    caller = sys._getframe(2).f_globals.get("__name__")
    if others or options.keys() - {"copy"} or not _is_on_the_host(value):
        return NotImplemented
    return (
        work.upload(value, dtype)
        if work.serves_libraries or caller == get_device.__module__ or not purity.is_trusted(caller)
        else NotImplemented
    )


def _full(
    work: CupyWork, original: Any, shape: Any, fill_value: Any, dtype: Any = None, *others: Any, **options: Any
) -> Any:
    if others or options:
        return NotImplemented
    if type(fill_value) is not Changing:
        return _with_number(runtime.xp.empty, shape, fill_value, type(fill_value) if dtype is None else dtype)
    return array_ops.copy_into(runtime.empty(shape, (cell := work.upload(fill_value, dtype)).dtype), cell)


def _full_like(
    work: CupyWork, original: Any, like: Any, fill_value: Any, dtype: Any = None, *others: Any, **options: Any
) -> Any:
    if others or options or not is_array(like):
        return NotImplemented
    return _with_number(runtime.xp.empty_like, like, fill_value, like.dtype if dtype is None else dtype)


def _with_number(empty: Any, first: Any, value: Any, dtype: Any) -> Any:
    """As `_filled`. Other dtypes than floats have rules of their own for a number."""
    if type(value) not in (int, float) or not is_floating(dtype := numpy.dtype(dtype)):
        return NotImplemented
    with numpy.errstate(over="ignore"):
        return _filled(float(dtype.type(value)), empty, None, None, first, dtype)


def _arange(work: CupyWork, original: Any, start: Any, stop: Any = None, *others: Any, **options: Any) -> Any:
    if others or options.keys() - {"dtype"} or type(start) is not Changing or not all(map(is_integer, (start, stop))):
        return NotImplemented
    if (count := fixed_difference(stop, start)) is None or count < 1:
        return NotImplemented
    first = work.upload(start, numpy.int64)
    positions = array_ops.add(array_ops.arange(first, count, numpy.int64), first)
    return array_ops.cast(positions, numpy.dtype(options.get("dtype") or numpy.int64))


def _get_item(work: CupyWork, original: Any, array: Array, index: Any) -> Any:
    moving = scope.positions and scope.positions.slice_of(array, index)
    return moving.read(array) if moving else NotImplemented


def _set_item(work: CupyWork, original: Any, array: Array, index: Any, value: Any) -> Any:
    is_alike = is_array(value) and type(value) is not HostArgument and on_gpu(value) and value.dtype == array.dtype
    if not (
        moving := is_alike and array.dtype.kind != "c" and scope.positions and scope.positions.slice_of(array, index)
    ):
        return NotImplemented
    shape = array[moving.place].shape
    if value.ndim > len(shape) or any(m not in (1, n) for m, n in zip(value.shape[::-1], shape[::-1])):
        return NotImplemented
    moving.write(array, value)
    return None


def _filled(value: float, empty: Any, work: Any, original: Any, first: Any, *args: Any, **options: Any) -> Any:
    """As foreign work, a first value would keep its array in memory, and much else from being fused."""
    if not (_is_plain(first) or (is_array(first) and type(first) is not HostArgument and on_gpu(first))):
        return NotImplemented
    array = empty(first, *args, **options)
    is_usual = array.size and (is_floating(array.dtype) or array.dtype.kind in "iu")
    return array_ops.fill(array, value) if is_usual else NotImplemented


def _draw(work: CupyWork, original: Any, generator: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _frozen(args), {name: _frozen(value) for name, value in kwargs.items()}
    return work.draw(generator, original, args, kwargs) if _is_plain([*args, *kwargs.values()]) else NotImplemented


def _draw_within(work: CupyWork, original: Any, generator: Any, *args: Any) -> Any:
    """What a draw with arrays for parameters takes from its generator. The rest of it is captured."""
    return work.draw(generator, original, _frozen(args), {})


def product(a: Any, b: Any, is_dot: bool) -> Any:
    """`a @ b` or `a.dot(b)`, or NotImplemented."""
    if not all(is_array(x) and type(x) is not HostArgument and on_gpu(x) and x.size and x.ndim for x in (a, b)):
        return NotImplemented
    left, right = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    dtype = numpy.result_type(a.dtype, b.dtype)
    if dtype not in (numpy.float16, float32, float64) or left.shape[-1] != right.shape[-2] or (is_dot and b.ndim > 2):
        return NotImplemented
    with using_config("allow_tf32", False):
        y = array_ops.matmul(array_ops.cast(left, dtype), array_ops.cast(right, dtype))
    return y.reshape(y.shape[:-2] + y.shape[-2:-1] * (a.ndim > 1) + y.shape[-1:] * (b.ndim > 1))


def _dot(work: CupyWork, original: Any, a: Any, b: Any, out: Any = None) -> Any:
    return product(a, b, True) if out is None else NotImplemented


def _matmul(work: CupyWork, original: Any, *args: Any, **options: Any) -> Any:
    return NotImplemented if options or len(args) != 2 else product(*args, is_dot=False)


def _targets(cupy: Any) -> Iterator[tuple[Any, str, Any]]:
    yield from [(cupy, "array", _upload), (cupy, "asarray", _upload), (cupy, "full", _full)]
    yield cupy, "full_like", _full_like
    yield cupy.ndarray, "__cupy_override_elementwise_kernel__", Override(_active)
    for value, name in enumerate(("zeros", "ones")):
        for like in ("", "_like"):
            yield cupy, name + like, functools.partial(_filled, value, getattr(cupy, "empty" + like))
    yield from [(cupy.ndarray, "dot", _dot), (cupy.ndarray, "__matmul__", _matmul), (cupy, "matmul", _matmul)]
    for name, member in vars(cupy.random.RandomState).items():
        if callable(member) and name[0] != "_" and name not in ("seed", "shuffle"):
            yield cupy.random.RandomState, name, _draw
    for name in ("_get_seed", "_generate_normal", "_permutation"):
        yield cupy.random.RandomState, name, _draw_within


def _targets_for_positions(cupy: Any) -> Iterator[tuple[Any, str, Any]]:
    yield cupy, "arange", _arange
    yield from [(cupy.ndarray, "__getitem__", _get_item), (cupy.ndarray, "__setitem__", _set_item)]


def _wrapped(original: Any, replacement: Callable[..., Any]) -> Callable[..., Any]:
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        work = None if scope.recorder is None else _active.work
        result = replacement(work, original, *args, **kwargs) if work is not None and args else NotImplemented
        return original(*args, **kwargs) if result is NotImplemented else result

    return wrapper


@contextlib.contextmanager
def serving(work: Any) -> Iterator[None]:
    """Has `work` make this thread's uploads and draws."""
    earlier, _active.work = _active.work, work
    try:
        with _replacing(_targets), _replacing(_targets_for_positions) if scope.positions else contextlib.nullcontext():
            yield
    finally:
        _active.work = earlier


@contextlib.contextmanager
def _replacing(targets: Callable[[Any], Iterator[tuple[Any, str, Any]]]) -> Iterator[None]:
    replaced = _replaced[targets]
    with _lock:
        if not _recordings[targets] and runtime.xp is not numpy:
            for owner, name, replacement in list(targets(runtime.xp)):
                replaced.append((owner, name, vars(owner).get(name)))
                setattr(
                    owner, name, _wrapped(getattr(owner, name), replacement) if callable(replacement) else replacement
                )
        _recordings[targets] += 1
    try:
        yield
    finally:
        with _lock:
            _recordings[targets] -= 1
            while replaced and not _recordings[targets]:
                owner, name, original = replaced.pop()
                delattr(owner, name) if original is None else setattr(owner, name, original)
