"""NumPy's methods, functions and ufuncs on Variables: NumPy's values, with a graph or with an error."""

import copy
import subprocess
import sys

import einops
import numpy
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import dynchain
import dynchain.functions as F
from dynchain import Variable
from dynchain.functions._numpy_functions import FUNCTIONS, UFUNCS
from tests.places import WIDE_SWEEP_PLACES

RNG = numpy.random.RandomState(0)
X, Y = RNG.uniform(0.2, 0.8, (2, 4, 4))
CUBE = RNG.uniform(0.2, 0.8, (2, 4, 4))

# Each is run with arrays and with Variables for x, y and c. `a` is always an array.
CALLS = """
xp.sum(x); xp.sum(x, 1, keepdims=True); xp.sum(c, axis=(0, 2), dtype="d"); xp.prod(x, 0); xp.mean(x, 1); xp.cumsum(x)
xp.var(x, 0, ddof=1); xp.std(x); xp.max(x, 1); xp.min(x); xp.amax(x); xp.amin(x, 0, keepdims=True); xp.cumprod(x, 1)
xp.average(x, 0, [1, 2, 3, 4]); xp.average(x, weights=y); xp.astype(x, "d"); xp.repeat(x, 2, 1); xp.squeeze(x[:1])
xp.swapaxes(c, 0, 2); xp.diagonal(x, 1); xp.fliplr(x); xp.flipud(x); xp.flip(c); xp.flip(c, (0, 1)); xp.roll(x, 1, 0)
xp.moveaxis(c, 0, -1); xp.rollaxis(c, 2); xp.take_along_axis(x, xp.argsort(a), 1); xp.tile(x, 2); xp.transpose(c)
xp.transpose(c, (1, 0, 2)); xp.tril(x, -1); xp.triu(x); xp.dstack([x, a]); xp.hstack((x, y)); xp.vstack([a, x[0][None]])
xp.atleast_1d(x[0, 0]); xp.atleast_2d(x[0]); xp.atleast_3d(x[0]); xp.atleast_3d(x); xp.append(x, y, 0); xp.append(x, a)
xp.linalg.cholesky(x @ x.T + xp.eye(4)); xp.linalg.eigh(x + x.T)[0]; xp.linalg.eigvalsh(x + x.T); xp.linalg.norm(x)
xp.linalg.norm(x, 1, axis=1); xp.linalg.qr(x)[1] ** 2; xp.linalg.svd(x, compute_uv=False); xp.linalg.det(x)
xp.linalg.det(c[None]); xp.linalg.inv(x); xp.linalg.inv(c); xp.linalg.solve(a, y); xp.linalg.matmul(x, a); xp.real(x)
xp.linalg.matrix_transpose(c); xp.matrix_transpose(c); xp.outer(x[0], [1, 2]); xp.linalg.outer(x[0], y[0]); xp.copy(x)
xp.array_split(x, 3)[1]; xp.split(x, [1], 1)[1]; xp.hsplit(x, 2)[0]; xp.vsplit(x, 2)[1]; xp.unstack(c, axis=1)[2]
xp.broadcast_arrays(x[0], y)[0]; xp.broadcast_to(x[0], (2, 4)); xp.clip(x, 0.3, 0.6); xp.clip(x, None, y); xp.diff(x, 2)
xp.clip(a, x[0], 0.7); xp.column_stack([x[0], y]); xp.concatenate([x, a]); xp.concatenate((x, y), axis=None); xp.diag(x)
xp.diag(x[0], -1); xp.dot(x, y); xp.dot(a[0], x); xp.dot(c, c); xp.dot(2, x); xp.inner(x, y); xp.vdot(x, y); xp.trace(x)
xp.einsum("ij,jk", a, x); xp.expand_dims(x, (0, -1)); xp.pad(x, 1); xp.pad(x, 1, mode="edge"); xp.ravel(x, "F")
xp.reshape(x, (2, 8)); xp.reshape(x, (2, 8), order="F"); xp.sort(x, 0); xp.stack([x, y], -1); xp.take(x, [1, 5])
xp.take(x, [2, 0], axis=1); xp.tensordot(x, c, (1, 2)); xp.where(a > 0.5, x, 0); xp.where(x > y, 2, x); xp.fix(x) + x
xp.add.reduce(x); xp.maximum.reduce(x, axis=1); xp.maximum(0.5, x); xp.add(x, [1, 2, 3, 4]); xp.exp(x, dtype="d")
xp.linalg.vector_norm(x); xp.linalg.vector_norm(c, axis=(2, 0), ord=3, keepdims=True); xp.linalg.matrix_norm(c, ord=1)
xp.linalg.svdvals(c); xp.linalg.trace(c); xp.linalg.diagonal(c, offset=1); xp.linalg.tensordot(x, y, axes=1)
xp.linalg.vecdot(c, x); xp.vecmat(x[0], c); xp.matvec(c, x[0]); xp.rot90(x); xp.rot90(c, -1, (2, 0)); xp.dsplit(c, 2)[1]
xp.cumulative_sum(x, axis=1); xp.cumulative_prod(x[0])
a + x; a - x; a * x; a / x; a @ x; a**x; xp.float32(2) * x; x * (x > 0.5); x[(x > 0.3) & ~(y >= 0.7)]; x * (a < x)
x.sum(0); x.mean(1, keepdims=True); x.max(); x.min(axis=0); x.prod(1); x.var(ddof=1); x.std(0); x.cumsum(1); x.dot(y)
x.astype("d"); c.swapaxes(0, 1); x[None].squeeze(0); x.flatten(); x.ravel(); x.clip(max=0.5); x.repeat(2); c.mT; a % x
einops.rearrange(c, "b (h p) w -> b (w h) p", p=2); einops.rearrange([x, y], "n h w -> h (n w)")
einops.reduce(c, "b (h 2) w -> b h", "max"); einops.reduce(c, "b h w -> w", "mean")
einops.repeat(x, "h w -> h 3 (w 2)")
einops.einsum(x, c, "i j, b j k -> b i k"); einops.pack([x, c[0, 0]], "* w")[0]; einops.unpack(x, [[1], [3]], "* w")[1]
""".replace("\n", ";").strip(";").split(";")  # fmt: skip


def _ufunc_call(name):
    module = "xp" if hasattr(numpy, name) else "scipy.special"
    function = getattr(numpy if module == "xp" else scipy.special, name)
    return f"{module}.{name}({'x' if getattr(function, 'nin', 1) == 1 else 'x, y'})"  # `fix` is a ufunc in CuPy alone.


CALLS = [call.strip() for call in CALLS] + [_ufunc_call(name) for name in UFUNCS]


@pytest.fixture(params=WIDE_SWEEP_PLACES)
def place(request):
    """These tests use many kernels, which take long to build for the host."""
    with request.param.active() as active:
        yield active


def run(call, x, y, c, xp=numpy, a=Y.T):
    return eval(call, {"xp": xp, "einops": einops, "scipy": scipy, "x": x, "y": y, "c": c, "a": a})


NUMPY_ALONE = ["xp.sum(a=x)", "xp.add.accumulate(x)", "xp.multiply.accumulate(x, axis=1)", "xp.subtract.outer(a, y[0])"]


@pytest.mark.parametrize("call", CALLS + NUMPY_ALONE)
def test_numpys_values_and_the_gradient_of_finite_differences(call):
    variables = [Variable(array) for array in (X, Y, CUBE)]
    result, expected = run(call, *variables), run(call, X, Y, CUBE)
    assert isinstance(result, Variable) and result.shape == numpy.shape(expected)
    assert_allclose(result.array, expected, 1e-9, 1e-12)
    steps = [numpy.random.normal(size=v.shape) * 1e-7 for v in variables]
    ahead, behind = (run(call, *[v.array + sign * step for v, step in zip(variables, steps)]) for sign in (1, -1))
    weights = numpy.random.normal(size=result.shape)
    gradients = dynchain.grad([result], variables, [weights])
    change = sum((g.array * step).sum() for g, step in zip(gradients, steps) if g is not None)
    assert change == pytest.approx((weights * (ahead - behind)).sum() / 2, rel=1e-4, abs=1e-12)


def test_every_function_has_a_call():
    assert [name for name in FUNCTIONS if f"xp.{name}(" not in " ".join(CALLS)] == []


@pytest.mark.gpu
def test_cupys_functions_and_numpys_on_a_gpu():
    cupy = dynchain.cuda.cupy
    failures = []
    for call in CALLS:
        # Other libraries' lists and ufuncs are on the host, and CuPy lacks some of NumPy's names and methods.
        name = call.partition("(")[0]
        if call.startswith("scipy") or ".reduce(x" in call or "argsort" in call:
            continue
        has_it = not name.startswith("xp.") or hasattr(
            *((cupy.linalg if "linalg" in name else cupy), name.split(".")[-1])
        )
        for xp in [cupy] * has_it + [numpy] * ("eye" not in call):
            try:
                result = run(call, *[Variable(cupy.asarray(array)) for array in (X, Y, CUBE)], xp, cupy.asarray(Y.T))
                assert result.creator is not None or result.requires_grad
                assert_allclose(result.array.get(), run(call, X, Y, CUBE), 1e-8, 1e-10)
            except Exception as error:
                failures.append(f"{xp.__name__}: {call}: {error!r:.200}")
    assert not failures, "\n".join(failures)

    x, total = Variable(cupy.asarray(X)), cupy.zeros(X.shape)
    total += x
    assert isinstance(total, Variable) and isinstance(cupy.argmax(x), cupy.ndarray) and cupy.asarray(x) is x.array
    for refused in (cupy.cbrt, cupy.median):
        with pytest.raises((TypeError, AttributeError)):
            refused(x)


@pytest.mark.parametrize(
    "call",
    [
        *(
            "xp.median(x)",
            "xp.cbrt(x)",
            "xp.fft.fft(x)",
            "xp.sum(x, where=a > 0)",
            "xp.hypot.outer(x, y)",
            "xp.hypot(a, x)",
        ),
        *("xp.add(a, x, out=a)", "xp.add.at(a, 0, x[0])", "xp.sum([x, y])", "xp.median([x, y])"),
        "xp.mean([x.sum(), y.sum()])",
        *("xp.add([x], 1)", "xp.exp([x[0, 0]])", "xp.add.reduce([x, y])", "a.T.dot(x)", "a[0, :1] * [x[0, 0]]"),
        *("xp.concatenate([[x], [y]])", "scipy.special.logsumexp(x)", "xp.sum([x[0, 0]], dtype='d')", "(a\n.dot(\nx))"),
        *("xp.full(2, x[0, 0])", "xp.full(2, x[0, 0], 'f')", "xp.full_like(a, x[0])", "xp.full_like(y, x[0])"),
        *("xp.vectorize(abs)(x)", "xp.ma.sum(x)", "xp.ma.masked_invalid(x)", "xp.r_[x, y]", "xp.cbrt([x])"),
        *("xp.polynomial.Polynomial([1, 2])(x[0])[:]", "xp.interp(0.5, [0, 1], [x[0, 0], y[0, 0]])"),
        *("xp.copyto(a, x)", "xp.put(a, 0, x[0, 0])", "xp.fill_diagonal(a, x[0])", "a.put([0], x[0, :1])"),
        *("exec('a[:] = x')", "exec('a[0] = x[0]')", "exec('a[a > 0] = x.ravel()')", "exec('a[:2] = [x[0], y[0]]')"),
    ],
)
def test_a_gradient_is_never_lost_in_silence(call):
    a = Y.copy()
    with pytest.raises(TypeError, match="graph"):
        run(call, Variable(X), Variable(Y), None, a=a)
    assert_array_equal(a, Y)
    expected = run(call, X, Y, None, a=Y.copy())
    with dynchain.no_backprop_mode():
        assert_array_equal(run(call, Variable(X), Variable(Y), None, a=a), expected)


@pytest.mark.parametrize(
    "call",
    [
        *("xp.argmax(x, 1)", "xp.argsort(x)", "xp.asarray(x)", "xp.isnan(x)", "xp.zeros_like(x)", "xp.round(x)"),
        *("xp.allclose(x, y)", "xp.shape(x)", "xp.equal(x, y)", "xp.where(x > y)", "xp.argmax([x.sum(), y.sum()])"),
        *("xp.exp(xp.array([x, y]))", "xp.asarray(x).sum(0)", "a * xp.asarray(x)", "xp.isnan([x])"),
        *("xp.full_like(x, 2)", "xp.shape([x, y])", "xp.require(x, 'f')", "xp.ma.masked_array(x)", "xp.float32(x)"),
    ],
)
def test_results_without_a_gradient_stay_arrays(call):
    result, expected = run(call, Variable(X), Variable(Y), None), run(call, X, Y, None)
    assert type(result) is type(expected)
    assert_array_equal(result, expected)


@pytest.mark.parametrize(("name", "value", "slope"), [("sum", 15, 5), ("prod", 96, 96)])
def test_a_list_of_losses_keeps_its_graph(place, name, value, slope):
    x = Variable(place.send(numpy.array(2, "f")))
    total = getattr(numpy, name)([x, x * 4, 5 + (name == "prod")])
    total.backward()
    assert (float(total), place.fetch(x.grad)) == pytest.approx((value, slope))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_list_of_half_precision_losses_does_not_drift(dtype):
    ones = [Variable(numpy.ones(())).astype(dtype)] * 4096
    assert float(numpy.sum(ones[:3])) == 3
    with pytest.raises(TypeError, match=rf"round to {dtype}.*F.stack\(list\).sum"):
        numpy.sum(ones)
    with dynchain.no_backprop_mode():
        assert (numpy.sum(ones), numpy.mean(ones)) == (4096, 1)


@pytest.mark.parametrize("call", ["xp.ma.exp(x)", "xp.ma.add(a, x)", "xp.ma.concatenate([x, y])"])
@pytest.mark.parametrize("requires_grad", [False, True])
def test_masked_arithmetic_takes_no_variable(call, requires_grad):
    with pytest.raises(TypeError, match=r"numpy.*pass variable.array"):
        run(call, *[Variable(each, requires_grad=requires_grad) for each in (X, Y, CUBE)])


def test_a_loss_can_be_logged_and_plotted(tmp_path):
    from matplotlib.figure import Figure

    losses, history, objects = list(Variable(X[0])), numpy.zeros(4), numpy.empty(4, object)
    for i, loss in enumerate(losses):
        history[i] = loss
    objects[:] = losses
    numpy.savetxt(tmp_path / "losses", losses)
    (axes := Figure().subplots()).imshow(Variable(X))
    for values in (history, numpy.loadtxt(tmp_path / "losses"), axes.plot(losses)[0].get_xydata()[:, 1]):
        assert_array_equal(values, X[0])
    assert objects[1] is losses[1]


def test_adding_to_an_array_in_place_gives_a_variable():
    total = zeros = numpy.zeros(4)
    total += Variable(X[0])
    assert total.creator is not None and not zeros.any()


def test_a_bare_array_takes_the_variables_dtype():
    x = Variable(X.astype("f"))
    assert {y.dtype.name for y in (numpy.dot(Y, x), numpy.stack([Y, x]), numpy.maximum(Y, x))} == {"float32"}


@pytest.mark.parametrize("dtype", ["bool", "int32"])
def test_integers_and_booleans_are_reduced(place, dtype):
    values = numpy.array([[0, 3, 2**30], [1, 2**30, 2**30]]).astype(dtype)
    for call in ("x.sum()", "x.max(1)", "x.min()", "x[:, :2].prod(0)", "x.cumsum(1)", "x.any(0)", "x.all(1)"):
        result = run(call, Variable(place.send(values)), None, None)
        assert_array_equal(place.fetch(result), run(call, values, None, None), strict=True)
    x = Variable(place.send(values))
    assert_array_equal(place.fetch(x.argmax(1, keepdims=True)), values.argmax(1, keepdims=True))
    assert float(x.mean()) == pytest.approx(values.mean())


def test_comparisons(place):
    floats, integers = numpy.array([0.1, 1, numpy.nan], "f"), numpy.array([0, 1, 2**24 + 1], "i")
    for call in ("x <= 0.1", "1 > x", "x >= y", "(y < 0.5) | (x < 0)", "(y > 2.0**24) ^ (y < 2**40)"):
        result = run(call, Variable(place.send(floats)), Variable(place.send(integers)), None)
        assert not result.requires_grad
        assert_array_equal(place.fetch(result), run(call, floats, integers, None), strict=True)


def test_one_element_as_a_number():
    loss = Variable(numpy.array([2.75], "f"))
    assert (float(loss), int(loss), f"{loss:.1f}", f"{loss}") == (2.75, 2, "2.8", str(loss))
    assert loss < 3 and min(loss, loss * 2) is loss
    for refused in (float, int, "{:.1f}".format, lambda x: bool(x > 0)):
        with pytest.raises(TypeError, match=r"one element.*\(4, 4\)"):
            refused(Variable(X))
    with pytest.raises(TypeError, match=r"leaky_relu.*takes a number"):
        F.leaky_relu(X, loss)
    for setting in (lambda: F.clip(X, 0.0, loss), lambda: F.elu(X, loss), lambda: F.huber_loss(X, X, loss)):
        with pytest.raises(TypeError, match="takes a number"):
            setting()


def test_detach_shares_the_array_and_stops_both_modes():
    x = Variable(X)
    assert x.detach().array is X and copy.copy(x.detach()).requires_grad is False
    assert_array_equal(dynchain.grad([x * x.detach()], [x])[0].array, X)
    assert_array_equal(dynchain.jvp(lambda x: x * x.detach(), (X,), (Y,))[1].array, X * Y)


def test_einops_may_be_imported_later():
    program = (
        "import dynchain, numpy, einops; einops.rearrange(dynchain.Variable(numpy.ones(1)), 'a -> a 1').backward()"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
