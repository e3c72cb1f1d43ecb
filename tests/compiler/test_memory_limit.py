"""Steps under `memory_limit`, against the same steps run eagerly."""

import contextlib
import gc
import types

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizers
from dynchain.backends.cuda.runtime import overflow
from dynchain.backends.ir import views
from dynchain.backends.ir.recorder import scope
from dynchain.compiler import CompileError, MemoryLimitError
from dynchain.compiler.emit import Emitted
from dynchain.compiler.passes import memory

ROWS, WIDTH, WORDS = 128, 16, 400


class Network(dynchain.Chain):
    def __init__(self, layers=2):
        super().__init__()
        with self.init_scope():
            self.embed = L.EmbedID(WORDS, WIDTH)
            self.widen = dynchain.ChainList(*[L.Linear(None, 4 * WIDTH) for _ in range(layers)])
            self.narrow = dynchain.ChainList(*[L.Linear(4 * WIDTH, WIDTH) for _ in range(layers)])
            self.norm, self.head = L.BatchNormalization(WIDTH), L.Linear(WIDTH, WORDS)

    def forward(self, ids):
        h = self.norm(self.embed(ids))
        for widen, narrow in zip(self.widen, self.narrow):
            h = h + F.dropout(narrow(F.tanh(widen(h))), 0.25)
        return self.head(h)


def plain(model, ids):
    return F.softmax_cross_entropy(model(ids), ids)


def capped(model, ids):
    return F.mean(F.softmax_cross_entropy(F.tanh(model(ids) / 3) * 3, ids, reduce="no") ** 2)


def written_out(model, ids):
    return F.mean(F.logsumexp(model(ids), 1))


@pytest.fixture
def arenas(monkeypatch):
    """The size of each that is made."""
    sizes, place = [], Emitted.place
    monkeypatch.setattr(memory, "_SLACK", 0)
    monkeypatch.setattr(views, "_CHUNK_BYTES", 1 << 14)
    monkeypatch.setattr(Emitted, "place", lambda self: (sizes.append(self._arena.size), place(self)))
    return sizes


def trained(place, loss_of, wrap, rows=(ROWS,) * 4):
    dynchain.seed(0)
    model = Network().to_device(place.device)
    optimizer = optimizers.MomentumSGD(0.1).setup(model)

    @wrap
    def step(ids):
        loss = loss_of(model, ids)
        model.cleargrads()
        loss.backward()
        optimizer.update()
        return loss

    results = []
    for count in rows:
        results.append(place.fetch(step(place.send(numpy.random.randint(WORDS, size=count).astype("i")))))
        results.append(place.fetch(model.head.W.grad).copy())
    return step, results + [place.fetch(x) for x in (*model.params(), model.norm.avg_var)]


def least(place, loss_of):
    with pytest.raises(MemoryLimitError, match="memory_limit is 1000 bytes, and the least") as caught:
        trained(place, loss_of, dynchain.compile(memory_limit=1000))
    return caught.value.least


def assert_alike(actual, expected):
    for a, b in zip(actual, expected, strict=True):
        numpy.testing.assert_allclose(a, b, rtol=1e-3, atol=2e-5)


@pytest.mark.parametrize("loss_of", [plain, capped, pytest.param(written_out, marks=pytest.mark.gpu)])
def test_the_least_limit_holds_from_the_first_call(place, arenas, loss_of):
    limit = least(place, loss_of)
    arenas.clear()
    step, actual = trained(place, loss_of, dynchain.compile(memory_limit=limit))
    assert_alike(actual, trained(place, loss_of, lambda step: step)[1])
    assert step.calls["replayed"] == 3 and len(arenas) == 2 and max(arenas) <= limit
    if not place.on_gpu:  # There a product's workspace may be larger than all this.
        assert limit < 0.9 * ROWS * WORDS * 4


@pytest.mark.gpu
def test_shapes_may_change(place, arenas):
    rows = ROWS, ROWS, 80, ROWS, 80, 80, ROWS
    step, actual = trained(place, plain, dynchain.compile(memory_limit=least(place, plain) * 1.2), rows)
    assert_alike(actual, trained(place, plain, lambda step: step, rows)[1])
    assert step.calls["replayed"] == 5


def test_the_call_that_cannot_fit_is_made_once(place, arenas):
    def going_on(function):
        compiled = dynchain.compile(function, memory_limit=1000)

        def step(ids):
            with pytest.raises(MemoryLimitError):
                compiled(ids)
            return ids

        return step

    actual, expected = (trained(place, plain, wrap, [ROWS])[1] for wrap in (going_on, lambda step: step))
    assert_alike(actual[1:], expected[1:])


def test_a_step_that_has_overflowed_fits_the_free_memory(place, arenas, monkeypatch):
    @contextlib.contextmanager
    def spilling(on_spill):
        yield
        on_spill()

    limit = least(place, plain)
    arenas.clear()
    monkeypatch.setattr(overflow, "onto_the_host", spilling)
    monkeypatch.setattr(overflow, "largest_block", lambda: limit)
    step, actual = trained(place, plain, dynchain.compile)
    assert_alike(actual, trained(place, plain, lambda step: step)[1])
    assert step.calls["replayed"] == 3 and max(arenas) <= limit and "the free memory is its limit" in step.explain()


def test_after_an_overflow_the_state_moves_and_the_loss_lets_go(place, monkeypatch):
    def moved(array):
        if array is None:
            return None
        copy, array[...] = array.copy(), numpy.nan
        return copy

    @contextlib.contextmanager
    def spilling(on_spill):
        with monkeypatch.context() as patch:
            patch.setattr(scope, "overflow", types.SimpleNamespace(lasting=lasting, has_spilt=True))
            yield
        on_spill()
        for replace_arrays in lasting:
            replace_arrays(moved)

    def holding(function):
        step = dynchain.compile(function)
        return lambda ids: losses.append(step(ids)) or losses[-1]

    lasting, losses, expected = [], [], trained(place, plain, lambda step: step)[1]
    monkeypatch.setattr(overflow, "onto_the_host", spilling)
    monkeypatch.setattr(overflow, "paused", contextlib.nullcontext)
    monkeypatch.setattr(overflow, "largest_block", lambda: 1 << 30)
    assert_alike(trained(place, plain, holding)[1], expected)
    assert len(lasting) == len(list(Network().params()))
    assert [x.creator for x in losses[0].creator.inputs] == [None]


def test_a_step_that_is_not_replayed_whole_is_an_error(place):
    def noting(model, ids):
        notes.append(len(ids))
        return plain(model, ids)

    notes = []
    with pytest.raises(CompileError, match="has a memory limit, so it must be replayed whole"):
        trained(place, noting, dynchain.compile(memory_limit=1e9))


@pytest.mark.parametrize("limit", [0, -1, "8GB", True, float("nan")])
def test_a_bad_limit(limit):
    with pytest.raises(ValueError, match=f"compile: memory_limit must be a positive number of bytes, got {limit!r}"):
        dynchain.compile(len, memory_limit=limit)


@pytest.mark.gpu
def test_a_transformer_in_half_the_memory():
    from benchmarks.dynchain_training import Training
    from benchmarks.workloads import FULL

    def losses_and_peak(limit):
        training = Training(FULL["llama"].changed((8, 1024), layers=4, words=16384), "eager", 0)
        step, losses = dynchain.compile(training.update, memory_limit=limit), []
        state = 3 * 4 * training.model.count_params()
        before = training.peak_bytes(lambda: None) + state * 2 // 3
        with training.settings(tune=False):
            peak = training.peak_bytes(lambda: losses.extend(step(*training.batch).item() for _ in range(4)))
        assert step.calls["replayed"] == 3
        return losses, peak - before, next(step._replays()).executable.bytes_held

    expected, _, usual = losses_and_peak(None)
    actual, peak, _ = losses_and_peak(usual // 2)
    assert actual == pytest.approx(expected, rel=2e-3)
    assert peak <= usual // 2 + (48 << 20)  # The pages behind a recording's addresses.


@pytest.mark.gpu
def test_a_transformer_that_would_run_out_of_memory():
    from benchmarks.dynchain_training import Training
    from benchmarks.workloads import FULL

    def losses_within(room, wrap=dynchain.compile):
        training = Training(FULL["llama"].changed((8, 1024), layers=4, words=16384), "eager", 0)
        step, pool = wrap(training.update), dynchain.cuda.memory_pool
        pool.free_all_blocks()
        pool.set_limit(room and pool.total_bytes() + 8 * training.model.count_params() + room)
        try:
            with training.settings(tune=False):
                return [step(*training.batch).item() for _ in range(4)], step
        finally:
            pool.set_limit(0)

    expected, step = losses_within(0)
    room, step = next(step._replays()).executable.bytes_held * 4 // 5, None
    gc.collect()
    with pytest.raises(MemoryError):
        losses_within(room, lambda step: step)
    gc.collect()
    actual, step = losses_within(room)
    assert actual == pytest.approx(expected, rel=2e-3)
    assert step.calls["replayed"] == 3 and "the free memory is its limit" in step.explain()


def test_layers_that_share_a_weight_need_not_hold_all_their_activations(place, arenas):
    link = L.Linear(WIDTH, WIDTH).to_device(place.device)
    x = place.send(numpy.random.RandomState(0).randn(4 * ROWS, WIDTH).astype("f"))

    def gradient(h):
        for _ in range(24):
            h = F.sin(link(h))
        return dynchain.grad([F.sum(h)], [link.W])[0].array

    expected, step = place.fetch(gradient(x)), dynchain.compile(gradient, memory_limit=16 * x.nbytes)
    for _ in range(3):
        numpy.testing.assert_allclose(place.fetch(step(x)), expected, 1e-4, 1e-4 * abs(expected).max())
    assert max(arenas) <= 16 * x.nbytes
