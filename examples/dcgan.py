"""Generate Fashion-MNIST images with a DCGAN. Its critic's gradient penalty takes a gradient of a gradient."""

import argparse
from pathlib import Path

import numpy
from PIL import Image

import dynchain
import dynchain.functions as F
import dynchain.links as L
from dynchain.dataset import concat_examples

NOISE_SIZE = 64
INITIAL = dynchain.initializers.Normal(0.02)


class Generator(dynchain.Chain):
    def __init__(self, width):
        super().__init__()
        with self.init_scope():
            self.project = L.Linear(NOISE_SIZE, 2 * width * 7 * 7, initialW=INITIAL)
            self.norm1 = L.BatchNormalization(2 * width)
            self.up1 = L.Deconvolution2D(2 * width, width, 4, stride=2, pad=1, initialW=INITIAL)
            self.norm2 = L.BatchNormalization(width)
            self.up2 = L.Deconvolution2D(width, 1, 4, stride=2, pad=1, initialW=INITIAL)

    def forward(self, z):
        h = F.relu(self.norm1(self.project(z).reshape(len(z), -1, 7, 7)))
        return F.sigmoid(self.up2(F.relu(self.norm2(self.up1(h)))))

    def sample(self, count):
        return self(self.xp.random.standard_normal((count, NOISE_SIZE)).astype("float32"))


def make_critic(width):
    """It has no batch normalization, since the penalty is on each image's own gradient."""
    return dynchain.Sequential(
        L.Convolution2D(1, width, 4, stride=2, pad=1),
        F.leaky_relu,
        L.Convolution2D(width, 2 * width, 4, stride=2, pad=1),
        F.leaky_relu,
        L.Linear(None, 1),
    )


def gradient_penalty(critic, real, fake):
    """How far the critic's slope is from 1, at random points between real and generated images."""
    share = critic.xp.random.rand(len(real), 1, 1, 1).astype(real.dtype)
    x = dynchain.Variable(share * real + (1 - share) * fake)
    (slope,) = dynchain.grad([critic(x)], [x], enable_double_backprop=True)
    return F.mean((F.sqrt(F.batch_l2_norm_squared(slope) + 1e-12) - 1) ** 2)


def descend(optimizer, loss):
    optimizer.target.cleargrads()
    loss.backward()
    optimizer.update()


def save_samples(generator, path):
    with dynchain.using_config("train", False), dynchain.no_backprop_mode():
        images = dynchain.cuda.to_cpu(generator.sample(64).array)
    sheet = images.reshape(8, 8, 28, 28).transpose(0, 2, 1, 3).reshape(8 * 28, 8 * 28)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray((255 * sheet).astype(numpy.uint8)).save(path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="-1", help="a GPU's number, or -1 for the CPU")
    parser.add_argument("--steps", type=int, default=1500)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--width", type=int, default=16)
    parser.add_argument("--out", type=Path, default="result/dcgan.png")
    args = parser.parse_args(argv)
    dynchain.seed(0)
    device = dynchain.get_device(args.device)
    device.use()

    images, _ = dynchain.datasets.get_fashion_mnist(withlabel=False, ndim=3)
    batches = dynchain.iterators.SerialIterator(images, args.batch_size)
    generator, critic = Generator(args.width).to_device(device), make_critic(args.width).to_device(device)
    for_generator = dynchain.optimizers.Adam(1e-3, beta1=0.0, beta2=0.9).setup(generator)
    for_critic = dynchain.optimizers.Adam(2e-3, beta1=0.0, beta2=0.9).setup(critic)

    for step in range(1, args.steps + 1):
        real = concat_examples(batches.next(), device)
        fake = generator.sample(len(real))
        distance = F.mean(critic(real)) - F.mean(critic(fake.array))
        penalty = gradient_penalty(critic, real, fake.array)
        descend(for_critic, 10 * penalty - distance)
        descend(for_generator, -F.mean(critic(fake)))
        if step % 500 == 0 or step == args.steps:
            print(f"step {step}: distance {distance.item():.3f}, penalty {penalty.item():.4f}", flush=True)
            save_samples(generator, args.out)
    return distance.item(), penalty.item()


if __name__ == "__main__":
    main()
