"""Calls of the kernels that read the rows of a table by index, and that add to them."""

from tinynet._cpu import lib
from tinynet.backends.cpu.kernels.copy import copy_cycles
from tinynet.backends.cpu.layout import Layout
from tinynet.ir.tensor import Tensor
from tinynet.ops.indexing import add_rows


def emit_rows(layout: Layout, node: Tensor) -> None:
    """Compute a `take_rows` or `add_rows` node.

    A sum over the batch runs once, in the next stage, on the values of all blocks. Partial sums would need a copy of
    the table for each thread group, and a table is often far larger than the rows that one batch touches.
    """
    builder, adds = layout.builder, node.op is add_rows
    source, indices, result = map(layout.view, (*node.inputs, node))
    table, values = (result, source) if adds else (source, result)
    over_blocks = node.inputs[0].batched and not node.batched
    stage = builder.stage.next() if over_blocks else builder.stage
    fields = {
        "values" if adds else "table": builder.read(source.start),
        "indices": builder.read(indices.start),
        "table" if adds else "values": builder.write(result.start),
        "rows": table.channels,
        "columns": table.cells,
        "count": values.channels,
        "table_stride": table.stride,
        "value_stride": values.stride,
        "table_lanes": table.lanes,
        "index_lanes": indices.lanes,
        "integer_indices": node.inputs[1].dtype == "int32",
        "over_blocks": over_blocks,
        "thread_groups": builder.thread_groups,
    }
    shards = builder.shards(copy_cycles(builder.machine, result.words, builder.simd_width), stage)
    builder.call(lib.KERNEL_ADD_ROWS if adds else lib.KERNEL_TAKE_ROWS, fields, shards, stage)
