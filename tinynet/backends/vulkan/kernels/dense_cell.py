"""The kernel for a loop whose body has only dense layers and formulas, as every built-in recurrent cell has.

Contract: a workgroup carries a few samples through the steps of a loop, as `LoopBody` describes.

This is a persistent RNN: the weights are loaded once, and stay in registers as far as they fit. Each vector of the body
is a whole number of gates of `width` units. One thread evaluates all the formulas of one unit of one sample, keeps its
states in registers, and loads its inputs ahead of their step. Only the operands of the dense layers and their partial
sums pass through shared memory, so a step has two barriers for each dense layer that waits for another.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.vulkan.kernels.expressions import Evaluator
from tinynet.backends.vulkan.kernels.functions import FUNCTIONS
from tinynet.backends.vulkan.kernels.loop_body import LoopBody, LoopRun, at_step
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.machine import WARP, Machine
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import ZERO, Coordinates, Index, Mask, clamp_below, within
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS, Store
from tinynet.backends.vulkan.spirv.shader import Variable
from tinynet.backends.vulkan.spirv.values import Value, f32, multiply_add
from tinynet.ir.tensor import Tensor, scalar, topological
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.movement import concat, embed, extract, reshape, storage
from tinynet.passes.loops import Body

_MAX_GATES, _MAX_SAMPLES = 8, 4
_THREAD_COUNTS = (32, 64, 128, 256, 384, 512, 1024)
_BASE_REGISTERS = 16  # for addresses and the formulas' own values
_SUM_CHAINS = 4  # independent sums of a thread, which hide the latency of a multiply-add
_STREAMED_WEIGHTS = 32  # that a thread loads at once, of those that its registers do not hold
_SOFTWARE_WEIGHTS = 4  # both resident and streamed, as long code is slow to compile


def _is_dense(node: Tensor, body: Body) -> bool:
    if node.op not in (gather, scatter):
        return False
    geometry, constants = node.attrs["geometry"], [x for x, axis in body.inputs if axis is None and not x.batched]
    plain = not geometry.axes and geometry.groups == 1 and geometry.table is None
    return plain and set(constants).issuperset(node.inputs[1:])


def gate_width(body: Body) -> int | None:
    """The most units of which every vector and every slice of the body is a multiple; None if it is no dense cell."""
    edges = []
    for node in topological([*body.graph[0][: body.states], *body.graph[1]]):
        if not node.inputs:
            if node.batched and len(node.shape) > 1:
                return None
            edges += [node.size] * (node.size > 1 and len(node.shape) == 1)
        elif len(node.shape) > 1 or node.dtype != "float32":
            return None
        elif node.op is concat or _is_dense(node, body):
            edges += [node.size, *(x.size for x in node.inputs if x.batched or node.op is concat)]
        elif node.op in (extract, embed) and all(cells.step == 1 for cells in node.attrs["ranges"]):
            edges += [node.size, *(edge for cells in node.attrs["ranges"] for edge in (cells.start, len(cells)))]
        elif node.op in FUNCTIONS or node.op is reshape:
            edges += [node.size] * (node.size > 1)
        else:
            return None
    width = math.gcd(*edges) or 1
    return width if max(edges, default=1) <= _MAX_GATES * width else None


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
            count, variables = tile.terms - tile.resident, [Variable(shader, value) for value in sums]
            at_once = _SOFTWARE_WEIGHTS if outer.plan.machine.software else _STREAMED_WEIGHTS
            unroll = min(ceil_div(at_once, tile.rows), count)
            with shader.loop(ceil_div(count, unroll)) as turn:
                terms = [
                    (first + k + tile.resident, within(k, count)) for k in (turn * unroll + i for i in range(unroll))
                ]
                sums = [each.get() for each in variables]
                for term, factors, mask in [(term, weights(term, mask), mask) for term, mask in terms]:
                    sums = add_term(sums, term, factors, mask)
                for each, value in zip(variables, sums, strict=True):
                    each.set(value)
            return [each.get() for each in variables]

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


_Inputs: TypeAlias = Mapping[tuple[Tensor, Coordinates], Value]  # a thread's elements of the inputs, in one step


class _UnitEvaluator(Evaluator):
    """The body's formulas for one unit of one sample. They end at the `leaves`."""

    def __init__(self, access: TensorAccess, leaves: Mapping[Tensor, Callable[[Coordinates], Value]]) -> None:
        super().__init__(access, (), {})
        self._leaves = leaves

    def value(self, node: Tensor, at: Coordinates) -> Value:
        return self._leaves[node](at) if node in self._leaves else super().value(node, at)


def _tree_sum(terms: Sequence[Value]) -> Value:
    half = len(terms) // 2
    return _tree_sum(terms[:half]) + _tree_sum(terms[half:]) if half else terms[0]


class DenseCell(LoopBody):
    def __init__(self, body: Body, width: int, samples: int, threads: int, machine: Machine) -> None:
        self.body, self.width, self.samples, self.threads = body, width, samples, threads
        self.nodes = topological(body.graph[1])
        self.depths: dict[Tensor, int] = {}  # the dense layers that each tensor waits for, one after the other
        for node in self.nodes:
            self.depths[node] = max(map(self.depths.__getitem__, node.inputs), default=0) + _is_dense(node, body)
        dense = [node for node in self.nodes if _is_dense(node, body)]
        held = sum(self._gates(x) * (1 if axis is None else 2) for x, axis in body.inputs if len(x.shape) < 2)
        registers = min(machine.unit_registers // threads, machine.thread_registers) - _BASE_REGISTERS - held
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

    def _gates(self, x: Tensor) -> int:
        return ceil_div(x.size, self.width)

    def coherent(self, operands: Sequence[Tensor]) -> list[Tensor]:
        """The sequences. A driver would otherwise move their loads down to the step that needs them."""
        return [storage(x) for x, port in zip(operands, self.body.inputs, strict=True) if port.time_axis is not None]

    def write(self, outer: TensorAccess, workgroup: Index, run: LoopRun) -> None:
        _Writer(self, outer, run).write()


class _Writer:
    """The code of a `DenseCell` for one run of steps."""

    def __init__(self, cell: DenseCell, outer: TensorAccess, run: LoopRun) -> None:
        self.cell, self.outer, self.run, self.shader = cell, outer, run, outer.shader
        body, count = cell.body, cell.samples * cell.width
        self.active = within(self.shader.thread, count)
        self.sample, self.unit = divmod(clamp_below(self.shader.thread, count), cell.width)
        self.operands = dict(zip(body.graph[0], (*run.initial, *run.operands[body.states :]), strict=True))
        self.time_axes = dict(body.inputs)
        numbers = {x: value for x in cell.nodes if (value := scalar(x)) is not None}
        plan = PlanTensors(cell.samples, outer.plan.machine, outer.plan.options, mixed=False, numbers=numbers)
        self.access = TensorAccess(outer.writer, plan, cell.samples)
        # Each input has a register for each of the thread's elements. Those of a sequence are loaded a step ahead.
        self.registers = {
            (x, at): Variable(self.shader, self._load(x, at, ZERO))
            for x in body.graph[0]
            if len(x.shape) < 2
            for at in self._points(x)
        }

    def _points(self, x: Tensor) -> list[Coordinates]:
        """The elements of a tensor that this thread evaluates. Every thread evaluates a tensor of one value."""
        sample = self.sample if x.batched else ZERO
        if x.size == 1:
            return [(sample, *[ZERO] * len(x.shape))]
        return [(sample, self.unit + first) for first in range(0, x.size, self.cell.width)]

    def _load(self, x: Tensor, at: Coordinates, turn: Index) -> Value:
        place = at_step(at, self.time_axes[x], self.run.time(turn))
        return Evaluator(self.outer, (), {}).value(self.operands[x], place)

    def _store(self, y: Tensor, items: Sequence[tuple[Coordinates, Value]], value_count: int) -> None:
        mask = within(self.unit, 1) if value_count == 1 else ()
        self.outer.store(y, [(at, value, mask) for at, value in items])

    def _evaluator(self, inputs: _Inputs) -> Evaluator:
        def register(x: Tensor, at: Coordinates) -> Value:
            return inputs[x, at]

        def total(product: _Product, at: Coordinates) -> Value:
            memory = self.outer.writer.shared(1, product.end)
            places = [product.sum_at(at[0], ZERO + part, at[1]) for part in range(product.tile.parts)]
            terms = [memory.load(place, Element.FLOAT32) for place in places]
            return _tree_sum([*terms, *(inputs[bias, (ZERO, at[1])] for bias in product.node.inputs[2:])])

        leaves: dict[Tensor, Callable[[Coordinates], Value]] = {x: functools.partial(register, x) for x, _ in inputs}
        leaves |= {p.node: functools.cache(functools.partial(total, p)) for p in self.cell.products}
        return _UnitEvaluator(self.access, leaves)

    def _write_formulas(self, inputs: _Inputs, depth: int, turn: Index, *, last: bool) -> None:
        """Evaluates what the dense layers so far allow. The operands of the next ones leave first."""
        cell, body, evaluator = self.cell, self.cell.body, self._evaluator(inputs)
        for product in cell.products:
            if cell.depths[product.node] == depth + 1:
                x = product.node.inputs[0]
                stores = [Store(product.operand_at(*at), evaluator.value(x, at)) for at in self._points(x)]
                self.outer.writer.shared(1, product.end).store(stores, Element.FLOAT32)
        for index, (y, axis) in list(enumerate(body.outputs))[body.states :]:
            if cell.depths[y] == depth:
                items = [(at_step(at, axis, self.run.time(turn)), evaluator.value(y, at)) for at in self._points(y)]
                self._store(self.run.sequences[index], items, y.size)
        for x, y in zip(body.graph[0][: body.states * last], body.graph[1], strict=False):
            for at in self._points(x):
                self.registers[x, at].set(evaluator.value(y, at))

    def write(self) -> None:
        cell, shader, deepest = self.cell, self.shader, max(self.cell.depths.values())
        products = [(p.node, p.writer(self.outer, self.operands[p.node.inputs[1]])) for p in cell.products]
        with shader.loop(self.run.steps) as turn:
            inputs = {key: variable.get() for key, variable in self.registers.items()}
            following = clamp_below(turn + 1, self.run.steps)
            for (x, at), variable in self.registers.items():  # outside any branch, whose end would wait for the loads
                if self.time_axes[x] is not None:
                    variable.set(self._load(x, at, following))
            for depth in range(deepest + 1):
                if depth:
                    shader.barrier()
                    for write in (write for node, write in products if cell.depths[node] == depth):
                        write()
                    shader.barrier()
                with shader.when(self.active):
                    self._write_formulas(inputs, depth, turn, last=depth == deepest)
        with shader.when(self.active):
            for x, final in zip(cell.body.graph[0], self.run.final, strict=False):
                if final is not None:
                    self._store(final, [(at, self.registers[x, at].get()) for at in self._points(x)], x.size)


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
