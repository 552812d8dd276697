"""Reading untrusted model files: limits on their size, and errors that say where the fault lies."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from tinynet._util.paths import PathLike, file_size
from tinynet.serialization.limits import limited_constants

MAX_FILE_BYTES = 2**31 - 1  # of one file, which is also the most that a protocol buffer holds
MAX_NODES = 10_000


class SamplesMixed(ValueError):
    """The file does something along its batch axis that is not the same as treating each sample alone."""

    def __init__(self, what: str = "it works along the batch axis") -> None:
        super().__init__(
            f"{what}. If the model has no batch axis, pass batch_axis=False; if that is another axis, pass its number; "
            "to run the file on each sample alone, pass per_sample=True"
        )


def read_file(path: PathLike, limit: int = MAX_FILE_BYTES) -> bytes:
    """Read a whole file, unless it has more than `limit` bytes."""
    if not 0 <= (size := file_size(path)) <= limit:
        raise ValueError(f"{os.path.basename(path)} has {size:,} bytes, over the limit of {limit:,}")
    with open(path, "rb") as file:
        return file.read(size)


def check_supported(kinds: Sequence[str], known: Callable[[str], bool], what: str) -> None:
    """Refuse a graph with too many nodes, or list all the node types in it that have no import rule."""
    if len(kinds) > MAX_NODES:
        raise ValueError(f"it has {len(kinds):,} nodes, over the limit of {MAX_NODES:,}")
    if unknown := sorted({repr(kind[:60]) for kind in kinds if not known(kind)}):
        raise ValueError(f"tinynet does not support these {what}: {', '.join(unknown)}")


@contextmanager
def errors_located(where: str) -> Iterator[None]:
    """Turn any error that malformed content causes inside the block into a ValueError that starts with `where`."""
    try:
        with np.errstate(all="ignore"):
            yield
    except SamplesMixed as error:
        error.args = (f"{where}: {error}",)
        raise error from None
    except ValueError as error:
        raise ValueError(f"{where}: {str(error)[:4000]}") from None
    except (TypeError, LookupError, AttributeError, ArithmeticError) as error:
        raise ValueError(f"{where}: it is inconsistent ({type(error).__name__}: {str(error)[:300]})") from None


@contextmanager
def loading(path: PathLike) -> Iterator[None]:
    """Wrap a whole import: errors name the file, and the constants that ops allocate are limited."""
    with errors_located(f"cannot load {os.fspath(path)}"), limited_constants():
        yield
