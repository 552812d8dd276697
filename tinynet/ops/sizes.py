"""Ops whose settings follow from the sizes of a model's inputs. They let an imported model take any size.

A formula is a tuple of a function's name and its arguments, which are numbers or formulas. ("size", k, axis) is a size
of input k. Formulas are plain data, so model files hold them, and they are evaluated anew for each size that is traced.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinynet._util.checks import check_choice, check_int
from tinynet.ir.tensor import Shape, Tensor, as_tensor, composite
from tinynet.ops.indexing import positions
from tinynet.ops.interpolation import interpolate
from tinynet.ops.movement import index, pad, reshape
from tinynet.ops.padding import pad_with_copies
from tinynet.ops.pointwise import broadcast

INPUT_SIZE = "size"

SIZE_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "maximum": max,
    "minimum": min,
    "equal": lambda a, b: int(a == b),
    "greater": lambda a, b: int(a > b),
    "floor": math.floor,
    "ceil": math.ceil,
    "truncate": math.trunc,
    "sqrt": math.sqrt,
    "float32": lambda a: float(np.float32(a)),
    "choose": lambda position, *options: options[position],
    "slice_length": lambda size, start, stop, step: len(range(size)[start:stop:step]),
}


def _evaluated(setting: Any, shapes: Sequence[Shape]) -> Any:
    """A setting with the value of each formula in it, at any depth of tuples."""
    if not isinstance(setting, tuple):
        return setting
    items = tuple(_evaluated(item, shapes) for item in setting)
    if not items or not isinstance(name := setting[0], str) or (name != INPUT_SIZE and name not in SIZE_FUNCTIONS):
        return items
    if not all(isinstance(item, int | float | None) for item in items[1:]):
        raise ValueError(f"the arguments of {name} must be numbers")
    return shapes[items[1]][items[2]] if name == INPUT_SIZE else SIZE_FUNCTIONS[name](*items[1:])


def _require(x: Tensor, *, actual: Sequence[float], expected: Sequence[float]) -> Tensor:
    if actual != expected:
        raise ValueError(
            "the file that it was imported from takes another path at this size; load that with this input_shape"
        )
    return x


# What `with_sizes` can apply. The last three make arrays or check sizes, and exist only here.
SIZED_OPS: dict[str, Callable[..., Tensor]] = {
    **{op.name: op for op in (reshape, index, broadcast, pad, pad_with_copies, interpolate)},
    "add_positions": lambda x, count: x + as_tensor(positions(check_int(count, "the length of a range"))),
    "add_numbers": lambda x, numbers, shape: x + as_tensor(np.reshape(np.array(numbers, np.float64), shape)),
    "require": _require,
}


@composite
def with_sizes(x: Tensor, *inputs: Tensor, op: str, settings: tuple[tuple[str, Any], ...]) -> Tensor:
    """One of `SIZED_OPS` on `x`, with (name, value) `settings` that hold formulas in the sizes of `inputs`."""
    try:
        values = {name: _evaluated(value, [tensor.shape for tensor in inputs]) for name, value in settings}
    except (ArithmeticError, IndexError) as error:
        raise ValueError(f"the settings of {op} cannot be worked out for this size: {error}") from None
    return check_choice(op, SIZED_OPS, "op")(x, **values)


@composite
def expect_shape(x: Tensor, *, shape: tuple[int | None, ...]) -> Tensor:
    """`x`, which must have these sizes, and may have any where they are None.

    A model's input that passes through it may thus differ in its first axis too, as a channels-last image does.
    """
    if len(shape) != len(x.shape) or any(size not in (None, n) for size, n in zip(shape, x.shape, strict=True)):
        raise ValueError(f"it needs samples of {shape}, where None is any size")
    return x
