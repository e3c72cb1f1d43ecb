"""Plots of training, drawn with Matplotlib and without a display."""

import importlib.util
import warnings
from collections.abc import Callable
from typing import Any

import numpy

from dynchain.backends.devices import CPU, get_array_module, get_device_from_array
from dynchain.core.saved_state import is_loading, serialize_json
from dynchain.core.variable import Variable
from dynchain.training._extension import Extension
from dynchain.training.extensions._observers import PERCENTILES, flattened, percentiles
from dynchain.training.extensions._reports import AveragingExtension
from dynchain.training.extensions._snapshot_files import own_path
from dynchain.training.triggers._schedules import get_trigger
from dynchain.training.triggers._values import serialize_trigger
from dynchain.utils._dtypes import Array
from dynchain.utils._files import replacing
from dynchain.utils._optional import require


def _available() -> bool:
    return importlib.util.find_spec("matplotlib") is not None


def _warn_if_unavailable(extension: Any) -> None:
    if not _available():
        message = f"{type(extension).__name__} draws nothing without Matplotlib; install dynchain's 'plot' extra"
        warnings.warn(message, stacklevel=3)


def _new_figure(size: Any = None) -> Any:
    return require("matplotlib.figure", "plot", "Plotting").Figure(figsize=size)


def _save(figure: Any, path: Any) -> None:
    with replacing(path) as temporary:
        figure.savefig(temporary, bbox_inches="tight")


class PlotReport(AveragingExtension):
    """Each time `trigger` fires, redraws the means of `y_keys` against `x_key` in the image `filename`.

    `filename` (or `file_name`) defaults to 'plot.png'. `postprocess(figure, axes, summary)` may change the drawing.
    """

    def __init__(
        self,
        y_keys: Any,
        x_key: str = "iteration",
        trigger: Any = (1, "epoch"),
        postprocess: Callable[..., Any] | None = None,
        filename: Any = None,
        marker: str = "x",
        grid: bool = True,
        *,
        file_name: Any = "plot.png",
    ) -> None:
        _warn_if_unavailable(self)
        self._y_keys = (y_keys,) if isinstance(y_keys, str) else tuple(y_keys)
        super().__init__({*self._y_keys, x_key}, trigger)
        self._x_key, self._postprocess, self._marker, self._grid = x_key, postprocess, marker, grid
        self._file_name = file_name if filename is None else filename
        self._data: dict[str, list[Any]] = {key: [] for key in self._y_keys}

    @staticmethod
    def available() -> bool:
        """Whether Matplotlib is installed."""
        return _available()

    def __call__(self, trainer: Any) -> None:
        summary = self._summary
        if (entry := self._averages(trainer)) is None:
            return
        for key in self._y_keys:
            if key in entry:
                self._data.setdefault(key, []).append((entry[self._x_key], entry[key]))
        if _available() and any(self._data.values()):
            _save(self._draw(summary), own_path(trainer, self._file_name))

    def _draw(self, summary: Any) -> Any:
        figure = _new_figure()
        axes = figure.add_subplot()
        axes.set_xlabel(self._x_key, parse_math=False)
        axes.grid(self._grid)
        if self._x_key in ("epoch", "iteration"):
            axes.locator_params(axis="x", integer=True)
        keys = [key for key in self._y_keys if self._data.get(key)]
        lines = [axes.plot(*zip(*self._data[key]), marker=self._marker, label=key)[0] for key in keys]
        if self._postprocess is not None:
            self._postprocess(figure, axes, summary)
        # Matplotlib would read dollar signs as mathematics, and hide a label that starts with an underscore.
        lines = [line for line in lines if line.axes is axes and line.get_label() in keys]
        handles = [*lines, *(each for each in axes.get_legend_handles_labels()[0] if each not in lines)]
        legend = axes.legend(handles, [" "] * len(handles), loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0)
        for text, handle in zip(legend.get_texts(), handles):
            text.set(text=handle.get_label(), parse_math=handle not in lines)
        return figure

    def serialize(self, serializer: Any) -> None:
        super().serialize(serializer)
        self._data = serialize_json(serializer, f"_plot_{self._file_name}", self._data)


class Reservoir:
    """An even sample of at most `size` of the arrays added, each of `data_shape`."""

    def __init__(self, size: int, data_shape: tuple[int, ...], dtype: Any = numpy.float32) -> None:
        self.size, self.counter = size, 0
        self.data = numpy.zeros((size, *data_shape), dtype)
        self.idxs = numpy.zeros(size, numpy.int64)

    def _next_slot(self) -> int | None:
        """Where the next array goes, if anywhere. The draw leaves the global generator, and so training, alone."""
        self.counter += 1
        if self.counter <= self.size:
            return self.counter - 1
        slot = int(numpy.random.default_rng(self.counter).integers(self.counter))
        return slot if slot < self.size else None

    def add(self, x: Any, idx: int | None = None) -> None:
        """Offer an array, or a function that computes it if it is wanted, under the number `idx`."""
        if (slot := self._next_slot()) is not None:
            self.data[slot] = x() if callable(x) else x
            self.idxs[slot] = self.counter - 1 if idx is None else idx

    def get_data(self) -> tuple[numpy.ndarray, numpy.ndarray]:
        """The numbers in rising order, and their arrays."""
        order = numpy.argsort(self.idxs[: self.counter], kind="stable")
        return self.idxs[order], self.data[order]

    def serialize(self, serializer: Any) -> None:
        used = slice(self.counter)
        counter, idxs, data = serialize_json(serializer, "_samples", (self.counter, self.idxs[used], self.data[used]))
        if is_loading(serializer):
            self.counter = counter
            for slot, (idx, x) in enumerate(zip(idxs[: self.size], data)):
                self.idxs[slot], self.data[slot] = idx, x


class VariableStatisticsPlot(Extension):
    """Plots the mean, standard deviation and percentiles of the values and gradients of `targets` over training.

    `targets` is a Variable, a Link or a list of them. At most `max_sample_size` iterations are sampled, and each of
    those waits for the device. `filename` (or `file_name`) defaults to 'statistics.png'.
    """

    def __init__(
        self,
        targets: Any,
        max_sample_size: int = 1000,
        report_data: bool = True,
        report_grad: bool = True,
        plot_mean: bool = True,
        plot_std: bool = True,
        percentile_sigmas: Any = (0, *PERCENTILES, 100),
        trigger: Any = (1, "epoch"),
        filename: Any = None,
        figsize: Any = None,
        marker: str | None = None,
        grid: bool = True,
        *,
        file_name: Any = "statistics.png",
    ) -> None:
        _warn_if_unavailable(self)
        targets = targets if isinstance(targets, list | tuple) else [targets]
        self._vars = [v for target in targets for v in ([target] if isinstance(target, Variable) else target.params())]
        self._keys = [name for name, wanted in (("data", report_data), ("grad", report_grad)) if wanted]
        self._plot_mean, self._plot_std = plot_mean, plot_std
        self._percentiles = sorted(numpy.ravel(() if percentile_sigmas is None else percentile_sigmas).tolist())
        if not self._keys or not (plot_mean or plot_std or self._percentiles):
            raise ValueError("VariableStatisticsPlot: there is nothing to plot")
        self._trigger = get_trigger(trigger)
        self._filename = file_name if filename is None else filename
        self._figsize, self._marker, self._grid = figsize, marker, grid
        self._samples = Reservoir(max_sample_size, (len(self._keys), 2 + len(self._percentiles)))

    @staticmethod
    def available() -> bool:
        """Whether Matplotlib is installed."""
        return _available()

    def __call__(self, trainer: Any) -> None:
        if not _available():
            return
        self._samples.add(lambda: [self._statistics(key) for key in self._keys], trainer.updater.iteration)
        if self._trigger(trainer):
            self._draw(_new_figure(self._figsize), own_path(trainer, self._filename))

    def _statistics(self, key: str) -> numpy.ndarray:
        arrays: list[Array] = [array for v in self._vars if (array := getattr(v, key)) is not None and array.size]
        if not arrays:
            return numpy.full(2 + len(self._percentiles), numpy.nan)
        device = get_device_from_array(*arrays)
        with device.create_context():
            x = get_array_module(*arrays).concatenate([flattened(device.send(array)) for array in arrays])
            parts = [x.mean(), x.std(), *([percentiles(x, self._percentiles)] if self._percentiles else [])]
        return numpy.hstack(CPU.send(parts))

    def save_plot_using_module(self, file_path: Any, plt: Any) -> None:
        """Draw the samples so far into `file_path`, on a figure from the module `plt`."""
        figure = plt.figure(figsize=self._figsize)
        try:
            self._draw(figure, file_path)
        finally:
            plt.close(figure)

    def _draw(self, figure: Any, path: Any) -> None:
        rows = [self._draw_moments] * (self._plot_mean or self._plot_std) + [self._draw_bands] * bool(self._percentiles)
        figure.set_layout_engine("constrained")
        grid = figure.subplots(len(rows), len(self._keys), sharex=True, squeeze=False)
        iterations, samples = self._samples.get_data()
        for column, key in enumerate(self._keys):
            grid[0, column].set_title(key)
            grid[-1, column].set_xlabel("iteration")
            for axes, draw in zip(grid[:, column], rows):
                draw(axes, iterations, samples[:, column])
                axes.grid(self._grid)
                axes.set_axisbelow(True)
        for axes in grid[:, -1]:
            axes.legend(loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0, fontsize="small")
        _save(figure, path)

    def _draw_moments(self, axes: Any, iterations: Any, samples: Any) -> None:
        mean, std = samples[:, 0], samples[:, 1]
        line, label = (mean, "mean") if self._plot_mean else (std, "std")
        axes.plot(iterations, line, marker=self._marker, label=label)
        if self._plot_mean and self._plot_std:
            axes.fill_between(iterations, mean - std, mean + std, alpha=0.25, linewidth=0, label="mean ± std")

    def _draw_bands(self, axes: Any, iterations: Any, samples: Any) -> None:
        levels, values = self._percentiles, samples[:, 2:]
        for outer in range(len(levels) // 2):
            label = f"{levels[outer]:g} to {levels[-1 - outer]:g}%"
            shade = 0.1 + 0.3 * outer / (len(levels) // 2)
            low, high = values[:, outer], values[:, -1 - outer]
            axes.fill_between(iterations, low, high, color="C2", alpha=shade, linewidth=0, label=label)
        if len(levels) % 2:
            middle = len(levels) // 2
            axes.plot(
                iterations, values[:, middle], color="darkgreen", marker=self._marker, label=f"{levels[middle]:g}%"
            )

    def serialize(self, serializer: Any) -> None:
        serialize_trigger(self._trigger, serializer["_trigger"])
        self._samples.serialize(serializer)
