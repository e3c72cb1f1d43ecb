"""Elementary functions."""

from dynchain.backends import _scalar
from dynchain.functions._elementwise import unary

exp = unary("exp", _scalar.exp, "The elementwise exponential.")
log = unary("log", _scalar.log, "The elementwise natural logarithm.")
sqrt = unary("sqrt", _scalar.sqrt, "The elementwise square root.")
rsqrt = unary("rsqrt", _scalar.rsqrt, "The elementwise reciprocal of the square root.")
square = unary("square", lambda x: x * x, "The elementwise square.")
