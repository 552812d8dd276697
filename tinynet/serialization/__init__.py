"""Model files: one safetensors file with the graph in its metadata. docs/files.md specifies the format."""

from tinynet.serialization.model_file import ModelFile, check_savable, save_model

__all__ = ["ModelFile", "check_savable", "save_model"]
