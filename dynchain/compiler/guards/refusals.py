"""The ways in which an attempt to record ends early. A step must not catch one, so most are no `Exception`."""

from collections.abc import Iterable
from typing import Any


class NotReplayable(BaseException):
    """Carries the reason why a step's Python has to run."""


class Unforeseen(NotReplayable):
    """The step was about to run code that no earlier call has shown."""


class Spoilt(NotReplayable):
    """The capture was broken off, perhaps by another thread."""


class NotUndone(RuntimeError):
    """What a recording did could not be put back, so to run the step now would do it twice."""


class Again(BaseException):
    """The recording has to start anew, now that more is known. `moving` has the places whose arrays are inputs."""

    def __init__(self, moving: Iterable[Any] = ()) -> None:
        self.moving = set(moving)
