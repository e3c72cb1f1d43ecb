"""Trading time for memory: a part of the graph that is dropped after forward, and computed again in backward."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from dynchain.backends._device import get_device_from_array
from dynchain.backends._random_replay import RandomMark
from dynchain.backends.cuda._runtime import on_gpu, unavailable_reason
from dynchain.configuration import config, global_config, using_config
from dynchain.core._backprop import Table, _add, _walk
from dynchain.core._function_hook import FunctionHook
from dynchain.core._function_node import FunctionNode, Gradients, Indexes
from dynchain.core._link_hook import LinkHook
from dynchain.core._operation import Identity, Operation
from dynchain.core._state import state
from dynchain.core._variable import Input, Variable, as_variable
from dynchain.core._variable_node import VariableNode
from dynchain.utils._dtypes import Array


def _outputs(result: Any) -> tuple[Variable, ...]:
    outputs = result if isinstance(result, tuple) else (result,)
    for y in outputs:
        if not isinstance(y, Variable):
            raise RuntimeError(f"forget: func must return a Variable or a tuple of them, got {type(y).__name__}")
    return outputs


class _Watcher(FunctionHook):
    """Notes the nodes that are applied inside its block."""

    def __init__(self) -> None:
        self.name = f"forget-{id(self)}"
        self.applied: weakref.WeakSet[FunctionNode] = weakref.WeakSet()

    def forward_preprocess(self, function: Any, in_data: Any) -> None:
        self.applied.add(function)

    def sources(self, outputs: Sequence[Variable]) -> list[VariableNode]:
        """The nodes from outside the block that `outputs` depend on."""
        found: dict[VariableNode, None] = {}
        pending, seen = [y.node for y in outputs], set()
        while pending:
            node = pending.pop()
            function = node.creator_node
            if function is None or function not in self.applied:
                found[node] = None
            elif function not in seen:
                seen.add(function)
                pending += [function.inputs[i] for i in function._wanted]
        return list(found)


class _LazyParameters(LinkHook):
    """Notes the parameters that have no array when their link is called inside its block."""

    def __init__(self) -> None:
        self.name = f"forget-{id(self)}"
        self.parameters: list[Variable] = []

    def forward_preprocess(self, args: Any) -> None:
        self.parameters += [parameter for parameter in args.link.params() if parameter.array is None]


class _Forget(Operation):
    """Its inputs are the arguments, then the other Variables that `func` reads, then the outputs' arrays."""

    name = "forget"
    lowered_by_autocast = ()

    def __init__(self, func: Callable[..., Any], arguments: int, outputs: int, mark: RandomMark) -> None:
        self.func, self.n_arguments, self.n_outputs, self.mark = func, arguments, outputs, mark
        self.settings = vars(global_config) | vars(config) | {"in_recomputing": True}

    def compute(self, *arrays: Array) -> tuple[Array, ...]:
        self.retain_inputs(range(self.n_arguments))
        return arrays[len(arrays) - self.n_outputs :]

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        with contextlib.ExitStack() as stack:
            for name, value in self.settings.items():
                stack.enter_context(using_config(name, value))
            stack.enter_context(self.mark.replay())
            arguments = _copies(self.get_retained_inputs())
            outputs = _outputs(self.func(*arguments))
        sources = [*[x.node for x in arguments], *self.inputs[self.n_arguments :]]
        ends = set(sources)
        table: Table = {}
        for y, gy in zip(outputs, grad_outputs, strict=True):
            if gy is not None:
                if (y.shape, y.dtype) != (gy.shape, gy.dtype):
                    raise RuntimeError(f"forget: func first returned {gy.label}, and now {y.label}")
                _add(table, y.node, gy)
        _walk(list(table), table, lambda node: None if node in ends else table.pop(node, None))
        return [table.get(sources[i]) for i in target_input_indexes]


def _copies(xs: Sequence[Variable]) -> list[Variable]:
    """New nodes, which tell an argument from the same Variable passed twice or read from outside."""
    return [Identity()(x) for x in xs]


def forget(func: Callable[..., Any], *xs: Input) -> Any:
    """`func(*xs)`, a Variable or a tuple of them, without keeping what `func` computes on the way.

    Backward calls `func` again, with the same settings and with `config.in_recomputing` set, and it must then compute
    the same. Random functions repeat their draws; `cupy.random` does not. Parameters and other Variables that `func`
    reads get their gradients as usual.
    """
    if not callable(func):
        raise TypeError(f"forget: func must be callable, got {type(func).__name__}")
    variables = [as_variable(x) for x in xs]
    if state.tangent_levels or not config.enable_backprop:
        result = func(*variables)
        _outputs(result)
        return result
    with get_device_from_array(*[x.array for x in variables]).create_context():
        mark = RandomMark(any(on_gpu(x.array) for x in variables) or (not xs and unavailable_reason() is None))
    arguments = _copies(variables)
    with _Watcher() as watcher, _LazyParameters() as lazy:
        result = func(*arguments)
    outputs = _outputs(result)
    if any(parameter.array is not None for parameter in lazy.parameters):
        return result  # Initialisers drew numbers that a second call would not, so this once the graph is kept.
    given = {x.node for x in arguments}
    others = [node.get_variable_or_none() for node in watcher.sources(outputs) if node not in given]
    others = [x for x in others if x is not None and x.array is not None]
    node = _Forget(func, len(xs), len(outputs), mark)
    ys = node.apply([*variables, *others, *[y.array for y in outputs]])
    return ys if isinstance(result, tuple) else ys[0]
