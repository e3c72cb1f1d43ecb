"""Data parallelism: every rank updates the same weights with the mean of all ranks' gradients."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, Self

import numpy

from dynchain.backends.batching import device_number
from dynchain.backends.cuda.runtime import philox
from dynchain.backends.devices import copyto, is_array
from dynchain.backends.seeding import get_random_state, set_random_state
from dynchain.core.link import Link
from dynchain.core.parameter import Parameter
from dynchain.core.variable import Variable
from dynchain.distributed import _buckets
from dynchain.distributed._agreement import broadcast_parameters, require_agreement
from dynchain.distributed._sharded_update import Shards
from dynchain.distributed.communicators._communicator import CommunicatorBase, require_communicator
from dynchain.optimizer_hooks import GradientNoise
from dynchain.optimizers import LBFGS, GradientMethod

__all__ = ["create_multi_node_optimizer"]


def _layout(model: Link) -> tuple[Any, ...]:
    arrays = [(id(param), param._requires_grad, param._data[0]) for param in model.params()]
    return tuple([None if a is None else (key, live, a.shape, a.dtype, device_number(a)) for key, live, a in arrays])


def _rewinder(model: Link) -> Callable[[], None]:
    """A function that puts back what a forward pass advances: running statistics and recurrent states."""
    links = [(link, dict(vars(link))) for link in model.links()]
    persistent = [getattr(link, name) for link, _ in links for name in link._persistent]
    arrays = [(value, value.copy()) for value in persistent if is_array(value)]

    def rewind() -> None:
        for array, values in arrays:
            copyto(array, values)
        for link, old in links:
            attributes = vars(link)
            for name, value in list(attributes.items()):
                if name in old and (type(value) is Variable or (name in link._persistent and old[name] is not None)):
                    attributes[name] = old[name]
                elif type(value) is Variable:
                    del attributes[name]

    return rewind


@contextlib.contextmanager
def _drawing_alike(comm: CommunicatorBase) -> Iterator[None]:
    """Inside this block all ranks draw the same numbers. Afterwards each goes on with its own."""
    shared, own = comm.bcast_obj(int(numpy.random.randint(2**31))), get_random_state()
    numpy.random.seed(shared)
    philox.set_state(shared, {})
    try:
        yield
    finally:
        set_random_state(own)


class _MultiNodeOptimizer:
    """Has the attributes of `actual_optimizer`. Its `setup` and `update` must be called on all ranks."""

    actual_optimizer: Any
    communicator: CommunicatorBase
    zero_fill: bool
    _agreed_layout: tuple[Any, ...] | None
    _planned: tuple[_buckets.Bucket, ...] | None

    def __init__(self, actual_optimizer: Any, communicator: CommunicatorBase, zero_fill: bool) -> None:
        vars(self).update(actual_optimizer=actual_optimizer, communicator=communicator, zero_fill=zero_fill)
        vars(self).update(_agreed_layout=None, _planned=None)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or not vars(self):
            raise AttributeError(name)
        return getattr(self.actual_optimizer, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.actual_optimizer, name, value)

    def setup(self, link: Link) -> Self:
        """Start training `link`, and give it rank 0's weights. Returns the optimizer."""
        self.actual_optimizer.setup(link)
        self._agreed_layout = None
        self.communicator.bcast_data(link)
        return self

    def is_changed(self, target: Link) -> bool:
        """Whether this rank's parameters have been added, initialised, frozen or moved since the last update."""
        return _layout(target) != self._agreed_layout

    def update(self, lossfun: Any = None, *args: Any, **kwds: Any) -> None:
        """Update with the mean over the ranks of the gradients, or of those of `lossfun(*args, **kwds)`."""
        actual, comm = self.actual_optimizer, self.communicator
        actual._require_setup()
        model = actual.target
        if lossfun is None:
            if self._synchronize():
                return  # These gradients are those of weights that have just been replaced.
        else:
            loss = self._forward(lambda: lossfun(*args, **kwds))
            model.cleargrads()
            if self.zero_fill:
                _buckets.backward_and_average(comm, loss, self._planned or self._plan(loss), actual._loss_scale)
            else:
                loss.backward(loss_scale=actual._loss_scale)
            del loss
        if lossfun is None or not self.zero_fill:
            _buckets.average_gradients(comm, model, self.zero_fill, actual._loss_scale)
        # An overflow on any rank is in the mean by now, so all skip the same steps and keep the same loss scale.
        with self._sharing_noise():
            actual.update()

    def gathered_state(self, root: int = 0) -> contextlib.AbstractContextManager[None]:
        """A block, which all ranks enter, inside which `root` can save a sharded optimizer to an ordinary file."""
        is_root = self.communicator.rank == self.communicator._checked_rank("gathered_state", "root", root)
        self._require_setup()
        return contextlib.nullcontext() if self._shards is None else self._shards.gathered(is_root)

    def _sharing_noise(self) -> contextlib.AbstractContextManager[None]:
        has_noise = any(isinstance(hook, GradientNoise) for hook in self._hooks.pre.values())
        return _drawing_alike(self.communicator) if has_noise else contextlib.nullcontext()

    def _forward(self, compute_loss: Callable[[], Variable]) -> Variable:
        if self._agreed_layout is None or None in self._agreed_layout or self.is_changed(self.target):
            self._synchronize()
            rewind = _rewinder(self.target)
            loss = compute_loss()
            while self._synchronize():  # Each rank has drawn lazy parameters of its own.
                rewind()
                loss = compute_loss()
            return loss
        loss = compute_loss()
        return compute_loss() if self._synchronize() else loss

    def _synchronize(self) -> bool:
        """Broadcast the weights if there are new ones. Tells whether that has replaced a value on any rank."""
        comm, model, agreed = self.communicator, self.target, self._agreed_layout
        changed = self.is_changed(model)
        # One rank alone may initialise a parameter. With none left, the ranks need not ask each other, which keeps
        # the host out of the step.
        if agreed is not None and None in agreed and comm.size > 1:
            changed = any(comm._objects.allgather(changed))
        if not changed:
            return False
        require_agreement(comm, "their optimizers' progress; load a snapshot on all of them", [f"t = {self.t}"])
        replaced = broadcast_parameters(comm, model)
        _buckets.require_same_buckets(comm, _buckets.plan_buckets(comm, _buckets.trainable(model)))
        self._agreed_layout, self._planned = _layout(model), None
        if self._shards is not None:
            self._shards.forget_plan()
        return replaced

    def _plan(self, loss: Variable) -> tuple[_buckets.Bucket, ...]:
        params = self._in_order_of_backward(loss, _buckets.trainable(self.target))
        self._planned = _buckets.plan_buckets(self.communicator, params)
        return self._planned

    def _in_order_of_backward(self, loss: Variable, params: list[Parameter]) -> list[Parameter]:
        """The order in which rank 0's backward completes the gradients."""
        uses, _ = _buckets.last_uses(loss)
        order = self.communicator.bcast_obj(sorted(range(len(params)), key=lambda i: -uses.get(params[i]._node, -1)))
        return [params[i] for i in order]


class _ShardedOptimizer(_MultiNodeOptimizer):
    def __init__(self, actual_optimizer: Any, communicator: CommunicatorBase) -> None:
        name = type(actual_optimizer).__name__
        for method in ("update", "call_hooks", "call_hook", "reallocate_cleared_grads", "check_nan_in_grads"):
            if getattr(type(actual_optimizer), method, None) is not getattr(GradientMethod, method):
                raise TypeError(f"shard=True needs a GradientMethod that leaves `{method}` as it is, got {name}")
        if not communicator._sums_gradients:
            raise ValueError("shard=True needs a communicator that sends gradients, got 'dummy'")
        super().__init__(actual_optimizer, communicator, True)
        if self.target is not None:
            self._shards = Shards(actual_optimizer, communicator)

    def setup(self, link: Link) -> Self:
        super().setup(link)
        self._shards = Shards(self.actual_optimizer, self.communicator)
        return self

    def update(self, lossfun: Any = None, *args: Any, **kwds: Any) -> None:
        """Update as an unsharded optimizer does, and clear the gradients."""
        actual, comm = self.actual_optimizer, self.communicator
        actual._require_setup()
        if actual._shards is None:  # The actual optimizer has been set up directly.
            actual._shards = Shards(actual, comm)
        model, shards = actual.target, actual._shards
        loss = None if lossfun is None else self._forward(lambda: lossfun(*args, **kwds))
        if loss is None and self._synchronize():
            return  # These gradients are those of weights that have just been replaced.
        with actual._using_own_rules() as params:
            buckets = shards.plan(list if loss is None else functools.partial(self._in_order_of_backward, loss))
            try:
                if loss is None:
                    _buckets.average_gradients(comm, model, True, actual._loss_scale, buckets)
                else:
                    model.cleargrads()
                    _buckets.backward_and_average(comm, loss, buckets, actual._loss_scale)
                del loss
                with self._sharing_noise():
                    shards.update(params)
            finally:
                model.cleargrads()


def create_multi_node_optimizer(
    actual_optimizer: Any,
    communicator: CommunicatorBase,
    double_buffering: bool = False,
    zero_fill: bool = True,
    *,
    shard: bool = False,
) -> Any:
    """Wrap an optimizer, so that all ranks start from rank 0's weights and update with their mean gradient.

    A gradient that a rank lacks counts as zero. Without `zero_fill`, those that all lack are not sent, which costs a
    message between the hosts at each step. `double_buffering` changes nothing: `update(lossfun)` overlaps the
    communication with backward, and never applies an old gradient.

    With `shard`, each rank keeps and updates only its share of the optimizer's state, and the weights are gathered.
    `update` then clears the gradients, and `zero_fill` has no effect.
    """
    require_communicator("create_multi_node_optimizer", communicator)
    if isinstance(actual_optimizer, LBFGS):
        raise TypeError("create_multi_node_optimizer averages one gradient for each update, so it cannot take LBFGS")
    if getattr(actual_optimizer, "_shards", None) is not None:
        raise ValueError(f"create_multi_node_optimizer: this {type(actual_optimizer).__name__} is sharded already")
    if getattr(actual_optimizer, "target", None) is not None:
        communicator.bcast_data(actual_optimizer.target)
    if shard:
        return _ShardedOptimizer(actual_optimizer, communicator)
    return _MultiNodeOptimizer(actual_optimizer, communicator, zero_fill)
