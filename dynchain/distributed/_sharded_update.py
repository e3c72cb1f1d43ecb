"""An update in which each rank works on its own pieces of the parameters, and then all gather the weights."""

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dynchain.backends import array_ops
from dynchain.backends.devices import get_device_from_array
from dynchain.backends.layout import empty
from dynchain.core.parameter import Parameter
from dynchain.core.variable import wrap
from dynchain.distributed._buckets import IN_FLIGHT, Bucket, Place, holds, require_same_buckets, trainable
from dynchain.distributed._shard_plan import plan_shards, takes_one_parameter, whole_groups
from dynchain.distributed._sharded_state import ShardedState
from dynchain.optimizer_hooks import GradientClipping
from dynchain.optimizer_hooks._norms import _squared_norm
from dynchain.optimizers import MovingAverage
from dynchain.optimizers._parameters import gather_trained
from dynchain.utils._dtypes import Array, accumulator, float64, is_half


def _piece(array: Array, place: Place, rank: int) -> Array:
    return array if isinstance(place, int) else array.reshape(-1)[place[rank] : place[rank + 1]]


class Shards(ShardedState):
    """All ranks call its methods together."""

    def __init__(self, optimizer: Any, comm: Any) -> None:
        super().__init__(optimizer, comm)
        self._buckets: tuple[Bucket, ...] = ()
        self._groups: tuple[int | None, ...] | None = None
        self._arrays: dict[int, Array] | None = None
        """During an update, each parameter's whole array, by the parameter's id."""

    def forget_plan(self) -> None:
        self._groups = None

    def plan(self, ordered: Callable[[list[Parameter]], list[Parameter]]) -> tuple[Bucket, ...]:
        """The buckets, with all state in its place. They are made anew if a rule, a hook or a tie calls for that."""
        if self._is_gathered:
            raise RuntimeError("update: leave `with optimizer.gathered_state():` first")
        params = trainable(self.optimizer.target)
        if (groups := whole_groups(self.optimizer, params)) != self._groups:
            buckets = plan_shards(self.comm, ordered(params), dict(zip(map(id, params), groups)), self._buckets)
            require_same_buckets(self.comm, buckets)
            self._buckets, self._groups = buckets, groups
        for param, place in self._placed():
            self.move(param, place)
        return self._buckets

    def _placed(self) -> list[tuple[Parameter, Place]]:
        return [pair for bucket in self._buckets for pair in zip(bucket.params, bucket.places)]

    def _held(self) -> list[tuple[Parameter, Place]]:
        return [(param, place) for param, place in self._placed() if holds(place, self.comm.rank)]

    def update(self, params: Sequence[Parameter]) -> None:
        """`params` are all the model's. Their gradients have been scattered."""
        optimizer, rank = self.optimizer, self.comm.rank
        trained = optimizer._ready_gradients(params)
        others = {id(param) for param, place in self._placed() if not holds(place, rank)}
        self._arrays = {id(param): param.array for param, _ in self._placed()}
        optimizer._share = [param for param in params if id(param) not in others]
        try:
            with self._holding(self._cut(self._arrays)) as updated:
                self._look_for_overflow()
                optimizer._update_between_hooks([param for param in trained if id(param) not in others])
            if optimizer.is_safe_to_update():
                optimizer._count_update_elsewhere([param for param in trained if id(param) in others])
            self._gather(updated, self._arrays)
        finally:
            optimizer._share = self._arrays = None
        for average in self._last_averages():
            average(optimizer)
        optimizer.update_loss_scale()

    def _cut(self, arrays: dict[int, Array]) -> list[tuple[Parameter, Array]]:
        return [(param, _piece(arrays[id(param)], place, self.comm.rank)) for param, place in self._held()]

    @staticmethod
    @contextlib.contextmanager
    def _holding(pairs: list[tuple[Parameter, Array]]) -> Iterator[dict[int, Array]]:
        """Lend the parameters these arrays. Gives a dict that in the end has, by their ids, what they held last."""
        own, last = [param.array for param, _ in pairs], dict[int, Array]()
        for param, array in pairs:
            param.array = array
        try:
            yield last
        finally:
            last |= {id(param): param.array for param, _ in pairs}
            for (param, _), array in zip(pairs, own):
                param.array = array

    def _gather(self, pieces: dict[int, Array], targets: dict[int, Array]) -> None:
        """Fill each parameter's whole target from the ranks' pieces. Both go by the parameters' ids."""
        pending = collections.deque[Callable[[], None]]()
        for bucket in self._buckets:
            if len(pending) == IN_FLIGHT:
                pending.popleft()()
            pending.append(self._start_gather(bucket, pieces, [targets[id(param)] for param in bucket.params]))
        for finish in pending:
            finish()

    def _start_gather(self, bucket: Bucket, pieces: dict[int, Array], targets: list[Array]) -> Callable[[], None]:
        rank, first, device = self.comm.rank, targets[0], get_device_from_array(targets[0])
        is_in_place = first.size == bucket.size and first.flags.c_contiguous
        with device.create_context():
            part = bucket.new_part(rank, first.dtype)
            own = [(x, pieces[id(p)]) for p, x in zip(bucket.params, bucket.pieces(part, rank)) if id(p) in pieces]
            array_ops.copy_many([x for x, _ in own], [piece for _, piece in own])
            whole = first.reshape(-1) if is_in_place else empty(first, (bucket.size,), first.dtype)
            wait = self.comm._start_gather(part, whole, bucket.bounds)

        def finish() -> None:
            with device.create_context():
                wait()
                if not is_in_place:
                    array_ops.copy_many(targets, bucket.views(whole))

        return finish

    def _look_for_overflow(self) -> None:
        if (optimizer := self.optimizer)._loss_scale_growth is not None:
            optimizer.check_nan_in_grads()
            if any(self.comm._objects.allgather(optimizer._overflowed)):
                optimizer._note_overflow_elsewhere()

    def _last_averages(self) -> list[Any]:
        """Moving averages that no other hook follows. They can wait for the gathered weights."""
        hooks = reversed(self.optimizer._hooks.post.values())
        return [*itertools.takewhile(lambda hook: type(hook) is MovingAverage, hooks)]

    def call_hook(self, hook: Any) -> None:
        """What the optimizer calls in place of its own."""
        if type(hook).__call__ is GradientClipping.__call__:
            self._clip(hook)
        elif takes_one_parameter(hook):
            self.optimizer.call_hook(hook)
        elif not any(hook is each for each in self._last_averages()):
            self._call_on_whole_model(hook)

    def _clip(self, hook: GradientClipping) -> None:
        if not self._buckets:
            return
        params = [param for param in gather_trained(self.optimizer) if param._grad_var is not None]
        grads, first = [param.grad for param in params], self._buckets[0].params[0].array
        device = get_device_from_array(first)
        with device.create_context():
            own = array_ops.zeros(first, (), float64)
            if grads:
                array_ops.copy_into(own, device.send(_squared_norm(grads, [param._loss_scale for param in params])))
        hook._clip(grads, self.comm._sum(own))

    def _call_on_whole_model(self, hook: Any) -> None:
        """Every rank calls `hook` on all weights and gradients, in full precision, and keeps its pieces of them."""
        assert self._arrays is not None
        optimizer, share, held = self.optimizer, self.optimizer._share, self._held()
        params = [param for param, _ in self._placed()]
        before = [(param._grad_var, param._loss_scale) for param in params]
        weights, grads, own_grads = {}, {}, {}
        for param in params:
            with get_device_from_array(array := self._arrays[id(param)]).create_context():
                dtype = accumulator(array.dtype)
                weights[id(param)] = empty(array, array.shape, dtype) if is_half(array.dtype) else array
                grads[id(param)] = empty(array, array.shape, dtype)
                if param._grad_var is not None:
                    own_grads[id(param)] = array_ops.multiply(param.grad, 1 / (param._loss_scale or 1), dtype=dtype)
        own_weights = {id(param): param.array for param, _ in held}
        with self._holding([(param, weights[id(param)]) for param in params]) as weights_after:
            self._gather(own_weights, weights)
            self._gather({key: own_grads[key] for key in own_weights if key in own_grads}, grads)
            for param in params:
                param._grad_var, param._loss_scale = wrap(grads[id(param)]), None
            optimizer._share = None
            optimizer.call_hook(hook)
            optimizer._share = share
            for param, (gradient, scale) in zip(params, before):
                grads[id(param)] = param.grad
                param._grad_var, param._loss_scale = gradient, scale
        for param, place in held:
            with param.device.create_context():
                array_ops.copy_into(param.array, _piece(weights_after[id(param)], place, self.comm.rank))
                if param._grad_var is not None and grads[id(param)] is not None:
                    piece = _piece(grads[id(param)], place, self.comm.rank)
                    array_ops.multiply(piece, param._loss_scale or 1, out=param.grad)
