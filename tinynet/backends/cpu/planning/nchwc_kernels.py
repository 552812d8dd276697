"""The kernels that can read and write images in NCHWc layout, in blocks of one sample.

Input: a linear op, its weight gradient, max pooling, batch norm's statistics, a quantization or a fused kernel.
Output: its estimated cycles in that layout, and its calls with any transpositions around them.
Invariant: lanes past the last channel hold arbitrary values, which never reach a result that is kept.
Method: an input is transposed by the first kernel of a stage that needs that, and a result by the kernel that makes it.
"""

import math
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import round_up
from tinynet.backends.cpu.buffers import SETUP_STAGE
from tinynet.backends.cpu.conv import nchwc
from tinynet.backends.cpu.conv.forward import linear_operands, weight_stage
from tinynet.backends.cpu.conv.gradient_choice import nchwc_gradient_cycles
from tinynet.backends.cpu.conv.nchwc_views import allocate_nchwc, to_nchwc
from tinynet.backends.cpu.conv.pooling import POOLING_UKERNELS, emit_nchwc_pooling, nchwc_pooling_cycles
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.weight_gradient import emit_nchwc_gradient
from tinynet.backends.cpu.conv.winograd import emit_nchwc_winograd
from tinynet.backends.cpu.conv.winograd_1d import Winograd1dPlan, emit_winograd_1d, plan_winograd_1d
from tinynet.backends.cpu.conv.winograd_plan import WinogradPlan, plan_nchwc_convolution
from tinynet.backends.cpu.fused_ops import channels_per_word, fused_linear, pack_words, ukernel_of
from tinynet.backends.cpu.kernels.batch_norm import MOMENTS, emit_moments
from tinynet.backends.cpu.kernels.bytecode import Bytecode
from tinynet.backends.cpu.kernels.copy import copy_cycles, emit_quantize
from tinynet.backends.cpu.kernels.elementwise import elementwise_cycles, emit_elementwise
from tinynet.backends.cpu.layout import Layout, TensorView
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.planning.layout_selection import images, transposition_cycles
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import weight_gradient
from tinynet.passes.fusion import FusedKernel, Kernel, reads, writes


class NchwcForm(NamedTuple):
    """How a kernel works in NCHWc layout."""

    cycles: float
    reads_plain: frozenset[Tensor] = frozenset()  # the inputs that it can also read in the plain layout
    winograd: WinogradPlan | Winograd1dPlan | None = None
    filter_words: int = 0  # the transformed filters that it keeps


def linear_form(
    target: Target, node: Tensor, conv: ConvProblem, static: bool, filter_budget: float
) -> NchwcForm | None:
    """The form of a linear op, whose weights may be `static`. Its transformed filters take up to so many words."""
    ukernel = ukernel_of(node)
    if not nchwc.keeps_layout(conv, ukernel):
        return None
    form = NchwcForm(nchwc.estimate(target, conv, ukernel, static), _broadcast_input(node, conv))
    if not static or ukernel != lib.UKERNEL_BROADCAST:
        return form
    rival = form.cycles * conv.y.inside_fraction() * conv.x.inside_fraction()
    if (plan := plan_nchwc_convolution(target, conv, form.cycles)) and plan.filter_words(conv) <= filter_budget:
        form, rival = NchwcForm(plan.cycles, winograd=plan, filter_words=plan.filter_words(conv)), plan.cycles
    if form.reads_plain and conv.inputs < target.simd_width:  # so few channels usually come in the plain layout
        rival -= transposition_cycles(target, node.inputs[0])
    if (along_rows := plan_winograd_1d(target, conv, 1, rival, True)) and along_rows.filter_words <= filter_budget:
        return NchwcForm(along_rows.cycles, winograd=along_rows, filter_words=along_rows.filter_words)
    return form


def _broadcast_input(node: Tensor, conv: ConvProblem) -> frozenset[Tensor]:
    """The first input, if a GEMM broadcasts its values one by one, so that its layout does not matter."""
    return frozenset(node.inputs[:1] if conv.groups == 1 else ()).difference(node.inputs[1:])


def elementwise_form(target: Target, kernel: FusedKernel, code: Bytecode) -> NchwcForm | None:
    """The form of a fused kernel whose operands are whole images, scalars, or have one value for each channel."""
    if not kernel.batched or math.prod(kernel.shape[1:]) == 1:
        return None
    channels, width = kernel.shape[0], target.simd_width
    per_channel = (channels, *[1] * (len(kernel.shape) - 1))
    # A sum over the batch is padded to whole vectors, so it may have any number of channels.
    others = [x for x in kernel.loads if x.size > 1]
    others += [y for y in kernel.outputs if y.batched or y.shape != per_channel or channels == 1]
    others = [x for x in others if not (x.batched and x.shape == kernel.shape)]
    if others and (channels % width or any(x.shape != per_channel for x in others)):  # they have no spare lanes
        return None
    return NchwcForm(elementwise_cycles(target, kernel, code, 1, nchwc=True))


def other_form(target: Target, node: Tensor, conv: ConvProblem | None) -> NchwcForm | None:
    """The form of any other op that has one."""
    width = target.simd_width
    if not images(node.inputs):
        return None
    if node.op is weight_gradient and conv and len(images(node.inputs)) == len(node.inputs):
        cycles = nchwc_gradient_cycles(target, conv)
        return None if cycles is None else NchwcForm(cycles, _broadcast_input(node, conv))
    if node.op in POOLING_UKERNELS and conv and len(images([node, *node.inputs])) > len(node.inputs):
        return NchwcForm(nchwc_pooling_cycles(target, node, conv))
    if node.op in MOMENTS or (node.op is pack_words and images([node]) and not node.attrs["padding"]):
        channels, *cells = node.inputs[0].shape
        return NchwcForm(copy_cycles(target.machine, round_up(channels, width) * math.prod(cells), width))
    return None


def _views(layout: Layout, kernel: Kernel, form: NchwcForm) -> dict[Tensor, TensorView]:
    """Where a kernel finds the images that it reads, and puts those that it writes."""
    builder, results, views = layout.builder, layout.nchwc_results, {}
    for x in images(reads(kernel)):
        if x in results or x not in form.reads_plain:
            views[x] = results.get(x) or to_nchwc(builder, layout.view(x), builder.simd_width // channels_per_word(x))
    for y in images(writes(kernel)):
        if y not in results:  # otherwise it overwrites an input
            results[y] = allocate_nchwc(builder, layout.view(y), builder.simd_width // channels_per_word(y))
        views[y] = results[y]
    return views


def emit_in_nchwc(
    layout: Layout,
    kernel: Kernel,
    form: NchwcForm,
    detail: Bytecode | ConvProblem | list[Tensor] | None,
    static: bool,
    unchecked: set[Tensor],
) -> None:
    """Compute a kernel, whose images go to `layout.nchwc_results`. `static` says that its weights do not change.

    The `detail` of a mean or a variance is the nodes that one call computes. Sums that it checks leave `unchecked`.
    """
    builder, views = layout.builder, _views(layout, kernel, form)
    if isinstance(kernel, FusedKernel):
        assert isinstance(detail, Bytecode)
        emit_elementwise(layout, kernel, detail, unchecked, views)
        return
    x = views.get(kernel.inputs[0]) or layout.view(kernel.inputs[0])
    if isinstance(detail, list):
        if kernel is detail[0]:
            emit_moments(layout, kernel.inputs[0], detail, x)
    elif not isinstance(detail, ConvProblem):
        emit_quantize(builder, kernel, x, views[kernel], nchwc=True)
    elif kernel.op is weight_gradient:
        emit_nchwc_gradient(layout, kernel, detail, x, views[kernel.inputs[1]], unchecked)
    elif kernel.op is not fused_linear:
        emit_nchwc_pooling(builder, kernel, detail, views)
    elif isinstance(form.winograd, Winograd1dPlan):
        emit_winograd_1d(
            builder, linear_operands(layout, kernel)._replace(x=x, y=views[kernel]), form.winograd, SETUP_STAGE
        )
    elif form.winograd:
        emit_nchwc_winograd(
            builder, detail, linear_operands(layout, kernel)._replace(x=x, y=views[kernel]), form.winograd
        )
    else:
        operands = linear_operands(layout, kernel)._replace(x=x, y=views[kernel])
        nchwc.emit_nchwc(builder, detail, operands, weight_stage(builder, static))
