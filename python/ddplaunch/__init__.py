"""Exports a PyTorch model, so that ddplaunch can train it from C++."""

from ddplaunch._errors import ExportError
from ddplaunch._export import export

__all__ = ["ExportError", "export"]
