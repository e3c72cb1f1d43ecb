import copy
import json
from pathlib import Path

import numpy
import pytest
from scipy import special, stats

import dynchain
import dynchain.distributions as D
import dynchain.functions as F
from dynchain.utils._dtypes import as_dtype
from dynchain.utils.type_check import InvalidType
from tests.distributions import cases
from tests.operations.harness import TOLERANCE, assert_close
from tests.places import KERNEL_PLACES, NUMPY
from tests.records import kit

CHAINER = json.loads((Path(__file__).parents[1] / "data" / "chainer_distributions.json").read_text())
SCIPY = {
    "Bernoulli": stats.bernoulli,
    "Bernoulli by logit": lambda logit: stats.bernoulli(special.expit(logit)),
    "Beta": stats.beta,
    "Cauchy": stats.cauchy,
    "Chisquare": lambda k: stats.chi2(k),
    "Exponential": lambda lam: stats.expon(scale=1 / lam),
    "Gamma": lambda k, theta: stats.gamma(k, scale=theta),
    "Geometric": stats.geom,
    "Gumbel": stats.gumbel_r,
    "Laplace": stats.laplace,
    "LogNormal": lambda mu, sigma: stats.lognorm(sigma, scale=numpy.exp(mu)),
    "Normal": stats.norm,
    "Normal by log_scale": lambda loc, log_scale: stats.norm(loc, numpy.exp(log_scale)),
    "Pareto": lambda scale, alpha: stats.pareto(alpha, scale=scale),
    "Poisson": lambda lam: stats.poisson(lam),
    "Uniform": lambda low, high: stats.uniform(low, high - low),
    "Uniform by loc": stats.uniform,
}
DISCRETE = "Bernoulli", "Categorical", "Geometric", "OneHot", "Poisson"
# Building for the host is slow, so there a few stand for all.
ON_HOST = {"Bernoulli", "Categorical", "Laplace"}
GPU = KERNEL_PLACES[1:2]
each_case = pytest.mark.parametrize("case", cases.PARAMETERS)


def cases_at_places(on_host, places):
    host = [pytest.param(case, *KERNEL_PLACES[0].values, marks=KERNEL_PLACES[0].marks) for case in sorted(on_host)]
    return host + [
        pytest.param(case, *at.values, id=f"{case}-{at.id}", marks=at.marks)
        for case in cases.PARAMETERS
        for at in places
    ]


@each_case
def test_agrees_with_chainer_even_in_its_draws(case):
    actual = {name: y.array for name, y in cases.quantities(case, *cases.inputs(case)).items()}
    actual["sample"] = cases.draws(case)
    if case in ("Dirichlet", "Poisson"):  # Chainer draws these in float32 whatever the parameter's dtype.
        actual["sample"] = actual["sample"].astype("float32")
    for name, expected in CHAINER[case]["quantities"].items():
        assert kit.digest(actual[name])[:2] == expected[:2], name
        assert_close([kit.digest(actual[name])[2:]], [expected[2:]], 1e-6, name)
    distribution = cases.build(case, cases.parameters(case))
    layout = [list(distribution.batch_shape), list(distribution.event_shape), sorted(distribution.params)]
    assert layout == CHAINER[case]["layout"]
    assert distribution.xp is numpy


@pytest.mark.parametrize("case", SCIPY)
def test_agrees_with_scipy_in_and_outside_the_support(case):
    values, others, x, probabilities = cases.inputs(case)
    if not case.startswith("Bernoulli"):
        x = numpy.concatenate([x, numpy.array([-40, -1, 0, 1, 40])[:, None] * numpy.ones(3)])
    frozen, discrete = SCIPY[case](**values), case.startswith(DISCRETE)
    expected = {
        "mean": frozen.mean(),
        "variance": frozen.var(),
        "stddev": frozen.std(),
        "entropy": frozen.entropy(),
        "log_prob": frozen.logpmf(x) if discrete else frozen.logpdf(x),
        "prob": numpy.exp(frozen.logpmf(x) if discrete else frozen.logpdf(x)),
        "cdf": frozen.cdf(x),
        "icdf": frozen.ppf(probabilities),
        "survival_function": frozen.sf(x),
        "log_cdf": frozen.logcdf(x),
        "log_survival_function": frozen.logsf(x),
    }
    actual = cases.quantities(case, values, others, x, probabilities)
    for name in expected.keys() & actual.keys():
        numpy.testing.assert_allclose(actual[name].array, expected[name], 1e-9, 1e-12, err_msg=name)


@each_case
def test_gradients(case):
    values, others, x, probabilities = cases.inputs(case)
    arrays = [*values.values(), *others.values(), probabilities, *([] if case.startswith(DISCRETE) else [x])]
    count, steps = len(values), kit.directions(arrays, case)

    def quantities(xs):
        point = xs[-1] if len(xs) > 2 * count + 1 else x
        return cases.quantities(case, dict(zip(values, xs)), dict(zip(values, xs[count:])), point, xs[2 * count])

    ahead, behind = (quantities([a + h * step for a, step in zip(arrays, steps)]) for h in (1e-6, -1e-6))
    xs = [dynchain.Variable(array) for array in arrays]
    for name, y in quantities(xs).items():
        finite = numpy.isfinite(y.array)
        gy = numpy.asarray(kit.directions([y], name)[0] * finite)
        gradients = dynchain.grad([y], xs, [dynchain.Variable(gy)])
        actual = sum((g.array * step).sum() for g, step in zip(gradients, steps) if g is not None)
        expected = ((ahead[name].array[finite] - behind[name].array[finite]) * gy[finite]).sum() / 2e-6
        assert actual == pytest.approx(expected, rel=1e-5, abs=1e-7), name


@pytest.mark.parametrize(("case", "at"), cases_at_places(ON_HOST, [pytest.param(NUMPY, id="numpy"), *GPU]))
def test_dtypes_and_devices(case, at):
    inputs = cases.inputs(case)
    for dtype in map(as_dtype, ["float32"] if at.name == "host_kernels" else ["float32", "float16", "bfloat16"]):

        def converted(convert, dtype=dtype):
            def one(array):
                return convert(array.astype(dtype) if array.dtype.kind == "f" else array)

            return [{k: one(v) for k, v in a.items()} if isinstance(a, dict) else one(a) for a in inputs]

        expected = cases.quantities(case, *converted(lambda array: array.astype(float)))
        with at.active():
            arguments = converted(at.send)
            actual = {name: at.fetch(y) for name, y in cases.quantities(case, *arguments).items()}
            draws = at.fetch(cases.build(case, arguments[0]).sample((2, 1)))
        for name, y in actual.items():
            assert y.dtype == dtype, name
            assert_close([y], [expected[name].array], 2 * TOLERANCE[dtype.name], f"{dtype} {name}")
        assert draws.dtype == ("int64" if case.startswith(DISCRETE[:2]) else dtype)
        assert draws.shape == (2, 1, *cases.draws(case).shape[1:])


@pytest.mark.parametrize(
    ("case", "at"), cases_at_places({"Categorical", "Geometric"}, [pytest.param(NUMPY, id="numpy"), *GPU])
)
def test_samples_estimate_the_divergence_and_follow_the_cdf(case, at):
    values, others = cases.parameters(case), cases.parameters(case, 1)
    with at.active():
        x = at.fetch(cases.build(case, {name: at.send(value) for name, value in values.items()}).sample(20000))
    if case in SCIPY:
        points = numpy.quantile(x, [0.01, 0.2, 0.5, 0.8, 0.99], axis=0, method="lower")
        assert abs((x[:, None] <= points).mean(0) - SCIPY[case](**values).cdf(points)).max() < 0.015
    if case not in ("Cauchy", "Chisquare"):
        first, second = cases.build(case, values), cases.build(case, others)
        ratios, exact = (first.log_prob(x) - second.log_prob(x)).array, D.kl_divergence(first, second).array
        finite = numpy.isfinite(exact)
        assert numpy.isfinite(ratios).all(0).tolist() == finite.tolist()
        ratios, exact = ratios.T[finite], exact[finite]
        assert (abs(ratios.mean(-1) - exact) <= 5 * ratios.std(-1) / len(x) ** 0.5 + 1e-9).all()


@pytest.mark.parametrize("at", [pytest.param(NUMPY, id="numpy"), *KERNEL_PLACES[:2]])
def test_rejection_samplers_over_their_whole_range(at):
    k, lam = numpy.array([0.05, 0.7, 1, 4, 1e6]), numpy.array([0.01, 3, 9.9, 10, 47, 1e7])
    with at.active():
        gamma = at.fetch(D.Gamma(at.send(k), at.send(k * 0 + 1)).sample(20000))
        poisson = at.fetch(D.Poisson(at.send(lam)).sample(20000))
        sparse = at.fetch(D.Dirichlet(at.send(numpy.array([1e-5, 3e-5]))).sample(20000))
    for x, frozen in ((gamma, stats.gamma(k)), (poisson, stats.poisson(lam))):
        points = frozen.ppf(numpy.linspace(0.02, 0.98, 25)[:, None])
        assert abs((x[:, None] <= points).mean(0) - frozen.cdf(points)).max() < 0.015
    numpy.testing.assert_allclose(sparse.mean(0), [0.25, 0.75], atol=0.015)


@pytest.mark.parametrize(
    "case",
    [
        "Cauchy",
        "Exponential",
        "Gumbel",
        "Laplace",
        "LogNormal",
        "MultivariateNormal",
        "Normal by log_scale",
        "Pareto",
        "Uniform",
    ],
)
def test_gradients_pass_through_samples(case):
    values = cases.parameters(case)

    def sample(*xs):
        dynchain.seed(0)
        return cases.build(case, dict(zip(values, xs))).sample(2)

    arrays = tuple(values.values())
    dynchain.gradient_check.check_backward(sample, arrays, kit.directions([sample(*arrays)], case)[0], eps=1e-6)


def test_parameters_broadcast_and_get_independent_noise():
    normal = D.Normal(numpy.zeros((2, 1), "f"), numpy.ones(3, "f"))
    assert normal.batch_shape == normal.mean.shape == normal.entropy.shape == normal.log_prob(0.5).shape == (2, 3)
    assert len(set(normal.sample().array.ravel())) == 6
    several = D.MultivariateNormal(numpy.zeros((4, 1, 2)), scale_tril=numpy.eye(2) * numpy.ones((3, 1, 1)))
    one = copy.copy(D.MultivariateNormal(numpy.ones(2), scale_tril=numpy.eye(2)))
    assert several.log_prob(several.sample(5)).shape == (5, 4, 3)
    numpy.testing.assert_allclose(D.kl_divergence(several, one).array, numpy.ones((4, 3)))


@each_case
def test_no_samples(case):
    distribution = cases.build(case, cases.parameters(case))
    assert distribution.log_prob(distribution.sample(0)).shape == (0, *distribution.batch_shape)


def test_certain_outcomes():
    p = dynchain.Variable(numpy.float32([0, 1]))
    coin, die = D.Bernoulli(p), D.Categorical(p)
    assert coin.log_prob(numpy.float32([1, 1])).array.tolist() == [-numpy.inf, 0]
    assert dynchain.grad([F.sum(coin.log_prob(p.array))], [p])[0].array.tolist() == [-1, 1]
    assert not any(y.array.any() for d in (coin, die) for y in (d.entropy, D.kl_divergence(d, d)))
    assert (coin.sample(50).array == [0, 1]).all()
    assert (die.sample(50).array == 1).all()
    assert (D.Geometric(p[1:]).sample(50).array == 1).all()
    assert D.Bernoulli(logit=numpy.float32([200, -200])).log_prob(0).array.tolist() == [-200, 0]
    masked = dynchain.Variable(numpy.float32([0, -numpy.inf, 0]))
    entropy = D.Categorical(logit=masked).entropy
    assert entropy.array == pytest.approx(numpy.log(2))
    numpy.testing.assert_allclose(dynchain.grad([entropy], [masked])[0].array, 0, atol=1e-7)


def test_binary_check():
    p, x = numpy.float32([0.25, 0.25]), numpy.float32([0.5, 1])
    assert D.Bernoulli(p).prob(x).array.tolist() == pytest.approx([0.5, 0.25])
    assert D.Bernoulli(p, binary_check=True).prob(x).array.tolist() == [0, 0.25]
    assert D.Bernoulli(p, binary_check=True).log_prob(x).array[0] == -numpy.inf


def test_moments_that_do_not_exist():
    one = numpy.ones(1)
    with pytest.warns(RuntimeWarning, match="no mean"):
        assert numpy.isnan(D.Cauchy(one, one).mean.array).all()
    assert D.Pareto(one, one).mean.array == D.Pareto(one, 2 * one).variance.array == numpy.inf


def test_a_distribution_follows_its_parameter():
    log_scale = dynchain.Parameter(numpy.zeros(1))
    normal = D.Normal(numpy.zeros(1), log_scale=log_scale)
    assert normal.scale.array == 1
    log_scale.array += 1
    assert normal.scale.array == pytest.approx(numpy.e)


def test_a_users_distribution():
    class Point(D.Distribution):
        batch_shape = event_shape = ()
        entropy = dynchain.Variable(numpy.array(0.0))

        def sample_n(self, n):
            return dynchain.Variable(numpy.ones(n))

    normal = D.Normal(numpy.array(0.0), numpy.array(1.0))
    assert Point().sample((2, 3)).shape == (2, 3)
    with pytest.raises(NotImplementedError, match="Point does not define log_prob"):
        Point().prob(numpy.ones(1))
    with pytest.raises(KeyError, match="Point and Normal"):
        D.kl_divergence(Point(), normal)
    D.register_kl(Point, D.Normal)(lambda p, q: -q.log_prob(1))
    assert D.cross_entropy(Point(), normal).array == pytest.approx(-stats.norm.logpdf(1))


ONE, THREE = numpy.ones(2), numpy.ones(3)


@pytest.mark.parametrize(
    ("error", "match", "call"),
    [
        (ValueError, "one of scale and log_scale", lambda: D.Normal(ONE)),
        (ValueError, "one of p and logit", lambda: D.Bernoulli(ONE, ONE)),
        (ValueError, "got low and scale", lambda: D.Uniform(low=ONE, scale=ONE)),
        (ValueError, "required", lambda: D.MultivariateNormal(ONE)),
        (ValueError, "from 0 to 1, got 2", lambda: D.Independent(D.Poisson(ONE), 2)),
        (ValueError, "negative", lambda: D.Poisson(ONE).sample((-1, -1))),
        (ValueError, "event shape", lambda: D.kl_divergence(*[D.Independent(D.Poisson(ONE), n) for n in (0, 1)])),
        (TypeError, "loc must be", lambda: D.Normal(0.0, ONE)),
        (IndexError, "2 is outside", lambda: D.Categorical(ONE).log_prob(numpy.array([2]))),
        (InvalidType, "broadcast", lambda: D.Categorical(numpy.ones((2, 2))).log_prob(THREE)),
        (InvalidType, "broadcast", lambda: D.Gamma(ONE, THREE)),
        (InvalidType, "one dtype", lambda: D.Gamma(ONE, ONE.astype("f"))),
        (InvalidType, "floating", lambda: D.Poisson(numpy.arange(2))),
        (InvalidType, "category", lambda: D.Dirichlet(numpy.ones(()))),
        (InvalidType, "length 2", lambda: D.Dirichlet(ONE).log_prob(ONE[:1])),
        (InvalidType, "one length", lambda: D.kl_divergence(D.Categorical(ONE), D.Categorical(ONE[:1]))),
        (InvalidType, "d, d", lambda: D.MultivariateNormal(ONE, scale_tril=numpy.eye(3))),
        (RuntimeError, "no icdf", lambda: D.Independent(D.Normal(ONE, ONE), 1).icdf(ONE)),
    ],
)
def test_bad_input(error, match, call):
    with pytest.raises(error, match=match):
        call()


@each_case
def test_autocast_lowers_nothing(case):
    values, others, x, probabilities = cases.inputs(case)
    values, others = ({name: a.astype("f") for name, a in each.items()} for each in (values, others))
    expected = cases.quantities(case, values, others, x, probabilities)
    with dynchain.autocast():
        actual = cases.quantities(case, values, others, x, probabilities)
    assert {n: y.array.tobytes() for n, y in actual.items()} == {n: y.array.tobytes() for n, y in expected.items()}
