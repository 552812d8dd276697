"""Finding the depthwise and pointwise layers that can absorb the batch norms next to them.

Input: the scheduled kernels of a training step, with their bytecode.
Output: for each kernel that a fused pass replaces, that pass.
Invariant: a tensor disappears only if nothing outside the pass reads it, and every operand of a pass is ready when the
first of its `kernels` would run.
Method: pattern matching around each linear op and weight gradient. It follows scheduling because blocks of one sample
keep the separate kernels, and one program serves blocks of any size.
"""

from collections.abc import Mapping, Sequence

from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.separable import (
    BackwardPass,
    ForwardPass,
    NormGradient,
    SeparablePass,
    has_kernel,
)
from tinynet.backends.cpu.fused_ops import (
    NO_EPILOGUE,
    ClampGradient,
    Normalization,
    epilogue_of,
    fused_linear,
    is_integer_linear,
)
from tinynet.backends.cpu.kernels.batch_norm import MOMENTS
from tinynet.backends.cpu.kernels.bytecode import Bytecode
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.planning.fuse_batch_norm import clamp_gradient_after, is_channel_sum, recomputed_norm
from tinynet.ir.rewrite import Uses
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import weight_gradient
from tinynet.ops.movement import storage
from tinynet.passes.fusion import FusedKernel, Kernel, writes


class SeparableFinder:
    """The patterns, on one program."""

    def __init__(
        self,
        target: Target,
        uses: Uses,
        problems: Mapping[Tensor, ConvProblem],
        bytecode: Mapping[FusedKernel, Bytecode],
        rematerialized: Mapping[Tensor, Kernel],
    ) -> None:
        self._target, self._uses, self._problems = target, uses, problems
        self._bytecode, self._rematerialized = bytecode, rematerialized
        self._writers = {y: kernel for kernel in bytecode for y in kernel.outputs}

    def passes(self, kernels: Sequence[Kernel]) -> dict[Kernel, SeparablePass]:
        """The passes among `kernels`, by each kernel that they replace."""
        position = {kernel: number for number, kernel in enumerate(kernels)}
        written_at = {y: number for kernel, number in position.items() for y in writes(kernel)}
        passes: dict[Kernel, SeparablePass] = {}
        for node in kernels:
            fused = (self._forward(node) or self._backward(node)) if isinstance(node, Tensor) else None
            # Branches that are added share a gradient, and in a second derivative an operand may come late.
            if fused and passes.keys().isdisjoint(fused.kernels):
                start = min(position[kernel] for kernel in fused.kernels)
                if all(written_at.get(storage(x), -1) < start for x in fused.reads):
                    passes |= dict.fromkeys(fused.kernels, fused)
        return passes

    def _is_plain_linear(self, node: Tensor) -> bool:
        if node.op is not fused_linear or is_integer_linear(node) or epilogue_of(node) != NO_EPILOGUE:
            return False
        _, _, *vectors = node.inputs
        return len(vectors) <= 1 and has_kernel(self._target, self._problems[node])

    def _forward(self, node: Tensor) -> ForwardPass | None:
        if not self._is_plain_linear(node) or (self._problems[node].groups == 1 and node.attrs["transposed"]):
            return None
        norm = recomputed_norm(node.inputs[0], self._rematerialized)
        moments = [y for y in self._uses.consumers(node) if y.op in MOMENTS]
        return ForwardPass(node, self._problems[node], norm, moments) if norm or moments else None

    def _backward(self, node: Tensor) -> BackwardPass | None:
        """The pass of a weight gradient, and of the input gradient that reads the same gradient of the output."""
        if node.op is not weight_gradient:
            return None
        wide, narrow = node.inputs
        for x, dy, transposed in ((wide, narrow, True), (narrow, wide, False)):
            for dx in self._uses.consumers(dy):
                if not self._is_plain_linear(dx) or dx.attrs["geometry"] != node.attrs["geometry"]:
                    continue
                conv, (source, _, *bias) = self._problems[dx], dx.inputs
                if (
                    dx.attrs["transposed"] != transposed
                    or bias
                    or source is not dy
                    or not (transposed or conv.groups > 1)
                ):
                    continue
                norm, after = recomputed_norm(x, self._rematerialized), self._norm_gradient(dy, {node, dx})
                if norm or after:
                    return BackwardPass(node, dx, conv, x, dy, norm, after, norm and self._clamp_gradient(dx, norm))
        return None

    def _norm_gradient(self, dy: Tensor, readers: set[Tensor]) -> NormGradient | None:
        """The kernel that makes `dy` as batch norm's gradient, if only `readers` and its own sum need that."""
        kernel = self._writers.get(dy)
        if not kernel or self._uses.is_output(dy) or len(self._bytecode[kernel].instructions) != 1:
            return None
        name, _, registers = self._bytecode[kernel].instructions[0]
        sums = [y for y in kernel.outputs if y is not dy]
        if name != "batch_norm_backward" or max(registers) >= len(kernel.loads) or len(sums) > 1:
            return None
        y, mean, scale, shift, incoming, gain = (kernel.loads[register] for register in registers)
        is_per_channel = mean.op in MOMENTS and mean.spec == scale.spec == shift.spec == gain.spec
        if not is_per_channel or not y.spec == incoming.spec == dy.spec or mean.inputs[0] is not y:
            return None
        if set(self._uses.consumers(dy)) != readers.union(sums) or not all(map(is_channel_sum, sums)):
            return None
        return NormGradient(kernel, Normalization(y, mean, scale, shift), incoming, gain, sums)

    def _clamp_gradient(self, dx: Tensor, norm: Normalization) -> ClampGradient | None:
        """The kernel that takes `dx` through the ReLU of `norm`, and sums the result for that batch norm's gradient."""
        found = clamp_gradient_after(dx, self._uses, self._writers)
        has_sums = found and found.plain_sum is not None and found.centred_sum is not None
        return found if found and has_sums and found.norm == norm else None
