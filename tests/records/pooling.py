import itertools
import math

import numpy

from tests.records.kit import Bad, Case, InvalidType, Record, given, labels, real


def per_axis(ndim, ksize, stride, pad):
    return [numpy.broadcast_to(value, ndim).tolist() for value in (ksize, ksize if stride is None else stride, pad)]


def windows(size, counts, ksize, stride, pad):
    """For each window: its index, and for each of its real cells, the cell's number and its index in the input."""
    for window in numpy.ndindex(*counts):
        ranges = [range(o * s - p, o * s - p + k) for o, k, s, p in zip(window, ksize, stride, pad)]
        cells = enumerate(itertools.product(*ranges))
        yield (..., *window), [(n, (..., *at)) for n, at in cells if all(0 <= i < d for i, d in zip(at, size))]


def slide(x, counts, ksize, stride, pad, mode):
    """The pooled values, and the number of each window's first maximum."""
    size = x.shape[-len(counts) :]
    y = numpy.full(x.shape[: -len(counts)] + tuple(counts), -numpy.inf if mode == "max" else 0.0)
    winners = numpy.zeros(y.shape, "int64")
    for window, cells in windows(size, counts, ksize, stride, pad):
        if cells:
            values = numpy.stack([x[at] for _, at in cells])
            padded = [min(k, d + 2 * p - o * s) for o, d, k, s, p in zip(window[1:], size, ksize, stride, pad)]
            divisor = {"average_inc_pad": math.prod(padded), "average_exc_pad": len(cells)}.get(mode, 1)
            y[window] = values.max(0) if mode == "max" else values.sum(0) / divisor
            winners[window] = numpy.array([n for n, _ in cells])[values.argmax(0)]
    return y, winners


def max_pooling(x, ksize, stride=None, pad=0, cover_all=True, return_indices=False, mode="max"):
    sizes, rounded = per_axis(x.ndim - 2, ksize, stride, pad), math.ceil if cover_all else math.floor
    counts = [rounded((d + 2 * p - k) / s) + 1 for d, k, s, p in zip(x.shape[2:], *sizes)]
    y, winners = slide(x, counts, *sizes, mode)
    return (y, winners) if return_indices else y


def average_pooling(x, ksize, stride=None, pad=0, pad_value=0):
    return max_pooling(x, ksize, stride, pad, False, mode="average_exc_pad" if pad_value is None else "average_inc_pad")


def pool(x, ksize, stride=None, pad=0, mode="max", ignore_border=True):
    sizes = per_axis(len(ksize), ksize, stride, pad)
    counts = [
        max(0, (d + 2 * p - k) // s + 1) if ignore_border else min(max(0, math.ceil((d - k) / s)) + 1, math.ceil(d / s))
        for d, k, s, p in zip(x.shape[-len(ksize) :], *sizes)
    ]
    return slide(x, counts, *sizes, mode)[0]


def upsampling(x, indexes, ksize, stride=None, pad=0, outsize=None, cover_all=True):
    sizes = per_axis(x.ndim - 2, ksize, stride, pad)
    size = outsize or [s * (n - 1) + k - 2 * p - (s - 1) * cover_all for n, k, s, p in zip(x.shape[2:], *sizes)]
    y = numpy.zeros(x.shape[:2] + tuple(size))
    for window, cells in windows(size, x.shape[2:], *sizes):
        for number, at in cells:
            y[at] += x[window] if indexes is None else x[window] * (indexes[window] == number)
    return y


def unpooling(x, *args, **kwargs):
    return upsampling(x, None, *args, **kwargs)


def pyramid(x, pyramid_height, pooling):
    levels = []
    for level in range(pyramid_height):
        ksize = numpy.ceil(numpy.divide(x.shape[2:], 2**level)).astype(int)
        levels.append(max_pooling(x, ksize, pad=(ksize * 2**level - x.shape[2:]) // 2).reshape(len(x), -1, 1, 1))
    return numpy.concatenate(levels, 1)


def bad_windows(*shape):
    return [
        Bad(ValueError, "ksize must be at least 1", real(*shape), 0),
        Bad(ValueError, "stride must be at least 1", real(*shape), 2, 0),
        Bad(ValueError, "pad must be at least 0", real(*shape), 2, 2, -1),
        Bad(ValueError, "one value for each", real(*shape), (2,) * 5),
        Bad(TypeError, "ksize must be an integer", real(*shape), 2.0),
        Bad(InvalidType, "int32", labels(*shape, high=2), 2),
    ]


def wrong_rank(name, error=ValueError):
    return [Bad(error, name, real(2, 3), 2)]


TOO_LARGE = Bad(InvalidType, "a window fits", real(1, 1, 2, 2), 5, 1)
EMPTY = "Chainer refuses an empty batch"
POOL_BAD = [
    Bad(ValueError, "pad must be smaller", real(4, 4), (2, 2), pad=(0, 2)),
    Bad(ValueError, "ignore_border", real(4, 4), (2, 2), pad=1, ignore_border=False),
    Bad(ValueError, "ksize must be at least 1", real(4, 4), (2, 0)),
    Bad(ValueError, "stride must be at least 1", real(4, 4), (2, 2), (1, -1)),
    Bad(ValueError, "1 to 2 axes", real(4, 4), (2, 2, 2)),
    Bad(ValueError, "mode.*'mean'", real(4, 4), (2, 2), mode="mean"),
    Bad(TypeError, "ksize must be an integer", real(4, 4), (2, 2.0)),
    Bad(TypeError, "stride must be an integer", real(4, 4), (2, 2), 1.5),
    Bad(TypeError, "pad must be an integer", real(4, 4), (2, 2), pad=(0.0, 0)),
    Bad(TypeError, "sequence", real(4, 4), 2),
    Bad(InvalidType, "int32", labels(4, 4, high=2), (2, 2)),
]

RECORDS = [
    Record(
        "max_pooling_2d",
        max_pooling,
        [
            Case(real(2, 8, 8, 7), 3, 2, 1).on_cudnn(),
            Case(real(3, 3, 5, 5), 2).on_cudnn(),
            Case(real(3, 3, 5, 6), 2, cover_all=False, return_indices=True),
            Case(real(1, 4, 20, 19), (17, 16), (2, 5), (1, 0)).on_cudnn(),
            Case(real(0, 3, 4, 4), 2).unlike_chainer(EMPTY),
        ],
        [*bad_windows(1, 1, 4, 4), *wrong_rank("max_pooling_2d"), TOO_LARGE],
    ),
    Record("max_pooling_1d", max_pooling, [Case(real(2, 3, 9), 3, 1, 1)], wrong_rank("max_pooling_1d")),
    Record("max_pooling_3d", max_pooling, [Case(real(1, 2, 5, 4, 6), (3, 2, 3), 2, (1, 0, 1)).on_cudnn()]),
    Record(
        "max_pooling_nd",
        max_pooling,
        [Case(real(1, 2, 3, 4, 2, 5), (2, 2, 1, 2), return_indices=True)],
        wrong_rank("max_pooling_nd"),
    ),
    Record(
        "average_pooling_2d",
        average_pooling,
        [
            Case(real(2, 8, 8, 7), 3, 2, 1).on_cudnn(),
            Case(real(2, 4, 7, 7), 7, 1).on_cudnn(),
            Case(real(2, 3, 12, 11), (12, 11)).on_cudnn(),
        ],
        [*bad_windows(1, 1, 4, 4), *wrong_rank("average_pooling_2d", InvalidType), TOO_LARGE],
    ),
    Record("average_pooling_1d", average_pooling, [Case(real(2, 3, 9), 2, 3, 2)], wrong_rank("average_pooling_1d")),
    Record("average_pooling_3d", average_pooling, [Case(real(1, 2, 5, 4, 6), 2, 2, 1, pad_value=None).on_cudnn()]),
    Record(
        "average_pooling_nd",
        average_pooling,
        [Case(real(2, 3, 5, 4), (3, 2), 1, 1, pad_value=None).on_cudnn()],
        [Bad(ValueError, "pad_value", real(1, 1, 4), 2, pad_value=1)],
    ),
    Record(
        "pool",
        pool,
        [
            Case(real(2, 2, 3, 8, 7), (3, 3), 2, 1).on_cudnn(),
            Case(real(1, 12), (2, 2), ignore_border=False),
            Case(real(5, 8, 7), (3, 3), 2, 1, "sum"),
            Case(real(5, 8, 7), (3, 3), 2, mode="average_inc_pad", ignore_border=False),
            Case(real(5, 8, 7), (3, 3), 2, 1, "average_exc_pad").on_cudnn(),
            Case(real(3, 1, 4), (2, 2)),
        ],
        POOL_BAD,
        not_in_chainer="it is Theano's",
    ),
    Record(
        "unpooling_2d",
        unpooling,
        [Case(real(2, 8, 3, 4), 2, cover_all=False), Case(real(2, 3, 3, 4), 3, 2, 1, outsize=(5, 6))],
        [
            *bad_windows(1, 1, 4, 4),
            *wrong_rank("unpooling_2d", InvalidType),
            Bad(InvalidType, "outsize", real(1, 1, 2, 2), 2, outsize=(3, 5)),
        ],
    ),
    Record("unpooling_1d", unpooling, [Case(real(2, 3, 4), 1, 2)], wrong_rank("unpooling_1d")),
    Record("unpooling_3d", unpooling, [Case(real(1, 2, 2, 3, 2), (2, 1, 2))]),
    Record("unpooling_nd", unpooling, [Case(real(2, 8, 3, 4), 2, outsize=(7, 8), cover_all=False)]),
    Record(
        "upsampling_2d",
        upsampling,
        [
            Case(real(2, 8, 3, 4), labels(2, 8, 3, 4, high=9), 3, 2, 1),
            Case(real(3, 3, 2, 3), labels(3, 3, 2, 3, high=4, dtype="int64"), 2, outsize=(5, 6), cover_all=False),
        ],
        [
            Bad(IndexError, r"index 4 .*\[0, 4\)", real(1, 1, 1, 2), given([[[[0, 4]]]]), 2),
            Bad(IndexError, "index -1", real(1, 1, 1, 2), given([[[[-1, 0]]]]), 2),
            Bad(InvalidType, "one shape", real(1, 1, 2, 2), labels(4, high=4), 2),
            Bad(InvalidType, "integer", real(1, 1, 2, 2), real(1, 1, 2, 2), 2),
        ],
    ),
    Record(
        "spatial_pyramid_pooling_2d",
        pyramid,
        [Case(real(2, 3, 12, 10), 2, "max"), Case(real(2, 3, 7, 6), 3, "max")],
        [
            Bad(ValueError, "pooling", real(1, 1, 4, 4), 2),
            Bad(ValueError, "pyramid_height", real(1, 1, 4, 4), 0, "max"),
        ],
    ),
]
