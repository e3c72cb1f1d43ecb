"""Datasets, iterators and the Trainer's extensions."""

import contextlib
import os
import types

import numpy
import pytest
from numpy.testing import assert_allclose

import dynchain
import dynchain.distributed as mn
import dynchain.links as L
from dynchain import serializers, training
from dynchain.iterators import SerialIterator

# ChainerMN's shares of range(10), by the number of ranks and force_equal_length.
SHARES = {
    (2, True): [(0, 5), (5, 10)],
    (2, False): [(0, 5), (5, 10)],
    (3, True): [(0, 4), (3, 7), (6, 10)],
    (3, False): [(0, 4), (4, 7), (7, 10)],
}


def check_scatter_dataset(comm, folder):
    for equal in (True, False):
        start, stop = SHARES[comm.size, equal][comm.rank]
        assert mn.scatter_index(10, comm, force_equal_length=equal) == (start, stop)
        dataset = list(range(10)) if comm.rank == 1 else None
        share = mn.scatter_dataset(dataset, comm, 1, True, 1, force_equal_length=equal)
        assert share[:] == [2, 9, 6, 4, 0, 3, 1, 7, 8, 5][start:stop]
    assert mn.scatter_dataset([7], comm)[:] == [7]
    assert mn.datasets.scatter.get_epoch_trigger(2, range(10 + 5 * comm.rank), 4, comm) == (6, "iteration")


def check_iterators(comm, folder):
    dynchain.seed(comm.rank)
    data = [(str(i), i) for i in range(5)]
    actual = SerialIterator(data if comm.rank == 1 else mn.datasets.create_empty_dataset(data), 2, repeat=False)
    iterator = mn.iterators.create_multi_node_iterator(actual, comm, 1)
    for _ in range(2):
        seen = [(batch, iterator.epoch_detail, iterator.is_new_epoch) for batch in iterator]
        assert seen == comm.bcast_obj(seen) and [entry[1:] for entry in seen] == [(0.4, 0), (0.8, 0), (1, 1)]
        assert sorted(example for batch, _, _ in seen for example in batch) == data
        iterator.reset()
    first = next(iterator)
    saved = serializers.serialize(iterator)
    second = next(iterator)
    serializers.NpzDeserializer(saved).load(iterator)
    assert iterator.epoch_detail == 0.4 and next(iterator) == second != first

    for options in {}, {"shuffle": False}, {"order_sampler": lambda order, _: numpy.random.permutation(order)}:
        own = SerialIterator(numpy.arange(8) + 10 * comm.rank, 8, **options)
        own = mn.iterators.create_synchronized_iterator(own, comm)
        epochs = [[int(x) % 10 for x in next(own)] for _ in range(3)]
        assert epochs == comm.bcast_obj(epochs) and (epochs[1] == epochs[2]) == ("shuffle" in options)


def check_evaluators(comm, folder):
    model, values = L.Linear(1, 1), numpy.arange(1 + comm.rank, dtype="f") + 10 * comm.rank

    def measure(x):
        dynchain.report({"mean": x.mean()} | ({"rare": 5} if comm.rank else {}), model)

    evaluator = training.extensions.Evaluator(SerialIterator(values, 4, False), model, eval_func=measure)
    result = mn.create_multi_node_evaluator(evaluator, comm)()
    assert result == {"main/mean": pytest.approx(numpy.concatenate(comm.allgather(values)).mean()), "main/rare": 5}

    iterator = SerialIterator(values, 1, False, False)
    generic = mn.extensions.GenericMultiNodeEvaluator(
        comm, iterator, lambda x: x.item() + dynchain.config.train, root=1
    )
    assert generic() == (None if comm.rank != 1 else {2: [0, 10, 11], 3: [0, 10, 20, 11, 21, 22]}[comm.size])


def check_aggregators(comm, folder):
    mean_rank, every_second = (comm.size - 1) / 2, {"comm_trigger": lambda trainer: trainer.step % 2}
    mean = mn.extensions.ObservationAggregator(comm, "a", **every_second)
    raw = mn.extensions.ObservationAggregator(comm, "a", "all", aggregator=repr, **every_second)
    observations = [{"a": comm.rank}, {"a": comm.rank + 10}, {"a": 3} if comm.rank == 1 else {}, {}, {}, {}]
    for step, observation in enumerate(observations):
        for extension in (raw, mean):
            extension(types.SimpleNamespace(step=step, observation=observation))
    assert observations[1] == {"a": mean_rank + 5, "all": repr([[r, r + 10] for r in range(comm.size)])}
    assert observations[3]["a"] == 3 and observations[5] == {}

    link = L.BatchNormalization(2, initial_avg_mean=comm.rank)
    mn.extensions.AllreducePersistent(link, comm)()
    assert_allclose(link.avg_mean, mean_rank)


def make_trainer(comm, folder, stop, seed=0):
    dynchain.seed(100 * seed + comm.rank)
    random = numpy.random.RandomState(0)
    data = dynchain.datasets.TupleDataset(random.randn(18, 3).astype("f"), random.randint(2, size=18).astype("i"))
    layers = (
        L.Linear(None, 4),
        mn.links.MultiNodeBatchNormalization(4, comm),
        dynchain.functions.dropout,
        L.Linear(4, 2),
    )
    optimizer = mn.create_multi_node_optimizer(dynchain.optimizers.Adam(0.01), comm)
    optimizer.setup(L.Classifier(dynchain.Sequential(*layers)))
    iterator = SerialIterator(mn.scatter_dataset(data, comm, shuffle=True, seed=0), 4)
    stop = (stop, "iteration") if isinstance(stop, int) else stop
    return training.Trainer(training.StandardUpdater(iterator, optimizer), stop, folder)


def weights(trainer):
    return [param.array.tolist() for param in trainer.updater.get_optimizer("main").target.params()]


def check_early_stopping(comm, folder):
    """Rank 0's own value always improves; the mean stops doing so after the third iteration."""
    trigger = mn.extensions.MultiNodeEarlyStoppingTrigger(comm, check_trigger=(1, "iteration"), monitor="v", patience=2)
    trainer = make_trainer(comm, folder, trigger)

    @training.make_extension()
    def observe(trainer):
        step = trainer.updater.iteration
        trainer.observation["v"] = dynchain.Variable(numpy.array(10.0 * abs(step - 3) if comm.rank else -step, "f"))

    trainer.extend(observe)
    trainer.run()
    assert trainer.updater.iteration == 5


def check_checkpointer(comm, folder):
    def start(stop, seed, comm=comm):
        trainer = make_trainer(comm, folder, stop, seed)
        checkpointer = mn.create_multi_node_checkpointer("job", comm, 2, 1)
        trainer.extend(checkpointer)
        checkpointer.maybe_load(trainer)
        return trainer

    unbroken = start(6, 0)
    unbroken.run()
    own = sorted(name for name in os.listdir(folder) if name.startswith(f"job.{comm.rank}."))
    assert own == [f"job.{comm.rank}.5", f"job.{comm.rank}.6"]
    if comm.rank == 1:
        os.truncate(folder / "job.1.6", 100)
    with pytest.warns(UserWarning, match="no whole checkpoint") if comm.rank == 1 else contextlib.nullcontext():
        resumed = start(6, 1)
    assert resumed.updater.iteration == 5
    earlier = (folder / f"job.{comm.rank}.6").read_bytes()
    resumed.run()
    assert weights(resumed) == weights(unbroken)

    if comm.rank == 0:  # Now iteration 6 is there for every rank, but from two runs.
        (folder / "job.0.6").write_bytes(earlier)
    assert start(6, 2).updater.iteration == 5
    with pytest.raises(ValueError, match=f"of {comm.size} ranks, this job of 1"):
        start(6, 3, comm.split(comm.rank, 0))


def check_checkpoints_of_another_run_and_of_one_that_diverges(comm, folder):
    def run(stop, resume=False):
        trainer = make_trainer(comm, folder, stop)
        checkpointer = mn.create_multi_node_checkpointer("job", comm, 1, 0)
        norm = trainer.updater.get_optimizer("main").target.predictor[1]
        if stop == 4 and comm.rank == 1:
            trainer.extend(lambda _: norm.avg_var.fill(numpy.nan), trigger=(3, "iteration"))
        trainer.extend(checkpointer)
        checkpointer.maybe_load(trainer) if resume else trainer.run()
        return trainer.updater.iteration

    run(5), run(4), comm.mpi_comm.Barrier()
    assert sorted(path.suffix for path in folder.glob(f"job.{comm.rank}.*")) == [".2", ".4", ".5"]
    with pytest.warns(UserWarning, match="holds NaN"):
        assert run(9, resume=True) == 2


def check_unseeded_shares_resume(comm, folder):
    first, resumed = (SerialIterator(mn.scatter_dataset(range(30), comm, shuffle=True), 2) for _ in range(2))
    serializers.NpzDeserializer(serializers.serialize(first)).load(resumed)
    assert resumed.dataset[:] == first.dataset[:]
    assert sorted(comm.allreduce_obj(resumed.dataset[:])) == list(range(30))


def check_snapshot(comm, folder):
    def run(stop, seed, replica_sets, name):
        trainer = make_trainer(comm, folder, stop, seed)
        snapshot = training.extensions.snapshot(filename=f"{name}{comm.rank}_{{.updater.iteration}}", autoload=True)
        trainer.extend(mn.extensions.multi_node_snapshot(comm, snapshot, replica_sets), trigger=(2, "iteration"))
        if comm.rank == 0:
            trainer.extend(training.extensions.LogReport(log_name=None))
        trainer.run()
        comm.mpi_comm.Barrier()
        return trainer

    first = run(4, 0, [], "all")
    assert sorted(os.listdir(folder)) == ["all0_2", "all0_4"]
    assert weights(run(4, 1, [], "all")) == weights(first)
    assert len(set(comm.allreduce_obj([numpy.random.rand()]))) == comm.size

    run(4, 0, [0], "sets")
    assert sorted(os.listdir(folder))[2:] == ["sets0_2", "sets0_4", "sets1_2", "sets1_4"]
    comm.mpi_comm.Barrier()
    if comm.rank == 1:
        os.remove(folder / "sets1_4")
    assert run(2, 1, [0], "sets").updater.iteration == 2
    with pytest.raises(ValueError, match="named twice"):
        mn.extensions.multi_node_snapshot(comm, training.extensions.snapshot(), [0, [0, 1]])


def check_a_snapshot_resumes_every_replica(comm, folder):
    def run(name, stop, seed):
        trainer = make_trainer(comm, folder / name, stop, seed)
        # Shares of unequal lengths, and statistics of each rank's own.
        share = trainer.updater.get_iterator("main").dataset[comm.rank :]
        trainer.updater._iterators["main"] = SerialIterator(share, 4)
        (model := trainer.updater.get_optimizer("main").target).predictor[1] = L.BatchNormalization(4)
        trainer.extend(mn.extensions.multi_node_snapshot(comm, training.extensions.snapshot(autoload=True), []))
        trainer.run()
        comm.mpi_comm.Barrier()
        return weights(trainer), model.predictor[1].avg_mean.tolist(), numpy.random.rand()

    run("broken", 5, 0)
    assert run("broken", 8, 1) == run("unbroken", 8, 0)
    with numpy.load(min((folder / "broken").iterdir())) as file:
        assert not any(key.startswith("_replicas/") and key.endswith(("/W", "/m")) for key in file)
    with pytest.warns(UserWarning, match="lacks the other ranks'") if comm.rank == 0 else contextlib.nullcontext():
        trainer = make_trainer(comm, folder / "plain", 1)
        trainer.extend(training.extensions.snapshot(condition=lambda: comm.rank == 0), trigger=(1, "iteration"))
        trainer.run()
        trainer = make_trainer(comm, folder / "plain", 1)
        trainer.extend(mn.extensions.multi_node_snapshot(comm, training.extensions.snapshot(autoload=True), []))
        trainer.run()
