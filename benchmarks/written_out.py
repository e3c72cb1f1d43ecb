"""What attention and norms cost in a compiled step, forward and backward, built in and written out."""

import functools
import sys

import dynchain
import dynchain.functions as F
from benchmarks.measuring import seconds_per_step

WARM_UP_CALLS = 12


def drawn(device, shape, dtype):
    return F.cast(dynchain.random.normal(shape, device=device), dtype).array


def attention(device, shape, causal=False, ratio=0.0):
    """The inputs, the built-in function and the one that is written out."""
    xp, (*_, length, size) = device.xp, shape
    bias = F.cast(xp.triu(xp.full((length, length), -1e9, "f"), 1), "bfloat16").array

    def written_out(q, k, v):
        scores = F.matmul(q, k, transb=True) / size**0.5
        return F.matmul(F.dropout(F.softmax(scores + bias if causal else scores, -1), ratio), v)

    built_in = functools.partial(F.scaled_dot_product_attention, dropout_ratio=ratio, causal=causal)
    return [drawn(device, shape, "bfloat16") for _ in "qkv"], built_in, written_out


def biased_attention(device, shape):
    def written_out(q, k, v, bias):
        return F.matmul(F.softmax(F.matmul(q, k, transb=True) / shape[3] ** 0.5 + bias, -1), v)

    shapes = shape, shape, shape, (*shape[1:3], shape[2])
    return [drawn(device, each, "bfloat16") for each in shapes], F.scaled_dot_product_attention, written_out


def instance_norm(device, shape):
    def written_out(x, gamma, beta):
        centred = x - F.mean(x, (2, 3), keepdims=True)
        variance = F.mean(centred * centred, (2, 3), keepdims=True)
        return centred * F.rsqrt(variance + 1e-5) * gamma[:, None, None] + beta[:, None, None]

    arrays = [drawn(device, each, "bfloat16") for each in (shape, shape[1:2], shape[1:2])]
    return arrays, F.instance_normalization, written_out


def batch_norm(device, shape, dtype):
    def written_out(x, gamma, beta):
        centred = x - F.mean(x, (0, 2, 3), keepdims=True)
        variance = F.mean(centred * centred, (0, 2, 3), keepdims=True)
        return centred * F.rsqrt(variance + 2e-5) * gamma[:, None, None] + beta[:, None, None]

    return [drawn(device, each, dtype) for each in (shape, shape[1:2], shape[1:2])], F.batch_normalization, written_out


CASES = {
    "attention, 32 x 12 x 512 x 64": lambda device: attention(device, (32, 12, 512, 64)),
    "the same, with dropout": lambda device: attention(device, (32, 12, 512, 64), ratio=0.1),
    "causal attention, 16 x 12 x 1024 x 64": lambda device: attention(device, (16, 12, 1024, 64), True),
    "causal attention, 4 x 16 x 2048 x 128": lambda device: attention(device, (4, 16, 2048, 128), True),
    "attention with a trained bias, 16 x 12 x 512 x 64": lambda device: biased_attention(device, (16, 12, 512, 64)),
    "instance norm, 8 x 32 x 256 x 256, bf16": lambda device: instance_norm(device, (8, 32, 256, 256)),
    "batch norm, 128 x 64 x 56 x 56, float32": lambda device: batch_norm(device, (128, 64, 56, 56), "float32"),
    "the same, bf16": lambda device: batch_norm(device, (128, 64, 56, 56), "bfloat16"),
}


def microseconds(device, arrays, function, use_cudnn):
    link, gy = dynchain.Link(), arrays[0].copy()
    inputs = list(map(dynchain.Parameter, arrays))
    with link.init_scope():
        for name, x in zip("abcd", inputs):
            setattr(link, name, x)

    @dynchain.compile(strict=True)
    def step():
        link.cleargrads()
        y = function(*inputs)
        y.grad = gy
        y.backward()
        return y.array

    with dynchain.using_config("use_cudnn", use_cudnn):
        for _ in range(WARM_UP_CALLS):
            step()
        return 1e6 * seconds_per_step(step, device.device.synchronize, 0.1)


def main(names):
    device = dynchain.get_device(0)
    print("| microseconds | built in, on cuDNN | built in | written out |\n|---|--:|--:|--:|")
    for label in [label for label in CASES if not names or any(name in label for name in names)]:
        arrays, built_in, written_out = CASES[label](device)
        ways = (built_in, "always"), (built_in, "auto"), (written_out, "auto")
        print(f"| {label} |", " | ".join(f"{microseconds(device, arrays, *way):.0f}" for way in ways), "|", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
