"""Checks on the paths that users give to the readers and writers of files."""

import os
import stat
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

# A checkout without Git LFS holds short pointer files in place of large ones. This is how they start, and what to say.
LFS_START = b"version https"
LFS_POINTER = "a Git LFS pointer; fetch the real file with `git lfs pull`"
_LONGEST_PATH = 4096  # PATH_MAX on Linux, and more than on macOS


def file_size(path: PathLike) -> int:
    """The size of a regular file. Call it before opening a user's path: a pipe would block, and a device never end."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{os.path.basename(path)} is a folder, a pipe or a device, not a file")
    return status.st_size


def checked_path(path: object) -> str:
    """A user's path as text, with ~ expanded. A file's contents are refused, as later errors would quote them all."""
    if not isinstance(path, str | os.PathLike) or not isinstance(text := os.fspath(path), str):
        raise TypeError(
            f"expected the path of a file as text or a Path, not {type(path).__name__}; "
            "if you have the file's contents, write them to a file first"
        )
    if len(text) > _LONGEST_PATH:
        raise ValueError(
            f"expected the path of a file, not a text of {len(text):,} characters that starts {text[:40]!r}"
        )
    return os.path.expanduser(text)
