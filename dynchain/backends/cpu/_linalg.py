"""Inverses, determinants and Cholesky factors with NumPy."""

import numpy

from dynchain.utils._dtypes import Array


def inverse(a: Array) -> Array:
    return numpy.linalg.inv(a.astype(float)).astype(a.dtype)


def determinant(a: Array) -> Array:
    return numpy.asarray(numpy.linalg.det(a.astype(float))).astype(a.dtype)


def cholesky(a: Array) -> Array:
    return numpy.linalg.cholesky(a.astype(float)).astype(a.dtype)
