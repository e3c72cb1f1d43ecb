"""What the passes leave of forward and backward together, at real sizes. Nothing is built or run."""

from unittest import mock

import numpy
import pytest

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain.backends import array_ops
from dynchain.backends.cuda.codegen.fused import generate
from dynchain.backends.cuda.runtime.cupy_calls import runtime
from dynchain.backends.ir.program import Batch, Group, Matmul, Scatter
from dynchain.backends.ir.recorder import scope
from dynchain.compiler import pipeline
from dynchain.compiler.analysis.costs import traffic
from dynchain.compiler.executable import Executable
from dynchain.compiler.passes.memory import plan_memory
from tests.compiler.norms import SPELLINGS, mean
from tests.host.runner import kernels_on_host

ROWS, WIDTH = 4096, 256
PASS = ROWS * WIDTH * 4


def compiled(function, *shapes):
    """The program of `function(*xs)` and of its gradients, which all count as results."""
    xs = [dynchain.Variable(numpy.zeros(shape, "f")) for shape in shapes]
    with kernels_on_host(), mock.patch.dict(vars(runtime), multiprocessors=lambda: 132):
        with Executable(keeps_bits=False).recording():
            recorder, y = scope.recorder, function(*xs)
            gradients = dynchain.grad([y], xs, [numpy.zeros(y.shape, y.dtype)])
            outputs = [recorder.view(array_ops.dense(x.array)) for x in (y, *gradients) if x is not None]
            del y, gradients
        return pipeline.run(recorder.finish(outputs)[0], pipeline.passes())


def passes_over_memory(program):
    return round(sum(map(traffic, program.instructions)) / PASS)


def count(program, kind):
    return sum(isinstance(each, kind) for each in program.instructions)


def test_naming_temporaries_changes_nothing():
    def named(x, y):
        product = x * y
        shifted = product + 1
        squashed = F.tanh(shifted)
        return squashed * x - y

    programs = [
        compiled(each, (ROWS, WIDTH), (ROWS, WIDTH)) for each in (named, lambda x, y: F.tanh(x * y + 1) * x - y)
    ]
    assert [[each.name for each in program.instructions] for program in programs] == [
        [programs[0].instructions[0].name]
    ] * 2
    assert passes_over_memory(programs[0]) == 6


def centred(x):
    return x - F.mean(x, 1, keepdims=True)


def exponentials(x):
    return F.exp(x - F.max(x, 1, keepdims=True).array)


@pytest.mark.parametrize(
    ("built_in", "written_out"),
    [
        (F.rms_normalization, lambda x, w: x * F.rsqrt(F.mean(x * x, 1, keepdims=True) + 1e-6) * w),
        (
            lambda x, w: F.layer_normalization(x, w, w),
            lambda x, w: centred(x) / F.sqrt(F.mean(centred(x) ** 2, 1, keepdims=True) + 1e-5) * w + w,
        ),
        (lambda x, w: F.softmax(x * w), lambda x, w: (e := exponentials(x * w)) / F.sum(e, 1, keepdims=True)),
    ],
)
def test_what_is_written_out_costs_what_the_built_in_does(built_in, written_out):
    programs = [compiled(each, (ROWS, WIDTH), (WIDTH,)) for each in (built_in, written_out)]
    assert passes_over_memory(programs[1]) <= passes_over_memory(programs[0]) <= 5
    assert len(programs[1].instructions) <= 3


def between_products(norm, shape, channels):
    """The norm, with its channels on that axis, where neither its input nor its gradient fuses with it."""

    def function(x, gamma, beta, W):
        h = norm(F.moveaxis(F.linear(x, W, None, 3), channels, 1), gamma, beta)
        return F.tanh(F.linear(F.moveaxis(h, 1, channels), W, None, 3))

    return compiled(function, shape, *[(shape[channels],)] * 2, (shape[3],) * 2)


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize(("shape", "channels"), [((4, 32, 256, 256), 1), ((4, 256, 256, 32), 3)], ids=["NCHW", "NHWC"])
@pytest.mark.parametrize("groups", [None, 32, 8], ids=["batch", "instance", "group"])
def test_a_norm_that_no_block_can_hold_costs_what_the_built_in_does(spelling, shape, channels, groups):
    def built_in(x, gamma, beta):
        return F.group_normalization(x, groups, gamma, beta) if groups else F.batch_normalization(x, gamma, beta)

    def written_out(x, gamma, beta):
        cells, axes = (x.reshape(4, groups, -1, 256, 256), (2, 3, 4)) if groups else (x, (0, 2, 3))
        return SPELLINGS[spelling](cells, axes).reshape(x.shape) * gamma[:, None, None] + beta[:, None, None]

    programs = [between_products(each, shape, channels) for each in (built_in, written_out)]
    assert len({round(passes_over_memory(each) / 8) for each in programs}) == 1


def test_a_transposition_that_is_stored_is_not_left_to_a_sum():
    program = compiled(lambda x, W, b: F.swapaxes(F.linear(x, W, b, 2), 1, 2), (32, 512, 200), (200, 200), (200,))
    for group in [each for each in program.instructions if type(each) is Group and each.reductions]:
        assert len({x.strides.index(1) for x in group.reads + group.writes if x.size == group.size}) == 1


def test_no_kernel_transposes_in_two_ways():
    def triangle(x):
        return F.einsum("ikc,jkc->ijc", *F.split_axis(F.tanh(x), 2, 2))

    for group in [each for each in compiled(triangle, (128, 128, 128)).instructions if type(each) is Group]:
        assert len({x.strides.index(1) for x in group.reads + group.writes if x.size == group.size}) <= 2


def test_a_scatter_goes_along_its_tables_rows():
    def edges(x):
        pairs = F.concat([x[numpy.zeros((4096, 20), "i")] - x[:, None], F.broadcast_to(x[:, None], (4096, 20, 32))], 2)
        return F.linear(F.transpose(pairs, (2, 0, 1)).reshape(64, -1), numpy.zeros((8, 81920), "f"))

    for group in [each for each in compiled(edges, (4096, 32)).instructions if type(each) is Group]:
        for member in [each for each in group.members if type(each) is Scatter]:
            assert member.cell.strides[group.tiling.across[-1]] == 1


def test_a_reflection_at_the_edges_takes_no_pass_of_its_own():
    def padded(x):
        return F.tanh(F.pad(F.exp(x), ((0, 0), (1, 1), (1, 1)), "reflect"))

    assert passes_over_memory(compiled(padded, (16, 256, 256))) <= 9


def test_a_short_instance_norms_gradients_share_a_kernel():
    def norm(x, gamma):
        return SPELLINGS["rsqrt"](x, (2,)) * gamma

    assert passes_over_memory(compiled(norm, (32, 64, 1024), (64, 1))) == 2 * 4


@pytest.mark.parametrize(
    ("function", "shape"),
    [
        (lambda x: SPELLINGS["rsqrt"](x, (1,)), (ROWS, 4096)),
        (lambda x: F.linear(d := x - mean(x.array, 0), x[:16].array) * F.sum(mean(d * d, 0)).array, (16 * ROWS, WIDTH)),
        (lambda x: F.sum(x * mean(numpy.zeros(x.shape, "f"), 0), 0), (16 * ROWS, WIDTH)),
    ],
    ids=["fits a block", "stored anyway", "of another array"],
)
def test_a_sum_is_left_as_it_is_where_no_pass_would_be_saved(function, shape):
    assert not any("recombine" in each.name for each in compiled(function, shape).instructions)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, W, V: F.linear(x, W) * F.tanh(x),
        lambda x, W, V: (t := F.sigmoid(F.linear(x, W))) * F.linear(x, V) + (1 - t) * x,
        lambda x, W, V: F.linear(F.linear(x, W) * x, V) * x,
    ],
    ids=["gate", "highway", "three terms"],
)
def test_a_product_adds_its_gradient_to_a_formulas(function):
    program = compiled(function, (ROWS, WIDTH), *[(WIDTH, WIDTH)] * 2)
    assert not any(each.name == "add" for each in program.instructions)


def test_slices_and_concatenations_cost_no_copy():
    def rotated(x, cos, sin):
        first, second = (x * 2)[:, : WIDTH // 2], (x * 2)[:, WIDTH // 2 :]
        return F.tanh(F.concat([first * cos.array - second * sin.array, second * cos.array + first * sin.array]))

    assert passes_over_memory(compiled(rotated, (ROWS, WIDTH), (WIDTH // 2,), (WIDTH // 2,))) <= 5


def forward_alone(function, *shapes):
    return compiled(lambda *xs: dynchain.Variable(function(*xs).array), *shapes)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.tanh(F.pad(F.exp(x), 1, "constant")),
        lambda x: F.softmax(F.concat([F.exp(x[:, :100]), F.sin(x[:, 100:])])),
        lambda x: F.layer_normalization(F.concat([x[:, 128:], x[:, :128] * 2]), None, None),
    ],
    ids=["pad", "softmax", "layer norm"],
)
def test_what_is_padded_or_concatenated_for_formulas_and_sums_is_not_stored(function):
    program = forward_alone(function, (ROWS, WIDTH))
    assert (len(program.instructions), passes_over_memory(program)) == (1, 2)


def test_pieces_that_are_cut_between_vectors_are_fetched_as_vectors():
    (group,) = forward_alone(lambda x: F.softmax(F.concat([x[:, 100:], F.exp(x[:, :100])])), (ROWS, WIDTH)).instructions
    assert generate(group, group.tiling).source.count("load<VEC>") == 2 and group.tiling.vector == 4


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.concat([x.reshape(WIDTH, ROWS).T, x]),
        lambda x: F.concat([x.reshape(4, -1, WIDTH), F.exp(x).reshape(4, -1, WIDTH)], 0),
    ],
    ids=["transposed", "far apart"],
)
def test_pieces_that_would_be_slow_to_fetch_are_stored(function):
    program = forward_alone(lambda x: F.softmax(function(x), -1), (ROWS, WIDTH))
    assert not any("shift" in each.name for each in program.instructions)


def test_the_gradient_of_a_flip_is_not_stored():
    def rotated(x, cos, sin):
        return x * cos.array + F.flip(x, 1) * sin.array

    program = compiled(rotated, (ROWS, 2, WIDTH // 2), *[(2, WIDTH // 2)] * 2)
    assert sum(view.nbytes for each in program.instructions for view in each.writes) == 2 * PASS


def padded_neighbours(u):
    p = F.pad(u, 1, "constant")
    return p[2:, 1:-1] + p[:-2, 1:-1] + p[1:-1, 2:] + p[1:-1, :-2]


def rolled_neighbours(u):
    return F.roll(u, 1, 0) + F.roll(u, -1, 0) + F.roll(u, 1, 1) + F.roll(u, -1, 1)


@pytest.mark.parametrize(("neighbours", "launches"), [(padded_neighbours, 2), (rolled_neighbours, 2)])
def test_a_stencil_and_its_gradient_take_no_launch_for_each_shift(neighbours, launches):
    assert len(compiled(lambda u: F.tanh(neighbours(u) - 4 * u), (ROWS, WIDTH)).instructions) <= launches


def test_a_transposed_start_costs_a_residual_stream_no_pass_in_later_layers():
    def stream(layers, x, W):
        for _ in range(layers):
            centred = x - F.mean(x, -1, keepdims=True)
            x = x + F.linear(centred * F.rsqrt(F.mean(centred * centred, -1, keepdims=True) + 1e-6), W)
        return F.sum(x * x)

    def added_by_transposing(layers):
        straight = compiled(lambda x, W: stream(layers, F.tanh(x), W), (ROWS, WIDTH), (WIDTH, WIDTH))
        transposed = compiled(lambda x, W: stream(layers, F.tanh(x.T), W), (WIDTH, ROWS), (WIDTH, WIDTH))
        return passes_over_memory(transposed) - passes_over_memory(straight)

    assert added_by_transposing(6) <= added_by_transposing(3) + 1


def test_a_broadcast_product_is_summed_without_being_stored():
    program = compiled(lambda x, scale: x * (1 + scale[:, None]), (16, ROWS // 16, WIDTH), (16, WIDTH))
    assert passes_over_memory(program) == 4


def test_dropout_and_casts_fuse():
    program = compiled(lambda x: F.cast(F.dropout(F.cast(x, "float16")) * 2, "f") + x, (ROWS, WIDTH))
    assert count(program, Group) <= 2 and passes_over_memory(program) == 4


@pytest.mark.parametrize(
    ("loss", "launches"),
    [
        (lambda x, t: -F.select_item(F.log_softmax(x), t), 2),
        (lambda x, t: -F.take_along_axis(F.log_softmax(x), t[:, None], 1), 3),
        (lambda x, t: F.logsumexp(x, 1) - F.select_item(x, t), 3),
        (lambda x, t: -0.9 * F.select_item(y := F.log_softmax(x), t) - 0.1 * F.mean(y, 1), 2),
    ],
    ids=["select_item", "take_along_axis", "logsumexp", "smoothed"],
)
def test_a_cross_entropy_that_is_written_out_moves_what_the_built_in_does(loss, launches):
    labels = numpy.zeros(ROWS, "i")
    program = compiled(lambda x: loss(x, labels), (ROWS, WIDTH))
    assert passes_over_memory(program) == 2 and len(program.instructions) <= launches


def test_a_picks_gradient_in_half_precision_is_not_sorted():
    labels = numpy.zeros(ROWS, "i")
    program = compiled(lambda x: F.select_item(F.log_softmax(F.cast(x, "e")), labels), (ROWS, WIDTH))
    assert (len(program.instructions), passes_over_memory(program)) == (2, 2)


def test_gathers_and_scatters_store_no_list():
    edges = numpy.zeros(8 * ROWS, "i")
    program = compiled(lambda x: F.segment_sum(F.tanh(x[edges]), edges[::-1], ROWS), (ROWS, WIDTH))
    assert plan_memory(program, [None] * len(program.instructions)).size < 4 * PASS


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_table_that_is_read_at_every_step_has_one_gradient(is_tied):
    def unrolled(table, W, h):
        for ids in numpy.zeros((12, 16), "i"):
            h = F.tanh(F.linear(h + F.embed_id(ids, table), W))
        return F.linear(h, table) if is_tied else h

    program = compiled(unrolled, (8 * ROWS, WIDTH), (WIDTH, WIDTH), (16, WIDTH))
    views = [view for each in program.instructions for view in each.writes]
    assert len({view.buffer for view in views if view.buffer.size == 8 * PASS}) == 1


def test_a_weight_that_is_used_at_every_step_has_one_gradient_product():
    def recurrence(h, W):
        for _ in range(10):
            h = F.tanh(F.linear(h, W))
        return h

    assert count(compiled(recurrence, (64, WIDTH), (WIDTH, WIDTH)), Matmul) == 21


def test_projections_of_one_input_are_one_product():
    def projected(x, *weights):
        with dynchain.autocast():
            q, k, v = (F.linear(x, W) for W in weights)
            return q * k * v

    assert count(compiled(projected, (ROWS, WIDTH), *[(WIDTH, WIDTH)] * 3), Matmul) == 3


def test_casts_of_weights_share_a_launch():
    def deep(x, *weights):
        with dynchain.autocast():
            for W in weights:
                x = F.relu(F.linear(x, W))
        return x

    program = compiled(deep, (ROWS, WIDTH), *[(WIDTH, WIDTH)] * 6)
    assert max(len(each.groups) for each in program.instructions if isinstance(each, Batch)) >= 6


def test_an_update_writes_the_half_precision_weights_that_its_step_goes_on_to_use():
    link = L.Linear(WIDTH, WIDTH, nobias=True)
    optimizer, link.W.grad = dynchain.optimizers.SGD().setup(link), numpy.ones((WIDTH, WIDTH), "f")

    def updated(x):
        optimizer.update()
        with dynchain.autocast():
            return link(x)

    (update,) = [each for each in compiled(updated, (ROWS, WIDTH)).instructions if "SGDRule" in each.name]
    assert sorted(view.dtype.itemsize for view in update.writes) == [2, 4]


def test_each_layer_of_a_decoder_has_the_same_three_kernels():
    link = L.MultiHeadAttention(WIDTH, 4, nobias=True, rotary_base=100)

    def decoder(layers):
        def step(table):
            h = F.embed_id(numpy.zeros((1, 1), "i"), table)
            with dynchain.no_backprop_mode():
                for cache in caches:
                    h = h + link(F.rms_normalization(h, None), cache=cache, positions=positions)
            return h

        caches, positions = [L.KeyValueCache(8) for _ in range(layers)], numpy.zeros(1, "i")
        for cache in caches:
            cache.prepare(dynchain.Variable(numpy.zeros((1, 4, 1, WIDTH // 4), "f")))
        return compiled(step, (ROWS, WIDTH)).instructions

    short, long = decoder(3), decoder(7)
    assert len(long) - len(short) == 4 * 3
    assert max(len(each.reads) for each in long if isinstance(each, Group)) <= 4  # A matrix, and its norm's.


def test_forget_still_saves_memory():
    def block(h, W):
        return F.linear(F.tanh(F.linear(F.tanh(F.linear(h, W)), W)), W)

    def network(wrap):
        def forward(h, W):
            for _ in range(24):
                h = wrap(block, h, W)
            return h

        program = compiled(forward, (4 * ROWS, WIDTH), (WIDTH, WIDTH))
        return plan_memory(program, [None] * len(program.instructions)).size

    assert network(F.forget) < 0.6 * network(lambda function, *xs: function(*xs))


def test_an_operand_is_padded_once_for_forward_and_backward():
    with mock.patch.object(scope, "in_compiled_step", True), dynchain.using_config("allow_tf32", True):
        program = compiled(lambda x, W: F.linear(F.tanh(x), W), (8 * ROWS, 127), (WIDTH, 127))
    operands = [x for each in program.instructions if type(each) is Matmul for x in each.reads if 128 in x.shape]
    assert len({x.buffer for x in operands if 8 * ROWS in x.shape}) == 1


def test_a_group_keeps_a_tiling_when_its_results_are_no_longer_stored():
    def loss(a, b, x, bias, t):
        colours = F.sigmoid(F.linear(F.cast(x, "e"), numpy.zeros((3, 128), "e"), F.cast(bias, "e"), 2))
        return F.mean_squared_error(F.sum(F.exp(a - b)[:, :, None] * F.cast(colours, "f"), 1), t)

    program = compiled(loss, (ROWS, 64), (ROWS, 64), (ROWS, 64, 128), (3,), (ROWS, 3))
    assert all(each.tiling for each in program.instructions if type(each) is Group)


@pytest.mark.parametrize(
    "shapes",
    [
        [(300, 50), (301, 64), (512, 33), (97, 200), (777, 18)],
        [(9000, 400), (8200, 132), (20000, 64), (7001, 900)],
        [(9000, 401), (8200, 134), (20000, 65), (7001, 902)],
    ],
    ids=["small", "large, in vectors", "large"],
)
def test_kernels_for_many_shapes_serve_new_ones(monkeypatch, shapes):
    def layer(x, bias, gamma):
        return F.softmax(F.layer_normalization(F.relu(x + bias), gamma, None), 1)

    def sources(rows, width):
        groups = [x for x in compiled(layer, (rows, width), (width,), (width,)).instructions if type(x) is not Matmul]
        return {generate(x, x.tiling).source for each in groups for x in getattr(each, "groups", [each])}

    monkeypatch.setattr(scope, "shapes_vary", True)
    built = sources(*shapes[0])
    assert all(sources(*shape) <= built for shape in shapes[1:])


def test_threads_follow_a_tables_rows_when_what_is_gathered_is_never_stored():
    edges = numpy.zeros(16 * ROWS, "i")

    def messages(h, weights):
        return F.scatter_add(F.tanh(h), edges, h[edges] * weights[:, :, None])

    program = compiled(messages, (ROWS, 4, 32), (16 * ROWS, 4))
    groups = [each for each in program.instructions if type(each) is Group and "scatter" in each.name]
    cells = [(x.cell, each.tiling) for each in groups for x in each.members if hasattr(x, "cell")]
    assert cells and all(cell.strides[tiling.across[-1]] == 1 for cell, tiling in cells)
