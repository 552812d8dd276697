"""Finding the batch norms and ReLU gradients that the kernels of large layers can absorb (conv/neighbours.py).

Input: a `ProgramAnalysis`, and the lanes of its blocks.
Output: for each kernel that a fused layer replaces, that layer.
Invariant: an input gradient disappears only if the ReLU's gradient is all that reads it.
Method: pattern matching around each linear op and weight gradient, once its algorithm has been chosen.
"""

from tinynet.backends.cpu.conv.gradient_choice import choose_vectorization
from tinynet.backends.cpu.conv.neighbours import FusedLayer, Neighbours
from tinynet.backends.cpu.conv.vectorization import Strategy
from tinynet.backends.cpu.fused_ops import NO_EPILOGUE, ClampGradient, Normalization, epilogue_of, fused_linear
from tinynet.backends.cpu.planning.analysis import ProgramAnalysis
from tinynet.backends.cpu.planning.fuse_batch_norm import clamp_gradient_after, recomputed_norm
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import weight_gradient
from tinynet.passes.fusion import Kernel


def _norms(analysis: ProgramAnalysis, inputs: tuple[Tensor, ...]) -> dict[Tensor, Normalization]:
    return {x: norm for x in inputs if (norm := recomputed_norm(x, analysis.rematerialized))}


def _clamp(analysis: ProgramAnalysis, linear: Tensor) -> ClampGradient | None:
    _, _, *vectors = linear.inputs
    if vectors or epilogue_of(linear) != NO_EPILOGUE:
        return None
    return clamp_gradient_after(linear, analysis.uses, analysis.writers)


def _neighbours(analysis: ProgramAnalysis, node: Tensor, lanes: int) -> Neighbours:
    if node.op is weight_gradient and choose_vectorization(analysis.target, analysis.problems[node], lanes).winograd:
        return Neighbours(_norms(analysis, node.inputs))
    strategy = analysis.linear.vectorization(node, lanes).strategy if node.op is fused_linear else None
    if strategy is Strategy.WINOGRAD:
        return Neighbours(_norms(analysis, node.inputs[:1]), _clamp(analysis, node))
    clamp = _clamp(analysis, node) if strategy is Strategy.PACKED else None
    return Neighbours({}, None if clamp and clamp.norm else clamp)


def fused_layers(analysis: ProgramAnalysis, lanes: int) -> dict[Kernel, FusedLayer]:
    """The layers that absorb any of their neighbours, by each kernel that they replace."""
    if lanes == 1 or not analysis.batch_sums:
        return {}
    nodes = [node for node in analysis.problems if node not in analysis.separable_passes(lanes)]
    layers = [FusedLayer(node, found) for node in nodes if any(found := _neighbours(analysis, node, lanes))]
    return {kernel: layer for layer in layers for kernel in layer.kernels}
