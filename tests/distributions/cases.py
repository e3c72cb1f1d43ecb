"""One batch of each distribution, and its quantities. Written to run under real Chainer too."""

import numpy

import dynchain
from tests.records import kit

D = dynchain.distributions
kl_divergence = getattr(D, "kl_divergence", None) or dynchain.kl_divergence  # Chainer has it at the top level only.
STATISTICS = "mean", "variance", "stddev", "entropy", "covariance"
OF_VALUES = "log_prob", "prob", "cdf", "log_cdf", "survival_function", "log_survival_function", "icdf"
SHAPE = (3,)


def between(low, high):
    return lambda rng: rng.uniform(low, high, SHAPE)


def simplex(rng):
    return rng.dirichlet([4] * 5, SHAPE)


def triangle(rng):
    return numpy.tril(rng.uniform(-0.5, 0.5, (*SHAPE, 2, 2)) + 1.5 * numpy.eye(2))


def vectors(rng):
    return rng.uniform(1.2, 3, (*SHAPE, 2))


REAL, POSITIVE, PROBABILITY = between(-1, 1), between(0.5, 3), between(0.1, 0.9)
PARAMETERS = {
    "Bernoulli": {"p": PROBABILITY},
    "Bernoulli by logit": {"logit": REAL},
    "Beta": {"a": between(1.1, 3), "b": POSITIVE},
    "Categorical": {"p": simplex},
    "Categorical by logit": {"logit": vectors},
    "Cauchy": {"loc": REAL, "scale": POSITIVE},
    "Chisquare": {"k": POSITIVE},
    "Dirichlet": {"alpha": vectors},
    "Exponential": {"lam": POSITIVE},
    "Gamma": {"k": POSITIVE, "theta": POSITIVE},
    "Geometric": {"p": PROBABILITY},
    "Gumbel": {"loc": REAL, "scale": POSITIVE},
    "Independent Normal": {"loc": vectors, "scale": vectors},
    "Independent MultivariateNormal": {"loc": vectors, "scale_tril": triangle},
    "Laplace": {"loc": REAL, "scale": POSITIVE},
    "LogNormal": {"mu": REAL, "sigma": PROBABILITY},
    "MultivariateNormal": {"loc": vectors, "scale_tril": triangle},
    "Normal": {"loc": REAL, "scale": POSITIVE},
    "Normal by log_scale": {"loc": REAL, "log_scale": REAL},
    "OneHotCategorical": {"p": simplex},
    "Pareto": {"scale": POSITIVE, "alpha": between(2.5, 5)},
    "Poisson": {"lam": between(0.5, 20)},
    "Uniform": {"low": REAL, "high": between(2, 3)},
    "Uniform by loc": {"loc": REAL, "scale": POSITIVE},
}


def parameters(case, which=0):
    rng = kit.generator(case, which)
    return {name: PARAMETERS[case][name](rng) for name in sorted(PARAMETERS[case])}


def build(case, values):
    names = case.split()
    if names[0] == "Independent":
        return D.Independent(getattr(D, names[1])(**values), 1)
    return getattr(D, names[0])(**values)


def draws(case):
    numpy.random.seed(1)
    return build(case, parameters(case)).sample(4).array


def quantities(case, values, others, x, probabilities):
    """By name, all that the distribution defines. `others` are the parameters of a second one."""
    first, second = build(case, values), build(case, others)
    calls = {name: lambda name=name: getattr(first, name) for name in STATISTICS}
    calls.update({name: lambda name=name: getattr(first, name)(x) for name in OF_VALUES})
    calls["icdf"] = lambda: first.icdf(probabilities)
    calls["kl_divergence"] = lambda: kl_divergence(first, second)
    if case == "Cauchy":
        del calls["mean"], calls["variance"], calls["stddev"]
    if case.startswith("Independent"):
        del calls["icdf"]
    found = {}
    for name, call in calls.items():
        try:
            found[name] = call()
        except (NotImplementedError, KeyError):
            continue
    return found


def inputs(case):
    x = draws(case).astype(int if case.startswith("Categorical") else float)
    return parameters(case), parameters(case, 1), x, kit.generator(case).uniform(0.05, 0.95, (4, *SHAPE))
