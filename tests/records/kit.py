"""What an operation's record is made of. Each module beside this one has a list `RECORDS`.

Records also run under real Chainer (tests/oracle/record_operations.py), so these modules keep to Python 3.8, reach
functions only through `F` inside callables, and import PyTorch only inside references.
"""

import importlib
import pkgutil
import zlib
from pathlib import Path

import numpy

import dynchain

F = dynchain.functions
InvalidType = dynchain.utils.type_check.InvalidType
FLOATS = ("float64", "float32", "float16", "bfloat16")


class Tensor:
    """An array argument. `make(rng)` draws it; a floating-point one is cast to the dtype under test.

    `resized(lengths)`, if there is one, is the same kind of argument with its lengths replaced as that dict says.
    """

    def __init__(self, make, differentiable=True, fixed_dtype=False, resized=None):
        self.make, self.differentiable, self.fixed_dtype, self.resized = make, differentiable, fixed_dtype, resized


def real(*shape, low=-1.0, high=1.0, differentiable=True):
    def resized(lengths):
        return real(*[lengths.get(n, n) for n in shape], low=low, high=high, differentiable=differentiable)

    return Tensor(lambda rng: rng.uniform(low, high, shape), differentiable, resized=resized)


def positive(*shape, differentiable=True):
    return real(*shape, low=0.5, high=2.0, differentiable=differentiable)


def labels(*shape, high, low=0, dtype="int32"):
    def resized(lengths):
        return labels(
            *[lengths.get(n, n) for n in shape], high=max(lengths.get(high, high), low + 1), low=low, dtype=dtype
        )

    return Tensor(lambda rng: numpy.asarray(rng.randint(low, high, shape), dtype), False, True, resized)


def given(values, dtype=None, differentiable=True):
    """These very values. Floats follow the dtype under test unless `dtype` is given; integers default to int32."""
    array = numpy.asarray(values, dtype)
    if dtype is None and array.dtype.kind == "i":
        array = array.astype("int32")
    is_float = array.dtype.kind == "f"
    return Tensor(lambda rng: array.copy(), differentiable and is_float, dtype is not None or not is_float)


class Case:
    """One call. Tensors may be nested in lists and tuples."""

    cudnn = False
    not_in_chainer = None

    def __init__(self, *args, **kwargs):
        self.args, self.kwargs = args, kwargs

    def on_cudnn(self):
        """Under use_cudnn='always' this call must reach cuDNN, in float16, float32 and float64."""
        self.cudnn = True
        return self

    def unlike_chainer(self, reason):
        self.not_in_chainer = reason
        return self

    def tensors(self):
        return [leaf for leaf in flatten((self.args, list(self.kwargs.values()))) if isinstance(leaf, Tensor)]

    def call(self, function, values):
        """`function` on the arguments, with `values` in the places of the tensors."""
        remaining = iter(values)

        def fill(item):
            if isinstance(item, (list, tuple)):
                return type(item)(fill(part) for part in item)
            return next(remaining) if isinstance(item, Tensor) else item

        return function(*fill(self.args), **{name: fill(value) for name, value in self.kwargs.items()})


class Bad(Case):
    """A call that must raise `error` on every route, with a message that matches `match`."""

    def __init__(self, error, match, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.error, self.match = error, match


class Record:
    """Everything that the generic suites need to know about an operation.

    `reference` computes it independently on float64 NumPy arrays, with the same arguments. `function` defaults to
    `F.<name>`, and `covers` lists other public names that the record tests. `conditioning` multiplies the tolerances of
    an operation whose mathematics amplifies rounding. `not_in_chainer` says why it is not compared with Chainer.
    """

    def __init__(
        self,
        name,
        reference,
        cases,
        bad=(),
        *,
        function=None,
        covers=(),
        dtypes=FLOATS,
        differentiable=True,
        conditioning=1,
        not_in_chainer=None,
    ):
        self.name, self.reference, self.cases, self.bad = name, reference, cases, bad
        self.function = function or (lambda *args, **kwargs: getattr(F, name)(*args, **kwargs))
        self.covers, self.dtypes, self.differentiable = (name, *covers), dtypes, differentiable
        self.conditioning, self.not_in_chainer = conditioning, not_in_chainer


def flatten(item):
    return [leaf for part in item for leaf in flatten(part)] if isinstance(item, (list, tuple)) else [item]


def generator(*keys):
    return numpy.random.RandomState(zlib.crc32(repr(keys).encode()))


def draw(record, case):
    """The case's arrays: the same ones on every run and every NumPy."""
    rng = generator(record.name, (*record.cases, *record.bad).index(case))
    return [numpy.asarray(tensor.make(rng)) for tensor in case.tensors()]


def directions(arrays, key):
    """A random float64 array for each of `arrays`."""
    rng = generator(key)
    return [numpy.asarray(rng.uniform(-1, 1, array.shape)) for array in arrays]


def digest(array):
    """An array's shape and dtype, and two random projections of it: enough to tell it from any other."""
    values = numpy.nan_to_num(numpy.asarray(array, float), nan=7.0, posinf=11.0, neginf=-13.0)
    projections = [float((values * direction).sum()) for direction in directions([values] * 2, "digest")]
    return [list(array.shape), array.dtype.name, *[float(f"{value:.11g}") for value in projections]]


def modules():
    return [module.name for module in pkgutil.iter_modules([str(Path(__file__).parent)]) if module.name != "kit"]


def records_of(module):
    return importlib.import_module(f"tests.records.{module}").RECORDS
