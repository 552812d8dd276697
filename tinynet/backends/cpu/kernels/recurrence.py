"""Calls of the kernels for recurrent layers, which put the units across the lanes.

Input: a `fused_recurrence` or `fused_recurrence_gradient` node, and its results.
Output: copies that pack the weights and turn sequences into rows, one call for all steps, and copies of the results.
Invariant: a thread takes the same samples in every call, and the partial sums of the gradients add in a fixed order.
Method: as in oneDNN, each step is a GEMM of the samples' states and the packed weights, and then one pass over the
gates. Threads divide the samples, which are independent, so there is no barrier between steps.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.cpu.buffers import SETUP_STAGE, BufferRef, conflict_free_stride, whole_cache_lines
from tinynet.backends.cpu.kernels.copy import emit_clear
from tinynet.backends.cpu.kernels.elementwise import emit_reduce_partials
from tinynet.backends.cpu.kernels.packing import Packing
from tinynet.backends.cpu.layout import Layout
from tinynet.backends.cpu.machine import Target
from tinynet.backends.cpu.plan_builder import Fields
from tinynet.ir.tensor import Spec, Tensor, private_op
from tinynet.ops.recurrent import CELLS

OUTPUTS = -1  # the index of the result that has the first state at every step
_SEQUENCE, _WEIGHT_IH, _WEIGHT_HH, _BIAS_IH, _BIAS_HH = range(5)  # positions among the operands
WEIGHTS = range(_WEIGHT_IH, _BIAS_HH + 1)
_CHUNK_ROWS = 96  # the K of a weight gradient's GEMM, whose panel of B should stay in L1


@private_op
def fused_recurrence(*operands: Tensor, cell: str, reverse: bool, masked: bool) -> Spec:
    """The steps of a `recurrence`. Each `fused_result` is a final state, or the `OUTPUTS`.

    All operands but the weights are batched, and the initial states are given. If the cell adds its projections,
    `bias_ih` is the sum of both biases.
    """
    return Spec((), True)


@private_op
def fused_recurrence_gradient(forward: Tensor, *operands: Tensor) -> Spec:
    """The backward pass, from any mask, the gradients of all final states and, if there is one, that of the outputs.

    Each `fused_result` is the gradient of the forward pass's operand at its index.
    """
    return Spec((), True)


def forward_pass_of(node: Tensor) -> Tensor:
    """The `fused_recurrence` that a node is, or whose gradient it is."""
    return node if node.op is fused_recurrence else node.inputs[0]


def recurrence_cycles(target: Target, node: Tensor, samples: int, threads: int) -> float:
    """The estimated time for a thread group to take the samples of a block through all steps."""
    machine, width, own = target.machine, target.simd_width, ceil_div(samples, threads)
    x, weight_ih, weight_hh, *_ = forward_pass_of(node).inputs
    gate_vectors, passes = ceil_div(weight_hh.shape[0], width), 1 if node.op is fused_recurrence else 2
    multiplying = own * (passes * weight_ih.size + (passes - 1) * weight_hh.size) / width / machine.fmas_per_cycle
    # Each step reads all recurrent weights, which few samples cannot hide.
    stays_in_l2 = 2 * weight_hh.size <= machine.l2_words
    loading = machine.recurrent_load_cycles * (1 if stays_in_l2 else machine.recurrent_far_factor)
    recurring = weight_hh.size / width * max(own / machine.fmas_per_cycle, loading)
    gating = own * gate_vectors * machine.gate_cycles_per_vector
    return x.shape[1] * (multiplying + recurring + gating + machine.recurrent_step_cycles)


class _Rows(NamedTuple):
    """A sequence with its channels across the lanes, in a ring of `slots` steps. See StepRows in plan.h."""

    start: BufferRef
    slots: int
    width: int


class _RecurrenceEmitter:
    """Emits either pass of one recurrent layer. Rows go by the names of their fields in RecurrenceArgs."""

    def __init__(self, layout: Layout, forward: Tensor, static_weights: bool) -> None:
        builder = self.builder = layout.builder
        self.layout, self.operands, self.attrs = layout, forward.inputs, forward.attrs
        self.cell = CELLS[forward.attrs["cell"]]
        self.features, self.steps = forward.inputs[_SEQUENCE].shape
        self.gate_words, self.units = forward.inputs[_WEIGHT_HH].shape
        self.first_state = WEIGHTS.stop + forward.attrs["masked"]
        self.shards = min(builder.group_size, builder.lanes)
        self.chunk_steps = min(self.steps, ceil_div(_CHUNK_ROWS * self.shards, builder.lanes))
        self.weight_stage = SETUP_STAGE if static_weights else builder.stage.previous()

    def new_rows(self, slots: int, words: int) -> _Rows:
        """Empty rows for `slots` steps, with `words` channels for each sample."""
        builder = self.builder
        width = conflict_free_stride(round_up(words, builder.simd_width))
        return _Rows(builder.allocate(slots * builder.lanes * width, batched=True), slots, width)

    def rows_field(self, rows: _Rows, *, writes: bool) -> Fields:
        ref = self.builder.write(rows.start) if writes else self.builder.read(rows.start)
        return {"ref": ref, "slots": rows.slots, "width": rows.width}

    def move(self, tensor: Tensor, rows: _Rows, slot: int = 0, *, to_rows: bool) -> _Rows:
        """Copy a state or a sequence to the slots from `slot` on, or back. Slots are in the order of processing."""
        builder, view, reverse = self.builder, self.layout.view(tensor), self.attrs["reverse"]
        fields = {
            "tensor": builder.read(view.start) if to_rows else builder.write(view.start),
            "rows": self.rows_field(rows, writes=to_rows),
            "channels": view.channels,
            "channel_stride": view.stride,
            "steps": view.cells,
            "first_slot": slot + (view.cells - 1) * reverse,
            "slot_step": -1 if reverse else 1,
            "to_rows": to_rows,
        }
        builder.call(lib.KERNEL_STEP_ROWS, fields, self.shards)
        return rows

    def as_rows(self, tensor: Tensor) -> _Rows:
        """A copy of a state or a sequence as rows."""
        channels = tensor.shape[0]
        return self.move(tensor, self.new_rows(tensor.size // channels, channels), to_rows=True)

    def gates_across_lanes(self, position: int) -> Packing:
        """The packing of a weight or a bias for the forward pass, which is also that of its gradient."""
        inputs = self.operands[position].size // self.gate_words
        return Packing(1, 0, self.gate_words, inputs, [(inputs, 1)], self.builder.simd_width)

    def inputs_across_lanes(self, position: int) -> Packing:
        """The packing of a weight for the backward pass."""
        inputs = self.operands[position].shape[1]
        return Packing(1, 0, inputs, 1, [(self.gate_words, inputs)], self.builder.simd_width)

    def pack(self, packings: Mapping[int, Packing]) -> dict[int, BufferRef]:
        """Pack the operands at the given positions."""
        return {
            position: packing.pack(self.builder, self.layout.start(self.operands[position]), self.weight_stage)
            for position, packing in packings.items()
        }

    def new_partial_sums(self, words: int) -> BufferRef:
        """A buffer with a cleared partial sum of `words` words for each shard of each thread group."""
        start = self.builder.allocate(words * self.shards * self.builder.thread_groups, batched=False)
        emit_clear(self.builder, start, words * self.shards, partial_sum=True)
        return start

    def call(self, kernel: int, fields: Fields, read: Mapping[str, _Rows], written: Mapping[str, _Rows]) -> None:
        """Add the call for all steps, with the rows that it reads and writes and any further `fields`."""
        builder = self.builder
        fields |= {name: self.rows_field(rows, writes=name in written) for name, rows in {**read, **written}.items()}
        if self.attrs["masked"]:
            mask, reverse = self.layout.start(self.operands[WEIGHTS.stop]), self.attrs["reverse"]
            fields["mask"] = builder.read(mask.shifted((self.steps - 1) * builder.lanes * reverse))
            fields["mask_step"] = -builder.lanes if reverse else builder.lanes
        sizes = {"steps": self.steps, "chunk_steps": self.chunk_steps, "features": self.features, "units": self.units}
        cell = getattr(lib, f"CELL_{self.attrs['cell'].upper()}")
        remark = f"{self.attrs['cell']}, {self.steps} steps in chunks of {self.chunk_steps}"
        builder.call(kernel, fields | sizes | {"cell": cell}, self.shards, remark=remark)

    def forward(self, results: Mapping[int, Tensor], trains: bool) -> dict[str, _Rows]:
        """Emit the forward pass, and return what the backward pass reads."""
        has_gates, all_states = self.cell.gates > 1, self.steps + 1
        rows = {
            "h": self.new_rows(all_states if trains or OUTPUTS in results else 1, self.units),
            "gates": self.new_rows(self.steps if trains and has_gates else self.chunk_steps, self.gate_words),
        }
        if has_gates:
            rows["c"] = self.new_rows(all_states if trains else 1, self.units)
        for name, state in zip("hc", self.operands[self.first_state :], strict=False):
            self.move(state, rows[name], to_rows=True)
        x = {"x": self.as_rows(self.operands[_SEQUENCE])}
        scratch = {} if self.cell.adds_projections else {"recurrent_gates": self.new_rows(1, self.gate_words)}
        used = WEIGHTS[:-1] if self.cell.adds_projections else WEIGHTS  # `bias_ih` then includes `bias_hh`
        packings = {position: self.gates_across_lanes(position) for position in used}
        refs = {position: self.builder.read(start) for position, start in self.pack(packings).items()}
        self.call(lib.KERNEL_RECURRENCE, _projections(refs, packings), x, rows | scratch)
        for index, result in results.items():
            name, slot = ("h", 1) if index == OUTPUTS else ("hc"[index], self.steps)
            self.move(result, rows[name], slot, to_rows=False)
        return x | rows

    def backward(self, gradients: Sequence[Tensor], results: Mapping[int, Tensor], kept: Mapping[str, _Rows]) -> None:
        """Emit the backward pass, from the `gradients` of the results and the rows that `forward` has `kept`."""
        builder, states = self.builder, self.cell.states
        has_output_gradient = len(gradients) > states
        read = {**kept, "dy": self.as_rows(gradients[states])} if has_output_gradient else kept
        written = dict(zip(("dh", "dc"), map(self.as_rows, gradients[:states]), strict=False))
        for name in ("d_gates",) if self.cell.adds_projections else ("d_gates", "recurrent_gates"):
            written[name] = self.new_rows(self.chunk_steps, self.gate_words)
        packings = {_WEIGHT_HH: self.inputs_across_lanes(_WEIGHT_HH)}
        if _SEQUENCE in results:
            written["dx"] = self.new_rows(self.steps, self.features)
            packings[_WEIGHT_IH] = self.inputs_across_lanes(_WEIGHT_IH)
        packed = self.pack(packings)

        # Biases that are only added have the same gradient.
        summed_as = {position: position for position in results if position in WEIGHTS}
        if self.cell.adds_projections and _BIAS_HH in results:
            summed_as[_BIAS_HH] = _BIAS_IH
        sum_packings = {position: self.gates_across_lanes(position) for position in summed_as.values()}
        words = {position: whole_cache_lines(packing.words) for position, packing in sum_packings.items()}
        sums = {position: self.new_partial_sums(size) for position, size in words.items()}
        sum_refs = {position: builder.write_partials(sums[position], words[position], self.shards) for position in sums}
        fields = _projections({position: builder.read(start) for position, start in packed.items()}, packings)
        fields |= {f"d_{name}": field for name, field in _projections(sum_refs, sum_packings).items()}
        self.call(lib.KERNEL_RECURRENCE_GRADIENT, fields, read, written)

        for position, name in {_SEQUENCE: "dx", self.first_state: "dh", self.first_state + 1: "dc"}.items():
            if position in results:
                self.move(results[position], written[name], to_rows=False)
        stage = builder.stage.next()
        for position, start in sums.items():
            emit_reduce_partials(builder, start, words[position], self.shards, check_finite=False, stage=stage)
        for position, source in summed_as.items():
            sum_packings[source].unpack(builder, sums[source], self.layout.start(results[position]), stage)


def _projections(refs: Mapping[int, Fields], packings: Mapping[int, Packing]) -> Fields:
    """Both Projections of plan.h, with those weights and biases that have a Ref."""
    fields: Fields = {}
    for name, weight, bias in (("input", _WEIGHT_IH, _BIAS_IH), ("recurrent", _WEIGHT_HH, _BIAS_HH)):
        fields[name] = {"bias": refs[bias]} if bias in refs else {}
        if weight in refs:
            fields[name] |= {"weight": refs[weight], "vector_stride": packings[weight].channel_block_words}
    return fields


def emit_recurrence(
    layout: Layout, node: Tensor, results: Mapping[int, Tensor], trains: bool, static_weights: bool
) -> None:
    """Compute the `results` of either pass. A forward pass that `trains` keeps what its gradient needs."""
    forward = forward_pass_of(node)
    emitter = _RecurrenceEmitter(layout, forward, static_weights)
    if node is forward:
        layout.kept_for_gradient[node] = emitter.forward(results, trains)
    else:
        emitter.backward(node.inputs[1 + forward.attrs["masked"] :], results, layout.kept_for_gradient[forward])
