"""The kernel for `add_rows`, which is the gradient of a table that is read by index.

Contract: it computes a group's anchor, and then the group's other members for each element. A thread owns one column
of a few rows of the table, and keeps their sums in shared memory. It reads all the indices in order and adds the values
whose rows are its own, so there are no atomics and no barriers, and the order of each sum is fixed.
"""

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.expressions import Evaluator, nearest_row
from tinynet.backends.vulkan.kernels.group import Epilogue, Group, Point, Stage
from tinynet.backends.vulkan.kernels.tensors import PlanTensors, dimensions
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import ZERO, Index, assume_below, unflatten, within
from tinynet.backends.vulkan.spirv.memory import Store
from tinynet.backends.vulkan.spirv.values import f32

_THREADS = 64
_MAX_SHARED_WORDS = 4096  # every device has this much shared memory
_WORKGROUPS_PER_UNIT = 4  # threads take fewer rows until there are so many
_UNROLL = 8  # indices whose loads are in flight together
_MAX_SOFTWARE_TURNS = 60_000  # Mesa silently ends a thread's loops after 65,535 turns in all


def add_rows_stage(group: Group, plan: PlanTensors, loop_threads: int | None = None) -> Stage:
    """The stage of a group whose anchor is an `add_rows` node. The body of a loop fixes its `loop_threads`."""
    anchor, machine = group.space, plan.machine
    values, indices = anchor.inputs
    threads = loop_threads or _THREADS
    tables, rows, columns = dimensions(anchor, plan.batch)
    summed = (plan.batch if values.batched and not anchor.batched else 1, indices.size)  # samples, and their indices
    terms = summed[0] * summed[1]
    turns = ceil_div(terms, _UNROLL)
    if machine.software and turns > _MAX_SOFTWARE_TURNS:
        limit = _MAX_SOFTWARE_TURNS * _UNROLL
        raise ValueError(
            f"on a software device, a table is trained by at most {limit:,} ids a step; use smaller batches"
        )
    wanted_threads = machine.units * _WORKGROUPS_PER_UNIT * threads
    own_rows = min(ceil_div(tables * rows * columns, wanted_threads), _MAX_SHARED_WORDS // threads, rows)
    grid = tables, ceil_div(rows, own_rows), columns
    jobs = grid[0] * grid[1] * grid[2]

    def write(access: TensorAccess, workgroup: Index) -> None:
        shader, sums = access.shader, access.writer.shared(1, own_rows * threads)
        job = workgroup * threads + shader.thread
        with shader.when(within(job, jobs)):
            table, block, column = unflatten(assume_below(job, jobs), grid)
            with shader.loop(own_rows) as row:
                sums.store([Store(row * threads + shader.thread, f32(0))], Element.FLOAT32)
            with shader.loop(turns) as turn:
                evaluator, loaded = Evaluator(access, (), {}), []
                for term in (turn * _UNROLL + offset for offset in range(min(_UNROLL, terms))):
                    sample, position = unflatten(term, summed)
                    index = evaluator.value(indices, (table + sample if indices.batched else ZERO, position))
                    row = nearest_row(index, rows) - block * own_rows
                    owned = within(term, terms) + within(row, own_rows)
                    loaded.append((row, owned, evaluator.padded(values, (table + sample, position, column), owned)))
                for row, owned, value in loaded:
                    with shader.when(owned):
                        place = assume_below(row, own_rows) * threads + shader.thread
                        sums.store([Store(place, sums.load(place, Element.FLOAT32) + value)], Element.FLOAT32)
            with shader.loop(own_rows) as row:
                at = table, block * own_rows + row, column
                total = sums.load(row * threads + shader.thread, Element.FLOAT32)
                point = Point(at, within(at[1], rows), {anchor: total})
                Epilogue(access, (tables, rows, columns), group.elements(), [point]).store(group.stored)

    nanoseconds = (turns + own_rows) * machine.stream.turn_latency
    stage = Stage(f"add_rows, {own_rows} rows a thread", threads, ceil_div(jobs, threads), nanoseconds, write)
    stage.shared_words, stage.reads, stage.writes = own_rows * threads, list(group.loads), list(group.members)
    return stage
