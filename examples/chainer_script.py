"""A Trainer script for Chainer 7, which knows nothing of dynchain: `dynchain run examples/chainer_script.py`."""

import argparse
import gzip
import os

import chainer
import chainer.functions as F
import chainer.links as L
import numpy as np
from chainer import training
from chainer.training import extensions


class Block(chainer.Chain):
    def __init__(self, channels):
        super().__init__()
        with self.init_scope():
            self.conv = L.Convolution2D(None, channels, 3, pad=1, nobias=True)
            self.bn = L.BatchNormalization(channels)

    def __call__(self, x):
        return F.max_pooling_2d(F.relu(self.bn(self.conv(x))), 2)


class Net(chainer.Chain):
    def __init__(self, width):
        super().__init__()
        with self.init_scope():
            self.block1 = Block(width)
            self.block2 = Block(2 * width)
            self.fc1 = L.Linear(None, 8 * width)
            self.fc2 = L.Linear(None, 10)

    def __call__(self, x):
        h = self.block2(self.block1(x))
        return self.fc2(F.dropout(F.relu(self.fc1(h)), 0.25))


def read(folder, split):
    def content(kind, header):
        with gzip.open(os.path.join(folder, f"{split}-{kind}-ubyte.gz")) as file:
            return np.frombuffer(file.read(), np.uint8, offset=header)

    images = content("images-idx3", 16).reshape(-1, 1, 28, 28).astype(np.float32) / 255
    return chainer.datasets.TupleDataset(images, content("labels-idx1", 8).astype(np.int32))


def stripes(count):
    """Noise, with a brighter row whose position is the label."""
    labels = np.random.randint(10, size=count).astype(np.int32)
    images = np.random.rand(count, 1, 28, 28).astype(np.float32)
    images[np.arange(count), 0, 2 * labels + 4] += 1
    return chainer.datasets.TupleDataset(images, labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", "-g", type=int, default=-1, help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--data", metavar="DIR", help="Fashion-MNIST's gzipped idx files (default: synthetic data)")
    parser.add_argument("--epoch", "-e", type=int, default=3)
    parser.add_argument("--batchsize", "-b", type=int, default=100)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--out", "-o", default="result/chainer_script")
    args = parser.parse_args()

    np.random.seed(0)
    train, test = (read(args.data, "train"), read(args.data, "t10k")) if args.data else (stripes(1000), stripes(200))
    model = L.Classifier(Net(args.width))
    if args.gpu >= 0:
        chainer.cuda.get_device_from_id(args.gpu).use()
        model.to_gpu()
    optimizer = chainer.optimizers.MomentumSGD(lr=0.02)
    optimizer.setup(model)
    optimizer.add_hook(chainer.optimizer.WeightDecay(5e-4))

    train_iter = chainer.iterators.SerialIterator(train, args.batchsize)
    test_iter = chainer.iterators.SerialIterator(test, 500, repeat=False, shuffle=False)
    updater = training.updaters.StandardUpdater(train_iter, optimizer, device=args.gpu)
    trainer = training.Trainer(updater, (args.epoch, "epoch"), out=args.out)
    trainer.extend(extensions.Evaluator(test_iter, model, device=args.gpu))
    trainer.extend(extensions.ExponentialShift("lr", 0.5), trigger=(1, "epoch"))
    trainer.extend(extensions.LogReport())
    trainer.extend(extensions.PrintReport(["epoch", "main/loss", "validation/main/accuracy", "elapsed_time"]))
    trainer.extend(extensions.snapshot_object(model, "model.npz"), trigger=(args.epoch, "epoch"))
    trainer.run()


if __name__ == "__main__":
    main()
