"""Replacing a file atomically, so that a failed or interrupted write leaves the old one intact."""

import errno
import os
import re
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tinynet._util.paths import PathLike

_NAME_CHARACTERS = 40  # of the target's name in the temporary one, which must not exceed the limit on names

# Windows refuses these names, or reads them as another: "a:b" is a hidden stream of "a", "a." is "a", and NUL a device.
_RESERVED_ON_WINDOWS = r'(?i)[<>:"|?*\x00-\x1f]|[. ]$|^(CON|PRN|AUX|NUL|COM[1-9]|LPT[1-9]) *(\.|$)'
_IN_USE_ON_WINDOWS = (5, 32)  # ERROR_ACCESS_DENIED and ERROR_SHARING_VIOLATION
_IN_USE_ATTEMPTS, _IN_USE_PAUSE_SECONDS = 50, 0.02  # Readers and virus scanners usually let go within this second.


class FileInUseError(PermissionError):
    """Windows replaces no file while a program has it open."""


def check_writable(path: PathLike) -> str:
    """The file that writing to `path` would replace (the target of a link), or an OSError that says why not."""
    name = os.fspath(path)
    names_folder = os.path.basename(name) in ("", os.curdir, os.pardir)
    if sys.platform == "win32" and not names_folder and re.search(_RESERVED_ON_WINDOWS, os.path.basename(name)):
        raise OSError(errno.EINVAL, "Windows allows no file of this name; choose another", name)
    target = os.path.realpath(os.path.expanduser(path))
    folder, exists = os.path.dirname(target), os.path.exists(target)
    if names_folder or os.path.isdir(target):
        raise IsADirectoryError(errno.EISDIR, "this is a folder; give the name of a file", name)
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist; create that first", name)
    if exists and not os.path.isfile(target):
        raise OSError(errno.EINVAL, "this is a device or a pipe; give the name of a file", name)
    if not os.access(folder, os.W_OK | os.X_OK) or (exists and not os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file or its folder is not writable", name)
    return target


def try_replace(source: str, target: str) -> bool:
    """Move `source` over `target` atomically. Return False, having changed nothing, if Windows has either in use."""
    try:
        os.replace(source, target)
    except PermissionError as error:
        if getattr(error, "winerror", None) not in _IN_USE_ON_WINDOWS:
            raise
        return False
    return True


def _replace_when_free(source: str, target: str, name: str) -> None:
    for _ in range(_IN_USE_ATTEMPTS):
        if try_replace(source, target):
            return
        time.sleep(_IN_USE_PAUSE_SECONDS)
    raise FileInUseError(errno.EACCES, "a program has this file open; close it there, or choose another name", name)


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, and its permissions, only if the block ends without an error."""
    target = check_writable(path)
    folder, name = os.path.split(target)
    temporary = os.path.join(folder, f".{name[:_NAME_CHARACTERS]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:  # unlike a file from `tempfile`, this one follows the umask
            with suppress(FileNotFoundError):
                os.chmod(temporary, stat.S_IMODE(os.stat(target).st_mode))
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace_when_free(temporary, target, os.fspath(path))
    except OSError as error:
        if error.errno is None or error.filename not in (None, temporary):
            raise
        # Name the user's path, not the temporary file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(FileNotFoundError):
            os.remove(temporary)
