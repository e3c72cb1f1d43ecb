"""The optimizers that give each parameter a rule, and the step that they share."""

from __future__ import annotations

import contextlib
import operator
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

from dynchain.core.clock import clock
from dynchain.core.link import Link
from dynchain.core.parameter import Parameter
from dynchain.core.thread_state import state
from dynchain.optimizers import _device_scaling
from dynchain.optimizers._formula_rule import queue_updates
from dynchain.optimizers._history import History
from dynchain.optimizers._hyperparameter import Hyperparameter, is_built_in
from dynchain.optimizers._optimizer import Optimizer
from dynchain.optimizers._parameters import (
    gather_trained,
    give_zero_gradients,
    require_current_gradients,
    warn_of_misplaced_settings,
    warn_of_unregistered,
    warn_of_views,
)
from dynchain.optimizers._precision import in_full_precision
from dynchain.optimizers._update_rule import UpdateRule
from dynchain.utils._dtypes import Array

_AS_THEY_ARE = contextlib.nullcontext()
_rule_of = operator.attrgetter("update_rule")


def _are_same(these: Sequence[Any], those: Sequence[Any]) -> bool:
    return len(these) == len(those) and all(map(operator.is_, these, those))


def _is_ours(hook: Any) -> bool:
    """Then it neither clears a gradient nor disables a rule."""
    return is_built_in(type(hook))


class GradientMethod(Optimizer):
    """Base of optimizers that give each parameter an `UpdateRule`. A subclass defines `create_update_rule`."""

    groups: tuple[Hyperparameter, ...] = ()
    """What `add_group` has returned."""

    _grouped_links: tuple[tuple[Link, Hyperparameter], ...] = ()
    _use_fp32_update = True
    _use_cleargrads = True
    _history: Any = None
    _known_params: tuple[Parameter, ...] = ()
    _known_rules: tuple[Any, ...] = ()
    """This optimizer's rule for each of them, which `update_rule` no longer holds if another was set up later."""

    def __init__(self) -> None:
        super().__init__()
        self.hyperparam: Any = Hyperparameter()

    def setup(self, link: Link) -> Self:
        """Give every parameter of `link` a new rule, as will any that joins it later. Returns the optimizer."""
        super().setup(link)
        self._history, self.groups, self._grouped_links = History(self.hyperparam), (), ()
        self._known_params = tuple(link.params())
        self._known_rules = tuple(map(self._give_rule, self._known_params))
        return self

    def create_update_rule(self) -> UpdateRule:
        """A new rule whose hyperparameters inherit from the optimizer's."""
        raise NotImplementedError(f"{type(self).__name__} must define create_update_rule")

    def _give_rule(self, param: Parameter, is_late: bool = False) -> UpdateRule:
        earlier, rule = param.update_rule, self.create_update_rule()
        if rule is not None:
            rule._made_for, rule._joined_late = self._history, is_late
            rule._use_fp32_update = rule._use_fp32_update and self._use_fp32_update
            if param._update_disabled and not (earlier is not None and earlier.enabled):
                rule.enabled = False
        param.update_rule = rule
        return rule

    def _find_rules(self, params: Sequence[Parameter]) -> tuple[Any, ...]:
        known = dict(zip(map(id, self._known_params), self._known_rules))
        taken = {id(known[id(param)]) for param in params if id(param) in known}
        groups = {id(param): group for link, group in self._grouped_links for param in link.params()}
        rules = []
        for param in params:
            rule = param.update_rule
            maker = None if rule is None else rule._made_for
            if id(param) in known:
                if maker is not None and maker is not self._history:  # Otherwise the user has assigned it.
                    rule = known[id(param)]
            elif rule is None or (maker is not None and (maker is not self._history or id(rule) in taken)):
                rule = self._give_rule(param, is_late=True)
                if rule is not None and id(param) in groups:
                    rule._join_group(groups[id(param)])
            taken.add(id(rule))
            rules.append(rule)
        return tuple(rules)

    def _has_own_rules(self, params: Sequence[Parameter]) -> bool:
        is_known = self._history is not None and _are_same(params, self._known_params)
        return is_known and all(map(operator.is_, map(_rule_of, params), self._known_rules))

    @contextlib.contextmanager
    def _using_own_rules(self) -> Iterator[tuple[Parameter, ...]]:
        """Gives the model's parameters as they are now, each with this optimizer's rule as its `update_rule`."""
        if self._history is None:  # A subclass has a `setup` of its own.
            self._history = History(self.hyperparam)
        params = tuple(self.target.params())
        if self._has_own_rules(params):
            yield params
            return
        rules = self._find_rules(params)
        if not (_are_same(params, self._known_params) and _are_same(rules, self._known_rules)):
            self._known_params, self._known_rules = params, rules
        displaced = [(param, param.update_rule) for param in params]
        for param, rule in zip(params, rules):
            if rule is not None:
                rule.enabled = param.update_rule.enabled  # `disable_update` reaches only the latest rule.
            param.update_rule = rule
        try:
            yield params
        finally:
            for (param, other), rule in zip(displaced, rules):
                if other is not rule:
                    param.update_rule = other

    def add_group(self, params: Link | Parameter | Iterable[Link | Parameter], **hyperparameters: Any) -> Any:
        """Give these parameters, or those of these links, other hyperparameters: `add_group(model.head, lr=0.1)`.

        The rest still follow the optimizer's. Returns the group's `Hyperparameter`, to read, set or schedule. A
        parameter belongs to the last group that names it, or a link that it joins later.
        """
        self._require_setup()
        if unknown := sorted(hyperparameters.keys() - self.hyperparam.get_dict().keys()):
            raise TypeError(f"add_group: {unknown} is not among the hyperparameters {[*self.hyperparam.get_dict()]}")
        given = [params] if isinstance(params, Link | Parameter) else list(params)
        members = [param for each in given for param in (each.params() if isinstance(each, Link) else [each])]
        group = type(self.hyperparam)(self.hyperparam)
        vars(group).update(hyperparameters)
        with self._using_own_rules() as own:
            ruled = {id(param) for param in own if param.update_rule is not None}
            for param in members:
                if id(param) not in ruled:
                    raise ValueError(f"add_group: {param!r:.100} is not a parameter that this optimizer trains")
            for param in members:
                param.update_rule._join_group(group)
        self.groups += (group,)
        self._grouped_links += tuple((each, group) for each in given if isinstance(each, Link))
        return group

    def update(self, lossfun: Any = None, *args: Any, **kwds: Any) -> None:
        """Update the parameters from their gradients, or from those of `lossfun(*args, **kwds)` if it is given."""
        self._require_setup()
        if self._shards is not None:
            raise RuntimeError(f"{type(self).__name__} is sharded: update what create_multi_node_optimizer returned")
        loss: Any = None if lossfun is None else lossfun(*args, **kwds)
        params = tuple(self.target.params())
        with _AS_THEY_ARE if self._has_own_rules(params) else self._using_own_rules():
            if lossfun is not None:
                self._clear_gradients()
                if self._loss_scale_growth is not None and _device_scaling.try_update(self, loss, params):
                    return
                loss.backward(loss_scale=self._loss_scale)
                del loss
            trained = self._ready_gradients(params)
            self.check_nan_in_grads()
            self._update_between_hooks(trained)
        self.update_loss_scale()

    def _clear_gradients(self) -> None:
        if self._use_cleargrads:
            self.target.cleargrads()
        else:
            self.target.zerograds()

    def _ready_gradients(self, params: Sequence[Parameter]) -> list[Parameter]:
        """The parameters to update, each with one sound gradient."""
        self._check_for_slips(params)
        if not self._history.has_started:
            self._history.start(self)
        trained = gather_trained(self, params)
        require_current_gradients(self, trained)
        if type(self).reallocate_cleared_grads is GradientMethod.reallocate_cleared_grads:
            give_zero_gradients(trained)  # Walking the model again would take long.
        else:
            self.reallocate_cleared_grads()
        return trained

    def _check_for_slips(self, params: Sequence[Parameter]) -> None:
        if self._history.first_gradients != clock.first_gradients:
            self._history.first_gradients = clock.first_gradients
            warn_of_unregistered(self, params)
            warn_of_views(self, params)
            warn_of_misplaced_settings(params)

    def _update_between_hooks(self, trained: list[Parameter], overflow: Array = None) -> None:
        """With `overflow`, a number on the device, the rules change nothing unless that is 0."""
        hooks, mark = self._require_setup(), (clock.tick(), id(self))
        has_hooks = hooks.pre or hooks.post or type(self).call_hooks is not Optimizer.call_hooks
        with in_full_precision(zip(trained, map(_rule_of, trained))) if has_hooks else _AS_THEY_ARE:
            if has_hooks:
                self.call_hooks("pre")
            self._count_update()
            if overflow is not None or self.is_safe_to_update():
                is_as_before = not hooks.pre or all(map(_is_ours, hooks.pre.values()))
                updated = trained if is_as_before else gather_trained(self)
                queue_updates(updated, overflow).run()
                for param in updated:
                    param._last_update = mark
            if has_hooks:
                self.call_hooks("post")

    def _count_update_elsewhere(self, params: Sequence[Parameter]) -> None:
        """Keep the books of parameters that other ranks have updated."""
        mark = clock.tick(), id(self)
        for param in params:
            param._last_update = mark
            param.update_rule.t += 1
            if state.tape is not None:
                state.tape.counters.append(param.update_rule)

    def _count_update(self) -> None:
        self.t += 1
        if state.tape is not None:
            state.tape.counters.append(self)

    def reallocate_cleared_grads(self) -> None:
        """Give zeros to the parameters that are to be updated and have no gradient."""
        give_zero_gradients(params := gather_trained(self))
        for gradient in [param._grad_var for param in params if param._grad_var is not None]:
            gradient._data[0]  # A compiled step must see that it matters whether there is one.

    def call_hook(self, hook: Any) -> None:
        """Call one hook, and replace the gradients that it cleared with zeros."""
        if _is_ours(hook):
            super().call_hook(hook)
            return
        if not getattr(hook, "call_for_each_param", False):
            give_zero_gradients(self.target.params())  # It walks the model itself, and expects every gradient.
        super().call_hook(hook)
        self.reallocate_cleared_grads()

    def serialize(self, serializer: Any) -> None:
        """Save or load the counters, the rules' states, float32 masters, the loss scale, and changed hyperparameters.

        The model is not included. A load leaves alone a hyperparameter that the program has given a new value.
        """
        self._require_setup()
        with self._using_own_rules():
            self._history.serialize(self, serializer)
            super().serialize(serializer)

    def use_cleargrads(self, use: bool = True) -> None:
        """Choose whether `update(lossfun)` clears the gradients or fills them with zeros."""
        warnings.warn("use_cleargrads is deprecated: clearing is the default", DeprecationWarning, stacklevel=2)
        self._use_cleargrads = use

    def use_fp32_update(self, flag: bool = True) -> None:
        """Choose whether half-precision parameters are updated through float32 masters, as they are by default."""
        self._use_fp32_update = flag
        with self._using_own_rules() if self.target is not None else contextlib.nullcontext(()) as params:
            for rule in map(_rule_of, params):
                if rule is not None:
                    rule.use_fp32_update(flag)
