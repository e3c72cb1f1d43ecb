"""Progress bars for a terminal, a notebook and a log file."""

import collections
import datetime
import math
import shutil
import sys
import time
from typing import Any, TextIO

from dynchain.training._extension import Extension

DEFAULT_OUT = sys.stdout

_NOTEBOOK_WIDTH = 110
_LOG_SECONDS = 60.0
_LOG_FRACTION = 0.1


def stream(out: Any) -> TextIO:
    """`out`; the default follows later redirections of standard output."""
    return sys.stdout if out is None or out is DEFAULT_OUT else out


def _is_terminal(out: Any) -> bool:
    return hasattr(out, "isatty") and out.isatty() is True and not _is_notebook(out)


def _is_notebook(out: Any) -> bool:
    return type(out).__module__.startswith(("ipykernel", "google.colab"))


def erase_bar(out: TextIO) -> None:
    """Clear a bar that has been drawn at the cursor."""
    if _is_terminal(out):
        out.write("\033[J")
    elif _is_notebook(out):
        out.write("\r" + " " * _NOTEBOOK_WIDTH + "\r")


def flush(out: TextIO) -> None:
    if hasattr(out, "flush"):
        out.flush()


class Bar:
    """Shows progress: redrawn in a terminal or a notebook, and a line each tenth or each minute in a log."""

    def __init__(self, out: Any = None, bar_length: int = 50) -> None:
        self._out, self._bar_length = out, bar_length
        self._history: collections.deque[tuple[float, int, float]] = collections.deque(maxlen=100)
        self._logged = (-math.inf, -math.inf)

    def mark(self, iteration: int, fraction: float) -> None:
        """Note a position, from which speed is measured."""
        self._history.append((time.perf_counter(), iteration, fraction))

    def show(self, iteration: int, fractions: dict[str, float], position: str) -> None:
        """Draw a labelled bar for each fraction. The first is that of the whole work, where that is known."""
        out, whole = stream(self._out), next(iter(fractions.values()), 0.0)
        self.mark(iteration, whole)
        (then, first_iteration, first_fraction), now = self._history[0], self._history[-1][0]
        status = position
        if now > then:
            status += f", {(iteration - first_iteration) / (now - then):.4g} iters/sec"
            if whole > first_fraction:
                seconds = max(1 - whole, 0) * (now - then) / (whole - first_fraction)
                status += f", {datetime.timedelta(seconds=round(seconds))} left"
        if _is_terminal(out):
            width = shutil.get_terminal_size().columns - 1  # A line that wraps would spoil the count of lines.
            length = max(min(self._bar_length, width - 21), 1)
            lines = [f"{label:>10} {_bar(part, length)}" for label, part in fractions.items()] + [f"{'':10} {status}"]
            out.write("\033[J" + "".join(line[:width] + "\n" for line in lines) + f"\033[{len(lines)}A")
        else:
            line = (
                "".join(f"{label} {_bar(whole, min(self._bar_length, 20))} " for label in list(fractions)[:1]) + status
            )
            if _is_notebook(out):
                out.write(f"\r{line[:_NOTEBOOK_WIDTH]:{_NOTEBOOK_WIDTH}}")
            elif now - self._logged[0] >= _LOG_SECONDS or whole - self._logged[1] >= _LOG_FRACTION - 1e-9:
                self._logged = (now, whole)
                out.write(line + "\n")
        flush(out)

    def close(self) -> None:
        out = stream(self._out)
        erase_bar(out)
        flush(out)


def _bar(fraction: float, length: int) -> str:
    fraction = min(fraction, 1.0)
    return f"[{'#' * int(fraction * length):.<{length}}] {fraction:6.2%}"


class LinesBar:
    """Base of a bar of the user's own, offered as `extensions.util.ProgressBar`. A subclass defines `get_lines`."""

    def __init__(self, bar_length: int | None = None, out: Any = None) -> None:
        self._bar_length, self._out = 50 if bar_length is None else bar_length, stream(out)
        self._history: collections.deque[tuple[float, int, float]] = collections.deque(maxlen=100)

    def get_lines(self) -> list[str]:
        """The text to show, each line with its newline."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lines")

    def update_speed(self, iteration: int, epoch_detail: float) -> tuple[float, float]:
        """Note a position, and return the recent iterations and epochs per second: infinite at first."""
        now = time.perf_counter()
        self._history.append((now, iteration, epoch_detail))
        then, first_iteration, first_epoch = self._history[0]
        if now == then:
            return math.inf, math.inf
        return (iteration - first_iteration) / (now - then), (epoch_detail - first_epoch) / (now - then)

    def update(self) -> None:
        """Draw the lines, in a terminal over the last ones."""
        lines = self.get_lines()
        self.erase_console()
        self._out.write("".join(lines))
        self.move_cursor_up(len(lines))
        self.flush()

    def close(self) -> None:
        self.erase_console()
        self.flush()

    def erase_console(self) -> None:
        erase_bar(self._out)

    def move_cursor_up(self, n: int) -> None:
        if n and _is_terminal(self._out):
            self._out.write(f"\033[{n}A")

    def flush(self) -> None:
        flush(self._out)


class ProgressBar(Extension):
    """Shows progress, speed and the time left, every `update_interval` iterations.

    `training_length` is `(number, 'epoch' or 'iteration')`; by default the stop trigger tells.
    """

    def __init__(
        self, training_length: Any = None, update_interval: int = 100, bar_length: int = 50, out: Any = DEFAULT_OUT
    ) -> None:
        self._training_length, self._update_interval = training_length, update_interval
        self._bar = Bar(out, bar_length)

    def _measure(self, trainer: Any) -> tuple[dict[str, float], str]:
        updater = trainer.updater
        length = self._training_length
        if length is None and hasattr(trainer.stop_trigger, "get_training_length"):
            length = trainer.stop_trigger.get_training_length()
        epoch = getattr(updater, "epoch_detail", 0.0)
        iterations, epochs = f"iteration {updater.iteration}", f"epoch {epoch:.2f}"
        if length is None:
            return {}, f"{iterations}, {epochs}"
        total, unit = length
        position = f"{iterations}, {epochs} of {total}" if unit == "epoch" else f"{iterations} of {total}, {epochs}"
        return {"total": (epoch if unit == "epoch" else updater.iteration) / total, "this epoch": epoch % 1}, position

    def initialize(self, trainer: Any) -> None:
        self._bar.mark(trainer.updater.iteration, self._measure(trainer)[0].get("total", 0.0))

    def __call__(self, trainer: Any) -> None:
        if trainer.updater.iteration % self._update_interval == 0:
            self._bar.show(trainer.updater.iteration, *self._measure(trainer))

    def finalize(self) -> None:
        self._bar.close()
