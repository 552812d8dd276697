"""Choosing a back end by name."""

import functools
import warnings

from tinynet._util.checks import check_choice
from tinynet.backends.base import Backend
from tinynet.backends.numpy import NumpyBackend


def _numpy(name: str, option: str | None) -> Backend:
    if option is not None:
        raise ValueError(f'the "{name}" back end takes no option, but got {option!r}')
    return NumpyBackend()


def _cpu(name: str, option: str | None) -> Backend:
    from tinynet.backends.cpu import CpuBackend

    return CpuBackend(name, option)


def _vulkan(name: str, option: str | None) -> Backend:
    from tinynet.backends.vulkan import VulkanBackend

    if option is not None and not option.isdecimal():
        raise ValueError(f'"{name}:" takes the index of a device (python -m tinynet lists them), not {option!r}')
    return VulkanBackend(int(option or 0))


def _auto(name: str, option: str | None) -> Backend:
    from tinynet.backends.cpu import CpuBackend, instruction_sets

    if option is not None or any(isa.supported for isa in instruction_sets()):
        return CpuBackend(None, option)
    _warn_of_numpy()
    return NumpyBackend()


@functools.cache
def _warn_of_numpy() -> None:
    lacking = "this processor is neither x86-64 with AVX2 nor 64-bit Arm"
    warnings.warn(f'{lacking}, so backend="auto" is the much slower NumPy back end', stacklevel=2)


_MAKERS = {"auto": _auto, "numpy": _numpy, "avx": _cpu, "neon": _cpu, "vulkan": _vulkan}


def get_backend(backend: str | Backend) -> Backend:
    """The back end that a name such as "auto", "avx:avx2" or "vulkan:1" stands for; an error if it is not usable."""
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a tn.Backend instance, not {backend!r}")
    name, colon, option = backend.partition(":")
    chosen = check_choice(name, _MAKERS, "back end")(name, option if colon else None)
    chosen.chosen_by = backend
    return chosen
