"""Capturing layers as programs: to run them faster, and to load them without their classes."""

from trainref.jit.saving import load, save
from trainref.jit.static_function import to_static
from trainref.jit.translated_layer import TranslatedLayer
from trainref.tensor.capturing import CaptureError

__all__ = ["CaptureError", "TranslatedLayer", "load", "save", "to_static"]
