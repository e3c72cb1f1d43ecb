"""How one parameter is updated."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.backends import array_ops, faults
from dynchain.backends.batching import device_number
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.devices import is_array
from dynchain.backends.formulas import formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import equal, where
from dynchain.core.parameter import Parameter
from dynchain.core.saved_state import is_loading, serialize_optional
from dynchain.core.serializer import Deserializer, undo_on_failure
from dynchain.core.thread_state import state
from dynchain.optimizers._history import Counting
from dynchain.optimizers._hooks import Hooks
from dynchain.optimizers._hyperparameter import Hyperparameter
from dynchain.optimizers._precision import in_full_precision
from dynchain.utils._dtypes import Array, float32, is_half


def skip_flag(array: Array) -> Array:
    """The number on the array's GPU that is not 0 between a bad index and its error. None on the CPU."""
    if not on_gpu(array):
        return None
    number = device_number(array)
    return faults.flags(runtime.device_id() if number < 0 else number).skip


@formula
def _unless_skipped(gradient: Any, skip: Any) -> Any:
    return where(equal(skip, 0), gradient, 0)


class UpdateRule(Counting):
    """Updates one parameter, and keeps its state. A subclass defines `init_state` and `update_core`, or the
    `update_core_cpu` and `update_core_gpu` pair.

    `hyperparam` inherits from the optimizer's, `t` counts the updates, and `enabled = False` stops them.
    """

    is_elementwise = False
    _made_for: Any = None
    """Stands for the `setup` that made this rule; None if the user did."""
    _joined_late = False
    _may_lack_state = False
    """Set while loading for an uninitialised parameter, whose rule counts updates without having any state."""

    def __init__(self, parent_hyperparam: Hyperparameter | None = None) -> None:
        self.enabled = True
        self.hyperparam: Any = Hyperparameter(parent_hyperparam)
        self.t = 0
        self._state: Any = None
        self._hooks = Hooks()
        self._use_fp32_update = True
        self._master: Array = None
        self._prepared_for: Array = None
        """The parameter's array that the state is known to fit."""

    @property
    def state(self) -> Any:
        """A dict of what the rule remembers between updates; None before the first."""
        return self._state

    def add_hook(self, hook: Any, name: str | None = None, timing: str = "auto") -> None:
        """Have `hook(rule, param)` called before ('pre') or after ('post') each update; 'auto' asks the hook."""
        self._hooks.add(hook, name, timing)

    def remove_hook(self, name: str) -> None:
        """Remove the hook named `name`."""
        self._hooks.remove(name)

    def use_fp32_update(self, flag: bool = True) -> None:
        """Choose whether a half-precision parameter is updated through a float32 master, where small steps add up."""
        self._use_fp32_update = flag
        self._prepared_for = None

    def _join_group(self, group: Hyperparameter) -> None:
        self.hyperparam._parent = group

    def init_state(self, param: Parameter) -> None:
        """Fill `self.state`. It is called before the first update."""

    def update(self, param: Parameter) -> None:
        """Update `param` from its gradient, between the hooks."""
        if not (self.enabled and param._requires_grad):
            return
        if state.tape is not None:
            state.tape.counters.append(self)
        if param.array is None:
            self.t += 1
            self.update_core(param)
            return
        with param.device.create_context(), in_full_precision([(param, self)]):
            self.t += 1
            self._prepare_master(param)
            self._prepare_state(param)
            if param._grad_var is not None:
                gradient = param.grad
                if param._loss_scale is not None:
                    array_ops.multiply(gradient, 1 / param._loss_scale, out=gradient)
                    param._loss_scale = None
                if (skip := skip_flag(gradient)) is not None:  # Users' code cannot be skipped, but can be spared NaN.
                    _unless_skipped(gradient, skip, out=gradient)
            self._call_hooks("pre", param)
            self.update_core(param)
            self._call_hooks("post", param)

    def update_core(self, param: Parameter) -> None:
        """The update itself. By default it picks one of the next two by device."""
        if param.xp is numpy:
            self.update_core_cpu(param)
        else:
            self.update_core_gpu(param)

    def update_core_cpu(self, param: Parameter) -> None:
        """The update of a parameter on the CPU."""
        raise NotImplementedError(f"{type(self).__name__} must define update_core or update_core_cpu")

    def update_core_gpu(self, param: Parameter) -> None:
        """The update of a parameter on a GPU."""
        raise NotImplementedError(f"{type(self).__name__} must define update_core or update_core_gpu")

    def _call_hooks(self, timing: str, param: Parameter) -> None:
        for hook in self._hooks.at(timing):
            hook(self, param)

    def _prepare_master(self, param: Parameter) -> None:
        if self._master is param.array:
            return
        if not (self._use_fp32_update and is_half(param.dtype)):
            self._master = None
        elif self._master is None or self._master.shape != param.shape:
            self._master = array_ops.cast(param.array, float32)
        else:
            self._master = array_ops.cast(param.device.send(self._master), float32)

    def _prepare_state(self, param: Parameter) -> None:
        if self._state is None:
            self._state = {}
            try:
                self.init_state(param)
            except BaseException:
                self._state = None
                raise
        if scope.overflow is not None:  # The first update comes while the activations fill the card.
            scope.overflow.lasting.append(self._replace_arrays)
        device = param.device
        for name, value in self._state.items():
            if is_array(value):
                value = device.send(value)
                is_narrow = self._master is not None and is_half(value.dtype)  # As in Chainer's files.
                self._state[name] = array_ops.cast(value, float32) if is_narrow else value

    def _replace_arrays(self, replacement: Callable[[Array], Array]) -> None:
        self._master = replacement(self._master)
        for name, value in self._state.items():
            self._state[name] = replacement(value)

    def _check_state(self, param: Parameter, path: str | None) -> None:
        """Raise if the state cannot belong to `param`. Only a rule that knows its state's shapes can tell."""

    def serialize(self, serializer: Any) -> None:
        """Save or load `t` and the state."""
        self.t = serializer("t", self.t)
        if isinstance(serializer, Deserializer):
            self._load_state(serializer)
        elif self._state is not None:
            for name, value in self._state.items():
                serializer(name, value)

    def _serialize_master(self, serializer: Any, key: str, param: Parameter) -> None:
        before = self._master
        if not (self._use_fp32_update and (param.array is None or is_half(param.dtype))):
            return
        if is_loading(serializer):
            undo_on_failure(serializer, lambda: setattr(self, "_master", before))
            self._master, self._prepared_for = serialize_optional(serializer, key, before), None
        elif before is not None:
            serializer(key, before)

    def _load_state(self, serializer: Deserializer) -> None:
        before = self._state
        undo_on_failure(serializer, lambda: setattr(self, "_state", before))
        self._prepared_for = None
        template = self._state_template() if before is None else before
        loaded = {}
        for name, value in template.items():
            try:
                loaded[name] = serializer(name, value)
            except KeyError:
                if loaded or (self.t and self.enabled and not self._may_lack_state):
                    raise
                self._state = None  # It was saved before its first update.
                return
        absent = before is None and (not loaded or any(loaded[n] is None for n in template if template[n] is None))
        self._state = None if absent else loaded

    def _state_template(self) -> dict[str, Any]:
        """The state's names, with None for each array: the parameter's shape may be unknown as yet."""
        trial = copy.copy(self)
        trial._state = {}
        trial.init_state(Parameter(numpy.zeros((1, 1), float32)))
        return {name: None if is_array(value) else value for name, value in trial._state.items()}
