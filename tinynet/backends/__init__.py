"""Choosing a back end by name.

The native back ends are imported on first use, so that `import tinynet` stays quick and needs no Vulkan driver.
"""

import copy
import functools
import warnings

from tinynet._util.checks import check_choice
from tinynet.backends.base import Backend
from tinynet.backends.numpy import NumpyBackend


def _make_numpy(name: str, option: str | None) -> Backend:
    if option is not None:
        raise ValueError(f'the "{name}" back end takes no option, but got {option!r}')
    return NumpyBackend()


def _make_cpu(name: str, option: str | None) -> Backend:
    from tinynet.backends.cpu import CpuBackend

    return CpuBackend(name, option)


def _make_vulkan(name: str, option: str | None) -> Backend:
    from tinynet.backends.vulkan import VulkanBackend

    if option is not None and not option.isdecimal():
        raise ValueError(f'"{name}:" takes the index of a device (python -m tinynet lists them), not {option!r}')
    return VulkanBackend(int(option or 0))


def _make_fastest_cpu(name: str, option: str | None) -> Backend:
    from tinynet.backends.cpu import CpuBackend, instruction_sets

    if option is not None or any(isa.supported for isa in instruction_sets()):
        return CpuBackend(None, option)
    _warn_once_of_numpy()
    return NumpyBackend()


@functools.cache
def _warn_once_of_numpy() -> None:
    reason = "this processor is neither x86-64 with AVX2 nor 64-bit Arm"
    warnings.warn(f'{reason}, so backend="auto" is the much slower NumPy back end', stacklevel=2)


# Each takes the name, and the option that follows its colon.
_FACTORIES = {
    "auto": _make_fastest_cpu,
    "numpy": _make_numpy,
    "avx": _make_cpu,
    "neon": _make_cpu,
    "vulkan": _make_vulkan,
}


PRECISIONS = {name: name for name in ("float32", "mixed")}


def get_backend(backend: str | Backend, precision: str | None = None) -> Backend:
    """The back end that a name such as "auto", "avx:avx2" or "vulkan:1" stands for; an error if it is not usable.

    An instance keeps its own precision unless another is asked for, which gives a copy of it.
    """
    if precision is not None:
        check_choice(precision, PRECISIONS, "precision")
        chosen = get_backend(backend)
        if chosen.precision != precision:
            chosen = copy.copy(chosen)
            chosen.precision = precision
        return chosen
    if isinstance(backend, Backend):
        return backend
    if not isinstance(backend, str):
        raise TypeError(f"backend must be a name or a tn.Backend instance, not {backend!r}")
    name, colon, option = backend.partition(":")
    factory = check_choice(name, _FACTORIES, "back end")
    chosen = factory(name, option if colon else None)
    chosen.chosen_by = backend
    return chosen
