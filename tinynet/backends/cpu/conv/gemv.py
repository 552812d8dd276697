"""Dense layers in blocks of one sample, on weights as they lie.

Each weight is used once, so packing them for a step would cost more than the product. Weights that do not change are
better packed, unless the outputs are too few to keep the multipliers busy.
"""

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.conv.epilogue import Epilogue, per_output
from tinynet.backends.cpu.conv.igemm import GemmTasks, best_tile
from tinynet.backends.cpu.conv.indirection import covering, steps
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.kernels.copy import clear, copy
from tinynet.backends.cpu.plan_builder import BufferRef, PlanBuilder


def applies(c: ConvProblem, form: int, vector: int, static: bool) -> bool:
    """The axis along which weights are neighbours must fill a vector."""
    plain = c.is_matrix and c.groups == 1 and c.table is None and form == lib.FORM_SCALED
    narrows = c.in_stride == 1 and c.outputs <= 2 * vector <= c.inputs // 8
    return plain and (c.inputs if c.in_stride == 1 else c.outputs) >= vector and (narrows or not static)


def cycles(c: ConvProblem, isa: Isa) -> float:
    if c.in_stride == 1:
        # These loads are in order, so they cost half.
        return best_tile(isa, c.outputs, 1, ceil_div(c.inputs, isa.lanes), lib.FORM_DOT)[0] / 2
    return best_tile(isa, 1, ceil_div(c.outputs, isa.lanes), c.inputs, lib.FORM_SCALED)[0]


def _with_tail_apart(builder: PlanBuilder, x: BufferRef, count: int) -> BufferRef:
    """A copy whose last few values end a vector of zeros, to meet weights that reach back from the end of a row."""
    vector = builder.isa.lanes
    whole, rest = count - count % vector, count % vector
    scratch = builder.allocate(whole + vector, batched=True)
    copy(builder, x, scratch, [(whole, 1, 1)])
    clear(builder, scratch.shifted(whole), vector - rest)
    copy(builder, x.shifted(whole), scratch.shifted(whole + vector - rest), [(rest, 1, 1)])
    return scratch


def add_product(
    builder: PlanBuilder, c: ConvProblem, weights: list[BufferRef], x: BufferRef, y: BufferRef, epilogue: Epilogue
) -> None:
    vector, (weight, *bias), one = builder.isa.lanes, weights, steps(1, 0, 0, 0)
    length = c.inputs if c.in_stride == 1 else c.outputs
    starts = covering(length, vector)
    if c.in_stride == 1:
        a, b = weight, _with_tail_apart(builder, x, length) if length % vector else x
        jobs, start = GemmTasks(builder, lib.FORM_DOT, lib.SPLIT_ROWS), lib.START_ROW_BIAS
        lists = steps(c.outputs, c.out_stride, 1, 1), one, steps(starts, 1, 0) + steps(len(starts), 0, vector)
    else:
        a, b = x, weight
        jobs, start = GemmTasks(builder, lib.FORM_SCALED, lib.SPLIT_COLUMNS), lib.START_COLUMN_BIAS
        lists = one, steps(starts, 1, 1, 1), steps(c.inputs, 1, c.in_stride)
    jobs.add(*lists, start if bias else lib.START_ZERO)
    fields = {"a": builder.ref(a), "b": builder.ref(b), "c": builder.ref(y, writes=True)}
    jobs.call(fields | per_output(builder, bias, 0) | epilogue.fields())
