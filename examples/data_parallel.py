"""Fashion-MNIST on several processes, each with its own share of every batch.

    mpiexec -n 4 python examples/data_parallel.py --gpu

Started again with the same --out, it goes on from the last epoch that all ranks finished.
"""

import argparse

import dynchain
import dynchain.distributed as mn
import dynchain.functions as F
import dynchain.links as L
from dynchain.training import StandardUpdater, Trainer, extensions


class ConvNet(dynchain.Chain):
    def __init__(self, comm):
        super().__init__()
        with self.init_scope():
            self.conv1 = L.Convolution2D(1, 16, 3, pad=1, nobias=True)
            self.norm1 = mn.links.MultiNodeBatchNormalization(16, comm)
            self.conv2 = L.Convolution2D(16, 32, 3, pad=1, nobias=True)
            self.norm2 = mn.links.MultiNodeBatchNormalization(32, comm)
            self.hidden = L.Linear(32 * 7 * 7, 128)
            self.out = L.Linear(128, 10)

    def forward(self, x):
        h = F.relu(self.norm1(F.max_pooling_2d(self.conv1(x), 2)))
        h = F.relu(self.norm2(F.max_pooling_2d(self.conv2(h), 2)))
        return self.out(F.relu(self.hidden(h)))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--gpu", action="store_true", help="use one GPU for each rank")
    parser.add_argument("--communicator", default="pure_nccl", help="'naive' lets ranks share a GPU")
    parser.add_argument("--compile", action="store_true", help="replay the step as a CUDA graph")
    parser.add_argument("--batchsize", type=int, default=64, help="examples for each rank")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--limit", type=int, help="use only this many examples of each set")
    parser.add_argument("--out", default="result")
    args = parser.parse_args()

    comm = mn.create_communicator(args.communicator)
    device = dynchain.get_device(-1)
    if args.gpu:
        dynchain.cuda.check_cuda_available()
        device = dynchain.get_device(comm.intra_rank % dynchain.cuda.cupy.cuda.runtime.getDeviceCount())
    device.use()
    dynchain.seed(comm.rank)

    train = test = None
    if comm.rank == 0:
        train, test = (each[: args.limit] for each in dynchain.datasets.get_fashion_mnist(ndim=3))
    train = mn.scatter_dataset(train, comm, shuffle=True, seed=0)
    test = mn.scatter_dataset(test, comm, force_equal_length=False)

    model = L.Classifier(ConvNet(comm)).to_device(device)
    optimizer = mn.create_multi_node_optimizer(dynchain.optimizers.Adam(), comm).setup(model)
    batches = dynchain.iterators.SerialIterator(train, args.batchsize)
    updater = StandardUpdater(batches, optimizer, device=device, compile=args.compile)
    trainer = Trainer(updater, (args.epochs, "epoch"), args.out)

    # Extensions that communicate go on every rank, and those that print on one.
    test_batches = dynchain.iterators.SerialIterator(test, 100, repeat=False, shuffle=False)
    trainer.extend(mn.create_multi_node_evaluator(extensions.Evaluator(test_batches, model, device=device), comm))
    checkpointer = mn.create_multi_node_checkpointer("fashion", comm, cp_interval=2, gc_interval=0)
    trainer.extend(checkpointer, trigger=(1, "epoch"))
    if comm.rank == 0:
        trainer.extend(extensions.LogReport())
        trainer.extend(extensions.PrintReport(["epoch", "main/loss", "validation/main/accuracy", "elapsed_time"]))
    checkpointer.maybe_load(trainer)
    trainer.run()


if __name__ == "__main__":
    main()
