"""`vmap`: a function that is written for one example runs once, for all of them.

The function gets Variables that hold stand-ins of one example's shape, and builds a graph of such Variables, which
`grad` and `jvp` inside it differentiate. Behind each stand-in is a Variable for all examples, in the graph that the
caller sees. Each operation on stand-ins is turned into operations on those, in one of the ways that `_rules` lists.
"""

import contextlib
import copy
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dynchain.backends.devices import get_device_from_array
from dynchain.configuration import config
from dynchain.core.function_node import FunctionNode
from dynchain.core.thread_state import state
from dynchain.core.variable import Variable, wrap
from dynchain.func import _recorded, _rewrites, _rules
from dynchain.func._operand import Operand
from dynchain.func._stand_in import StandIn, reads_only_the_device, real
from dynchain.func._trees import refilled, variables_of
from dynchain.functions.array._axes import moveaxis
from dynchain.functions.array._views import reshape
from dynchain.utils._checks import as_integer, normalize_axis
from dynchain.utils._dtypes import Array, Shape

Outputs = tuple[Variable, ...]


class _Examples(StandIn):
    explanation = (
        "vmap: a mapped Variable stands for many examples, so its values cannot be read, tested or used with NumPy's "
        "and CuPy's own routines. Use dynchain's functions: F.where in place of `if`, and grad in place of backward"
    )

    def __init__(self, level: "Level", whole: Variable) -> None:
        super().__init__(whole.shape[1:], whole.dtype, whole._data[0])
        self.level, self.whole = level, whole
        self.unrecorded: Callable[[], Variable | None] = lambda: None
        """The Variable that this was made for, if that is in no graph."""

    def reshape(self, shape: Shape) -> "_Examples":
        with self.level.outside():
            return _Examples(self.level, reshape(self.whole._data[0], (self.level.count, *shape)))


def _first_example(array: Array) -> Array:
    return _first_example(array.whole._data[0])[0, ...] if isinstance(array, _Examples) else array


class Level:
    """One call of `vmap` in progress."""

    def __init__(self, count: int, shares_draws: bool) -> None:
        self.count, self._shares_draws = count, shares_draws
        self._outer, self._outer_tangents = state.interceptor, state.tangent_levels

    @contextlib.contextmanager
    def outside(self) -> Iterator[None]:
        """Where the work for all examples is done. Only the transforms around this one see it."""
        before = state.interceptor, state.tangent_levels
        state.interceptor, state.tangent_levels = self._outer, self._outer_tangents
        try:
            yield
        finally:
            state.interceptor, state.tangent_levels = before

    def maps(self, x: Variable) -> bool:
        return type(array := x._data[0]) is _Examples and array.level is self

    def operand(self, x: Variable) -> Operand:
        if not self.maps(x):
            return Operand(x, False, self.count)
        examples: Any = x._data[0]
        # Derivatives that are taken outside must stop where `x` was detached or unchained.
        is_attached = x.creator_node is not None or examples.unrecorded() is x
        return Operand(examples.whole if is_attached else wrap(examples.whole._data[0], False), True, self.count)

    def variable(self, whole: Variable | None, requires_grad: bool, is_recorded: bool) -> Variable:
        if whole is None or whole._data[0] is None:
            return wrap(None, requires_grad)
        y = wrap(examples := _Examples(self, whole), requires_grad)
        if not is_recorded:
            examples.unrecorded = weakref.ref(y)
        return y

    def connect(self, node: FunctionNode, inputs: list[Variable], wholes: Sequence[Any]) -> Outputs:
        """Finish `node.apply` in the graph of one example, given the outputs for all."""
        requires_grad = any(x.requires_grad for x in inputs)
        outputs = tuple([self.variable(whole, requires_grad, config.enable_backprop) for whole in wholes])
        if config.enable_backprop or node._wanted:
            in_data, out_data = (tuple([x._data[0] for x in each]) for each in (inputs, outputs))
            node._gpu = node._find_gpu(in_data)
            node._connect(inputs, outputs, in_data, out_data, config.enable_backprop)
        for level in state.tangent_levels[len(self._outer_tangents) :]:
            level.propagate(node, inputs, outputs)
        return outputs

    def apply(self, node: FunctionNode, inputs: list[Variable]) -> Outputs | None:
        """`node.apply(inputs)`, or None if the node is to run as usual."""
        if (outputs := _rewrites.of_derivative(node, inputs)) is not None:
            return outputs
        if isinstance(node, _recorded.Derivative) and node.source.level is self:
            return node.evaluate(inputs)
        if not (any(map(self.maps, inputs)) or (_rules.draws(node) and not self._shares_draws)):
            return self._outer and self._outer.apply(node, inputs)
        if reads_only_the_device(node):
            return node.apply([real(x._data[0]) for x in inputs])
        with self.outside():
            operands = list(map(self.operand, inputs))
        if _rewrites.applies(node):
            self._try_on_one_example(node, inputs)
            return _rewrites.rewritten(node, inputs)
        if (rule := _rules.rule_for(node, operands)) is None:
            return _recorded.looped(self, node, inputs, operands)
        unapplied = copy.copy(node)
        examples = self._try_on_one_example(node, inputs)
        batch = functools.partial(rule.batch, node, unapplied, examples)
        if not rule.keeps_backward:
            return _recorded.batched(self, node, inputs, operands, batch)
        with self.outside():
            wholes = batch(*operands)
        if hasattr(node, "_indices"):
            node._indices = tuple([x._data[0] for x in inputs[1:]])
        return self.connect(node, inputs, wholes)

    def _try_on_one_example(self, node: FunctionNode, inputs: list[Variable]) -> tuple[Array, ...]:
        """This checks the arguments in the node's own words, and leaves on it what its backward needs to know."""
        arrays = tuple([_first_example(x._data[0]) for x in inputs])
        node._find_gpu(arrays)
        with get_device_from_array(*arrays).create_context():
            return node._run(arrays)


def _axes_of(in_axes: Any, count: int) -> list[int | None]:
    axes = list(in_axes) if isinstance(in_axes, tuple | list) else [in_axes] * count
    if len(axes) != count:
        raise ValueError(f"vmap: in_axes must have an entry for each of the {count} arguments, got {in_axes!r}")
    return [None if axis is None else as_integer("vmap", "each of in_axes", axis) for axis in axes]


def _with_axis_moved(x: Variable, source: int, destination: int) -> Variable:
    source, destination = (normalize_axis("vmap", axis, x.ndim) for axis in (source, destination))
    return x if source == destination else moveaxis(x, source, destination)


def map_examples(
    f: Callable[..., Any], args: Sequence[Any], in_axes: Any, out_axes: Any = 0, shares_draws: bool = False
) -> Any:
    wholes = {
        i: [_with_axis_moved(x, axis, 0) for x in variables_of("vmap", "mapped arguments", args[i])]
        for i, axis in enumerate(_axes_of(in_axes, len(args)))
        if axis is not None
    }
    counts = [len(x) for each in wholes.values() for x in each]
    if len(set(counts)) != 1 or not counts[0]:
        raise ValueError(f"vmap: there must be mapped axes, all of one length that is at least 1, got {counts}")
    level = Level(counts[0], shares_draws)
    mapped = {
        i: refilled(args[i], [level.variable(x, x.requires_grad, False) for x in each]) for i, each in wholes.items()
    }
    outer, state.interceptor = state.interceptor, level
    try:
        result = f(*[mapped.get(i, each) for i, each in enumerate(args)])
    finally:
        state.interceptor = outer

    def gathered(tree: Any, axis: Any) -> Any:
        axis = as_integer("vmap", "each of out_axes", axis)
        outputs = variables_of("vmap", "the results", tree)
        return refilled(tree, [_with_axis_moved(level.operand(y).spread(), 0, axis) for y in outputs])

    if not isinstance(out_axes, tuple | list):
        return gathered(result, out_axes)
    if not isinstance(result, tuple | list) or len(result) != len(out_axes):
        raise ValueError(f"vmap: out_axes must have an entry for each result, got {out_axes!r}")
    return tuple(map(gathered, result, out_axes))


def vmap(f: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """The function that applies `f` to each slice of its arguments along an axis, and stacks the results.

    `in_axes` is that axis, or a tuple with one for each argument, or None for an argument that all examples share, as
    they do keyword arguments. Arguments and results may be nested in tuples, lists and dicts. `out_axes` says where
    the results get the new axis. `f` runs once, on Variables whose values it cannot read. Each example gets its own
    random draws. Elementwise operations, reductions, views, products and convolutions run once for all examples; an
    operation with no such rule runs for each in turn.
    """

    @functools.wraps(f, updated=())
    def function(*args: Any, **kwargs: Any) -> Any:
        return map_examples(functools.partial(f, **kwargs), args, in_axes, out_axes)

    return function
