import warnings

import numpy

from tests.records.kit import Bad, Case, F, InvalidType, Record, given, labels, positive, real

NEW = "Chainer does not have it"
EMPTY = "Chainer fails on an empty batch"


def standardized(x, axes, eps):
    return (x - x.mean(axes, keepdims=True)) / numpy.sqrt(x.var(axes, keepdims=True) + eps) if x.size else x


def batch_axes(x, gamma, axis):
    return (0, *range(gamma.ndim + 1, x.ndim)) if axis is None else axis


def batch_normalization(x, gamma, beta, eps=2e-5, axis=None):
    axes = batch_axes(x, gamma, axis)
    return standardized(x, axes, eps) * numpy.expand_dims(gamma, axes) + numpy.expand_dims(beta, axes)


def fixed_batch_normalization(x, gamma, beta, mean, var, eps=2e-5, axis=None):
    gamma, beta, mean, var = (numpy.expand_dims(p, batch_axes(x, gamma, axis)) for p in (gamma, beta, mean, var))
    return (x - mean) / numpy.sqrt(var + eps) * gamma + beta


def layer_normalization(x, gamma, beta, eps=1e-5):
    return standardized(x, -1, eps) * gamma + beta


def rms_normalization(x, gamma, eps=1e-6):
    return x / numpy.sqrt((x * x).mean(-1, keepdims=True) + eps) * gamma


def group_normalization(x, groups, gamma, beta, eps=1e-5):
    y = standardized(x.reshape(len(x), groups, -1), 2, eps).reshape(x.shape) if x.size else x
    return numpy.moveaxis(numpy.moveaxis(y, 1, -1) * gamma + beta, -1, 1)


def instance_normalization(x, gamma=None, beta=None, eps=1e-5):
    return group_normalization(x, x.shape[1], 1 if gamma is None else gamma, 0 if beta is None else beta, eps)


def batch_renormalization(x, gamma, beta, rmax, dmax, eps=2e-5, running_mean=None, running_var=None):
    axes, running_std = batch_axes(x, gamma, None), numpy.sqrt(running_var + eps)
    r = numpy.clip(numpy.sqrt(x.var(axes) + eps) / running_std, 1 / rmax, rmax)
    d = numpy.clip((x.mean(axes) - running_mean) / running_std, -dmax, dmax)
    return batch_normalization(x, gamma * r, beta + gamma * d, eps)


def deprecated_fixed_renormalization(*args):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return F.fixed_batch_renormalization(*args)


def fixed_decorrelated(x, mean, projection, groups):
    rows = numpy.moveaxis(x, 1, -1)
    centred = rows.reshape(-1, *mean.shape) - mean
    return numpy.moveaxis(numpy.einsum("gij,ngj->ngi", projection, centred).reshape(rows.shape), -1, 1)


def decorrelated(x, groups, eps=2e-5):
    if not x.size:
        return x
    rows = numpy.moveaxis(x, 1, -1).reshape(-1, groups, x.shape[1] // groups)
    centred = rows - rows.mean(0)
    values, vectors = numpy.linalg.eigh(numpy.einsum("ngi,ngj->gij", centred, centred) / len(rows))
    projection = numpy.einsum("gik,gk,gjk->gij", vectors, (values + eps) ** -0.5, vectors)
    return fixed_decorrelated(x, rows.mean(0), projection, groups)


def normalize(x, eps=1e-5, axis=1):
    return x / (numpy.sqrt((x * x).sum(axis, keepdims=True)) + eps)


def local_response_normalization(x, n=5, k=2, alpha=1e-4, beta=0.75):
    sums = [(x[:, max(c - n // 2, 0) : c + n // 2 + 1] ** 2).sum(1) for c in range(x.shape[1])]
    return x / (k + alpha * numpy.stack(sums, 1)) ** beta


def affine(*shape):
    return positive(*shape), real(*shape)


def batch_record(name, reference, parameters):
    cases = [
        Case(real(3, 8, 2, 4), *parameters(8)).on_cudnn(),
        Case(real(7, 3), *parameters(3), eps=0.1).on_cudnn(),
        Case(real(4, 3, 5, 3), *parameters(3), axis=(0, 1, 2)).on_cudnn(),
        Case(real(2, 3, 3, 1, 5), *parameters(3)).on_cudnn(),
        Case(real(5, 3, 3, 3), *parameters(3, 3)),
        Case(real(3, 6, 5), *parameters(3, 5), axis=1),
        Case(real(3, 7), *parameters(3), axis=-1).unlike_chainer("Chainer has no negative axis"),
        Case(real(7), *parameters()).unlike_chainer("Chainer fails on parameters with no axis"),
        Case(real(0, 3, 2), *parameters(3)).unlike_chainer(EMPTY),
    ]
    bad = [
        Bad(InvalidType, rf"{name}(.|\n)*gamma of shape \(3,\)", real(4, 3), *parameters(2)),
        Bad(InvalidType, "batch axis", real(3), *parameters(3)),
        Bad(InvalidType, "int32", labels(4, 2, high=3), *parameters(2)),
        Bad(InvalidType, "one dtype", real(4, 2), given([1.0, 2.0], "float64"), *parameters(2)[1:]),
        Bad(InvalidType, "axis is 2", real(4, 2), *parameters(2), axis=(0, 2)),
        Bad(ValueError, "eps", real(4, 2), *parameters(2), eps=-1),
    ]
    return Record(name, reference, cases, bad)


# So far from the batch's that both corrections are clipped, and the gradient is the true one.
FAR_STATISTICS = {
    "running_mean": given([90.0, -5.0, 5.0], differentiable=False),
    "running_var": given([400.0, 0.001, 9.0], differentiable=False),
}

RECORDS = [
    batch_record("batch_normalization", batch_normalization, affine),
    batch_record(
        "fixed_batch_normalization", fixed_batch_normalization, lambda *s: (*affine(*s), real(*s), positive(*s))
    ),
    Record(
        "layer_normalization",
        layer_normalization,
        [
            Case(real(5, 24), *affine(24)),
            Case(real(3, 7), *affine(7), eps=0.1),
            Case(real(2, 3, 24), *affine(24)).unlike_chainer("Chainer takes only matrices"),
            Case(real(7), *affine(7)).unlike_chainer("Chainer takes only matrices"),
            Case(real(0, 7), *affine(7)).unlike_chainer(EMPTY),
        ],
        [
            Bad(InvalidType, r"beta of shape \(3,\)", real(2, 3), real(3), real(2)),
            Bad(InvalidType, "float64", real(2, 1), given([1.0], "float64"), given([1.0], "float64")),
            Bad(InvalidType, "one axis", real(), *affine()),
        ],
    ),
    Record(
        "rms_normalization",
        rms_normalization,
        [Case(real(2, 3, 24), real(24)), Case(real(3, 24), real(24), 0.1), Case(real(0, 7), real(7))],
        [Bad(InvalidType, r"rms_normalization(.|\n)*gamma of shape \(3,\)", real(2, 3), real(2))],
        not_in_chainer=NEW,
    ),
    Record(
        "group_normalization",
        group_normalization,
        [
            Case(real(3, 8, 2, 4), 2, *affine(8)),
            Case(real(2, 9, 5), 3, *affine(9), eps=0.1),
            Case(real(1, 3, 3, 1, 5), 1, *affine(3)),
            Case(real(4, 15), 3, *affine(15)),
            Case(real(2, 260, 2), 1, *affine(260)),
            Case(real(0, 4, 3), 2, *affine(4)).unlike_chainer(EMPTY),
        ],
        [
            Bad(ValueError, "4 channels, got 3", real(2, 4, 3), 3, *affine(4)),
            Bad(ValueError, "got 0", real(2, 4, 3), 0, *affine(4)),
            Bad(TypeError, "groups", real(2, 4, 3), 2.0, *affine(4)),
            Bad(InvalidType, r"gamma of shape \(4,\)", real(2, 4, 3), 2, *affine(2)),
            Bad(InvalidType, "batch, channels", real(4), 2, *affine(4)),
        ],
    ),
    Record(
        "instance_normalization",
        instance_normalization,
        [
            Case(real(3, 8, 2, 4), *affine(8)),
            Case(real(2, 3, 7), eps=0.1),
            Case(real(2, 3, 7), real(3)),
            Case(real(2, 1, 3, 3), beta=real(1)),
        ],
        [
            Bad(InvalidType, "spatial", real(2, 3)),
            Bad(InvalidType, r"instance_normalization(.|\n)*gamma of shape \(3,\)", real(2, 3, 4), real(4)),
        ],
        not_in_chainer=NEW,
    ),
    Record(
        "batch_renormalization",
        batch_renormalization,
        [
            Case(real(5, 3, 3), *affine(3), 2, 0.5, **FAR_STATISTICS),
            Case(real(7, 3), *affine(3), 1, 0, 0.1, **FAR_STATISTICS),
        ],
        [
            Bad(TypeError, "required", real(4, 3), *affine(3), 2, 1),
            Bad(ValueError, "rmax", real(4, 3), *affine(3), 0.5, 1, **FAR_STATISTICS),
            Bad(InvalidType, r"running_mean of shape \(2,\)", real(4, 2), *affine(2), 2, 1, **FAR_STATISTICS),
        ],
    ),
    Record(
        "fixed_batch_renormalization",
        fixed_batch_normalization,
        [Case(real(5, 3, 3), *affine(3), *[positive(3, differentiable=False)] * 2, 0.1)],
        function=deprecated_fixed_renormalization,
    ),
    Record(
        "decorrelated_batch_normalization",
        decorrelated,
        [
            Case(real(5, 6, 3), groups=2),
            Case(real(3, 4), groups=1, eps=0.1).unlike_chainer("Chainer divides by a difference of equal eigenvalues"),
            Case(real(0, 4), groups=2).unlike_chainer(EMPTY),
        ],
        [Bad(InvalidType, "multiple of 4", real(5, 6), groups=4), Bad(ValueError, "got 0", real(5, 6), groups=0)],
    ),
    Record(
        "fixed_decorrelated_batch_normalization",
        fixed_decorrelated,
        [
            Case(real(5, 6, 3), real(2, 3, differentiable=False), real(2, 3, 3, differentiable=False), 2),
            Case(real(5, 6, 3), real(2, 3), real(2, 3, 3), 2).unlike_chainer("Chainer gives only x a gradient"),
        ],
        [Bad(InvalidType, r"projection of shape \(2, 3, 3\)", real(5, 6), real(2, 3), real(3, 3), 2)],
    ),
    Record(
        "normalize",
        normalize,
        [
            Case(real(3, 5)),
            Case(real(2, 3, 5), 0.1, (0, 2)),
            Case(real(3, 5), axis=None),
            Case(real(0, 5), axis=-1),
        ],
        [Bad(InvalidType, "normalize(.|\n)*axis is 1", real(3)), Bad(InvalidType, "int32", labels(2, 3, high=3))],
    ),
    Record(
        "local_response_normalization",
        local_response_normalization,
        [Case(real(2, 7, 3), alpha=0.5), Case(real(2, 5), 2, 1, 2.0, 0.5), Case(real(2, 2, 3, 1), n=9)],
        [Bad(InvalidType, "batch, channels", real(3)), Bad(ValueError, "got 0", real(2, 3), n=0)],
    ),
]
