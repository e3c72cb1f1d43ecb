"""Which of a model's parameters an update is about, and what is wrong with the others."""

import collections
import contextlib
import functools
import inspect
import types
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from dynchain.core.clock import BY_COPYING
from dynchain.core.link import Link
from dynchain.core.parameter import Parameter
from dynchain.optimizers._hyperparameter import USUAL_NAMES, is_built_in

_CONTAINERS = (list, tuple, set, frozenset, collections.deque)


def is_trained(param: Parameter, needs_rule: bool = True) -> bool:
    rule = param.update_rule
    return param._requires_grad and (not (needs_rule or param._update_disabled) if rule is None else rule.enabled)


def gather_trained(optimizer: Any, params: Iterable[Parameter] | None = None) -> list[Parameter]:
    """The parameters that `optimizer` changes, which are all that its hooks see.

    Of several that share an array, as `copy('share')` makes them, the first is given and takes the others' gradients.
    """
    trained, arrays = [], set()
    if params is None and (params := getattr(optimizer, "_share", None)) is None:
        params = optimizer.target.params()
    for param in params:
        if (rule := param.update_rule) is None:
            if not is_trained(param, needs_rule=hasattr(optimizer, "create_update_rule")):
                continue
        elif not (rule.enabled and param._requires_grad):
            continue
        trained.append(param)
        arrays.add(id(param._data[0]))
    if len(arrays) == len(trained):
        return trained
    firsts: dict[int, Parameter] = {}
    for param in trained:
        first = firsts.setdefault(id(param if param.array is None else param.array), param)
        if first is not param and param._grad_var is not None:
            param._round_gradient()
            first._grad_var = first._added_to_grad(param._grad_var, param._loss_scale)
            first._loss_scale = param._loss_scale
            param.cleargrad()
    return [*firsts.values()]


def named_rules(link: Link) -> Iterator[tuple[str, Parameter, Any]]:
    """(path, parameter, the rule that updates its array) under every name."""
    rules: dict[int, Any] = {}
    for path, param in link.namedparams():
        if (rule := param.update_rule) is not None:
            is_shareable = param.array is not None and is_trained(param)
            yield path, param, rules.setdefault(id(param.array), rule) if is_shareable else rule


def give_zero_gradients(params: Iterable[Parameter]) -> None:
    for param in params:
        if param._grad_var is None and param._requires_grad:
            param._fill_grad(0)


def path_of(link: Link, param: Parameter) -> str:
    return next(path for path, each in link.namedparams() if each is param)


def require_current_gradients(optimizer: Any, params: Sequence[Parameter]) -> None:
    outdating = id(optimizer), BY_COPYING
    for param in params:
        if param._grad_var is not None and param._grad_var._outdated_by in outdating:
            raise RuntimeError(
                f"{type(optimizer).__name__}.update: the gradient of {path_of(optimizer.target, param)} comes from a "
                "forward pass that ran before this optimizer's last update, or before weights were copied or loaded "
                "in, so it mixes new weights with old activations. Run forward again after an update, and unchain any "
                "state that is carried across it"
            )


def warn_of_unregistered(optimizer: Any, registered: Sequence[Parameter]) -> None:
    """Warn, once for each, of layers that the model holds and gives gradients to, but that nobody updates."""
    known, paths = set(map(id, registered)), []
    for path, param in _held_parameters(optimizer.target):
        is_idle = param.update_rule is None and is_trained(param, needs_rule=False) and not param._was_reported
        if id(param) not in known and is_idle and param._grad_var is not None:
            param._was_reported = True
            paths.append(path)
    if paths:
        warnings.warn(
            f"{type(optimizer).__name__} will not train {', '.join(paths[:6])}{', ...' * (len(paths) > 6)}: they get "
            "gradients, but are not registered. Assign layers and Parameters inside `with self.init_scope():`, keep "
            "several in a ChainList or a ChainDict, or freeze() them",
            stacklevel=4,
        )


def warn_of_views(optimizer: Any, params: Sequence[Parameter]) -> None:
    """Warn of weights that are tied by a transposed or reshaped view, whose gradients no update can add up."""
    firsts: dict[int, Parameter] = {}
    for param in params:
        if (array := param.array) is None or not is_trained(param):
            continue
        base = getattr(array, "base", None)
        first = firsts.setdefault(id(base if getattr(base, "nbytes", None) == array.nbytes else array), param)
        if first.array is not array and array.size and not param._was_reported:
            param._was_reported = True
            warnings.warn(
                f"{path_of(optimizer.target, first)} and {path_of(optimizer.target, param)} are views of one array, "
                f"which {type(optimizer).__name__} updates once for each. Keep one Parameter, and transpose or reshape "
                "it in forward",
                stacklevel=4,
            )


def warn_of_misplaced_settings(params: Sequence[Parameter]) -> None:
    for rule in (param.update_rule for param in params):
        if is_built_in(type(rule)):
            for name in sorted(vars(rule).keys() & USUAL_NAMES):
                message = f"Setting {name!r} on an update rule has no effect: it reads `update_rule.hyperparam`"
                warnings.warn(message, stacklevel=4)


def _contents(value: Any) -> Iterable[tuple[Any, Any]]:
    """What a function, or an object of the program's own, holds by name."""
    if isinstance(value, types.FunctionType):
        with contextlib.suppress(ValueError):  # A variable that it closes over has no value yet.
            variables = inspect.getclosurevars(value)
            return {**variables.nonlocals, **variables.globals}.items()
        return ()
    if isinstance(value, functools.partial):
        return [("func", value.func), *enumerate(value.args), *value.keywords.items()]
    return [("__self__", value.__self__)] if isinstance(value, types.MethodType) else vars(value).items()


def _may_hold_layers(value: Any) -> bool:
    if isinstance(value, type | types.ModuleType) or not (type(value).__dictoffset__ or inspect.ismethod(value)):
        return False
    owner = value if isinstance(value, types.FunctionType) else type(value)
    return not str(owner.__module__).startswith("dynchain.")


def _held_parameters(model: Link) -> Iterator[tuple[str, Parameter]]:
    """Those that attributes and containers lead to, registered or not, through at most one other object."""
    pending: collections.deque[tuple[str, Any, bool]] = collections.deque([(type(model).__name__, model, True)])
    seen = {id(model)}
    while pending:
        path, value, may_stray = pending.popleft()
        items: Iterable[tuple[Any, Any]]
        if isinstance(value, Parameter):
            yield path, value
            continue
        if isinstance(value, Link):
            form, items = "{}.{}", [*value._named_children(), *vars(value).items()]
        elif isinstance(value, (dict, *_CONTAINERS)):
            form, items = "{}[{!r}]", value.items() if isinstance(value, dict) else enumerate(value)
        else:
            form, items, may_stray = "{}.{}", _contents(value), False
        for key, item in items:
            is_holder = isinstance(item, (Parameter, Link, dict, *_CONTAINERS))
            if id(item) not in seen and (is_holder or (may_stray and _may_hold_layers(item))):
                seen.add(id(item))
                pending.append((form.format(path, key), item, may_stray))
