"""Max pooling and its relatives, on the lists of a depthwise convolution."""

import math

from tinynet._cpu import lib
from tinynet.backends.cpu.conv.igemm import GemmTasks
from tinynet.backends.cpu.conv.polyphase import PolyphaseBuffer
from tinynet.backends.cpu.conv.problem import ConvProblem
from tinynet.backends.cpu.layout import Layout
from tinynet.ir.tensor import Tensor
from tinynet.ops.pooling import window_argmax, window_max, window_pick, window_place

FORMS = {
    window_max: lib.FORM_MAX,
    window_argmax: lib.FORM_ARGMAX,
    window_pick: lib.FORM_PICK,
    window_place: lib.FORM_PLACE,
}


def add_window(layout: Layout, node: Tensor, c: ConvProblem) -> None:
    builder = layout.builder
    by_region = builder.by_region(c.cells * builder.lanes)
    jobs = GemmTasks(builder, FORMS[node.op], lib.SPLIT_COLUMNS if by_region else lib.SPLIT_GROUPS)
    (x, *taps), y = map(layout.planes, node.inputs), layout.planes(node)
    staging, target = None, y
    if builder.lanes > 1:
        links = c.sample_links(builder.lanes, builder.isa.lanes)
    else:
        staging = PolyphaseBuffer(c.y, c.x, builder.isa.lanes)
        x = staging.inputs.staged(builder, x, 0.0 if taps else -math.inf)
        taps = [(staging.outputs if node.op is window_pick else staging.inputs).staged(builder, t) for t in taps]
        links, target = staging.links(), staging.outputs.scratch(builder, y)
    for link in links:
        jobs.add(link.row_lines(), link.cell_lines(), link.terms, lib.START_ZERO, band=link.band)
    fields = {
        "b": builder.ref(x.place),
        "b_group": x.stride,
        "c": builder.ref(target.place, writes=True),
        "c_group": target.stride,
    }
    if taps:
        fields |= {"a": builder.ref(taps[0].place), "a_group": taps[0].stride}
    jobs.call(fields, c.groups)
    if staging:
        staging.outputs.move(builder, y, target, back=True)
