"""Export to ONNX."""

from dynchain.onnx._export import export
from dynchain.onnx._steps import ExportError

__all__ = ["ExportError", "export"]
