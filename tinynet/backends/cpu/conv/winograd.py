"""Calls of the fused Winograd kernels.

Input: the operands of a gather, a scatter or a weight gradient, and its `WinogradPlan`.
Output: a call for each phase and each slice of the channels, and calls that transform the filters.
Invariant: the first call for an output cell adds the bias, later ones add to the cell, and only the last clamps it.
Method: Winograd's minimal filtering (Lavin and Gray, 2016), which takes up to four times fewer multiplications than
direct convolution. Both images keep their plain layout, except that one sample is split into its phases, if it has any.
"""

import copy
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple, TypeAlias

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import SETUP_STAGE, BufferRef, Stage
from tinynet.backends.cpu.conv.neighbours import Activation, ClampSums
from tinynet.backends.cpu.conv.operands import LinearOperands
from tinynet.backends.cpu.conv.partial_sums import PartialSums
from tinynet.backends.cpu.conv.polyphase import PolyphaseBuffer
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.conv.winograd_plan import FilterTransform, Phase, WinogradPlan, image_buffers
from tinynet.backends.cpu.fused_ops import NO_EPILOGUE
from tinynet.backends.cpu.kernels.packing import Packing, pack_channel_vectors
from tinynet.backends.cpu.layout import TensorView
from tinynet.backends.cpu.plan_builder import Fields, PlanBuilder

_MIN_GROUPS_PER_PIECE = 8  # in NCHWc layout, where the last group of tiles in each shard may be nearly empty
_MIN_TRANSFORMS_OF_PACKED_FILTERS = 4  # in a step; fewer would not repay the copy that packs them

_Cells: TypeAlias = tuple[int, int]  # along one axis: the first, and the step to the next


def _slices(channels: int, size: int) -> list[range]:
    return [range(start, min(start + size, channels)) for start in range(0, channels, size)]


class _Image(NamedTuple):
    """The part of an image that one call uses."""

    start: BufferRef
    fields: Fields  # of a WinogradImage, apart from its Ref


def _image(view: TensorView, buffer: PolyphaseBuffer, channels: range, rows: _Cells, columns: _Cells) -> _Image:
    """Some channels and cells of an image that `view` holds in the layout `buffer`."""
    fields: Fields = {"channels": len(channels), "channel_stride": view.stride}
    phase = 0  # the number of the buffer's stride phase that holds the cells, with the column phase changing fastest
    for name, axis, (start, step) in ("rows", buffer.rows, rows), ("columns", buffer.columns, columns):
        fields[name] = axis.length, start // axis.stride, step // axis.stride
        phase = phase * axis.stride + start % axis.stride
    return _Image(view.start.shifted(channels.start * view.stride + phase * buffer.phase_stride), fields)


def _images(
    conv: ConvProblem, phase: Phase, x: TensorView, y: TensorView, inputs: range, outputs: range
) -> tuple[_Image, _Image]:
    """The input and the output of one call. `x` and `y` have the layouts of `image_buffers`."""
    x_buffer, y_buffer = image_buffers(conv, phase, x.lanes)
    axes = phase.y, phase.x
    return (
        _image(x, x_buffer, inputs, *((axis.input_start, axis.input_step) for axis in axes)),
        _image(y, y_buffer, outputs, *((axis.outputs.start, axis.outputs.step) for axis in axes)),
    )


def _read_image(builder: PlanBuilder, image: _Image, channels: range, activation: Activation | None) -> Fields:
    """The addresses of an image that the next call reads."""
    fields = {"ref": builder.read(image.start)}
    return fields | {"activation": activation.fields(builder, channels.start)} if activation else fields


def _shape_fields(conv: ConvProblem, plan: WinogradPlan, phase: Phase, x: _Image, y: _Image) -> Fields:
    """The fields of WinogradArgs for one call, apart from its addresses, its filters' strides and its epilogue."""
    return {
        "input": x.fields,
        "output": y.fields,
        "filters": {
            "taps": len(phase.taps),
            "rows": len(phase.y.taps),
            "columns": len(phase.x.taps),
            "first_tap": phase.y.taps[0] * conv.x.kernel + phase.x.taps[0] - phase.taps.start,
            "row_step": phase.y.tap_step * conv.x.kernel,
            "column_step": phase.x.tap_step,
        },
        "tile_vectors": phase.tile_vectors,
        "per_row": phase.per_row,
        "form": plan.form,
        "group": plan.group,
        "arithmetic": plan.arithmetic,
        **plan.tile._asdict(),
    }


def _remark(builder: PlanBuilder, plan: WinogradPlan, inputs: range, outputs: range) -> str:
    across_lanes = "samples" if builder.lanes > 1 else "tiles"
    return f"{plan}, {across_lanes} across lanes, {len(inputs)} to {len(outputs)} channels"


class _Filters(NamedTuple):
    """Filters before their transform. If a tap takes several words, they are packed, with inputs across the lanes."""

    start: BufferRef
    input_stride: int
    output_stride: int
    tap_words: int = 1

    @classmethod
    def plain(cls, conv: ConvProblem, weight: BufferRef) -> "_Filters":
        return cls(weight, conv.weight_in_stride, conv.weight_out_stride)

    def part(self, output: int, input_: int, tap: int) -> "_Filters":
        """The filters that begin at an output channel, an input channel and a tap."""
        offset = output * self.output_stride + input_ * self.input_stride + tap * self.tap_words
        return self._replace(start=self.start.shifted(offset))

    def fields(self, builder: PlanBuilder) -> Fields:
        strides = {"input_stride": self.input_stride, "output_stride": self.output_stride}
        return strides | {"ref": builder.read(self.start), "packed": self.tap_words > 1}


def _filters_for(
    builder: PlanBuilder, conv: ConvProblem, weight: BufferRef, plan: WinogradPlan, stage: Stage
) -> _Filters:
    """The filters that the transforms read: the weights as they are, or a copy that is packed in `stage`.

    The copy spares each transform a transposition. It is made if a step transforms the filters often, and its
    activations take more memory than the copy does.
    """
    transforms = len(plan.phases) * (1 if plan.filters is FilterTransform.AHEAD else builder.blocks)
    is_small = conv.weights_per_group <= conv.sample_words * builder.lanes * builder.blocks
    if transforms < _MIN_TRANSFORMS_OF_PACKED_FILTERS or not is_small:
        return _Filters.plain(conv, weight)
    width = builder.simd_width
    if conv.weight_in_stride > conv.weight_out_stride:  # the axes keep their order, so that the copy reads long runs
        packing = Packing(1, 0, conv.inputs, conv.weight_in_stride, [(conv.outputs * conv.taps, 1)], width)
        output_stride = conv.taps * width
    else:
        taps = [(conv.taps, 1)]
        packing = Packing(conv.outputs, conv.weight_out_stride, conv.inputs, conv.weight_in_stride, taps, width)
        output_stride = packing.group_words
    return _Filters(packing.pack(builder, weight, stage), packing.channel_block_words // width, output_stride, width)


def _emit_filters(
    builder: PlanBuilder,
    plan: WinogradPlan,
    fields: Fields,
    weights: _Filters,
    words: int,
    kernel: int,
    stage: Stage,
) -> BufferRef:
    """Transform the filters of the call that `fields` describes into so many words."""
    transformed = builder.allocate(words, batched=stage.batched)
    filters = fields["filters"] | weights.fields(builder)
    fields = copy.deepcopy(fields) | {"filters": filters, "transformed": builder.write(transformed)}
    if plan.arithmetic.is_balanced:
        fields["scratch"] = builder.scratch(plan.a_words(fields["input"]["channels"], builder.simd_width))
    cycles = words / builder.simd_width * builder.machine.winograd_filter_cycles_per_point
    shards = builder.shards(cycles, stage, pieces=fields["output"]["channels"] / plan.tile.mr)
    builder.call(kernel, fields, shards, stage)
    return transformed


def _completes(conv: ConvProblem, phase: Phase, inputs: range) -> bool:
    """Whether a call is the last that adds to its outputs."""
    return inputs.stop == conv.inputs and phase.y.is_last and phase.x.is_last


def _epilogue_fields(
    builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, phase: Phase, inputs: range, outputs: range
) -> Fields:
    """What one call adds to its results, and their activation."""
    completes = _completes(conv, phase, inputs)
    epilogue = operands.epilogue if completes else NO_EPILOGUE
    bounds: Fields = {"low": epilogue.low, "high": epilogue.high}
    if completes and len(operands.vectors) > 1:
        bounds["slopes"] = builder.read(operands.vectors[1].shifted(outputs.start))
    if inputs.start or not (phase.y.is_first and phase.x.is_first):
        return bounds | {"init": lib.INIT_RESULT}
    if not operands.vectors:
        return bounds | {"init": lib.INIT_ZERO}
    return bounds | {"init": lib.INIT_M_BIAS, "bias": builder.read(operands.vectors[0].shifted(outputs.start))}


def _splits_tiles(builder: PlanBuilder, plan: WinogradPlan, phase: Phase, outputs: range, shards: int) -> bool:
    """Whether shards divide the tiles. Otherwise they divide the output channels, and each transforms all inputs."""

    def efficiency(items: int) -> float:
        return items / (ceil_div(items, shards) * shards)

    panels, repeated = ceil_div(len(outputs), plan.tile.mr), builder.machine.winograd_repeated_transform_efficiency
    return efficiency(ceil_div(phase.tile_vectors, plan.group)) >= repeated * efficiency(panels)


def _tiles_per_run(builder: PlanBuilder, plan: WinogradPlan, shards: int) -> int:
    """The multiple of tile vectors at which shards are cut. Stealable shards are small, so they keep groups whole."""
    return plan.group if shards > builder.group_size else 1


def emit_winograd(
    builder: PlanBuilder,
    conv: ConvProblem,
    operands: LinearOperands,
    plan: WinogradPlan,
    weight_stage: Stage,
    activation: Activation | None,
    clamp: ClampSums | None,
) -> None:
    """Compute a gather or a scatter. If the plan transforms the filters ahead, that happens in `weight_stage`.

    The kernel applies `activation` to the input as it loads it, and the gradient of `clamp` to the result.
    """
    filter_stage = weight_stage if plan.filters is FilterTransform.AHEAD else builder.stage
    x_buffer, y_buffer = image_buffers(conv, plan.phases[0], builder.lanes)
    x, y = x_buffer.split(builder, operands.x), y_buffer.allocate(builder, operands.y)
    width, weights = builder.simd_width, _filters_for(builder, conv, operands.weight, plan, weight_stage)
    calls = list(itertools.product(_slices(conv.outputs, plan.outputs), _slices(conv.inputs, plan.inputs), plan.phases))
    cycles = plan.cycles / len(calls)
    transformed: dict[Hashable, BufferRef] = {}  # the phases of a dilation share their filters
    for outputs, inputs, phase in calls:
        source, target = _images(conv, phase, x, y, inputs, outputs)
        fields = _shape_fields(conv, plan, phase, source, target)
        filters = weights.part(outputs.start, inputs.start, phase.taps.start)
        tile_words = plan.b_words(len(inputs), width)
        if plan.filters is FilterTransform.FUSED:
            fields["filters"] |= filters.fields(builder)
            panel = builder.scratch(plan.a_words(len(inputs), width), offset=tile_words)
            fields |= {"transformed": panel, "fuses_filters": True}
        else:
            panel_words = plan.a_words(plan.arithmetic.words(len(inputs)), width)
            key, words = (filters, phase.y.taps, phase.x.taps), ceil_div(len(outputs), plan.tile.mr) * panel_words
            if key not in transformed:
                transformed[key] = _emit_filters(
                    builder, plan, fields, filters, words, lib.KERNEL_WINOGRAD_FILTERS, filter_stage
                )
            fields["transformed"] = builder.read(transformed[key])
        fields["input"] |= _read_image(builder, source, inputs, activation)
        fields["output"]["ref"] = builder.write(target.start)
        fields |= _epilogue_fields(builder, conv, operands, phase, inputs, outputs)
        if clamp and _completes(conv, phase, inputs):
            fields["clamp"] = clamp.fields(outputs.start)
        fields["scratch"] = builder.scratch(tile_words)
        shards = builder.shards(cycles)
        if _splits_tiles(builder, plan, phase, outputs, shards):
            shards = builder.shards(cycles, pieces=ceil_div(phase.tile_vectors, plan.group))
            fields["split_tiles"] = _tiles_per_run(builder, plan, shards)
        remark = _remark(builder, plan, inputs, outputs)
        remark += ", filters fused" if plan.filters is FilterTransform.FUSED else ""
        builder.call(lib.KERNEL_WINOGRAD, fields, shards, remark=remark)
    y_buffer.merge(builder, y, operands.y)


def emit_nchwc_winograd(builder: PlanBuilder, conv: ConvProblem, operands: LinearOperands, plan: WinogradPlan) -> None:
    """Compute a gather or a scatter of one sample, from and to NCHWc layout."""
    x, y, width = operands.x, operands.y, builder.simd_width
    inputs, outputs, cycles = range(conv.inputs), range(conv.outputs), plan.cycles / len(plan.phases)
    shards = builder.shards(cycles)
    # Shards that divide the tiles each read all the filters, and otherwise each transform all the tiles.
    split_tiles = plan.phases[0].tile_vectors >= shards * plan.tile.mr or y.channels < shards
    if split_tiles:
        shards = builder.shards(cycles, pieces=plan.phases[0].tile_vectors / plan.tile.mr / _MIN_GROUPS_PER_PIECE)
    else:
        plan = plan._replace(tile=plan.tile._replace(nr=min(plan.tile.nr, y.channels // shards)))
    operands = operands._replace(vectors=pack_channel_vectors(builder, operands.vectors, conv.outputs, SETUP_STAGE))
    words = ceil_div(y.channels, plan.tile.nr) * plan.panel_words(conv.inputs * plan.tile.nr, width)
    transformed: dict[Hashable, BufferRef] = {}  # the phases of a dilation share their filters
    for phase in plan.phases:
        source, target = _images(conv, phase, x, y, inputs, outputs)
        fields, key = _shape_fields(conv, plan, phase, source, target), (phase.y.taps, phase.x.taps)
        if key not in transformed:
            filters = _Filters.plain(conv, operands.weight).part(0, 0, phase.taps.start)
            kernel = lib.KERNEL_WINOGRAD_NCHWC_FILTERS
            transformed[key] = _emit_filters(builder, plan, fields, filters, words, kernel, SETUP_STAGE)
        fields["input"]["ref"] = builder.read(source.start)
        fields["output"]["ref"] = builder.write(target.start)
        fields |= _epilogue_fields(builder, conv, operands, phase, inputs, outputs) | {
            "transformed": builder.read(transformed[key]),
            "scratch": builder.scratch(plan.panel_words(x.channels * plan.tile.mr, width)),
            "split_tiles": split_tiles,
        }
        builder.call(
            lib.KERNEL_WINOGRAD_NCHWC, fields, shards, remark=f"{plan}, {conv.inputs} to {conv.outputs} channels"
        )


def emit_winograd_gradient(
    conv: ConvProblem,
    wide: TensorView,
    narrow: TensorView,
    plan: WinogradPlan,
    sums: PartialSums,
    packing: Packing,
    activations: Sequence[Activation | None],
) -> None:
    """Add a block to the partial sums of a weight gradient, which have the narrow channels across the lanes.

    The kernel applies `activations` to the wide and the narrow image as it loads them.
    """
    builder, inputs, width = sums.builder, range(conv.inputs), sums.builder.simd_width
    wide_buffer, narrow_buffer = image_buffers(conv, plan.phases[0], builder.lanes)
    wide, narrow = wide_buffer.split(builder, wide), narrow_buffer.split(builder, narrow)
    sums.initialize(first_task_covers=False)
    depth = plan.group * width
    for outputs, phase in itertools.product(_slices(conv.outputs, plan.outputs), plan.phases):
        # The scratch space holds a panel of A, all panels of B and, if they are balanced, one vector of B in floats.
        b_words = ceil_div(len(outputs), plan.tile.nr * width) * plan.b_words(plan.arithmetic.words(depth), width)
        b_words += plan.panel_words(depth, width) if plan.arithmetic.is_balanced else 0
        x, dy = _images(conv, phase, wide, narrow, inputs, outputs)
        fields = _shape_fields(conv, plan, phase, x, dy)
        fields["input"] |= _read_image(builder, x, inputs, activations[0])
        fields["output"] |= _read_image(builder, dy, outputs, activations[1])
        fields["filters"] |= {
            "ref": sums.write(outputs.start // width * packing.channel_block_words + phase.taps.start * width),
            "input_stride": conv.taps * width,
            "output_stride": packing.channel_block_words,
        }
        fields["scratch"] = builder.scratch(plan.a_words(depth, width) + b_words)
        fields["split_tiles"] = _tiles_per_run(builder, plan, sums.shards) if sums.split_k else 0
        builder.call(lib.KERNEL_WINOGRAD_GRADIENT, fields, sums.shards, remark=_remark(builder, plan, inputs, outputs))
