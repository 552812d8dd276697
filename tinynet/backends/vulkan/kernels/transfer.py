"""The kernel that moves samples between a step's tensors and the buffers that serve many steps.

Contract: with the push constants (first source row, first target row, rows), it copies whole rows of `row_size` values.
With an `order`, source row i is the row that entry i of that list names. Floats are converted between elements.
"""

from collections.abc import Hashable
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.elementwise import THREADS
from tinynet.backends.vulkan.kernels.powers_of_two import power_of_two_dividing
from tinynet.backends.vulkan.kernels.writer import Kernel, KernelWriter
from tinynet.backends.vulkan.machine import MAX_VALUES, Machine
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import variable
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS, Store

PUSH_CONSTANTS = 3


class Operand(NamedTuple):
    key: Hashable
    words: int
    element: Element | None = None  # if it does not hold plain words


def _vectors(row_size: int) -> int:
    return row_size // power_of_two_dividing(row_size, VECTOR_WORDS)


def transfer_workgroups(row_size: int, rows: int) -> int:
    return ceil_div(rows * _vectors(row_size), THREADS)


def transfer_kernel(
    machine: Machine,
    row_size: int,
    target: Operand,
    source: Operand,
    order: Operand | None = None,
) -> Kernel:
    writer = KernelWriter(machine, THREADS)
    shader, vectors = writer.shader, _vectors(row_size)
    width, most_rows = row_size // vectors, MAX_VALUES // row_size + 1
    first_source, first_target, rows = shader.push_constants(PUSH_CONSTANTS)
    job = shader.workgroup(one_axis=False) * THREADS + shader.thread.value
    with shader.when(job < rows * vectors):
        row, vector = divmod(variable(job, most_rows * vectors), vectors)
        source_row = row + variable(first_source, most_rows)
        if order:
            source_row = variable(writer.buffer(order.key, order.words).load(source_row, Element.INT32), most_rows)
        start = source_row * row_size + vector * width
        element = source.element or Element.FLOAT32
        values = [writer.buffer(source.key, source.words).load(start + i, element) for i in range(width)]
        start = (row + variable(first_target, most_rows)) * row_size + vector * width
        stores = [Store(start + i, value) for i, value in enumerate(values)]
        writer.buffer(target.key, target.words).store(stores, target.element or Element.FLOAT32)
    return writer.finish("transfer", 0)
