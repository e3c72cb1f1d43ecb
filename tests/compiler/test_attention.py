"""Attention that is written out, against the same calls made eagerly."""

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain.backends.cuda.ops.attention import OwnAttention
from dynchain.backends.cuda.runtime import hopper
from dynchain.backends.ir.program import Call
from dynchain.backends.ir.recorder import scope
from dynchain.compiler.executable import Executable
from dynchain.compiler.passes.attention import attention
from dynchain.compiler.passes.layout import layout
from dynchain.compiler.passes.simplify import simplify
from dynchain.compiler.passes.version import version
from tests.compiler.attention_spellings import (
    BATCH,
    FUSED,
    HEADS,
    LEFT_AS_THEY_ARE,
    LENGTH,
    NOT_ON_CUDNN,
    ON_CUDNN,
    REASONS,
    SIZE,
    WITH_DROPOUT,
    plain,
)
from tests.compiler.running import Run
from tests.compiler.test_own_attention import KERNELS, attention_calls
from tests.host.cudnn_attention import stand_in_for_cudnn
from tests.operations.harness import assert_close
from tests.places import KERNEL_PLACES


@pytest.fixture(params=[KERNEL_PLACES[0], KERNEL_PLACES[2]])
def place(request, mocker):
    with request.param.active() as active, dynchain.using_config("use_cudnn", "auto" if active.on_gpu else "never"):
        if not active.on_gpu:
            stand_in_for_cudnn(mocker)
        yield active


@pytest.mark.parametrize("attend", [*FUSED, *WITH_DROPOUT, *REASONS])
def test_written_out_attention(place, attend):
    if not hopper.is_present():
        pytest.skip("some of these are for Hopper")
    calls, reasons = compiled(place, attend)
    assert [REASONS.get(attend, "?") in why for why in reasons] == [True] * (attend in REASONS)
    assert calls == KERNELS * (attend not in REASONS)


@pytest.mark.parametrize("attend", [*ON_CUDNN, *NOT_ON_CUDNN])
def test_other_cards_have_cudnn(place, attend, mocker):
    mocker.patch.object(OwnAttention, "declines", return_value="this is another card")
    calls, reasons = compiled(place, attend)
    assert calls == ["attention", "attention_backward"] * (attend not in NOT_ON_CUDNN)
    assert [NOT_ON_CUDNN.get(attend, "?") in why for why in reasons] == [True] * (not calls)


@pytest.mark.parametrize(("attend", "reason"), LEFT_AS_THEY_ARE.items())
def test_why_scores_are_stored(place, attend, reason):
    """The program stays the same, so nothing needs to run."""
    step, reasons = step_with(place, attend), []
    F.dropout(place.send(numpy.ones(1, "f")))  # The generator is made at the first draw, which cannot be recorded.
    with Executable(keeps_bits=False).recording():
        recorder = scope.recorder
        outputs = list(map(recorder.view, step()))
    program = simplify(version(recorder.finish(outputs)[0]))
    assert attention(program, lambda first, last, why: reasons.append(why)) is program
    assert [reason in why for why in reasons] == [True] * bool(reason)


def test_dropout_that_is_repeated_at_once(place):
    if not hopper.is_present():
        pytest.skip("this is for Hopper")
    if place.on_gpu:
        dynchain.cuda.get_cudnn_dropout_states()  # Once there are any, `forget` saves and restores these too.

    def attend(q, k, v, masks):
        return F.forget(lambda *x: WITH_DROPOUT[0](*x, masks), q, k, v)

    assert compiled(place, attend) == ([KERNELS[0], *KERNELS], [])


def step_with(place, attend):
    rng = numpy.random.RandomState(0)
    visible = numpy.tri(LENGTH, k=-1, dtype=bool)  # The first query sees nothing.
    padding = numpy.where(numpy.arange(LENGTH) < [[9], [16]], 0, -numpy.inf).astype("f")[:, None, None]
    masks = {"visible": visible, "padding": padding, "distance": rng.rand(LENGTH, LENGTH).astype("f")}
    masks |= {name: numpy.tri(LENGTH, dtype=bool) for name in ("causal", "spare")}
    masks = {name: place.send(mask) for name, mask in masks.items()}
    packed = F.cast(place.send(rng.randn(BATCH, LENGTH, 3, HEADS, SIZE).astype("f")), "bfloat16").array

    def step():
        x = dynchain.Variable(packed)
        with dynchain.autocast():
            y = F.cast(attend(*F.separate(x.transpose(2, 0, 3, 1, 4)), masks), "f")
        F.sum(F.sin(y)).backward()
        return [y.array, F.cast(x.grad, "f").array]

    return step


def compiled(place, attend):
    """After comparing it with an eager call: its attention kernels, and why it has none."""
    step = step_with(place, attend)
    dynchain.seed(0)
    expected, executable = list(map(place.fetch, step())), Executable(keeps_bits=False)
    with executable.recording():
        executable.keep(step())
    results = executable.build()
    dynchain.seed(0)
    executable.launch()
    assert_close(list(map(place.fetch, results)), expected, 2e-2, "result")
    reasons = [why for _, why in executable.obstacles.values() if "attention" in why]
    calls = [each.name for each in executable.emitted.program.instructions if isinstance(each, Call)]
    return [name for name in calls if name not in ("dropout", "draw_key", "require_close")], reasons


def repeated(x, count):
    return F.repeat(x, count, 1)


def broadcast(x, count):
    shape = *x.shape[:2], count, *x.shape[2:]
    return F.broadcast_to(x[:, :, None], shape).reshape(len(x), -1, *x.shape[2:])


def tiled(x, count):
    return F.tile(x, (1, count, 1, 1))


@pytest.mark.parametrize(("spread", "key_heads"), [(repeated, 2), (repeated, 1), (broadcast, 2), (tiled, 2)])
def test_repeated_keys_are_read_once(place, spread, key_heads, mocker):
    if not place.on_gpu:
        mocker.patch.object(OwnAttention, "is_faster", return_value=False)
    rng, heads = numpy.random.RandomState(0), 6 * key_heads
    arrays = [F.cast(rng.randn(BATCH, LENGTH, n, SIZE), "bfloat16").array for n in (heads, key_heads, key_heads, heads)]

    def step(*arrays, attend=lambda *x: plain(*x, None)):
        *inputs, gy = map(dynchain.Variable, arrays)
        q, k, v = (F.swapaxes(x, 1, 2) for x in inputs)
        y = attend(q, spread(k, 6), spread(v, 6))
        return [x.array for x in (y, *dynchain.grad([F.swapaxes(y, 1, 2)], inputs, [gy]))]

    expected = [place.fetch(x) for x in step(*[place.send(x.astype(float)) for x in arrays])]
    arrays, executable = list(map(place.send, arrays)), Executable(keeps_bits=False)
    with executable.recording():
        executable.keep(step(*arrays, attend=F.scaled_dot_product_attention) if place.on_gpu else step(*arrays))
    # With no card, only attention that is written out reaches the stand-in.
    results = executable.build(lambda program: layout(simplify(attention(simplify(program)))))
    executable.launch()
    assert_close([place.fetch(x).astype(float) for x in results], expected, 3e-2, "result")
    calls = [each for each in executable.emitted.program.instructions if isinstance(each, Call)]
    assert [each.inputs[1].shape[1] for each in calls] == [heads if spread is tiled else key_heads] * len(calls) != []


class Encoder(dynchain.Chain):
    """A layer of BERT, as its users write it."""

    def __init__(self):
        super().__init__()
        with self.init_scope():
            self.query, self.key, self.value, self.out = (L.Linear(HEADS * SIZE, HEADS * SIZE) for _ in range(4))

    def forward(self, x, mask):
        def heads(layer):
            return F.transpose(F.reshape(layer(x, n_batch_axes=2), (len(x), -1, HEADS, SIZE)), (0, 2, 1, 3))

        s = F.matmul(heads(self.query), heads(self.key), transb=True) * (1 / SIZE**0.5)
        s += F.broadcast_to((1.0 - F.cast(mask, "f")[:, None, None]) * -10000.0, s.shape)
        y = F.matmul(F.dropout(F.softmax(s, axis=3), 0.3), heads(self.value))
        return x + self.out(F.reshape(F.transpose(y, (0, 2, 1, 3)), x.shape), n_batch_axes=2)


@pytest.mark.parametrize("way", ["plainly", "forgetting", "with many lengths"])
def test_a_trained_layer_draws_the_masks_of_eager_steps(place, recordings, way):
    def program(run):
        layer, optimizer = run.trained(Encoder())

        def step(x, mask):
            layer.cleargrads()
            with dynchain.autocast("float16"):
                y = F.forget(lambda x: layer(x, mask), x) if way == "forgetting" else layer(x, mask)
                loss = F.mean(F.sum(layer(y, mask) ** 2, 2))
            loss.backward()
            optimizer.update()
            return y.array, layer.query.W.grad

        step = run.compile(step)
        for i in range(24 if way == "with many lengths" else 5):
            length = 10 + i // 4 * (way == "with many lengths")
            x, mask = run.rng.randn(BATCH, length, HEADS * SIZE).astype("f"), numpy.arange(length) < [[7], [99]]
            yield from step(dynchain.Variable(place.send(x)), place.send(mask.astype("i")))

    runs = Run(place, False), Run(place, True)
    expected, actual = (run.values(program) for run in runs)
    assert_close(actual, expected, 1e-2, "result")
    if hopper.is_present():
        assert set(attention_calls(recordings[-1].executable.emitted.program)) == set(KERNELS)
