"""Decompositions and Fourier transforms: lengths that take other paths, degenerate matrices, and complete bases."""

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dynchain
import dynchain.functions as F
from dynchain.backends.cuda.ops import linalg
from dynchain.gradient_check import check_backward, check_double_backward
from tests.places import KERNEL_PLACES


def assert_close(actual, expected, scale=1.0):
    numpy.testing.assert_allclose(actual, expected, rtol=0, atol=1e-12 * scale)


def check_decompositions(place, a):
    scale, count = abs(a).max() * a.size**0.5, min(a.shape[-2:])
    u, s, vh = map(place.fetch, F.svd(place.send(a)))
    assert_close(s, numpy.linalg.svd(a, compute_uv=False), scale)
    assert_close(u[..., :count] * s[..., None, :] @ vh[..., :count, :], a, scale)
    q, r = map(place.fetch, F.qr(place.send(a), "complete"))
    assert_close(q @ r, a, scale)
    assert not numpy.tril(r, -1).any()
    symmetric = a[..., :count, :count] + a[..., :count, :count].mT
    w, v = map(place.fetch, F.eigh(place.send(symmetric)))
    assert_close(w, numpy.linalg.eigvalsh(symmetric), scale)
    assert_close(symmetric @ v, v * w[..., None, :], scale)
    for basis in (u, vh, q, v):
        assert_close(basis @ basis.mT - numpy.eye(basis.shape[-1]), 0)


def test_degenerate_and_extreme_matrices(place):
    noise = numpy.random.randn(6, 5)
    low_rank = noise[:, :2] @ noise[:2]
    for a in (numpy.zeros((6, 5)), numpy.eye(6, 5), numpy.ones((6, 5)), low_rank, noise * 1e200, noise * 1e-200):
        check_decompositions(place, a)


def test_a_matrix_that_several_blocks_share(place, monkeypatch):
    monkeypatch.setattr(linalg, "_LARGEST_TEAM", 2)
    check_decompositions(place, numpy.random.randn(5, 7))


@pytest.mark.parametrize("place", KERNEL_PLACES[1:2], indirect=True)
@pytest.mark.parametrize("shape", [(3, 300, 200), (2000, 7), (500, 32, 32)])
def test_large_matrices(place, shape):
    a = numpy.random.randn(*shape)
    check_decompositions(place, a)
    check_decompositions(place, a * numpy.logspace(-20, 0, shape[-1]))


def test_a_matrix_that_is_not_finite_spoils_only_its_own_result(place):
    a = place.send(numpy.array([[[1, numpy.inf], [0, 1]], [[2, 0], [0, 1]]]))
    for y in map(place.fetch, (*F.svd(a), *F.qr(a), *F.eigh(a))):
        assert numpy.isnan(y[0]).all() and numpy.isfinite(y[1]).all()


def test_the_vectors_of_a_singular_value_of_zero_have_signs_of_their_own(place):
    a = numpy.random.randint(-9, 9, (20, 4, 3)) @ numpy.random.randint(-9, 9, (20, 3, 4)) * 1.0
    u, _, vh = map(place.fetch, F.svd(place.send(a)))
    for vectors in (u[..., 3], vh[:, 3]):
        assert (vectors.max(1) > -vectors.min(1) - 1e-6).all()


def test_a_singular_system(place):
    with pytest.raises(numpy.linalg.LinAlgError, match="solve: a matrix is singular"):
        place.fetch(F.solve(place.send(numpy.ones((2, 2))), place.send(numpy.ones(2))))


@pytest.mark.parametrize(
    "complement", [lambda a: F.svd(a).U[:, 2:], lambda a: F.svd(a.T).Vh[2:].T, lambda a: F.qr(a, "complete").Q[:, 2:]]
)
def test_derivatives_of_the_space_that_completes_a_basis(complement):
    def projector(a):
        return complement(a) @ complement(a).T

    def closed_form(a):
        return -a @ F.solve(a.T @ a, a.T)

    a, v, gy = numpy.random.randn(4, 2), numpy.random.randn(4, 2), numpy.random.randn(4, 4)
    check_backward(projector, a, gy, eps=1e-6)
    check_double_backward(projector, a, gy, v, eps=1e-6)
    assert_close(*[dynchain.jvp(f, (a,), (v,))[1].array for f in (projector, closed_form)], 100)


def test_repeated_eigenvalues_matter_only_to_their_own_vectors():
    a = dynchain.Variable(numpy.diag([1.0, 1.0, 3.0]))
    w, v = F.eigh(a)
    assert_close(dynchain.grad([F.sum(w * w)], [a])[0].array, 2 * a.array)
    assert_close(dynchain.grad([v[0, 2]], [a])[0].array, [[0, 0, 0.25], [0, 0, 0], [0.25, 0, 0]])
    with numpy.errstate(all="ignore"):
        assert not numpy.isfinite(dynchain.grad([v[0, 1] + v[1, 1]], [a])[0].array).all()


@pytest.mark.parametrize("ord", ["fro", "nuc", 1, -1, 2, -2, numpy.inf, -numpy.inf])
def test_matrix_norms(ord):
    x = numpy.random.randn(3, 2, 4)
    assert_close(F.norm(x, ord, (2, 0), True).array, numpy.linalg.norm(x, ord, (2, 0), True))
    check_backward(lambda x: F.norm(x, ord, (2, 0)), x, numpy.ones(2), eps=1e-6)


@pytest.mark.parametrize("length", [1, 11, 56, 257])
def test_lengths_of_transforms(place, length):
    z = numpy.random.randn(2, 2, length, 3).astype("f")
    for name in ("fft", "ifft"):
        real, imag = map(place.fetch, getattr(F, name)(list(map(place.send, z)), axis=1, norm="ortho"))
        expected = getattr(numpy.fft, name)(z[0] + 1j * z[1].astype(float), axis=1, norm="ortho")
        numpy.testing.assert_allclose(real + 1j * imag, expected, atol=5e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f", 5e-6), ("d", 1e-13)])
@pytest.mark.parametrize("shape", [(70, 30, 1), (3, 512, 1), (1, 2048, 1), (5, 28, 21), (1, 320, 2)])
def test_many_lines_and_long_ones(place, shape, dtype, tolerance):
    z = numpy.random.randn(2, *shape).astype(dtype)
    real, imag = map(place.fetch, F.fft(list(map(place.send, z)), axis=1, norm="ortho"))
    expected = numpy.fft.fft(z[0] + 1j * z[1].astype(float), axis=1, norm="ortho")
    numpy.testing.assert_allclose(real + 1j * imag, expected, atol=tolerance)


@given(st.integers(1, 9), st.integers(1, 20))
def test_the_inverse_of_a_real_transform_at_any_length(given_length, n):
    real, imag = numpy.random.randn(2, given_length)
    assert_close(F.irfft((real, imag), n).array, numpy.fft.irfft(real + 1j * imag, n))


def test_one_array_is_no_pair():
    with pytest.raises(TypeError, match="fft: x must be a pair"):
        F.fft(numpy.ones((2, 8)))
