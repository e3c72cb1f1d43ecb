"""Random array programs, with views of all kinds, aliases and writes in place. They run on NumPy or are recorded."""

import math

import numpy

from dynchain.backends import array_ops
from dynchain.backends.formulas import formula
from dynchain.backends.ir.scalar import maximum, minimum, tanh
from dynchain.backends.layout import empty, empty_like
from dynchain.backends.ops import scatter, selection
from dynchain.utils._dtypes import as_dtype


@formula
def _squash(x):
    return tanh(x)


@formula
def _both(a, b):
    return maximum(a, b), a - b


@formula
def _clipped(x):
    return minimum(maximum(x, -99), 99)


@formula
def _exceeds(a, b):
    return a > b


class Drawn:
    """Each step takes some of the arrays so far, and makes or changes one. `opaque(x)` doubles x behind our back."""

    def __init__(self, seed, send, opaque, sizes=(2, 3, 4, 6, 8), dtypes=("d",)):
        self.rng, self.opaque, self.dtypes = numpy.random.RandomState(seed), opaque, dtypes
        shape = tuple(self.pick(sizes) for _ in range(3))
        self.inputs = [send(self.rng.randn(*shape).astype(dtypes[0])) for _ in range(3)]
        self.inputs += [send(self.rng.randn(shape[2], n).astype(dtypes[0]) / 4) for n in (shape[2], shape[2], 8)]
        self.indices = send(self.rng.randint(-1, min(shape), 12).astype("i"))
        self.labels = send(self.rng.randint(-2, 2, 2 * math.prod(shape)).astype("i"))
        self.arrays = self.inputs[:3]

    def pick(self, options):
        return options[self.rng.randint(len(options))]

    def recent(self):
        return self.arrays[max(len(self.arrays) - self.rng.geometric(0.45), 0)]

    def like(self, x):
        fitting = [
            y
            for y in self.arrays
            if y.ndim <= x.ndim and all(n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1]))
        ]
        return self.pick(fitting[-4:] + fitting[:1] + [x] * (not fitting))

    def run(self, steps):
        """The arrays that count as results."""
        kinds = [name for name in dir(self) if name.startswith("step_")] + ["step_binary"] * 4 + ["step_reduce"] * 2
        for _ in range(steps):
            if (y := getattr(self, self.pick(kinds))(self.recent())) is not None and y.size <= 4 * self.inputs[0].size:
                self.arrays.append(y)
        return [
            array_ops.rearranged(x, x.dtype, None) for x in (self.arrays[-1], self.recent(), self.pick(self.arrays))
        ]

    def axis(self, x):
        return self.rng.randint(x.ndim)

    def part(self, x):
        axis = self.axis(x)
        half = max(x.shape[axis] // 2, 1)
        options = [slice(half), slice(-half, None), slice(None, None, 2), slice(None, None, -1), slice(half - 1, half)]
        return x[(*[slice(None)] * axis, self.pick(options))]

    def step_unary(self, x):
        return _squash(x, dtype=numpy.dtype(self.pick(self.dtypes)))

    def step_binary(self, x):
        return self.pick([array_ops.add, array_ops.add, array_ops.multiply])(x, self.like(x))

    def step_two_results(self, x):
        self.arrays += _both(x, self.like(x))

    def step_scale(self, x):
        return array_ops.multiply(x, self.pick([0.5, -1.25]))

    def step_slice(self, x):
        return self.part(x)

    def step_transpose(self, x):
        return x.transpose(tuple(self.rng.permutation(x.ndim)))

    def step_reshape(self, x):
        first = math.gcd(x.size, self.pick([2, 3, 4, 8]))
        shape = self.pick([(first, x.size // first), (x.size // first, first), (x.size // x.shape[-1], x.shape[-1])])
        return array_ops.reshape(array_ops.dense(x), shape)

    def step_repeat(self, x):
        repeated = empty(x, (x.shape[0], 2, *x.shape[1:]), x.dtype)
        return array_ops.copy_into(repeated, x[:, None]).reshape(-1, *x.shape[1:])

    def step_reduce(self, x):
        axes = tuple(sorted({self.axis(x), self.pick([0, x.ndim - 1, self.axis(x)])}))
        return array_ops.reduce(x, self.pick(["sum", "sum", "max"]), axes, True, scale=self.pick([1, 0.125]))

    def step_centre(self, x):
        axes = self.pick([(x.ndim - 1,), tuple(range(max(x.ndim - 1, 1)))])
        return array_ops.add(x, array_ops.reduce(x, "sum", axes, True, scale=-1 / math.prod(x.shape[i] for i in axes)))

    def step_sum_that_waits_for_a_sum(self, x):
        axes = self.pick([(x.ndim - 1,), tuple(range(max(x.ndim - 1, 1))), tuple(range(x.ndim))])
        first = _squash(array_ops.reduce(x, self.pick(["sum", "max"]), axes, True))
        terms = self.pick([array_ops.add(x, first), _both(x, first)[1], _both(first, x)[1]])
        if self.rng.rand() < 0.5:
            terms = array_ops.add(array_ops.multiply(first, self.pick([x, terms])), self.like(x))
        self.pick([self.step_fill, self.opaque, self.arrays.append, *[len] * 5])(self.pick([x, first, terms]))
        terms = array_ops.multiply(terms, self.pick([terms, terms, first, -1.25]))
        return _squash(array_ops.reduce(terms, "sum", axes, True, scale=self.pick([1, 0.125])))

    def step_sums_with_an_axis_in_common(self, x):
        common = self.axis(x)
        for terms in (x, _squash(x)):
            axes = tuple(sorted({common, self.axis(x)}))
            self.arrays.append(array_ops.reduce(terms, self.pick(["sum", "max"]), axes, True, scale=0.5))
        return array_ops.add(*self.arrays[-2:])

    def step_product_of_a_normalized_vector(self, x):
        matrix = self.pick([*self.inputs[3:5], self.inputs[5].T])
        vector = self.pick([x, self.inputs[0]])
        vector = vector[(0,) * (vector.ndim - 1)][None]
        if vector.shape[1] != matrix.shape[1]:
            return None
        total = array_ops.reduce(_squash(vector), self.pick(["sum", "max"]), (1,), True)
        normalized = array_ops.multiply(vector, _squash(total))
        self.pick([self.step_fill, self.opaque, self.arrays.append, len, len, len])(self.pick([vector, normalized]))
        terms = array_ops.multiply(normalized, matrix)
        return array_ops.reduce(terms, "sum", (self.pick([1, 1, 1, 0]),), True)

    def step_concatenate(self, x):
        axis, other = self.axis(x), self.like(x)
        y = empty(x, (*x.shape[:axis], 2 * x.shape[axis], *x.shape[axis + 1 :]), x.dtype)
        for place, piece in zip([slice(x.shape[axis]), slice(x.shape[axis], None)], (_squash(x), other)):
            array_ops.copy_into(y[(*[slice(None)] * axis, place)], piece)
        return y

    def step_pad(self, x):
        y = array_ops.zeros(x, x.shape, x.dtype)
        for _ in range(2):
            state = self.rng.get_state()
            target = self.part(y)
            self.rng.set_state(state)
            array_ops.add(target, self.part(x), out=target)
        return y

    def step_stencil(self, x):
        margins = self.rng.randint(3, size=x.ndim) * (self.rng.rand(x.ndim) < 0.5) * (numpy.array(x.shape) > 3)
        y = array_ops.full(x, tuple((x.shape + margins).tolist()), self.pick([0, 0.5]), x.dtype)
        for _ in range(self.rng.randint(2, 5)):
            corner = self.rng.randint(margins + 1)
            target, source = y[tuple(map(slice, corner, corner + x.shape))], self.pick([x, _squash(x), self.like(x)])
            if self.rng.rand() < 0.25:
                array_ops.copy_into(target, source)
            else:
                array_ops.add(target, source, out=target)
            self.pick([self.step_fill, self.opaque, self.arrays.append, *[len] * 7])(self.pick([x, y, _squash(y)]))
        return self.pick([y, y[tuple(map(slice, x.shape))]])

    def step_roll(self, x):
        before, cut = [slice(None)] * (axis := self.axis(x)), self.rng.randint(x.shape[axis])
        options = [(slice(cut, None), slice(cut)), (slice(cut, 0, -1), slice(None), slice(-2, None, -2))]
        sources = [source for part in self.pick(options) if (source := x[(*before, part)]).size]
        stops = numpy.cumsum([source.shape[axis] for source in sources]).tolist()
        y = empty(x, (*x.shape[:axis], stops[-1], *x.shape[axis + 1 :]), x.dtype)
        for stop, source in zip(stops, sources):
            array_ops.copy_into(y[(*before, slice(stop - source.shape[axis], stop))], source)
            self.pick([self.step_fill, self.opaque, *[len] * 8])(x)
        return _squash(y)

    def step_assemble(self, x):
        """Formulas are padded along some axes, or concatenated along one, and then summed."""
        is_padded, other = self.rng.rand() < 0.5, numpy.eye(x.ndim, dtype=int)[self.axis(x)] * x.shape
        margins = self.rng.randint(3, size=x.ndim) * self.pick([1, 1, 4]) * is_padded
        y = empty(x, tuple((x.shape + (margins if is_padded else other)).tolist()), x.dtype)
        if is_padded:
            array_ops.fill(y, 0.5)
        for corner in [margins // 2] if is_padded else [margins, other]:
            inner = _squash(x, dtype=x.dtype)
            source = self.pick([x, inner, self.like(x), array_ops.multiply(inner, self.like(x))])
            self.pick([self.step_fill, self.opaque, self.arrays.append, *[len] * 9])(self.pick([x, inner]))
            array_ops.copy_into(y[tuple(map(slice, corner, corner + x.shape))], source)
        return _squash(self.pick([self.step_centre, self.step_reduce, self.part])(y))

    def step_write_backwards(self, x):
        y = _squash(x, dtype=x.dtype)
        backwards = y[tuple([slice(None, None, self.pick([1, -1])) for _ in x.shape])]
        array_ops.add(self.pick([x, backwards]), self.like(x), out=backwards)
        return _squash(self.pick([y, self.part(y), self.part(backwards)]))

    def step_separate_and_join(self, x):
        axis = int(numpy.argmax(x.shape))
        order = self.pick([[0, 1, 2, 3, 4], [4, 3, 2, 1, 0], [0, 0, 0, 0, 0], [0, 1, 2, 4, 3]])
        pieces = [x[(*[slice(None)] * axis, slice(i % x.shape[axis], i % x.shape[axis] + 1))] for i in order]
        y = array_ops.zeros(x, (*x.shape[:axis], 5, *x.shape[axis + 1 :]), x.dtype)
        for i, piece in zip(self.pick([range(5), range(5), [1] * 5]), pieces):
            array_ops.copy_into(y[(*[slice(None)] * axis, slice(i, i + 1))], piece)
        return y

    def step_residual_stream(self, x):
        h = array_ops.rearranged(x, x.dtype, tuple(self.rng.permutation(x.ndim).tolist()))
        for _ in range(self.rng.randint(3, 6)):
            self.opaque(branch := array_ops.rearranged(_squash(h), x.dtype, None))
            h = array_ops.add(h, branch, out=self.pick([h, empty_like(h), empty_like(h)]))
            self.arrays += [self.pick([h, self.part(h), self.step_centre(h)])] * (self.rng.rand() < 0.3)
        return _squash(h)

    def step_pad_twice(self, x):
        def padded(value):
            y = empty(x, (len(x) + 1, *x.shape[1:]), x.dtype)
            array_ops.copy_into(y[:-1], x)
            array_ops.fill(y[-1:], value)
            return y

        first = padded(0.5)
        self.pick([self.step_fill, self.opaque, len, len])(self.pick([x, first]))
        return array_ops.add(_squash(first), padded(self.pick([0.5, 0.5, 0.25])))

    def step_write_in_place(self, x):
        target = self.pick([x, self.part(x), self.pick(self.inputs)])
        array_ops.add(target, _squash(self.like(target)), out=target)

    def step_use_after_its_operand_has_changed(self, x):
        y = array_ops.multiply(x, 0.5)
        self.pick([self.opaque, self.step_fill])(x)
        return _squash(self.pick([y, self.part(y)]))

    def step_fill(self, x):
        array_ops.fill(self.part(x), 0.5)

    def step_opaque(self, x):
        self.opaque(x)

    def product(self, x, number):
        weights = array_ops.cast(self.inputs[number], x.dtype)
        bias = weights[0] if self.rng.rand() < 0.3 else None
        return array_ops.matmul(array_ops.dense(x).reshape(-1, len(weights)), weights, bias)

    def step_products(self, x):
        if x.shape[-1] != len(self.inputs[3]):
            return None
        other = self.pick([y for y in self.arrays if y.shape == x.shape and y.dtype == x.dtype])
        first, second = self.product(x, 3), self.product(self.pick([x, other]), self.pick([3, 4]))
        self.arrays += [self.product(x, 5)] + [first] * (self.rng.rand() < 0.3)
        if self.rng.rand() < 0.5:
            return array_ops.add(first, second).reshape(x.shape)
        rows = array_ops.dense(other).reshape(first.shape)
        return array_ops.add(array_ops.matmul(first.T, rows), array_ops.matmul(second.T, _squash(rows)))

    def step_product_added_to_formulas(self, x):
        if x.shape[-1] != len(self.inputs[3]):
            return None
        operand = _squash(array_ops.dense(x))
        terms = [_squash(operand), self.product(operand, 3).reshape(x.shape), operand][: self.pick([2, 2, 3])]
        self.arrays += [self.product(self.pick(terms), 4)] * (self.rng.rand() < 0.5)
        self.pick([self.step_fill, self.opaque, self.arrays.append, *[len] * 4])(self.pick([operand, self.inputs[3]]))
        total = terms.pop(self.rng.randint(2))
        for term in terms:
            total = array_ops.add(total, term)
        return self.product(total, 4)

    def rows(self, x):
        count = min(self.inputs[0].shape)
        axes = [axis for axis, n in enumerate(x.shape) if n >= count]
        return (self.pick(axes), {"ignore": -1} if self.rng.rand() < 0.5 else {"wrap": True}) if axes else (None, {})

    def step_gather_and_scatter(self, x):
        axis, rules = self.rows(x)
        if axis is None:
            return None
        self.arrays.append(taken := _squash(scatter.take_rows(x, self.indices, "take", axis=axis, **rules)))
        return scatter.add_rows(taken, self.indices, x.shape[axis], "add", axis=axis, **rules)

    def step_pick_from_each_line(self, x):
        axis = self.pick([self.axis(x), int(numpy.argmax(x.shape))])
        if x.shape[axis] < 2:
            return None
        labels = self.labels[: x.size // x.shape[axis]].reshape(*x.shape[:axis], 1, *x.shape[axis + 1 :])
        flat, table = selection.flatten_along(labels, x.shape, axis, "pick"), array_ops.dense(_squash(x))
        self.arrays.append(picked := scatter.take_rows(table.reshape(-1), flat, "pick"))
        self.pick([self.step_fill, self.opaque, self.arrays.append, *[len] * 5])(self.pick([table, picked]))
        return self.step_centre(scatter.add_rows(_squash(picked), flat, x.size, "pick").reshape(x.shape))

    def step_sum_of_scatters(self, x):
        axis, rules = self.rows(x)
        if axis is None:
            return None
        values = [_squash(scatter.take_rows(x, self.indices, "take", axis=axis, **rules))]
        values += [_squash(values[0]), array_ops.multiply(values[0], 0.5)]
        terms = [scatter.add_rows(each, self.indices, x.shape[axis], "add", axis=axis, **rules) for each in values]
        if x.shape[-1] == len(self.inputs[3]):
            terms.insert(self.rng.randint(4), self.product(x, 3).reshape(x.shape))
        total = terms.pop(self.rng.randint(3))
        for term in terms:
            self.pick([self.step_fill, self.opaque, self.arrays.append, *[len] * 5])(self.pick([total, term, *values]))
            total = array_ops.add(*self.pick([(total, term), (term, total)]))
        return total


class DrawnEpilogue(Drawn):
    """Half-precision products and what reads them. All numbers are whole and small, so sums are exact in any order."""

    def __init__(self, seed, send, opaque):
        self.rng, self.opaque, self.send = numpy.random.RandomState(seed), opaque, send
        self.half = as_dtype(self.pick(["bfloat16", "float16"]))
        self.dtypes = [self.half, self.half, *map(numpy.dtype, "ffd")]
        self.shape = self.pick([(2, 20, 32), (3, 48, 64), (1, 264, 96), (5, 7, 288), (8, 8, 64), (4, 34, 8)])
        shapes = [self.shape, self.shape, *[numpy.where(self.rng.rand(3) < 0.5, self.shape, 1) for _ in range(4)]]
        self.inputs = [self.whole(shape, self.pick(self.dtypes)) for shape in shapes]
        self.inputs.append(self.whole(self.shape, self.pick(["i1", "i4", "i8", "?"])))
        rows, self.inner = self.shape[0] * self.shape[1], self.pick([16, 24, 72])
        self.inputs += [self.whole(shape, self.half) for shape in ((rows + 8, self.inner + 8), (self.inner, rows))]
        self.matrices = [self.inputs[-2][8:, 8:], self.inputs[-2][:-8, :-8], self.inputs[-1].T]
        self.weights = [self.whole((4 * self.shape[2] + 8, self.inner), self.half) for _ in range(2)]
        self.weights[1] = self.weights[1].reshape(self.inner, -1).T
        self.arrays, self.totals = [], []

    def whole(self, shape, dtype):
        return self.send(self.rng.randint(-1, 2, shape).astype(dtype))

    def run(self, steps):
        kinds = [self.combine] * 4 + [self.reduce] * 2 + [self.convert, self.write, self.look_again, self.product]
        self.arrays.append(self.product(None))
        for _ in range(steps):
            if (y := self.pick(kinds)(self.recent())) is not None:
                self.arrays.append(y)
        totals, self.totals = self.totals[-3:], []
        return [array_ops.dense(x) for x in (self.arrays[-1], self.recent(), self.pick(self.arrays), *totals)]

    def like(self, x):
        fitting = [y for y in self.arrays + self.inputs[:7] if all(n in (1, m) for n, m in zip(y.shape, x.shape))]
        return self.pick(fitting)

    def product(self, x):
        pieces, start = self.pick([1, 1, 1, 2, 2, 3, 4]), self.pick([0, 8])
        b = self.pick(self.weights)[start : start + pieces * self.shape[2]].T
        bias = self.weights[0].reshape(-1)[self.pick([0, 1, 2]) :][: b.shape[1]] if self.rng.rand() < 0.4 else None
        y = array_ops.matmul(self.pick(self.matrices), b, bias).reshape(*self.shape[:2], pieces, -1)
        self.arrays += [y.reshape(*self.shape[:2], -1)] * (self.rng.rand() < 0.3)
        total, *others = [y[:, :, i] for i in self.rng.permutation(pieces)]
        for other in others:
            total = self.pick(_both(total, other))
        return total

    def combine(self, x):
        other, dtype = self.like(x), self.pick([x.dtype, x.dtype, self.pick(self.dtypes)])
        if any(other is each for each in self.inputs) and self.rng.rand() < 0.5:
            return array_ops.multiply(x, other, dtype=dtype)
        return self.pick(_both(x, other, dtype=dtype))

    def reduce(self, x):
        axes = self.pick([(2,), (2,), (0, 1), (0, 1), (0, 1), (1,), (0, 1, 2)])
        total = array_ops.reduce(x, self.pick(["sum", "sum", "max", "min"]), axes, True, self.pick(self.dtypes[2:]))
        self.totals.append(total)
        return self.pick([None, None, _clipped(total), _clipped(self.pick(_both(x, total)), dtype=x.dtype)])

    def convert(self, x):
        self.arrays.append(y := array_ops.cast(_exceeds(x, self.like(x)), self.pick(self.dtypes)))
        return self.pick([y, array_ops.cast(array_ops.cast(x, numpy.dtype("i4")), x.dtype)])

    def write(self, x):
        target = self.pick([x, x, self.recent(), self.pick(self.inputs[:2])])
        if self.rng.rand() < 0.25:
            self.pick([self.opaque, self.step_fill])(self.pick([target, *self.matrices]))
        elif target.shape == x.shape:
            array_ops.add(target, array_ops.copy(self.like(x)) if target is x else array_ops.copy(x), out=target)

    def look_again(self, x):
        other = self.like(x)
        return array_ops.add(x, self.pick([other[::-1], other[:, ::-1], other[:, :, ::-1], other[:, :1], x[:1]]))
