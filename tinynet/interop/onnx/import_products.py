"""Import rules for ONNX's matrix products and Einsum."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from tinynet.interop.common import emulated_spatial
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.values import Computed
from tinynet.ir.tensor import constant
from tinynet.ops.pointwise import equal, where
from tinynet.ops.reductions import sum_

_DENSE_RANK = 3  # `dense_along_axis` takes samples of up to so many axes as they are


def _dense(node: NodeReader, x: Computed, matrix: Computed, name: str) -> Computed:
    """x @ matrix as a dense layer along the last axis, so that it can train."""
    if x.layout.axis == x.rank - 1:  # Shapes that do not fit must show before the samples are found to mix.
        node.layouts.check_product(x, matrix)
    x, sizes = node.layouts.freeing(x, [x.rank - 1]), node.sizes
    leading = sizes.of(x.tensor)[:-1] if len(x.tensor.shape) > _DENSE_RANK else None
    rows = x.tensor if leading is None else sizes.reshape(x.tensor, (math.prod(leading), x.tensor.shape[-1]))
    weight = emulated_spatial.dense_axis_weights(node.graph, node.layouts.whole(matrix).attrs["value"].T, rows)
    node.graph.weight_names[weight] = name
    y = emulated_spatial.dense_along_axis(rows, weight, axis=len(rows.shape) - 1)
    return x.holding(y if leading is None else sizes.reshape(y, (*leading, y.shape[-1])))


def product(node: NodeReader, a: Computed, b: Computed, names: Sequence[str] = ("", "")) -> Computed:
    """`a @ b`, where a constant matrix becomes the weights of a layer. `names` are the file's for the operands."""
    layouts = node.layouts
    if a.rank and b.rank == 2 and b.tensor.op is constant and a.tensor.batched:
        return _dense(node, a, b, names[1])
    if a.rank == 2 <= b.rank and a.tensor.op is constant and b.tensor.batched:
        y = _dense(node, layouts.move_axis(b, -1, -2), layouts.transpose(a, (1, 0)), names[0])
        return layouts.move_axis(y, -1, -2)
    return layouts.matmul(a, b)


def _scaled(node: NodeReader, x: Computed, factor: float) -> Computed:
    if factor == 1:
        return x
    is_constant = x.tensor.op is constant  # and so still a layer's weights or bias afterwards
    return x.holding(node.graph.constant(x.tensor.attrs["value"] * factor) if is_constant else x.tensor * factor)


@rule("MatMul")
def _matmul(node: NodeReader) -> Result:
    return product(node, node.computed(0), node.computed(1), node.proto.input)


@rule("Gemm")
def _gemm(node: NodeReader) -> Result:
    """alpha·A·B + beta·C."""
    a, b = (
        node.layouts.move_axis(x, -1, -2) if node.attribute(flag, 0) else x
        for x, flag in ((node.computed(0), "transA"), (node.computed(1), "transB"))
    )
    alpha, beta = float(node.attribute("alpha", 1.0)), float(node.attribute("beta", 1.0))
    y = product(node, a, _scaled(node, b, alpha), node.proto.input)
    if not (node.has(2) and beta):
        return y
    return node.layouts.pointwise(lambda y, c: y + c, y, _scaled(node, node.computed(2), beta))


class _Term(NamedTuple):
    """An operand of Einsum, with a label for each axis."""

    value: Computed
    labels: list[str]


def _parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each operand and of the result. The axes of an ellipsis get numbers that count from its end."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ranks) or not all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in (*terms, right)):
        raise ValueError(f"its equation {equation[:100]!r} does not fit {len(ranks)} inputs")

    def labels(term: str, hidden: int) -> list[str]:
        before, ellipsis, after = term.partition("...")
        return [*before, *(str(n) for n in range(hidden if ellipsis else 0, 0, -1)), *after]

    hidden = [rank - len(term.replace(".", "")) for term, rank in zip(terms, ranks, strict=True)]
    operands = list(map(labels, terms, hidden))
    if list(map(len, operands)) != list(ranks):
        raise ValueError(f"its equation {equation!r} does not fit inputs of {list(ranks)} axes")
    if not arrow:
        right = "..." + "".join(sorted(letter for letter in left if letter.isalpha() and left.count(letter) == 1))
    return operands, labels(right, max(hidden))


def _summed(node: NodeReader, term: _Term, needed: Sequence[str]) -> _Term:
    """Take the diagonal of axes that share a label, and sum over the labels that are not needed."""
    (x, labels), layouts = term, node.layouts
    repeats = [axis for axis, label in enumerate(labels) if label in labels[:axis]]
    for axis in repeats:
        pair = labels.index(labels[axis]), axis
        x = layouts.freeing(x, pair)
        cells = (node.sizes.positions_along(x.tensor, x.layout.sample_axis(each)) for each in pair)
        x = x.holding(where(equal(*cells), x.tensor, 0.0))
    dropped = [axis for axis, label in enumerate(labels) if axis in repeats or label not in needed]
    kept = [label for axis, label in enumerate(labels) if axis not in dropped]
    return _Term(layouts.reduce(sum_, x, dropped, keepdims=False) if dropped else x, kept)


def _contracted(node: NodeReader, a: _Term, b: _Term, needed: Sequence[str]) -> _Term:
    """The product of two terms as one of stacks of matrices."""
    a, b, layouts = _summed(node, a, [*needed, *b.labels]), _summed(node, b, [*needed, *a.labels]), node.layouts
    stack = [label for label in a.labels if label in b.labels and label in needed]
    depth = [label for label in a.labels if label in b.labels and label not in needed]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))

    def sizes(term: _Term, labels: Sequence[str]) -> list[int]:
        by_label = dict(zip(term.labels, layouts.dims(term.value), strict=True))
        return [by_label[label] for label in labels]  # type: ignore[misc]

    def matrices(term: _Term, first: Sequence[str], second: Sequence[str]) -> Computed:
        x = layouts.transpose(term.value, [term.labels.index(label) for label in (*stack, *first, *second)])
        return layouts.reshape(x, [*sizes(term, stack), math.prod(sizes(term, first)), math.prod(sizes(term, second))])

    y = product(node, matrices(a, rows, depth), matrices(b, depth, columns))
    y = layouts.reshape(y, [*layouts.dims(y)[:-2], *sizes(a, rows), *sizes(b, columns)])
    return _Term(y, stack + rows + columns)


@rule("Einsum")
def _einsum(node: NodeReader) -> Result:
    values = [node.computed(position) for position in range(len(node.inputs))]
    operands, output = _parse_equation(node.attribute("equation"), [x.rank for x in values])
    result, *others = map(_Term, values, operands)
    for position, term in enumerate(others, 2):
        node.graph.charge(edges=len(operands))
        result = _contracted(node, result, term, list(itertools.chain(output, *operands[position:])))
    x, labels = _summed(node, result, output)
    if sorted(labels) != sorted(output):
        raise ValueError(f"its inputs do not give the axes {output}")
    return node.layouts.transpose(x, [labels.index(label) for label in output])
