import numpy

from tests.records.kit import Bad, Case, InvalidType, Record, given, labels, real


def each(value, ndim):
    return (value,) * ndim if numpy.ndim(value) == 0 else tuple(value)


def links(size, out, ksize, stride, pad, dilate):
    """Every (tap, window, input cell) that is not padding."""
    stride, pad, dilate = (numpy.array(each(value, len(size)), int) for value in (stride, pad, dilate))
    for window in numpy.ndindex(*out):
        for tap in numpy.ndindex(*ksize):
            cell = numpy.array(window, int) * stride - pad + numpy.array(tap, int) * dilate
            if ((cell >= 0) & (cell < size)).all():
                yield (..., *tap), (..., *window), (..., *cell)


def windows_in(size, ksize, stride, pad, dilate, cover_all):
    axes = zip(size, ksize, *(each(value, len(size)) for value in (stride, pad, dilate)))
    rounded = numpy.ceil if cover_all else numpy.floor
    return tuple(int(rounded((n + 2 * p - (k - 1) * d - 1) / s)) + 1 for n, k, s, p, d in axes)


def size_from(out, ksize, stride, pad, dilate):
    axes = zip(out, ksize, *(each(value, len(out)) for value in (stride, pad, dilate)))
    return tuple(s * (n - 1) + (k - 1) * d + 1 - 2 * p for n, k, s, p, d in axes)


def ungrouped(W, groups):
    """Block-diagonal filters."""
    full, rows, columns = numpy.zeros((len(W), W.shape[1] * groups, *W.shape[2:])), len(W) // groups, W.shape[1]
    for g in range(groups):
        full[g * rows : (g + 1) * rows, g * columns : (g + 1) * columns] = W[g * rows : (g + 1) * rows]
    return full


def biased(y, b):
    return y if b is None else y + b.reshape(b.shape + (1,) * (y.ndim - 2))


def convolution(x, W, b=None, stride=1, pad=0, cover_all=False, dilate=1, groups=1):
    W, out = ungrouped(W, groups), windows_in(x.shape[2:], W.shape[2:], stride, pad, dilate, cover_all)
    y = numpy.zeros((len(x), len(W), *out))
    for tap, window, cell in links(x.shape[2:], out, W.shape[2:], stride, pad, dilate):
        y[window] += x[cell] @ W[tap].T
    return biased(y, b)


def deconvolution(x, W, b=None, stride=1, pad=0, outsize=None, dilate=1, groups=1):
    W, size = ungrouped(W, groups), outsize or size_from(x.shape[2:], W.shape[2:], stride, pad, dilate)
    y = numpy.zeros((len(x), W.shape[1], *size))
    for tap, window, cell in links(size, x.shape[2:], W.shape[2:], stride, pad, dilate):
        y[cell] += x[window] @ W[tap]
    return biased(y, b)


def depthwise(x, W, b=None, stride=1, pad=0):
    planes = [convolution(x[:, [c]], W[:, [c]], None, stride, pad) for c in range(x.shape[1])]
    return biased(numpy.concatenate(planes, 1), b)


def im2col(x, ksize, stride=1, pad=0, cover_all=False, dilate=1):
    ksize, channels = each(ksize, 2), x.shape[1]
    picks = numpy.eye(channels * ksize[0] * ksize[1]).reshape(-1, channels, *ksize)
    return convolution(x, picks, None, stride, pad, cover_all, dilate)


def col2im(x, ksize, stride=1, pad=0, outsize=None, dilate=1):
    return deconvolution(
        x, numpy.eye(x.shape[1]).reshape(x.shape[1], -1, *each(ksize, 2)), None, stride, pad, outsize, dilate
    )


def bad_inputs(name, x, W):
    return [
        Bad(ValueError, f"{name}: dilate must be at least 1", x, W, dilate=0),
        Bad(ValueError, f"{name}: stride must be at least 1", x, W, stride=0),
        Bad(ValueError, f"{name}: pad must be at least 0", x, W, pad=-1),
        Bad(ValueError, f"{name}: groups must be at least 1", x, W, groups=0),
        Bad(TypeError, f"{name}: stride must be an integer", x, W, stride=1.5),
        Bad(InvalidType, r"b of shape \(2,\)", x, W, real(3)),
        Bad(InvalidType, "x of 2 channels", real(1, 3, 4, 4), W),
        Bad(InvalidType, "int32", labels(1, 2, 4, 4, high=2), W),
        Bad(InvalidType, "4 axes", real(1, 2, 4), W),
        Bad(InvalidType, "one dtype", x, W, given([1.0, 2.0], "float64")),
    ]


IMAGE, FILTERS = real(1, 2, 4, 4), real(2, 2, 3, 3)
EMPTY = "Chainer fails on an empty batch"

RECORDS = [
    Record(
        "convolution_2d",
        convolution,
        [
            Case(real(2, 8, 6, 5), real(8, 8, 3, 3), real(8), stride=(2, 1), pad=1).on_cudnn(),
            Case(real(2, 3, 5, 5), real(4, 3, 3, 3), pad=(3, 1)).on_cudnn(),
            Case(real(2, 4, 7, 8), real(6, 2, 3, 3), real(6), stride=[1, 2], pad=2, dilate=(2, 3), groups=2).on_cudnn(),
            Case(real(2, 3, 6, 7), real(2, 3, 3, 3), real(2), stride=3, cover_all=True),
            Case(real(2, 3, 4, 5), real(4, 3, 1, 1), real(4)).on_cudnn(),
            Case(real(1, 1, 3, 3), real(5, 1, 3, 3)).on_cudnn(),
            Case(real(2, 3, 4, 4, differentiable=False), real(2, 3, 3, 3), real(2)).on_cudnn(),
            Case(real(0, 2, 5, 5), real(3, 2, 3, 3), real(3)).unlike_chainer(EMPTY),
        ],
        [
            *bad_inputs("convolution_2d", IMAGE, FILTERS),
            Bad(InvalidType, "window fits", real(1, 2, 2, 4), FILTERS),
            Bad(ValueError, "groups that divide", IMAGE, real(3, 1, 3, 3), groups=2),
        ],
    ),
    Record(
        "convolution_nd",
        convolution,
        [
            Case(real(2, 2, 3, 2, 3, 4), real(3, 2, 2, 1, 2, 2), real(3), stride=(1, 1, 2, 2), pad=(0, 1, 0, 1)),
            Case(real(2, 3), real(4, 3), real(4)),
        ],
        [Bad(InvalidType, "same number of axes", IMAGE, real(2, 2, 3))],
        dtypes=("float64", "float32"),
    ),
    Record(
        "convolution_1d",
        convolution,
        [
            Case(real(2, 4, 9), real(6, 2, 3), real(6), 2, 1, False, 2, 2).on_cudnn(),
            Case(real(2, 2, 4), real(2, 1, 3), None, 4, 0, True, 1, 2),
        ],
        [Bad(ValueError, "convolution_1d(.|\n)*3 axes", IMAGE, FILTERS)],
    ),
    Record(
        "convolution_3d",
        convolution,
        [Case(real(2, 2, 4, 3, 5), real(3, 2, 2, 2, 3), real(3), stride=(2, 1, 2), pad=(1, 0, 1)).on_cudnn()],
        [Bad(ValueError, "convolution_3d(.|\n)*5 axes", IMAGE, FILTERS)],
    ),
    Record(
        "dilated_convolution_2d",
        lambda x, W, b, stride, pad, dilate: convolution(x, W, b, stride, pad, dilate=dilate),
        [Case(real(2, 3, 5, 6), real(2, 3, 3, 3), real(2), 1, 2, 2).on_cudnn()],
    ),
    Record(
        "depthwise_convolution_2d",
        depthwise,
        [
            Case(real(2, 8, 5, 6), real(1, 8, 3, 3), real(8), stride=(2, 1), pad=1).on_cudnn(),
            Case(real(2, 3, 5, 4), real(2, 3, 3, 3), real(6), pad=1).on_cudnn(),
        ],
        [Bad(InvalidType, "x of 3 channels", IMAGE, real(1, 3, 3, 3))],
    ),
    Record(
        "deconvolution_2d",
        deconvolution,
        [
            Case(real(2, 8, 3, 4), real(8, 8, 3, 3), real(8), stride=2, pad=1).on_cudnn(),
            Case(real(2, 4, 3, 4), real(4, 3, 3, 3), real(6), pad=1, dilate=2, groups=2).on_cudnn(),
            Case(real(2, 3, 3, 3), real(3, 2, 3, 3), stride=(2, 3), outsize=(8, 11)).on_cudnn(),
            Case(real(2, 3, 3, 3), real(3, 2, 3, 3), real(2), stride=2, outsize=(6, 8)).unlike_chainer(
                "its backward fails when only one axis is cut short"
            ),
            Case(real(2, 3, 3, 3), real(3, 2, 3, 3), stride=2, outsize=(6, 6)),
            Case(real(0, 2, 3, 3), real(2, 3, 3, 3), real(3)).unlike_chainer(EMPTY),
        ],
        [
            *bad_inputs("deconvolution_2d", IMAGE, FILTERS),
            Bad(InvalidType, "outsize from 8 to 10", IMAGE, FILTERS, stride=2, outsize=(9, 11)),
            Bad(InvalidType, "at least one cell", IMAGE, FILTERS, pad=3),
        ],
    ),
    Record(
        "deconvolution_1d",
        deconvolution,
        [Case(real(2, 4, 4), real(4, 3, 3), real(6), 2, 1, (10,), 2, 2).on_cudnn()],
        [Bad(ValueError, "deconvolution_1d(.|\n)*3 axes", IMAGE, FILTERS)],
    ),
    Record(
        "deconvolution_3d",
        deconvolution,
        [Case(real(2, 3, 3, 2, 3), real(3, 2, 2, 2, 3), real(2), stride=(2, 1, 2), pad=(1, 0, 1)).on_cudnn()],
    ),
    Record(
        "deconvolution_nd",
        deconvolution,
        [Case(real(1, 3, 2, 2, 2, 3), real(3, 2, 2, 1, 2, 2), real(2), stride=(1, 1, 2, 2))],
        [Bad(InvalidType, "outsize with one length for each of 2", IMAGE, FILTERS, outsize=(6,))],
        dtypes=("float64", "float32"),
    ),
    Record(
        "im2col",
        im2col,
        [
            Case(real(2, 3, 5, 6), 3, stride=2, pad=1, cover_all=True),
            Case(real(1, 2, 6, 5), (3, 2), dilate=(2, 1)),
            Case(real(0, 2, 4, 4), 3).unlike_chainer(EMPTY),
        ],
        [Bad(InvalidType, "window fits", IMAGE, 5), Bad(ValueError, "im2col: ksize", IMAGE, 0)],
    ),
    Record(
        "col2im",
        col2im,
        [Case(real(2, 18, 3, 4), 3, stride=2, pad=1), Case(real(1, 12, 2, 3), (3, 2), 2, 0, (8, 5), (2, 1))],
        [Bad(InvalidType, "whole windows", IMAGE, 3)],
        not_in_chainer="Chainer has no such function",
    ),
]
