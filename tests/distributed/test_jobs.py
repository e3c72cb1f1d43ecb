import json
import subprocess
import sys

import pytest

from tests.distributed.job import CPU_CHECKS, GPU_CHECKS
from tests.distributed.launch import ROOT, mpiexec

JOB = ("-m", "tests.distributed.job")


def assert_passed(status, output, checks):
    assert (status, [name for name in checks if f"passed {name}." not in output]) == (0, []), output


@pytest.mark.parametrize("ranks", [2, 3])
def test_on_cpus(ranks, tmp_path):
    assert_passed(*mpiexec(ranks, *JOB, "cpu", tmp_path), CPU_CHECKS)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "name"), [(1, "pure_nccl"), (2, "naive")])
def test_on_one_gpu(ranks, name, tmp_path):
    assert_passed(*mpiexec(ranks, *JOB, "gpu", tmp_path, name), GPU_CHECKS)


@pytest.mark.gpu
@pytest.mark.parametrize(("ranks", "name"), [(1, "pure_nccl"), (2, "naive")])
@pytest.mark.parametrize("recipe", ["adam", "whole", "bfloat16", "model hook"])
def test_sharding_on_one_gpu(ranks, name, recipe):
    status, output = mpiexec(ranks, *JOB, "sharded_on_gpu", name, recipe)
    assert status == 0, output


@pytest.mark.host_kernels
def test_a_sharded_step_is_replayed():
    status, output = mpiexec(2, *JOB, "sharded_on_host_kernels")
    assert status == 0, output


@pytest.mark.host_kernels
def test_a_compiled_step_replays_unless_it_goes_through_the_host():
    status, output = mpiexec(1, *JOB, "compiled_on_host_kernels")
    assert status == 0, output


@pytest.mark.host_kernels
def test_all_ranks_replay_or_none_does():
    status, output = mpiexec(2, *JOB, "ranks_that_differ")
    assert status == 0, output


def test_an_exception_ends_the_job_and_a_restart_resumes_it(tmp_path):
    status, output = mpiexec(3, *JOB, "train", tmp_path, "raise")
    assert status != 0
    assert all(text in output for text in ("Rank 1 of 3", "in fail", "ZeroDivisionError: planted in rank one")), output
    assert not (tmp_path / "job.1.5").exists()

    status, output = mpiexec(3, *JOB, "train", tmp_path)
    assert status == 0, output
    results = [json.loads((tmp_path / f"result{rank}").read_text()) for rank in range(3)]
    assert results == [{"start": 4, "same": True}] * 3


def test_a_sharded_checkpoint_survives_a_kill(tmp_path):
    status, output = mpiexec(2, *JOB, "killed_while_saving", tmp_path)
    assert status != 0
    assert sorted(path.name for path in tmp_path.glob("job.?.?")) == ["job.0.4", "job.0.6", "job.1.4"], output
    status, output = mpiexec(1, *JOB, "resume_after_the_kill", tmp_path)
    assert status == 0, output


def test_a_failing_exit_ends_the_job(tmp_path):
    status, output = mpiexec(2, *JOB, "train", tmp_path, "exit")
    assert status == 3, output
    assert (tmp_path / "job.1.4").exists()
    assert not (tmp_path / "result0").exists()


def test_exit_on_one_rank_ends_the_job_under_default_settings():
    script = """
import dynchain.distributed as mn
comm = mn.create_communicator("naive")
exit(1) if comm.rank else comm.allreduce_obj(1)
"""
    status, output = mpiexec(2, "-c", script, timeout=60)
    assert status == 1 and "Traceback" not in output, output


LEAVING = """
import os, sys, time, dynchain.distributed as mn
from mpi4py import MPI
mn._departures.PATIENCE = 0.6
comm = mn.create_communicator("naive")
if comm.rank == 1:
    exec(sys.argv[1])
exec(sys.argv[2])
"""


@pytest.mark.parametrize(
    ("leave", "wait", "status"),
    [
        ("exit(3)", "time.sleep(1000)", 3),
        ("raise SystemExit(1)", "comm.mpi_comm.Barrier()", 1),
        ("sys.exit(0)", "comm.allreduce_obj(1)", 1),
        ("MPI.Finalize(); raise SystemExit", "time.sleep(1.5)", 0),
    ],
)
def test_the_job_ends_however_a_rank_leaves(leave, wait, status):
    result, output = mpiexec(2, "-c", LEAVING, leave, wait, timeout=60)
    assert (result, "Rank 1 has left" in output) == (status, status == 1), output


IN_NCCL = """
import sys, time, types, numpy, dynchain.distributed as mn
from tests.distributed.sums import NcclByMpi
from tests.host.runner import kernels_on_host
mn._departures.PATIENCE = 0.6
comm = mn.create_communicator("naive")
with kernels_on_host():
    nccl = NcclByMpi(comm)
    nccl._communicator.allReduce = lambda *arguments: None  # As on a GPU, the host does not wait here.
    for _ in range(1 if comm.rank == 1 else int(sys.argv[1])):
        nccl.start_sum(numpy.ones(2, "f"))
if comm.rank == 1:
    raise SystemExit
time.sleep(float(sys.argv[2]))
"""


@pytest.mark.parametrize(("sums", "seconds", "status"), [(2, 1000, 1), (1, 1.5, 0)])
def test_the_job_ends_if_a_sum_on_the_gpu_lacks_a_rank_that_has_left(sums, seconds, status):
    result, output = mpiexec(2, "-c", IN_NCCL, sums, seconds, timeout=60)
    assert (result, "Rank 1 has left" in output) == (status, status == 1), output


def test_an_exception_before_mpi_has_started_ends_the_job():
    script = "import os, dynchain.distributed as mn; 1 / int(os.environ['PMI_RANK']); mn.create_communicator()"
    status, output = mpiexec(2, "-c", script)
    assert status != 0
    assert "Rank 0 of 2" in output and "ZeroDivisionError" in output


@pytest.mark.parametrize(("leavers", "status"), [("1", 1), ("01", 0)])
def test_leaving_before_the_communicator_exists(leavers, status):
    script = """
import os, sys, dynchain.distributed as mn
mn._departures.PATIENCE = 0.6
if os.environ["PMI_RANK"] in sys.argv[1]:
    raise SystemExit
mn.create_communicator("naive")
"""
    result, output = mpiexec(2, "-c", script, leavers, timeout=60)
    assert (result, "Rank 1 has left" in output) == (status, status == 1), output


def test_the_alias_gives_chainermns_paths_without_starting_mpi():
    script = """
import sys, dynchain.compat
dynchain.compat.install()
import chainermn
from chainermn.communicators.pure_nccl_communicator import PureNcclCommunicator
from chainermn.communicators.communicator_base import CommunicatorBase
from chainermn.datasets.scatter import get_epoch_trigger, scatter_dataset
from chainermn.extensions.checkpoint import create_multi_node_checkpointer
from chainermn.extensions.multi_node_evaluator import GenericMultiNodeEvaluator
from chainermn.functions.point_to_point_communication import recv
from chainermn.functions.pseudo_connect import pseudo_connect
from chainermn.iterators.synchronized_iterator import create_synchronized_iterator
from chainermn.links.batch_normalization import MultiNodeBatchNormalization
from chainermn.links.create_mnbn_model import create_mnbn_model
from chainermn.links.n_step_rnn import create_multi_node_n_step_rnn
assert chainermn is dynchain.distributed and scatter_dataset is chainermn.scatter_dataset
assert pseudo_connect is chainermn.functions.pseudo_connect and create_mnbn_model is chainermn.links.create_mnbn_model
assert "mpi4py" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)


def test_the_example_learns(tmp_path):
    script = """
import runpy, numpy, dynchain
labels = numpy.arange(120, dtype="i") % 10
images = numpy.random.RandomState(0).rand(10, 1, 28, 28).astype("f")[labels]
dynchain.datasets.get_fashion_mnist = lambda ndim: [dynchain.datasets.TupleDataset(images, labels)] * 2
runpy.run_path("examples/data_parallel.py", run_name="__main__")
"""
    status, output = mpiexec(2, "-c", script, "--batchsize", 5, "--epochs", 3, "--out", tmp_path)
    assert status == 0, output
    assert json.loads((tmp_path / "log").read_text())[-1]["validation/main/accuracy"] > 0.9
