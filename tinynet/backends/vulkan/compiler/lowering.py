"""Instruction selection: a program in the ops that the kernels implement.

Input: any program. Output: the same step in primitives and the ops of ../ops.py, and a `Method` for each linear op.
Invariant: no linear op has a bias or a connection table, and the operands of a GEMM are in a form that it can stage.
"""

import math
from collections.abc import Callable

import numpy as np

from tinynet._util.intmath import round_up
from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.compiler.pooled_sums import sum_by_window
from tinynet.backends.vulkan.kernels.cell_formulas import gate_width, is_dense_layer
from tinynet.backends.vulkan.kernels.direct_problem import is_dense
from tinynet.backends.vulkan.kernels.expressions import stencil_terms
from tinynet.backends.vulkan.kernels.fragments import FLOAT32_SHAPE, Engine
from tinynet.backends.vulkan.kernels.gemm_problem import WEIGHT_NARROW_AXIS, WEIGHT_WIDE_AXIS, merges_phases
from tinynet.backends.vulkan.kernels.tensors import Method, PlanTensors, value_count
from tinynet.backends.vulkan.machine import WARP
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS
from tinynet.ir.geometry import Geometry, table_array
from tinynet.ir.rewrite import Match, Rule, rule
from tinynet.ir.tensor import Op, Shape, Tensor, as_tensor, constant, input_, topological
from tinynet.ops.convolution import gather, per_channel, scatter, weight_gradient
from tinynet.ops.indexing import add_rows
from tinynet.ops.movement import concat, embed, extract, reshape, storage
from tinynet.ops.normalization import channel_mean, channel_variance
from tinynet.ops.products import matrix_product, product_depth
from tinynet.ops.reductions import batch_size, reduce_max, reduce_sum
from tinynet.ops.warping import warp
from tinynet.passes.loops import Body, loop
from tinynet.passes.program import Program

LINEAR_OPS = (gather, scatter, weight_gradient)
MIN_CHANNELS_LAST = 4  # fewer channels do not fill a vector, so such images stay channels-first

# The multiply-adds from which the GEMM kernel is quicker than the direct one, for each multiprocessor.
_GEMM_CONVOLUTION, _GEMM_DENSE, _GEMM_PRODUCT = 2**18, 2**16, 2**14
_FLOAT32_GEMM_FACTOR = 4  # without matrix units it takes this many times more
_GEMM_CHANNELS = 16  # on both sides of the layer that makes a program channels-last
_GEMM_TERMS = 64  # in one of its sums; with fewer, memory limits both kernels
_GEMM_GROUP = 8  # channels on either side; smaller groups would leave the fragments nearly empty
_GEMM_BATCH = 16  # the fewest samples for which a dense layer takes the GEMM kernel
_CHAIN_SAMPLES = 8  # on each multiprocessor; from here on, a chain of dense layers multiplies matrices
_STENCIL_TERMS = 81  # the most for which a convolution of small groups is a stencil, in a channels-last program
_POOLING_STENCIL_TERMS = 9  # the same for an average pool, in a channels-first program
_UNPACKED_FIRST_CONVOLUTION = 2**13  # a first convolution with at most so many weights trains without packing them
_PACKED_DECONVOLUTION = 2**22  # the multiply-adds from which the direct kernel packs a deconvolution's weights
_CONCAT_PARTS = 6  # the most that one concat keeps
_CELL_WEIGHTS = 2**14  # a cell with more may not hold them all in registers
_WIDE_CELL_WEIGHTS = 220_000  # reading more at each step takes one multiprocessor longer than a dispatch


def engine_for(node: Tensor, plan: PlanTensors) -> Engine | None:
    """How the GEMM kernel would multiply; None for int8 on a device without integer matrices."""
    machine = plan.machine
    if node.inputs[0].dtype == "int8":
        if node.inputs[0].attrs.get("zero_point"):  # Its steps do not fit a signed byte.
            return None
        shape = machine.matrix(Element.INT8)
        return shape and Engine(shape, machine.subgroup_size)
    shape = machine.matrix(Element.BFLOAT16) or machine.matrix(Element.FLOAT16)
    return Engine(shape, machine.subgroup_size, split=not plan.mixed) if shape else Engine(FLOAT32_SHAPE, WARP)


def products(node: Tensor, batch: int) -> int:
    """The multiply-adds of a linear op or a matrix product, for a batch."""
    if node.op is matrix_product:
        return value_count(node, batch) * product_depth(node)
    geometry: Geometry = node.attrs["geometry"]
    return batch * math.prod(geometry.weight_shape + geometry.narrow_shape[1:])


def _gemm_work(node: Tensor, engine: Engine, plan: PlanTensors) -> float:
    """The size of a linear op, as the thresholds for the GEMM kernel count it."""
    return products(node, plan.batch) / plan.machine.units / (1 if engine.on_matrix_units else _FLOAT32_GEMM_FACTOR)


def _product_method(node: Tensor, plan: PlanTensors) -> Method:
    """For a product of two activations. float16 is left out, as each matrix would need a scale."""
    engine = engine_for(node, plan)
    if engine is None or engine.shape.element is Element.FLOAT16 or not all(x.batched for x in node.inputs):
        return Method.DIRECT
    if plan.options.linear or plan.machine.software:
        return Method.GEMM if plan.options.linear == "gemm" else Method.DIRECT
    work = _gemm_work(node, engine, plan)
    large = min(*node.shape[1:], product_depth(node)) >= _GEMM_GROUP and work >= _GEMM_PRODUCT
    return Method.GEMM if large else Method.DIRECT


def _without_table(node: Tensor) -> Tensor:
    """A linear op with a connection table, as a fully connected one whose missing weights are masked to zero."""
    geometry: Geometry = node.attrs["geometry"]
    if geometry.table is None:
        return node
    mask = table_array(geometry.table).reshape(*geometry.weight_shape[:2], *[1] * len(geometry.axes))
    connected, full = as_tensor(np.broadcast_to(mask, geometry.weight_shape)), geometry._replace(table=None)
    if node.op is weight_gradient:
        return ops.mask_weight(node.op(*node.inputs, geometry=full), connected)
    x, weight, *bias = node.inputs
    return node.op(x, ops.mask_weight(weight, connected), *bias, geometry=full)


@rule((concat,), when=lambda match: len(match.node.inputs) > _CONCAT_PARTS)
def _concat_as_tree(match: Match) -> Tensor:
    """A tree of copies, as each element of a concat tests every part."""
    node, parts = match.node, list(match.node.inputs)
    while len(parts) > _CONCAT_PARTS:
        runs = [parts[i : i + _CONCAT_PARTS] for i in range(0, len(parts), _CONCAT_PARTS)]
        parts = [ops.copy(concat(*run, **node.attrs)) if len(run) > 1 else run[0] for run in runs]
    return concat(*parts, **node.attrs)


def wide_layer(body: Body, plan: PlanTensors) -> tuple[Tensor, int, Engine] | None:
    """If a loop should take a dispatch for each step: its dense layer, the width of its gates, and how to multiply."""
    width, layers = gate_width(body), [x for x in topological(body.graph[1]) if is_dense_layer(x, body)]
    if width is None or len(layers) != 1:
        return None
    if plan.options.linear or plan.machine.software:
        is_wide = plan.options.linear == "gemm"
    else:
        is_wide = layers[0].inputs[1].size > _WIDE_CELL_WEIGHTS
    if not is_wide:
        return None
    engine = engine_for(layers[0], plan)
    if engine is None or engine.shape.element is Element.FLOAT16:  # each step would need scales of its own
        engine = Engine(FLOAT32_SHAPE, WARP)
    return layers[0], width, engine


def _cell_weight_formats(body: Body, plan: PlanTensors) -> dict[Tensor, tuple[int, Element]]:
    """The weights that a dense cell reads at each step, with the innermost axis and the elements that suit that."""
    if wide := wide_layer(body, plan):
        layer, _, engine = wide
        return {layer.inputs[1]: (WEIGHT_WIDE_AXIS, engine.stored_element)} if engine.on_matrix_units else {}
    layers = [x for x in topological(body.graph[1]) if x.op is gather and gate_width(body)]
    return {x.inputs[1]: (WEIGHT_NARROW_AXIS, Element.FLOAT32) for x in layers if x.inputs[1].size > _CELL_WEIGHTS}


def _weight_gradient_as_sum(wide: Tensor, narrow: Tensor, geometry: Geometry) -> Tensor:
    """A stencil's weight gradient, as a reduction over all the windows of the batch."""
    groups, (outputs, inputs, *_) = geometry.groups, geometry.weight_shape
    windows = ops.unfold(wide, geometry=geometry)
    _, taps, cells = windows.shape
    terms = reshape(windows, shape=(groups, 1, inputs, taps, cells))
    terms *= reshape(narrow, shape=(groups, outputs // groups, 1, 1, cells))
    return reshape(reduce_sum(terms, axes=(4,), batch=True), shape=geometry.weight_shape)


class _Selection:
    """The rules that choose each linear op's `Method`, and put its operands in the form which that needs."""

    def __init__(self, program: Program, plan: PlanTensors) -> None:
        self.plan, self.training = plan, bool(program.updates)
        self._made: dict[tuple[object, ...], Tensor] = {}
        linear = [node for node in program.nodes if node.op in LINEAR_OPS]
        plan.channels_last = any(node.attrs["geometry"].axes and self._wants_gemm(node) for node in linear)
        if not (plan.options.linear or plan.machine.software):  # a cell takes all the channels of one step at once
            plan.channels_last |= any(node.op is loop and gate_width(node.attrs["body"]) for node in program.nodes)

    def _once(self, op: Op[...], x: Tensor, **attrs: object) -> Tensor:
        """`op(x, **attrs)`, made only once, so that the forward and backward passes share their copies."""
        key = (op, x, *attrs.values())
        if key not in self._made:
            self._made[key] = op(x, **attrs)
        return self._made[key]

    def _wants_gemm(self, node: Tensor) -> bool:
        plan, geometry, engine = self.plan, node.attrs["geometry"], engine_for(node, self.plan)
        if engine is None or plan.options.linear or plan.machine.software:
            return engine is not None and plan.options.linear == "gemm"
        work = _gemm_work(node, engine, plan)
        if is_dense(geometry):
            chained = engine.on_matrix_units and plan.batch >= _CHAIN_SAMPLES * plan.machine.units
            return not geometry.axes and (chained or (plan.batch >= _GEMM_BATCH and work >= _GEMM_DENSE))
        channels = min(geometry.wide_channels, geometry.narrow_channels) // geometry.groups
        terms = math.prod(geometry.weight_shape[1:])
        per_step = len(geometry.axes) == 1 and geometry.axes[0].kernel == 1  # a dense layer along a sequence
        least = _GEMM_DENSE if per_step else _GEMM_CONVOLUTION
        return channels >= _GEMM_CHANNELS and terms >= _GEMM_TERMS and work >= least

    def _method(self, node: Tensor) -> Method:
        geometry: Geometry = node.attrs["geometry"]
        terms = math.prod(stencil_terms(node))
        if not geometry.axes:
            return Method.GEMM if self._wants_gemm(node) else Method.DIRECT
        if not self.plan.channels_last:
            pooling = node.op is not weight_gradient and storage(node.inputs[1]).op is constant and geometry.groups > 1
            return Method.STENCIL if pooling and terms <= _POOLING_STENCIL_TERMS else Method.DIRECT
        small = (
            geometry.groups > 1
            and min(geometry.weight_shape[1], geometry.narrow_channels // geometry.groups) < _GEMM_GROUP
        )
        if small and terms <= _STENCIL_TERMS:
            return Method.STENCIL
        depthwise = geometry.groups > 1 and geometry.weight_shape[1] == 1
        return Method.GEMM if engine_for(node, self.plan) and not depthwise else Method.DIRECT

    def _activation(self, x: Tensor) -> Tensor:
        """The operand of a linear op, copied if it would not lie in memory as that op reads it."""
        source = storage(x)
        if not self.plan.channels_last or max(len(x.shape), len(source.shape)) < 2:
            return x
        fed = source.op is input_ and len(x.shape) > 1 and x.shape[0] >= MIN_CHANNELS_LAST
        reshaped = source.shape != x.shape and source.op is not input_
        return self._once(ops.copy, x) if fed or reshaped else x

    def _packed(self, node: Tensor, x: Tensor, weight: Tensor, engine: Engine) -> Tensor:
        """A GEMM's weights with channels innermost, and narrow where that loses nothing."""
        geometry, element = node.attrs["geometry"], engine.stored_element
        one_tap, first = math.prod(weight.shape[2:]) == 1, storage(x).op is input_
        if one_tap and element is Element.FLOAT32:
            return weight
        if self.training and first and not one_tap and weight.size <= _UNPACKED_FIRST_CONVOLUTION:
            return weight  # packing would cost a barrier before the first layer
        # A scatter shares the copy of the gather that it is the gradient of, unless few channels make that slow.
        shared = node.op is gather or (
            element is not Element.INT8 and geometry.weight_shape[1] % engine.chunk == 0 and not merges_phases(node)
        )
        innermost = WEIGHT_WIDE_AXIS if shared else WEIGHT_NARROW_AXIS
        return self._once(ops.pack_weight, weight, innermost=innermost, element=element.value)

    def _scaled(self, x: Tensor, *, over_batch: bool) -> tuple[Tensor, Tensor]:
        """`x` brought into float16's range, and the factor that undoes this."""
        key = ("scaled", x, over_batch)
        if key not in self._made:
            largest = reshape(reduce_max(abs(x), axes=tuple(range(len(x.shape)))), shape=())
            self._made[key] = ops.float16_scale(ops.batch_max(largest) if over_batch else largest)
            self._made[*key, "values"] = x * self._made[key]
        return self._made[*key, "values"], 1 / self._made[key]

    def _gemm(self, node: Tensor, x: Tensor, other: Tensor) -> Tensor:
        """A linear op on these operands, scaled and packed as the GEMM kernel needs them."""
        engine, gradient = engine_for(node, self.plan), node.op is weight_gradient
        assert engine is not None
        factors: list[Tensor] = []
        if engine.shape.element is Element.FLOAT16:  # bfloat16 has float32's range, and needs none of this
            (x, first), (other, second) = self._scaled(x, over_batch=gradient), self._scaled(other, over_batch=gradient)
            factors = [first, second]
        other = self._activation(other) if gradient else self._packed(node, x, other, engine)
        y = node.op(self._activation(x), other, **node.attrs)
        self.plan.methods[y] = Method.GEMM
        return math.prod(factors, start=y)

    def _widened(self, x: Tensor, shape: Shape) -> Tensor:
        """`x` with zeros after it."""
        if shape == x.shape:
            return x
        return self._once(ops.copy, self._once(embed, x, ranges=tuple(map(range, x.shape)), shape=shape))

    def _aligned_gemm(self, node: Tensor, x: Tensor, other: Tensor) -> Tensor:
        """A large GEMM on operands whose channels are padded to whole vectors, or it would load them one by one."""
        plan, geometry, engine = self.plan, node.attrs["geometry"], engine_for(node, self.plan)
        assert engine is not None
        work = products(node, plan.batch) / plan.machine.units
        if geometry.groups > 1 or x.dtype == "int8" or work < plan.options.align_from:
            return self._gemm(node, x, other)

        def aligned(channels: int) -> int:
            scattered = channels % VECTOR_WORDS and channels >= _GEMM_CHANNELS
            return round_up(channels, engine.chunk) if scattered else channels

        if node.op is not scatter:
            geometry = geometry._replace(wide_channels=aligned(geometry.wide_channels))
        if node.op is not gather:
            geometry = geometry._replace(narrow_channels=aligned(geometry.narrow_channels))
        if geometry == node.attrs["geometry"]:
            return self._gemm(node, x, other)
        x = self._widened(x, geometry.narrow_shape if node.op is scatter else geometry.wide_shape)
        other = self._widened(other, geometry.narrow_shape if node.op is weight_gradient else geometry.weight_shape)
        y = self._gemm(node.op(x, other, geometry=geometry), x, other)
        return y if y.shape == node.shape else extract(y, ranges=tuple(map(range, node.shape)))

    def pack_cell_weights(self, match: Match) -> Tensor:
        """A loop on packed copies of the weights that its cell reads at each step."""
        node, body = match.node, match.node.attrs["body"]
        operands = dict(zip(body.graph[0], node.inputs, strict=True))
        for x, (innermost, element) in _cell_weight_formats(body, self.plan).items():
            operands[x] = self._once(ops.pack_weight, operands[x], innermost=innermost, element=element.value)
        return node.with_inputs(list(operands.values()))

    def select_kernel(self, match: Match) -> Tensor:
        """A linear op in the form for its method, with its bias added separately."""
        node = match.node
        (x, other, *bias), geometry, method = node.inputs, node.attrs["geometry"], self._method(node)
        if method is Method.GEMM:
            y = self._aligned_gemm(node, x, other)
        elif method is Method.STENCIL and node.op is weight_gradient:
            y = _weight_gradient_as_sum(self._activation(x), self._activation(other), geometry)
        else:
            scattered = node.op is scatter and math.prod(other.shape[2:]) > 1 and not is_dense(geometry)
            large = products(node, self.plan.batch) >= _PACKED_DECONVOLUTION
            # A stride phase takes taps that lie apart, so only its channels can be loaded as vectors.
            if method is Method.DIRECT and scattered and large and other.shape[1] % VECTOR_WORDS == 0:
                element = Element.INT32 if other.dtype == "int8" else Element.FLOAT32
                other = self._once(ops.pack_weight, other, innermost=WEIGHT_WIDE_AXIS, element=element.value)
            y = node.op(self._activation(x), self._activation(other) if other.batched else other, geometry=geometry)
            self.plan.methods[y] = method
        return y + per_channel(bias[0], y) if bias else y


def lower(program: Program, plan: PlanTensors) -> Program:
    expansions: dict[Op[...], Callable[[Tensor], Tensor]] = dict.fromkeys(LINEAR_OPS, _without_table)
    expansions[batch_size] = lambda _: as_tensor(plan.batch)
    program = program.lower(keep={channel_mean, channel_variance, warp}, expansions=expansions)
    program = program.apply_rules("pooled_sums", [sum_by_window])
    selection = _Selection(program, plan)
    rules = [
        Rule("select_linear_kernel", LINEAR_OPS, selection.select_kernel),
        Rule("pack_cell_weights", (loop,), selection.pack_cell_weights),
    ]
    program = program.apply_rules("vulkan_lowering", [*rules, _concat_as_tree])
    plan.methods |= {node: Method.ADD_ROWS for node in program.nodes if node.op is add_rows}
    plan.methods |= {node: _product_method(node, plan) for node in program.nodes if node.op is matrix_product}
    return program
