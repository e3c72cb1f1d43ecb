"""Probability distributions whose densities, moments and divergences can be differentiated."""

from dynchain.distributions._discrete import Bernoulli, Categorical, Geometric, OneHotCategorical, Poisson
from dynchain.distributions._distribution import Distribution, cross_entropy, kl_divergence, register_kl
from dynchain.distributions._multivariate import Dirichlet, Independent, MultivariateNormal
from dynchain.distributions._positive import Beta, Chisquare, Exponential, Gamma, LogNormal, Pareto
from dynchain.distributions._real import Cauchy, Gumbel, Laplace, Normal, Uniform

__all__ = [
    "Bernoulli",
    "Beta",
    "Categorical",
    "Cauchy",
    "Chisquare",
    "Dirichlet",
    "Distribution",
    "Exponential",
    "Gamma",
    "Geometric",
    "Gumbel",
    "Independent",
    "Laplace",
    "LogNormal",
    "MultivariateNormal",
    "Normal",
    "OneHotCategorical",
    "Pareto",
    "Poisson",
    "Uniform",
    "cross_entropy",
    "kl_divergence",
    "register_kl",
]
