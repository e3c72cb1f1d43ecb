"""Cases that tests/oracle/record_pooling.py also runs under real Theano and Chainer, in Python 3.8."""

import itertools

import numpy

MODES = ("max", "sum", "average_inc_pad", "average_exc_pad")
SHAPES = {
    (2, 2): [(1, 12), (2, 3, 7, 8)],
    (3, 2): [(2, 7, 6)],
    (1, 1): [(3, 4, 5)],
    (2, 2, 2): [(1, 2, 5, 4, 6)],
    (3, 2, 3): [(3, 2, 6, 6, 6, 5, 7)],
}


def theano_cases():
    """(shape, ksize, stride, pad, mode, ignore_border), with strides equal to, below and above the window."""
    for ksize, shapes in SHAPES.items():
        strides = sorted({tuple(max(1, k + change) for k in ksize) for change in (0, -1, 1)})
        borders = [(0, True), (0, False)] + [(1, True)] * (min(ksize) > 1)
        for shape, stride, (pad, ignore_border), mode in itertools.product(shapes, strides, borders, MODES):
            yield shape, ksize, stride, (pad,) * len(ksize), mode, ignore_border


def draw(shape, seed):
    return numpy.random.RandomState(seed).uniform(-1, 1, shape)


def projection(array):
    return float(f"{(array * draw(array.shape, 9)).sum():.10g}")


REGION_CASES = [
    ("roi_pooling_2d", 7, 3, 1 / 16),
    ("roi_max_pooling_2d", (7, 3), 1 / 16),
    ("roi_average_pooling_2d", (7, 3), 0.06),
    ("roi_max_align_2d", (3, 7), 1 / 16),
    ("roi_max_align_2d", 2, 0.06, (3, 2)),
    ("roi_average_align_2d", (3, 7), 1 / 16),
    ("roi_average_align_2d", 2, 0.06, (None, 2)),
]


def pool_regions(framework, send, name, *arguments):
    """The output and the gradient, in float32, for random regions of which many overhang the image."""
    rng = numpy.random.RandomState(0)
    corner = rng.uniform(-80, 480, (40, 2))
    rois, images = numpy.hstack([corner, corner + rng.uniform(-10, 560, (40, 2))]), rng.randint(0, 2, 40)
    if name == "roi_pooling_2d":
        regions = [numpy.column_stack([images, rois]).astype("float32")]
    else:
        regions = [rois.astype("float32"), images.astype("int32")]
    x = framework.Variable(send(draw((2, 2, 33, 36), 1).astype("float32")))
    y = getattr(framework.functions, name)(x, *map(send, regions), *arguments)
    return y, framework.grad([y], [x], [framework.Variable(send(draw(y.shape, 2).astype("float32")))])[0]
