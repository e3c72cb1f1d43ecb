"""Reverse mode's public functions."""

import warnings
from collections.abc import Sequence
from typing import Any

from dynchain.core.backward_pass import (
    Claims,
    Table,
    accumulate,
    add_gradient,
    bring_to_one_scale,
    differentiating,
    filled_like,
    pop_gradient,
    prepare,
    repair_ranks,
    walk,
)
from dynchain.core.function_node import FunctionNode, Gradients, Indexes
from dynchain.core.variable import Variable, as_array, check_gradient
from dynchain.core.variable_node import VariableNode


def _require_sequences(operation: str, **arguments: Any) -> None:
    for name, value in arguments.items():
        if value is not None and not isinstance(value, tuple | list):
            raise TypeError(f"{operation}: {name} must be a tuple or a list, got {type(value).__name__}")


def _require_paired(operation: str, name: str, gradients: Gradients, variables: Sequence[Variable]) -> None:
    if len(gradients) != len(variables):
        raise ValueError(f"{operation}: {name} has {len(gradients)} entries for {len(variables)} Variables")
    for variable, gradient in zip(variables, gradients):
        if gradient is not None:
            check_gradient(variable.array, gradient.array if isinstance(gradient, Variable) else gradient)


def _as_gradient(gradient: Any) -> Variable:
    return gradient if isinstance(gradient, Variable) else Variable(gradient, requires_grad=False)


def _scaled(gradient: Any, loss_scale: float | None) -> Variable:
    return _as_gradient(gradient) if loss_scale is None else _as_gradient(gradient) * loss_scale


def backward(
    outputs: Sequence[Variable], grad_outputs: Gradients | None = None, *, enable_double_backprop: bool = False
) -> None:
    """Backward from several Variables at once, starting from `grad_outputs`, or else from the gradients they hold."""
    _require_sequences("backward", outputs=outputs, grad_outputs=grad_outputs)
    with differentiating(enable_double_backprop):
        if grad_outputs is not None:
            _require_paired("backward", "grad_outputs", grad_outputs, outputs)
            for y, gy in zip(outputs, grad_outputs):
                if gy is not None:
                    y._grad_var, y._loss_scale = y._added_to_grad(_as_gradient(gy), None), None
        if any(y._grad_var is None for y in outputs):
            warnings.warn("backward: an output has no gradient, and none is assumed", RuntimeWarning, stacklevel=2)
        accumulate(outputs, False, bring_to_one_scale(outputs, None))


def grad(
    outputs: Sequence[Variable],
    inputs: Sequence[Variable],
    grad_outputs: Gradients | None = None,
    grad_inputs: Gradients | None = None,
    set_grad: bool = False,
    retain_grad: bool = False,
    enable_double_backprop: bool = False,
    loss_scale: float | None = None,
) -> list[Any]:
    """The gradients of `outputs` with respect to `inputs`, as Variables; None for an input that they do not depend on.

    `grad_outputs` default to ones, and `grad_inputs` are added to the result. No `.grad` is read, and none is written
    unless `set_grad` (the inputs') or `retain_grad` (intermediate Variables') says so. `loss_scale` multiplies the
    results.
    """
    _require_sequences("grad", outputs=outputs, inputs=inputs, grad_outputs=grad_outputs, grad_inputs=grad_inputs)
    grad_outputs = [None] * len(outputs) if grad_outputs is None else grad_outputs
    grad_inputs = [None] * len(inputs) if grad_inputs is None else grad_inputs
    _require_paired("grad", "grad_outputs", grad_outputs, outputs)
    _require_paired("grad", "grad_inputs", grad_inputs, inputs)
    sought = {x.node for x in inputs}
    prepare([y.node for y in outputs], sought, not (retain_grad or enable_double_backprop))
    leading = _leading_to(sought, [y.node for y in outputs])
    table: Table = {}
    found: Table = {}
    outdated: dict[VariableNode, int] = {}
    given = [as_array(g) for g in (*grad_outputs, *grad_inputs) if g is not None] if set_grad or retain_grad else []
    claims = Claims(given)

    def take(node: VariableNode) -> Variable | None:
        gradient = pop_gradient(table, node)
        if retain_grad and (variable := node._variable()) is not None:
            variable._grad_var = gradient = None if gradient is None else claims.own(gradient)
            variable._loss_scale = loss_scale
        if gradient is not None and node in sought:
            found[node] = gradient
        return gradient

    def targets(function: FunctionNode) -> Indexes:
        return tuple([i for i in function._wanted if function.inputs[i] in leading])

    with differentiating(enable_double_backprop):
        for y, gy in zip(outputs, grad_outputs):
            add_gradient(table, y.node, filled_like(y, loss_scale or 1) if gy is None else _scaled(gy, loss_scale))
        walk(list(table), table, take, targets, outdated, None if retain_grad else sought)
        found |= {node: pop_gradient(table, node) for node in list(table)}
        for x, gx in zip(inputs, grad_inputs):
            if gx is not None:
                add_gradient(found, x.node, _scaled(gx, loss_scale))
        for x in inputs if set_grad else ():
            if (gx := found.get(x.node)) is not None and gx is not x._grad_var:
                gx = found[x.node] = claims.own(gx)
            x.grad_var = gx
            if gx is not None:
                x._loss_scale, gx._outdated_by = loss_scale, outdated.get(x.node)
    return [found.get(x.node) for x in inputs]


def _leading_to(sought: set[VariableNode], outputs: list[VariableNode]) -> set[VariableNode]:
    """The nodes behind `outputs` that are, or depend on, one of `sought`."""
    repair_ranks(outputs)
    lowest = min((node._rank for node in sought), default=0)
    behind: set[VariableNode] = set()
    functions: dict[int, FunctionNode] = {}
    pending = list(outputs)
    while pending:
        node = pending.pop()
        behind.add(node)
        function = node._creator_node
        if function is not None and function._hides_a_graph and lowest <= node._rank and sought != {node}:
            function.backward((), ())
        if function is not None and function.rank >= lowest and id(function) not in functions:
            functions[id(function)] = function
            pending += function.inputs
    leading = set(sought)
    for function in sorted(functions.values(), key=lambda function: function.rank):
        if not leading.isdisjoint(function.inputs):
            leading.update(node for reference in function.outputs if (node := reference()) in behind)
    return leading
