"""Recurrent stacks: against PyTorch, with dropout, and on cuDNN."""

import contextlib
from unittest import mock

import hypothesis
import hypothesis.strategies as st
import numpy
import pytest

import dynchain
from dynchain import functions as F
from dynchain import links as L
from dynchain import testing
from dynchain.backends.cuda.ops import recurrent_step
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.seeding import get_random_state, set_random_state
from dynchain.functions.rnn import _stack
from dynchain.utils._dtypes import as_dtype
from tests.operations.harness import assert_close
from tests.oracle.sequence_cases import STACKS
from tests.places import KERNEL_PLACES, NUMPY, PLACES, Place
from tests.records import kit


class Problem:
    """A link with its inputs, and a loss over some of its outputs."""

    def __init__(self, name, lengths, place=NUMPY, layers=2, dropout=0.0, sizes=(3, 4), dtype="float64"):
        rng, self.place, self.dtype = kit.generator(name), place, as_dtype(dtype)
        self.link = link = getattr(L, name)(layers, *sizes, dropout)
        for param in link.params():
            param.cleargrad()
            param.array = (rng.uniform(-1, 1, param.shape) / sizes[1] ** 0.5).astype(self.dtype)
        link.to_device(place.device)
        shapes = [(len(link), len(lengths), sizes[1])] * link.n_cells + [(n, sizes[0]) for n in lengths]
        self.inputs = [dynchain.Variable(self.send(rng.uniform(-1, 1, shape))) for shape in shapes]
        self.leaves = [*self.inputs, *link.params()]

    def send(self, array):
        return self.place.send(array.astype(self.dtype))

    def fetch(self, values):
        return [self.place.fetch(value) for value in values]

    def directions(self, like, key):
        return [self.send(direction) for direction in kit.directions(like, key)]

    def outputs(self, *inputs):
        inputs, count = inputs or self.inputs, self.link.n_cells
        return kit.flatten(self.link(*inputs[:count], inputs[count:]))

    def results(self, used=slice(None)):
        ys = self.outputs()[used]
        return self.fetch(ys + dynchain.grad(ys, self.leaves, self.directions(ys, "gy")))


@pytest.mark.parametrize("name", STACKS)
@pytest.mark.parametrize(
    ("lengths", "layers", "hidden"),
    [((3, 6, 1, 6, 4), 3, 4), ((40, 40, 9, 40), 1, 70), ((8,) * 31 + (9,), 1, 128)],
    ids=["small", "long, with columns left over", "wide"],
)
def test_agrees_with_pytorch(name, lengths, layers, hidden):
    torch = pytest.importorskip("torch")
    problem = Problem(name, lengths, layers=layers, sizes=(3, hidden))
    link, half = problem.link, problem.link.n_weights // 2
    options = {"nonlinearity": name[-4:].lower()} if half == 1 else {}
    kind = {1: torch.nn.RNN, 3: torch.nn.GRU, 4: torch.nn.LSTM}[half]
    peer = kind(3, hidden, layers, bidirectional=link.use_bi_direction, **options)
    leaves = {id(x): torch.tensor(x.array, requires_grad=True) for x in problem.leaves}
    groups = [group for w, b in zip(link.ws, link.bs) for group in (w[:half], w[half:], b[:half], b[half:])]
    weights = {key: torch.cat([leaves[id(p)] for p in group]) for key, group in zip(peer.state_dict(), groups)}
    inputs = [leaves[id(x)] for x in problem.inputs]
    packed = torch.nn.utils.rnn.pack_sequence(inputs[link.n_cells :], enforce_sorted=False)
    y, last = torch.func.functional_call(peer, weights, (packed, tuple(inputs[:2]) if half == 4 else inputs[0]))
    ys = kit.flatten([last, torch.nn.utils.rnn.unpack_sequence(y)])
    gradients = torch.autograd.grad(ys, list(leaves.values()), list(map(torch.tensor, kit.directions(ys, "gy"))))
    assert_close(problem.results(), [each.detach().numpy() for each in (*ys, *gradients)], 1e-10, name)


@hypothesis.given(st.sampled_from(STACKS), st.lists(st.integers(1, 5), min_size=1, max_size=5))
def test_a_sequence_does_not_depend_on_its_batch(name, lengths):
    problem = Problem(name, lengths)
    count, together = problem.link.n_cells, problem.fetch(problem.outputs())
    for i, x in enumerate(problem.inputs[count:]):
        alone = problem.outputs(*[state[:, i : i + 1] for state in problem.inputs[:count]], x)
        expected = [*[state[:, i : i + 1] for state in together[:count]], together[count + i]]
        assert_close(problem.fetch(alone), expected, 1e-12, f"sequence {i}")


@pytest.mark.parametrize("at", KERNEL_PLACES)
@pytest.mark.parametrize("used", [slice(0, 1), slice(1, 2), slice(2, 3)], ids=["hy", "cy", "one y"])
def test_unused_outputs(used, at):
    expected = Problem("NStepBiLSTM", (1, 12), dtype="float32").results(used)
    with at.active():
        actual = Problem("NStepBiLSTM", (1, 12), at, dtype="float32").results(used)
    assert all(numpy.isfinite(array).all() for array in actual)
    assert_close(actual, expected, 1e-4, "result")


@pytest.mark.parametrize("at", KERNEL_PLACES[:2])
@pytest.mark.parametrize(
    ("name", "dtype", "hidden", "lengths"),
    [
        ("NStepBiLSTM", "float32", 22, (3, 1, 4, 2) * 7),
        ("NStepLSTM", "bfloat16", 18, (3, 3)),
        ("NStepBiGRU", "float16", 24, (2, 4, 0, 1)),
        ("NStepRNNTanh", "float32", 20, (2,) * 19),
    ],
)
def test_a_small_batch_takes_one_launch(at, name, dtype, hidden, lengths, mocker):
    expected = Problem(name, lengths, layers=1, sizes=(3, hidden)).results()
    passes = [mocker.spy(recurrent_step, direction) for direction in ("forward", "backward")]
    with at.active(), dynchain.using_config("allow_tf32", True):
        actual = Problem(name, lengths, at, layers=1, sizes=(3, hidden), dtype=dtype).results()
    assert all(each.called for each in passes)
    assert_close(actual, expected, 3e-2 if dtype == "bfloat16" else 4e-3, "result")


@pytest.mark.host_kernels
@pytest.mark.parametrize(
    ("dtype", "batch", "settings", "is_own"),
    [
        ("float32", 3, {"allow_tf32": True}, True),
        ("float16", 3, {"autocast": as_dtype("float16")}, True),
        ("float32", 3, {}, False),
        ("float16", 3, {"allow_tf32": True}, False),
        ("float32", 49, {"allow_tf32": True}, False),
        ("float32", 3, {"allow_tf32": True, "use_cudnn": "always"}, False),
    ],
)
def test_auto_keeps_a_small_batch_from_cudnn_only_at_lowered_precision(dtype, batch, settings, is_own, mocker):
    choose = mocker.patch.object(_stack.ROUTES, "choose", side_effect=InterruptedError)
    with (at := Place("host_kernels")).active(), contextlib.ExitStack() as stack:
        for name, value in ({"use_cudnn": "auto"} | settings).items():
            stack.enter_context(dynchain.using_config(name, value))
        problem = Problem("NStepLSTM", (1,) * batch, at, layers=1, dtype=dtype)
        with pytest.raises(InterruptedError):
            problem.outputs()
    assert bool(choose.call_args.kwargs["refuse_cudnn"]) == is_own


@pytest.mark.host_kernels
@pytest.mark.parametrize("resident", [64, 3])
def test_blocks_share_the_units_and_the_sequences_out(resident, mocker):
    """A host runs one block after another, so there a launch can have only one step."""
    expected = Problem("NStepBiGRU", (2, 3, 1) * 3, layers=1, sizes=(3, 24)).results()
    mocker.patch.object(recurrent_step, "_MOST_STEPS", 1)
    with (at := Place("host_kernels")).active(), mock.patch.dict(vars(runtime), cooperating_blocks=lambda: resident):
        actual = Problem("NStepBiGRU", (2, 3, 1) * 3, at, layers=1, sizes=(3, 24), dtype="float16").results()
    assert_close(actual, expected, 4e-3, "result")


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("name", "hidden", "lengths"),
    [
        ("NStepLSTM", 650, (5,) * 20),
        ("NStepBiLSTM", 1200, (4, 2, 3) * 15),
        ("NStepBiGRU", 512, (300, 7, 129, 128) * 3),
        ("NStepRNNTanh", 2400, (3, 2) * 5),
    ],
)
def test_a_small_batch_in_a_wide_layer(name, hidden, lengths, dtype, mocker):
    test_a_small_batch_takes_one_launch(Place("kernel"), name, dtype, hidden, lengths, mocker)


def test_a_second_backward_gives_the_same(place):
    problem = Problem("NStepLSTM", (3, 2), place, dropout=0.3, dtype="float32")
    ys = problem.outputs()
    first, second = (problem.fetch(dynchain.grad(ys, problem.leaves)) for _ in range(2))
    assert_close(first, second, 1e-6, "gradient")


@pytest.mark.parametrize("place", [PLACES[0], *KERNEL_PLACES[1:]], indirect=True)
@pytest.mark.parametrize("name", ["NStepBiLSTM", "NStepGRU"])
def test_every_derivative_uses_the_masks_of_forward(name, place):
    problem, step = Problem(name, (2, 3), place, layers=3, dropout=0.4), 1e-6
    xs, vs = problem.inputs, problem.directions(problem.inputs, "v")

    def outputs(*inputs):
        dynchain.seed(1)
        return problem.outputs(*inputs)

    def gradients(*inputs):
        ys = outputs(*inputs)
        return dynchain.grad(ys, inputs, problem.directions(ys, "gy"), enable_double_backprop=True)

    def difference(function):
        ahead, behind = (problem.fetch(function(*[x + s * v for x, v in zip(xs, vs)])) for s in (step, -step))
        return [(a - b) / (2 * step) for a, b in zip(ahead, behind)]

    def dot(a, b):
        return sum((x * y).sum() for x, y in zip(a, b))

    tangents = difference(outputs)
    assert_close(problem.fetch(dynchain.jvp(outputs, xs, vs)[1]), tangents, 1e-6, "tangent")
    slope = dot(problem.fetch(gradients(*xs)), problem.fetch(vs))
    assert slope == pytest.approx(dot(tangents, kit.directions(tangents, "gy")), 1e-6)
    assert_close(problem.fetch(dynchain.grad(gradients(*xs), xs, vs)), difference(gradients), 1e-6, "second gradient")


def test_dropout_repeats_from_a_seed_and_from_a_saved_state(place):
    problem = Problem("NStepLSTM", (5, 4), place, dropout=0.5, dtype="float32")

    def bits():
        return [array.tobytes() for array in problem.results()]

    with dynchain.using_config("cudnn_deterministic", True):
        dynchain.seed(3)
        first, state, second = bits(), get_random_state(), bits()
        assert first != second
        dynchain.seed(3)
        assert bits() == first
        dynchain.seed(4)
        set_random_state(state)
        assert bits() == second


def test_dropout_acts_between_layers_in_training_only(place):
    link = L.NStepRNNReLU(2, 40, 40, 0.25, initialW=0)
    for layer in link:
        layer.w0.array[...] = numpy.eye(40)
    xs = [place.send(numpy.ones((3, 40), "float32"))] * 30
    y = place.fetch(F.concat(link.to_device(place.device)(None, xs)[1], 0))
    assert numpy.unique(y).tolist() == pytest.approx([0, 4 / 3])
    assert (y == 0).mean() == pytest.approx(0.25, abs=0.03)
    with dynchain.using_config("train", False):
        assert (place.fetch(link(None, xs)[1][0]) == 1).all()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("place", KERNEL_PLACES, indirect=True)
@pytest.mark.parametrize("lengths", [(3, 3), (2, 4, 3)])
def test_a_compiled_step_gives_the_eager_results(lengths, place):
    def history(wrap):
        problem = Problem("NStepLSTM", lengths, place, dropout=0.3, dtype="float32")
        link, xs = problem.link, [x.array for x in problem.inputs[2:]]
        optimizer = dynchain.optimizers.MomentumSGD().setup(link)

        @wrap
        def step(xs):
            loss = F.sum(F.concat(link(None, None, xs)[2], 0))
            link.cleargrads()
            loss.backward()
            optimizer.update()
            return loss

        dynchain.seed(2)
        return [place.fetch(step(xs)) for _ in range(7)]

    assert_close(history(lambda step: dynchain.compile(step, strict=True)), history(lambda step: step), 1e-5, "loss")


def test_autocast_runs_a_stack_in_half_precision(place):
    problem = Problem("NStepBiLSTM", (3, 2), place, dtype="float32")
    expected = problem.fetch(dynchain.grad(problem.outputs(), problem.leaves))
    with dynchain.autocast("bfloat16"):
        ys = problem.outputs()
    assert {y.dtype.name for y in ys} == {"bfloat16"}
    gradients = problem.fetch(dynchain.grad(ys, problem.leaves))
    assert {gradient.dtype.name for gradient in gradients} == {"float32"}
    assert_close(gradients, expected, 4e-2, "gradient")


@pytest.mark.gpu
@pytest.mark.parametrize("use_cudnn", ["never", pytest.param("auto", marks=pytest.mark.cudnn)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 1e-2), ("bfloat16", 8e-2)])
@pytest.mark.parametrize("name", ["NStepBiLSTM", "NStepGRU"])
def test_larger_networks(name, dtype, tolerance, use_cudnn):
    options = {"lengths": (20, 7, 13, 20, 1, 9), "sizes": (50, 130), "dtype": dtype}
    with dynchain.using_config("use_cudnn", use_cudnn):
        actual = Problem(name, place=Place("kernel"), **options).results()
    assert_close(actual, Problem(name, **options).results(), tolerance, "result")


@pytest.mark.gpu
@pytest.mark.cudnn
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("use_cudnn", ["always", "auto", "never"])
@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("name", STACKS)
def test_entry_points(name, dropout, use_cudnn, deterministic):
    problem = Problem(name, (3, 2), Place("cudnn"), dropout=dropout, dtype="float32")
    names = "rnn_forward_training", "rnn_backward_data", "rnn_backward_weights", "rnn_forward_inference"
    with contextlib.ExitStack() as stack:
        entries = [stack.enter_context(testing.patch(f"cupy.cudnn.{entry}")) for entry in names]
        stack.enter_context(dynchain.using_config("cudnn_deterministic", deterministic))
        with dynchain.using_config("use_cudnn", use_cudnn):
            ys = problem.outputs()
            with dynchain.using_config("train", False):
                problem.outputs()
        with dynchain.using_config("use_cudnn", "always" if use_cudnn == "never" else "never"):
            dynchain.grad(ys, problem.leaves)
    expected = [0] * 4 if use_cudnn == "never" else [2 if dropout else 1] * 3 + [1]
    assert [entry.call_count for entry in entries] == expected


def test_backward_after_a_forward_with_train_off(place):
    problem = Problem("NStepLSTM", (3, 2), place, dtype="float32")
    expected = problem.results()
    with dynchain.using_config("train", False):
        if place.name == "cudnn":
            assert_close(problem.fetch(problem.outputs()), expected[:4], 1e-5, "output")
            with pytest.raises(RuntimeError, match=r"train set to True.*'never'"):
                problem.results()
        else:
            assert_close(problem.results(), expected, 1e-6, "result")
