"""Train a convolutional network on Fashion-MNIST with the Trainer. Run it again, and it resumes from its snapshot."""

import argparse

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain import iterators, optimizers, training
from dynchain.training import extensions


class ConvNet(dynchain.Chain):
    def __init__(self, width):
        super().__init__()
        with self.init_scope():
            self.conv1 = L.Convolution2D(1, width, 3, pad=1, nobias=True)
            self.norm1 = L.BatchNormalization(width)
            self.conv2 = L.Convolution2D(width, 2 * width, 3, pad=1, nobias=True)
            self.norm2 = L.BatchNormalization(2 * width)
            self.hidden = L.Linear(None, 8 * width)
            self.scores = L.Linear(None, 10)

    def forward(self, x):
        h = F.max_pooling_2d(F.relu(self.norm1(self.conv1(x))), 2)
        h = F.max_pooling_2d(F.relu(self.norm2(self.conv2(h))), 2)
        return self.scores(F.dropout(F.relu(self.hidden(h)), 0.25))


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="-1", help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--batch-size", type=int, default=128)
    parser.add_argument("--width", type=int, default=32)
    parser.add_argument("--out", default="result/image_classifier")
    args = parser.parse_args(argv)
    dynchain.seed(0)
    device = dynchain.get_device(args.device)
    device.use()

    train, test = dynchain.datasets.get_fashion_mnist(ndim=3)
    model = L.Classifier(ConvNet(args.width)).to_device(device)
    print(dynchain.inspection.summary(model.predictor, device.send(train[0][0][None])))
    optimizer = optimizers.Adam(2e-3).setup(model)

    batches = iterators.SerialIterator(train, args.batch_size)
    test_batches = iterators.SerialIterator(test, 500, repeat=False, shuffle=False)
    updater = training.StandardUpdater(batches, optimizer, device=device)
    trainer = training.Trainer(updater, (args.epochs, "epoch"), out=args.out)
    trainer.extend(extensions.Evaluator(test_batches, model, device=device))
    trainer.extend(extensions.ExponentialShift("alpha", 0.5), trigger=(1, "epoch"))
    trainer.extend(log := extensions.LogReport())
    trainer.extend(extensions.PrintReport(["epoch", "main/loss", "validation/main/accuracy", "elapsed_time"]))
    trainer.extend(extensions.ProgressBar())
    trainer.extend(extensions.snapshot(n_retains=1, autoload=True))
    trainer.run()
    return log.log


if __name__ == "__main__":
    main()
