"""Once a function has a few shapes, no further one waits for a kernel."""

import math
from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizers
from dynchain.backends.cuda.runtime import kernel
from dynchain.backends.ir.program import Batch, Group
from dynchain.backends.ir.recorder import scope
from dynchain.compiler import results, stopgaps
from dynchain.compiler.executable import Executable
from tests.compiler.drawn import Drawn
from tests.compiler.running import replays
from tests.compiler.test_passes import assert_same, double, expected_of
from tests.compiler.test_rebinding import scaled
from tests.host import runner
from tests.places import KERNEL_PLACES
from tests.rounds import for_seeds


class Tagger(dynchain.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.embed, self.norm = L.EmbedID(1500, 32), L.LayerNormalization(32)
            self.qkv, self.out = L.Linear(32, 96), L.Linear(32, 1500)

    def forward(self, words):
        words = words.reshape(8, -1)
        h = self.embed(words.ravel())
        q, k, v = F.separate(self.qkv(self.norm(h)).reshape(*words.shape, 3, 2, 16).transpose(2, 0, 3, 1, 4))
        mixed = F.matmul(F.softmax(F.matmul(q, k, transb=True) / 4, axis=3), v).transpose(0, 2, 1, 3)
        return F.softmax_cross_entropy(self.out(h + F.dropout(mixed.reshape(h.shape))), words.ravel())


class Recurrent(dynchain.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.embed, self.cell, self.out = L.EmbedID(50, 16), L.StatelessLSTM(16, 16), L.Linear(16, 50)

    def forward(self, words):
        c, h, loss = None, None, 0
        for column in words.reshape(8, -1).T:
            c, h = self.cell(c, h, self.embed(column))
            loss += F.softmax_cross_entropy(self.out(h), column)
        return loss


class Convolutional(dynchain.Chain):
    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.first, self.norm, self.out = L.Convolution2D(3, 8, 3), L.BatchNormalization(8), L.Linear(8, 10)

    def forward(self, images):
        return F.mean(self.out(F.mean(F.max_pooling_2d(F.relu(self.norm(self.first(images))), 2), (2, 3))) ** 2)


MODELS = {
    Tagger: ("int32", [(8 * n,) for n in (20, 31, 12, 45, 16, 1, 2, 3, 4, 7, 64, 129, 256, 301)]),
    Recurrent: ("int32", [(8 * n,) for n in (4, 3, 5, 6, 7, 1, 2, 8, 9)]),
    Convolutional: (
        "float32",
        [
            (n, 3, side, side + 1)
            for n, side in zip((8, 7, 6, 5, 9, 1, 2, 33, 64, 3), (9, 12, 20, 7, 16, 5, 31, 8, 47, 99))
        ],
    ),
}


@pytest.mark.host_kernels
@pytest.mark.parametrize("kind", MODELS)
def test_later_shapes_build_no_kernel(kind, monkeypatch):
    dtype, shapes = MODELS[kind]
    monkeypatch.setattr(kernel, "_WORTH_BUILDING", math.inf)
    with runner.noting_builds() as kernels:
        optimizer = optimizers.Adam().setup(model := kind())
        step, counts = dynchain.compile(lambda x: optimizer.update(model, x), strict=True), []
        for shape in shapes:
            for _ in range(3):
                step(numpy.zeros(shape, dtype))
            counts.append(len(kernels))
    assert counts[4:] == counts[4:5] * len(shapes[4:]) and step.calls["replayed"] == 2 * len(shapes)


@pytest.mark.parametrize("place", KERNEL_PLACES[:2], indirect=True)
def test_bits_do_not_depend_on_the_shapes_that_came_before(place):
    """A resumed run meets them in another order."""

    def step(x):
        x = dynchain.Variable(x)
        y = F.resize_images(F.average_pooling_2d(x, 3, 2, 1), (4, 4))
        F.sum(y * y).backward()
        return y.array, x.grad

    early, late = dynchain.compile(step), dynchain.compile(step)
    x = place.send(numpy.random.RandomState(0).randn(4, 16, 64, 64).astype("f"))
    with dynchain.using_config("cudnn_deterministic", True):
        for channels in range(1, 5):
            late(x[:1, :channels])
        for _ in range(3):
            for a, b in zip(early(x), late(x)):
                numpy.testing.assert_array_equal(place.fetch(a), place.fetch(b))
    assert late.calls["replayed"]


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({}, 1e-9), ({"sizes": (3, 8, 24, 40), "dtypes": ("f", "d")}, 2e-4)],
    ids=["small", "mixed"],
)
def test_members_alone_against_numpy(at, options, tolerance, monkeypatch):
    monkeypatch.setattr(stopgaps, "_is_missing", lambda each: isinstance(each, Group | Batch))
    monkeypatch.setattr(scope, "shapes_vary", True)

    def check(seed):
        def opaque(x):
            double(x) if at.on_gpu else runner.run_or_defer(double, x)

        def prepared(recorded, proper):
            return find(recorded, proper) or find(recorded, proper)

        with at.active():
            drawn, executable = Drawn(seed, lambda x: at.send(x.copy()), opaque, **options), Executable(False)
            with executable.recording():
                executable.keep(drawn.run(14))
                drawn.arrays.clear()
            find = stopgaps.Stopgaps().find
            kept = executable.build(stopgaps=mock.Mock(find=prepared))
            executable.launch()
            actual = [at.fetch(x) for x in kept + drawn.inputs]
        assert executable.stopgap
        assert_same(actual, expected_of(seed, 14, **options), tolerance, str(executable.stopgap.proper))

    for_seeds(40 if at.on_gpu else 2, check)


@pytest.mark.parametrize("place", KERNEL_PLACES[:2], indirect=True)
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_stopgap_gives_way_once_it_has_cost_enough(place, recordings, monkeypatch, in_parts):
    """Every kernel of the shapes after the fifth counts as missing. The last has products with a short side."""
    is_missing, is_over, has_paid = stopgaps._is_missing, stopgaps.Stopgap.is_over, []

    def missing(each):
        return is_missing(each) or (isinstance(each, Group | Batch) and len(recordings) >= 5 * (1 + in_parts))

    monkeypatch.setattr(stopgaps, "_is_missing", missing)
    monkeypatch.setattr(stopgaps.Stopgap, "is_over", lambda self: bool(has_paid) and is_over(self._replace(loss=1)))
    monkeypatch.setattr(kernel.Module, "is_building", lambda self, name: False)
    monkeypatch.setattr(results, "LARGE_BYTES", 64)

    def program(run):
        model, optimizer = run.trained(L.Linear(16, 16))
        forward = (run.compile if in_parts else lambda f: f)(lambda x: F.softmax(F.dropout(model(x))))

        def step(x):
            model.cleargrads()
            F.sum((y := forward(x)) * y).backward()
            optimizer.update()
            return y.array

        step = step if in_parts else run.compile(step)
        for rows, calls in {16: 2, 17: 2, 18: 2, 19: 2, 20: 3, 3000: 3, 3: 3}.items():
            for _ in range(calls):
                yield from (step(place.send(run.rng.rand(rows, 16).astype("f"))), model.W.grad)
        model.W.array = scaled(model.W.array)
        assert not run.compiles or all(each.executable.stopgap for each in recordings[-2:])
        for rows in (3, 3000, 3, 3000, 3):
            yield from (step(place.send(run.rng.rand(rows, 16).astype("f"))), model.W.grad, model.W)
            has_paid.extend([1] * run.compiles)

    assert replays(place, program) == 15
    assert not any(each.executable.stopgap for each in recordings)
