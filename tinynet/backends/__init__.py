"""Choosing a back end by name."""

from tinynet import checks
from tinynet.backends.base import Backend
from tinynet.backends.numpy_backend import NumpyBackend


def get_backend(backend: str | Backend) -> Backend:
    """The back end that a name such as "auto", "avx:avx2" or "vulkan:1" stands for; an error if it is not usable."""
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a tn.Backend instance, not {backend!r}")
    name, _, option = backend.partition(":")
    checks.choice(name if name not in ("auto", "numpy") else backend, dict.fromkeys(["auto", "numpy"]), "back end")
    return NumpyBackend()
