"""Exporting, and running the file in ONNX Runtime."""

import numpy
import pytest

import dynchain
from dynchain.inspection._trial import named_leaves, trial

onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")


def session_of(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])


def assert_same(session, model, args, tolerance=2e-5):
    arrays = [dynchain.as_array(x) for _, x in named_leaves(args)]
    actual = session.run(None, {port.name: x for port, x in zip(session.get_inputs(), arrays, strict=True)})
    with trial(model):
        expected = [dynchain.as_array(y) for _, y in named_leaves(model(*args))]
    for a, b in zip(actual, expected, strict=True):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        a, b = a.astype(float), b.astype(float)
        scale = numpy.abs(b[numpy.isfinite(b)]).max(initial=0.1)
        numpy.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance * scale)


def check_export(path, model, make_args, tolerance=2e-5, **options):
    """Export at batch size 4, and compare at others. `make_args(n)` draws the arguments."""
    dynchain.onnx.export(model, make_args(4), path, **options)
    session = session_of(path)
    for size in (1, 4, 9):
        assert_same(session, model, make_args(size), tolerance)
    return session


def normal(*shape):
    return numpy.random.standard_normal(shape).astype(numpy.float32)
