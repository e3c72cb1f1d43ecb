"""Rules that are one scalar formula, which runs on NumPy, or on a GPU for all parameters in one launch."""

from __future__ import annotations

import functools
import numbers
import types
from collections.abc import Callable, Iterable
from typing import Any, ClassVar

import numpy

from dynchain.backends import array_ops
from dynchain.backends.batching import Batch, Launch, device_number
from dynchain.backends.formulas import Formula
from dynchain.backends.ir.recorder import scope
from dynchain.backends.ir.scalar import equal, logical_and, operand, where
from dynchain.backends.masters import current_master, rounding_error
from dynchain.core.parameter import Parameter
from dynchain.core.thread_state import state
from dynchain.func._elementwise import as_expressions
from dynchain.optimizers._hyperparameter import DeclaredHyperparameter, Hyperparameter, is_built_in
from dynchain.optimizers._update_rule import UpdateRule, skip_flag
from dynchain.utils._checks import require_floating
from dynchain.utils._dtypes import Array, Shape, accumulator, is_half


class FormulaRule(UpdateRule):
    """A rule that is declared by `formula`, and perhaps `defaults`, `initial_state` and `scalars`.

    It runs on both devices, shares one launch with the other parameters, and is compiled with its step. The
    constructor's arguments override inherited hyperparameters.
    """

    is_elementwise = True
    defaults: ClassVar[dict[str, Any]] = {}
    """The hyperparameters, and their default values."""
    _is_built_in: ClassVar[bool] = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls._is_built_in = is_built_in(cls)

    def __init__(self, parent_hyperparam: Hyperparameter | None = None, *values: Any, **named: Any) -> None:
        if len(values) > len(self.defaults) or not named.keys() <= self.defaults.keys():
            raise TypeError(f"{type(self).__name__} takes {', '.join(self.defaults)}; got {values} and {named}")
        if parent_hyperparam is None:
            parent_hyperparam = Hyperparameter()
            vars(parent_hyperparam).update(self.defaults)
        super().__init__(parent_hyperparam)
        if is_built_in(type(self)):
            self.hyperparam = DeclaredHyperparameter(parent_hyperparam)
        missing = {name: value for name, value in self.defaults.items() if not hasattr(parent_hyperparam, name)}
        given = dict(zip(self.defaults, values), **named)
        vars(self.hyperparam).update(missing | {name: value for name, value in given.items() if value is not None})
        self._kind: tuple[Any, ...] = ()

    def initial_state(self) -> dict[str, float]:
        """The names of the state's arrays, and what they are filled with at first."""
        return {}

    def scalars(self) -> dict[str, float]:
        """This step's numbers, from the hyperparameters and `t`. The formula sees nothing else that changes.

        By default they are the hyperparameters, or the rule's own attributes of those names. Parameters with the
        same settings share one answer. If it has effects, the update is not replayed.
        """
        settings = self._settings()
        return {name: getattr(settings, name) for name in self.defaults or self.hyperparam.get_dict()}

    def _settings(self) -> Any:
        """The hyperparameters, among which a subclass may put a property of its own, such as `lr`."""
        if self._is_built_in:
            return self.hyperparam._nearest()
        kind, settings = type(self), Hyperparameter(self.hyperparam)
        for name in self.hyperparam.get_dict():
            if name in vars(self) or hasattr(kind, name):
                setattr(settings, name, getattr(self, name))
        return settings

    @staticmethod
    def formula(x: Any) -> None:
        """Assign the new `x.param` and state, for one element. `x` also has `grad` and the scalars.

        Write it as for `dynchain.elementwise`: with operators, and the elementwise functions of `F` or NumPy.
        """
        raise NotImplementedError("A FormulaRule must define the static method formula(x)")

    def _own_settings(self) -> tuple[Any, ...]:
        """What `scalars` reads besides the hyperparameters and `t`."""
        return ()

    def _added_attributes(self) -> tuple[Any, ...]:
        """The values that a user's subclass has added, which its `scalars` may read too."""
        added = [(name, value) for name, value in vars(self).items() if name not in _BASE_ATTRIBUTES]
        return tuple([(name, x if isinstance(x, numbers.Real | str) else id(x)) for name, x in added])

    def init_state(self, param: Parameter) -> None:
        for name, value in self.initial_state().items():
            shape = self._state_shape(name, param.shape)
            self._state[name] = array_ops.full(param.array, shape, value, accumulator(param.dtype))

    def _state_shape(self, name: str, shape: Shape) -> Shape:
        return shape

    def _prepare_state(self, param: Parameter) -> None:
        require_floating(type(self).__name__, param=param)
        super()._prepare_state(param)
        self._check_state(param, param.name)
        for name in self.initial_state():
            self._state[name] = array_ops.cast(self._state[name], accumulator(param.dtype))

    def _check_state(self, param: Parameter, path: str | None) -> None:
        for name in self.initial_state() if self._state is not None else ():
            shape = getattr(self._state.get(name), "shape", None)
            if shape != self._state_shape(name, param.shape):
                raise ValueError(
                    f"{type(self).__name__}: the state {path}/{name} has shape {shape}, its parameter {param.shape}"
                )

    def update_core_cpu(self, param: Parameter) -> None:
        if param.grad is not None:
            launch, names, numbers = self._launch(param.array, False, None, len(checks := _checks(param.array, None)))
            if state.tape is not None:
                launch, _ = state.tape.add_update(launch, numbers, accumulator(param.dtype))
            launch = launch._replace(scalars=(*launch.scalars, *checks))
            launch.run([(param.array, param.grad, *[self._state[name] for name in names])])

    update_core_gpu = update_core_cpu

    def _prepare(self, param: Parameter) -> None:
        with param.device.create_context(), scope.initialising():
            self._prepare_master(param)
            self._prepare_state(param)
        self._prepared_for = array = param.array
        # While hooks run, the master is the parameter's array.
        with_master = self._master is not None and self._master is not array
        self._kind = (with_master, type(self), array.dtype, device_number(array), *self._own_settings())

    def _launch(
        self, array: Any, with_master: bool, loss_scale: float | None, checks: int
    ) -> tuple[Launch, tuple[str, ...], Callable[[], list[float] | None]]:
        """This step's launch, for groups of (param, grad, *state) and perhaps a master copy; the state's names; and a
        function that gives a later step's scalars, or None if that step needs another formula than this one.

        The launch lacks its last `checks` operands: numbers on the device, which must be 0 for it to change anything.
        """
        own, initial, dtype = dict(self.scalars()), self.initial_state(), array.dtype
        self._check_eps(eps := own.get("eps"), dtype)
        unscale = () if loss_scale is None else (1 / loss_scale,)

        def numbers() -> list[float] | None:
            now = self.scalars()
            if now.keys() != own.keys() or self.initial_state() != initial:
                return None
            if now.get("eps") != eps:
                self._check_eps(now["eps"], dtype)
            return [*now.values(), *unscale]

        names = tuple(initial)
        formula, writes = self._program(names, (*own, "unscale") if unscale else tuple(own), dtype, with_master, checks)
        return Launch(formula, (*map(float, own.values()), *unscale), writes, device_number(array)), names, numbers

    def _check_eps(self, eps: float | None, dtype: numpy.dtype) -> None:
        if eps and not accumulator(dtype).type(eps):
            raise ValueError(f"{type(self).__name__}: eps {eps} rounds to 0 in {accumulator(dtype)}")

    def _program(self, names: tuple[str, ...], scalars: tuple[str, ...], *rest: Any) -> tuple[Any, tuple[int, ...]]:
        return build_formula(self.formula, type(self).__name__, names, scalars, *rest)


_BASE_ATTRIBUTES = {*vars(FormulaRule()), "_made_for", "_joined_late", "_may_lack_state"}


def _checks(array: Array, overflow: Array) -> tuple[Array, ...]:
    return tuple([flag for flag in (skip_flag(array), overflow) if flag is not None])


@functools.lru_cache(256)
def build_formula(
    step: Callable[[Any], None],
    name: str,
    state: tuple[str, ...],
    scalars: tuple[str, ...],
    dtype: numpy.dtype,
    with_master: bool,
    checks: int,
    with_direction: bool = False,
) -> tuple[Formula, tuple[int, ...]]:
    """The formula of the arrays, then the scalars, then the checks; and which of the arrays it writes."""
    arrays = ("param", "grad", *state, *(["master"] if with_master else []))
    operands = {each: operand(each) for each in (*arrays, *["direction"] * with_direction, *scalars)}
    x = types.SimpleNamespace(**operands)
    if "unscale" in scalars:
        x.grad *= x.unscale
    if with_master:
        x.param = current_master(x.master, x.param, *rounding_error(dtype))
    written = ("param", "grad", *state)
    vars(x).update(zip(written, as_expressions(name, functools.partial(_results, step, written), vars(x))))
    x.master = x.param
    # A half-precision gradient stays scaled: that is what keeps it from underflowing.
    writes = tuple(i for i in range(len(arrays)) if i != 1 or ("unscale" in scalars and not is_half(dtype)))
    results = tuple(getattr(x, arrays[i]) for i in writes)
    if checks:
        flags = {f"check{i}_": operand(f"check{i}_") for i in range(checks)}
        is_sound = functools.reduce(logical_and, [equal(flag, 0) for flag in flags.values()])
        results = tuple(new if i == 1 else where(is_sound, new, operands[arrays[i]]) for i, new in zip(writes, results))
        operands |= flags
    formula = Formula(name if name.isascii() else "rule", tuple(operands.values()), results)
    formula.is_a_step = is_built_in(step)  # A user's rule may round a quotient.
    return formula, writes


def _results(step: Callable[[Any], Any], names: tuple[str, ...], /, **values: Any) -> list[Any]:
    x = types.SimpleNamespace(**values)
    if (returned := step(x)) is not None:
        raise TypeError(
            f"{step.__qualname__} must assign to x.param, and return nothing; got a {type(returned).__name__}"
        )
    return [getattr(x, name) for name in names]


_METHODS = {
    name: getattr(FormulaRule, name) for name in ("update", "update_core", "update_core_cpu", "update_core_gpu")
}


def _is_formula_alone(param_type: type[Parameter], rule_type: type) -> bool:
    return (
        param_type.update is Parameter.update
        and issubclass(rule_type, FormulaRule)
        and all(getattr(rule_type, name) is method for name, method in _METHODS.items())
    )


def can_be_queued(param: Parameter) -> bool:
    rule = param.update_rule
    has_own_code = rule._hooks.pre or rule._hooks.post or not rule.__dict__.keys().isdisjoint(_METHODS)
    return _is_formula_alone(type(param), type(rule)) and not has_own_code


def queue_updates(params: Iterable[Parameter], overflow: Array = None) -> Batch:
    """Advance the formula rules of distinct arrays, and queue their updates. Every other one is updated on the spot.

    With `overflow`, a number on the device, the queued updates change nothing unless that is 0.
    """
    batch = Batch()
    kinds: dict[tuple[type, type], tuple[bool, bool]] = {}
    plans: dict[tuple[Any, ...], tuple[list[Any], tuple[str, ...], bool, list[FormulaRule]]] = {}
    for param in params:
        rule, array, scale = param.update_rule, param._data[0], param._loss_scale
        if (kind := kinds.get(classes := (type(param), type(rule)))) is None:
            kind = kinds[classes] = _is_formula_alone(*classes), is_built_in(type(rule))
        is_formula, is_ours = kind
        if (
            not is_formula
            or array is None
            or param._grad_var is None
            or not rule.enabled
            or (hooks := rule._hooks).post
            or (hooks.pre and (scale is not None or is_half(array.dtype)))
            or not rule.__dict__.keys().isdisjoint(_METHODS)
        ):
            param.update()
            plans.clear()  # Somebody's code has run, and may have changed a hyperparameter.
            continue

        if rule._prepared_for is not array or rule._state is None:
            rule._prepare(param)
        rule.t += 1
        if hooks.pre:
            with param.device.create_context():
                rule._call_hooks("pre", param)
            plans.clear()
            if param.grad is None:
                continue
            if rule._prepared_for is not (array := param.array):
                rule._prepare(param)

        settings, with_master = rule.hyperparam, rule._kind[0]
        settings = settings if len(settings.__dict__) > 1 else settings._parent
        key = rule._kind, settings, rule.t, scale, is_ours or rule._added_attributes()
        if (plan := plans.get(key)) is None:
            launch, names, numbers = rule._launch(array, with_master, scale, len(checks := _checks(array, overflow)))
            rules: list[FormulaRule] = []
            if state.tape is not None:
                launch, rules = state.tape.add_update(launch, numbers, accumulator(array.dtype))
            launch = launch._replace(scalars=(*launch.scalars, *checks))
            plan = plans[key] = batch.queue(launch), names, 1 in launch.writes, rules
        queue, names, unscales, rules = plan
        rules.append(rule)
        if array.itemsize == 2:
            param._round_gradient()
        group = [array, param._grad_var._data[0]]
        for name in names:
            group.append(rule._state[name])
        if with_master:
            group.append(rule._master)
        queue.append(group)
        if unscales:
            param._loss_scale = None
    return batch
