import numpy

from tests.records.kit import Bad, Case, F, InvalidType, Record, Tensor, given, labels, real

S = numpy.s_
MASK = [[True, False, True], [False, False, True]]


def mask(*shape):
    return Tensor(lambda rng: rng.uniform(size=shape) < 0.5, False, True)


def permutate(x, indices, axis=0, inv=False):
    return x.take(numpy.argsort(indices) if inv else indices, axis)


def scatter_add(a, slices, b):
    numpy.add.at(a, slices, b)
    return a


def split_axis(x, cuts, axis, force_tuple=True):
    return numpy.split(x, cuts, axis)


def transpose_sequence(xs):
    return [numpy.stack([x[t] for x in xs if len(x) > t]) for t in range(len(xs[0]))]


def pad_sequence(xs, length=None, padding=0):
    y = numpy.full((len(xs), length or max(map(len, xs)), *xs[0].shape[1:]), padding, xs[0].dtype)
    for row, x in zip(y, xs):
        row[: len(x)] = x
    return y


def depth2space(x, r):
    n, depth, h, w = x.shape
    c = depth // r**2
    y = numpy.empty((n, c, h * r, w * r))
    for i, j in numpy.ndindex(r, r):
        y[:, :, i::r, j::r] = x[:, (i * r + j) * c :][:, :c]
    return y


def space2depth(x, r):
    return numpy.concatenate([x[:, :, i::r, j::r] for i, j in numpy.ndindex(r, r)], 1)


def sum_to(x, shape):
    x = x.sum(tuple(range(x.ndim - len(shape))))
    return x.sum(tuple(i for i, n in enumerate(shape) if n == 1), keepdims=True)


def padded(mode, widths=((1, 2), (5, 0)), **keywords):
    case = Case(real(3, 4), widths, mode, **keywords)
    return case.unlike_chainer("its gradient leaves out the padding")


def overlapping_slices(x):
    return x[0] * x[1] + x[0] + x[1:, :][0] + (x * x)[2] + x[::-1][0]


def as_strided(x, shape, strides, storage_offset=0):
    cells = x.ravel()[storage_offset:]
    return numpy.lib.stride_tricks.as_strided(cells, shape, [step * x.itemsize for step in strides]).copy()


def resize_images(x, size, mode="bilinear", align_corners=True):
    for axis, new in zip((2, 3), size):
        old = x.shape[axis]
        at = numpy.linspace(0, old - 1, new) if align_corners else (numpy.arange(new) + 0.5) * old / new - 0.5
        at = numpy.arange(new) * old // new if mode == "nearest" else at
        x = numpy.apply_along_axis(lambda line, at: numpy.interp(at, range(len(line)), line), axis, x, at)
    return x


def affine_grid(theta, size):
    y, x = numpy.meshgrid(*[numpy.linspace(-1, 1, n) for n in size], indexing="ij")
    return numpy.tensordot(theta, [x, y, numpy.ones(size)], 1)


def sample(x, grid):
    across, along = (
        numpy.maximum(1 - abs((grid[:, i, ..., None] + 1) * (n - 1) / 2 - numpy.arange(n)), 0)
        for i, n in enumerate(x.shape[:1:-1])
    )
    return numpy.einsum("nchw,nijh,nijw->ncij", x, along, across)


def two_results(a, b):
    return a * a * b, a + b


RECORDS = [
    Record(
        "reshape",
        numpy.reshape,
        [Case(real(2, 3, 4), (4, -1)), Case(real(1), ()), Case(real(0, 3), (3, 0))],
        [Bad(InvalidType, r"reshape(.|\n)*\(4, -1\)", real(2, 3), (4, -1))],
    ),
    Record(
        "transpose",
        numpy.transpose,
        [Case(real(2, 3, 4)), Case(real(2, 3, 4), (1, -1, 0))],
        [Bad(InvalidType, "each axis", real(2, 3), (0, 0))],
    ),
    Record(
        "cast",
        lambda x: x,
        [Case(real(2, 3))],
        function=lambda x: F.cast(F.cast(x, "float64"), x.dtype),
    ),
    Record(
        "broadcast_to",
        numpy.broadcast_to,
        [Case(real(3, 1), (2, 3, 4)), Case(real(1), (0,))],
        [Bad(InvalidType, "broadcast_to", real(3), (3, 2))],
    ),
    Record("broadcast", numpy.broadcast_arrays, [Case(real(3, 1), real(4), real())]),
    Record("sum_to", sum_to, [Case(real(2, 3, 4), (3, 1))], [Bad(InvalidType, "sum_to", real(2, 3), (2,))]),
    Record(
        "get_item",
        lambda x, slices: x[slices],
        [
            Case(real(4, 8), given([3, 0, 3, -1])),
            Case(real(3, 4, 5), S[1, ::-2, None]),
            Case(real(3), 2),
            Case(real(4, 3), [0, 2, 0]),
            Case(real(4, 3), []),
            Case(real(2, 3, 4), (S[:], given([[0], [2]]), given([1, 1, -1]))),
            Case(real(2, 3, 4), (1, S[1:], [0, 3, 3])),
            Case(real(2, 3, 4), given(MASK)),
            Case(real(2, 4, 3, 2), (S[:], given([1, 1, 0], "int64"))),
        ],
        [
            Bad(IndexError, "get_item: index 3", real(3), 3),
            Bad(IndexError, "get_item: index -4", real(3), given([0, -4])),
            Bad(IndexError, "get_item: index 3", real(2, 3), (given([0, 0]), given([1, 3]))),
            Bad(IndexError, "mask", real(3, 2), given(MASK)),
            Bad(IndexError, "broadcast", real(3, 3), ([0, 1], [0, 1, 2])),
            Bad(IndexError, "too many", real(3), ([0], [0])),
            Bad(IndexError, "integer", real(3), 1.0),
        ],
    ),
    Record("overlapping_slices", overlapping_slices, [Case(real(3, 4))], function=overlapping_slices),
    Record(
        "scatter_add",
        scatter_add,
        [
            Case(real(4, 3), given([1, 3, 1]), real(3, 3)),
            Case(real(4, 3), S[1:3, 0], real(2)),
            Case(real(2, 3, 4), ([0, 0], S[1:], [3, 3]), real(2, 2)),
        ],
        [Bad(ValueError, "shape of", real(3), [0, 0], real(1))],
    ),
    Record(
        "select_item",
        lambda x, t: x[numpy.arange(len(t)), t],
        [Case(real(4, 3), given([2, 0, -1, 1])), Case(real(0, 3), labels(0, high=3))],
        [
            Bad(IndexError, r"select_item: index 3 .*\[0, 3\)", real(2, 3), given([3, 0])),
            Bad(InvalidType, "each row", real(2, 3), given([0])),
        ],
    ),
    Record(
        "permutate",
        permutate,
        [Case(real(3, 4), given([2, 0, 1])), Case(real(2, 3, 4), given([2, 0, 1]), axis=1, inv=True)],
        [Bad(IndexError, "permutate: index 3", real(3), given([0, 1, 3]))],
    ),
    Record(
        "one_hot",
        lambda t, n: (t[..., None] == numpy.arange(n)).astype(float),
        [Case(given([[0, 3], [-1, 2]]), 4)],
        [Bad(IndexError, "one_hot: label 4", given([4]), 4), Bad(InvalidType, "integer", real(2), 4)],
        differentiable=False,
        not_in_chainer="it has no one_hot",
    ),
    Record(
        "concat",
        lambda xs, axis=1: numpy.concatenate(xs, axis),
        [
            Case([real(2, 4, 2, 2), real(2, 8, 2, 2)]),
            Case((real(1, 3), real(0, 3), real(2, 3, differentiable=False), real(4, 3)), axis=-2),
            Case([real(3)], 0),
        ],
        [
            Bad(InvalidType, r"concat(.|\n)*xs\[1\] is float32 \(3, 3\)", [real(2, 3), real(3, 3)]),
            Bad(InvalidType, "float64", [real(1), given([1.0], "float64")], 0),
            Bad(InvalidType, "at least one", []),
        ],
    ),
    Record(
        "stack",
        numpy.stack,
        [Case([real(2, 3), real(2, 3)]), Case([real(2), real(2)], axis=-1), Case([real(), real()])],
        [Bad(InvalidType, "stack", [real(2), real(3)])],
    ),
    Record("hstack", numpy.hstack, [Case([real(2, 1), real(2, 3)]), Case([real(2), real(3)]), Case([real(), real()])]),
    Record("vstack", numpy.vstack, [Case([real(1, 3), real(2, 3)]), Case([real(3), real(3)])]),
    Record("dstack", numpy.dstack, [Case([real(2, 3), real(2, 3)]), Case([real(3), real(3)])]),
    Record(
        "split_axis",
        split_axis,
        [
            Case(real(2, 6, 2), 3, 1),
            Case(real(6, 2), [2, 2, -1], 0),
            Case(real(6), 1, 0, force_tuple=False),
            Case(real(6), [4, 2], 0).unlike_chainer("its gradient fails for pieces that overlap"),
        ],
        [Bad(InvalidType, "divides", real(6), 4, 0), Bad(InvalidType, "within", real(6), [7], 0)],
    ),
    Record(
        "separate",
        lambda x, axis=0: list(numpy.moveaxis(x, axis, 0)),
        [Case(real(3, 4)), Case(real(2, 3), axis=-1), Case(real(2))],
    ),
    Record(
        "transpose_sequence",
        transpose_sequence,
        [Case([real(3, 4), real(3, 4), real(1, 4)])],
        [Bad(InvalidType, "longest", [real(1, 2), real(2, 2)])],
    ),
    Record(
        "pad_sequence",
        pad_sequence,
        [Case([real(1, 2), real(3, 2)]), Case([real(2), real(0), real(1)], length=4, padding=-1)],
        [Bad(InvalidType, "longest", [real(3)], 2)],
    ),
    Record(
        "where",
        numpy.where,
        [Case(mask(3, 4), real(3, 4), real(3, 4)), Case(mask(3, 1), real(4), real())],
        [Bad(InvalidType, "boolean", real(2), real(2), real(2))],
    ),
    Record(
        "pad",
        numpy.pad,
        [
            Case(real(2, 3, 2, 2), ((0, 0), (0, 0), (1, 2), (2, 1)), "constant", constant_values=1.5),
            Case(real(2, 3), 1, "constant", constant_values=((1, 2), (3, 4))),
            *map(padded, ("edge", "wrap", "reflect", "symmetric", "minimum", "median")),
            *[padded(mode, ((1, 2), (3, 0))) for mode in ("wrap", "reflect", "symmetric")],
            padded("reflect", reflect_type="odd"),
            padded("linear_ramp", end_values=(1, -2)),
            padded("mean", stat_length=(2, 3)),
        ],
        [
            Bad(ValueError, "negative", real(2), -1, "constant"),
            Bad(TypeError, "integers", real(2), 1.5, "constant"),
            Bad(ValueError, "mode", real(2), 1, "mirror"),
            Bad(ValueError, "keyword", real(2), 1, "edge", constant_values=1),
            Bad(ValueError, "empty", real(0), 1, "edge"),
        ],
    ),
    Record("expand_dims", numpy.expand_dims, [Case(real(2, 3), -2)], [Bad(InvalidType, "axis", real(2), 2)]),
    Record(
        "squeeze",
        numpy.squeeze,
        [Case(real(1, 3, 1)), Case(real(1, 3, 1), axis=-1)],
        [Bad(ValueError, "length 1", real(1, 2), 1)],
    ),
    Record("flatten", numpy.ravel, [Case(real(2, 3))]),
    Record("swapaxes", numpy.swapaxes, [Case(real(2, 3, 4), 0, -1)]),
    Record(
        "moveaxis",
        numpy.moveaxis,
        [Case(real(2, 3, 4), 0, -1), Case(real(2, 3, 4), (0, 1), (2, 0))],
        [Bad(ValueError, "distinct", real(2, 3), (0, 0), (0, 1))],
    ),
    Record(
        "rollaxis",
        numpy.rollaxis,
        [Case(real(2, 3, 4), 2), Case(real(2, 3, 4), 0, 3), Case(real(2, 3, 4), 0, -1)],
        [Bad(InvalidType, "start", real(2, 3), 0, 3)],
    ),
    Record("flip", numpy.flip, [Case(real(2, 3), -1)]),
    Record("fliplr", numpy.fliplr, [Case(real(2, 3))], [Bad(InvalidType, "fliplr", real(2))]),
    Record("flipud", numpy.flipud, [Case(real(2, 3))]),
    Record(
        "tile",
        numpy.tile,
        [Case(real(2, 3), 2), Case(real(3), (2, 1)), Case(real(2, 3, 2), (2, 0, 1)), Case(real(), ())],
        [Bad(ValueError, "negative", real(2), -1)],
    ),
    Record(
        "repeat",
        numpy.repeat,
        [Case(real(2, 3, 2), 2, axis=1), Case(real(2, 3), 2), Case(real(2, 3), (1, 0, 3), axis=-1)],
        [Bad(ValueError, "entries", real(3), (1, 2))],
    ),
    Record("depth2space", depth2space, [Case(real(2, 8, 2, 3), 2)], [Bad(ValueError, "divide", real(1, 3, 2, 2), 2)]),
    Record("space2depth", space2depth, [Case(real(2, 3, 4, 2), 2)], [Bad(ValueError, "divide", real(1, 1, 3, 2), 2)]),
    Record(
        "diagonal",
        numpy.diagonal,
        [Case(real(3, 4)), Case(real(4, 2, 3), -2, 0, 2), Case(real(2, 3, 4), 1, -1, 1), Case(real(2, 3), 4)],
        [Bad(ValueError, "differ", real(2, 2), 0, 1, -1)],
    ),
    Record(
        "as_strided",
        as_strided,
        [Case(real(2, 4), (3, 3), (1, 2)), Case(real(6), (2, 2), (-1, 0), 3)],
        [Bad(ValueError, "x has 6", real(6), (2, 2), (1, 9))],
    ),
    Record("copy", lambda x: x, [Case(real(2, 3))], function=lambda x: F.copy(x, x.device)),
    Record(
        "resize_images",
        resize_images,
        [
            Case(real(2, 4, 3, 4), (5, 8)),
            Case(real(1, 2, 7, 3), (2, 5), align_corners=False),
            Case(real(1, 2, 3, 5), (7, 3), mode="nearest"),
            Case(real(1, 1, 1, 4), (3, 1)),
        ],
        [Bad(ValueError, "positive", real(1, 1, 2, 2), (0, 2)), Bad(InvalidType, "resize_images", real(2, 2), (2, 2))],
        not_in_chainer="it takes float32 only; tests/functions/test_array.py has its values",
    ),
    Record(
        "spatial_transformer_grid",
        affine_grid,
        [Case(real(2, 2, 3), (3, 4))],
        [Bad(InvalidType, "theta", real(2, 3), (2, 2))],
    ),
    Record(
        "spatial_transformer_sampler",
        sample,
        [Case(real(2, 3, 3, 4), real(2, 2, 4, 5, low=-2, high=2))],
        [Bad(InvalidType, "grid", real(2, 1, 3, 3), real(1, 2, 3, 3))],
    ),
    Record(
        "forget",
        two_results,
        [Case(real(2, 3), real(2, 3))],
        function=lambda a, b: F.forget(two_results, a, b),
        not_in_chainer="its forget works with backward only",
    ),
]
