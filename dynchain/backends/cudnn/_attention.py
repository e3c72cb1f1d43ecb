"""Fused scaled dot-product attention, through NVIDIA's cuDNN frontend.

q is (batch, heads, q_length, size), k is (batch, kv_heads, kv_length, size), and v is like k with a size of its own.
`bias` is added to the scaled scores and gets no gradient; it is (1 or batch, 1 or heads, q_length, kv_length), in the
dtype of q. `causal` hides key j from query i where j > i; if it is 'end', the last query is at the last key instead.
With it, `window` leaves only the last so many of a query's keys. `lengths` is two int32 arrays (batch, 1, 1, 1), the
counts of queries and of keys. `key` is an int64 array (seed, offset) on the device, and is read only if `dropout_ratio`
is above 0.
"""

import functools
import operator
from typing import Any, NamedTuple

import numpy

from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.cuda.runtime.tuning import is_capturing
from dynchain.backends.cuda.runtime.workspace import scratch
from dynchain.backends.cudnn._availability import planning_declines, version
from dynchain.backends.cudnn._frontend import executor, frontend, frontend_handle
from dynchain.backends.cudnn._tensors import ALIGNMENT, CACHED_PLANS, prepared, tensor_declines
from dynchain.backends.ir.program import Call, Instruction, Launcher
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.views import View, rows_are_aligned
from dynchain.backends.layout import HEADS_INSIDE, dense_strides, dense_view, empty
from dynchain.configuration import config
from dynchain.utils._dtypes import Array, Shape, float32, is_bfloat16, is_half

_LENGTHS = ("seq_len_q", "seq_len_kv")
_TENSORS = ("q", "k", "v", "bias", "y", "stats", "gy", "gq", "gk", "gv", "seed", "offset", *_LENGTHS)
_TENSORS_BY_ROWS = ("q", "k", "v", "y", "gy", "gq", "gk", "gv")
_UIDS = {name: uid for uid, name in enumerate(_TENSORS, 1)}
Lengths = tuple[Array, Array] | None
_shape_of, _strides_of = operator.attrgetter("shape"), operator.attrgetter("strides")


class _Problem(NamedTuple):
    """Everything that a plan depends on. Strides are in bytes."""

    shapes: tuple[Shape, ...]
    """Of q, k and v."""
    strides: tuple[Shape, ...]
    """Of q, k and v, and in a backward pass of y and gy too."""
    dtype: numpy.dtype
    bias_shape: Shape | None
    scale: float
    causal: bool | str
    dropout_ratio: float
    deterministic: bool
    device: int
    window: int | None = None
    is_padded: bool = False
    gradient_strides: tuple[Shape, ...] = ()
    """By default they lie as y does."""


@functools.lru_cache(256)
def _graph(problem: _Problem) -> Any:
    """The forward or backward graph, checked for support but not yet compiled."""
    types, (q_shape, k_shape, v_shape) = frontend().data_type, problem.shapes
    graph = frontend().pygraph(
        io_data_type=types.BFLOAT16 if is_bfloat16(problem.dtype) else types.HALF,
        intermediate_data_type=types.FLOAT,
        compute_data_type=types.FLOAT,
        handle=frontend_handle(),
    )

    def source(name: str, shape: Shape, strides: Shape | None = None, **options: Any) -> Any:
        packed = dense_strides(shape, (0, 1, 2, 3))
        steps = packed if strides is None else [s // 2 if n > 1 else p for n, s, p in zip(shape, strides, packed)]
        return graph.tensor(dim=list(shape), stride=list(steps), name=name, uid=_UIDS[name], **options)

    def result(tensor: Any, name: str, shape: Shape, order: Shape = HEADS_INSIDE) -> Any:
        strides = dense_strides(shape, order)
        return tensor.set_output(True).set_dim(list(shape)).set_stride(list(strides)).set_uid(_UIDS[name])

    y_shape, stats_shape = (*q_shape[:3], v_shape[3]), (*q_shape[:3], 1)
    inputs = list(map(source, ("q", "k", "v", "y", "gy"), (*problem.shapes, y_shape, y_shape), problem.strides))
    options: dict[str, Any] = {"attn_scale": problem.scale}
    if problem.window or problem.causal == "end":
        corners = frontend().diagonal_alignment
        options["diagonal_alignment"] = corners.BOTTOM_RIGHT if problem.causal == "end" else corners.TOP_LEFT
        options |= {"diagonal_band_left_bound": problem.window, "diagonal_band_right_bound": 0}
    else:
        options["use_causal_mask"] = problem.causal
    if problem.is_padded:
        options["use_padding_mask"] = True
        options |= {name: source(name, (q_shape[0], 1, 1, 1), data_type=types.INT32) for name in _LENGTHS}
    if problem.bias_shape:
        options["bias"] = source("bias", problem.bias_shape)
    if problem.dropout_ratio:
        key = [source(name, (1, 1, 1, 1), data_type=types.INT64) for name in ("seed", "offset")]
        options["dropout"] = (problem.dropout_ratio, *key)
    if len(inputs) == 3:
        y, stats = graph.sdpa(*inputs, generate_stats=True, **options)
        result(y, "y", y_shape)
        result(stats, "stats", stats_shape, (0, 1, 2, 3)).set_data_type(types.FLOAT)
    else:
        stats = source("stats", stats_shape, data_type=types.FLOAT)
        gradients = graph.sdpa_backward(*inputs, stats, use_deterministic_algorithm=problem.deterministic, **options)
        for gradient, name, shape in zip(gradients, ("gq", "gk", "gv"), (q_shape, k_shape, v_shape)):
            result(gradient, name, shape)
        for gradient, strides in zip(gradients, problem.gradient_strides):
            gradient.set_stride([step // 2 for step in strides])
    graph.validate()
    graph.build_operation_graph()
    graph.create_execution_plans([frontend().heur_mode.A, frontend().heur_mode.FALLBACK])
    graph.check_support()
    return graph


@functools.lru_cache(256)
def _plan(problem: _Problem) -> tuple[Any, int]:
    """What executes it, and the size of its workspace."""
    graph = _graph(problem)
    graph.build_plans()
    return executor(graph), graph.get_workspace_size()


# A plan owns its compiled kernels, so one that a user's CUDA graph launches must outlive the cache.
_captured: dict[int, Any] = {}


def _execute(
    problem: _Problem, arrays: dict[str, Array], bias: Array | None, key: Array | None, lengths: Lengths
) -> None:
    if lengths is not None:
        arrays |= zip(_LENGTHS, map(prepared, lengths))
    if bias is not None:
        arrays["bias"] = prepared(bias)
    if problem.dropout_ratio:
        if key is None:
            raise ValueError("attention with dropout needs a key")
        arrays |= {"seed": key[:1], "offset": key[1:]}
    if scope.recorder is not None:
        views = {name: scope.recorder.view(array) for name, array in arrays.items()}
        scope.recorder.add(_call(problem, views))
        if config.use_cudnn == "auto" and not ("gy" in views or problem.dropout_ratio or problem.window or lengths):
            lead = problem.shapes[1][2] - problem.shapes[0][2] if problem.causal == "end" else 0
            scope.recorder.amend(attends=(problem.scale, lead if problem.causal else None))
        return
    plan, size = _plan(problem)
    if is_capturing():
        _captured[id(plan)] = plan
    addresses = dict(zip(map(_UIDS.__getitem__, arrays), map(runtime.pointer, arrays.values())))
    workspace = scratch(max(size, 1))
    _launch(plan, addresses, workspace.ptr)


def _call(problem: _Problem, given: dict[str, View]) -> Call:
    is_backward = "gy" in given
    read, written = (_TENSORS_BY_ROWS[:5], _TENSORS_BY_ROWS[5:]) if is_backward else (("q", "k", "v"), ("y", "stats"))
    names = [*read, *[name for name in given if name not in read + written], *written]

    def prepare(views: tuple[View, ...]) -> Launcher:
        placed = dict(zip(names, views))
        moved = problem._replace(strides=tuple(map(_in_bytes, map(placed.__getitem__, read), problem.strides)))
        if is_backward and any(placed[name].strides != given[name].strides for name in written):
            moved = moved._replace(gradient_strides=tuple([_in_bytes(placed[name]) for name in written]))
        plan, size = _plan(moved)
        uids = [_UIDS[name] for name in names]
        return Launcher(lambda *addresses: _launch(plan, dict(zip(uids, addresses)), addresses[-1]), max(size, 1))

    def with_key_heads(*views: View) -> Call:
        return _call(problem._replace(shapes=tuple([view.shape for view in views[:3]])), dict(zip(names, views)))

    (batch, heads, queries, size), keys = problem.shapes[0], problem.shapes[1][2]
    return Call(
        "attention_backward" if is_backward else "attention",
        prepare,
        tuple([given[name] for name in names[: -len(written)]]),
        tuple([given[name] for name in written]),
        any_rows=tuple([i for i, name in enumerate(names) if name in read or (is_backward and name in written)]),
        operations=(10 if is_backward else 4) * batch * heads * queries * keys * size,
        is_repeatable=not is_backward,
        with_key_heads=with_key_heads,
    )


def _in_bytes(view: View, otherwise: Shape = ()) -> Shape:
    """Its strides. Axes of length 1 take theirs from `otherwise`, so that the eager call's plan is found again."""
    usual = otherwise or dense_strides(view.shape, HEADS_INSIDE, 2)
    return tuple([2 * step or other for step, other in zip(view.strides, usual)])


class AttentionCalls:
    """Instructions for an attention that the compiler has found in a program. The views' rows are aligned."""

    def __init__(self, q: View, k: View, v: View, bias: View | None, scale: float) -> None:
        y, stats = _new((*q.shape[:3], v.shape[3]), q.dtype), dense_view((*q.shape[:3], 1), float32)
        self._views = {"q": q, "k": k, "v": v, "y": y, "stats": stats} | ({"bias": bias} if bias else {})
        shapes, strides = tuple([x.shape for x in (q, k, v)]), tuple(map(_in_bytes, (q, k, v)))
        self._problem = _Problem(
            shapes, strides, q.dtype, bias and bias.shape, scale, False, 0.0, False, runtime.device_id()
        )

    def declines(self, is_training: bool) -> str | None:
        reason = _declines(self._problem, is_training)
        return reason and f"cuDNN declines it: {reason}"

    def forward(self, instructions: list[Instruction]) -> View:
        instructions.append(_call(self._problem, self._views))
        return self._views["y"]

    def backward(self, gy: View, instructions: list[Instruction]) -> tuple[View, ...]:
        """The gradients of q, k and v."""
        views = self._views | {"gy": gy} | {f"g{name}": _new(self._views[name].shape, gy.dtype) for name in "qkv"}
        problem = self._problem._replace(strides=(*self._problem.strides, _in_bytes(views["y"]), _in_bytes(gy)))
        instructions.append(call := _call(problem, views))
        return call.outputs


def _new(shape: Shape, dtype: numpy.dtype) -> View:
    return dense_view(shape, dtype, HEADS_INSIDE)


def _launch(plan: Any, addresses: dict[int, int], workspace: int) -> None:
    plan(addresses, workspace)


def _readable(array: Array) -> Array:
    """`array`, or a copy if it breaks the alignment rules. cuDNN does not check them, and returns wrong numbers."""
    fits = rows_are_aligned(array.shape, array.strides, 2) and not runtime.pointer(array) % ALIGNMENT
    return array if fits else prepared(array, HEADS_INSIDE)


def _problem(
    inputs: list[Array],
    bias: Array | None,
    scale: float,
    causal: bool | str,
    dropout_ratio: float,
    deterministic: bool,
    window: int | None,
    is_padded: bool,
) -> _Problem:
    shapes, strides = (*map(_shape_of, inputs[:3]),), (*map(_strides_of, inputs),)
    causal = "end" if causal == "end" else bool(causal)
    options = (float(scale), causal, float(dropout_ratio), bool(deterministic), runtime.device_id(), window, is_padded)
    bias_shape = None if bias is None else bias.shape
    return _Problem(shapes, strides, inputs[0].dtype, bias_shape, *options)


def rules_decline(
    shapes: tuple[Shape, ...], dtype: numpy.dtype, bias: Shape | None, dropout_ratio: float, sm: int, release: int
) -> str | None:
    """Which documented limit or known fault rules out q, k and v of `shapes`, on compute capability `sm` (90 for 9.0)
    with that `release` of cuDNN."""
    if not is_half(dtype):
        return f"cuDNN's attention takes float16 and bfloat16, not {dtype}"
    if sm < 80:
        return "cuDNN's attention needs an Ampere GPU or a later one"
    if any(len(shape) != 4 for shape in shapes):
        return "q, k and v must have four axes"
    q, k, v = shapes
    if reason := tensor_declines(dtype, *shapes, (*q[:3], v[3]), *([bias] if bias else [])):
        return reason
    if k[:3] != v[:3] or (k[0], k[3]) != (q[0], q[3]) or q[1] % k[1]:
        return f"cuDNN does not broadcast q {q}, k {k} and v {v}"
    largest = 256 if sm == 90 else 128
    if any(size % 8 or size > largest for size in (q[3], v[3])):
        return f"head sizes must be multiples of 8, up to {largest}"
    if q[2] == 1 and (k[2] == 1 or release // 100 == 926):
        return "cuDNN has no sound backward pass for this single query"
    if k[2] % 128 and release <= 91500:  # It uploads hidden lengths from a temporary, which a graph would read freed.
        return "up to cuDNN 9.15.0, the backward pass needs a key length that is a multiple of 128"
    if not 0 <= dropout_ratio < 1:
        return f"cuDNN's attention has no dropout of {dropout_ratio}"
    if bias is not None:
        if len(bias) != 4 or bias[0] not in (1, q[0]) or bias[1] not in (1, q[1]) or bias[2:] != (q[2], k[2]):
            return f"cuDNN does not broadcast a mask of shape {bias}"
        if 64 in (q[2] % 128, k[2] % 128):
            return "cuDNN's masked attention can give NaN gradients when a length is 64 modulo 128"
    return None


def attention_declines(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    causal: bool | str,
    dropout_ratio: float,
    scale: float | None = None,
    window: int | None = None,
    is_padded: bool = False,
) -> str | None:
    """Why cuDNN cannot run this attention and its backward pass, or None. It builds the plans that they will need."""
    if k.dtype != q.dtype or v.dtype != q.dtype or (bias is not None and bias.dtype != q.dtype):
        return "q, k, v and the mask must have one dtype"
    scale = max(q.shape[-1], 1) ** -0.5 if scale is None else scale
    # Other dtypes are declined anyway, and a compiled step may be taking their ratio for data.
    options = scale, causal, dropout_ratio if is_half(q.dtype) else 0.0, config.cudnn_deterministic, window, is_padded
    problem = _problem([q, k, v], bias, *options)
    return _declines(problem, config.train and config.enable_backprop)


@functools.lru_cache(CACHED_PLANS)
def _declines(problem: _Problem, is_training: bool) -> str | None:
    call = problem.shapes, problem.dtype, problem.bias_shape, problem.dropout_ratio
    reason = rules_decline(*call, runtime.compute_capability(), version() or 0)
    return reason or planning_declines(_plan_both_passes, problem, is_training)


def _plan_both_passes(problem: _Problem, is_training: bool) -> None:
    """Compiling takes up to a second, so a backward pass that is unlikely to run is only checked."""
    strides = tuple(
        steps if rows_are_aligned(shape, steps, 2) else dense_strides(shape, HEADS_INSIDE, 2)
        for shape, steps in zip(problem.shapes, problem.strides)
    )
    of_y = dense_strides((*problem.shapes[0][:3], problem.shapes[2][3]), HEADS_INSIDE, 2)
    (_plan if is_training else _graph)(problem._replace(strides=(*strides, of_y, of_y)))
    _plan(problem._replace(strides=strides, deterministic=False))


def attention_forward(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    scale: float,
    causal: bool | str,
    dropout_ratio: float,
    key: Array | None,
    window: int | None = None,
    lengths: Lengths = None,
) -> tuple[Array, Array]:
    """Returns y (batch, heads, q_length, v's size), lying in memory as (batch, length, heads, size), and the float32
    log-sum-exp of each query's scores, (batch, heads, q_length, 1)."""
    q, k, v = inputs = [_readable(q), _readable(k), _readable(v)]
    y = empty(q, (*q.shape[:3], v.shape[3]), q.dtype, HEADS_INSIDE)
    stats = runtime.empty((*q.shape[:3], 1), float32)
    problem = _problem(inputs, bias, scale, causal, dropout_ratio, False, window, lengths is not None)
    _execute(problem, {"q": q, "k": k, "v": v, "y": y, "stats": stats}, bias, key, lengths)
    return y, stats


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    y: Array,
    stats: Array,
    gy: Array,
    scale: float,
    causal: bool | str,
    dropout_ratio: float,
    key: Array | None,
    window: int | None = None,
    lengths: Lengths = None,
) -> tuple[Array, Array, Array]:
    """The gradients of q, k and v, laid out like y. `key` is as in forward."""
    q, k, v, y, gy = inputs = [*map(_readable, (q, k, v, y, gy))]
    gq, gk, gv = [empty(q, array.shape, q.dtype, HEADS_INSIDE) for array in (q, k, v)]
    arrays = {"q": q, "k": k, "v": v, "y": y, "gy": gy, "stats": prepared(stats), "gq": gq, "gk": gk, "gv": gv}
    problem = _problem(
        inputs, bias, scale, causal, dropout_ratio, config.cudnn_deterministic, window, lengths is not None
    )
    _execute(problem, arrays, bias, key, lengths)
    return gq, gk, gv
