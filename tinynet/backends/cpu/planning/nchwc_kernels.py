"""The kernels that can read and write images in NCHWc layout, in blocks of one sample.

Input: a linear op, max pooling, a quantization or a fused kernel.
Output: its estimated cycles in that layout, and its calls with any transpositions around them.
Invariant: lanes past the last channel hold arbitrary values, which never reach a result that is kept.
Method: an input is transposed by the first kernel of a stage that needs that, and a result by the kernel that makes it.
"""

import math
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import round_up
from tinynet.backends.cpu.conv import nchwc
from tinynet.backends.cpu.conv.forward import linear_operands, weight_stage
from tinynet.backends.cpu.conv.nchwc_views import allocate_nchwc, to_nchwc
from tinynet.backends.cpu.conv.pooling import emit_nchwc_pooling, nchwc_pooling_cycles
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.winograd import emit_nchwc_winograd
from tinynet.backends.cpu.conv.winograd_plan import WinogradPlan, plan_nchwc_convolution
from tinynet.backends.cpu.fused_ops import channels_per_word, fused_linear, pack_words, ukernel_of
from tinynet.backends.cpu.kernels.bytecode import Bytecode
from tinynet.backends.cpu.kernels.copy import copy_cycles, emit_quantize
from tinynet.backends.cpu.kernels.elementwise import elementwise_cycles, emit_elementwise
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.planning.layout_selection import images
from tinynet.ir.tensor import Tensor
from tinynet.ops.pooling import window_max
from tinynet.passes.fusion import FusedKernel, Kernel, reads, writes


class NchwcForm(NamedTuple):
    """How a kernel works in NCHWc layout."""

    cycles: float
    reads_plain: bool = False  # whether it can also read the plain layout
    winograd: WinogradPlan | None = None


def linear_form(
    target: Target, node: Tensor, conv: ConvProblem, static: bool, filter_budget: float
) -> NchwcForm | None:
    """The form of a linear op, whose weights may be `static`. Its transformed filters take up to so many words."""
    ukernel = ukernel_of(node)
    if not nchwc.keeps_layout(conv, ukernel):
        return None
    cycles = nchwc.estimate(target, conv, ukernel, static)
    if static and ukernel == lib.UKERNEL_BROADCAST:
        plan = plan_nchwc_convolution(target, conv, cycles)
        if plan and plan.filter_words(conv) <= filter_budget:
            return NchwcForm(plan.cycles, winograd=plan)
    return NchwcForm(cycles, reads_plain=conv.groups == 1)  # a GEMM broadcasts its input's values one by one


def elementwise_form(target: Target, kernel: FusedKernel, code: Bytecode) -> NchwcForm | None:
    """The form of a fused kernel whose operands are whole images, scalars, or have one value for each channel."""
    if not kernel.batched or math.prod(kernel.shape[1:]) == 1 or not all(y.batched for y in kernel.outputs):
        return None
    channels, width = kernel.shape[0], target.simd_width
    others = [x for x in kernel.loads if x.size > 1] + kernel.outputs
    others = [x for x in others if not (x.batched and x.shape == kernel.shape)]
    per_channel = (channels, *[1] * (len(kernel.shape) - 1))
    if others and (channels % width or any(x.shape != per_channel for x in others)):  # they have no spare lanes
        return None
    return NchwcForm(elementwise_cycles(target, kernel, code, 1, nchwc=True))


def other_form(target: Target, node: Tensor, conv: ConvProblem | None) -> NchwcForm | None:
    """The form of max pooling or of a quantization, and None for any other op."""
    width = target.simd_width
    if not images([node]) or not images(node.inputs):
        return None
    if node.op is window_max and conv:
        return NchwcForm(nchwc_pooling_cycles(target, conv))
    if node.op is pack_words and not node.attrs["padding"]:
        channels, *cells = node.inputs[0].shape
        return NchwcForm(copy_cycles(target.machine, round_up(channels, width) * math.prod(cells), width))
    return None


def _views(layout: Layout, kernel: Kernel, form: NchwcForm) -> dict[Tensor, TensorView]:
    """Where a kernel finds the images that it reads, and puts those that it writes."""
    builder, results, views = layout.builder, layout.nchwc_results, {}
    for x in images(reads(kernel)):
        if x in results or not form.reads_plain:
            views[x] = results.get(x) or to_nchwc(builder, layout.view(x), builder.simd_width // channels_per_word(x))
    for y in images(writes(kernel)):
        if y not in results:  # otherwise it overwrites an input
            results[y] = allocate_nchwc(builder, layout.view(y), builder.simd_width // channels_per_word(y))
        views[y] = results[y]
    return views


def emit_in_nchwc(
    layout: Layout, kernel: Kernel, form: NchwcForm, detail: Bytecode | ConvProblem | None, static: bool
) -> None:
    """Compute a kernel into `layout.nchwc_results`. `static` says that the program does not change its weights."""
    builder, views = layout.builder, _views(layout, kernel, form)
    if isinstance(kernel, FusedKernel):
        assert isinstance(detail, Bytecode)
        emit_elementwise(layout, kernel, detail, set(), views)
        return
    x, y = views.get(kernel.inputs[0]) or layout.view(kernel.inputs[0]), views[kernel]
    if not isinstance(detail, ConvProblem):
        emit_quantize(builder, kernel, x, y, nchwc=True)
    elif kernel.op is not fused_linear:
        emit_nchwc_pooling(builder, detail, x, y)
    elif form.winograd:
        emit_nchwc_winograd(builder, detail, linear_operands(layout, kernel)._replace(x=x, y=y), form.winograd)
    else:
        operands = linear_operands(layout, kernel)._replace(x=x, y=y)
        nchwc.emit_nchwc(builder, detail, operands, weight_stage(builder, static))
