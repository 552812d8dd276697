"""What the readers and writers of files share."""

import os
import stat
from typing import TypeAlias

PathLike: TypeAlias = str | os.PathLike[str]

LFS_START, LFS_POINTER = b"version https", "a Git LFS pointer; fetch the real file with `git lfs pull`"


def file_size(path: PathLike) -> int:
    """Call this before opening an untrusted path: a pipe would block, and a device need not end."""
    status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise ValueError(f"{os.path.basename(path)} is a folder, a pipe or a device, not a file")
    return status.st_size
