"""Trained models, in the form that an inference server loads."""

from gradwire.export.errors import ExportError
from gradwire.export.exporter import triton

__all__ = ["ExportError", "triton"]
