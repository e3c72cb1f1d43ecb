"""The communicator, the differentiable functions, and model parallelism."""

import ml_dtypes
import numpy
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import dynchain
import dynchain.distributed as mn
import dynchain.functions as F
import dynchain.links as L
from dynchain import Variable


def check_ranks_and_split(comm, folder):
    assert (comm.intra_rank, comm.intra_size, comm.inter_rank, comm.inter_size) == (comm.rank, comm.size, 0, 1)
    part = mn.create_communicator("pure_nccl", allreduce_grad_dtype="float16").split(comm.rank % 2, -comm.rank)
    assert part.allreduce_obj([comm.rank]) == list(range(comm.rank % 2, comm.size, 2))[::-1]
    assert part.get_config("allreduce_grad_dtype") == numpy.float16
    part.finalize()


def check_arrays(comm, folder):
    rank, ranks = comm.rank, range(comm.size)
    for dtype, shape in ("f", (300, 200)), ("q", ()), ("e", (0, 2)), (ml_dtypes.bfloat16, (2, 3)), ("D", (2,)):

        def of(number, dtype=dtype, shape=shape):
            array = (numpy.arange(numpy.prod(shape, dtype=int)) + number).astype(dtype).reshape(shape).T
            array.flags.writeable = False
            return array

        x = of(rank)
        results = [
            (comm.allreduce(x), numpy.asarray(sum(map(of, ranks)), dtype)),
            (comm.scatter([of(r) for r in ranks] if rank == 1 else None, 1), x),
            *zip(comm.allgather(x), map(of, ranks), strict=True),
            *zip(comm.alltoall([of(10 * rank + r) for r in ranks]), [of(10 * r + rank) for r in ranks], strict=True),
            *zip(comm.gather(x, 1) or (), map(of, ranks) if rank == 1 else (), strict=True),
        ]
        if rank == 0:
            comm.send((x, x), 1, 7)
        elif rank == 1:
            results += [(got, of(0)) for got in comm.recv(0, 7)]
        for got, expected in results:
            assert_array_equal(got, expected, strict=True)
            assert got.flags.writeable and not numpy.shares_memory(got, x)
        assert_array_equal(comm.bcast(x if rank == 1 else None, 1), of(1), strict=True)
    assert [len(x) for x in comm.allgather(numpy.zeros(rank))] == list(ranks)
    assert comm.scatter(numpy.eye(comm.size)).argmax() == rank


def check_objects(comm, folder):
    assert comm.bcast_obj({"from": comm.rank}, root=1) == {"from": 1}
    assert comm.gather_obj(comm.rank) == (list(range(comm.size)) if comm.rank == 0 else None)
    assert comm.allreduce_obj(str(comm.rank)) == "012"[: comm.size]
    if comm.rank == 0:
        comm.send_obj("hello", 1, tag=3)
    elif comm.rank == 1:
        assert comm.recv_obj(0) == "hello"


def check_bad_input(comm, folder):
    x = numpy.zeros(2)
    for error, message, call in [
        (ValueError, "'ring'", lambda: mn.create_communicator("ring")),
        (ValueError, "pure_nccl", lambda: mn.create_communicator("naive", allreduce_grad_dtype="float16")),
        (ValueError, "int32", lambda: mn.create_communicator(allreduce_grad_dtype="int32")),
        (TypeError, "Intracomm", lambda: mn.create_communicator("naive", 3)),
        (ValueError, "root must be a rank", lambda: comm.bcast(x, comm.size)),
        (ValueError, "dest must be a rank", lambda: comm.send(x, -1)),
        (TypeError, "allgather.*Variable", lambda: comm.allgather(Variable(x))),
        (ValueError, "each of the", lambda: comm.alltoall([x])),
        (ValueError, r"rank 0 has float64 \(0,\) where rank 1", lambda: comm.allreduce(x[: comm.rank])),
        (ValueError, "another rank", lambda: mn.functions.send(x, comm, comm.rank)),
        (TypeError, "create_communicator", lambda: mn.scatter_dataset([1], comm.mpi_comm)),
    ]:
        with pytest.raises(error, match=message):
            call()


def check_collective_gradients(comm, folder):
    """A linear map's backward is its transpose: over all ranks, <gy, f(x)> equals <gx, x>."""
    random, functions, is_root = numpy.random.RandomState(comm.rank), mn.functions, comm.rank == 1
    for name, function in {
        "allgather": lambda xs: functions.allgather(comm, xs[0])[1:],
        "alltoall": lambda xs: functions.alltoall(comm, xs),
        "bcast": lambda xs: [functions.bcast(comm, xs[0] if is_root else None, 1)],
        "gather": lambda xs: (lambda got: got if is_root else [got])(functions.gather(comm, xs[0], 1)),
        "scatter": lambda xs: [functions.scatter(comm, xs if is_root else None, 1)],
    }.items():
        xs = [Variable(random.randn(comm.rank + 1, i + 1)) for i in range(comm.size)]
        loss = sum(F.sum(y * random.randn(*y.shape)) for y in function(xs))
        loss.backward()
        back = sum((x.grad * x.array).sum() for x in xs if x.grad is not None)
        assert_allclose(comm.allreduce_obj(back), comm.allreduce_obj(loss.item()), 1e-12, err_msg=name)
        assert comm.allreduce_obj(abs(back)) > 0


def check_second_derivatives(comm, folder):
    x = Variable(numpy.array([comm.rank + 1.0]))
    total = sum(range(1, comm.size + 1))
    (gx,) = dynchain.grad([sum(mn.functions.allgather(comm, x)) ** 3], [x], enable_double_backprop=True)
    assert_allclose(gx.array, comm.size * 3 * total**2)
    assert_allclose(dynchain.grad([gx], [x])[0].array, comm.size**2 * 6 * total)
    _, tangent = dynchain.jvp(lambda x: sum(mn.functions.allgather(comm, x)), (x.array,), (x.array,))
    assert_allclose(dynchain.as_array(tangent), total)
    with pytest.raises(RuntimeError, match="beyond the first"):
        mn.functions.bcast(comm, x).backward(enable_double_backprop=True)


def check_a_round_trip_with_a_constant(comm, folder):
    """The constant is large enough that its gradient's sender would wait for ever if nobody received it."""
    send, recv = mn.functions.send, mn.functions.recv
    if comm.rank == 0:
        x = Variable(numpy.array([3.0]))
        first = send(numpy.full(100_000, 2.0), comm, 1)
        delegate = send(mn.functions.pseudo_connect(first, x, numpy.array([5], "i")), comm, 1, tag=4)
        y = recv(comm, 1, delegate)
        y.backward()
        assert (y.item(), x.grad.item()) == (18, 12)
    elif comm.rank == 1:
        constant = recv(comm, 0)
        x, label = recv(comm, 0, constant, tag=4)
        assert label.array.tolist() == [5]
        send(x * x * F.mean(constant), comm, 0).backward()


def check_chain_list(comm, folder):
    """Rank 0 feeds all the others and a link of its own, and joins what comes back."""

    class Join(L.Linear):
        def forward(self, *xs):
            return F.sum(F.tanh(super().forward(F.concat(xs))))

    def build():
        dynchain.seed(0)
        return [L.Linear(2, 2), Join(2 * comm.size, 1), *[L.Linear(2, 2) for _ in range(comm.size)]]

    x, ranks = numpy.array([[0.1, -0.3]], "f"), list(range(comm.size))
    reference, links = dynchain.ChainList(*build()), build()
    model = mn.MultiNodeChainList(comm)
    if comm.rank == 0:
        model.add_link(links[0], rank_out=ranks)
    model.add_link(links[2 + comm.rank], 0, 0)
    if comm.rank == 0:
        model.add_link(links[1], rank_in=ranks)
    plain, optimizer = (dynchain.optimizers.SGD(0.5).setup(each) for each in (reference, model))
    for _ in range(2):
        plain.update(lambda: reference[1](*[branch(reference[0](x)) for branch in reference[2:]]))
        optimizer.update(model, x)
    for link, expected in zip(links, reference):
        if any(link is own for own in model):
            assert_allclose(link.W.array, expected.W.array, 1e-5)


def check_n_step_rnn(comm, folder):
    rank, last = comm.rank, comm.size - 1
    dynchain.seed(0)
    rnn, x = L.NStepLSTM(2, 2, 3, 0.0), Variable(numpy.random.randn(2 * comm.size, 2).astype("f"))
    expected = rnn(None, None, [x])[2][0]
    (gradient,) = dynchain.grad([F.sum(expected)], [x])
    link = mn.links.create_multi_node_n_step_rnn(
        rnn, comm, rank - 1 if rank else None, rank + 1 if rank < last else None
    )
    rows = slice(2 * rank, 2 * rank + 2)
    _, _, (y,), delegate = link([x[rows]])
    mn.functions.pseudo_connect(delegate, F.sum(y))[0].backward()
    assert_allclose(y.array, expected.array[rows], 1e-5, 1e-6)
    assert_allclose(x.grad[rows], gradient.array[rows], 1e-5, 1e-6)
