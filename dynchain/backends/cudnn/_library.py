"""Finding cuDNN, and the C prototypes of the calls that dynchain makes."""

import contextlib
import ctypes
import functools
from pathlib import Path
from typing import Any

C_TYPES: dict[str, Any] = {
    "p": ctypes.c_void_p,
    "i": ctypes.c_int,
    "u": ctypes.c_uint,
    "l": ctypes.c_int64,
    "z": ctypes.c_size_t,
    "q": ctypes.c_ulonglong,
    "f": ctypes.c_float,
    "d": ctypes.c_double,
}
DESCRIPTOR_KINDS = ("Tensor", "Filter", "Convolution", "Pooling", "Activation", "Dropout", "RNN", "RNNData")

# The arguments of each function that returns a status, one letter of C_TYPES each. Spaces only group them.
PROTOTYPES = {
    **{f"{verb}{kind}Descriptor": "p" for verb in ("Create", "Destroy") for kind in DESCRIPTOR_KINDS},
    "Create": "p",
    "SetStream": "pp",
    "BackendCreateDescriptor": "i p",
    "BackendDestroyDescriptor": "p",
    "BackendSetAttribute": "p ii l p",
    "BackendGetAttribute": "p ii l pp",
    "BackendFinalize": "p",
    "BackendExecute": "ppp",
    "SetTensorNdDescriptor": "p ii pp",
    "SetFilterNdDescriptor": "p iii p",
    "SetConvolutionNdDescriptor": "p i ppp ii",
    "SetConvolutionGroupCount": "p i",
    "SetConvolutionMathType": "p i",
    "GetConvolutionForwardWorkspaceSize": "p pppp i p",
    "GetConvolutionBackwardDataWorkspaceSize": "p pppp i p",
    "GetConvolutionBackwardFilterWorkspaceSize": "p pppp i p",
    "ConvolutionForward": "p p pp pp pi pz p pp",
    "ConvolutionBackwardData": "p p pp pp pi pz p pp",
    "ConvolutionBackwardFilter": "p p pp pp pi pz p pp",
    "SetPoolingNdDescriptor": "p iii ppp",
    "PoolingForward": "pp p pp p pp",
    "PoolingBackward": "pp p pp pp pp p pp",
    "SoftmaxForward": "p ii p pp p pp",
    "SoftmaxBackward": "p ii p pp pp p pp",
    "SetActivationDescriptor": "p ii d",
    "ActivationForward": "pp p pp p pp",
    "ActivationBackward": "pp p pp pp pp p pp",
    "GetBatchNormalizationForwardTrainingExWorkspaceSize": "p ii pppp p p",
    "GetBatchNormalizationBackwardExWorkspaceSize": "p ii pppppp p p",
    "GetBatchNormalizationTrainingExReserveSpaceSize": "p ii pp p",
    "BatchNormalizationForwardTrainingEx": "p ii pp pp pp pp ppp d pp d pp p pz pz",
    "BatchNormalizationBackwardEx": "p ii pppp pp pp pp pp pp ppppp d pp p pz pz",
    "BatchNormalizationForwardInference": "p i pp pp pp ppppp d",
    "DropoutGetStatesSize": "pp",
    "DropoutGetReserveSpaceSize": "pp",
    "SetDropoutDescriptor": "pp f pz q",
    "RestoreDropoutDescriptor": "pp f pz q",
    "DropoutForward": "pp pp pp pz",
    "DropoutBackward": "pp pp pp pz",
    "SetRNNDescriptor_v8": "p iiiii iii iiii p u",
    "SetRNNDataDescriptor": "p ii iii pp",
    "GetRNNWeightSpaceSize": "pp p",
    "GetRNNWeightParams": "pp i zp i pp pp",
    "GetRNNTempSpaceSizes": "pp i p pp",
    "RNNForward": "pp i p pp pp ppp ppp zp zp zp",
    "RNNBackwardData_v8": "pp p ppp pp pppp pppp zp zp zp",
    "RNNBackwardWeights_v8": "pp i p pp pp pp zp zp zp",
}


class CuDNNError(RuntimeError):
    """A cuDNN call failed. `status` is its cudnnStatus_t."""

    def __init__(self, status: int, message: str = "") -> None:
        super().__init__(status, message)
        self.status = status

    def __str__(self) -> str:
        return self.args[1] or f"cuDNN status {self.status}"


@functools.cache
def shared_library() -> ctypes.CDLL:
    """The cuDNN that the process has already loaded, or else the installed one."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    # cuDNN opens these by bare name on first need, which finds a wheel's copy only if that is already loaded.
    for dependency in ("cublasLt", "nvrtc"):
        with contextlib.suppress(RuntimeError):
            load_nvidia_dynamic_lib(dependency)
    try:
        path = load_nvidia_dynamic_lib("cudnn").abs_path
    except (RuntimeError, ValueError, KeyError):  # Early cuda-pathfinder releases do not know cuDNN.
        if (path := _path_in_wheel()) is None:
            raise
    for part in ("graph", "ops", "cnn", "adv"):  # cuDNN would end the process when it first missed one.
        if not (file := Path(path).with_name(Path(path).name.replace("cudnn", f"cudnn_{part}"))).exists():
            raise FileNotFoundError(f"{file} is missing")
    library = ctypes.CDLL(path)
    library.cudnnGetVersion.restype = ctypes.c_size_t
    library.cudnnGetErrorString.restype = ctypes.c_char_p
    return library


def _path_in_wheel() -> str | None:
    import importlib.metadata  # It takes a twentieth of the package's import, and most programs never get here.

    for wheel in ("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            for file in importlib.metadata.files(wheel) or ():
                if file.name in ("libcudnn.so.9", "cudnn64_9.dll"):
                    return str(file.locate())
    return None


class _Outcomes(dict[int, None]):
    """What each status of one function means. Looking up success runs no Python code, as an `errcheck` would."""

    def __init__(self, function: str) -> None:
        self[0], self._function = None, function

    def __missing__(self, status: int) -> None:
        library = shared_library()
        detail = ctypes.create_string_buffer(2048)
        library.cudnnGetLastErrorString(detail, ctypes.c_size_t(len(detail)))
        name = library.cudnnGetErrorString(status).decode()
        raise CuDNNError(status, f"{self._function}: {name} {detail.value.decode(errors='replace')}".strip())


class _Calls:
    """`calls.Name(...)` is `cudnnName(...)`, bound on first use, and raises a CuDNNError on failure."""

    def __getattr__(self, name: str) -> Any:
        if name not in PROTOTYPES:
            raise AttributeError(name)
        function: Any = shared_library()[f"cudnn{name}"]
        function.argtypes = [C_TYPES[letter] for letter in PROTOTYPES[name].replace(" ", "")]
        function.restype = _Outcomes(function.__name__).__getitem__
        setattr(self, name, function)
        return function


calls = _Calls()
