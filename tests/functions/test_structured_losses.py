"""Structured losses on long, impossible and extreme inputs."""

import numpy
import pytest

import dynchain
from dynchain import functions as F
from dynchain import links as L
from dynchain.testing import assert_allclose


def ctc(place, logits, t, *lengths):
    x = dynchain.Variable(place.send(logits))
    arrays = [place.send(numpy.array(each, "int32")) for each in (t, *lengths)]
    loss = F.connectionist_temporal_classification(F.separate(x), arrays[0], 0, *arrays[1:], reduce="no")
    return place.fetch(loss), place.fetch(dynchain.grad([loss], [x])[0])


def test_ctc_of_long_sequences_agrees_with_pytorch(place):
    torch = pytest.importorskip("torch")
    logits, t = 5 * numpy.random.randn(200, 3, 12).astype("float32"), numpy.random.randint(1, 12, (3, 40))
    lengths = [200, 150, 61], [40, 7, 33]
    loss, gradient = ctc(place, logits, t, *lengths)
    x = torch.tensor(logits.astype(float), requires_grad=True)
    expected = torch.nn.functional.ctc_loss(x.log_softmax(2), torch.tensor(t), *lengths, reduction="none")
    expected.sum().backward()
    assert_allclose(loss, expected.detach().numpy(), 0, 1e-6)
    assert_allclose(gradient, x.grad.numpy(), 2e-5, 0)


def test_ctc_of_labels_that_do_not_fit(place):
    logits = numpy.random.randn(2, 4, 3).astype("float32")
    loss, gradient = ctc(place, logits, [[1, 1], [1, 2], [1, 1], [1, 1]], [2, 2, 0, 0], [2, 2, 1, 0])
    assert numpy.isposinf(loss).tolist() == [True, False, True, False]
    assert loss[3] == 0
    assert not gradient[:, [0, 2, 3]].any()
    assert_allclose(gradient[:, 1:2], ctc(place, logits[:, 1:2], [[1, 2]])[1])


def test_ctc_with_masked_symbols_and_with_no_labels(place):
    logits = numpy.zeros((2, 1, 3), "float32")
    assert_allclose(ctc(place, logits, [[]])[0], [2 * numpy.log(3)])
    logits[0, 0, 1] = -numpy.inf
    loss, gradient = ctc(place, logits, [[1]])
    assert_allclose(loss, [numpy.log(6)])
    assert_allclose(gradient[:, 0], [[-1 / 2, 0, 1 / 2], [1 / 3, -2 / 3, 1 / 3]])


def test_crf_loses_no_accuracy_to_an_offset(place):
    cost, x = numpy.random.randn(3, 3).astype("float32"), numpy.random.randint(-8, 8, (10, 2, 3)).astype("float32") / 4
    ys = list(place.send(numpy.random.randint(0, 3, (10, 2)).astype("int32")))
    plain, shifted = (place.fetch(F.crf1d(place.send(cost), list(place.send(x + d)), ys)) for d in (0, 1e5))
    assert_allclose(shifted, plain, 1e-5, 1e-6)


def test_crf_with_forbidden_transitions(place):
    cost = dynchain.Variable(place.send(numpy.array([[0, -numpy.inf], [0, -numpy.inf]], "float32")))
    xs, ys = (list(place.send(numpy.zeros(shape, dtype))) for shape, dtype in [((3, 1, 2), "f"), ((3, 1), "i")])
    loss = F.crf1d(cost, xs, ys)
    assert_allclose(place.fetch(loss), numpy.log(2))
    assert_allclose(place.fetch(dynchain.grad([loss], [cost])[0]), [[-0.5, 0], [0.5, 0]])


def test_transposed_crf_answers_in_the_order_given(place):
    link = L.CRF1d(3, dynchain.initializers.Normal(1)).to_device(place.device)
    xs = [place.send(numpy.random.randn(n, 3).astype("float32")) for n in (1, 4, 2)]
    scores, ys = link.argmax(xs, transpose=True)
    losses = link(xs, ys, "no", transpose=True)
    for i, (x, y) in enumerate(zip(xs, ys)):
        score, path = link.argmax(list(x[:, None]))
        assert_allclose(place.fetch(scores)[i], place.fetch(score)[0])
        assert place.fetch(y).tolist() == [place.fetch(step)[0] for step in path]
        assert_allclose(place.fetch(losses)[i], place.fetch(link(list(x[:, None]), path)))


def test_black_out_when_a_sample_takes_all_the_probability(place):
    x, W = dynchain.Variable(place.send(numpy.ones((1, 1), "f"))), place.send(numpy.array([[0], [200]], "f"))
    loss = F.black_out(x, place.send(numpy.array([0], "i")), W, place.send(numpy.array([[1]], "i")))
    assert_allclose(place.fetch(loss), 400)
    assert_allclose(place.fetch(dynchain.grad([loss], [x])[0]), [[400]])


def test_black_out_link_samples_on_its_device(place):
    link = L.BlackOut(3, [1, 2, 3, 4], 2).to_device(place.device)
    loss = link(place.send(numpy.ones((5, 3), "f")), place.send(numpy.zeros(5, "i")))
    assert_allclose(place.fetch(loss), -numpy.log(1 / 3) - 2 * numpy.log(2 / 3))


def test_hierarchical_softmax_is_a_distribution(place):
    link = L.BinaryHierarchicalSoftmax(3, ((0, 1), ((2, 4), 3))).to_device(place.device)
    x = place.send(numpy.random.randn(1, 3).astype("float32"))

    def loss(label):
        return place.fetch(link(x, place.send(numpy.array([label], "int32"))))

    assert sum(numpy.exp(-loss(label)) for label in range(5)) == pytest.approx(1)
    assert loss(-1) == 0
    for label in (5, -2):
        with pytest.raises(IndexError, match=rf"label {label} is outside the range \[0, 5\)"):
            loss(label)


def test_losses_stay_float32_under_autocast():
    x, t = dynchain.Variable(numpy.ones((2, 3), "float16")), numpy.array([1, 2], "int32")
    with dynchain.autocast("float16"):
        losses = [
            F.connectionist_temporal_classification([x], t[:, None], 0),
            L.CRF1d(3)([x, x], [t, t]),
            L.BlackOut(3, [1, 2, 3], 2)(x, t),
            L.BinaryHierarchicalSoftmax(3, ((0, 1), 2))(x, t),
        ]
    assert [loss.dtype.name for loss in losses] == ["float32"] * 4
    assert dynchain.grad(losses, [x])[0].dtype == x.dtype


def test_trees():
    huffman = L.BinaryHierarchicalSoftmax.create_huffman_tree
    assert huffman({0: 8, 1: 5, 2: 6, 3: 4}) == ((3, 1), (2, 0))
    assert huffman({5: 2, 3: 2, 1: 4, 0: 2}) == (1, (0, (5, 3)))
    assert huffman(dict.fromkeys(range(5), 1)) == ((2, 3), (4, (0, 1)))
    for tree, message in [((0, 1, 2), "two children, got 3"), ((0, (1, 0)), "distinct")]:
        with pytest.raises(ValueError, match=message):
            L.BinaryHierarchicalSoftmax(3, tree)
