"""cuBLASLt's algorithms, on small integers, whose sums are exact."""

import hypothesis.strategies as st
import numpy
import pytest
from hypothesis import given

import dynchain
from dynchain.backends import array_ops
from dynchain.backends.cuda.runtime import blas, blas_candidates, hopper
from dynchain.backends.cuda.runtime.kernel import blocks
from dynchain.utils._dtypes import as_dtype, float32
from tests.places import KERNEL_PLACES

KINDS = ["forward", "input's gradient", "weight's gradient"]


def send(x, dtype, by_columns=False):
    x = x.astype(as_dtype(dtype))
    return dynchain.cuda.to_gpu(x.T.copy()).T if by_columns else dynchain.cuda.to_gpu(x)


def each_candidate(mocker, kind, rows, inner, columns, dtype):
    """The tuned plan, and whether each of its candidates is right."""
    draw, is_weights = numpy.random.default_rng(0), kind == "weight's gradient"
    rows += -rows % 8 * is_weights
    shapes = (rows, inner), (inner, columns), (rows, columns)
    a, b, start = (draw.integers(-2, 3, shape).astype("f") for shape in shapes)
    operands = send(a, dtype, by_columns=is_weights), send(b, dtype, by_columns=kind == "forward")
    bias, target = send(start[0], dtype) if kind == "forward" else None, float32 if is_weights else dtype
    expected = a @ b + dict(zip(KINDS, (start[0], 0, start)))[kind]
    run, are_right = mocker.spy(blas.Plan, "run"), []
    blas._plan.cache_clear()
    with dynchain.using_config("autotune", True):
        assert blas.matmul(*operands, send(start, target), bias, is_weights)
        plan = run.call_args.args[0]
        for candidate in range(plan.candidates):
            plan._choose(candidate)
            blas.matmul(*operands, y := send(start, target), bias, is_weights)
            are_right.append(numpy.allclose(dynchain.cuda.to_cpu(y).astype("f"), expected, 2**-7 * (not is_weights), 0))
    blas._plan.cache_clear()
    return plan, are_right


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("sizes", [(4104, 520, 1000), (392, 16392, 200), (1001, 1096, 1208)])
@pytest.mark.parametrize("kind", KINDS)
def test_every_candidate_of_a_tuned_product_is_right(mocker, kind, sizes, dtype):
    plan, are_right = each_candidate(mocker, kind, *sizes, dtype)
    assert all(are_right) and (plan._forms or not hopper.is_present())
    assert len(set(map(plan._digests(), range(plan.candidates)))) == 1 or not plan._forms


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
def test_a_wrong_candidate_is_found_out(mocker, kind):
    """With no rule against them, some candidates leave out the last eight terms."""
    mocker.patch.object(blas_candidates, "loses_terms", lambda inner, splits: False)
    mocker.patch.object(blas_candidates, "likely_forms", blas_candidates.likely_forms.__wrapped__)
    offered = []

    def fastest(job, count, prepare, failure, rounds, is_right):
        offered.extend(map(is_right, range(count)))

    mocker.patch.object(blas.tuning, "fastest", fastest)
    _, are_right = each_candidate(mocker, kind, 392, 16392, 200, "bfloat16")
    assert offered == are_right


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
@pytest.mark.parametrize("side", [16, 64, 200, 384])
@pytest.mark.parametrize("inner", [64 * 240 + 1, 64 * 1584 + 2, 64 * 5040 + 1, 64 * 2112 + 8])
def test_no_term_of_a_long_sum_is_left_out(dtype, side, inner):
    ones = array_ops.full(dynchain.cuda.to_gpu(numpy.zeros(1)), (inner, side), 1, as_dtype(dtype))
    assert (array_ops.matmul(ones.T, ones, dtype=float32).get() == inner).all()


@given(inner=st.integers(1, 1 << 14), splits=st.integers(1, 132), step=st.sampled_from([32, 64, 128]))
def test_the_rule_covers_all_splits_whose_parts_fall_short(inner, splits, step):
    for length in (inner, inner * splits * step + inner % splits):
        falls_short = splits * blocks(length // splits, step) * step < length
        assert blas_candidates.loses_terms(length, splits) or not falls_short


@given(rows=st.integers(1024, 1 << 16), columns=st.integers(1024, 1 << 13), cards=st.sampled_from([114, 132]))
def test_the_likeliest_tiles_of_a_large_product_keep_the_card_busy(rows, columns, cards):
    (width, height), _, _, splits = blas_candidates.likely_forms(rows, 1024, columns, cards)[0]
    waves = blocks(blocks(rows, height) * blocks(columns, width) * splits, cards)
    assert rows * columns * splits > 0.8 * waves * cards * width * height


@pytest.mark.parametrize("place", KERNEL_PLACES[:2], indirect=True)
def test_a_digest_tells_one_flipped_sign_or_two_exchanged_words(place, monkeypatch):
    monkeypatch.setattr(blas_candidates, "_DIGESTING_BLOCKS", 1)
    for dtype in map(as_dtype, ["float16", "bfloat16"]):
        signs = place.fetch(blas_candidates.with_signs(place.send(numpy.zeros(8000, "u1")), dtype)).view(dtype)
        assert set(signs.astype("f")) == {-1, 1} and abs(signs.astype("f").mean()) < 0.05
        flipped, reordered = signs.copy(), signs.view("u8")[::-1].copy()
        flipped[-1] = -flipped[-1]
        digests = [blas_candidates.digest(place.send(x.view("u1"))) for x in (signs, signs.copy(), flipped, reordered)]
        assert digests[0] == digests[1] and len(set(digests)) == 3
