"""Replacing a file atomically, so that a failed or interrupted write leaves the old one intact."""

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tinynet._util.paths import PathLike

_NAME_CHARACTERS = 40  # of the target's name in the temporary one, which must not exceed the limit on names


def check_writable(path: PathLike) -> str:
    """The file that writing to `path` would replace (the target of a link), or an OSError that says why not."""
    name, target = os.fspath(path), os.path.realpath(os.path.expanduser(path))
    folder, exists = os.path.dirname(target), os.path.exists(target)
    if os.path.isdir(target) or name.endswith(os.sep):
        raise IsADirectoryError(errno.EISDIR, "this is a folder; give the name of a file", name)
    if not os.path.isdir(folder):
        raise FileNotFoundError(errno.ENOENT, "its folder does not exist; create that first", name)
    if exists and not os.path.isfile(target):
        raise OSError(errno.EINVAL, "this is a device or a pipe; give the name of a file", name)
    if not os.access(folder, os.W_OK | os.X_OK) or (exists and not os.access(target, os.W_OK)):
        raise PermissionError(errno.EACCES, "the file or its folder is not writable", name)
    return target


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
        os.replace(temporary, target)
    except OSError as error:
        if error.errno is None or error.filename not in (None, temporary):
            raise
        # Name the user's path, not the temporary file.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        with suppress(FileNotFoundError):
            os.remove(temporary)
