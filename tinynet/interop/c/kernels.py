"""What each primitive op becomes in C. A new primitive needs one entry in one of three tables:

- `scalar_math.EXPRESSIONS`, if each element of its result depends on the same element of its inputs;
- `VIEWS`, if its result is its input's memory, read in another way;
- `KERNELS` otherwise: a function that writes loops, and calls `step.store` once for each element of the result.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tinynet.interop.c import windows
from tinynet.interop.c.function import SEED
from tinynet.interop.c.matrix_product import MatrixProduct
from tinynet.interop.c.memory import Operand, flat_position
from tinynet.interop.c.prepare import dequantize, with_zero_point
from tinynet.interop.c.row_convolution import RowConvolution, suits_rows
from tinynet.interop.c.step import Step, Storage
from tinynet.interop.c.syntax import affine, divided, grouped
from tinynet.ir.tensor import Op, Tensor
from tinynet.ops import convolution, modes, movement, pooling
from tinynet.ops.augmentation import roll_batch
from tinynet.ops.indexing import MAX_FLOAT_ROWS, add_rows, row_count, take_rows
from tinynet.ops.products import matrix_product, product_depth

_RANDOM_BITS = 23  # of a hash, as in the op's definition


def _reshape(storage: Storage, node: Tensor, x: Operand) -> Operand:
    operand = x.reshaped(node.shape) or storage.reordered(x, range(len(x.shape))).reshaped(node.shape)
    assert operand is not None
    return operand


def _strided_view(storage: Storage, node: Tensor, x: Operand) -> Operand:
    ((shape, view, _),) = movement.copies(node, [x.view], x.view)
    return replace(x, shape=shape, view=view)


def _concat(step: Step, node: Tensor) -> None:
    axis, start = movement.axis_index(node.attrs["axis"], node), 0
    for part in map(step.operand, node.inputs):
        with step.block(), step.elements(part.shape, step.order) as index:
            shifted = [affine([(at, 1)], start * (n == axis)) for n, at in enumerate(index)]
            step.store(shifted, step.load(part, index))
        start += part.shape[axis]


def _embed(step: Step, node: Tensor) -> None:
    with step.elements(node.shape, step.order) as index:
        conditions, source = [], []
        for n, (at, places, size) in enumerate(zip(index, node.attrs["ranges"], node.shape, strict=True)):
            sign, stride = (1 if places.step > 0 else -1), abs(places.step)
            distance = step.let("int", f"at{n}", affine([(at, sign)], -sign * places.start))
            ends = sorted(sign * (end - places.start) for end in (0, size - 1))
            conditions += windows.range_checks(distance, ends[0], ends[1], len(places) * stride)
            conditions += [f"{distance} % {stride} == 0"] * (stride > 1)
            source.append(divided(distance, stride))
        value = step.load(step.operand(node.inputs[0]), source)
        step.store(index, f"{' && '.join(conditions)} ? {value} : 0" if conditions else value)


def _hashed(step: Step, node: Tensor) -> None:
    """The caller's seed takes the place of the model's count of steps."""
    stream = int(step.storage.value(node.inputs[0]))
    key = step.let("uint32_t", "key", f"$hash($hash($hash({stream}u) + {SEED}) + {node.attrs['salt']}u)")
    with step.elements(node.shape, step.order) as index:
        number = flat_position(index, node.shape)
        bits = step.let("uint32_t", "bits", f"$hash($hash((uint32_t){grouped(number)}) ^ {key})")
        step.store(index, f"((float)({bits} >> {32 - _RANDOM_BITS}) + 0.5f) / {2**_RANDOM_BITS}.0f")


def _linear(step: Step, node: Tensor) -> None:
    geometry = node.attrs["geometry"]
    is_depthwise = geometry.groups > 1 and geometry.groups in (geometry.wide_channels, geometry.narrow_channels)
    if is_depthwise or not step.is_constant(node.inputs[1]):
        windows.direct_convolution(step, node)
    elif suits_rows(node):
        RowConvolution(step, node).write()
    else:
        MatrixProduct(step, node).write()


def _matrix_product(step: Step, node: Tensor) -> None:
    flags = node.attrs["transpose_a"], node.attrs["transpose_b"]
    with step.elements(node.shape, step.order) as index:
        group, row, column = index
        step.add("float sum = 0.0f;")
        with step.loop("k", product_depth(node)) as k:
            operands = zip(map(step.operand, node.inputs), ((row, k), (k, column)), flags, strict=True)
            factors = [step.load(x, [group, *(cell[::-1] if flag else cell)]) for x, cell, flag in operands]
            step.add(f"sum += {' * '.join(factors)};")
        step.store(index, "sum")


def _row(step: Step, node: Tensor, position: str) -> str:
    """The row that one of a node's indices names."""
    rows = row_count(node)
    if rows > MAX_FLOAT_ROWS:
        raise ValueError(f"C export takes ids as floats, so a table has at most {MAX_FLOAT_ROWS:,} rows, not {rows:,}")
    return step.let("int", "row", f"$row({step.load(step.operand(node.inputs[1]), [position])}, {rows - 1}.0f)")


def _take_rows(step: Step, node: Tensor) -> None:
    with step.elements(node.shape, step.order) as index:
        row = _row(step, node, index[0]) if row_count(node) > 1 else "0"
        step.store(index, step.load(step.operand(node.inputs[0]), [row, index[1]]))


def _add_rows(step: Step, node: Tensor) -> None:
    with step.elements(node.shape, step.order) as index:
        step.add("float sum = 0.0f;")
        with step.loop("t", node.inputs[1].size) as t, step.provided([f"{_row(step, node, t)} == {index[0]}"]):
            step.add(f"sum += {step.load(step.operand(node.inputs[0]), [t, index[1]])};")
        step.store(index, "sum")


VIEWS: dict[Op[...], Callable[[Storage, Tensor, Operand], Operand]] = {
    movement.reshape: _reshape,
    movement.transpose: _strided_view,
    movement.extract: _strided_view,
    **dict.fromkeys((dequantize, with_zero_point), lambda storage, node, x: replace(x, **node.attrs)),
    roll_batch: lambda storage, node, x: x,  # the batch is one sample
}

KERNELS: dict[Op[...], Callable[[Step, Tensor], None]] = {
    movement.concat: _concat,
    movement.embed: _embed,
    matrix_product: _matrix_product,
    take_rows: _take_rows,
    add_rows: _add_rows,
    modes.hashed: _hashed,
    convolution.gather: _linear,
    convolution.scatter: _linear,
    convolution.weight_gradient: windows.weight_gradient,
    pooling.window_max: windows.window_max,
    pooling.window_argmax: windows.window_argmax,
    pooling.window_pick: partial(windows.window_pick_or_place, transposed=False),
    pooling.window_place: partial(windows.window_pick_or_place, transposed=True),
}
