"""Each operation is replayed and fused, forward and backward, with new values each time."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends.ir.views import EVERYWHERE
from dynchain.utils._dtypes import is_floating
from tests.compiler.running import Run
from tests.operations import harness
from tests.places import KERNEL_PLACES, WIDE_SWEEP_PLACES
from tests.records import kit

ON_THE_HOST = {"topk", "tril", "rotary_embedding"}
"""Building for the host is slow."""
WITH_NO_RAW_ARRAY_CODE = "selection", "norms", "spectral", "modern_layers"
"""Others may use NumPy's own functions on the host, which no recording sees."""
NEED_PYTHON = {
    "classification_summary",
    "f1_score",
    "fbeta_score",
    "precision",
    "recall",
    "fixed_batch_renormalization",
}
"""Their first cases count the labels, and the last warns."""


@pytest.mark.parametrize(
    ("record", "place"),
    [
        pytest.param(record, *at.values, id=f"{module}-{record.name}-{at.id}", marks=at.marks)
        for module, records in harness.RECORDS.items()
        for record in records
        for at in KERNEL_PLACES[module not in WITH_NO_RAW_ARRAY_CODE : 2]
        if (at in WIDE_SWEEP_PLACES or record.name in ON_THE_HOST) and record.name not in NEED_PYTHON
    ],
    indirect=["place"],
)
def test_is_replayed(record, place):
    case = record.cases[0]
    example = harness.Run(record, case, "float32" if "float32" in record.dtypes else None)
    varies = [tensor.differentiable for tensor in example.tensors]

    def step(*arrays):
        xs = [dynchain.Variable(x) if is_variable else x for x, is_variable in zip(arrays, varies)]
        ys = [y for y in kit.flatten(case.call(record.function, xs)) if y is not None]
        if record.differentiable and any(varies):
            starts = [y for y in ys if isinstance(y, dynchain.Variable) and is_floating(y.dtype)]
            sought = [x for x in xs if isinstance(x, dynchain.Variable)]
            ys += dynchain.grad(starts, sought, [F.cos(y.array) for y in starts])
        return [dynchain.as_array(y) for y in ys if y is not None]

    def program(run):
        compiled = run.compile(step)
        for i in range(5):
            arrays = [x * (1 - i / 64) if is_variable else x for x, is_variable in zip(example.arrays, varies)]
            yield from compiled(*[place.send(numpy.array(x)) for x in arrays])

    runs = Run(place, False), Run(place, True)
    with numpy.errstate(invalid="ignore"):
        expected, actual = (run.values(program) for run in runs)
    harness.assert_close(actual, expected, 1e-4, "result")
    (compiled,) = runs[1].steps
    assert compiled.calls["replayed"] >= 2
    # Work that may touch anything would keep all the arrays of a larger step from being fused.
    assert not any(EVERYWHERE in replay.executable.foreign for replay in compiled._replays())
