"""Connection links and `utils.conv`, run alike under dynchain and under real Chainer 7.8.1. To record the latter:

oracle/bin/python -m tests.oracle.connection_links
"""

import json
import sys
from pathlib import Path

import numpy

DATA = Path(__file__).parents[1] / "data" / "connection_links.json"
IMAGE, LINE, VOLUME = (2, 4, 6, 7), (2, 4, 7), (1, 4, 3, 4, 5)
IDS = numpy.array([[0, 3], [1, 3]], "int32")


def steps(*shape):
    return numpy.linspace(-1, 1, numpy.prod(shape), dtype="float32").reshape(shape)


# Name: (how to make the link from the module of links, its inputs or their shapes).
LINKS = {
    "Convolution2D": (lambda L: L.Convolution2D(4, 6, (3, 2), 2, 1, dilate=(1, 2), groups=2), IMAGE),
    "Convolution2D lazy": (lambda L: L.Convolution2D(5, 3, nobias=True), IMAGE),
    "Convolution2D.from_params": (lambda L: L.Convolution2D.from_params(steps(6, 2, 3, 3), steps(6), groups=2), IMAGE),
    "ConvolutionND": (lambda L: L.ConvolutionND(2, 3, 2, stride=2, cover_all=True, initial_bias=1), IMAGE),
    "ConvolutionND.from_params": (lambda L: L.ConvolutionND.from_params(steps(2, 4, 3), steps(2), 2, dilate=2), LINE),
    "Convolution1D": (lambda L: L.Convolution1D(None, 2, 3, 2, 1, groups=2), LINE),
    "Convolution3D": (lambda L: L.Convolution3D(4, 2, 2, pad=(1, 0, 0), dilate=2), VOLUME),
    "DilatedConvolution2D": (lambda L: L.DilatedConvolution2D(3, 2, dilate=2), IMAGE),
    "DepthwiseConvolution2D": (lambda L: L.DepthwiseConvolution2D(None, 2, 3, 2, 1, initial_bias=steps(8)), IMAGE),
    "Deconvolution2D": (lambda L: L.Deconvolution2D(4, 6, 3, 2, 1, outsize=(12, 13), groups=2), IMAGE),
    "Deconvolution2D lazy": (lambda L: L.Deconvolution2D(3, 2, dilate=2), IMAGE),
    "DeconvolutionND": (lambda L: L.DeconvolutionND(2, 3, 2, stride=2), IMAGE),
    "Deconvolution1D": (lambda L: L.Deconvolution1D(4, 2, 3, 2, outsize=(16,), groups=2), LINE),
    "Deconvolution3D": (lambda L: L.Deconvolution3D(None, 2, 2, nobias=True), VOLUME),
    "LocalConvolution2D": (lambda L: L.LocalConvolution2D(4, 2, (6, 7), 3, initial_bias=1), IMAGE),
    "LocalConvolution2D lazy": (lambda L: L.LocalConvolution2D(None, 2, ksize=3, nobias=True), IMAGE),
    "MLPConvolution2D": (lambda L: L.MLPConvolution2D(4, (3, 5, 2), 3, 2, 1, bias_init=0.1), IMAGE),
    "MLPConvolution2D lazy": (lambda L: L.MLPConvolution2D((3, 2), 3), IMAGE),
    "DeformableConvolution2D": (
        lambda L: L.DeformableConvolution2D(4, 2, 3, 2, 1, deform_initialW=steps(2, 4, 3, 3)),
        IMAGE,
    ),
    "DeformableConvolution2D lazy": (lambda L: L.DeformableConvolution2D(None, 2, 2), IMAGE),
    "EmbedID": (lambda L: L.EmbedID(4, 3, ignore_label=1), IDS),
    "EmbedID.from_params": (lambda L: L.EmbedID.from_params(steps(4, 2)), IDS),
    "Bias": (lambda L: L.Bias(2, (6,)), IMAGE),
    "Bias as input": (lambda L: L.Bias(), IMAGE, (4, 6)),
    "Scale": (lambda L: L.Scale(1, (4,), True), IMAGE),
    "Scale as input": (lambda L: L.Scale(bias_term=True, bias_shape=(4, 6)), IMAGE, (4,)),
    "Bilinear": (lambda L: L.Bilinear(28, 3, 2), LINE, (2, 3)),
    "Bilinear with initializers": (lambda L: L.Bilinear(2, 3, 4, initial_bias=(1, steps(3, 4), 2)), (5, 2), (5, 3)),
    "Bilinear nobias": (lambda L: L.Bilinear(2, 3, 4, True), (5, 2), (5, 3)),
    "Highway": (lambda L: L.Highway(5), (3, 5)),
    "Parameter": (lambda L: L.Parameter(steps(2, 3)),),
    "Inception": (lambda L: L.Inception(4, 2, 3, 4, 2, 3, 2, bias_init=0.1), IMAGE),
    "InceptionBN": (lambda L: L.InceptionBN(4, 2, 3, 4, 2, 3, "avg", 2), IMAGE),
    "InceptionBN strided": (lambda L: L.InceptionBN(4, 0, 3, 4, 2, 3, "max", stride=2), IMAGE),
}

ARRAY_FUNCTIONS = {
    "im2col": lambda utils: utils.conv.im2col(steps(*IMAGE), 3, 2, 2, 1, 1, 0, dx=2),
    "im2col_cpu": lambda utils: utils.conv.im2col_cpu(steps(*IMAGE), 3, 2, 2, 2, 1, 0, pval=-7, cover_all=True),
    "col2im_cpu": lambda utils: utils.conv.col2im_cpu(steps(2, 3, 3, 2, 3, 4), 2, 1, 1, 0, 6, 5),
    "im2col_nd_cpu": lambda utils: utils.conv_nd.im2col_nd_cpu(steps(*LINE), (3,), (2,), (2,), pval=5, dilate=2),
    "col2im_nd": lambda utils: utils.conv_nd.col2im_nd(steps(2, 3, 3, 4), (2,), (1,), (7,)),
    "as_tuple": lambda utils: numpy.array(utils.conv_nd.as_tuple(3, 2)),
}


def run_link(framework, name):
    """Digests of a seeded link's parameters, its output, and all gradients."""
    from tests.records.kit import digest, directions, generator

    make, *inputs = LINKS[name]
    rng = generator(name)
    xs = [x if x is IDS else framework.Variable(rng.uniform(-1, 1, x).astype("float32")) for x in inputs]
    numpy.random.seed(0)
    link = make(framework.links)
    link.cleargrads()
    y = link(*xs)
    y.grad = directions([y], "gy")[0].astype(y.dtype)
    y.backward()
    variables = {**dict(link.namedparams()), **{f"x{i}": x for i, x in enumerate(xs) if x is not IDS}}
    return {"y": digest(y.array), **{key: digest(x.array) + digest(x.grad)[2:] for key, x in variables.items()}}


if __name__ == "__main__":
    import chainer
    import chainer.utils.conv_nd

    sys.modules["dynchain"] = chainer
    from tests.records import kit

    results = {name: run_link(chainer, name) for name in LINKS}
    results.update({name: kit.digest(function(chainer.utils)) for name, function in ARRAY_FUNCTIONS.items()})
    lines = [f'"{name}": {json.dumps(result, separators=(",", ":"))}' for name, result in results.items()]
    DATA.write_text("{\n" + ",\n".join(lines) + "\n}\n")
