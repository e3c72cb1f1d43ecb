"""What the records of the array functions leave out."""

import argparse
import collections
import textwrap
import weakref

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
import dynchain.links as L
from tests.operations.harness import channels_last
from tests.places import WIDE_SWEEP_PLACES

PAD_MODES = [
    *[(mode, {}) for mode in ("constant", "edge", "wrap", "reflect", "symmetric", "linear_ramp", "mean", "median")],
    ("reflect", {"reflect_type": "odd"}),
    ("symmetric", {"reflect_type": "odd"}),
    ("constant", {"constant_values": (1, 2)}),
    ("linear_ramp", {"end_values": ((1, 2), (3, 4))}),
    *[(mode, {"stat_length": (2, 9)}) for mode in ("maximum", "minimum", "median")],
]
WIDTHS = st.tuples(st.integers(0, 9), st.integers(0, 9))


@pytest.mark.parametrize(("mode", "keywords"), PAD_MODES)
@given(st.tuples(st.integers(1, 4), st.integers(1, 4)), st.tuples(WIDTHS, WIDTHS))
@settings(max_examples=30)
def test_pad_agrees_with_numpy(mode, keywords, shape, widths):
    x = numpy.random.rand(*shape)
    expected = numpy.pad(x, widths, mode, **keywords)
    numpy.testing.assert_allclose(F.pad(x, widths, mode, **keywords).array, expected, atol=1e-12)


@pytest.mark.parametrize("mode", ["edge", "wrap", "reflect", "symmetric"])
@given(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=3))
@settings(max_examples=60)
def test_a_padded_cell_gets_the_gradients_of_its_images(mode, axes):
    x, widths = dynchain.Variable(numpy.random.rand(*[n for n, *_ in axes])), [pair for _, *pair in axes]
    cells, y = numpy.pad(numpy.arange(x.size).reshape(x.shape), widths, mode), F.pad(x, widths, mode)
    numpy.testing.assert_array_equal(y.array, x.array.ravel()[cells])
    gy = numpy.random.rand(*y.shape)
    gx = dynchain.grad([y], [x], [gy])[0].array
    numpy.testing.assert_allclose(gx.ravel(), numpy.bincount(cells.ravel(), gy.ravel()))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.concat([x, x[:, :2]]),
        lambda x: F.split_axis(x, 2, 1)[1],
        lambda x: x[:, :, 1:],
        lambda x: x[[1, 0, 1]],
        lambda x: F.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), "constant"),
        lambda x: F.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), "reflect"),
        lambda x: F.repeat(x, 2, 2),
        lambda x: F.resize_images(x, (5, 5)),
    ],
    ids=["concat", "split", "slice", "take", "pad", "reflect", "repeat", "resize"],
)
def test_channels_last_is_kept(place, function):
    x = dynchain.Variable(channels_last(place.send(numpy.ones((2, 4, 3, 3), "float32"))))
    y = function(x)
    for array in (y.array, dynchain.grad([y], [x], [y])[0].array):
        assert array.strides[1] == array.itemsize


def test_many_pieces(place):
    pieces = [numpy.full((i % 3, 2), i, "float32") for i in range(400)]
    numpy.testing.assert_array_equal(place.fetch(F.concat(place.send(pieces), 0)), numpy.concatenate(pieces))


def test_repeated_arrays_can_be_written():
    x = numpy.ones(1)
    for y in (F.tile(x, 3), F.repeat(x, 3), F.tile(x, 1), F.copy(x, -1)):
        y.array[0] = 5
        assert y.array.sum() == 4 + y.size
    assert x == 1


@pytest.mark.parametrize(
    ("old", "options", "chainer_s"),
    [
        (2, {}, [0, 1 / 3, 2 / 3, 1]),
        (3, {"align_corners": False}, [0, 0.4, 1, 1.6, 2]),
        (5, {"align_corners": False}, [1 / 3, 2, 11 / 3]),
        (4, {"align_corners": False}, [1.5]),
        (4, {}, [0]),
        (3, {"mode": "nearest"}, [0, 0, 0, 1, 1, 2, 2]),
        (5, {"mode": "nearest"}, [0, 1, 3]),
    ],
)
def test_resize_images_has_chainer_s_values(old, options, chainer_s):
    y = F.resize_images(numpy.arange(float(old)).reshape(1, 1, 1, old), (1, len(chainer_s)), **options)
    numpy.testing.assert_allclose(y.array.ravel(), chainer_s)


def test_resizing_keeps_an_infinity_to_its_neighbours(place):
    x = place.send(numpy.array([[[[0, 1, numpy.inf]]]], "float32"))
    assert place.fetch(F.resize_images(x, (1, 5))).ravel().tolist() == [0, 0.5, 1, numpy.inf, numpy.inf]


def test_sampling_far_outside_and_at_nan(place):
    grid = numpy.array([[numpy.inf, -1e30, numpy.nan, 1], [0, 0, 0, 1]], "float32").reshape(1, 2, 1, 4)
    y = F.spatial_transformer_sampler(place.send(numpy.ones((1, 1, 2, 2), "float32")), place.send(grid))
    numpy.testing.assert_array_equal(place.fetch(y).ravel(), [0, 0, numpy.nan, 1])


def test_one_hot_dtypes(place):
    t = place.send(numpy.array([2, -1], "int32"))
    assert F.one_hot(t, 3).dtype == "float32"
    assert place.fetch(F.one_hot(t, 3, "int32")).tolist() == [[0, 0, 1], [0, 0, 0]]


def test_permutate_checks_its_indices_in_debug_mode():
    with dynchain.using_config("debug", True), pytest.raises(ValueError, match="permutation"):
        F.permutate(numpy.ones(3), numpy.array([0, 0, 1]))


@pytest.mark.gpu
def test_copy_between_devices():
    x = dynchain.Variable(numpy.arange(3.0))
    y = F.copy(x, 0)
    assert y.device == dynchain.get_device(0)
    F.sum(F.copy(y * y, -1)).backward()
    assert x.grad.tolist() == [0, 2, 4]


def test_forget_repeats_draws_and_leaves_the_stream_alone(place):
    def run(wrap):
        dynchain.seed(1)
        link = L.Linear(None, 8)
        link.to_device(place.device)
        x, results = dynchain.Variable(place.send(numpy.ones((4, 8), "float32"))), []
        for _ in range(2):  # The first call also draws the weights.
            y = wrap(lambda h: wrap(F.dropout, F.dropout(link(h))), x)
            between = F.dropout(x)
            with dynchain.using_config("train", False):
                results += [y, between, *dynchain.grad([y], [x, link.W])]
        return [place.fetch(value) for value in (*results, F.dropout(x))]

    for forgotten, kept in zip(run(F.forget), run(lambda f, x: f(x)), strict=True):
        numpy.testing.assert_array_equal(forgotten, kept)


def test_forget_frees_what_it_computed_and_says_when_it_recomputes():
    seen = []

    def func(x):
        h = F.exp(x)
        seen.append((weakref.ref(h.array), dynchain.config.in_recomputing))
        return h * h

    x = dynchain.Variable(numpy.zeros(1))
    y = F.forget(func, x)
    assert seen[0][0]() is None
    y.backward()
    assert x.grad == 2
    assert [flag for _, flag in seen] == [False, True]


def test_forget_differentiates_what_func_reads_from_outside():
    w = dynchain.Variable(numpy.array(3.0))
    h = w * w
    y = F.forget(lambda a, b: a * b * h * w, h, numpy.array(2.0))
    gw, gh = dynchain.grad([y], [w, h], enable_double_backprop=True)
    assert (gw.item(), gh.item()) == (10 * 3**4, 4 * 3**3)
    assert dynchain.grad([gw], [w])[0].item() == 40 * 3**3


def test_forget_refuses_other_results():
    with pytest.raises(RuntimeError, match="list"):
        F.forget(lambda x: [x], numpy.ones(1))
    with pytest.raises(TypeError, match="callable"):
        F.forget(3, numpy.ones(1))


def test_forget_recomputes_under_the_same_autocast(place):
    def run(wrap):
        link = L.Linear(8, 8, initialW=numpy.eye(8) / 3)
        link.to_device(place.device)
        with dynchain.autocast("float16"):
            y = wrap(link, place.send(numpy.full((2, 8), 1 / 3, "float32")))
        return [place.fetch(value) for value in (y, *dynchain.grad([y], [link.W]))]

    for forgotten, kept in zip(run(F.forget), run(lambda f, x: f(x)), strict=True):
        numpy.testing.assert_array_equal(forgotten, kept, strict=True)


def test_forget_updates_running_statistics_once():
    link = L.BatchNormalization(1)
    F.sum(F.forget(link, dynchain.Variable(numpy.array([[0], [2]], "float32")))).backward()
    numpy.testing.assert_allclose(link.avg_mean, 0.1)


class Counting(dynchain.Link):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * self.calls


class RenormalizingFunction(dynchain.Link):
    def __init__(self):
        super().__init__(gamma=4, beta=4)
        self.gamma.array[...] = self.beta.array[...] = 1
        self.add_persistent("averages", numpy.ones((2, 4), "f"))

    def forward(self, x):
        return F.batch_renormalization(x, self.gamma, self.beta, 3, 5, 1e-5, *self.averages, 0.5, True)


STATEFUL = {
    "renormalization": lambda: L.BatchRenormalization(4, 3, 5, decay=0.5),
    "renormalizing function": RenormalizingFunction,
    "whitening": lambda: L.DecorrelatedBatchNormalization(4, groups=2),
    "spectral norm": lambda: L.Linear(4, 4).add_hook(dynchain.link_hooks.SpectralNormalization()),
    "lstm": lambda: L.LSTM(4, 4),
    "gru": lambda: L.GRU(4, 4),
    "counter": Counting,
}


@pytest.mark.parametrize("name", STATEFUL)
@pytest.mark.parametrize("at", WIDE_SWEEP_PLACES)
def test_forget_recomputes_from_the_state_of_the_first_run(name, at):
    def run(wrap):
        dynchain.seed(0)
        link = STATEFUL[name]().to_device(at.device)
        x = h = dynchain.Variable(at.send(numpy.random.randn(6, 4).astype("f")))
        for _ in range(2):
            h = wrap(lambda h: wrap(link, F.tanh(link(h))) + h, h)
        link.cleargrads()
        F.sum(F.sin(h)).backward()
        values = [h, x.grad, *[param.grad for param in link.params()], link(x)]
        return [*map(at.fetch, values), *dynchain.serializers.serialize(link).values()]

    with at.active():
        for forgotten, kept in zip(run(F.forget), run(lambda f, x: f(x)), strict=True):
            numpy.testing.assert_allclose(forgotten, kept, rtol=1e-4, atol=1e-5)


LOOP = """
h = x
for k in (2, 3):
    def scale(z):
        return z * k
    h = F.forget(lambda z: scale(z), h)
h.backward()
"""


@pytest.mark.parametrize("is_global", [False, True])
def test_forget_reads_a_loops_variable_as_it_first_was(place, is_global):
    program = LOOP if is_global else f"def main():{textwrap.indent(LOOP, '    ')}main()"
    exec(program, names := {"F": F, "x": dynchain.Variable(place.send(numpy.ones(1, "f")))})
    assert place.fetch(names["x"].grad) == 6
    assert names.get("k") == (3 if is_global else None)


class Scaling(dynchain.Link):
    def __init__(self):
        super().__init__()
        self.options = {}

    def forward(self, z):
        return z * self.options["k"]


@pytest.mark.parametrize(
    ("change", "func"),
    [
        ("d['k'] = k", "lambda z: z * d['k']"),
        ("d['k'] = {'k': send(numpy.float32([k]))}", "lambda z: z * d['k']['k']"),
        ("d['k'] = k", "functools.partial(lambda z, d: z * d['k'], d=d)"),
        ("d['k'] = k", "lambda z, options=d: options.update(y=z) or z * options['k']"),
        ("ks.append(k)", "lambda z: z * ks[-1]"),
        ("args.k = k", "lambda z: z * args.k"),
        ("link.options['k'] = k", "link.forward"),
        ("link.options['k'] = k", "dynchain.Sequential(link)"),
    ],
)
def test_forget_reads_containers_as_they_first_were(place, change, func):
    """At zero, the outputs show no difference."""
    x = dynchain.Variable(place.send(numpy.zeros(1, "f")))
    names = globals() | {"d": {}, "ks": [], "args": argparse.Namespace(), "link": Scaling(), "send": place.send, "h": x}
    exec(f"import functools\nfor k in (2, 3):\n {change}\n h = F.forget({func}, h)", names)
    exec(f"k = 5\n{change}\nh.backward()\ny = ({func})(h + 1)", names)
    assert (place.fetch(x.grad), place.fetch(names["y"])) == (6, 5)


def test_forget_keeps_no_earlier_graph_that_a_container_held():
    state, x, nodes = {"k": 2, "last": None}, dynchain.Variable(numpy.ones(1)), []
    for i in range(3):
        y = F.forget(lambda z: z * state["k"], x)
        state.update(last={"y": y, "i": i}, y=y, ys=[y])
        nodes.append(weakref.ref(y.node))
    assert [node() is None for node in nodes] == [True, True, False]


def test_forget_notices_another_layer():
    h, layers = dynchain.Variable(numpy.ones((1, 2), "f")), collections.deque()
    for _ in range(2):
        layers.append(L.Linear(2, 2))
        h = F.forget(lambda h: layers[-1](h), h)
    with pytest.raises(RuntimeError, match=r"first read [Wb] of shape"):
        F.sum(h).backward()


def test_forget_keeps_the_graph_if_func_drops_what_it_read():
    w = dynchain.Variable(numpy.array(3.0))
    memory = [w * w]
    F.forget(lambda x: x * memory.pop(), numpy.array(2.0)).backward()
    assert w.grad == 12


@pytest.mark.parametrize("shape", [(), (3,), (9, 2, 70)])
def test_forget_refuses_other_values(place, shape):
    factors, x = collections.deque([2]), dynchain.Variable(place.send(numpy.ones(shape, "f")))
    y = F.forget(lambda x: x * factors[0], x)
    factors[0] = 2.01
    with pytest.raises(RuntimeError, match="forget: func gave other values"):
        F.sum(y).backward()
        place.fetch(x.grad)
