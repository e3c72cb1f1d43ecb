"""An array that remembers how it was computed."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

import numpy

from dynchain._out_of_scope import OtherDevices
from dynchain.backends import array_ops
from dynchain.backends.cuda._transfer import gpu
from dynchain.backends.devices import CPU, Device, copyto, get_device, get_device_from_array, is_array
from dynchain.core import gradient_sum
from dynchain.core.clock import BY_COPYING, clock
from dynchain.core.thread_state import state
from dynchain.core.variable_conversions import Convertible
from dynchain.core.variable_node import VariableNode
from dynchain.core.variable_text import facts_as_text, values_as_text
from dynchain.utils._checks import not_an_array
from dynchain.utils._dtypes import Array, Shape, float32

if TYPE_CHECKING:
    from dynchain.core.function_node import FunctionNode

Input: TypeAlias = Any
"""What an operation takes: a Variable, or a NumPy or CuPy array."""

_scaled_gradients_read: weakref.WeakValueDictionary[int, Variable] = weakref.WeakValueDictionary()
"""Gradients that were read while they had a loss scale, by the id of their array."""
_blank = object.__new__


class Variable(Convertible, OtherDevices):
    """A NumPy or CuPy array with its gradient and the graph that computed it.

    `dynchain.functions` adds the operators, indexing and NumPy's methods, which are differentiable.
    """

    __array_priority__ = 200  # Makes other libraries' `array + variable` call `__radd__`.
    __hash__ = None  # type: ignore[assignment]

    _node: VariableNode | None = None  # Made on first use: most gradients never need one.
    _name: str | None = None
    _grad_var: Variable | None = None
    """Beside a half-precision array, a sum of several backward passes is float32 until `_round_gradient`."""
    _loss_scale: float | None = None
    """What the gradient has been multiplied by."""
    _grad_starts_at_zero = False
    """Whether the gradient, which nothing has set or cleared yet, is made when it is first read."""
    _awaits_first_gradient = False
    _last_update: Sequence[int] | None = None
    """When the array was last changed, and by what: an optimizer's id, or `BY_COPYING`."""
    _empty_device: Device = CPU
    _stands_for_tied_parameter = False
    """Of a copy that `func.grad` or its kin made: a transform further in must keep the tie."""

    _label_count: Array = None
    """Of a mean over labels, under an Evaluator: how many were not ignored."""

    _is_borrowed = False
    """Of a gradient: its array belongs to a compiled step, whose next replay overwrites it."""
    _packed: tuple[Any, int] | None = None
    """Of a gradient: the `PackedGradients` that it was made in, and its offset there."""
    _outdated_by: int | None = None
    """Of a gradient: what changed the parameter between forward and backward, as in `_last_update`."""
    _last_read: tuple[int, float | None] = (-1, None)
    """Of a gradient: when it was read with a loss scale, and that scale."""

    def __init__(
        self,
        data: Array = None,
        *,
        name: str | None = None,
        grad: Array = None,
        requires_grad: bool = True,
        _grad_valid: bool = True,
        layout: None = None,
    ) -> None:
        if data is not None and not is_array(data):
            raise TypeError(f"Variable: data must be a NumPy or CuPy array, got {type(data).__name__}")
        _require_default_layout(layout)
        # A cell, which shallow copies share, so that they see a lazy parameter's array when it arrives.
        self._data = [data]
        self._requires_grad = requires_grad
        self._name = name
        if grad is not None:
            self.grad = grad

    if TYPE_CHECKING:

        def _operator(self, other: Any) -> Variable: ...
        def _method(self, *args: Any, **kwargs: Any) -> Variable: ...

        __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _operator
        __floordiv__ = __rfloordiv__ = __pow__ = __rpow__ = __matmul__ = __rmatmul__ = __getitem__ = _operator
        __lt__ = __le__ = __gt__ = __ge__ = __and__ = __rand__ = __or__ = __ror__ = __xor__ = __rxor__ = _operator
        __mod__ = __rmod__ = _operator
        __neg__ = __abs__ = __invert__ = astype = clip = detach = dot = _method
        flatten = ravel = repeat = reshape = squeeze = swapaxes = transpose = _method
        all = any = argmax = argmin = cumsum = max = mean = min = prod = std = sum = var = _method
        T: Variable
        mT: Variable

    def __pos__(self) -> Self:
        return self

    @property
    def array(self) -> Array:
        """The NumPy or CuPy array. Reading it leaves the graph behind."""
        return self._data[0]

    @array.setter
    def array(self, array: Array) -> None:
        if isinstance(array, numpy.generic):  # What NumPy's arithmetic makes of a 0-d array.
            array = numpy.asarray(array)
        self._data[0] = array
        if (node := self._node) is not None and array is not None:
            node._last_seen = array.shape, array.dtype
            node.data = None if node.data is None else array

    data = raw_array = array

    @property
    def shape(self) -> Shape:
        return self._data[0].shape

    @property
    def ndim(self) -> int:
        return self._data[0].ndim

    @property
    def size(self) -> int:
        """The number of elements."""
        return self._data[0].size

    @property
    def is_initialized(self) -> bool:
        """Whether there is an array. Links ask this of their weights, for which a hook may put any Variable."""
        return self._data[0] is not None

    @property
    def dtype(self) -> Any:
        return self._data[0].dtype

    def __len__(self) -> int:
        return len(self._data[0])

    @property
    def device(self) -> Device:
        array = self._data[0]
        return self._empty_device if array is None else get_device_from_array(array)

    @property
    def xp(self) -> Any:
        """`numpy` or `cupy`."""
        return self.device.xp

    @property
    def layout(self) -> None:
        """Always None: shapes are channels-first, and the memory order lives in the array's strides."""

    def as_layout(self, layout: None) -> Self:
        _require_default_layout(layout)
        return self

    @property
    def name(self) -> str | None:
        self._data[0]  # This is how a compiled step sees that a Variable matters to it.
        return self._name

    @name.setter
    def name(self, name: str | None) -> None:
        self._data[0]
        self._name = name
        if self._node is not None:
            self._node.name = name

    @property
    def requires_grad(self) -> bool:
        """Whether backward computes a gradient for this Variable. A Parameter for which it is False is frozen."""
        self._data[0]
        return self._requires_grad

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        self._data[0]
        self._requires_grad = bool(requires_grad)
        if self._node is not None:
            self._node._requires_grad = self._requires_grad
        if not requires_grad:
            self.cleargrad()

    @property
    def node(self) -> VariableNode:
        if self._node is None:
            self._node = VariableNode(self, self._name)
        return self._node

    @property
    def label(self) -> str:
        return self.node.label

    @property
    def rank(self) -> int:
        return self.node.rank

    @property
    def creator(self) -> Any:
        """The FunctionNode or Function that computed this Variable; None at a leaf."""
        return self.node.creator

    @creator.setter
    def creator(self, function: Any) -> None:
        self.node.creator = function

    @property
    def creator_node(self) -> FunctionNode | None:
        return self.node.creator_node

    @creator_node.setter
    def creator_node(self, node: FunctionNode | None) -> None:
        self.node.creator_node = node

    def set_creator(self, gen_func: Any) -> None:
        self.creator = gen_func

    def set_creator_node(self, fnode: FunctionNode) -> None:
        self.creator_node = fnode

    def retain_data(self) -> None:
        """Keep the array alive for as long as the graph is."""
        self.node.retain_data()

    def unchain(self) -> None:
        """Make this Variable a leaf, so that backward stops here."""
        self.node.unchain()

    def unchain_backward(self) -> None:
        """Cut every edge of the graph behind this Variable, freeing what it retained."""
        pending = [self.node]
        while pending:
            node = pending.pop()
            if (function := node._creator_node) is not None and function.inputs is not None:
                pending += function._unchain_behind(node)

    @property
    def grad_var(self) -> Variable | None:
        """The gradient as a Variable, which has a graph after a backward with `enable_double_backprop`."""
        if (gradient := self._grad_var) is not None:
            array = gradient._data[0]  # Always read, so that a compiled step sees that this gradient matters.
            if not self._round_gradient(is_read=True) and gradient._is_borrowed:
                with self.device.create_context():
                    self._grad_var = wrap(array_ops.copy(array))
            if self._loss_scale is not None:
                self._note_scaled_read()
        elif self._grad_starts_at_zero and self._requires_grad:
            self._fill_grad(0)
        return self._grad_var

    @grad_var.setter
    def grad_var(self, gradient: Variable | None) -> None:
        if gradient is None:
            self.cleargrad()
            return
        check_gradient(self._data[0], array := gradient.array)
        # A gradient keeps its loss scale when it is read and then assigned: to another Variable, or changed to this.
        own, source = self._grad_var, _scaled_gradients_read.get(id(array)) if _scaled_gradients_read else None
        if source is not None and source is not own and source._last_read[0] == clock.now:
            gradient, self._loss_scale = _copied(gradient), source._last_read[1]
        elif own is None or own._last_read[0] != clock.now:
            self._loss_scale = None
        if own is not None and own._data[0] is array:
            gradient._outdated_by = own._outdated_by
        self._grad_var = gradient
        if self._loss_scale is not None:
            self._note_scaled_read()

    def _round_gradient(self, is_read: bool = False) -> bool:
        """Give a float32 sum the array's dtype, if there is one."""
        if (array := self._data[0]) is None or array.itemsize != 2 or (total := self._grad_var) is None:
            return False
        if total._data[0] is None or total.dtype != float32:
            return False
        rounded = gradient_sum.rounded(total.array, array.dtype, total._is_borrowed, self if is_read else None)
        self._grad_var = gradient = wrap(rounded)
        if total._outdated_by is not None:
            gradient._outdated_by = total._outdated_by
        return True

    def _note_scaled_read(self) -> None:
        gradient: Any = self._grad_var
        gradient._last_read = clock.now, self._loss_scale
        _scaled_gradients_read[id(gradient._data[0])] = gradient

    @property
    def grad(self) -> Array:
        """The gradient's array, or None."""
        gradient = self.grad_var
        return None if gradient is None else gradient._data[0]

    @grad.setter
    def grad(self, gradient: Array) -> None:
        self.grad_var = None if gradient is None else Variable(gradient)

    def cleargrad(self) -> None:
        """Set the gradient to None."""
        self._grad_var = self._loss_scale = None
        self._grad_starts_at_zero = False

    def zerograd(self) -> None:
        """Fill the gradient with zeros. `cleargrad` is cheaper."""
        warnings.warn("Variable.zerograd is deprecated; use cleargrad", DeprecationWarning, stacklevel=2)
        if self._data[0] is None:
            self._grad_starts_at_zero = True
        elif self._requires_grad or self._grad_var is not None:
            self._fill_grad(0)

    def _fill_grad(self, value: float) -> None:
        if (array := self._data[0]) is None:
            return
        self._loss_scale = None
        with self.device.create_context():
            if self._grad_var is None or self._grad_var._is_borrowed:
                self._grad_var = wrap(array_ops.full(array, array.shape, value, array.dtype))
            else:
                self._grad_var.unchain()
                self._grad_var._outdated_by = None
                array_ops.fill(self.grad, value)

    def _added_to_grad(self, gradient: Variable, loss_scale: float | None) -> Variable:
        """`gradient` plus the one held, which is first brought to the same `loss_scale`."""
        if (held := self._grad_var) is None:
            return gradient
        factor = (loss_scale or 1) / (self._loss_scale or 1)
        if gradient.dtype.itemsize == 2 and self._sums_plainly(held, gradient):
            total = wrap(gradient_sum.added(held.array, gradient.array, factor))
        else:
            self._round_gradient()
            own: Any = self._grad_var
            total = (own if factor == 1 else own * factor) + gradient
        total._outdated_by = held._outdated_by or gradient._outdated_by
        return total

    def _sums_plainly(self, *gradients: Variable) -> bool:
        """Whether this is a leaf, and nothing differentiates its gradients."""
        nodes = [x._node for x in (self, *gradients) if x._node is not None]
        return not (state.tangent_levels or state.interceptor or any(node._creator_node is not None for node in nodes))

    def addgrad(self, var: Variable) -> None:
        """Add the gradient of `var`, which may be on another device, to this one's."""
        var._round_gradient()
        if (gradient := var._grad_var) is None:
            return
        if self.array is None:
            self._initialize_like(var)
        if gradient.device != self.device:
            gradient = wrap(self.device.send(gradient.array))
        elif self._grad_var is None:  # Hooks change gradients in place.
            gradient = _copied(gradient)
        check_gradient(self.array, gradient.array)
        self._grad_var, self._loss_scale = self._added_to_grad(gradient, var._loss_scale), var._loss_scale

    def copydata(self, var: Variable) -> None:
        """Copy in the values of `var`, which may be on another device. An uninitialised side is initialised first."""
        if var.array is None and self.array is None:
            return
        if var.array is None:
            var._initialize_like(self)
        elif self.array is None:
            self._initialize_like(var)
        copyto(self.array, var.array)
        self._last_update = clock.tick(), BY_COPYING

    def _initialize_like(self, other: Variable) -> None:
        self.array = self.device.send(numpy.zeros(other.shape, other.dtype))

    def backward(
        self, retain_grad: bool = False, enable_double_backprop: bool = False, loss_scale: float | None = None
    ) -> None:
        """Add this Variable's gradient with respect to each leaf to that leaf's `grad`.

        Unless the Variable has one element, set its `grad` first. `retain_grad` keeps the gradients of intermediate
        Variables; `enable_double_backprop` records a graph for the gradients; `loss_scale` multiplies them, until an
        update divides them again.
        """
        from dynchain.core.backward_pass import backward_from

        backward_from(self, retain_grad, enable_double_backprop, loss_scale)

    def to_device(self, device: Any) -> None:
        """Move the array and the gradient, in place, to anything that `get_device` takes."""
        self._empty_device = device = get_device(device)
        array = self.array
        moved = device.send(array)
        if moved is not array or array is None:
            self._data = [None]  # Shallow copies stay where they are.
            self.array = moved
        if self._grad_var is not None and not device.is_array_supported(gradient := self._grad_var.array):
            self._grad_var = wrap(device.send(gradient))

    def to_cpu(self) -> None:
        self.to_device(CPU)

    def to_gpu(self, device: Any = None) -> None:
        self.to_device(gpu(device))

    def item(self) -> Any:
        """The only element as a Python number. On a GPU this waits for it."""
        return CPU.send(self._data[0]).item()

    def _refuse(self, *other: object) -> NoReturn:
        raise TypeError("Variables cannot be compared with == or !=; use numpy.equal, or their .array")

    __eq__ = __ne__ = _refuse

    def __copy__(self) -> Self:
        self.array  # noqa: B018  (a compiled step must see that the array is used)
        twin = object.__new__(type(self))
        twin.__dict__.update(self.__dict__, _node=None, _grad_var=None if self._grad_var is None else self.grad_var)
        if self._last_update is not None:  # A compiled step changes its own in place.
            twin._last_update = tuple(self._last_update)
        return twin

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in _OF_THIS_PROCESS}

    def summary(self) -> str:
        return f"<variable {self._name}>" if self._name else f"<variable at {id(self):#x}>"

    def debug_print(self) -> str:
        """The device, shape, dtype and statistics of the array and the gradient, as text."""
        return facts_as_text(self.summary(), self.device, self.array, self.grad)

    def __repr__(self) -> str:
        return values_as_text(self._name, self.array, ", ")

    def __str__(self) -> str:
        return values_as_text(self._name, self.array, " ")


_OF_THIS_PROCESS = ("_node", "_last_update", "_outdated_by", "_last_read", "_awaits_first_gradient")


def _require_default_layout(layout: Any) -> None:
    if layout is not None:
        raise ValueError(f"layout must be None, got {layout!r}: dynchain keeps channels-last in an array's strides")


def _copied(gradient: Variable) -> Variable:
    with gradient.device.create_context():
        return wrap(array_ops.copy(gradient.array)) if gradient.creator_node is None else gradient * 1


def wrap(array: Array, requires_grad: bool = True) -> Variable:
    """`Variable(array)` without the checks."""
    variable = _blank(Variable)
    variable._data = [array]
    variable._requires_grad = requires_grad
    return variable


def check_gradient(array: Array, gradient: Array) -> None:
    if array is None or gradient is None:
        return
    if type(array) is not type(gradient) and isinstance(array, numpy.ndarray) != isinstance(gradient, numpy.ndarray):
        raise TypeError(f"Type of data and grad mismatch: grad is {type(gradient)}, data is {type(array)}")
    if gradient.dtype != array.dtype:
        raise TypeError(f"Dtype of data and grad mismatch: grad is {gradient.dtype}, data is {array.dtype}")
    if gradient.shape != array.shape:
        raise ValueError(f"Shape of data and grad mismatch: grad is {gradient.shape}, data is {array.shape}")


def as_variable(obj: Input) -> Variable:
    """A Variable as it is, and an array as a Variable that needs no gradient."""
    if isinstance(obj, Variable):
        return obj
    if is_array(obj) or obj is None:
        return wrap(obj, False)
    raise not_an_array(obj)


def as_array(obj: Input) -> Array:
    """A Variable's array; anything else as it is."""
    return obj._data[0] if isinstance(obj, Variable) else obj
