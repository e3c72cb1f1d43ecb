"""What each rank of the tests' jobs runs: `python -m tests.distributed.job NAME FOLDER [ARGUMENT]`."""

import contextlib
import json
import pathlib
import sys

import dynchain.distributed as mn
from tests.distributed import communication_checks, gpu_checks, loop_checks, training_checks
from tests.distributed.launch import checks_in, run_checks

CPU_CHECKS = checks_in(communication_checks, training_checks, loop_checks)
GPU_CHECKS = checks_in(gpu_checks)


def cpu(folder):
    run_checks(mn.create_communicator("naive"), CPU_CHECKS, folder)


def gpu(folder, name):
    run_checks(mn.create_communicator(name), GPU_CHECKS, folder)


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
