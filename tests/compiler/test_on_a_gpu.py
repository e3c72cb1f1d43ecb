"""What only CuPy and a real capture can show."""

import contextlib
import math
import subprocess
import sys
import threading

import numpy
import pytest

import dynchain
import dynchain.functions as F
from dynchain.backends.cuda.runtime import hopper
from dynchain.backends.ir.program import Foreign
from dynchain.compiler import CompileWarning
from tests.compiler.running import Run, replays
from tests.operations.harness import assert_close
from tests.places import Place

pytestmark = pytest.mark.gpu


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def gpu():
    with Place("kernel").active() as place:
        yield place


def training(loss, batch=lambda run, x: x):
    """The program whose step minimises `loss(model, batch)`."""

    def program(run):
        model, optimizer = run.trained()
        step = run.compile(lambda x: optimizer.update(loss, model, x))
        for _, x in run.batches():
            step(batch(run, x))
            yield model.W

    return program


def test_cupys_draws_are_those_of_eager_calls(gpu, cupy):
    def loss(model, x):
        xp = model.xp
        ratio, order = xp.random.beta(0.4, 0.4, (8, 1)).astype("f"), xp.random.permutation(8)
        return F.mean((model(x * ratio + x[order] * (1 - ratio)) + xp.random.randn(8, 8, dtype="f")) ** 2)

    assert replays(gpu, training(loss)) == 11


@pytest.mark.parametrize(
    "draw",
    [
        lambda random, p: random.binomial(1, p),
        lambda random, p: random.beta(p + 1, p + 2),
        lambda random, p: random.poisson(p) + random.gamma(2.0, size=8),
        lambda random, p: random.normal(p, p),
        lambda random, p: random.uniform(p, p + 1),
        lambda random, p: random.permutation(p),
    ],
)
def test_draws_with_arrays_for_parameters_are_fresh(gpu, cupy, draw):
    def program(run):
        step = run.compile(lambda x: draw(cupy.random, x))
        return (step(x) for _, x in run.batches(5))

    assert replays(gpu, program) == 4


def test_a_spectral_norm_written_by_hand_is_a_part(gpu, cupy):
    def program(run):
        model, optimizer = run.trained()
        model.u = run.array()[:1].copy()

        @run.compile
        def forward(x):
            v = cupy.dot(model.u, model.W.array)
            v /= cupy.linalg.norm(v)
            u = v @ model.W.array.T
            model.u[:] = u / cupy.linalg.norm(u)
            sigma = F.sum(F.linear(v, model.W) * model.u.copy()) + model.W.array[0].dot(v[0]) * 0
            return F.linear(x, model.W / sigma) + 0.1 * cupy.random.normal(size=x.shape).astype("f")

        for _, x in run.batches():
            optimizer.update(lambda: F.mean(forward(x) * forward(x)))  # noqa: B023
            yield from (model.W, model.u)

    assert replays(gpu, program) == 23


@pytest.mark.parametrize("send", [lambda xp, x: xp.asarray(x), lambda xp, x: dynchain.cuda.to_gpu(x)])
def test_host_arrays_are_arguments(gpu, send):
    def loss(model, x):
        return F.mean(model(send(model.xp, x)) ** 2 * model.xp.asarray(numpy.tri(len(x), dtype="f")))

    assert replays(gpu, training(loss, lambda run, x: x.get())) == 11


def test_a_position_meets_bare_arrays(gpu, cupy):
    def program(run):
        step = run.compile(lambda x, at: x * (cupy.arange(8) <= at) + cupy.full((8,), at / 2, "f") + at * x)
        yield from (step(x, i) for i, x in run.batches())

    assert replays(gpu, program) >= 10


def test_a_position_indexes_bare_arrays(gpu, cupy):
    def program(run):
        cache, table = cupy.zeros((8, 12, 8), "f"), cupy.arange(128, dtype="f").reshape(16, 8)

        def step(x, at):
            cache[:, at] = F.tanh(x + dynchain.as_variable(table[at : at + 1]) / 99).array
            table[at : at + 3] = table[2:5]
            rows = F.embed_id(cupy.arange(at, at + 2), table) + F.embed_id(cupy.array([at], "i"), table)
            return F.sum(cache, axis=1), rows

        step = run.compile(step)
        for i, x in run.batches():
            yield from (*step(x, i), cache)

    assert replays(gpu, program) >= 9


@pytest.mark.filterwarnings("ignore::dynchain.compiler.CompileWarning")
def test_cupy_writes_through_a_slice_at_a_position(gpu, cupy):
    def program(run):
        table = cupy.zeros((12, 8, 8), "f")

        def step(x, at):
            row = table[at]
            row += x
            return F.sum(table, axis=0)

        step = run.compile(step)
        for i, x in run.batches():
            yield from (step(x, i), table)

    replays(gpu, program)


def test_a_running_maximum_in_an_argument(gpu, cupy):
    def program(run):
        step, best = run.compile(lambda x, best: cupy.maximum(best, x, out=best).sum()), run.array()
        for i, x in run.batches():
            yield from (step(x * (i > 3), best), best)

    assert replays(gpu, program) == 11


def on_another_stream(x, total):
    with dynchain.cuda.Stream(non_blocking=False):
        total += 1


@pytest.mark.parametrize(
    "extra",
    [
        on_another_stream,
        lambda x, total: total.fill(x.sum().item()),
        lambda x, total: total.fill(dynchain.random.uniform(()).item()),
        lambda x, total: x.device.synchronize(),
    ],
)
def test_what_a_graph_cannot_hold_runs_in_every_call(gpu, extra):
    def program(run):
        total = run.array()
        step = run.compile(lambda x: (extra(x, total), F.relu(x))[1])
        for _, x in run.batches():
            yield from (step(x), total)

    with pytest.warns(CompileWarning):
        assert replays(gpu, program) == 0


def test_a_capture_that_another_thread_spoils_costs_one_eager_call(gpu, cupy, monkeypatch):
    def synchronize():
        with contextlib.suppress(RuntimeError):
            cupy.cuda.Device().synchronize()

    def written(executable):
        monkeypatch.undo()
        (thread := threading.Thread(target=synchronize)).start()
        thread.join()
        return executable.written()

    monkeypatch.setattr("dynchain.compiler.executable.Executable.written", written)
    assert replays(gpu, training(lambda model, x: F.mean(model(x) ** 2))) == 10


@pytest.mark.parametrize("size", [3 << 20, 20 << 20])
def test_large_arrays_that_cupy_touches_have_memory_of_their_own(gpu, cupy, size):
    def program(run):
        def step(x):
            h = F.tanh(x * 2).array
            shifted = cupy.roll(h, 5) + h.copy()
            return F.sum(F.reshape(shifted * F.sin(x), (8, -1)), 1) / size

        step = run.compile(step)
        return (step(cupy.linspace(0, i, size, dtype="f")) for i in range(1, 6))

    assert replays(gpu, program) == 4


def test_users_kernels_read_and_write_between_fused_work(gpu, cupy):
    shifted = cupy.ElementwiseKernel("T x, T y", "T z", "z = 2 * x + y", "shifted")
    halve = cupy.RawKernel('extern "C" __global__ void halve(float* x) { x[threadIdx.x] /= 2; }', "halve")

    def program(run):
        def step(x):
            h = shifted(F.tanh(x * 2).array, F.cos(x).array)
            before = F.sin(h)
            halve((1,), (h.size,), (h,))
            return (before * F.exp(h)).array

        step = run.compile(step)
        return (step(x) for _, x in run.batches(6))

    assert replays(gpu, program) >= 4


@pytest.mark.parametrize("memory_limit", [None, 1 << 30])
@pytest.mark.parametrize("options", [{"size": 40}, {"block_size": 32}], ids=str)
def test_a_users_kernel_gets_its_options(gpu, cupy, options, memory_limit):
    raw = "raw " * ("size" in options)
    kernel = cupy.ElementwiseKernel(f"{raw}T x", f"{raw}T y", "y[i] += x[i]" if raw else "y += x * blockDim.x")

    def step(x):
        return kernel(x * 2, cupy.ones_like(x), **options) - 1

    compiled = dynchain.compile(step, strict=True, memory_limit=memory_limit)
    for _, x in Run(gpu, False).batches(4):
        assert_close([gpu.fetch(compiled(x))], [gpu.fetch(step(x))], 1e-6, "result")
    assert compiled.calls["replayed"] >= 2


def test_indices_that_change(gpu, cupy):
    def program(run):
        def step(x, rows, columns):
            x = dynchain.Variable(x)
            y = F.scatter_add(F.tanh(x), (rows, columns), x[columns, rows]) * x[rows] + x.array.take(columns, 1) * 2
            return y.array, dynchain.grad([F.sum(y * y)], [x])[0].array

        step = run.compile(step)
        for _, x in run.batches(6):
            yield from step(x, *[gpu.send(run.rng.randint(8, size=8).astype("i")) for _ in range(2)])

    assert replays(gpu, program) >= 4


def test_scratch_space_from_an_abandoned_recording_is_real(gpu, cupy, monkeypatch):
    def written(executable):
        cache.append(cupy.empty(1 << 22, "i"))
        raise ValueError("given up")

    cache = []
    monkeypatch.setattr("dynchain.compiler.executable.Executable.written", written)
    with pytest.warns(CompileWarning, match="given up"):
        assert replays(gpu, training(lambda model, x: F.mean(model(x) ** 2))) == 0
    cache[0][:] = numbers = cupy.arange(1 << 22, dtype="i")
    assert (cache[0] == numbers).all()


def test_memory_hooks_and_allocators_are_no_part_of_a_step(gpu, cupy):
    sizes = []

    class Hook(cupy.cuda.MemoryHook):
        name = "hook"

        def free_postprocess(self, mem_size, **_):
            sizes.append(mem_size)

    def allocate(size):
        sizes.append(size)
        return cupy.get_default_memory_pool().malloc(size)

    with Hook(), cupy.cuda.using_allocator(allocate):
        assert replays(gpu, training(lambda model, x: F.sum(model(x) ** 2))) == 11
    assert sizes


def test_cupys_first_kernel_costs_no_second_eager_call():
    program = (
        "import cupy, dynchain\n"
        "step, x = dynchain.compile(lambda x: cupy.sin(x) * x), dynchain.cuda.to_gpu(dynchain.random.normal(8))\n"
        "step(x), step(x)\n"
        "assert step.calls['replayed'] == 1, step.explain()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_first_values_are_no_foreign_work(gpu, cupy):
    def program(run):
        def step(x):
            total = F.tanh(x) + cupy.zeros((8, 8), "f") + cupy.ones_like(x.T) + cupy.ones(8, dtype=x.dtype)
            full = (
                cupy.full((2, 3), -0.3, "e"),
                cupy.full(3, 0.1),
                cupy.full_like(x, -math.inf),
                cupy.full_like(x, 7, "d"),
            )
            return total.array, cupy.zeros_like(x, "i"), cupy.ones((3, 2), order="F"), *full

        step = run.compile(step)
        for _, x in run.batches(4):
            yield from step(x)
        for replay in step._replays() if run.compiles else ():
            assert Foreign not in map(type, replay.executable.emitted.program.instructions)

    assert replays(gpu, program) == 3


@pytest.mark.parametrize("changes_the_mask", [False, True])
def test_raw_cupy_holds_back_only_what_it_is_given(gpu, cupy, changes_the_mask):
    def program(run):
        masks = cupy.stack([cupy.tri(16, dtype=bool)] * 2)

        def step(x):
            q = dynchain.Variable(F.cast(x.reshape(2, 2, 16, 8), "float16").array)
            s = F.matmul(q, q, transb=True) * 0.1
            y = F.matmul(F.softmax(F.where(masks[1], s, cupy.full(s.shape, -math.inf, s.dtype)), -1), q)
            cupy.logical_not(masks, out=masks) if changes_the_mask else cupy.arctan(x)
            F.sum(y * y).backward()
            cupy.logical_not(masks, out=masks) if changes_the_mask else None
            return y.array, q.grad

        step = run.compile(step)
        for _ in range(4):
            yield from step(gpu.send(run.rng.randn(512).astype("f")))
        if run.compiles and hopper.is_present():
            assert ("own_attention" in step.explain(program=True)) != changes_the_mask

    expected, actual = (Run(gpu, compiles).values(program) for compiles in (False, True))
    assert_close(actual, expected, 1e-2, "result")


def test_a_penalty_on_the_gradient_of_a_cross_entropy(gpu):
    def penalised(x, t):
        x = dynchain.Variable(x)
        (gx,) = dynchain.grad([F.softmax_cross_entropy(x, t)], [x], enable_double_backprop=True)
        return dynchain.grad([F.sum(gx * gx)], [x])[0].array

    step, rng = dynchain.compile(penalised, strict=True), numpy.random.RandomState(0)
    for _ in range(5):
        x, t = rng.randn(9, 4), rng.randint(-1, 4, 9)
        numpy.testing.assert_allclose(gpu.fetch(step(gpu.send(x), gpu.send(t))), penalised(x, t), 1e-9, 1e-12)
