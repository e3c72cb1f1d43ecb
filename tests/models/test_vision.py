import importlib
import json
from pathlib import Path

import numpy
import pytest
from PIL import Image

import dynchain
import dynchain.links as L
from tests.models.cases import NETWORKS, image, run

CHAINER = json.loads((Path(__file__).parents[1] / "data" / "chainer_models.json").read_text())
MEANS = {"vgg": (103.939, 116.779, 123.68), "resnet": (103.063, 115.903, 123.152), "googlenet": (104, 117, 123)}
ON_CPU = [pytest.param(n, -1, marks=pytest.mark.slow) if n in NETWORKS[3:] else (n, -1) for n in NETWORKS]
ON_GPU = [pytest.param(NETWORKS[i], 0, marks=pytest.mark.gpu) for i in (0, 1, 5)]


@pytest.fixture(scope="module")
def googlenet():
    return L.GoogLeNet(None)


@pytest.mark.parametrize(("network", "device"), ON_CPU + ON_GPU, ids=str)
def test_a_seed_gives_chainers_weights_and_outputs(network, device):
    actual, expected = run(dynchain, *network, device), CHAINER[repr(network)]
    assert actual["keys"] == expected["keys"]
    assert list(actual["layers"]) == list(expected["layers"])
    for name, (shape, norm, projection) in expected["layers"].items():
        assert actual["layers"][name] == [shape, pytest.approx(norm, 1e-4), pytest.approx(projection, abs=1e-3)], name


@pytest.mark.parametrize("family", MEANS)
def test_prepare(family):
    prepare, rgb = importlib.import_module(f"dynchain.links.model.vision.{family}").prepare, image(5, 4, 3)
    mean = numpy.float32(MEANS[family])[:, None, None]
    for form in (rgb, rgb.transpose(2, 0, 1), rgb + 0.7, Image.fromarray(rgb).convert("RGBA")):
        numpy.testing.assert_array_equal(prepare(form, None), rgb.transpose(2, 0, 1)[::-1] - mean, strict=True)
    for grey in (rgb[..., 0], rgb[None, ..., 0]):
        numpy.testing.assert_array_equal(prepare(grey, None), rgb[..., 0] - mean)
    assert prepare(rgb).shape == (3, 224, 224)
    assert prepare(rgb, (7, 9)).shape == (3, 9, 7)


def test_predict_averages_ten_crops_in_test_mode(googlenet, mocker):
    def corner_pixels(x, layers):
        assert (layers, dynchain.config.train, dynchain.config.enable_backprop) == (["prob"], False, False)
        return {"prob": dynchain.Variable(x[:, :2, 0, 0] + numpy.float32([104, 117]))}

    forward = mocker.patch.object(L.GoogLeNet, "forward", side_effect=corner_pixels)
    rows, columns = numpy.indices((256, 256))
    images = [numpy.stack([rows, rows, columns], -1), numpy.zeros((30, 40))]
    numpy.testing.assert_allclose(googlenet.predict(images).array, [[127.5, 16], [0, 0]], 1e-6)
    assert (forward.call_args[0][0][:10, 0, 0, 0] + 104).tolist() == [0, 32, 0, 32, 16, 223, 255, 223, 255, 239]
    numpy.testing.assert_array_equal(googlenet.predict(images, oversample=False).array, [[16, 16], [0, 0]])


def test_only_what_is_asked_for_is_computed(googlenet, mocker):
    later = mocker.spy(googlenet.inc4b, "forward")
    outputs = googlenet.extract([image(9, 9, 3)], ["loss1_fc2", "pool1"])
    assert {name: y.shape for name, y in outputs.items()} == {"pool1": (1, 64, 56, 56), "loss1_fc2": (1, 1000)}
    assert not later.called
    with pytest.raises(ValueError, match="pool9"):
        googlenet(outputs["pool1"], ["pool9"])


def test_weights_come_from_a_file_or_the_cache(googlenet, tmp_path, mocker):
    mocker.patch("dynchain.dataset._download._root", str(tmp_path))
    path = tmp_path / "pfnet" / "chainer" / "models" / "bvlc_googlenet.npz"
    with pytest.raises(FileNotFoundError, match=path.name):
        L.GoogLeNet()
    path.parent.mkdir(parents=True)
    dynchain.serializers.save_npz(path, googlenet, compression=False)
    for model in (L.GoogLeNet(), L.GoogLeNet(path)):
        assert all((a.array == b.array).all() for a, b in zip(model.params(), googlenet.params(), strict=True))


def test_unknown_depth():
    with pytest.raises(ValueError, match="34"):
        dynchain.models.ResNetLayers(None, 34)
