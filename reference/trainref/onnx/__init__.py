"""Writing a layer as an ONNX model, for runtimes that have no Python."""

from trainref.onnx.exporting import export
from trainref.onnx.graph import ExportError

__all__ = ["ExportError", "export"]
