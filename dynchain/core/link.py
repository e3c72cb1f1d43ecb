"""The building block of models: parameters, persistent values, and a forward method."""

from __future__ import annotations

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy

from dynchain.backends import array_ops
from dynchain.backends.devices import copyto, get_device_from_array, is_array
from dynchain.configuration import get_dtype
from dynchain.core.clock import BY_COPYING, clock
from dynchain.core.device_resident import DeviceResident, DeviceResidentsVisitor
from dynchain.core.link_hook import ForwardPostprocessArgs, ForwardPreprocessArgs, LinkHook
from dynchain.core.loading_checks import PartialShape, comparing_tied_values, require_shape
from dynchain.core.parameter import Parameter
from dynchain.core.saved_state import is_loading
from dynchain.core.serializer import undo_on_failure
from dynchain.core.state_dict import UnmatchedKeys, load_state_dict, state_dict
from dynchain.core.thread_state import state
from dynchain.initializers._fixed import NaN, Zero
from dynchain.utils._checks import not_an_array, require_choice
from dynchain.utils._dtypes import Array, is_floating

COPY_MODES = ("init", "copy", "share")
subclass_observers: list[Callable[[type], None]] = []
"""Each is called with every subclass of `Link` that is defined from now on."""


class Link(DeviceResident):
    """A layer. Assign its Parameters inside `with self.init_scope():`, and define `forward`.

    Each keyword argument adds a parameter, given as a shape or as (shape, dtype).
    """

    _within_init_scope = False
    _local_link_hooks: dict[str, LinkHook] | None = None
    _calls_mixin = False
    _sequential_class: ClassVar[type]
    """`Sequential`, which is itself a link, and so is put here by its own module."""

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        # A base class listed after Link may supply `__call__` in place of `forward`.
        cls._calls_mixin = any("__call__" in vars(base) for base in cls.__mro__[cls.__mro__.index(Link) + 1 :])
        for observe in subclass_observers:
            observe(cls)

    def __init__(self, **params: Any) -> None:
        super().__init__()
        self._params: set[str] = set()
        self._persistent: set[str] = set()
        self.name: str | None = None
        for name, spec in params.items():
            with_dtype = isinstance(spec, tuple) and len(spec) == 2 and not isinstance(spec[1], int | numpy.integer)
            self.add_param(name, *(spec if with_dtype else (spec,)))

    @classmethod
    def from_params(cls, *args: Any, **kwargs: Any) -> Any:
        """Build the link around existing arrays or Variables. Only some links offer this."""
        raise NotImplementedError(f"{cls.__name__} does not implement from_params")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run `forward` between the hooks."""
        if state.link_hooks or self._local_link_hooks or self._calls_mixin:
            return self._call_with_hooks(args, kwargs)
        try:
            return self.forward(*args, **kwargs)
        except AttributeError as error:
            is_plain = isinstance(error.obj, list | tuple | int | float) and any(x is error.obj for x in args)
            if is_plain and error.name in ("shape", "ndim", "size", "dtype"):
                raise not_an_array(error.obj, f"{type(self).__name__}: the input") from error
            raise

    def _call_with_hooks(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        hooks = (state.link_hooks | (self._local_link_hooks or {})).values()
        call = ForwardPreprocessArgs(self, "forward", args, kwargs)
        started = []
        try:
            for hook in hooks:
                hook.forward_preprocess(call)
                started.append(hook)
            forward = super().__call__ if self._calls_mixin else self.forward  # type: ignore[misc]
            out = forward(*args, **kwargs)
        except BaseException:
            for hook in reversed(started):
                hook._forward_failed(call)
            raise
        result = ForwardPostprocessArgs(self, "forward", args, kwargs, out)
        for hook in hooks:
            hook.forward_postprocess(result)
        return out

    @property
    def local_link_hooks(self) -> dict[str, LinkHook]:
        """The hooks attached to this link, by name."""
        if self._local_link_hooks is None:
            self._local_link_hooks = {}
        return self._local_link_hooks

    def add_hook(self, hook: LinkHook, name: str | None = None) -> Self:
        """Attach `hook` under `name`, by default its own. Returns the link."""
        if not isinstance(hook, LinkHook):
            raise TypeError(f"add_hook: hook must be a LinkHook, got {hook!r}")
        name = hook.name if name is None else name
        if name in self.local_link_hooks:
            raise KeyError(f"add_hook: the link already has a hook named {name!r}")
        self.local_link_hooks[name] = hook
        try:
            hook.added(self)
        except BaseException:
            del self.local_link_hooks[name]
            raise
        return self

    def delete_hook(self, name: str) -> None:
        """Detach the hook named `name`."""
        if name not in self.local_link_hooks:
            raise KeyError(f"delete_hook: the link has no hook named {name!r}")
        self.local_link_hooks[name].deleted(self)
        del self.local_link_hooks[name]

    @property
    def within_init_scope(self) -> bool:
        """Whether assignments are being registered."""
        return self._within_init_scope

    @contextlib.contextmanager
    def init_scope(self) -> Iterator[None]:
        """Context manager in which an assigned Parameter (or, in a Chain, Link) becomes part of the model."""
        if "_params" not in self.__dict__:
            raise RuntimeError(f"{type(self).__name__}.__init__ must call super().__init__() before init_scope()")
        outer, self._within_init_scope = self._within_init_scope, True
        try:
            yield
        finally:
            self._within_init_scope = outer

    def __setattr__(self, name: str, value: Any) -> None:
        if self._within_init_scope:
            self._register(name, value)
        elif name == "requires_grad" and value is False and not hasattr(type(self), name):
            warnings.warn("Setting a link's requires_grad freezes nothing: call link.freeze()", stacklevel=2)
        super().__setattr__(name, value)

    def _register(self, name: str, value: Any) -> None:
        if isinstance(value, Parameter):
            value.name = name
            self._params.add(name)
            self._persistent.discard(name)
        else:
            self._params.discard(name)

    def __delattr__(self, name: str) -> None:
        self._params.discard(name)
        self._persistent.discard(name)
        super().__delattr__(name)

    def _require_unused(self, kind: str, name: str) -> None:
        if name in self.__dict__:
            raise AttributeError(f"cannot register the {kind} {name!r}: the attribute already exists")

    def add_param(self, name: str, shape: Any = None, dtype: Any = numpy.float32, initializer: Any = None) -> None:
        """Add a Parameter. Without an initializer it is NaN of `dtype`; without a shape it is left uninitialised."""
        self._require_unused("parameter", name)
        with self.init_scope():
            setattr(self, name, Parameter(NaN(dtype) if initializer is None else initializer, shape))

    def add_persistent(self, name: str, value: Any) -> None:
        """Add a value that is saved and moved with the link, but not trained."""
        self._require_unused("persistent value", name)
        self.__dict__[name] = value
        self.register_persistent(name)

    def register_persistent(self, name: str) -> None:
        """Make an existing attribute a persistent value."""
        if not hasattr(self, name):
            raise AttributeError(f"register_persistent: {type(self).__name__} has no attribute {name!r}")
        self._persistent.add(name)
        self._params.discard(name)

    def _named_children(self) -> Sequence[tuple[str, Link]]:
        """With this and the next two, a container gets all the methods that walk the tree."""
        return ()

    def _child_list(self) -> Sequence[Link]:
        """`_named_children` without the names, which every step would build several times."""
        return ()

    def _set_children(self, links: list[Link]) -> None:
        """Put `links` in the places of the children, in containers that no other link shares."""

    def _child(self, name: str) -> Link:
        raise KeyError(f"{type(self).__name__} has no child link named {name!r}")

    def children(self) -> Iterator[Link]:
        """The links directly inside this one."""
        return (child for _, child in self._named_children())

    def links(self, skipself: bool = False) -> Iterator[Link]:
        """This link and all links inside it."""
        if not skipself:
            yield self
        for _, child in self._named_children():
            yield from child.links()

    def namedlinks(self, skipself: bool = False) -> Iterator[tuple[str, Link]]:
        """(path, link) for this link, whose path is '/', and all links inside it."""
        if not skipself:
            yield "/", self
        for name, child in self._named_children():
            yield f"/{name}", child
            for path, link in child.namedlinks(True):
                yield f"/{name}{path}", link

    def params(self, include_uninit: bool = True) -> Iterator[Parameter]:
        """All parameters: the link's own in name order, then its children's. A tied one comes once."""
        found: list[Parameter] = []
        self._collect_params(found, include_uninit)
        distinct = dict(zip(map(id, found), found)).values()
        return iter(distinct if include_uninit else [param for param in distinct if param.array is not None])

    def _collect_params(self, found: list[Parameter], include_uninit: bool) -> None:
        # Every step walks the tree. Filling one list is several times quicker than nested generators, and unlike a
        # cache it cannot go stale under code that edits `__dict__`.
        for name in sorted(self._params):
            found.append(self.__dict__[name])
        for child in self._child_list():
            if type(child).params is Link.params:
                child._collect_params(found, include_uninit)
            else:
                found.extend(child.params(include_uninit))

    def namedparams(self, include_uninit: bool = True) -> Iterator[tuple[str, Parameter]]:
        """(path, parameter) in the order of `params`, with every name of a tied one. A path looks like '/block/0/W'."""
        for name in sorted(self._params):
            param = self.__dict__[name]
            if include_uninit or param.array is not None:
                yield f"/{name}", param
        for name, child in self._named_children():
            for path, param in child.namedparams(include_uninit):
                yield f"/{name}{path}", param

    def count_params(self) -> int:
        """The number of elements in all parameters, a shared array counting once. Uninitialised ones give a warning."""
        sizes = {}
        for path, param in self.namedparams():
            if param.array is None:
                warnings.warn(f"count_params: {path} is not initialised yet, and is not counted", stacklevel=2)
            else:
                sizes[id(param.array)] = param.size
        return sum(sizes.values())

    def cleargrads(self) -> None:
        """Drop every parameter's gradient. Gradients accumulate, so call this before each backward pass."""
        for param in self.params():
            param.cleargrad()

    def zerograds(self) -> None:
        """Fill every parameter's gradient with zeros. `cleargrads` is cheaper."""
        warnings.warn("Link.zerograds is deprecated; use cleargrads", DeprecationWarning, stacklevel=2)
        for param in self.params():
            param.zerograd()

    def addgrads(self, link: Link) -> None:
        """Add the gradients of `link`, which has the same structure and may be on another device."""
        pairs = {
            (id(own._data if own.array is None else own.array), id(other)): (own, other)
            for own, other in self._pair_params(link)
        }
        for own, other in pairs.values():  # Once each, however many names they have.
            if own.requires_grad:
                own.addgrad(other)

    def _pair_params(self, link: Link) -> Iterator[tuple[Parameter, Parameter]]:
        for name in sorted(self._params):
            yield self.__dict__[name], link.__dict__[name]
        for name, child in self._named_children():
            yield from child._pair_params(link._child(name))

    def copyparams(self, link: Link, copy_persistent: bool = True) -> None:
        """Copy in the values of `link`, which has the same structure and may be on another device."""
        for name in sorted(self._params):
            own, new = self.__dict__[name], link.__dict__[name]
            if own.array is None and new.array is not None:
                require_shape(type(self).__name__, name, new.shape, self._expected_shape(name))
            own.copydata(new)
        for name in sorted(self._persistent) if copy_persistent else ():
            own, new = self.__dict__[name], link.__dict__[name]
            if is_array(own) and is_array(new):
                copyto(own, new)
            else:
                setattr(self, name, self.device.send(new.copy()) if is_array(new) else copy.deepcopy(new))
        for name, child in self._named_children():
            child.copyparams(link._child(name), copy_persistent)

    def copy(self, mode: str = "share") -> Self:
        """A copy of the tree, with new Parameter objects.

        They hold the same arrays under 'share', copies under 'copy', and newly initialised arrays under 'init'.
        """
        require_choice("copy", "mode", mode, COPY_MODES)
        if mode == "share":
            return self._copy_sharing_arrays()
        twin = copy.deepcopy(self)
        if mode == "init":
            drawn: dict[int, tuple[Array, Array]] = {}
            for param in twin.params(include_uninit=False):
                if id(old := param.array) not in drawn:
                    param.initialize(param.shape)
                    drawn[id(old)] = old, param.array
                param.array, param._grad_var = drawn[id(old)][1], None
        return twin

    def _copy_sharing_arrays(self) -> Self:
        twin = copy.copy(self)
        twin._params, twin._persistent, twin.name = set(self._params), set(self._persistent), None
        if self._local_link_hooks is not None:
            twin._local_link_hooks = dict(self._local_link_hooks)
        for name in self._params:
            param = twin.__dict__[name] = copy.copy(self.__dict__[name])
            param.cleargrad()
        twin._set_children([child.copy("share") for _, child in self._named_children()])
        return twin

    def _copy_of_values(self) -> Self:
        """`copy('copy')` without the gradients, and without the rules and their state."""
        left_out = [each for p in self.params() for each in (p._grad_var, p.update_rule) if each is not None]
        return copy.deepcopy(self, dict.fromkeys(map(id, left_out)))

    def astype(self, dtype: Any) -> Self:
        """Cast, in place, the floating-point parameters, gradients, persistent values and states. Returns the link."""
        if not is_floating(dtype := get_dtype(dtype)):
            raise ValueError(f"astype: dtype must be a floating-point dtype, got {dtype}")
        done: dict[int, tuple[Array, Array]] = {}  # So that shared arrays stay shared.

        def cast(array: Any) -> Any:
            if not (is_array(array) and is_floating(array.dtype)):
                return array
            if id(array) not in done:
                with get_device_from_array(array).create_context():
                    done[id(array)] = array, array_ops.cast(array, dtype)
            return done[id(array)][1]

        for link in self.links():
            link._cast_own_values(dtype, cast)
        return self

    def _cast_own_values(self, dtype: numpy.dtype, cast: Callable[[Any], Any]) -> None:
        for name in self._params:
            self.__dict__[name]._cast(dtype, cast)
        for name in self._persistent:
            setattr(self, name, cast(getattr(self, name)))

    def state_dict(self, copy: bool = True) -> dict[str, Any]:
        """The parameters and persistent values, on their devices, under their keys in a file, such as 'block/0/W'.

        The arrays are copies, or without `copy` the link's own. An uninitialised parameter is None.
        """
        return state_dict(self, copy)

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> UnmatchedKeys:
        """Copy in such a dict, from any device and floating-point dtype, wholly or not at all.

        Without `strict`, keys may be missing or unknown. The result lists them.
        """
        return load_state_dict(self, state, strict)

    def repeat(self, n_repeat: int, mode: str = "init") -> Any:
        """A Sequential of `n_repeat` copies of this link, each made by `copy(mode)`."""
        require_choice("repeat", "mode", mode, COPY_MODES)
        return Link._sequential_class(*(self.copy(mode) for _ in range(n_repeat)))

    def enable_update(self) -> None:
        """Let optimizers change the parameters again."""
        for param in self.params():
            param._set_update_enabled(True)

    def disable_update(self) -> None:
        """Keep optimizers, present and future, from changing the parameters. Backward still gives them gradients."""
        for param in self.params():
            param._set_update_enabled(False)

    @property
    def update_enabled(self) -> bool:
        """Whether an optimizer would change any parameter."""
        return any(p.requires_grad and p.update_rule is not None and p.update_rule.enabled for p in self.params())

    def freeze(self) -> Self:
        """Set `requires_grad` to False on all parameters: they get no gradients and no updates. Returns the link."""
        for param in self.params():
            param.requires_grad = False
        return self

    def unfreeze(self) -> Self:
        """Set `requires_grad` to True on all parameters. Returns the link."""
        for param in self.params():
            param.requires_grad = True
        return self

    def device_resident_accept(self, visitor: DeviceResidentsVisitor) -> None:
        super().device_resident_accept(visitor)
        for name in sorted(self._params):
            visitor.visit_variable(self.__dict__[name])
        for name in sorted(self._persistent):
            if is_array(self.__dict__.get(name)):
                setattr(self, name, visitor.visit_array(self.__dict__[name]))
        for _, child in self._named_children():
            child.device_resident_accept(visitor)

    def serialize(self, serializer: Any) -> None:
        """Save or load the parameters and persistent values. Loading gives uninitialised parameters their shapes."""
        with comparing_tied_values(self, serializer) if is_loading(serializer) else contextlib.nullcontext():
            self._serialize_own_values(serializer)
            for name, child in self._named_children():
                child.serialize(serializer[name])

    def _expected_shape(self, name: str) -> PartialShape | None:
        """What the link's configuration says of the shape of a parameter that is still uninitialised."""
        return None

    def _serialize_own_values(self, serializer: Any) -> None:
        for name in sorted(self._params):
            param = self.__dict__[name]
            loaded = serializer(name, param.array)
            path = getattr(serializer, "path", "") + name
            if param.array is None and loaded is not None:
                require_shape(type(self).__name__, path, loaded.shape, self._expected_shape(name))
                _initialize_from(param, loaded, serializer)
            elif param.array is not None and loaded is None and is_loading(serializer):
                warnings.warn(f"{path} was saved uninitialised, and so keeps its present value", stacklevel=2)
            elif param.array is not None and is_loading(serializer):
                param._last_update = clock.tick(), BY_COPYING
        for name in sorted(self._persistent):
            own = getattr(self, name)
            loaded = serializer(name, own)
            if loaded is not own:
                setattr(self, name, self.device.send(loaded) if own is None and is_array(loaded) else loaded)

    def serialize_carried_state(self, serializer: Any) -> None:
        """Save or load what the links carry from one batch to the next, such as the states of `L.LSTM`.

        A Trainer's snapshot holds this, and a model's own file does not. An override calls the base method too.
        """
        for name, child in self._named_children():
            child.serialize_carried_state(serializer[name])

    @property
    def printable_specs(self) -> Iterator[tuple[str, Any]]:
        """(name, value) of the settings that `str` shows. Subclasses override it."""
        yield from ()

    def _printable_children(self) -> Sequence[tuple[str, Any]]:
        return self._named_children()

    def __str__(self) -> str:
        entries = [f"({name}): {child},".replace("\n", "\n  ") for name, child in self._printable_children()]
        if entries:
            return f"{type(self).__name__}(\n  " + "\n  ".join(entries) + "\n)"
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in self.printable_specs)})"


def _initialize_from(param: Parameter, values: Array, serializer: Any) -> None:
    def undo() -> None:
        param.array = param._grad_var = None

    undo_on_failure(serializer, undo)
    # The parameter's own initializer would draw random numbers, and a resumed run would drift from an unbroken one.
    initializer = param.initializer
    param.initializer = Zero(getattr(initializer, "dtype", None))
    try:
        param.initialize(values.shape)
    finally:
        param.initializer = initializer
    copyto(param.array, values.astype(param.dtype, copy=False))
