"""One application of a differentiable function, and its place in the graph."""

from __future__ import annotations

import copy
import itertools
import operator
import traceback
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy
from numpy import ndarray

from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.devices import get_device_from_array, is_array
from dynchain.backends.ops.routes import recorder
from dynchain.configuration import config
from dynchain.core.clock import clock
from dynchain.core.function_hook import FunctionHook
from dynchain.core.ordering import numbering
from dynchain.core.thread_state import state
from dynchain.core.variable import Input, Variable, as_variable, wrap
from dynchain.core.variable_node import VariableNode, output_node
from dynchain.utils._dtypes import Array, float32, is_floating
from dynchain.utils.type_check import check_node

Indexes = tuple[int, ...]
Gradients = Sequence[Any]
"""A Variable, or None for zero, for each input or output."""
_gpu_of = operator.attrgetter("data.device_id")
_blank = object.__new__


class FunctionNode:
    """Base of differentiable functions. An instance is applied by `apply`.

    Define `forward` (or `forward_cpu` and `forward_gpu`) on a tuple of C-contiguous arrays, and `backward` on
    Variables. `jvp` is optional.
    """

    inputs: Any = None
    """The inputs' `VariableNode`s."""
    outputs: Any = None
    """Weak references to the outputs' `VariableNode`s."""
    rank = 0
    stack: Any = None
    is_elementwise = False
    lazy_grad_sum = False

    _lowered_by_autocast: Sequence[int] | None = None
    """The inputs that `autocast` takes down from float32. With None, inputs of mixed precision all become float32."""
    _wanted: Indexes = ()
    """The inputs that backward will be asked about. Known before forward runs."""
    _gradient_kinds = "biufcV"
    _is_built_in = False
    _hides_a_graph = False
    """Whether it stands for a graph that is gone, which may have led anywhere. Its backward raises."""
    _place: Any = None
    """The basic index by which the output is a part of the input, if it is. Such a node has `order` too."""
    _route: Any = None
    _recorded_at = 0
    _serial = 0
    """Its number among the functions that its thread has added to graphs."""
    _gpu: int | None = None
    _local_function_hooks: dict[str, FunctionHook] | None = None
    _input_indexes_to_retain: Any = None
    _output_indexes_to_retain: Any = None
    _retained_inputs: tuple[Array, ...] = ()
    _retained_outputs: tuple[Array, ...] = ()

    @property
    def label(self) -> str:
        """The node's name in errors and drawings."""
        return type(self).__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise RuntimeError(f"{self.label} is a FunctionNode, which is run as `outputs = node.apply((x, ...))`")

    def apply(self, inputs: Iterable[Input]) -> tuple[Variable, ...]:
        """Compute the outputs from Variables or arrays, and add the node to the graph."""
        if self.outputs is not None:
            self._move_application_to_a_copy()
        if self._lowered_by_autocast != () and config.autocast is not None:
            inputs = self._under_autocast(inputs)
        # This runs for every operation, so it is written in plain loops: a comprehension costs a call.
        variables = []
        arrays: list[Array] = []
        wanted = []
        requires_grad, on_host = False, True
        for x in inputs:
            if not isinstance(x, Variable):
                x = self._as_input(x)
            array = x._data[0]
            if x._requires_grad:
                requires_grad = True
                if array is not None and array.dtype.kind in self._gradient_kinds:
                    wanted.append(len(arrays))
            if type(array) is not ndarray:
                on_host = False
            variables.append(x)
            arrays.append(array)
        in_data = tuple(arrays)
        own = state.__dict__  # With the next line, this is `is_observed` without its call.
        observed = own["function_hooks"] or own["tangent_levels"] or own["interceptor"] or recorder.logs or config.debug
        observed = True if observed else self._local_function_hooks
        records_graph = config.enable_backprop
        if records_graph or (observed and state.tangent_levels):
            self._wanted = tuple(wanted)
        if observed and state.interceptor and (taken := state.interceptor.apply(self, variables)) is not None:
            return taken

        gpu = self._gpu = None if on_host else self._find_gpu(in_data)
        if gpu is None or gpu == runtime.device_id():
            out_data = self._run_observed(in_data) if observed else self._run(in_data)
        else:
            with runtime.using_device(gpu):
                out_data = self._run_observed(in_data) if observed else self._run(in_data)
        if len(out_data) == 1:
            y = _blank(Variable)  # This is `wrap`, without its call.
            y._data, y._requires_grad = [out_data[0]], requires_grad
            outputs: tuple[Variable, ...] = (y,)
        else:
            outputs = tuple(map(wrap, out_data, itertools.repeat(requires_grad)))

        if own["tape"] is not None:
            state.tape.add(self, variables, in_data)
        if records_graph or self._wanted:
            self._connect(variables, outputs, in_data, out_data, records_graph)
        if observed:
            for level in state.tangent_levels:
                level.propagate(self, variables, outputs)
        return outputs

    def _move_application_to_a_copy(self) -> None:
        """Leave the earlier application, with what its forward stored, to a copy, so that its graph stays right."""
        twin = copy.copy(self)
        for reference in self.outputs:
            if (node := reference()) is not None and node._creator_node is self:
                node._creator_node = twin
        self._drop_application()

    def _drop_application(self) -> None:
        self.inputs = self.outputs = None
        self._wanted = self._retained_inputs = self._retained_outputs = ()
        self._recorded_at = 0

    def _under_autocast(self, inputs: Iterable[Input]) -> Iterable[Input]:
        """Users' nodes know nothing of half precision, so they get float32."""
        return [as_variable(x).astype(float32) if config.autocast == dtype_of(x) else x for x in inputs]

    def _as_input(self, x: Any) -> Variable:
        if is_array(x) or (x is None and not self._is_built_in):
            return wrap(x, False)
        raise TypeError(f"{self.label}: inputs must be Variables, or NumPy or CuPy arrays, got {type(x).__name__}")

    def _find_gpu(self, arrays: tuple[Array, ...]) -> int | None:
        try:
            (gpu,) = {*map(_gpu_of, arrays)}
            return gpu
        except (AttributeError, ValueError):  # Not all are on one GPU.
            places = set()
        for array in arrays:
            if array is not None:
                places.add(None if isinstance(array, numpy.ndarray) else array.data.device_id)
            elif self._is_built_in:
                raise ValueError(f"{self.label}: an input has no array; is a parameter uninitialised?")
        if len(places) > 1:
            devices = ", ".join(str(get_device_from_array(x)) for x in arrays if x is not None)
            raise TypeError(f"{self.label}: the inputs must be on one device, got {devices}")
        return places.pop() if places else None

    def _run(self, in_data: tuple[Array, ...]) -> tuple[Array, ...]:
        if config.type_check and type(self).check_type_forward is not FunctionNode.check_type_forward:
            check_node(self.label, self.check_type_forward, in_data)
        outputs = self.forward(tuple([None if x is None else array_ops.dense(x) for x in in_data]))
        if not isinstance(outputs, tuple):
            raise TypeError(f"{self.label}: forward must return a tuple of arrays, got {type(outputs).__name__}")
        outputs = tuple([numpy.asarray(y) if isinstance(y, numpy.generic) else y for y in outputs])
        for y in outputs:
            if y is not None and not is_array(y):
                raise TypeError(f"{self.label}: forward must return NumPy or CuPy arrays, got {type(y).__name__}")
        return outputs

    def _run_observed(self, in_data: tuple[Array, ...]) -> tuple[Array, ...]:
        if config.debug:
            self.stack = traceback.extract_stack()
        hooks = self._hooks()
        for hook in hooks:
            hook.forward_preprocess(self, in_data)
        out_data = self._run(in_data)
        if recorder.logs and in_data:
            recorder.record(self.label, self._route, in_data[0])
        for hook in hooks:
            hook.forward_postprocess(self, in_data)
        if config.debug and has_nan(out_data):
            raise RuntimeError(f"NaN is detected on forward computation of {self.label}")
        return out_data

    def _hooks(self) -> list[FunctionHook]:
        return list((state.function_hooks | (self._local_function_hooks or {})).values())

    def _connect(
        self, inputs: list[Variable], outputs: tuple[Variable, ...], in_data: tuple, out_data: tuple, as_creator: bool
    ) -> None:
        nodes = []
        rank = 0
        for x in inputs:
            node = x._node or x.node
            nodes.append(node)
            if node._rank > rank:
                rank = node._rank
        self.inputs, self.rank, self._recorded_at = tuple(nodes), rank, clock.now
        self._serial = next(numbering.serials)
        if len(outputs) == 1 and as_creator and (array := (y := outputs[0])._data[0]) is not None:
            y._node = node = _blank(VariableNode)  # This is `output_node`, without its call.
            node._variable, node._creator_node, node._rank = weakref.ref(y), self, rank + 1
            node.data, node._requires_grad, node._last_seen = None, y._requires_grad, (array.shape, array.dtype)
            self.outputs = (weakref.ref(node),)
        else:
            creator, rank = (self, rank + 1) if as_creator else (None, 0)
            for y in outputs:
                y._node = output_node(y, creator, rank)
            self.outputs = tuple([weakref.ref(y.node) for y in outputs])
        # The node keeps its own references, so that rebinding a Variable's array cannot change a gradient.
        if indexes := self._input_indexes_to_retain:
            retained = []
            for i in indexes:
                nodes[i].data = array = in_data[i]
                retained.append(array)
            self._retained_inputs = tuple(retained)
        if indexes := self._output_indexes_to_retain:
            retained = []
            for j in indexes:
                self.outputs[j]().data = array = out_data[j]
                retained.append(array)
            self._retained_outputs = tuple(retained)

    def check_type_forward(self, in_types: Any) -> None:
        """Override to check the inputs' shapes and dtypes with `utils.type_check.expect`."""

    def check_layout_forward(self, inputs: Sequence[Variable]) -> None:
        """There is one layout, so there is nothing to check."""

    @property
    def input_layouts(self) -> tuple[None, ...]:
        return (None,) * len(self.inputs or ())

    @property
    def output_layouts(self) -> tuple[None, ...]:
        return (None,) * len(self.outputs or ())

    def forward(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        """The output arrays. By default this calls `forward_cpu` or `forward_gpu`."""
        return self.forward_gpu(inputs) if any_on_gpu(inputs) else self.forward_cpu(inputs)

    def forward_cpu(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        raise NotImplementedError(f"{self.label} defines neither forward nor forward_cpu")

    def forward_gpu(self, inputs: tuple[Array, ...]) -> tuple[Array, ...]:
        raise NotImplementedError(f"{self.label} defines neither forward nor forward_gpu")

    def retain_inputs(self, indexes: Iterable[int]) -> None:
        """Call in forward: keep these inputs for `get_retained_inputs`."""
        self._input_indexes_to_retain = tuple(indexes)

    def retain_outputs(self, indexes: Iterable[int]) -> None:
        """Call in forward: keep these outputs for `get_retained_outputs`."""
        self._output_indexes_to_retain = tuple(indexes)

    def get_retained_inputs(self) -> tuple[Any, ...]:
        """The retained inputs as Variables, in the order given to `retain_inputs`."""
        pairs = zip(self._input_indexes_to_retain or (), self._retained_inputs)
        return tuple([None if array is None else self.inputs[i]._holding(array) for i, array in pairs])

    def get_retained_outputs(self) -> tuple[Any, ...]:
        """The retained outputs as Variables, in the order given to `retain_outputs`."""
        pairs = zip(self._output_indexes_to_retain or (), self._retained_outputs)
        return tuple([None if array is None else self._output(j % len(self.outputs), array) for j, array in pairs])

    def _output(self, index: int, array: Array) -> Variable:
        if (node := self.outputs[index]()) is not None:
            return node._holding(array)
        # Nothing used this output, so its node is gone. A second derivative may yet flow through it.
        y = wrap(array)
        y.node._creator_node, y.node._rank = self, self.rank + 1
        self.outputs = (*self.outputs[:index], weakref.ref(y.node), *self.outputs[index + 1 :])
        return y

    @property
    def output_data(self) -> tuple[Array, ...]:
        """The output arrays, with None for those not retained."""
        if not self._output_indexes_to_retain:
            raise RuntimeError(f"{self.label} did not call retain_outputs in forward")
        retained = dict(zip(self._output_indexes_to_retain, self._retained_outputs))
        return tuple(retained.get(j) for j in range(len(self.outputs)))

    def backward(self, target_input_indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        """The gradients of the inputs asked for, or of all inputs, as Variables. None stands for zero both ways."""
        return (None,) * len(target_input_indexes)

    def _backward_on_arrays(self, indexes: Indexes, grad_outputs: Gradients) -> Gradients:
        """`backward` of a built-in node where `arrays_suffice()` is known, which a subclass may make quicker."""
        return self.backward(indexes, grad_outputs)

    def _add_to_sums(self, table: dict[VariableNode, Any], take: Callable[[VariableNode], Any]) -> Indexes | None:
        """Under `cudnn_deterministic`, a node that stands for many may do their whole part of a plain backward.

        It then gives the numbers of the inputs whose entries in `table` it has changed.
        """
        return None

    def backward_accumulate(
        self, target_input_indexes: Indexes, grad_outputs: Gradients, grad_inputs: Gradients
    ) -> Gradients:
        """`backward` plus the gradients `grad_inputs` that the inputs have so far. Override it to fuse the two."""
        gradients = self._select(self.backward(target_input_indexes, grad_outputs), target_input_indexes)
        return tuple(b if a is None else a if b is None else a + b for a, b in zip(gradients, grad_inputs))

    def _select(self, gradients: Gradients, indexes: Indexes) -> Gradients:
        """What `backward` returned, as one gradient for each of `indexes`."""
        if isinstance(gradients, Variable) or gradients is None:
            raise TypeError(f"{self.label}: backward must return a tuple, got {type(gradients).__name__}")
        gradients = tuple(gradients)
        if len(gradients) == len(indexes):
            return gradients
        if len(gradients) == len(self.inputs):
            return [gradients[i] for i in indexes]
        raise ValueError(
            f"{self.label}: backward returned {len(gradients)} gradients; "
            f"expected {len(indexes)} (those asked for) or {len(self.inputs)} (all inputs)"
        )

    def jvp(self, inputs: Sequence[Variable], outputs: Sequence[Variable], tangents: Gradients) -> Gradients:
        """Forward mode: the outputs' tangents from the inputs'. None stands for zero both ways.

        `NotImplemented`, the default, has them derived from `backward`, which must then be written in differentiable
        operations.
        """
        return NotImplemented

    def unchain(self) -> None:
        """Take the node out of the graph."""
        for reference in self.outputs or ():
            if (node := reference()) is not None:
                node.unchain()
        self.inputs = self.outputs = None
        self._retained_inputs = self._retained_outputs = ()

    def _unchain_behind(self, output: VariableNode) -> Sequence[VariableNode]:
        """One step of `unchain_backward`, which has come by `output`. Gives the nodes to go on from."""
        inputs = self.inputs
        self.unchain()
        return inputs

    @property
    def local_function_hooks(self) -> dict[str, FunctionHook]:
        """The hooks attached to this node, by name."""
        if self._local_function_hooks is None:
            self._local_function_hooks = {}
        return self._local_function_hooks

    def add_hook(self, hook: FunctionHook, name: str | None = None) -> None:
        """Attach `hook` to this node under `name`, by default its own."""
        if not isinstance(hook, FunctionHook):
            raise TypeError(f"add_hook: hook must be a FunctionHook, got {hook!r}")
        name = hook.name if name is None else name
        if name in self.local_function_hooks:
            raise KeyError(f"add_hook: {self.label} already has a hook named {name!r}")
        self.local_function_hooks[name] = hook
        hook.added(self)

    def delete_hook(self, name: str) -> None:
        if name not in self.local_function_hooks:
            raise KeyError(f"delete_hook: {self.label} has no hook named {name!r}")
        self.local_function_hooks.pop(name).deleted(self)


def dtype_of(x: Any) -> Any:
    """None for what is no array or Variable, which `apply` then refuses in its own words."""
    return getattr(x, "dtype", None)


def any_on_gpu(arrays: Iterable[Array]) -> bool:
    return any(x is not None and not isinstance(x, numpy.ndarray) for x in arrays)


def has_nan(arrays: Iterable[Array]) -> bool:
    return any(x is not None and is_floating(x.dtype) and bool((x != x).any()) for x in arrays)
