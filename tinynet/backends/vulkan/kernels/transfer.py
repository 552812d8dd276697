"""The kernel that moves samples between a step's tensors and the buffers that serve many steps.

Contract: with the push constants (first source row, first target row, rows), it copies whole rows of `row_words` words.
With an `order`, source row i is the row that entry i of that list names. A source of bytes is widened to floats.
"""

from collections.abc import Hashable

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.elementwise import THREADS, power_of_two_dividing
from tinynet.backends.vulkan.kernels.writer import Kernel, KernelWriter
from tinynet.backends.vulkan.machine import MAX_VALUES, Machine
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import variable
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS, Store

PUSH_CONSTANTS = 3

Operand = tuple[Hashable, int]  # a key and its size in words


def _vectors(row_words: int) -> int:
    return row_words // power_of_two_dividing(row_words, VECTOR_WORDS)


def transfer_workgroups(row_words: int, rows: int) -> int:
    return ceil_div(rows * _vectors(row_words), THREADS)


def transfer_kernel(
    machine: Machine,
    row_words: int,
    target: Operand,
    source: Operand,
    order: Operand | None = None,
    *,
    from_bytes: bool = False,
) -> Kernel:
    writer = KernelWriter(machine, THREADS)
    shader, vectors = writer.shader, _vectors(row_words)
    width, most_rows = row_words // vectors, MAX_VALUES // row_words + 1
    first_source, first_target, rows = shader.push_constants(PUSH_CONSTANTS)
    job = shader.workgroup(one_axis=False) * THREADS + shader.thread.value
    with shader.when(job < rows * vectors):
        row, vector = divmod(variable(job, most_rows * vectors), vectors)
        source_row = row + variable(first_source, most_rows)
        if order:
            source_row = variable(writer.buffer(*order).load(source_row, Element.INT32), most_rows)
        start = source_row * row_words + vector * width
        element = Element.UINT8 if from_bytes else Element.INT32
        words = [writer.buffer(*source).load(start + i, element) for i in range(width)]
        start = (row + variable(first_target, most_rows)) * row_words + vector * width
        writer.buffer(*target).store([Store(start + i, word) for i, word in enumerate(words)], Element.INT32)
    return writer.finish("transfer", 0)
