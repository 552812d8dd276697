"""Finding the inputs of a program that hold indices.

Input: a program as traced, in which every input is float32.
Output: the same program with int32 for each input that indexes more rows than float32 can count. Smaller indices are
exact as they are, and so keep the conversion in chunks that all other data has.
Invariant: an int32 tensor is only moved or used as indices, so no back end needs integer arithmetic.
Method: backward dataflow analysis of how each tensor is used.
"""

from collections.abc import Sequence
from typing import NamedTuple

from tinynet.ir.rewrite import substitute
from tinynet.ir.tensor import Tensor, input_, topological
from tinynet.ops.indexing import MAX_FLOAT_ROWS, add_rows, row_count, take, take_rows
from tinynet.ops.movement import extract, index, reshape, transpose
from tinynet.passes.program import Program

_INDEXED_OPS = (take, take_rows, add_rows)  # their second input is the indices
_VIEWS = (reshape, transpose, index, extract)


class IndexUse(NamedTuple):
    """A tensor of indices, and the number of rows that they choose from."""

    indices: Tensor
    rows: int


def index_uses(nodes: Sequence[Tensor]) -> list[IndexUse]:
    """Each distinct use of indices among these nodes."""
    return list(dict.fromkeys(IndexUse(node.inputs[1], row_count(node)) for node in nodes if node.op in _INDEXED_OPS))


def float_tensors(program: Program) -> set[Tensor]:
    """The tensors whose values are needed as numbers."""
    floats = {*program.outputs, *program.updates.values(), *(x for x in program.checked if x.op is not input_)}
    for node in reversed(program.nodes):
        if node.op in _INDEXED_OPS:
            floats.add(node.inputs[0])
        elif node.op not in _VIEWS or node in floats:
            floats.update(node.inputs)
    return floats


def with_integer_inputs(program: Program) -> Program:
    """Run the pass. An int32 input is no longer among the checked tensors, since it is always finite."""
    large = [use.indices for use in index_uses(program.nodes) if use.rows > MAX_FLOAT_ROWS]
    if not large:
        return program
    sources = set(topological(large)) - float_tensors(program)
    integers = {x: input_(shape=x.shape, dtype="int32") for x in program.inputs if x in sources}
    checked = tuple(x for x in program.checked if x not in integers)
    program = Program(tuple(integers.get(x, x) for x in program.inputs), program.outputs, checked, program.updates)
    program = program.with_roots(substitute(program.roots, integers))
    for indices, rows in index_uses(program.nodes):
        if indices.dtype != "int32" and rows > MAX_FLOAT_ROWS:
            raise ValueError(
                f"indices into {rows:,} rows must come from an input that is used for nothing else, because all "
                f"other tensors are float32, which counts only to {MAX_FLOAT_ROWS:,}"
            )
    return program
