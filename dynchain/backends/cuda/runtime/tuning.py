"""Timing the ways in which a library can do one job, and remembering the fastest on disk."""

import contextlib
import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path

from dynchain.backends.cuda.runtime import overflow
from dynchain.backends.cuda.runtime.cupy_calls import cache_folder, runtime
from dynchain.backends.cuda.runtime.kernel import Kernel, load
from dynchain.backends.ir.recorder import scope
from dynchain.configuration import config

Launch = Callable[[], None]

_MARGIN = 0.98  # The library's own first choice stands unless another beats it by more than noise.
_CLOSE = 1.4
_ENOUGH_MS, _MOST_REPEATS, _LONGEST_PAUSE_NS = 0.4, 8, 5_000_000
_MAX_REMEMBERED = 1 << 16


def is_wanted() -> bool:
    return (config.autotune or scope.prepares_a_graph) and not config.cudnn_deterministic


def is_capturing() -> bool:
    """Whether the current stream is being recorded into a CUDA graph."""
    stream = runtime.stream().ptr
    return bool(stream and runtime.xp.cuda.runtime.streamIsCapturing(stream))


def fastest(
    job: tuple,
    count: int,
    prepare: Callable[[int], Launch | None],
    failure: type[Exception],
    rounds: int = 0,
    is_right: Callable[[int], bool] = lambda candidate: True,
) -> int | None:
    """The number of the fastest of `count` candidates, or None if none could be timed.

    `prepare(i)` gives a launch that may be repeated, or None; either may raise `failure`. The `repr` of `job` names it
    on disk, so it must include the library's version. Those that come close are timed in `rounds` more, since
    the card's clock falls as it gets busy, and other processes may take turns on it. `is_right` is asked only about
    those that would win.
    """
    if (winner := known(job, count)) is not None:
        return winner
    if is_capturing() or (scope.overflow and scope.overflow.has_spilt):
        return None

    def timed(candidate: int, estimate: float | None = None) -> float:
        with contextlib.suppress(MemoryError, failure), overflow.paused():
            if launch := prepare(candidate):
                return _milliseconds(launch, estimate)
        return math.inf

    def leader(times: dict[int, float]) -> int | None:
        while (first := _first_of_the_fastest(times)) is not None:
            try:
                with contextlib.suppress(failure), overflow.paused():
                    if is_right(first):
                        break
            except MemoryError:  # A slower winner would be kept for good.
                return None
            del times[first]
        return first

    first_times = {candidate: timed(candidate) for candidate in range(count)}
    if (winner := leader(first_times)) is None:
        return None
    close = [candidate for candidate, taken in first_times.items() if taken < _CLOSE * first_times[winner]]
    if rounds and len(close) > 1:
        times = dict.fromkeys(close, math.inf)
        for candidate in (each for turn in range(rounds) for each in (close if turn % 2 else close[::-1])):
            times[candidate] = min(times[candidate], timed(candidate, first_times[candidate]))
        winner = leader(times)
    if winner is not None:
        _remember(_name(job, count), winner)
    return winner


def _first_of_the_fastest(times: dict[int, float]) -> int | None:
    winner, best = None, math.inf
    for candidate, taken in times.items():
        if taken < _MARGIN * best:
            winner, best = candidate, taken
    return winner


def known(job: tuple, count: int) -> int | None:
    """What `fastest` gives without timing anything."""
    winner = _remembered().get(_name(job, count), count)
    return winner % count if winner < count or count == 1 else None


def _name(job: tuple, count: int) -> str:
    return hashlib.sha256(f"{_card(runtime.device_id())} {count} {job}".encode()).hexdigest()[:24]


def pause() -> Kernel:
    return load("arrays/trials.cu").pause_until


def _elapsed(launch: Launch, repeats: int) -> float:
    """The card's milliseconds for a launch. It waits until all are queued, so the host's speed does not count.

    A graph would do the same, but any other thread that synchronized the device during its capture would fail.
    """
    cuda, is_queued = runtime.xp.cuda, runtime.shared_with_host(1)
    start, stop = cuda.Event(), cuda.Event()
    pause()(1, 1, is_queued.ctypes.data, _LONGEST_PAUSE_NS)
    try:
        if repeats > 1:
            launch()  # This one fills the caches, which only a short launch would notice.
        start.record()
        for _ in range(repeats):
            launch()
    finally:
        stop.record()
        is_queued[0] = 1
        stop.synchronize()
    return cuda.get_elapsed_time(start, stop) / repeats


def _milliseconds(launch: Launch, estimate: float | None) -> float:
    if estimate is None:
        launch()  # This loads the kernel, which would wait for the pause to end.
        if (estimate := _elapsed(launch, 1)) >= _ENOUGH_MS:
            return estimate
    return _elapsed(launch, math.ceil(_ENOUGH_MS / max(estimate, _ENOUGH_MS / _MOST_REPEATS)))


@functools.cache
def _card(device_id: int) -> str:
    return runtime.xp.cuda.runtime.getDeviceProperties(device_id)["name"].decode()


def _path() -> Path:
    return cache_folder() / "plans.txt"


@functools.cache
def _remembered() -> dict[str, int]:
    """Any candidate gives the right answer, so a damaged file costs only speed."""
    try:
        lines = [line.partition(" ") for line in _path().read_text("ascii", "replace").splitlines()]
    except OSError:
        return {}
    return {name: int(number) for name, _, number in lines if number.isdecimal() and len(number) < 4}


def _remember(name: str, winner: int) -> None:
    if is_full := len(_remembered()) >= _MAX_REMEMBERED:
        _remembered().clear()
    _remembered()[name] = winner
    with contextlib.suppress(OSError):
        _path().parent.mkdir(parents=True, exist_ok=True)
        with _path().open("w" if is_full else "a") as file:
            file.write(f"{name} {winner}\n")
