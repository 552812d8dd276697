"""The kernel for a dense cell whose weights one multiprocessor can hold, or nearly so.

Contract: a workgroup carries a few samples through the steps of a loop, as `LoopBody` describes.

This is a persistent RNN: the weights are loaded once, and stay in registers as far as they fit. A thread keeps its
unit's states in registers too, and loads its inputs a step ahead. Only the operands of the dense layers and their
partial sums pass through shared memory, so a step has two barriers for each dense layer that waits for another.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.vulkan.kernels.cell_formulas import Unit, dense_depths, gate_width, is_dense_layer
from tinynet.backends.vulkan.kernels.expressions import Evaluator
from tinynet.backends.vulkan.kernels.loop_body import LoopBody, LoopRun
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.machine import REGISTER_STEP, WARP, Machine
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import ZERO, Coordinates, Index, Mask, clamp_below, within
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS, Store
from tinynet.backends.vulkan.spirv.shader import Variable, Variables
from tinynet.backends.vulkan.spirv.values import Value, f32, multiply_add
from tinynet.ir.tensor import Tensor
from tinynet.ops.convolution import gather
from tinynet.ops.movement import storage
from tinynet.passes.loops import Body

_MAX_SAMPLES = 4
_THREAD_COUNTS = (32, 64, 128, 256, 384, 512, 1024)
_BASE_REGISTERS = 28  # for addresses and the formulas' own values; a cell that spills takes three times as long
_SUM_CHAINS = 4  # independent sums of a thread, which hide the latency of a multiply-add
_STREAMED_WEIGHTS = 32  # that a thread loads at once, of those that its registers do not hold
_SOFTWARE_WEIGHTS = 4  # both resident and streamed, as long code is slow to compile


class ProductTile(NamedTuple):
    """A thread takes `rows` neighbouring outputs of a dense layer, and one of `parts` runs of their terms."""

    rows: int
    parts: int
    terms: int  # in a run
    resident: int  # those of them whose weights stay in registers
    nanoseconds: float

    def __str__(self) -> str:
        return f"dense, {self.rows} outputs of {self.terms} terms ({self.resident} resident) in {self.parts} parts"


def _product_tile(
    node: Tensor, samples: int, width: int, threads: int, registers: int, machine: Machine
) -> ProductTile | None:
    """The quickest tile for a dense layer whose weights and sums may take `registers` of each thread."""
    costs, outputs, depth, tiles = machine.cell, node.size, node.inputs[0].size, []
    for rows, parts in itertools.product((1, 2, 4, 8), (1, 2, 3, 4, 6, 8, 12, 16)):
        used, terms = ceil_div(outputs, rows) * parts, round_up(ceil_div(depth, parts), VECTOR_WORDS)
        if used > threads or terms * (parts - 1) >= depth:
            continue
        room = registers - rows * samples
        room = _SOFTWARE_WEIGHTS if machine.software else room - _STREAMED_WEIGHTS * (rows * terms > room)
        resident = max(min(terms, room // rows // VECTOR_WORDS * VECTOR_WORDS), 0)
        warps, streamed = ceil_div(threads, WARP), (terms - resident) * rows
        operand = costs.operand * (VECTOR_WORDS if parts == 1 else 1)  # loads from fixed addresses are not merged
        time = max(warps * rows * costs.product, warps * operand, rows * costs.serial_product) * terms * samples
        time += parts * outputs // width * costs.partial_sum + warps * rows * samples * costs.stored_sum
        time += math.hypot(streamed * used * costs.streamed_word, ceil_div(streamed, _STREAMED_WEIGHTS) * costs.load)
        tiles.append(ProductTile(rows, parts, terms, resident, time))
    return min(tiles, key=lambda tile: tile.nanoseconds, default=None)


class _Product:
    """A dense layer of the body. Its operand, and then its partial sums, lie in shared memory from `start` on."""

    def __init__(self, node: Tensor, tile: ProductTile, samples: int, start: int) -> None:
        self.node, self.tile, self.samples, self.depth = node, tile, samples, node.inputs[0].size
        self.blocks, self._start = ceil_div(node.size, tile.rows), start
        self._operand_pitch, self._sum_pitch = tile.parts * tile.terms, round_up(self.blocks * tile.rows, VECTOR_WORDS)
        self.end = start + samples * (self._operand_pitch + tile.parts * self._sum_pitch)

    def operand_at(self, sample: Index, term: Index) -> Index:
        return sample * self._operand_pitch + term + self._start

    def sum_at(self, sample: Index, part: Index, row: Index) -> Index:
        first = self._start + self.samples * self._operand_pitch
        return (sample * self.tile.parts + part) * self._sum_pitch + row + first

    def partial_sums(self, outer: TensorAccess, at: Coordinates) -> list[Value]:
        memory, (sample, row) = outer.writer.shared(1, self.end), at
        return [memory.load(self.sum_at(sample, ZERO + part, row), Element.FLOAT32) for part in range(self.tile.parts)]

    def writer(self, outer: TensorAccess, weight: Tensor) -> Callable[[], None]:
        """Loads the resident weights, and gives the function that writes one step's product."""
        shader, tile, memory = outer.shader, self.tile, outer.writer.shared(1, self.end)
        active = within(shader.thread, self.blocks * tile.parts)
        part, block = divmod(clamp_below(shader.thread, self.blocks * tile.parts), self.blocks)
        rows, first = [block * tile.rows + i for i in range(tile.rows)], part * tile.terms
        outputs = list(itertools.product(range(self.samples), range(tile.rows)))
        chains = 1 if outer.plan.machine.software else ceil_div(_SUM_CHAINS, len(outputs))

        def weights(term: Index, mask: Mask = ()) -> list[Value]:
            places = [(ZERO, row, term) if self.node.op is gather else (ZERO, term, row) for row in rows]
            return [shader.pin(Evaluator(outer, (), {}).padded(weight, at, mask)) for at in places]

        def add_term(sums: Sequence[Value], term: Index, factors: Sequence[Value], mask: Mask = ()) -> list[Value]:
            places = [self.operand_at(ZERO + sample, term) for sample in range(self.samples)]
            x = [memory.load(at, Element.FLOAT32, mask + within(term, self.depth)) for at in places]
            pairs = zip(outputs, sums, strict=True)
            return [shader.pin(multiply_add(x[sample], factors[i], total)) for (sample, i), total in pairs]

        def add_streamed(sums: Sequence[Value]) -> list[Value]:
            count, variables = tile.terms - tile.resident, Variables(shader, sums)
            at_once = _SOFTWARE_WEIGHTS if outer.plan.machine.software else _STREAMED_WEIGHTS
            unroll = min(ceil_div(at_once, tile.rows), count)
            with shader.loop(ceil_div(count, unroll)) as turn:
                terms = [
                    (first + k + tile.resident, within(k, count)) for k in (turn * unroll + i for i in range(unroll))
                ]
                sums = variables.get()
                for term, factors, mask in [(term, weights(term, mask), mask) for term, mask in terms]:
                    sums = add_term(sums, term, factors, mask)
                variables.set(sums)
            return variables.get()

        resident = [weights(first + k) for k in range(tile.resident)]

        def write() -> None:
            """Surplus threads repeat the last one's work, as Mesa 22 miscompiles a loop that whole warps skip here."""
            partial = [[f32(0)] * len(outputs) for _ in range(chains)]
            for k, factors in enumerate(resident):
                partial[k % chains] = add_term(partial[k % chains], first + k, factors)
            sums = [sum(others, one) for one, *others in zip(*partial, strict=True)]
            sums = add_streamed(sums) if tile.resident < tile.terms else sums
            places = [self.sum_at(ZERO + sample, part, rows[i]) for sample, i in outputs]
            memory.store(map(Store, places, sums, itertools.repeat(active)), Element.FLOAT32)

        return write


class DenseCell(LoopBody):
    def __init__(self, body: Body, width: int, samples: int, threads: int, machine: Machine) -> None:
        self.body, self.width, self.samples, self.threads = body, width, samples, threads
        self.depths = dense_depths(body)
        dense = [node for node in self.depths if is_dense_layer(node, body)]
        held = sum(ceil_div(x.size, width) * (1 if axis is None else 2) for x, axis in body.inputs if len(x.shape) < 2)
        registers = min(machine.unit_registers // threads, machine.thread_registers) // REGISTER_STEP * REGISTER_STEP
        registers -= _BASE_REGISTERS + held
        self.products: list[_Product] = []
        self.shared_words = 0
        for node in dense:
            if tile := _product_tile(node, samples, width, threads, registers // len(dense), machine):
                self.products.append(_Product(node, tile, samples, self.shared_words))
                self.shared_words = self.products[-1].end
        self.fits = len(self.products) == len(dense) and self.shared_words <= machine.shared_words and registers > 0
        barriers = 2 * max(self.depths.values()) * threads // WARP * machine.cell.barrier
        self.step_nanoseconds = machine.cell.formulas + barriers + sum(p.tile.nanoseconds for p in self.products)
        self.label = f"gates of {width} units in registers:" + "".join(f"\n      {p.tile}" for p in self.products)

    def coherent(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The sequences. A driver would otherwise move their loads down to the step that needs them."""
        return [storage(x) for x, port in zip(operands, self.body.inputs, strict=True) if port.time_axis is not None]

    def _write_formulas(self, unit: Unit, evaluator: Evaluator, depth: int, turn: Index) -> None:
        """Evaluates what the dense layers so far allow. The operands of the next ones leave first."""
        for product in self.products:
            if self.depths[product.node] == depth + 1:
                x = product.node.inputs[0]
                stores = [Store(product.operand_at(*at), evaluator.value(x, at)) for at in unit.points(x)]
                unit.outer.writer.shared(1, product.end).store(stores, Element.FLOAT32)
        unit.store_sequences(evaluator, depth, turn)

    def write(self, outer: TensorAccess, workgroup: Index, run: LoopRun) -> None:
        shader, count, deepest = outer.shader, self.samples * self.width, max(self.depths.values())
        active = within(shader.thread, count)
        unit = Unit(self.body, self.width, outer, run, *divmod(clamp_below(shader.thread, count), self.width))
        registers = {key: Variable(shader, value) for key, value in unit.load(unit.vectors, ZERO).items()}
        sequences = [x for x in unit.vectors if unit.time_axes[x] is not None]
        multiply = {p.node: p.writer(outer, unit.operands[p.node.inputs[1]]) for p in self.products}
        sums = {p.node: functools.partial(p.partial_sums, outer) for p in self.products}
        with shader.loop(run.steps) as turn:
            inputs = {key: variable.get() for key, variable in registers.items()}
            # These loads stand outside any branch, whose end would wait for them.
            for key, value in unit.load(sequences, clamp_below(turn + 1, run.steps)).items():
                registers[key].set(value)
            for depth in range(deepest + 1):
                if depth:
                    shader.barrier()
                    for layer in (layer for layer in multiply if self.depths[layer] == depth):
                        multiply[layer]()
                    shader.barrier()
                with shader.when(active):
                    evaluator = unit.evaluator(inputs, sums)
                    self._write_formulas(unit, evaluator, depth, turn)
                    for key, value in unit.next_states(evaluator).items() if depth == deepest else ():
                        registers[key].set(value)
        with shader.when(active):
            unit.store_final_states({key: variable.get() for key, variable in registers.items()})


def dense_cell(body: Body, plan: PlanTensors) -> DenseCell | None:
    """The quickest form of the kernel for a body; None if the body is no dense cell, or too large for a workgroup."""
    machine, width = plan.machine, gate_width(body)
    if width is None:
        return None
    most = min(ceil_div(plan.batch, machine.units), _MAX_SAMPLES)
    cells = [
        DenseCell(body, width, samples, threads, machine)
        for samples, threads in itertools.product(range(1, most + 1), _THREAD_COUNTS)
        if samples * width <= threads <= machine.max_threads
    ]

    def time(cell: DenseCell) -> float:
        return ceil_div(ceil_div(plan.batch, cell.samples), machine.units) * cell.step_nanoseconds

    return min((cell for cell in cells if cell.fits), key=time, default=None)
