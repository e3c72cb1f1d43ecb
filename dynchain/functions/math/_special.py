"""Error functions, the normal distribution function, and the gamma family.

On the CPU all but `erf`, `erfc` and `ndtr` need SciPy.
"""

from typing import Any

import numpy

from dynchain.backends.devices import is_array
from dynchain.backends.formulas import formula
from dynchain.backends.ir import erf as base_erf
from dynchain.backends.ir import special
from dynchain.core.variable import Input, Variable, as_array, as_variable
from dynchain.functions._elementwise import Elementwise, unary
from dynchain.functions.array._views import cast
from dynchain.utils._checks import as_real, require_floating, require_integer

erf = unary("erf", special.erf, "The elementwise error function.")
erfc = unary("erfc", base_erf.erfc, "`1 - erf(x)` elementwise, accurate for large x.")
erfcx = unary("erfcx", special.erfcx, "`exp(x ** 2) * erfc(x)` elementwise, finite for large x.")
erfinv = unary("erfinv", special.erfinv, "The elementwise inverse of `erf`.")
erfcinv = unary("erfcinv", special.erfcinv, "The elementwise inverse of `erfc`.")
ndtr = unary("ndtr", base_erf.normal_cdf, "The standard normal distribution function, elementwise.")
ndtri = unary("ndtri", special.ndtri, "The elementwise inverse of `ndtr`.")
log_ndtr = unary("log_ndtr", special.log_ndtr, "`log(ndtr(x))` elementwise, accurate in both tails.")
lgamma = unary("lgamma", special.lgamma, "The elementwise logarithm of the gamma function's absolute value.")
digamma = unary("digamma", special.digamma, "The elementwise derivative of `lgamma`.")


@formula
def _polygamma(x: Any, n: Any) -> Any:
    return special.polygamma(n, x)


def polygamma(n: Input, x: Input) -> Variable:
    """The n-th derivative of `digamma` at `x`. `n` is an array of integers that broadcasts with `x`."""
    n, x = as_variable(n), as_variable(x)
    require_integer("polygamma", n=n)
    require_floating("polygamma", x=x)
    return Elementwise(_polygamma, integers=True)(x, n)


@formula
def _zeta(q: Any, x: Any) -> Any:
    return special.zeta(x, q)


def zeta(x: Any, q: Input) -> Variable:
    """Hurwitz's zeta function, the sum of `(q + k) ** -x` over k >= 0. `x`, a number or an array, gets no gradient."""
    x, q = as_array(x), as_variable(q)
    require_floating("zeta", q=q)
    if not is_array(x) or (isinstance(x, numpy.ndarray) and x.ndim == 0):
        return Elementwise(_zeta, as_real(x))(q)
    return Elementwise(_zeta)(q, cast(x, q.dtype))
