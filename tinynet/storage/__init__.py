"""Model files: one safetensors file with the graph in its metadata. docs/files.md specifies the format."""

from tinynet.storage.atomic import atomic_write, check_writable
from tinynet.storage.model_file import ModelFile, check_savable, save_model

__all__ = ["ModelFile", "atomic_write", "check_savable", "check_writable", "save_model"]
