"""Downloading a data set's files once, and checking them by SHA-256."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path

from tinynet._util.atomic_write import atomic_write
from tinynet._util.user_cache import user_cache_folder

_TIMEOUT_SECONDS = 30  # of silence from the server
_MAX_FILE_BYTES = 2**26  # Reading stops here, so a server that never stops sending fails the checksum.


def download(url: str, checksums: Mapping[str, str], data_set: str) -> Path:
    """Fetch from below `url` the files that the data set's folder lacks or has damaged, and return that folder."""
    folder = Path(os.environ.get("TINYNET_DATA_DIR") or user_cache_folder(), data_set).expanduser().absolute()
    for name, checksum in checksums.items():
        path = folder / name
        if not path.is_file() or _sha256(path.read_bytes()) != checksum:
            _fetch(url + name, path, checksum)
    return folder


def _sha256(content: bytes) -> str:
    import hashlib

    return hashlib.sha256(content).hexdigest()


def _fetch(url: str, path: Path, checksum: str) -> None:
    from http.client import HTTPException
    from urllib.request import urlopen

    print(f"Downloading {url} to {path.parent}", file=sys.stderr)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file, urlopen(url, timeout=_TIMEOUT_SECONDS) as response:
            content = response.read(_MAX_FILE_BYTES)
            if _sha256(content) != checksum:
                raise OSError(f"the SHA-256 of the {len(content):,} bytes that came does not match {checksum}")
            file.write(content)
    except (OSError, HTTPException) as error:
        raise OSError(f"could not download {url} into {path.parent}: {error}") from error
