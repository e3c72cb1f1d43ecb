"""The recurrent links and the links of structured losses."""

import importlib
import json
import pickle
from pathlib import Path

import numpy
import pytest

import dynchain
from dynchain import functions as F
from dynchain import links as L
from dynchain.testing import assert_allclose, record_routes
from dynchain.utils.type_check import InvalidType
from tests.operations.harness import assert_close
from tests.oracle import sequence_cases as cases
from tests.places import NUMPY, PLACES

CHAINER = json.loads((Path(__file__).parents[1] / "data" / "sequence_cases.json").read_text())


def rows(*shape):
    return numpy.random.uniform(-1, 1, shape).astype("float32")


def compare(case, place):
    actual, expected = cases.run(case, place.device), CHAINER[case]
    assert actual.pop("names") == expected["names"]
    for kind, digests in actual.items():
        assert [digest[:2] for digest in digests] == [digest[:2] for digest in expected[kind]], kind
        assert_close([d[2:] for d in digests], [d[2:] for d in expected[kind]], 1e-4, kind)


@pytest.mark.parametrize("case", cases.CASES)
def test_agrees_with_chainer(case, place):
    compare(case, place)


@pytest.mark.parametrize("place", [PLACES[0], *PLACES[2:]], indirect=True)
@pytest.mark.parametrize("case", [case for case in cases.CASES if "ReLU" not in case and "CRF" not in case])
def test_autocast_keeps_gradients_in_float32(case, place):
    with dynchain.autocast("float16"):
        actual = cases.run(case, place.device)["gradients"]
    expected = CHAINER[case]["gradients"]
    assert [digest[:2] for digest in actual] == [digest[:2] for digest in expected]
    assert_close([[d[2:] for d in actual]], [[d[2:] for d in expected]], 5e-3, "gradient")


@pytest.mark.parametrize("case", cases.RANDOM_CASES)
def test_a_seed_gives_chainers_draws(case):
    compare(case, NUMPY)


@pytest.mark.parametrize("lengths", [(2, 0, 3), (0, 0, 0)])
def test_an_empty_sequence_keeps_its_state(lengths, place):
    link = L.NStepBiGRU(2, 3, 4, 0.0).to_device(place.device)
    link.cleargrads()
    hx, xs = dynchain.Variable(place.send(rows(4, 3, 4))), [place.send(rows(n, 3)) for n in lengths]
    hy, ys = link(hx, xs)
    F.sum(hy).backward()
    assert [y.shape for y in ys] == [(n, 8) for n in lengths]
    assert_allclose(place.fetch(hy)[:, 1], place.fetch(hx)[:, 1], 0, 0)
    assert (place.fetch(hx.grad)[:, 1] == 1).all()
    assert all(numpy.isfinite(place.fetch(param.grad)).all() for param in link.params())
    assert_allclose(place.fetch(ys[2]), place.fetch(link(hx[:, 2:], xs[2:])[1][0]))
    assert link(None, xs)[0].shape == (4, 3, 4)


@pytest.mark.parametrize("lengths", [(30,) * 16, tuple(range(1, 17))])
def test_the_number_of_nodes_does_not_grow_with_the_sequences(lengths):
    link = L.NStepLSTM(2, 3, 4, 0.5)
    with record_routes() as routes:
        link(None, None, [rows(n, 3) for n in lengths])
    assert len(routes) <= 7
    assert [entry.operation for entry in routes].count("n_step_lstm") == 1


@pytest.mark.parametrize("clone", [lambda link: link.copy("copy"), lambda link: pickle.loads(pickle.dumps(link))])
def test_a_copy_uses_its_own_parameters(clone):
    link, xs = L.NStepGRU(1, 3, 4, 0.0), [rows(2, 3)]
    twin = clone(link)
    for param in twin.params():
        param.array[...] = 0
    assert twin.ws[0][1] is twin[0].w1
    assert not twin(None, xs)[0].array.any()
    assert link(None, xs)[0].array.all()


def test_overrides_of_rnn_and_init_hx_are_used():
    class Doubled(L.NStepGRU):
        def init_hx(self, xs):
            return hx

        def rnn(self, *args):
            hy, ys = super().rnn(*args)
            return hy, [2 * y for y in ys]

    hx, xs = rows(1, 2, 4), [rows(1, 3), rows(3, 3)]
    plain, doubled = L.NStepGRU(1, 3, 4, 0.0), Doubled(1, 3, 4, 0.0)
    doubled.copyparams(plain)
    for y, twice in zip(plain(hx, xs)[1], doubled(None, xs)[1], strict=True):
        assert_allclose(2 * y.array, twice.array)


def test_list_helpers_at_chainers_path():
    module = importlib.import_module("dynchain.links.rnn.n_step_rnn")
    order = module.argsort_list_descent(["a", "bbb", "ccc", "dd"])
    assert order.tolist() == [1, 2, 3, 0]
    assert module.permutate_list("abcd", order, inv=False) == list("bcda")
    assert module.permutate_list("bcda", order, inv=True) == list("abcd")


def test_bad_input_leaves_the_state_alone():
    for link, error in [
        (L.LSTM(3, 4), TypeError),
        (L.GRU(3, 4), InvalidType),
        (L.StatefulPeepholeLSTM(3, 4), InvalidType),
    ]:
        h = link(rows(1, 3))
        with pytest.raises(error, match="rows"):
            link(rows(2, 3))
        assert link.h is h
    with pytest.raises(ValueError, match="StatelessGRU"):
        L.GRU(3, 4)(rows(1, 4), rows(1, 3))
    with pytest.raises(InvalidType, match="each of 2 sequences"):
        L.NStepGRU(1, 3, 4, 0.0)(rows(1, 3, 4), [rows(1, 3), rows(2, 3)])
    with pytest.raises(ValueError, match="every argument is None"):
        L.ChildSumTreeLSTM(3, 4)(None, None, None)
    with pytest.raises(ValueError, match="got 3 arguments"):
        L.NaryTreeLSTM(3, 4)(None, None, rows(1, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["LSTM", "GRU", "StatefulMGU", "StatefulPeepholeLSTM", "StatefulZoneoutLSTM"])
def test_states_move_with_the_link(name):
    link, x, gpu = getattr(L, name)(3, 4, *[0.0, 0.0] * ("Zoneout" in name)), rows(2, 3), dynchain.get_device(0)
    twin = link.copy("copy")
    link(x), twin(x)
    link.to_device(gpu)
    assert link.h.device == gpu
    assert_allclose(dynchain.cuda.to_cpu(link(gpu.send(x)).array), twin(x).array)
    assert isinstance(link.to_device(-1).h.array, numpy.ndarray)
