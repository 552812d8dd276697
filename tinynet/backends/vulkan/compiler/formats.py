"""Layout assignment: the order of each named tensor's axes in memory, and the size of its elements.

Formats never change a graph. Kernels address tensors by coordinates, so any format gives right results and a good one
gives contiguous accesses. Invariant: inputs, outputs and variables are row-major, and the last two have a word for each
value.
"""

import math
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence

from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.compiler.lowering import MIN_CHANNELS_LAST, engine_for
from tinynet.backends.vulkan.compiler.materialization import Formula, is_anchor
from tinynet.backends.vulkan.kernels.accumulators import ACCUMULATORS
from tinynet.backends.vulkan.kernels.fragments import Engine
from tinynet.backends.vulkan.kernels.gemm_problem import WEIGHT_WIDE_AXIS
from tinynet.backends.vulkan.kernels.group import Group
from tinynet.backends.vulkan.kernels.tensors import CHANNEL_AXIS, Method, PlanTensors, value_count
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.ir.tensor import Tensor, input_, topological
from tinynet.ops.convolution import weight_gradient
from tinynet.ops.movement import reshape, storage
from tinynet.ops.normalization import channel_variance
from tinynet.ops.pooling import window_argmax
from tinynet.ops.products import matrix_product
from tinynet.passes.index_inputs import index_uses
from tinynet.passes.loops import loop, loop_result

_BFLOAT16_INTEGERS = 256  # it holds every whole number up to here


def _is_image(x: Tensor) -> bool:
    """Whether it has cells, and enough channels to be stored channels-last."""
    return x.batched and math.prod(x.shape[1:]) > 1 and x.shape[0] >= MIN_CHANNELS_LAST


def _sequences_with_time_last(nodes: Sequence[Tensor]) -> Iterator[Tensor]:
    """A loop takes all the channels of one step at once. Sequences that only loops see already have time first."""
    for node in nodes:
        if node.op is loop:
            yield from (x for x, port in zip(node.inputs, node.attrs["body"].inputs, strict=True) if port.time_axis)
        elif node.op is loop_result and node.inputs[0].attrs["body"].outputs[node.attrs["index"]].time_axis:
            yield node


def assign_orders(
    nodes: Sequence[Tensor], formulas: Mapping[Tensor, Formula], outputs: Container[Tensor], plan: PlanTensors
) -> None:
    """In a channels-last program, that order spreads from the linear ops to the images that are computed from them."""
    operands = {x for node in plan.methods if node.op is not matrix_product for x in node.inputs} | set(
        _sequences_with_time_last(nodes)
    )
    for node in nodes:
        if node not in plan.named or not node.inputs or node in outputs:
            continue
        if node.op is ops.pack_weight:
            plan.innermost[node] = node.attrs["innermost"]
        elif node.op is weight_gradient and plan.methods[node] is Method.GEMM and len(node.shape) > 2:
            plan.innermost[node] = WEIGHT_WIDE_AXIS
        elif plan.channels_last and _is_image(node) and node.op is not matrix_product:
            follows = any(x.batched and x in plan.innermost for x in formulas[node].loads)
            if follows or node in operands or node in plan.methods:
                plan.innermost[node] = CHANNEL_AXIS


def iteration_order(space: Tensor, stored: Iterable[Tensor], loads: Iterable[Tensor], plan: PlanTensors) -> int | None:
    """The axis along which a kernel's threads go: that of what it stores, or else of what it loads."""
    for x in stored:
        if x.shape == space.shape:
            return plan.innermost.get(x)
    follows = _is_image(space) and any(x.batched and x in plan.innermost for x in loads)
    return CHANNEL_AXIS if follows else None


def _fed_operands(
    nodes: Sequence[Tensor], outputs: Sequence[Tensor], engines: Mapping[Tensor, Engine | None], plan: PlanTensors
) -> dict[Tensor, Element]:
    """The inputs that only dense layers on bfloat16 matrices read. They are converted as a batch comes in."""
    fed: dict[Tensor, Element] = {}
    needed_whole = set(map(storage, outputs))
    for node in nodes:
        engine = engines.get(node)
        if engine and (node.op is matrix_product or node.attrs["geometry"].axes):
            engine = None  # it is not a dense layer's
        for x in map(storage, node.inputs if node.op is not reshape else ()):
            if x.op is input_ and engine and engine.shape.element is Element.BFLOAT16:
                fed[x] = engine.stored_element
            else:
                needed_whole.add(x)
    return {x: element for x, element in fed.items() if x not in needed_whole}


def assign_elements(
    nodes: Sequence[Tensor], groups: Sequence[Group], outputs: Sequence[Tensor], plan: PlanTensors
) -> None:
    """int8 operands of matrix units take a byte. In mixed precision, the GEMMs' large results take bfloat16.

    Otherwise operands are split once, where they are computed, and not by each workgroup that stages them.
    What reaches an output or an index through no further linear op, such as the logits and the loss, stays float32.
    """
    engines = {node: engine_for(node, plan) for node in nodes if plan.methods.get(node) is Method.GEMM}
    on_units = {node: engine.shape.element for node, engine in engines.items() if engine and engine.on_matrix_units}
    exact = [*outputs, *(use.indices for use in index_uses(nodes))]
    final = set(topological(exact, inputs_of=lambda node: () if is_anchor(node, plan) else node.inputs))
    operands = {storage(x) for node in on_units for x in node.inputs}
    normalized = {storage(node.inputs[0]) for node in nodes if node.op is channel_variance}
    rounded: set[Tensor] = set()  # already carry the rounding of a 16-bit product
    for node in nodes:
        if on_units.get(node, Element.INT8) is not Element.INT8 or not rounded.isdisjoint(node.inputs):
            rounded.add(node)
    plan.elements |= _fed_operands(nodes, outputs, engines, plan)
    for x in (x for group in groups for x in group.stored):
        if x.op is ops.pack_weight:
            plan.elements[x] = Element(x.attrs["element"])
        elif x in final or not (x.batched or (plan.mixed and x.op is weight_gradient)):
            continue
        elif x.dtype == "int8":
            if x in operands:
                plan.elements[x] = Element.INT8
        elif not plan.mixed:
            if x in operands and plan.machine.matrix(Element.BFLOAT16) and x not in normalized:
                plan.elements[x] = Element.BFLOAT16_PAIR
        elif value_count(x, plan.batch) >= plan.options.narrow_from and x.op not in ACCUMULATORS:
            inexact_taps = (
                x.op is window_argmax and math.prod(x.attrs["geometry"].weight_shape[2:]) > _BFLOAT16_INTEGERS
            )
            if (x in rounded or (x.op is ops.copy and x in operands)) and not inexact_taps:
                plan.elements[x] = Element.BFLOAT16
