"""Reverse mode: the walk from outputs to leaves that lies behind `backward` and `grad`."""

from __future__ import annotations

import bisect
import collections
import itertools
import math
import traceback
import warnings
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.devices import on_device_of
from dynchain.backends.ir.recorder import scope
from dynchain.configuration import config
from dynchain.core.clock import clock
from dynchain.core.function_node import FunctionNode, Gradients, Indexes, has_nan
from dynchain.core.ordered_sum import OrderedSum, as_ordered_sum
from dynchain.core.ordering import repeatable_order
from dynchain.core.packed_gradients import PackedGradients, Sums
from dynchain.core.patched_gradient import HALF_PRECISION_SUMS, PatchedGradient
from dynchain.core.thread_state import arrays_suffice, is_observed, state
from dynchain.core.variable import Variable, as_array, check_gradient, wrap
from dynchain.core.variable_node import VariableNode, raised_ranks
from dynchain.utils._dtypes import Array, Shape, float32

Table = dict[VariableNode, Any]
"""Each node's gradient so far: a Variable, a `PatchedGradient`, an `OrderedSum`, an `_OwnSum` or a `_WideSum`."""
Progress = Callable[[int, Callable[[VariableNode], None]], None]
"""Called as backward reaches each function, with a rank and `store`. All functions of higher rank have run by then,
so `store(node)` can put the gradient of a leaf that only those use into its `grad` early."""
Pending = list[tuple[int, int, FunctionNode]]
preparations: list[Callable[[Sequence[VariableNode], Collection[VariableNode], bool], None]] = []
"""For nodes that stand for many. Each is called before a walk with its starts, the nodes whose gradients are sought,
and whether it only takes first derivatives and retains none."""


def prepare(starts: Sequence[VariableNode], sought: Collection[VariableNode], is_plain: bool) -> None:
    for each in preparations:
        each(starts, sought, is_plain)


class differentiating:
    """The settings of a backward pass, in which gradients take their dtypes from forward."""

    def __init__(self, record_graph: bool) -> None:
        self._settings = {"enable_backprop": record_graph, "autocast": None}

    def __enter__(self) -> None:
        # This is `using_config` for both at once, at a third of the cost.
        own = vars(config)
        self._previous = {name: own[name] for name in self._settings if name in own} if own else None
        own.update(self._settings)

    def __exit__(self, *exception: object) -> None:
        own = vars(config)
        del own["enable_backprop"], own["autocast"]
        own.update(self._previous or ())


class _WideSum:
    """The half-precision gradients of a Variable that was used many times, which are added in float32."""

    def __init__(self, gradient: Variable) -> None:
        self.dtype, self.total = gradient.dtype, gradient.astype(float32)


class _OwnSum:
    """A sum of gradients that nothing else has seen yet, so that more can be added in place."""

    __slots__ = ("array",)

    def __init__(self, array: Array) -> None:
        self.array = array


def pop_gradient(table: Table, node: VariableNode) -> Variable | None:
    gradient = table.pop(node, None)
    return gradient if type(gradient) is Variable else _as_variable(gradient)


def _as_variable(gradient: Any) -> Any:
    if (kind := type(gradient)) is _OwnSum:
        return wrap(gradient.array)
    if kind is PatchedGradient or kind is OrderedSum:
        return wrap(gradient.total())
    return gradient.total.astype(gradient.dtype) if kind is _WideSum else gradient


def add_gradient(table: Table, node: VariableNode, gradient: Variable) -> None:
    table[node] = table[node] + gradient if node in table else gradient


def repair_ranks(starts: Sequence[VariableNode]) -> None:
    """Put every function behind `starts` above those that it depends on, if a node was given its creator late."""
    if not raised_ranks:
        return
    pending: list[tuple[Any, bool]] = [(node._creator_node, False) for node in starts]
    seen: set[int] = set()
    while pending:
        function, inputs_are_done = pending.pop()
        if inputs_are_done:
            function.rank = max([function.rank, *[node._rank for node in function.inputs]])
            for reference in function.outputs:
                if (node := reference()) is not None and node._creator_node is function:
                    node._rank = function.rank + 1
        elif function is not None and function.inputs is not None and id(function) not in seen:
            seen.add(id(function))
            pending += [(function, True), *[(node._creator_node, False) for node in function.inputs]]


def walk(
    starts: Sequence[VariableNode],
    table: Table,
    take: Callable[[VariableNode], Variable | None],
    targets: Callable[[FunctionNode], Indexes] | None = None,
    outdated: dict[VariableNode, int] | None = None,
    watched: Container[Any] | None = None,
    visit: Callable[[FunctionNode, Pending], Indexes | None] | None = None,
) -> None:
    """Run each function's backward, latest first. `take` gives an output's gradient; leaves' stay in `table`.

    `outdated` receives the leaves that were updated after a function used them, each with its optimizer's id.
    With `watched`, only those nodes need `take`, and the others' gradients are popped from `table`.
    `visit` is shown each function first, with those that wait. It may do its work, as `_add_to_sums` does.
    """
    repair_ranks(starts)
    order = repeatable_order(starts) if config.cudnn_deterministic else None
    pending: Pending = []
    seen: set[int] = set()
    half_terms: dict[VariableNode, Iterator[int]] = collections.defaultdict(itertools.count)
    _queue_creators(starts, pending, seen, order)
    observed, on_arrays, now = is_observed(), arrays_suffice(), clock.now
    sums_in_order = on_arrays and order is not None
    if state.tape is not None:
        state.tape.add_backward(starts)
    while pending:
        function = heappop(pending)[2]
        if visit is not None and (changed := visit(function, pending)) is not None:
            _queue_creators(map(function.inputs.__getitem__, changed), pending, seen, order)
            continue
        outputs, indexes = function.outputs, function._wanted if targets is None else targets(function)
        # An output that was unchained is a leaf now, and keeps its gradient.
        if len(outputs) == 1:
            if (node := outputs[0]()) is None or node._creator_node is not function:
                continue
            gradient: Any = take(node) if watched is None or node in watched else table.pop(node, None)
            if type(gradient) is not Variable and (gradient := _as_variable(gradient)) is None:
                continue
            grad_outputs: tuple[Any, ...] = (gradient,)
        else:
            grad_outputs = _take_all(function, table, take, watched)
        if not (indexes and grad_outputs):
            continue
        if function._recorded_at != now and outdated is not None:
            _note_outdated(function, indexes, outdated)
        is_plain = function._is_built_in and not (observed or function._local_function_hooks)
        inputs, gpu = function.inputs, function._gpu
        on_current_device = gpu is None or gpu == runtime.device_id()
        try:
            if is_plain and on_arrays and function._place is not None:
                gradients: Gradients = ((_in_order if sums_in_order else _patched)(table, function, grad_outputs[0]),)
            elif not (is_plain and on_arrays and on_current_device):
                gradients = _backward_on_its_device(function, indexes, grad_outputs, is_plain)
            else:
                gradients = function._backward_on_arrays(indexes, grad_outputs)
        except Exception as error:
            error.add_note(_where(function))
            raise
        if len(gradients) != len(indexes):
            gradients = function._select(gradients, indexes)
        at = -1  # Most nodes have one or two inputs, for which `zip` costs more than the loop.
        for gradient in gradients:
            at += 1
            if gradient is None:
                continue
            node = inputs[indexes[at]]
            creator = node._creator_node
            if (earlier := table.get(node)) is not None:
                if sums_in_order:
                    gradient = as_ordered_sum(earlier).plus(gradient._data[0])
                elif type(earlier) is PatchedGradient:
                    gradient = earlier.plus(gradient._data[0])
                elif gradient._data[0].itemsize == 2 and next(half_terms[node]) >= HALF_PRECISION_SUMS:
                    wide = earlier if type(earlier) is _WideSum else _WideSum(_as_variable(earlier))
                    wide.total, table[node] = wide.total + gradient.astype(float32), wide
                    continue  # Its creator is waiting already.
                elif on_arrays and on_current_device:
                    gradient = _sum(earlier, gradient)
                else:
                    gradient = _as_variable(earlier) + gradient
            table[node] = gradient
            if creator is not None and id(creator) not in seen:
                seen.add(id(creator))
                heappush(pending, (-(creator.rank if order is None else order(creator)), len(seen), creator))
        # Dropped now, so that these arrays do not outlive the next function's work.
        gradients = grad_outputs = gradient = earlier = None  # type: ignore[assignment]


def _queue_creators(nodes: Iterable[VariableNode], pending: Pending, seen: set[int], order: Any) -> None:
    """`walk` has this inline for each gradient."""
    for node in nodes:
        if (creator := node._creator_node) is not None and id(creator) not in seen:
            seen.add(id(creator))
            heappush(pending, (-(creator.rank if order is None else order(creator)), len(seen), creator))


def _backward_on_its_device(
    function: FunctionNode, indexes: Indexes, grad_outputs: Gradients, is_plain: bool
) -> Gradients:
    run = type(function).backward if is_plain else _checked_backward
    if (gpu := function._gpu) is None or gpu == runtime.device_id():
        return run(function, indexes, grad_outputs)
    with runtime.using_device(gpu):
        return run(function, indexes, grad_outputs)


def _take_all(
    function: FunctionNode, table: Table, take: Callable[[VariableNode], Any], watched: Container[Any] | None
) -> tuple[Any, ...]:
    """The gradient of each output, or nothing if none has one."""
    gradients, is_reached = [], False
    for reference in function.outputs:
        gradient = None
        if (node := reference()) is not None and node._creator_node is function:
            gradient = take(node) if watched is None or node in watched else pop_gradient(table, node)
        gradients.append(gradient)
        is_reached = is_reached or gradient is not None
    return tuple(gradients) if is_reached else ()


def _note_outdated(function: FunctionNode, indexes: Indexes, outdated: dict[VariableNode, int]) -> None:
    for node in map(function.inputs.__getitem__, indexes):
        if (leaf := node._variable()) is not None and leaf._last_update is not None:
            time, optimizer = leaf._last_update
            if time > function._recorded_at:
                outdated[node] = optimizer


def _patched(table: Table, function: FunctionNode, gy: Any) -> PatchedGradient:
    """Take the input's gradient so far out of `table`, and add that of the slice `function`."""
    node = function.inputs[0]
    if type(gradient := table.get(node)) is PatchedGradient:
        del table[node]
    else:
        gradient = PatchedGradient(function, as_array(pop_gradient(table, node)))
    gradient.add(function._place, gy._data[0], math.prod(node.shape))
    return gradient


def _in_order(table: Table, function: Any, gy: Any) -> OrderedSum:
    """The same under `cudnn_deterministic`. The entry keeps its place, which is its turn to be stored."""
    earlier, table[node] = table.get(node := function.inputs[0]), None
    total = OrderedSum(function.x_dtype) if earlier is None else as_ordered_sum(earlier)
    return total.plus_slice(function, gy._data[0])


def _sum(a: Any, b: Variable) -> Any:
    """`a + b`, of a Variable or an `_OwnSum`, with no node, where nothing observes or differentiates it."""
    x, y = a.array if type(a) is _OwnSum else a._data[0], b._data[0]
    if type(x) is not type(y) or x.shape != y.shape or x.dtype != y.dtype:
        return _as_variable(a) + b
    if type(a) is not _OwnSum or scope.in_compiled_step:  # The compiler merges sums that overwrite nothing.
        return _OwnSum(array_ops.added(x, y))
    array_ops.add_into(x, y)
    return a


def _where(function: FunctionNode) -> str:
    note = f"This happened in the backward of {function.label}."
    if function.stack:
        note += " Its forward was called from:\n" + "".join(traceback.format_list(function.stack[:-2]))
    return note


def _checked_backward(function: FunctionNode, indexes: Indexes, grad_outputs: Gradients) -> Gradients:
    """Backward between the hooks, with its results checked."""
    hooks = function._hooks()
    in_data = tuple(node.data for node in function.inputs)
    out_grad = tuple(None if gy is None else gy.array for gy in grad_outputs)
    for hook in hooks:
        hook.backward_preprocess(function, in_data, out_grad)
    gradients = function._select(function.backward_accumulate(indexes, grad_outputs, (None,) * len(indexes)), indexes)
    for hook in hooks:
        hook.backward_postprocess(function, in_data, out_grad)
    for i, gradient in zip(indexes, gradients):
        node = function.inputs[i]
        if gradient is None:
            continue
        if not isinstance(gradient, Variable):
            raise TypeError(f"{function.label}: backward must return Variables or None, got {type(gradient).__name__}")
        if gradient.shape != node.shape or gradient.dtype != node.dtype:
            raise (ValueError if gradient.dtype == node.dtype else TypeError)(
                f"{function.label}: backward gave input {i}, which is {node.label}, a gradient of {gradient.label}"
            )
        if config.debug and has_nan([gradient.array]):
            raise RuntimeError(f"NaN is detected on backward computation of {function.label}")
    return gradients


def _contiguous_copy(x: Array) -> Array:
    return array_ops.copy(x) if x.flags.c_contiguous else array_ops.dense(x)


class _Copy(FunctionNode):
    """A copy through which derivatives pass."""

    label = "copy"
    _is_built_in = True

    def _run(self, in_data: tuple[Array, ...]) -> tuple[Array, ...]:
        return (_contiguous_copy(in_data[0]),)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        return grad_outputs

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return tangents


class Claims:
    """The memory that stored gradients occupy. Hooks and users change gradients in place, so no two may share any."""

    def __init__(self, given: list[Array]) -> None:
        self._bounds = [1 << 64]
        """The start and the end of each span, in order, and then a number beyond all."""
        self._given = given  # Kept alive, so that no new array takes their addresses.
        for array in given:
            self.claim(array)

    def claim(self, array: Array) -> bool:
        start = array.__array_interface__["data"][0] if isinstance(array, numpy.ndarray) else array.data.ptr
        stop, bounds = start + array.nbytes, self._bounds
        if start == stop:
            return True
        if (at := bisect.bisect(bounds, start)) & 1 or bounds[at] < stop:
            return False
        bounds[at:at] = start, stop
        return True

    def own(self, gradient: Variable) -> Variable:
        """`gradient`, or a copy if it is not contiguous, writable and unshared."""
        array = gradient._data[0]
        if isinstance(array, numpy.ndarray):
            is_storable = array.flags.c_contiguous and array.flags.writeable
        else:
            is_storable = runtime.is_contiguous(array)
        if is_storable and self.claim(array):
            return gradient
        if config.enable_backprop or state.tangent_levels:
            (copy,) = _Copy().apply((gradient,))
        else:
            with on_device_of(array):
                copy = wrap(_contiguous_copy(array))
        self.claim(copy._data[0])
        return copy


def accumulate(
    outputs: Sequence[Variable], retain_grad: bool, loss_scale: float | None, progress: Progress | None = None
) -> None:
    """Backward from the gradients that `outputs` hold into the leaves' `grad`."""
    table: Table = {}
    outdated: dict[VariableNode, int] = {}
    sums: Sums = {}
    claims = Claims([y._grad_var._data[0] for y in outputs if y._grad_var is not None])
    # What other intermediate Variables hold is left over from an earlier backward, and must not count again.
    starts = [y.node for y in outputs]
    prepare(starts, (), not (retain_grad or config.enable_backprop))
    seeded = {output() for y in starts if y._creator_node is not None for output in y._creator_node.outputs or ()}
    is_in_order = config.cudnn_deterministic

    def visit(function: FunctionNode, pending: Pending) -> Indexes | None:
        if progress is not None:  # All that is still to come lies behind these.
            progress(max([function.rank, *[each[2].rank for each in pending]]), store)
        if (changed := function._add_to_sums(table, take)) and function._recorded_at != clock.now:
            _note_outdated(function, changed, outdated)
        return changed

    def take(node: VariableNode) -> Variable | None:
        if progress is not None and not is_in_order:
            progress(node._rank - 1, store)
        gradient = pop_gradient(table, node)
        if (retain_grad or node in seeded) and (variable := node._variable()) is not None:
            if node in seeded and variable._grad_var is not None:
                gradient = variable._grad_var if gradient is None else gradient + variable._grad_var
            if retain_grad and gradient is not None and gradient is not variable._grad_var:
                gradient = claims.own(gradient)
            variable._grad_var, variable._loss_scale = (gradient, loss_scale) if retain_grad else (None, None)
        return gradient

    def store(node: VariableNode) -> None:
        gradient, leaf = pop_gradient(table, node), node._variable()
        if gradient is None or leaf is None or not leaf._requires_grad:  # It may have been frozen since forward.
            return
        check_gradient(leaf._data[0], gradient._data[0])
        if (held := leaf._grad_var) is not None:
            may_be_packed = gradient._packed is not None and leaf._loss_scale == loss_scale and arrays_suffice()
            total = _packed_sum(held, gradient, sums) if may_be_packed and gradient.dtype.itemsize > 2 else None
            gradient = leaf._added_to_grad(gradient, loss_scale) if total is None else total
        leaf._grad_var = gradient = claims.own(gradient)
        leaf._loss_scale = loss_scale
        if node in outdated:
            gradient._outdated_by = outdated[node]
        if leaf._awaits_first_gradient:
            leaf._awaits_first_gradient = False
            clock.first_gradients += 1

    enclosing, state.loss_scale = state.loss_scale, loss_scale
    try:
        watched = None if retain_grad or progress is not None else seeded
        walk(starts, table, take, None, outdated, watched, visit if is_in_order else None)
    finally:
        state.loss_scale = enclosing
    for node in list(table):
        store(node)


def filled_like(y: Variable, value: float) -> Variable:
    array = y.array
    if isinstance(array, numpy.ndarray) or array.data.device_id == runtime.device_id():
        return wrap(array_ops.full(array, array.shape, value, array.dtype), False)
    with y.device.create_context():
        return filled_like(y, value)


def backward_from(
    y: Variable,
    retain_grad: bool,
    enable_double_backprop: bool,
    loss_scale: float | None,
    progress: Progress | None = None,
) -> None:
    creator = y.node._creator_node
    if y._grad_var is None and y.size == 1:
        if not y._requires_grad or (creator is None and not hasattr(y, "update_rule")):
            warnings.warn(
                "backward: this Variable has no graph that leads to a parameter, so nothing gets a gradient. Was it "
                "computed under no_backprop_mode, from arrays, or from frozen parameters alone?",
                stacklevel=3,
            )
        y._grad_var, y._loss_scale = filled_like(y, 1 if loss_scale is None else loss_scale), loss_scale
        seeds = [y]
    elif creator is None or (y._grad_var is not None and len(creator.outputs or ()) < 2):
        seeds = [y]
    else:
        prepare([y.node], (), True)
        siblings = [reference() for reference in y.creator_node.outputs]  # type: ignore[union-attr]
        variables = [node._variable() for node in siblings if node is not None]
        if not (seeds := [x for x in variables if x is not None and x._grad_var is not None]):
            raise TypeError(f"backward: a Variable of shape {y.shape} needs its .grad set first; only a scalar's is 1")
    with differentiating(enable_double_backprop):
        accumulate([y], retain_grad, bring_to_one_scale(seeds, loss_scale), progress)


def bring_to_one_scale(seeds: Sequence[Variable], loss_scale: float | None) -> float | None:
    """Give the gradients that a backward starts from `loss_scale`, or else the largest scale among them. Returns it."""
    if state.loss_scale is not None and loss_scale is None:
        return state.loss_scale  # They come from the enclosing backward.
    scale = loss_scale
    for y in seeds if loss_scale is None else ():
        if y._loss_scale is not None:
            scale = max(y._loss_scale, scale or 0)
    for y in seeds if scale is not None else ():
        if y._grad_var is not None and (factor := (scale or 1) / (y._loss_scale or 1)) != 1:
            y._grad_var, y._loss_scale = y._grad_var * factor, scale
    return scale


def packed_gradient(packed: PackedGradients, offset: int, shape: Shape) -> Variable:
    gradient = wrap(packed.view(offset, shape))
    gradient._packed = packed, offset
    return gradient


def _packed_sum(a: Variable, b: Variable, sums: Sums) -> Variable | None:
    """`a + b`, if they lie alike in two flat arrays."""
    if a._packed is None or b._packed is None:
        return None
    (first, offset), (second, other), x, y = a._packed, b._packed, a._data[0], b._data[0]
    if not (first and second and offset == other and first.has(x, offset) and second.has(y, offset)):
        return None
    if x.shape != y.shape or (total := first.plus(second, sums)) is None:
        return None
    gradient = packed_gradient(total, offset, x.shape)
    gradient._outdated_by = a._outdated_by or b._outdated_by
    return gradient
