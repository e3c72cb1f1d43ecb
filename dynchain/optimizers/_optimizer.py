"""What all optimizers have: a target, counters, hooks, a loss scale and a file."""

from __future__ import annotations

import warnings
from typing import Any, Self

import numpy

from dynchain.backends.batching import totals
from dynchain.backends.devices import CPU
from dynchain.core.link import Link
from dynchain.core.saved_state import is_loading, serialize_optional
from dynchain.core.serializer import undo_on_failure
from dynchain.core.thread_state import state
from dynchain.optimizers._device_scaling import zero_if_finite
from dynchain.optimizers._history import Counting
from dynchain.optimizers._hooks import Hooks
from dynchain.optimizers._moving_average import MovingAverage
from dynchain.optimizers._parameters import gather_trained, named_rules, path_of
from dynchain.utils._dtypes import Array, float32

_LARGEST_LOSS_SCALE = 65504  # The loss's own gradient must fit float16.


def _all_finite(arrays: list[Array]) -> bool:
    if all(isinstance(array, numpy.ndarray) for array in arrays):
        return all(numpy.isfinite(array).all() for array in arrays)
    with numpy.errstate(invalid="ignore"):
        return bool(CPU.send(totals(zero_if_finite, arrays, [0.0] * len(arrays))[0]) == 0)


class Optimizer(Counting):
    """Base of all optimizers. `target` is the link being trained; `t` counts updates and `epoch` epochs."""

    target: Any = None
    epoch = 0
    use_auto_new_epoch = False

    _hooks: Hooks | None = None
    _loss_scale: float | None = None
    _loss_scale_growth: float | None = None
    """Under dynamic scaling, the factor for each good step after the first overflow."""
    _overflowed = False
    _ever_overflowed = False
    _scaling_cells: Array = None
    _shards: Any = None
    """If its state is spread over ranks, what knows where each part is."""
    _share: list[Any] | None = None
    """During a sharded update, the parameters that this rank works on."""

    def setup(self, link: Link) -> Self:
        """Start training `link`, with counters at 0 and no hooks. Returns the optimizer."""
        if not isinstance(link, Link):
            raise TypeError(f"{type(self).__name__}.setup takes a Link, got {link!r}")
        self.target, self.t, self.epoch = link, 0, 0
        self._hooks, self._shards = Hooks(), None
        return self

    def _require_setup(self) -> Hooks:
        if self._hooks is None:
            raise RuntimeError(f"{type(self).__name__} is not set up: call setup(link) first")
        return self._hooks

    def update(self, lossfun: Any = None, *args: Any, **kwds: Any) -> None:
        """Update the parameters from their gradients, or from those of `lossfun(*args, **kwds)` if it is given."""
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def new_epoch(self, auto: bool = False) -> None:
        """Count an epoch. An updater passes `auto`, and then nobody else may call this."""
        if auto and not self.use_auto_new_epoch:
            raise RuntimeError("new_epoch(auto=True) needs optimizer.use_auto_new_epoch to be set")
        if self.use_auto_new_epoch and not auto:
            raise RuntimeError("new_epoch: the updater counts epochs already; give it auto_new_epoch=False to stop it")
        self.epoch += 1

    def add_hook(self, hook: Any, name: str | None = None, timing: str = "auto") -> None:
        """Have `hook(optimizer)` called before ('pre') or after ('post') each update; 'auto' asks the hook.

        A hook with `call_for_each_param` set is called as `hook(rule, param)` for each parameter that is updated.
        """
        self._require_setup().add(hook, name, timing)

    def remove_hook(self, name: str) -> None:
        """Remove the hook named `name`."""
        self._require_setup().remove(name)

    def call_hooks(self, timing: str = "pre") -> None:
        """Call the hooks of that timing, in the order of adding."""
        for hook in self._require_setup().at(timing):
            (self if self._share is None else self._shards).call_hook(hook)

    def call_hook(self, hook: Any) -> None:
        """Call one hook."""
        if not getattr(hook, "call_for_each_param", False):
            hook(self)
        elif getattr(type(hook), "_batched_call", None) is type(hook).__call__:
            hook._call_for_all(self)
        else:
            for param in gather_trained(self):
                hook(param.update_rule, param)

    def serialize(self, serializer: Any) -> None:
        """Save or load the counters, a dynamic loss scale, and each rule's state. The model is not included."""
        self._require_setup()
        self.t = serializer("t", self.t)
        self.epoch = serializer("epoch", self.epoch)
        self._serialize_dynamic_scale(serializer, "_")
        for path, param, rule in named_rules(self.target):
            part = serializer[path]
            if rule._joined_late and is_loading(part) and serialize_optional(part, "t", None) is None:
                continue  # The file is from before the layer was added.
            (self._shards or self)._serialize_rule(part, path, param, rule)
        self._serialize_hooks(serializer)

    def _serialize_rule(self, serializer: Any, path: str, param: Any, rule: Any) -> None:
        rule._may_lack_state = param.array is None
        rule.serialize(serializer)
        rule._serialize_master(serializer, "_master", param)
        if param.array is not None and is_loading(serializer):
            rule._check_state(param, path.lstrip("/"))

    def _serialize_hooks(self, serializer: Any) -> None:
        for name, hook in self._require_setup().post.items():
            if isinstance(hook, MovingAverage):
                part = serializer["_hooks"][name]
                if not is_loading(part) or serialize_optional(part, "count", None) is not None:
                    hook.serialize(part)

    def _serialize_dynamic_scale(self, serializer: Any, prefix: str) -> None:
        if self._loss_scale_growth is not None:
            before = {"_loss_scale": self._loss_scale, "_ever_overflowed": self._ever_overflowed}
            undo_on_failure(serializer, lambda: vars(self).update(before))
            for name, value in before.items():
                setattr(self, name, serialize_optional(serializer, prefix + name.lstrip("_"), value))

    def _serialize_precision(self, serializer: Any) -> None:
        """Load the dynamic loss scale and the masters from where snapshots of format 1 have them."""
        if is_loading(serializer):
            self._serialize_dynamic_scale(serializer, "")
            for path, param, rule in named_rules(self.target):
                rule._serialize_master(serializer, f"{float32}{path}", param)

    def loss_scaling(self, interval: int = 1000, scale: float | None = None) -> None:
        """Multiply the loss by `scale` in `update(lossfun)`, so that half-precision gradients do not underflow.

        Without `scale`, it adapts: it doubles every step until a gradient overflows, and from then on every `interval`
        steps. An overflow halves it and skips the step. Looking for overflows waits for the GPU.
        """
        if scale is None and interval < 1:
            raise ValueError(f"loss_scaling: interval must be at least 1, got {interval}")
        if scale is not None and not scale > 0:
            raise ValueError(f"loss_scaling: scale must be positive, got {scale}")
        self._loss_scale = 1.0 if scale is None else scale
        self._loss_scale_growth = 2 ** (1 / interval) if scale is None else None
        self._overflowed = self._ever_overflowed = False

    def set_loss_scale(self, loss_scale: float | None) -> None:
        """`loss_scaling(scale=loss_scale)`."""
        self.loss_scaling(scale=loss_scale)

    def check_nan_in_grads(self) -> None:
        """Under dynamic loss scaling, look for gradients that are not finite, and warn of the first."""
        if self._loss_scale_growth is None:
            return
        params = [param for param in gather_trained(self) if param._grad_var is not None]
        self._overflowed = not _all_finite([param.grad for param in params])
        if self._overflowed:
            culprit = next(param for param in params if not _all_finite([param.grad]))
            self._note_overflow(f"the gradient of {path_of(self.target, culprit)}", self.t)

    def _note_overflow_elsewhere(self) -> None:
        if not self._overflowed:
            self._overflowed = True
            self._note_overflow("another rank's share of the gradients", self.t)

    def _note_overflow(self, culprit: str, iteration: int) -> None:
        self._ever_overflowed = True
        message = f"{culprit} is not finite (iteration {iteration}, loss scale {self._loss_scale})"
        warnings.warn(f"Skipping an update: {message}", stacklevel=4)

    def is_safe_to_update(self) -> bool:
        """False if the last `check_nan_in_grads` found something."""
        if state.tape is not None and self._loss_scale_growth is not None:
            state.tape.refuse("it looks on the host for an overflow (only `update(lossfun)` can leave that to the GPU)")
        return not self._overflowed

    def update_loss_scale(self) -> None:
        """Under dynamic loss scaling, move on to the next step's scale."""
        if self._loss_scale is not None and self._loss_scale_growth is not None:
            factor = 0.5 if self._overflowed else self._loss_scale_growth if self._ever_overflowed else 2
            self._loss_scale = float(min(max(self._loss_scale * factor, 1), _LARGEST_LOSS_SCALE))
