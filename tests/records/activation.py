import numpy
from scipy import special

from tests.records.kit import Bad, Case, InvalidType, Record, given, labels, positive, real

NEW = "Chainer has no such function"


def wide(*shape):
    return real(*shape, low=-4, high=4)


def pointwise(name, reference, *more, cudnn=False, bad=(), **options):
    plain = Case(wide(2, 3, 4, 5))
    cases = [plain.on_cudnn() if cudnn else plain, Case(wide()), Case(wide(0, 3)), *more]
    return Record(name, reference, cases, [Bad(InvalidType, "int32", labels(3, high=2)), *bad], **options)


def elu(x, alpha=1.0):
    return numpy.where(x > 0, x, alpha * numpy.expm1(x))


def gelu(x, approximate="none"):
    if approximate == "tanh":
        return x / 2 * (1 + numpy.tanh((2 / numpy.pi) ** 0.5 * (x + 0.044715 * x**3)))
    return x * special.ndtr(x)


def log_softmax(x, axis=1):
    return x - special.logsumexp(x, axis, keepdims=True) if x.size else x


def softmax_record(name, reference):
    cases = [
        Case(wide(5, 16)).on_cudnn(),
        Case(wide(2, 3, 4, 5)).on_cudnn(),
        Case(wide(3, 2, 7), axis=0).on_cudnn(),
        Case(wide(2, 2, 1201), axis=-1).on_cudnn(),
        Case(wide(6), axis=0).on_cudnn(),
        Case(wide(0, 3)),
    ]
    return Record(name, reference, cases, [Bad(InvalidType, f"{name}(.|\n)*axis is 1", real(3))])


def cross_entropy(x, t, normalize=True, class_weight=None, ignore_label=-1, reduce="mean", soft_target_loss=None):
    log_y = log_softmax(x)
    if t.ndim == x.ndim:
        losses = (t * (numpy.log(t) * (soft_target_loss == "kl-divergence") - log_y)).sum(1)
        return losses if reduce == "no" else losses.sum() / len(x)
    losses = numpy.zeros(t.shape)
    for at in zip(*numpy.nonzero(t != ignore_label)):
        losses[at] = -log_y[(at[0], t[at], *at[1:])] * (1 if class_weight is None else class_weight[t[at]])
    return losses if reduce == "no" else losses.sum() / max((t != ignore_label).sum() if normalize else len(x), 1)


def dense_cross_entropy(x, t, reduce="mean"):
    losses = -(t * log_softmax(x)).sum(1)
    return losses if reduce == "no" else losses.mean()


def accuracy(y, t, ignore_label=None):
    counted = t != ignore_label
    return (y.argmax(1).reshape(t.shape) == t)[counted].mean() if counted.any() else 0.0


def linear(x, W, b=None, n_batch_axes=1):
    return x.reshape(*x.shape[:n_batch_axes], W.shape[1]) @ W.T + (0 if b is None else b)


def seeded_mask(shape, ratio, seed):
    """Philox4x32-10 one block at a time, in Python's integers."""
    words = []
    for block in range(-(-int(numpy.prod(shape)) // 4)):
        c, key = [block, 0, 2**32 - 1, 2**32 - 1], [seed % 2**32, seed >> 32]
        for _ in range(10):
            (h0, l0), (h1, l1) = divmod(0xD2511F53 * c[0], 2**32), divmod(0xCD9E8D57 * c[2], 2**32)
            c = [h1 ^ c[1] ^ key[0], l1, h0 ^ c[3] ^ key[1], l0]
            key = [(key[0] + 0x9E3779B9) % 2**32, (key[1] + 0xBB67AE85) % 2**32]
        words += c
    return (numpy.array(words[: int(numpy.prod(shape))]).reshape(shape) >= int(ratio * 2**32)) / (1 - ratio)


def dropout(x, ratio=0.5, seed=None, mask=None):
    return x * (seeded_mask(x.shape, ratio, seed) if mask is None else mask)


SOFT = given([[0.25, 0.25, 0.5], [0.125, 0.625, 0.25]], differentiable=False)

RECORDS = [
    pointwise("relu", lambda x: numpy.maximum(x, 0), cudnn=True),
    pointwise("sigmoid", special.expit, Case(given([-100.0, 100.0])), cudnn=True),
    pointwise("tanh", numpy.tanh, cudnn=True),
    pointwise(
        "clipped_relu",
        lambda x, z=20.0: x.clip(0, z),
        Case(wide(40), z=0.7).on_cudnn(),
        cudnn=True,
        bad=[Bad(ValueError, "z must be positive, got -1", real(2), -1.0)],
    ),
    pointwise("relu6", lambda x: x.clip(0, 6), Case(given([-1.0, 3.0, 7.0])), cudnn=True),
    pointwise("leaky_relu", lambda x, slope=0.2: numpy.where(x > 0, x, slope * x), Case(wide(9), slope=-0.5)),
    pointwise("elu", elu, Case(wide(9), alpha=0.3)),
    pointwise("selu", lambda x, alpha=1.6732632423543772, scale=1.0507009873554805: scale * elu(x, alpha)),
    pointwise("softplus", lambda x, beta=1.0: numpy.logaddexp(0, beta * x) / beta, Case(wide(9), beta=40.0)),
    pointwise("hard_sigmoid", lambda x: (0.2 * x + 0.5).clip(0, 1)),
    pointwise("silu", lambda x: x * special.expit(x), not_in_chainer=NEW),
    pointwise(
        "gelu",
        gelu,
        Case(wide(9), approximate="tanh"),
        bad=[Bad(ValueError, "'erf'", real(2), "erf")],
        not_in_chainer=NEW,
    ),
    softmax_record("softmax", lambda x, axis=1: numpy.exp(log_softmax(x, axis))),
    softmax_record("log_softmax", log_softmax),
    Record(
        "softmax_cross_entropy",
        cross_entropy,
        [
            Case(wide(6, 8), labels(6, low=-1, high=8)).on_cudnn(),
            Case(wide(2, 3, 4, 5), labels(2, 4, 5, low=-1, high=3), normalize=False).on_cudnn(),
            Case(wide(2, 3, 4), labels(2, 4, high=4), ignore_label=3, reduce="no").unlike_chainer("it indexes with 3"),
            Case(wide(7, 3), labels(7, high=3, dtype="int64"), class_weight=positive(3, differentiable=False)),
            Case(wide(2, 1100), labels(2, high=1100), reduce="no"),
            Case(wide(2, 4), given([-1, -1])),
            Case(wide(0, 4), labels(0, high=4)).unlike_chainer("it fails on an empty batch"),
            Case(wide(2, 3), SOFT),
            Case(wide(2, 3), SOFT, soft_target_loss="kl-divergence", reduce="no"),
        ],
        [
            Bad(IndexError, r"label 3 is outside the range \[0, 3\)", real(2, 3), given([0, 3])),
            Bad(ValueError, "label -2", real(2, 3), given([-2, 1])),
            Bad(InvalidType, r"t is int32 \(3,\)", real(2, 3), given([0, 1, 2])),
            Bad(ValueError, "'sum'", real(2, 3), given([0, 1]), reduce="sum"),
        ],
    ),
    Record(
        "dense_softmax_cross_entropy",
        dense_cross_entropy,
        [Case(wide(4, 5), positive(4, 5)), Case(wide(2, 3, 4), positive(2, 3, 4), reduce="no")],
        [Bad(InvalidType, "one shape", real(2, 3), real(2, 4))],
        not_in_chainer=NEW,
    ),
    Record(
        "accuracy",
        accuracy,
        [
            Case(wide(20, 3), labels(20, low=-1, high=3)),
            Case(wide(4, 3, 5), labels(4, 5, high=3), ignore_label=1),
            Case(wide(9, 2, 1), labels(9, high=2)),
            Case(wide(2, 3), given([1, 1]), ignore_label=1),
        ],
        [Bad(InvalidType, "accuracy", real(2, 3), given([0, 1, 2]))],
        differentiable=False,
    ),
    Record(
        "linear",
        linear,
        [
            Case(real(8, 16), real(24, 16), real(24)),
            Case(real(3, 2, 5), real(7, 10)),
            Case(real(2, 3, 5), real(4, 5), real(4), n_batch_axes=2),
            Case(real(0, 3), real(4, 3), real(4)).unlike_chainer("it fails on an empty batch"),
        ],
        [
            Bad(InvalidType, r"linear(.|\n)*\(4, 5\)", real(2, 3), real(4, 5)),
            Bad(InvalidType, "b is float64", real(2, 3), real(4, 3), given([0.0] * 4, "float64")),
        ],
    ),
    Record(
        "dropout",
        dropout,
        [
            Case(real(2, 3, 4, 5), 0.3, seed=2**40 + 5).unlike_chainer(NEW),
            Case(real(11), seed=0).unlike_chainer(NEW),
            Case(real(2, 2), mask=given([[0.0, 2.0], [2.0, 2.0]], differentiable=False)),
        ],
        [Bad(ValueError, "ratio must be in .* got 1", real(3), 1), Bad(TypeError, "seed", real(3), seed=0.5)],
    ),
    Record(
        "dropout_2d",
        lambda x, ratio, seed: x * seeded_mask((*x.shape[:2], 1, 1), ratio, seed),
        [Case(real(3, 4, 2, 2), 0.4, seed=7)],
        [Bad(InvalidType, "dropout_2d", real(3, 4))],
        not_in_chainer=NEW,
    ),
]
