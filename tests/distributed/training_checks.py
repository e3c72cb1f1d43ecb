"""Data parallelism. Each rank also trains a plain model on the whole batch, and compares."""

import copy
import warnings

import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dynchain
import dynchain.distributed as mn
import dynchain.functions as F
import dynchain.links as L
from dynchain import optimizer_hooks, optimizers
from dynchain.backends.cuda import to_cpu
from tests.optimizers.small_models import Weight, assert_weights, pair


class Net(dynchain.Chain):
    def __init__(self, seed, lazy=False):
        super().__init__()
        dynchain.seed(seed)
        with self.init_scope():
            self.conv = L.Convolution2D(None if lazy else 2, 3, 3, nobias=True)
            self.norm = L.BatchNormalization(3)
            self.hidden = L.Linear(None if lazy else 12, 5)
            self.out = L.Linear(5, 4)

    def forward(self, x, t):
        return F.softmax_cross_entropy(self.out(F.tanh(self.hidden(F.relu(self.norm(self.conv(x)))))), t)


def batch(comm, step):
    random = numpy.random.RandomState(step)
    count = 4 * comm.size
    return random.randn(count, 2, 4, 4).astype("f"), random.randint(4, size=count).astype("i")


def share(comm, arrays):
    return [numpy.split(array, comm.size)[comm.rank] for array in arrays]


def assert_same_model(comm, model, reference, tolerance=2e-5):
    ours, theirs = (dynchain.serializers.serialize(each) for each in (model, reference))
    assert ours.keys() == theirs.keys()
    for key in ours:
        assert_allclose(ours[key], theirs[key], tolerance, tolerance, err_msg=key)
    assert len(set(comm.allreduce_obj([b"".join(to_cpu(p.array).tobytes() for p in model.params())]))) == 1


def train_beside_one_process(comm, lazy=False, by_hand=False, device=-1, tolerance=2e-5, wrap=None, **options):
    reference = Net(0, lazy)
    plain = optimizers.MomentumSGD(0.1).setup(reference)
    plain.add_hook(optimizer_hooks.GradientClipping(1.0))
    for step in range(6):
        plain.update(reference, *batch(comm, step))

    model = mn.links.create_mnbn_model(Net(comm.rank, lazy), comm)
    model.to_device(device)
    optimizer = mn.create_multi_node_optimizer(optimizers.MomentumSGD(0.1), comm, **options).setup(model)
    optimizer.add_hook(optimizer_hooks.GradientClipping(1.0))

    def train(x, t):
        if by_hand:
            model.cleargrads()
            model(x, t).backward()
            optimizer.update()
        else:
            optimizer.update(model, x, t)

    train = train if wrap is None else wrap(train)
    for step in range(6):
        train(*model.device.send(share(comm, batch(comm, step))))
    assert optimizer.t == 6
    assert_same_model(comm, model, reference, tolerance)
    return train


def configured(comm, name="naive", **settings):
    return mn.create_communicator(name, comm.mpi_comm, **settings)


def check_weights_of_one_process(comm, folder):
    train_beside_one_process(comm)
    train_beside_one_process(configured(comm, "pure_nccl", bucket_bytes=1), wrap=dynchain.compile)
    train_beside_one_process(configured(comm, "flat", bucket_bytes=100), by_hand=True)
    train_beside_one_process(comm, zero_fill=False)


def check_lazy_parameters_drawn_from_different_seeds(comm, folder):
    train_beside_one_process(comm, lazy=True)


def check_gradients_of_replaced_weights_are_not_applied(comm, folder):
    model = L.Linear(None, 1, nobias=True, initialW=comm.rank + 1.0)
    optimizer = mn.create_multi_node_optimizer(optimizers.SGD(0.5), comm).setup(model)
    for expected in (1, 0.5):
        model.cleargrads()
        model(numpy.ones((1, 1), "f")).backward()
        optimizer.update()
        assert_allclose(model.W.array, expected)


def check_a_repeated_first_forward_keeps_the_recurrent_state(comm, folder):
    x, models = numpy.ones((1, 2), "f"), []
    for seed, optimizer in (0, optimizers.SGD(1)), (comm.rank, mn.create_multi_node_optimizer(optimizers.SGD(1), comm)):
        dynchain.seed(seed)
        models.append(L.LSTM(None, 3))
        optimizer.setup(models[-1]).update(lambda: F.sum(models[-1](x)))
    assert_same_model(comm, *models)
    assert_allclose(models[0].c.array, models[1].c.array, 1e-6)


def check_half_precision_reduction(comm, folder):
    for dtype, tolerance in ("float16", 2e-3), ("bfloat16", 2e-2):
        half = configured(comm, "pure_nccl", allreduce_grad_dtype=dtype)
        model = L.Linear(1, 2, nobias=True)
        model.W.grad = numpy.array([[60000], [1 / 3]], "f")  # The first one's sum is beyond float16.
        half.multi_node_mean_grad(model)
        assert_allclose(model.W.grad, [[60000], [1 / 3]], tolerance)
        assert model.W.grad.dtype == "f"
        assert_array_equal(model.W.grad, model.W.grad.astype(half.allreduce_grad_dtype).astype("f"))


def check_missing_gradients_and_branches(comm, folder):
    """Each rank has a branch of its own, initialised by its first use. One is tied, and one is never used."""
    x = numpy.ones((1, 2), "f")

    def build():
        model = dynchain.ChainList(*[L.Linear(None, 2, initialW=i + 1.0) for i in range(comm.size + 1)], L.Linear(2, 2))
        model[-1].b, model[-1].W.array[...] = model[0].b, 0.5
        return model

    def loss(model, rank):
        return F.sum(F.tanh(model[-1](F.sin(model[rank](x)))))

    for zero_fill in (True, False):
        model, reference = build(), build()
        plain = optimizers.Adam(0.01).setup(reference)
        optimizer = mn.create_multi_node_optimizer(
            optimizers.Adam(0.01), configured(comm, bucket_bytes=1), zero_fill=zero_fill
        )
        optimizer.setup(model)
        for step in range(3):
            plain.update(lambda model: sum(loss(model, rank) for rank in range(comm.size)) / comm.size, reference)
            optimizer.update(loss, model, (comm.rank + step) % comm.size)
        assert model[comm.size].W.array is None
        del model[comm.size], reference[comm.size]
        assert_same_model(comm, model, reference)


def check_mean_grad(comm, folder):
    model = dynchain.Link()
    for name, shape, dtype in ("a", (), "d"), ("b", (3, 2), "e"), ("c", (0, 2), "f"), ("unused", 2, "f"):
        model.add_param(name, shape, dtype)
    for zero_fill in (False, True):
        model.cleargrads()
        model.b.grad = numpy.full((2, 3), comm.rank, "e").T
        if comm.rank == 1:
            model.a.grad = numpy.array(6.0)
        comm.multi_node_mean_grad(model, zero_fill)
        assert_array_equal(model.a.grad, numpy.array(6 / comm.size), strict=True)
        assert_array_equal(model.b.grad, numpy.full((3, 2), (comm.size - 1) / 2, "e"), strict=True)
        assert model.unused.grad.tolist() == [0, 0] if zero_fill else model.unused.grad is None


def check_a_loss_scale_reaches_the_ranks_without_a_gradient(comm, folder):
    model = L.Linear(1, 1, nobias=True, initialW=1.0)
    optimizer = mn.create_multi_node_optimizer(optimizers.SGD(comm.size), comm).setup(model)
    model.cleargrads()
    if comm.rank == 1:
        model(numpy.ones((1, 1), "f")).backward(loss_scale=64)
    optimizer.update()
    assert_allclose(model.W.array, 0, atol=1e-6)


def check_all_ranks_skip_an_overflow(comm, folder):
    with dynchain.using_config("dtype", numpy.float16):
        model = L.Linear(1, 1, nobias=True, initialW=0.0)
    optimizer = mn.create_multi_node_optimizer(optimizers.SGD(0.25), comm).setup(model)
    optimizer.loss_scaling(interval=1)
    seen = []
    with warnings.catch_warnings(record=True) as caught, numpy.errstate(over="ignore"):
        warnings.simplefilter("always")
        for step in range(3):
            x = numpy.full((1, 1), 60000 if (step, comm.rank) == (1, 1) else 1, "e")
            optimizer.update(lambda x: F.sum(model(x)), x)
            seen.append((model.W.item(), optimizer._loss_scale))
    assert seen == [(-0.25, 2), (-0.25, 1), (-0.5, 2)]
    assert sum("Skipping" in str(warning.message) for warning in caught) == 1


def check_tied_frozen_and_added_parameters(comm, folder):
    model = pair()
    model.b.w = model.a.w
    optimizer = mn.create_multi_node_optimizer(optimizers.SGD(0.1), comm).setup(model)
    slope = 2 * (comm.rank + 1) / (comm.size + 1)  # Its mean is 1.
    optimizer.update(lambda: model.a(slope) + model.b())
    model.add_link("c", Weight())
    model.a.freeze()
    optimizer.update(lambda: model.a() + model.c(slope))
    assert_weights(model, 0.8, 0.8, 0.9)
    assert model.a.w.grad is None


def check_gradient_noise_is_the_same_on_all_ranks(comm, folder):
    dynchain.seed(comm.rank)
    optimizer = mn.create_multi_node_optimizer(optimizers.SGD(0.1), comm).setup(model := Weight())
    optimizer.add_hook(optimizer_hooks.GradientNoise(1))
    for _ in range(2):
        optimizer.update(model, 0.0)
    weights, draws = zip(*comm.allreduce_obj([(model.w.item(), numpy.random.rand())]))
    assert len(set(weights)) == 1 and weights[0] != 1 and len(set(draws)) == comm.size


def check_an_old_graph_is_refused(comm, folder):
    optimizer = mn.create_multi_node_optimizer(optimizers.SGD(0.1), comm).setup(model := Weight())
    loss = model()
    optimizer.update(lambda: loss)
    with pytest.raises(RuntimeError, match="last update"):
        optimizer.update(lambda: loss)


def check_buckets_start_during_backward(comm, folder):
    comm, events = configured(comm, bucket_bytes=1), []
    start_sum = comm._start_sum
    comm._start_sum = lambda array: events.append("sum") or start_sum(array)

    class Spy(dynchain.FunctionHook):
        def backward_preprocess(self, function, in_data, out_grad):
            events.extend(["linear"] * (function.label == "linear"))

    # Names in another order than the calls, and a layer that is used both first and last.
    model = dynchain.Chain(**{name: L.Linear(2, 2, nobias=True) for name in "abc"})
    optimizer = mn.create_multi_node_optimizer(optimizers.SGD(0.1), comm).setup(model)
    reference, x = copy.deepcopy(model), numpy.ones((1, 2), "f")

    def loss(model, order):
        h = x
        for name in order:
            h = F.forget(model[name.lower()], h) if name.isupper() else model[name](h)
        return F.sum(h)

    with Spy():
        optimizer.update(loss, model, "bacb")
    assert events == ["linear", "linear", "sum", "linear", "sum", "linear", "sum"]
    optimizer.update(loss, model, "cAbCa")
    plain = optimizers.SGD(0.1).setup(reference)
    plain.update(loss, reference, "bacb")
    plain.update(loss, reference, "cAbCa")
    assert_same_model(comm, model, reference)


def check_ranks_that_differ_are_refused(comm, folder):
    for model, message in (L.Linear(2, 1 + comm.rank), r"/W: float32 \(1, 2\)"), (L.Linear(2, 2, comm.rank > 0), "/b"):
        with pytest.raises(ValueError, match=message):
            mn.create_multi_node_optimizer(optimizers.SGD(), comm).setup(model)
    optimizer = mn.create_multi_node_optimizer(optimizers.SGD(), comm).setup(L.Linear(2, 2))
    optimizer.t, optimizer.lr = comm.rank, 0.5
    assert optimizer.actual_optimizer.lr == 0.5
    with pytest.raises(ValueError, match="t = 0 where rank 1 has t = 1"):
        optimizer.update()


def compare_batch_normalization(comm, device, shape, dtype, offset, tolerance):
    """Rank 0's batch is empty, and the others' differ."""
    random = numpy.random.RandomState(0)
    ends = [0, 0, 5, 8][: comm.size + 1] if comm.size > 1 else [0, 5]
    rows, send = slice(ends[comm.rank], ends[comm.rank + 1]), dynchain.get_device(device).send
    x, gy, ggx = ((random.randn(ends[-1], *shape) + shift).astype(dtype) for shift in (offset, 0, 0))
    options = {"initial_gamma": 1.5, "initial_beta": 0.5, "decay": 0.5}

    def results(link, x, gy, ggx):
        x = dynchain.Variable(x)
        y = link(x)
        gx, ggamma = dynchain.grad([y], [x, link.gamma], [gy], enable_double_backprop=True)
        (second,) = dynchain.grad([gx], [x], [ggx])
        link(x, finetune=True), link(x + 1, finetune=True)
        with dynchain.using_config("train", False):
            fixed = link(x)
        assert y.dtype == gx.dtype == x.dtype and link.N == 2
        return [y.array, gx.array, second.array, fixed.array], [ggamma.array, link.avg_mean, link.avg_var]

    link = mn.links.MultiNodeBatchNormalization(shape[0], comm, dtype=numpy.promote_types(dtype, "f"), **options)
    link.to_device(device)
    own, shared = results(link, *send([x[rows], gy[rows], ggx[rows]]))
    plain = L.BatchNormalization(shape[0], dtype="d", **options)
    whole, expected = results(plain, x.astype("d"), gy.astype("d"), ggx.astype("d"))
    for ours, theirs in zip(own[:3] if offset else own, whole):
        assert_allclose(to_cpu(ours), theirs[rows], tolerance, tolerance)
    for ours, theirs in zip([comm.allreduce(shared[0]), *shared[1:]], expected):
        assert_allclose(to_cpu(ours), theirs, tolerance, tolerance)


def check_batch_normalization(comm, folder):
    compare_batch_normalization(comm, -1, (3,), "d", 0, 1e-11)
    compare_batch_normalization(comm, -1, (3, 2, 2), "f", 1e4, 2e-5)
    compare_batch_normalization(comm, -1, (2, 4), "e", 0, 4e-3)
    link = mn.links.MultiNodeBatchNormalization(2, comm, use_gamma=False, use_beta=False)
    assert link(numpy.zeros((0, 2), "f")).shape == (0, 2)
    assert (link.avg_mean.tolist(), link.copy("copy").avg_var.tolist()) == ([0, 0], [1, 1])
    with numpy.errstate(all="ignore"):
        assert numpy.isnan(link(numpy.float32([[1e25, 1], [-1e25, 5]])).array).tolist() == [[True, False]] * 2
    with pytest.raises(dynchain.utils.type_check.InvalidType, match="MultiNodeBatchNormalization"):
        link(numpy.zeros((4, 3), "f"))
    with pytest.raises(ValueError, match="'nccl'"):
        mn.links.MultiNodeBatchNormalization(2, comm, communication_backend="nccl")
