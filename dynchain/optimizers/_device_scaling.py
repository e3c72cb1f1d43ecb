"""Dynamic loss scaling in a compiled step.

The scale, the search for an overflow and the skipping of the update are all on the device, so the step can be a graph.
The host reads the outcome once the step is done, and keeps the books as it does eagerly.
"""

from collections.abc import Sequence
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.batching import device_number, totals
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.cuda.runtime.kernel import routes_as_a_graph
from dynchain.backends.devices import CPU
from dynchain.backends.formulas import formula
from dynchain.core.parameter import Parameter
from dynchain.core.thread_state import state
from dynchain.core.variable import Variable, wrap
from dynchain.optimizers._formula_rule import can_be_queued
from dynchain.optimizers._parameters import is_trained
from dynchain.utils._dtypes import float32


@formula
def zero_if_finite(x: Any, zero: Any) -> Any:
    return x * zero


@formula
def _unscaled(gradient: Any, scale: Any) -> Any:
    return gradient * (1 / scale)


def _trained(params: Sequence[Parameter]) -> list[Parameter]:
    return [param for param in params if param.array is not None and is_trained(param)]


def _of_other_optimizers(loss: Variable, params: Sequence[Parameter]) -> list[Parameter]:
    """Those that backward reaches too. Their updates cannot be told a scale that is on the device."""
    pending, seen = [loss.node], {loss.node}
    while pending:
        if (function := pending.pop()._creator_node) is not None:
            pending += (new := set(function.inputs or ()) - seen)
            seen |= new
    own, leaves = set(map(id, params)), [node._variable() for node in seen]
    return [x for x in leaves if isinstance(x, Parameter) and x.update_rule is not None and id(x) not in own]


def try_update(optimizer: Any, loss: Variable, params: Sequence[Parameter]) -> bool:
    """Backward and update, on gradients that have been cleared; or False, with nothing done.

    Half-precision gradients have to stay scaled, and users' rules cannot be skipped on the device.
    """
    if not (routes_as_a_graph() and loss.size == 1 and loss.dtype == float32 and on_gpu(loss.array)):
        return False
    trained, foreign = _trained(params), _trained(_of_other_optimizers(loss, params))
    fits = all(param.device == loss.device and param.dtype == float32 for param in trained + foreign)
    if suits := fits and loss._grad_var is None and bool(trained) and all(map(can_be_queued, trained)):
        _update(optimizer, loss, params, foreign)
    return suits


def _update(optimizer: Any, loss: Variable, params: Sequence[Parameter], foreign: list[Parameter]) -> None:
    if optimizer._scaling_cells is None or device_number(optimizer._scaling_cells) != device_number(loss.array):
        optimizer._scaling_cells = runtime.empty(2, float32)
    scale, check = optimizer._scaling_cells[0, ...], optimizer._scaling_cells[1, ...]
    rules: list[Any] = []

    def before() -> None:
        array_ops.fill(scale, optimizer._loss_scale)

    def after() -> bool:
        optimizer._overflowed = bool(CPU.send(check) != 0)
        if optimizer._overflowed:
            for rule in rules:
                rule.t -= 1
            optimizer._note_overflow("a gradient", optimizer.t - 1)
        optimizer.update_loss_scale()
        return optimizer._overflowed

    is_deferred = state.tape is not None and state.tape.add_bookkeeping(optimizer, before, after)
    if state.tape is None:
        before()
    loss._grad_var = wrap(array_ops.copy(scale).reshape(loss.shape), False)
    others = [(param, param._grad_var) for param in foreign]
    loss.backward()
    trained = optimizer._ready_gradients(params)
    rules += [param.update_rule for param in _trained(trained)]
    reached = [param for param in params if param._grad_var is not None]
    reached += [param for param, earlier in others if param._grad_var is not earlier]
    _unscaled.update_many([(param.grad,) for param in reached], (scale,), (0,))
    gradients = [param.grad for param in trained if param._grad_var is not None]
    array_ops.copy_into(check, totals(zero_if_finite, gradients, [0.0] * len(gradients))[0])
    marks = [param._last_update for param in trained]
    optimizer._update_between_hooks(trained, check)
    if not is_deferred and after():
        for param, mark in zip(trained, marks):
            param._last_update = mark
        if state.tape is not None:
            state.tape.skipped_an_update = True
