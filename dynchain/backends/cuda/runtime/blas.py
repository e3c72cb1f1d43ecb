"""Matrix products through cuBLASLt, which unlike CuPy's own works in bfloat16 and while a graph is being captured."""

import contextlib
import ctypes
import functools
import importlib
import operator
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy

from dynchain.backends.cuda.runtime import blas_candidates, hopper, tuning
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.kernel import is_eager
from dynchain.backends.cuda.runtime.memo import QuickKey
from dynchain.backends.cuda.runtime.workspace import scratch
from dynchain.backends.ir.program import Launcher, Matmul
from dynchain.backends.ir.recorder import scope
from dynchain.configuration import config
from dynchain.utils._dtypes import Array, Shape, float32, float64

_DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14, "float8_e4m3fn": 28, "float8_e5m2": 29}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_TF32 = 68, 70, 77
_WORKSPACE_LIMIT = 32 << 20
_TUNED_CANDIDATES, _WORTH_TUNING, _WORTH_WIDENING = 12, 1 << 31, 1 << 30
_WORTH_PADDING = {False: (8e9, 192), True: (5e8, 48)}
"""The least volume and side, by whether a step is compiled. There the copies cost no host time, and mostly vanish."""
# Host scalars for alpha and beta: zero, then one.
_SCALES: dict[numpy.dtype, Any] = {float32: (ctypes.c_float * 2)(0, 1), float64: (ctypes.c_double * 2)(0, 1)}


@functools.cache
def unavailable_reason() -> str | None:
    try:
        from nvmath.bindings import cublasLt

        cublasLt.get_version()  # The library itself is loaded by the first call.
    except Exception as error:  # The loader raises all kinds.
        detail = " ".join(str(error).split())[:300]
        return f"nvmath-python's cuBLASLt did not load ({detail}); install dynchain's 'cuda12' or 'cuda13' extra"
    return None


@functools.cache
def _library() -> Any:
    return None if unavailable_reason() else importlib.import_module("nvmath.bindings.cublasLt")


@functools.cache
def _handle(device_id: int) -> int:
    return _library().create()


@functools.lru_cache(4096)
def matrix_layout(shape: Shape, strides: Shape, itemsize: int) -> tuple[bool, int, int] | None:
    """(stored by columns, leading dimension, batch stride) of a matrix or a stack of them; None if BLAS has no such."""
    rows, columns = shape[-2:]
    row_step, column_step = (step // itemsize for step in strides[-2:])
    batch_step = strides[0] // itemsize if len(shape) == 3 and shape[0] > 1 else 0
    if batch_step < 0:
        return None
    if (columns == 1 or column_step == 1) and (rows == 1 or row_step >= columns):
        return False, columns if rows == 1 else row_step, batch_step
    if (rows == 1 or row_step == 1) and (columns == 1 or column_step >= rows):
        return True, rows if columns == 1 else column_step, batch_step
    return None


def aligned_length(length: int, dtype: numpy.dtype) -> int:
    """The row length, from `length` up, that the fastest kernels need. Only those on tensor cores mind."""
    if dtype.itemsize == 8 or (dtype.itemsize == 4 and not config.allow_tf32):
        return length
    return length + -length % (16 // dtype.itemsize)


def padded_sizes(a: Array, b: Array) -> tuple[int, int, int] | None:
    """The sizes with which `a @ b` is so much faster that padded copies pay, or None."""
    (rows, inner), columns = a.shape, b.shape[1]
    volume, side = _WORTH_PADDING[not is_eager()]
    if rows * inner * columns < volume or min(rows, inner, columns) < side:
        return None
    a_by_columns, b_by_columns = a.strides[0] < a.strides[1], b.strides[0] < b.strides[1]
    sizes = (
        aligned_length(rows, a.dtype) if a_by_columns else rows,
        aligned_length(inner, a.dtype) if b_by_columns or not a_by_columns else inner,
        aligned_length(columns, a.dtype),
    )
    return None if sizes == (rows, inner, columns) else sizes


def _set(setter: Any, target: int, attribute: int, value: Any) -> None:
    setter(target, attribute, ctypes.addressof(value), ctypes.sizeof(value))


def _spare(shape: Shape, strides: Shape, dtype: numpy.dtype) -> Array:
    """Zeros for such a matrix, with room for a bias too."""
    return runtime.xp.zeros(sum((n - 1) * step for n, step in zip(shape, strides)) + 8 * shape[-1], "uint8")


class Plan:
    """The descriptors and algorithm of y = a @ b. cuBLASLt is column-major, so it is asked for y.T = b.T @ a.T."""

    operation = 0
    layouts: tuple[int, ...] = ()
    _first_choice = 0
    _forms: Sequence[blas_candidates.Form] = ()
    """Those that candidates have been added for."""

    def __init__(self, device_id: int, matrices: tuple, alignment: int, has_bias: bool, tf32: bool, tune: bool) -> None:
        self.job, self.untimed = (matrices, alignment, has_bias, tf32), tune
        self.library = _library()
        try:
            self._describe(device_id, *self.job)
        except self.library.cuBLASLtError:
            self.candidates = 0

    def _describe(self, device_id: int, matrices: tuple, alignment: int, has_bias: bool, tf32: bool) -> None:
        library, self.handle = self.library, _handle(device_id)
        ((*_, inner), _, source), _, (shape, _, target) = matrices
        scale = float64 if source == float64 else float32
        self.zero, self.one = (ctypes.addressof(_SCALES[scale]) + i * scale.itemsize for i in (0, 1))
        compute = _COMPUTE_64F if source == float64 else _COMPUTE_TF32 if tf32 and source == float32 else _COMPUTE_32F
        self.operation = library.matmul_desc_create(compute, _DATA_TYPES[scale.name])
        batch = shape[0] if len(shape) == 3 else 1
        transposed = [self._add_layout(batch, *matrix) for matrix in matrices]
        attribute = library.MatmulDescAttribute
        self.configure(attribute.TRANSA, ctypes.c_int32(transposed[1]))
        self.configure(attribute.TRANSB, ctypes.c_int32(transposed[0]))
        self.bias = ctypes.c_void_p(256 + alignment)  # The heuristic only looks at its alignment.
        self.bias_args = (self.operation, int(attribute.BIAS_POINTER), ctypes.addressof(self.bias), 8)
        if has_bias:
            self.configure(attribute.EPILOGUE, ctypes.c_uint32(library.Epilogue.BIAS))
            library.matmul_desc_set_attribute(*self.bias_args)
        self._describe_more()
        # The other schemes add partial sums in the result's half precision.
        schemes = library.ReductionScheme.COMPUTE_TYPE if target.itemsize == 2 else library.ReductionScheme.MASK
        searches = [(1, schemes), (_TUNED_CANDIDATES, schemes), (_TUNED_CANDIDATES, library.ReductionScheme.NONE)]
        for count, allowed in searches[self.untimed :]:
            self.found = blas_candidates.sound(library, proposed := self._search(alignment, count, allowed), inner)
            if len(self.found) or not len(proposed):
                break
        if self.untimed and len(self.found) and len(shape) == 2 and source.itemsize == 2 and hopper.is_present():
            self._widen(shape[0], inner, shape[1])
        if candidates := len(self.found):
            self._choose(self._first_choice)
        self.candidates = candidates

    def _widen(self, rows: int, inner: int, columns: int) -> None:
        if rows * inner * columns >= _WORTH_WIDENING:
            forms = blas_candidates.likely_forms(rows, inner, columns, runtime.multiprocessors())
            with contextlib.suppress(self.library.cuBLASLtError):
                found, self._first_choice = blas_candidates.widened(self.library, self.found, forms, self._is_accepted)
                self.found, self._forms = found, () if found is self.found else forms

    def _is_accepted(self, candidate: numpy.ndarray) -> bool:
        (a, b, y), at = self.layouts, candidate.ctypes.data
        try:
            self.library.matmul_algo_check(self.handle, self.operation, b, a, y, y, at, at)
        except self.library.cuBLASLtError:
            return False
        return not candidate["state"][0] and candidate["workspace_size"][0] <= _WORKSPACE_LIMIT

    def _describe_more(self) -> None:
        pass

    def configure(self, attribute: int, value: Any) -> None:
        _set(self.library.matmul_desc_set_attribute, self.operation, attribute, value)

    def _choose(self, candidate: int) -> None:
        self.algorithm = self.found.ctypes.data + candidate * self.found.itemsize
        self.workspace_size = int(self.found["workspace_size"][candidate])

    def _add_layout(self, batch: int, shape: Shape, strides: Shape, dtype: numpy.dtype) -> bool:
        library = self.library
        by_columns, leading, batch_step = matrix_layout(shape, strides, dtype.itemsize)  # type: ignore[misc]
        rows, columns = shape[-2:] if by_columns else shape[:-3:-1]
        layout = library.matrix_layout_create(_DATA_TYPES[dtype.name], rows, columns, leading)
        self.layouts += (layout,)
        if batch > 1:
            attribute, configure = library.MatrixLayoutAttribute, library.matrix_layout_set_attribute
            _set(configure, layout, attribute.BATCH_COUNT, ctypes.c_int32(batch))
            _set(configure, layout, attribute.STRIDED_BATCH_OFFSET, ctypes.c_int64(batch_step))
        return by_columns

    def _search(self, alignment: int, most: int, schemes: int) -> numpy.ndarray:
        library = self.library
        found = numpy.zeros(most, library.matmul_heuristic_result_dtype)
        attribute, configure = library.MatmulPreferenceAttribute, library.matmul_preference_set_attribute
        preference = library.matmul_preference_create()
        count = ctypes.c_int(0)
        try:
            _set(configure, preference, attribute.MAX_WORKSPACE_BYTES, ctypes.c_uint64(_WORKSPACE_LIMIT))
            for name in "ABCD":
                _set(configure, preference, attribute[f"MIN_ALIGNMENT_{name}_BYTES"], ctypes.c_uint32(alignment))
            _set(configure, preference, attribute.REDUCTION_SCHEME_MASK, ctypes.c_uint32(schemes))
            a, b, y = self.layouts
            results = most, found.ctypes.data, ctypes.addressof(count)
            library.matmul_algo_get_heuristic(self.handle, self.operation, b, a, y, y, preference, *results)
        finally:
            library.matmul_preference_destroy(preference)
        return found[: count.value]

    def run(self, a: int, b: int, y: int, bias: int, accumulate: bool) -> None:
        if self.untimed and not scope.prepares_a_graph:  # A graph times the products that it is left with.
            self._time(a, b, y, bias, accumulate)
        workspace = scratch(self.workspace_size)
        self.launch(a, b, y, bias, accumulate, workspace.ptr)

    def launch(self, a: int, b: int, y: int, bias: int, accumulate: bool, workspace: int) -> None:
        if bias:
            self.bias.value = bias
            self.library.matmul_desc_set_attribute(*self.bias_args)
        of_a, of_b, of_y = self.layouts
        self.library.matmul(
            self.handle, self.operation, self.one, b, of_b, a, of_a,
            self.one if accumulate else self.zero, y, of_y, y, of_y, self.algorithm,
            workspace, self.workspace_size, runtime.stream().ptr,
        )  # fmt: skip

    def tune(self, accumulate: bool) -> None:
        """Time the candidates on memory of its own."""
        if self.untimed:
            with contextlib.suppress(MemoryError):
                spares = [_spare(*matrix) for matrix in self.job[0]]
                a, b, y = map(runtime.pointer, spares)
                self._time(a, b, y, b if self.job[2] else 0, accumulate)

    def _time(self, a: int, b: int, y: int, bias: int, accumulate: bool) -> None:
        if accumulate:  # Trials must leave y as it is.
            spare = _spare(*self.job[0][2])
            y = runtime.pointer(spare)

        digest = self._digests()

        def is_right(candidate: int) -> bool:
            return not self._forms or candidate == self._first_choice or digest(candidate) == digest(self._first_choice)

        def prepare(candidate: int) -> tuning.Launch:
            self._choose(candidate)
            workspace = scratch(self.workspace_size)
            return lambda: self.launch(a, b, y, bias, accumulate, workspace.ptr)

        job, winner = ("cuBLASLt", self.library.get_version(), self.job, *self._forms), None
        try:
            winner = tuning.fastest(job, self.candidates, prepare, self.library.cuBLASLtError, 2, is_right)
        finally:
            self._choose(self._first_choice if winner is None else winner)
        self.untimed = False

    def _digests(self) -> Callable[[int], int]:
        """Of what each candidate makes of an exact example. The library's check passes some that are wrong."""

        @functools.cache
        def operands() -> list[Array]:
            return [blas_candidates.with_signs(_spare(*matrix), matrix[2]) for matrix in self.job[0][:2]]

        @functools.cache
        def digest(candidate: int) -> int:
            self._choose(candidate)
            (a, b), y, workspace = (
                map(runtime.pointer, operands()),
                _spare(*self.job[0][2]),
                scratch(self.workspace_size),
            )
            for accumulate in (False, True):
                self.launch(a, b, runtime.pointer(y), b if self.job[2] else 0, accumulate, workspace.ptr)
            return blas_candidates.digest(y)

        return digest

    def __del__(self, is_finalizing: Any = sys.is_finalizing) -> None:
        if is_finalizing():  # The bindings' module may be empty by now.
            return
        for layout in self.layouts:
            self.library.matrix_layout_destroy(layout)
        if self.operation:
            self.library.matmul_desc_destroy(self.operation)


@functools.lru_cache(2048)
def _plan(thread: int, *key: Any) -> Plan:
    """Threads do not share plans, because a plan holds its call's bias pointer."""
    return Plan(*key)


def _plan_for(matrices: tuple, addresses: int, has_bias: bool, settings: tuple[bool, bool]) -> Plan:
    """`addresses` has the bits of all four."""
    for shape, strides, _ in matrices:
        if len(shape) == 3:
            addresses |= strides[0]
    addresses |= 16
    return _plan(threading.get_ident(), runtime.device_id(), matrices, addresses & -addresses, has_bias, *settings)


def matmul(a: Array, b: Array, y: Array, bias: Array | None, accumulate: bool) -> bool:
    """Write `a @ b + bias` to `y`, or add it. False, with nothing written, if cuBLASLt has no algorithm for it."""
    if _library() is None:
        return False
    tunes = tuning.is_wanted() and not (scope.shapes_vary and y.size * a.shape[-1] < _WORTH_TUNING)
    pointer, settings = runtime.pointer, (config.allow_tf32, tunes)
    at_a, at_b, at_y, at_bias = pointer(a), pointer(b), pointer(y), 0 if bias is None else pointer(bias)
    matrices = (a.shape, a.strides, a.dtype), (b.shape, b.strides, b.dtype), (y.shape, y.strides, y.dtype)
    plan = _plan_for(matrices, at_a | at_b | at_y | at_bias, bias is not None, settings)
    if not plan.candidates:
        return False
    if scope.recorder is None:
        plan.run(at_a, at_b, at_y, at_bias, accumulate)
    elif scope.fusing is None:
        inputs, has_bias = (a, b) if bias is None else (a, b, bias), bias is not None
        scope.recorder.call("matmul", lambda _: _launcher(plan, has_bias, accumulate), inputs, [y], is_repeatable=True)
    else:
        scope.fusing.matmul(a, b, y, bias, accumulate, settings)
        scope.fusing.amend(may_go_to_cudnn=config.use_cudnn == "auto")
    return True


@functools.lru_cache(4096)
def packed_matrices(
    rows: int, inner: int, columns: int, transa: bool, transb: bool, source: numpy.dtype, target: numpy.dtype
) -> tuple | None:
    """For `multiply`: a, b and y, each in C order or, if it is transposed, the other. None if they may need padding."""
    volume, side = _WORTH_PADDING[False]
    if rows * inner * columns >= volume and min(rows, inner, columns) >= side and (rows | inner | columns) % 8:
        return None

    def matrix(height: int, width: int, is_transposed: bool, dtype: numpy.dtype) -> tuple:
        size = dtype.itemsize
        return (height, width), (size, height * size) if is_transposed else (width * size, size), dtype

    y = matrix(rows, columns, False, target)
    return QuickKey((matrix(rows, inner, transa, source), matrix(inner, columns, transb, source), y))


def multiply(matrices: tuple | None, a: int, b: int, y: int, bias: int = 0) -> bool:
    """`matmul` on addresses, outside a compiled step. It spares the views that would make matrices of the arrays."""
    if matrices is None or _library() is None:
        return False
    bits = a | b | y | bias | 16
    place = threading.get_ident(), runtime.device_id()
    plan = _plan(*place, matrices, bits & -bits, bias != 0, config.allow_tf32, tuning.is_wanted())
    if plan.candidates:
        plan.run(a, b, y, bias, False)
    return plan.candidates > 0


def launcher(product: Matmul) -> Launcher:
    """It takes the addresses of a, b, any bias, and the result."""
    views = [product.a, product.b, product.result]
    matrices = tuple([(x.shape, tuple([step * x.dtype.itemsize for step in x.strides]), x.dtype) for x in views])
    addresses = functools.reduce(operator.or_, [x.start for x in (*product.reads, product.result)])
    plan = _plan_for(matrices, addresses, product.bias is not None, product.settings)
    if not plan.candidates:
        raise NotImplementedError(f"cuBLASLt has no algorithm for {matrices}")
    return _launcher(plan, product.bias is not None, product.accumulates)


def _launcher(plan: Plan, has_bias: bool, accumulate: bool) -> Launcher:
    def launch(a: int, b: int, *rest: int) -> None:
        bias, y, workspace = (*(() if has_bias else (0,)), *rest, 0)[:3]
        plan.launch(a, b, y, bias, accumulate, workspace)

    plan.tune(accumulate)
    return Launcher(launch, plan.workspace_size)
