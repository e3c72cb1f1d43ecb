"""The ctypes table against NVIDIA's headers and library. No GPU is needed."""

import importlib.util
import re
from pathlib import Path

import pytest

from dynchain.backends.cudnn import _engines, _library, libcudnn

LETTERS = {
    "int": "i",
    "int32_t": "i",
    "uint32_t": "u",
    "int64_t": "l",
    "size_t": "z",
    "unsigned long long": "q",
    "float": "f",
    "double": "d",
}


class Headers:
    def __init__(self, directory):
        text = "".join((directory / f"cudnn_{part}.h").read_text() for part in ("graph", "ops", "cnn", "adv"))
        self.text = re.sub(r"/\*.*?\*/|//[^\n]*|\bconst\b|CUDNN_DEPRECATED\w*", " ", text, flags=re.S)
        self.enums = set(re.findall(r"typedef enum \{[^}]*\} (\w+)", self.text))
        self.handles = {
            "cudaStream_t",
            "cudnnBackendDescriptor_t",
            *re.findall(r"typedef struct \w+ \*(\w+)", self.text),
        }

    def letter(self, declaration):
        kind = " ".join(declaration.split()[:-1])
        if "*" in declaration or "[" in declaration or kind in self.handles:
            return "p"
        return "i" if kind in self.enums else LETTERS[kind]

    def prototype(self, name):
        arguments = re.search(rf"cudnnStatus_t CUDNNWINAPI\s+cudnn{name}\((.*?)\);", self.text, re.S)[1]
        return "".join(map(self.letter, arguments.split(",")))

    def constant(self, name):
        return float(re.search(rf"(?:\b{name}\s*=|#define {name})\s*([\d.]+)", self.text)[1])

    def wrong_prototypes(self, table):
        return [name for name, letters in table.items() if letters.replace(" ", "") != self.prototype(name)]

    def wrong_constants(self, table):
        return [name for name, value in table.items() if name.startswith("CUDNN_") and value != self.constant(name)]


@pytest.fixture(scope="module")
def headers():
    nvidia = importlib.util.find_spec("nvidia")
    for root in nvidia.submodule_search_locations if nvidia else ():
        if (directory := Path(root, "cudnn", "include")).is_dir():
            return Headers(directory)
    pytest.skip("no cuDNN wheel is installed")


def test_prototypes(headers):
    assert headers.wrong_prototypes(_library.PROTOTYPES) == []


def test_constants(headers):
    assert headers.wrong_constants(vars(libcudnn)) == []


def test_backend_constants(headers):
    assert headers.wrong_constants({f"CUDNN_{name}": value for name, value in _engines.CONSTANTS.items()}) == []


def test_planted_faults_are_found(headers):
    assert headers.wrong_prototypes({"SetActivationDescriptor": "p ii f"}) == ["SetActivationDescriptor"]
    assert headers.wrong_constants({"CUDNN_FMA_MATH": 2}) == ["CUDNN_FMA_MATH"]


def test_library_exports_every_call(headers):
    pytest.importorskip("cuda.pathfinder")
    assert libcudnn.getVersion() // 10000 == 9
    assert all(callable(getattr(_library.calls, name)) for name in _library.PROTOTYPES)


def test_failure_names_the_call_and_status(headers):
    pytest.importorskip("cuda.pathfinder")
    from dynchain.backends.cudnn._tensors import Descriptor, integers

    with pytest.raises(libcudnn.CuDNNError, match="cudnnSetTensorNdDescriptor: CUDNN_STATUS_BAD_PARAM") as caught:
        _library.calls.SetTensorNdDescriptor(Descriptor("Tensor"), 0, 4, integers([0, 1, 1, 1]), integers([1] * 4))
    assert caught.value.status // 1000 == 2


def test_plans_never_share_a_variant_pack(headers):
    pytest.importorskip("cuda.pathfinder")
    first, second = (_engines.Node("EXECUTION_PLAN") for _ in range(2))  # Finalizing a plan takes a GPU.
    packs = [_engines._execution(plan, 0, 512, 1024, 2048)[1] for plan in (first, second, first)]
    assert packs[0] is packs[2] and packs[0] != packs[1]
