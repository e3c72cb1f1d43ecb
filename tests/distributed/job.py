"""What each rank of the tests' jobs runs: `python -m tests.distributed.job NAME [ARGUMENTS]`."""

import contextlib
import json
import pathlib
import sys

import pytest

import dynchain
import dynchain.distributed as mn
from tests.distributed import communication_checks, gpu_checks, loop_checks, training_checks
from tests.distributed.launch import checks_in, run_checks
from tests.host.runner import kernels_on_host

CPU_CHECKS = checks_in(communication_checks, training_checks, loop_checks)
GPU_CHECKS = checks_in(gpu_checks)


def cpu(folder):
    run_checks(mn.create_communicator("naive"), CPU_CHECKS, folder)


def gpu(folder, name):
    run_checks(mn.create_communicator(name), GPU_CHECKS, folder)


def compiled_on_host_kernels():
    """Over one rank a sum changes nothing, so with that left out, the rest of the NCCL path can run without a GPU."""
    comm = mn.create_communicator("pure_nccl", bucket_bytes=100)
    with kernels_on_host():
        with pytest.warns(UserWarning, match="through the host"):
            training_checks.train_beside_one_process(comm, wrap=dynchain.compile)
        comm._uses_nccl, comm._start_sum = (lambda array: True), (lambda array, by_mpi=False: lambda: None)
        for by_hand in (False, True):
            step = training_checks.train_beside_one_process(comm, by_hand=by_hand, wrap=dynchain.compile(strict=True))
            assert "3 replayed" in step.explain(), step.explain()


def train(folder, failure=None):
    """Eight iterations. Rank 1 may fail in the fifth, while the others write their checkpoints of it."""
    comm = mn.create_communicator("naive")
    trainer = loop_checks.make_trainer(comm, folder, 8)

    def fail(trainer):
        if (comm.rank, trainer.updater.iteration) == (1, 5) and failure:
            if failure == "exit":
                sys.exit(3)
            raise ZeroDivisionError("planted in rank one")

    checkpointer = mn.create_multi_node_checkpointer("job", comm)
    trainer.extend(fail)
    trainer.extend(checkpointer)
    checkpointer.maybe_load(trainer)
    start = trainer.updater.iteration
    with contextlib.suppress(SystemExit):  # One that is caught must not end the job.
        sys.exit(2)
    trainer.run(show_loop_exception_msg=False)

    unbroken = loop_checks.make_trainer(comm, folder, 8)
    unbroken.run()
    result = {"start": start, "same": loop_checks.weights(trainer) == loop_checks.weights(unbroken)}
    pathlib.Path(folder, f"result{comm.rank}").write_text(json.dumps(result))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
