"""What the core and the optimizers tell of one call of a step: its operations, and its updates."""

import collections
import contextlib
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy

from dynchain.backends import cudnn
from dynchain.backends.batching import Launch
from dynchain.backends.cuda.runtime.cupy_calls import on_gpu, runtime
from dynchain.backends.cuda.runtime.intake import Numbers
from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.guards.trace import Watch
from dynchain.compiler.user_code import user_line
from dynchain.configuration import config
from dynchain.core.function_node import FunctionNode
from dynchain.core.parameter import Parameter
from dynchain.core.thread_state import state
from dynchain.core.variable import Variable
from dynchain.core.variable_node import VariableNode
from dynchain.utils._dtypes import Array


class Update(NamedTuple):
    """Rules that advance together. `numbers()` gives the first one's for its present `t`, or None if its formula is
    no longer the recorded one. A rule that runs by itself is among the counters instead."""

    rules: list[Any]
    numbers: Callable[[], Iterable[float] | None]
    counters: list[Any]
    """Those that went up since the update before. A rule may read them."""


class Tape:
    """It is written to as `state.tape`. With `numbers`, the call is being recorded, and no GPU work is being run."""

    def __init__(self, watch: Watch, numbers: Numbers | None = None) -> None:
        self.updates: list[Update] = []
        self.values: list[float] = []
        """The updates' numbers in this call."""
        self.counters: list[Any] = []
        """The objects whose `t` went up, once for each time."""
        self._before_an_update = 0
        """So many of those."""
        self.at_update: Callable[[], None] | None = None
        self.bookkeeping: dict[Any, tuple[Callable[[], Any], Callable[[], Any]]] = {}
        """For each optimizer that scales its loss dynamically, what the host does before and after a launch."""
        self.communicators: list[Any] = []
        """Those through which it sums over ranks."""
        self.refusal: str | None = None
        self.host_operation: str | None = None
        self.extension: str | None = None
        """Where an operation took up a graph from before the step."""
        self.given: Container[int] = ()
        """The ids of the arguments and the carried state."""
        self.operations, self.limit = 0, -1
        self.at_limit: Callable[[], None] = lambda: None
        """Called when there have been `limit` operations."""
        self.at_autocast: Callable[[numpy.dtype], None] | None = None
        """Called at the first operation under `autocast`."""
        self.ran_backward = self.gave_gradients_a_graph = False
        self.used_gpu = self.used_numpy = self.used_cudnn_dropout = self.skipped_an_update = False
        self.float8: collections.Counter[str | None] = collections.Counter()
        """The calls of linear layers under `autocast('float8')`, by the reason why they did not use it."""
        self.parameters: dict[int, Parameter] | None = None
        """If set, it gets those that operations use, by their ids."""
        self._watch, self._numbers = watch, numbers
        self.nodes: weakref.WeakSet[FunctionNode] = weakref.WeakSet()

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        state.tape = self
        try:
            with self._watch.running():
                yield
        finally:
            state.tape = None

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or f"{reason} at {user_line()}"
        if self._numbers is not None:
            self._watch.end(NotReplayable(self.refusal))

    def _note_host_work(self, what: str) -> None:
        self.host_operation = self.host_operation or f"{what} runs on the CPU at {user_line()}"
        if self._numbers is not None:
            self._watch.end(NotReplayable(self.host_operation))

    def add(self, node: FunctionNode, inputs: Sequence[Variable], arrays: Sequence[Array]) -> None:
        for x, array in zip(inputs, arrays):
            creator = x._node and x._node._creator_node
            if creator and node._wanted and x._requires_grad and creator not in self.nodes and not self.extension:
                self.extension = (
                    f"{node.label} extends a graph from before the step (unchain it first) at {user_line()}"
                )
            if self.parameters is not None and isinstance(x, Parameter):
                self.parameters[id(x)] = x
            if array is not None:
                self.used_numpy |= type(array) is numpy.ndarray
                if on_gpu(array):
                    self.used_gpu = True
                else:
                    self._note_host_work(node.label)
        if self.at_autocast is not None and self.used_gpu and config.autocast is not None:
            self.at_autocast(config.autocast)
            self.at_autocast = None
        self.nodes.add(node)
        self.operations += 1
        if self.operations == self.limit:
            self.at_limit()
        self.used_cudnn_dropout |= node._route is cudnn and node.label == "dropout"

    def add_backward(self, starts: Sequence[VariableNode]) -> None:
        self.ran_backward = True
        self.gave_gradients_a_graph |= config.enable_backprop
        if any(id(node._variable()) in self.given for node in starts):  # A stand-in would lead to nothing.
            self.refuse("it runs backward through a graph from before the step")

    def add_update(self, first: Launch, numbers: Callable[[], Any], dtype: Any) -> tuple[Launch, list[Any]]:
        """The launch with its numbers on the device, and the list for the rules that share it."""
        start = len(self.values)
        if first.device >= 0 or numpy.ndarray not in runtime.host_types:
            self.used_gpu = True
        else:
            self._note_host_work("an update")
        if start + len(first.scalars) > Numbers.CAPACITY // 2:
            self.refuse("an update has too many different hyperparameters")
        self.values += first.scalars
        self.updates.append(Update([], numbers, self.counters[self._before_an_update :]))
        self._before_an_update = len(self.counters)
        if self.at_update is not None:
            self.at_update()
        if self._numbers is not None:
            first = first._replace(scalars=self._numbers.views(start, len(first.scalars), dtype))
        return first, self.updates[-1].rules

    def add_bookkeeping(self, optimizer: Any, before: Callable[[], Any], after: Callable[[], Any]) -> bool:
        """Have the two called around the step. False if it is running now, so that `after` is up to the caller."""
        if optimizer in self.bookkeeping:
            self.refuse("it updates twice with one dynamic loss scale")
        self.bookkeeping[optimizer] = before, after
        if self._numbers is None:
            before()
        return self._numbers is not None

    def run_between_bookkeeping(self, launch: Callable[[], None]) -> Container[int]:
        """Gives the ids of the optimizers whose updates were skipped."""
        for before, _ in self.bookkeeping.values():
            before()
        launch()
        return [id(optimizer) for optimizer, (_, after) in self.bookkeeping.items() if after()]

    def advance(self) -> list[float] | None:
        """Count one more step, and give its numbers. None, with nothing counted, if the updates no longer fit."""
        values: list[float] = []
        advanced: list[Any] = []
        try:
            for rules, numbers, counters in self.updates:
                for counter in counters:
                    counter.t += 1
                advanced += counters
                t = rules[0].t if rules else None
                for rule in rules:
                    if rule.t != t:
                        return None
                    rule.t = t + 1
                    advanced.append(rule)
                if (now := numbers()) is None:
                    return None
                values += now
            for counter in self.counters[self._before_an_update :]:
                counter.t += 1
            advanced = []
        except Exception:  # The step's own Python will meet it, at the right point.
            return None
        finally:
            for rule in advanced:
                rule.t -= 1
        return values

    def updates_fit(self) -> bool:
        """Whether a replay, which reads hyperparameters between calls, would give the updates this call's numbers."""
        if (values := self.advance()) is not None:
            self.take_back()
        return values == self.values

    def take_back(self) -> None:
        """Undo the counting of a call whose GPU work never ran."""
        for counter in (*self.counters, *(rule for update in self.updates for rule in update.rules)):
            counter.t -= 1
