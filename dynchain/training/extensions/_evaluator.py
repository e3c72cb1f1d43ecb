"""Running a model over a validation set."""

import contextlib
import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from dynchain.configuration import no_backprop_mode, using_config
from dynchain.core.reporter import DictSummary, Reporter, get_current_reporter, report, report_scope
from dynchain.core.variable import Variable, as_array
from dynchain.dataset._convert import as_device, call_converter, call_with, concat_examples
from dynchain.iterators._serial import EpochIterator
from dynchain.training._extension import PRIORITY_WRITER, Extension
from dynchain.training._trainer import observe_link
from dynchain.training.extensions._console import Bar
from dynchain.training.updaters._standard import by_name


def _count_examples(batch: Any, arrays: Any) -> int:
    if isinstance(batch, list):
        return len(batch)
    # A program's own iterator may give the fields of a batch, and not its examples.
    fields = arrays.values() if isinstance(arrays, dict) else arrays if isinstance(arrays, tuple) else (arrays,)
    return next((len(field) for field in fields if isinstance(field, list) or getattr(field, "ndim", 0) > 0), 1)


def _weighted(value: Any, examples: int) -> Any:
    """A mean over the batch counts once for each example. A count does not, which keeps the ratio of two exact."""
    if isinstance(value, tuple):
        return value
    dtype = getattr(as_array(value), "dtype", None)
    is_count = type(value) is int if dtype is None else dtype.kind in "iu"
    return value, 1 if is_count else examples


@contextlib.contextmanager
def _counting_labels() -> Iterator[None]:
    reporter = get_current_reporter()
    before, reporter._counts_labels = reporter._counts_labels, True
    try:
        yield
    finally:
        reporter._counts_labels = before


class Evaluator(Extension):
    """Calls `eval_func` (default: `target`) on each batch in test mode, and reports the means of what that reports.

    Keys get the extension's name in front, as in 'validation/main/loss'. A batch counts by its size, or for a cross
    entropy or an accuracy by its labels that are not ignored. A reported `(value, weight)` has that weight, and
    integers are taken as counts.

    `iterator` and `target` may be dictionaries with an entry 'main'. `eval_hook(self)` runs first.
    """

    trigger = (1, "epoch")
    default_name = "validation"
    priority = PRIORITY_WRITER
    name = None

    def __init__(
        self,
        iterator: Any,
        target: Any,
        converter: Any = concat_examples,
        device: Any = None,
        eval_hook: Callable[[Any], Any] | None = None,
        eval_func: Callable[..., Any] | None = None,
        *,
        progress_bar: bool = False,
    ) -> None:
        self._iterators, self._targets = by_name(iterator), by_name(target)
        self.converter, self.device = converter, as_device(device)
        self.eval_hook, self.eval_func, self._progress_bar = eval_hook, eval_func, progress_bar
        for name, each in self._iterators.items():
            if isinstance(each, EpochIterator) and each.repeat:
                warnings.warn(f"Evaluator: iterator {name!r} repeats for ever; pass repeat=False to it", stacklevel=2)

    def get_iterator(self, name: str) -> Any:
        """The iterator called `name`."""
        return self._iterators[name]

    def get_all_iterators(self) -> dict[str, Any]:
        """All iterators, by name."""
        return dict(self._iterators)

    def get_target(self, name: str) -> Any:
        """The link called `name`."""
        return self._targets[name]

    def get_all_targets(self) -> dict[str, Any]:
        """All links, by name."""
        return dict(self._targets)

    def __call__(self, trainer: Any = None) -> dict[str, Any]:
        """Evaluate, report the means, and return them. This works without a trainer too."""
        reporter = Reporter()
        prefix = "" if self.name is None else f"{self.name}/"
        for name, target in self._targets.items():
            if hasattr(target, "namedlinks"):
                observe_link(reporter, prefix + name, target)
        with reporter, using_config("train", False):
            result = self.evaluate()
        report(result)
        return result

    def evaluate(self) -> dict[str, Any]:
        """The loop over the batches. Override this to evaluate in another way."""
        iterator = self._iterators["main"]
        function = self._targets["main"] if self.eval_func is None else self.eval_func
        if self.eval_hook:
            self.eval_hook(self)
        if hasattr(iterator, "reset"):
            iterator.reset()
        else:
            iterator = copy.copy(iterator)
        summary, by_labels, uncounted = DictSummary(), DictSummary(), set[str]()
        with contextlib.closing(Bar()) if self._progress_bar else contextlib.nullcontext() as bar:
            for number, batch in enumerate(iterator, 1):
                observation: dict[str, Any] = {}
                with report_scope(observation), _counting_labels(), no_backprop_mode():
                    arrays = call_converter(self.converter, batch, as_device(self.device))
                    call_with(function, arrays)
                examples = _count_examples(batch, arrays)
                summary.add({key: _weighted(value, examples) for key, value in observation.items()})
                for key, value in observation.items():
                    if isinstance(value, Variable) and value._label_count is not None:
                        by_labels.add({key: (value, value._label_count)})
                    else:
                        uncounted.add(key)
                if bar:
                    fractions = {"validation": iterator.epoch_detail} if hasattr(iterator, "epoch_detail") else {}
                    bar.show(number, fractions, f"batch {number}")
        means = summary.compute_mean()
        self._weights = {key: summary._summaries[key]._n for key in means}  # For the mean over several ranks.
        for key in by_labels._summaries.keys() - uncounted:
            (labelled := by_labels._summaries[key])._collect()
            means[key], self._weights[key] = labelled.compute_mean() if labelled._n else means[key], labelled._n
        return means

    def finalize(self) -> None:
        for iterator in self._iterators.values():
            if hasattr(iterator, "finalize"):
                iterator.finalize()

    def serialize(self, serializer: Any) -> None:
        for name, iterator in getattr(self, "_iterators", {}).items():  # Subclasses may skip the constructor.
            if isinstance(iterator, EpochIterator):
                iterator._serialize_draws(serializer[f"iterator:{name}"])
