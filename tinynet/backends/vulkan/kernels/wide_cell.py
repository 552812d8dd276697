"""The kernels for a dense cell whose one dense layer has too many weights for one multiprocessor.

Contract: the first stage begins the loop's first step: it leaves the states and the dense layer's operand in buffers.
The second is dispatched once for each step. It multiplies, finishes that step, and begins the next in the same way.

The product is a GEMM on the whole device. Its columns are ordered by unit and then by gate, so that a tile holds all
the gates of its units. The buffers have two halves, which swap roles at every step.
"""

from collections.abc import Sequence

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.cell_formulas import Elements, Unit
from tinynet.backends.vulkan.kernels.elementwise import THREADS
from tinynet.backends.vulkan.kernels.fragments import Engine
from tinynet.backends.vulkan.kernels.gemm import GemmLoop
from tinynet.backends.vulkan.kernels.gemm_problem import GemmShape, OperandFormat, Place
from tinynet.backends.vulkan.kernels.gemm_tile import GemmTile
from tinynet.backends.vulkan.kernels.group import Stage
from tinynet.backends.vulkan.kernels.loop_body import LoopRun
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import ZERO, Coordinates, Index, assume_below, variable, within
from tinynet.backends.vulkan.spirv.values import Value, select
from tinynet.ir.tensor import Spec, Tensor
from tinynet.ops.convolution import gather
from tinynet.ops.movement import storage
from tinynet.passes.loops import Body, placeholder


def _in_half(at: Coordinates, turn: Index) -> Coordinates:
    return (at[0], turn % 2, *at[1:])


class _StepProduct:
    """The dense layer in one step, as a `GemmProblem`."""

    groups = phase_count = 1

    def __init__(self, layer: Tensor, width: int, operand: Tensor, weight: Tensor, turn: Index = ZERO) -> None:
        self.operands: Sequence[Tensor] = operand, weight
        self._layer, self._width, self._turn, self.gates = layer, width, turn, layer.size // width

    def image_at(self, group: Index, phase: Index, line: Index, column: Index, cell: Index, term: Index) -> Coordinates:
        return _in_half((line, term), self._turn)

    def weight_at(self, group: Index, phase: Index, channel: Index, tap: Index, term: Index) -> Place:
        (_, row), exists = self.output_at(group, phase, ZERO, ZERO, channel)
        return (ZERO, row, term) if self._layer.op is gather else (ZERO, term, row), exists

    def output_at(self, group: Index, phase: Index, line: Index, column: Index, channel: Index) -> Place:
        unit, gate = divmod(channel, self.gates)
        return (line, gate * self._width + unit), within(unit, self._width)

    def shape(self, plan: PlanTensors) -> GemmShape:
        (operand, weight), depth, outputs = self.operands, self._layer.inputs[0].size, self._layer.size
        run = depth if self._layer.op is gather else outputs if self.gates == 1 else 1
        a = OperandFormat(True, depth, plan.element(operand))
        b = OperandFormat(self._layer.op is gather, run, plan.element(storage(weight)))
        return GemmShape(False, plan.batch, 1, 1, 1, 1, depth, outputs, 1, a, b)


class WideCell:
    def __init__(self, body: Body, layer: Tensor, width: int, run: LoopRun, plan: PlanTensors, engine: Engine) -> None:
        self.body, self.layer, self.width, self.run, self.plan, self.engine = body, layer, width, run, plan, engine
        self.states = {x: placeholder(Spec((2, *x.shape), True)) for x in body.graph[0][: body.states]}
        self.operand = placeholder(Spec((2, layer.inputs[0].size), True))
        self.weight = run.operands[body.graph[0].index(layer.inputs[1])]
        plan.named.update([self.operand, *self.states.values()])
        if engine.on_matrix_units:
            plan.elements[self.operand] = engine.stored_element
        self.gates, self.shape = layer.size // width, self._product(ZERO).shape(plan)

    def _product(self, turn: Index) -> _StepProduct:
        return _StepProduct(self.layer, self.width, self.operand, self.weight, turn)

    def sum_words(self, tile: GemmTile) -> int:
        """The shared memory for all the sums of a tile."""
        return int(tile.warps_k * tile.m * tile.sums_pitch(self.shape))

    def _with_inputs(self, unit: Unit, states: Elements, turn: Index) -> Elements:
        return unit.load([x for x in unit.vectors if x not in self.states], turn) | states

    def _begin_step(self, unit: Unit, states: Elements, turn: Index) -> None:
        evaluator, x = unit.evaluator(self._with_inputs(unit, states, turn), {}), self.layer.inputs[0]
        unit.store(self.operand, x, [(_in_half(at, turn), evaluator.value(x, at)) for at in unit.points(x)])
        for state, buffer in self.states.items():
            unit.store(buffer, state, [(_in_half(at, turn), states[state, at]) for at in unit.points(state)])
        unit.store_sequences(evaluator, 0, turn)

    def _write_start(self, access: TensorAccess, workgroup: Index) -> None:
        job, jobs = workgroup * THREADS + access.shader.thread, self.plan.batch * self.width
        with access.shader.when(within(job, jobs)):
            unit = Unit(self.body, self.width, access, self.run, *divmod(assume_below(job, jobs), self.width))
            self._begin_step(unit, unit.load(self.states, ZERO), ZERO)

    def _write_unit(self, unit: Unit, tile: GemmTile, first_sum: Index, turn: Index) -> None:
        """`first_sum` is where the first part of this unit's first gate lies in shared memory."""
        access, steps, width = unit.outer, self.run.steps, self.engine.vector_words
        memory, part_words = access.writer.shared(width, self.sum_words(tile)), tile.m * tile.sums_pitch(self.shape)

        def shared_word(position: Index) -> Value:
            vector, place = divmod(position, width)  # shared memory is read in whole vectors
            words = [memory.load(vector * width + i, Element.FLOAT32) for i in range(width)]
            if not place.terms:
                return words[place.offset]
            for i, word in enumerate(words[1:], 1):
                words[0] = select(place.value.equals(i), word, words[0])
            return words[0]

        def partial_sums(at: Coordinates) -> list[Value]:
            gate = unit.points(self.layer).index(at)
            return [shared_word(first_sum + (gate + part * part_words)) for part in range(tile.warps_k)]

        places = [(x, at) for x in self.states for at in unit.points(x)]
        states = {(x, at): access.load(self.states[x], _in_half(at, turn)) for x, at in places}
        evaluator = unit.evaluator(self._with_inputs(unit, states, turn), {self.layer: partial_sums})
        following = {key: access.shader.pin(value) for key, value in unit.next_states(evaluator).items()}
        with access.shader.when(within(turn + 1, steps)):
            self._begin_step(unit, following, assume_below(turn + 1, steps))
        with access.shader.when(within(turn - (steps - 1), 1)):
            unit.store_final_states(following)
        unit.store_sequences(evaluator, 1, turn)

    def _write_step(self, access: TensorAccess, workgroup: Index, tile: GemmTile) -> None:
        shader, engine, units = access.shader, self.engine, tile.n // self.gates
        turn = variable(shader.push_constants(1)[0], self.run.steps)
        sums = GemmLoop(self._product(turn), self.shape, engine, tile).write(access, workgroup)
        sums.spill(self.shape, engine, tile, tile.fragments(self.shape, engine)[0], 0)
        shader.barrier()
        with shader.loop(ceil_div(tile.m * units, shader.threads)) as round_:
            row, own = divmod(round_ * shader.threads + shader.thread, units)
            sample, number = sums.block.m * tile.m + row, sums.block.n * units + own
            with shader.when(within(row, tile.m) + within(sample, self.plan.batch) + within(number, self.width)):
                place = assume_below(sample, self.plan.batch), assume_below(number, self.width)
                unit = Unit(self.body, self.width, access, self.run, *place)
                self._write_unit(unit, tile, row * tile.sums_pitch(self.shape) + own * self.gates, turn)

    def stages(self, tile: GemmTile, nanoseconds: float) -> list[Stage]:
        """`tile` holds whole units, and takes so long in one step."""
        run, buffers, costs = self.run, [self.operand, *self.states.values()], self.plan.machine.stream
        operands = list(map(storage, run.operands))
        workgroups = ceil_div(self.plan.batch * self.width, THREADS)
        start = Stage("start of a loop", THREADS, workgroups, costs.turn_latency, self._write_start)
        start.reads, start.writes = operands, buffers
        steps = Stage(
            f"loop of {run.steps} dispatches, GEMM {'×'.join(map(str, self.shape.sizes))} in {self.engine}, {tile}",
            tile.warps * self.engine.warp,
            tile.workgroups(self.shape),
            run.steps * (nanoseconds + costs.barrier),
            lambda access, workgroup: self._write_step(access, workgroup, tile),
            subgroups=self.engine.on_matrix_units,
            reads=[*operands, *buffers],
            writes=[*run.sequences.values(), *(y for y in run.final if y is not None)],
            repeats=run.steps,
        )
        return [start, steps]
