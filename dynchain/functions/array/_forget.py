"""Trading time for memory: a part of the graph that is dropped after forward, and computed again in backward."""

import contextlib
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any

from dynchain.backends import fault_checks
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, unavailable_reason
from dynchain.backends.devices import get_device_from_array
from dynchain.backends.random_replay import RandomMark
from dynchain.configuration import config, global_config, using_config
from dynchain.core.backward_pass import Table, add_gradient, pop_gradient, walk
from dynchain.core.function_hook import FunctionHook
from dynchain.core.function_node import FunctionNode, Gradients, Indexes
from dynchain.core.operation import Identity, Operation
from dynchain.core.parameter import Parameter
from dynchain.core.thread_state import state
from dynchain.core.variable import Input, Variable, as_variable
from dynchain.core.variable_node import VariableNode
from dynchain.functions._bound_names import BoundNames
from dynchain.functions._first_run import FirstRun
from dynchain.utils._dtypes import Array, is_floating, is_half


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


def _sources(outputs: Sequence[Variable], is_outside: Callable[[VariableNode], bool]) -> dict[VariableNode, None]:
    """The leaves, and the nodes from outside, that `outputs` depend on."""
    found: dict[VariableNode, None] = {}
    pending, seen = [y.node for y in outputs], set()
    while pending:
        node = pending.pop()
        function = node.creator_node
        if function is None or is_outside(node):
            found[node] = None
        elif function not in seen:
            seen.add(function)
            pending += [function.inputs[i] for i in function._wanted]
    return found


class _Forget(Operation):
    """Its inputs are the arguments, then the other Variables that `func` reads, then the outputs' arrays."""

    name = "forget"
    _lowered_by_autocast = ()

    def __init__(self, func: Callable[..., Any], arguments: int, outputs: int, *earlier: Any) -> None:
        self.func, self.n_arguments, self.n_outputs, self.earlier = func, arguments, outputs, earlier
        self.settings = vars(global_config) | vars(config) | {"in_recomputing": True}

    def compute(self, *arrays: Array) -> tuple[Array, ...]:
        self.retain_inputs(range(self.n_arguments))
        outputs = arrays[len(arrays) - self.n_outputs :]
        self._samples = [fault_checks.sample(y) if y.size and is_floating(y.dtype) else None for y in outputs]
        return outputs

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        with contextlib.ExitStack() as stack:
            for name, value in self.settings.items():
                stack.enter_context(using_config(name, value))
            for each in self.earlier:
                stack.enter_context(each.replay())
            arguments = _copies(self.get_retained_inputs())
            outputs = _outputs(self.func(*arguments))
        sources = [*[x.node for x in arguments], *self.inputs[self.n_arguments :]]
        ends = set(sources)
        self._require_read(_sources(outputs, ends.__contains__))
        table: Table = {}
        is_comparable = not self._reads_updated_parameters()
        for y, gy, sample in zip(outputs, grad_outputs, self._samples, strict=True):
            if gy is not None:
                if (y.shape, y.dtype) != (gy.shape, gy.dtype):
                    raise RuntimeError(f"forget: func first returned {gy.label}, and now {y.label}")
                if sample is not None and is_comparable:
                    is_coarse = is_half(y.dtype) or self.settings["autocast"] is not None or self.settings["allow_tf32"]
                    fault_checks.require_close(
                        "forget", sample, fault_checks.sample(y.array), 0.05 if is_coarse else 1e-4
                    )
                add_gradient(table, y.node, gy)
        walk(list(table), table, lambda node: None if node in ends else pop_gradient(table, node))
        return [pop_gradient(table, sources[i]) for i in target_input_indexes]

    def _reads_updated_parameters(self) -> bool:
        """As a generator's backward does, through a critic. Their own optimizer refuses the gradients."""
        variables = [node.get_variable_or_none() for node in self.inputs]
        return any(x is not None and x._last_update and x._last_update[0] > self._recorded_at for x in variables)

    def _require_read(self, read: Container[VariableNode]) -> None:
        for node in self.inputs[self.n_arguments : len(self.inputs) - self.n_outputs]:
            if node not in read and (node.creator_node or isinstance(node.get_variable_or_none(), Parameter)):
                raise RuntimeError(
                    f"forget: func first read {node.name or 'a Variable'} of shape {node.shape}, and now does not. "
                    "Has a name that it uses been bound to something else, such as a loop's variable?"
                )


def _copies(xs: Sequence[Variable]) -> list[Variable]:
    """New nodes, which tell an argument from the same Variable passed twice or read from outside."""
    return [Identity()(x) for x in xs]


def forget(func: Callable[..., Any], *xs: Input) -> Any:
    """`func(*xs)`, a Variable or a tuple of them, without keeping what `func` computes on the way.

    Backward calls `func` again, with the same settings and with `config.in_recomputing` set, and it must then compute
    the same. For that, its outer names, such as a loop's variable, and the settings in the dicts, lists and objects
    that they hold, have their first values again; random functions repeat their draws; and links start from the
    attributes and running statistics that they first had, and move on only once. Parameters and other Variables that
    `func` reads get their gradients as usual. If the second call still gives other values, as with `cupy.random`, that
    is an error, which a GPU raises at the next wait.
    """
    if not callable(func):
        raise TypeError(f"forget: func must be callable, got {type(func).__name__}")
    variables = [as_variable(x) for x in xs]
    if state.tangent_levels or state.interceptor or not config.enable_backprop:
        result = func(*variables)
        _outputs(result)
        return result
    with get_device_from_array(*[x.array for x in variables]).create_context():
        mark = RandomMark(any(on_gpu(x.array) for x in variables) or (not xs and unavailable_reason() is None))
    arguments, names = _copies(variables), BoundNames(func)
    with _Watcher() as watcher, FirstRun(names.note_contents) as first_run:
        result = func(*arguments)
    names.end_first_run()
    outputs = _outputs(result)
    if first_run.initialized_parameters:
        return result  # Initialisers drew numbers that a second call would not, so this once the graph is kept.
    given = {x.node for x in arguments}
    sources = [node for node in _sources(outputs, lambda n: n.creator_node not in watcher.applied) if node not in given]
    if any(node.creator_node and node.get_variable_or_none() is None for node in sources):
        return result  # It has let go of a Variable that it read, so a second call could not read that.
    others = [x for node in sources if (x := node.get_variable_or_none()) is not None and x.array is not None]
    node = _Forget(func, len(xs), len(outputs), mark, first_run, names)
    ys = node.apply([*variables, *others, *[y.array for y in outputs]])
    return ys if isinstance(result, tuple) else ys[0]
