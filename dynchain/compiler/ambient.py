"""The thread's state around a step: settings, reporters and hooks. A recording leaves it alone."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy

from dynchain.compiler.guards.refusals import NotReplayable
from dynchain.compiler.trees import array_of, fingerprint
from dynchain.configuration import config, global_config
from dynchain.core.reporter import current_reporter_or_none, kept_reporters
from dynchain.core.thread_state import state
from dynchain.core.variable import Variable

READS_REPORTS = "it may read the current observation, to which a replay reports only at its end"


def has_the_observation(values: Iterable[Any]) -> bool:
    reporter = current_reporter_or_none()
    return reporter is not None and any(x is reporter.observation for x in values)


def require_known_weights(reports: dict[str, Any], given: Sequence[Any]) -> None:
    """An Evaluator weights a mean by its count of labels, which a stand-in lacks."""
    if (reporter := current_reporter_or_none()) is not None and reporter._counts_labels:
        means = {id(array_of(x)) for x in given if type(x) is Variable and not array_of(x).ndim}
        if not means.isdisjoint([id(array_of(x)) for x in reports.values()]):
            raise NotReplayable("it reports an argument to an Evaluator")


@contextlib.contextmanager
def collecting_reports() -> Iterator[dict[str, Any]]:
    reports: dict[str, Any] = {}
    reporter = current_reporter_or_none()
    with contextlib.nullcontext() if reporter is None else reporter.scope(reports):
        yield reports


@contextlib.contextmanager
def keeping_settings(restores: bool = True) -> Iterator[None]:
    before, has_changed = [(each, dict(vars(each))) for each in (config, global_config)], False
    try:
        yield
    finally:
        for each, values in before:
            for name in {*values, *vars(each)}:
                if fingerprint(values.get(name, each)) != fingerprint(vars(each).get(name, each)):
                    has_changed = True
                    if restores:
                        setattr(each, name, values[name]) if name in values else delattr(each, name)
    if has_changed:
        raise NotReplayable("it leaves config changed; use using_config")


@contextlib.contextmanager
def keeping_thread_state() -> Iterator[None]:
    """A recording that is broken off runs no line that is new, and the step's own clean-up may have one."""
    hooks = [(each, dict(each)) for each in (state.function_hooks, state.link_hooks)]
    reporter = current_reporter_or_none()
    try:
        with kept_reporters(), numpy.errstate(**numpy.geterr()):
            yield
            if current_reporter_or_none() is not reporter:
                raise NotReplayable("it leaves another reporter active")
    finally:
        for each, before in hooks:
            each.clear()
            each.update(before)
