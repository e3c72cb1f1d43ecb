"""Bases of the built-in operations. docs/adding-an-operation.md says which to choose."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Sequence
from typing import Any, Self

from dynchain.backends import array_ops
from dynchain.configuration import config, force_backprop_mode
from dynchain.core.autocast import can_lower
from dynchain.core.backprop import grad
from dynchain.core.function_node import FunctionNode, Gradients, Indexes, dtype_of
from dynchain.core.thread_state import arrays_suffice
from dynchain.core.variable import Input, Variable, wrap
from dynchain.utils._dtypes import Array, float32, is_floating

Arrays = Sequence[Array]


class Operation(FunctionNode):
    """A built-in node: `compute` on arrays of any strides, and `backward` in differentiable operations.

    Calling an instance applies it. `compute` checks its inputs first, stores its route in `_route` if it has several,
    and never writes to an input.
    """

    name: str
    _is_built_in = True
    _gradient_kinds = "fV"

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "backward" in vars(cls) and "_backward_on_arrays" not in vars(cls):  # The base's is another rule's.
            cls._backward_on_arrays = FunctionNode._backward_on_arrays  # type: ignore[method-assign]

    @property
    def label(self) -> str:
        return self.name

    def __call__(self, *inputs: Input) -> Any:
        outputs = self.apply(inputs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _under_autocast(self, inputs: Iterable[Input]) -> Iterable[Input]:
        lowered, half, inputs = self._lowered_by_autocast, config.autocast, [*inputs]
        if lowered is None:
            is_mixed = len(inputs) > 1 and {half, float32} <= set(map(dtype_of, inputs))
            return super()._under_autocast(inputs) if is_mixed else inputs
        for i in lowered:
            if float32 == getattr(x := inputs[i], "dtype", None) and can_lower(x, half):
                inputs[i] = Cast(half).apply((x,))[0]
        return inputs

    def _run(self, in_data: tuple[Array, ...]) -> tuple[Array, ...]:
        outputs = self.compute(*in_data)
        return outputs if type(outputs) is tuple else (outputs,)

    def compute(self, *arrays: Any) -> Any:
        """The output array, or a tuple of them."""
        raise NotImplementedError

    def again(self) -> Self:
        """An unapplied node with this one's parameters, route and saved state."""
        twin = copy.copy(self)
        twin._drop_application()
        return twin


def zeros_like(x: Variable) -> Variable:
    return wrap(array_ops.zeros(x.array, x.shape, x.dtype), False)


class LinearOperation(Operation):
    """An operation that is linear in its first input. Later inputs are indices, and take no gradient.

    `compute_adjoint` is its transpose on arrays. The two differentiate into each other, and forward mode is the
    operation itself. `compute` may be called again on a copy, with another array of the same shape and dtype, and must
    then apply the same linear map: a mask or a choice of cells is made once, and kept on the node.
    """

    def _run(self, in_data: tuple[Array, ...]) -> tuple[Array, ...]:
        self.x_shape, self.x_dtype = in_data[0].shape, in_data[0].dtype
        self._indices = in_data[1:]
        return (self.compute(*in_data),)

    def compute_adjoint(self, gy: Array, *indices: Any) -> Array:
        """The first input's gradient, of shape `x_shape` and dtype `x_dtype`."""
        raise NotImplementedError

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        if arrays_suffice():
            return LinearOperation._backward_on_arrays(self, target_input_indexes, grad_outputs)
        gx = _Adjoint(self.again())(grad_outputs[0])
        return [gx if i == 0 else None for i in target_input_indexes]

    def _backward_on_arrays(self, indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        gx = wrap(self.compute_adjoint(grad_outputs[0]._data[0], *self._indices))
        return [gx] if indexes == (0,) else [gx if i == 0 else None for i in indexes]

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return [None if tangents[0] is None else self.again()(tangents[0], *self._indices)]


class _Adjoint(Operation):
    def __init__(self, original: LinearOperation) -> None:
        self._original, self._route, self.name = original, original._route, f"{original.name}_grad"

    def compute(self, gy: Array) -> Array:
        return self._original.compute_adjoint(gy, *self._original._indices)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        return [self._original.again()(grad_outputs[0], *self._original._indices)]

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return [self.again()(tangents[0])]


class BilinearOperation(Operation):
    """An operation of two inputs that is linear in each. Each is retained only if the other takes a gradient."""

    def _run(self, in_data: tuple[Array, ...]) -> tuple[Array, ...]:
        self._input_indexes_to_retain = [1 - i for i in self._wanted]
        return (self.compute(*in_data),)

    def factors(self, as_arrays: bool = False) -> list[Any]:
        """In backward: both inputs, with None for one that was not retained."""
        factors: list[Any] = [None, None]
        retained = self._retained_inputs if as_arrays else self.get_retained_inputs()
        for i, x in zip(self._input_indexes_to_retain, retained):
            factors[i] = x
        return factors

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        (a, b), (ta, tb) = inputs, tangents
        terms = [self.again()(*pair) for pair in ((ta, b), (a, tb)) if pair[0] is not None and pair[1] is not None]
        return [terms[0] + terms[1] if len(terms) == 2 else terms[0]]


class FusedOperation(Operation):
    """An operation whose gradient is one routine on arrays, on the route that forward took.

    Higher orders and forward mode come from the same mathematics in differentiable operations: define `composed` and
    retain every input, or define `composed_gradient`. Both gradient methods get the retained inputs and outputs in the
    order retained, and None for an output that has no gradient. They return one entry for each input, which may be
    None where it is not in `wanted`.
    """

    def compute_gradient(self, wanted: Indexes, inputs: Arrays, outputs: Arrays, gys: Arrays) -> Arrays:
        raise NotImplementedError

    def composed(self, *inputs: Any) -> Any:
        """The output, or a tuple of them, with no side effect."""
        raise NotImplementedError

    def composed_gradient(self, wanted: Indexes, inputs: Gradients, outputs: Gradients, gys: Gradients) -> Gradients:
        # Copies give partial derivatives even where a gradient depends on an input.
        copies = Identity().apply(inputs)
        ys = self.composed(*copies)
        return _vjp(ys if isinstance(ys, tuple) else (ys,), copies, gys, True)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        if arrays_suffice():
            return FusedOperation._backward_on_arrays(self, target_input_indexes, grad_outputs)
        node = _FusedGradient(self.again(), target_input_indexes, [gy is not None for gy in grad_outputs])
        given = [gy for gy in grad_outputs if gy is not None]
        results = node.apply((*self.get_retained_inputs(), *self.get_retained_outputs(), *given))
        return [None if gradient.array is None else gradient for gradient in results]

    def _backward_on_arrays(self, indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        gys = []
        for gy in grad_outputs:
            gys.append(None if gy is None else gy._data[0])
        arrays = self.compute_gradient(indexes, self._retained_inputs, self._retained_outputs, gys)
        gradients = []
        for i in indexes:
            gradients.append(None if arrays[i] is None else wrap(arrays[i]))
        return gradients


class _FusedGradient(Operation):
    def __init__(self, original: FusedOperation, wanted: Indexes, given: list[bool]) -> None:
        self._original, self._original_wanted, self._given = original, wanted, given
        self._route, self.name = original._route, f"{original.name}_grad"

    def _gradients(self, method: Any, values: Sequence[Any]) -> tuple[Any, ...]:
        inputs = len(self._original._input_indexes_to_retain or ())
        retained = inputs + len(self._original._output_indexes_to_retain or ())
        gys = iter(values[retained:])
        gradients = method(
            self._original_wanted,
            values[:inputs],
            values[inputs:retained],
            [next(gys) if g else None for g in self._given],
        )
        return tuple(gradients[i] for i in self._original_wanted)

    def compute(self, *arrays: Array) -> tuple[Array, ...]:
        self.retain_inputs(range(len(arrays)))
        return self._gradients(self._original.compute_gradient, arrays)

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        keep_graph = config.enable_backprop
        with force_backprop_mode():
            copies = Identity().apply(self.get_retained_inputs())
            gradients = self._gradients(self._original.composed_gradient, copies)
        return _vjp(gradients, [copies[i] for i in target_input_indexes], grad_outputs, keep_graph)


def _vjp(outputs: Gradients, inputs: Sequence[Variable], grad_outputs: Gradients, keep_graph: bool) -> Gradients:
    pairs = [(y, gy) for y, gy in zip(outputs, grad_outputs) if y is not None and gy is not None]
    return grad([y for y, _ in pairs], list(inputs), [gy for _, gy in pairs], enable_double_backprop=keep_graph)


class Identity(Operation):
    """New Variables, at new places in the graph, that hold the inputs' arrays."""

    name = "identity"
    _lowered_by_autocast = ()

    def compute(self, *arrays: Array) -> tuple[Array, ...]:
        return arrays

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        return grad_outputs

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return tangents


class Cast(LinearOperation):
    """A change of dtype. It lives here because `autocast` inserts it."""

    name = "cast"
    _lowered_by_autocast = ()

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype

    def compute(self, x: Array) -> Array:
        return array_ops.cast(x, self.dtype)

    def compute_adjoint(self, gy: Array) -> Array:
        return array_ops.cast(gy, self.x_dtype)

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        return super().jvp(inputs, outputs, tangents) if is_floating(self.dtype) else [None]
