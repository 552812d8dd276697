"""Putting several tensors in one buffer, for kernels that would need more descriptors than the device binds.

Input: the kernels that need too many. Output: `PlanTensors.bundled`, with which all kernels are then written again.
Fusion keeps other kernels within the limit, but a loop cannot be cut up: each step needs all of its sequences, and the
higher derivatives of a recurrent layer have dozens.
Invariant: a bundle fits one descriptor, so no kernel needs more of them than before.
"""

from collections.abc import Container, Iterable

from tinynet._util.intmath import round_up
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import Kernel
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS
from tinynet.ir.tensor import Spec, Tensor
from tinynet.passes.loops import placeholder


def _bundle(tensors: Iterable[Tensor], plan: PlanTensors) -> None:
    """Lays the tensors end to end in as few bundles as their order allows. Each starts on a whole vector."""
    bundles: list[dict[Tensor, int]] = [{}]
    sizes = [0]
    for x in tensors:
        words = round_up(plan.words(x), VECTOR_WORDS)
        if words > plan.machine.page_words:
            continue
        if sizes[-1] + words > plan.machine.page_words:
            bundles.append({})
            sizes.append(0)
        bundles[-1][x] = sizes[-1]
        sizes[-1] += words
    for offsets, size in zip(bundles, sizes, strict=True):
        if len(offsets) > 1:
            bundle = placeholder(Spec((size,), False))
            plan.bundled |= {x: (bundle, offset) for x, offset in offsets.items()}


def bundle_buffers(kernels: Iterable[Kernel], transferred: Container[Tensor], plan: PlanTensors) -> None:
    """Bundles the batched tensors of each kernel, apart from the `transferred` inputs and outputs of the program.

    Those keep buffers of their own, as variables and constants do, because the runtime reads or writes them.
    """
    for kernel in kernels:
        tensors = [binding.key for binding in kernel.bindings if isinstance(binding.key, Tensor)]
        _bundle([x for x in tensors if x.batched and x not in transferred and x not in plan.bundled], plan)
