"""Export rules for the ops through which an imported model takes any size, so that its export does too.

The formulas of `ops/sizes.py` become nodes on vectors of one element. Where one has no such form, the sizes are fixed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tinynet.interop.common.graph_writer import ExportRule
from tinynet.interop.onnx.export_shapes import OPEN_END
from tinynet.interop.onnx.writer import OnnxWriter, float_scalar
from tinynet.ir.tensor import Op, Tensor
from tinynet.ops.interpolation import Resampling, interpolate
from tinynet.ops.movement import expand_dims
from tinynet.ops.sizes import INPUT_SIZE, expect_shape, with_sizes

_ARITHMETIC = {"add": "Add", "subtract": "Sub", "multiply": "Mul", "divide": "Div", "maximum": "Max", "minimum": "Min"}
_ROUNDINGS = {"floor": "Floor", "ceil": "Ceil", "truncate": "Identity"}
_TRANSFORMATIONS = ("half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric")  # in every opset


class _Formulas:
    """Writes the settings of one `with_sizes` node."""

    def __init__(self, writer: OnnxWriter, node: Tensor) -> None:
        self.writer, self.node, self.sources = writer, node, node.inputs[1:]

    def _typed(self, formula: Any) -> tuple[str, str]:
        """The name of a formula's value, and its type."""
        writer = self.writer
        if not isinstance(formula, tuple):
            dtype = "float64" if isinstance(formula, float) else "int64"
            return writer.emit_initializer(np.array([formula], dtype)), dtype
        function, *arguments = formula
        if function == INPUT_SIZE:
            return writer.emit_size(writer.name_of(self.sources[arguments[0]]), arguments[1] + 1), "int64"
        if function in _ROUNDINGS:
            rounded = writer.emit(_ROUNDINGS[function], self.name(arguments[0], "float64"))
            return writer.emit_cast(rounded, "int64"), "int64"
        if function == "float32":
            return self.name(arguments[0], "float32"), "float32"
        if function not in (*_ARITHMETIC, "remainder", "floor_divide"):
            writer.fix_sizes()  # before its arguments are written, since a slice's may be None
        operands = list(map(self._typed, arguments))
        dtype = "int64" if function != "divide" and all(kind == "int64" for _, kind in operands) else "float64"
        names = [name if kind == dtype else writer.emit_cast(name, dtype) for name, kind in operands]
        if function in _ARITHMETIC:
            return writer.emit(_ARITHMETIC[function], *names), dtype
        if dtype != "int64":
            writer.fix_sizes()
        remainder = writer.emit("Mod", *names)
        if function == "remainder":
            return remainder, dtype
        return writer.emit("Div", writer.emit("Sub", names[0], remainder), names[1]), dtype  # Div alone truncates.

    def name(self, formula: Any, dtype: str = "int64") -> str:
        """Write a number or a formula, as a vector of one element."""
        name, kind = self._typed(formula)
        return name if kind == dtype else self.writer.emit_cast(name, dtype)

    def vector(self, formulas: Sequence[Any], dtype: str = "int64") -> str:
        """Write several as one vector."""
        return self.writer.emit("Concat", *(self.name(formula, dtype) for formula in formulas), axis=0)

    def reshape(self, x: str, shape: Sequence[Any]) -> str:
        return self.writer.emit("Reshape", x, self.vector([0, *shape]))

    def broadcast(self, x: str, shape: Sequence[Any], batched: bool) -> str:
        writer, missing = self.writer, range(1, 1 + len(shape) - len(self.node.inputs[0].shape))
        rows = (INPUT_SIZE, 0, -1) if batched else 1  # The batch is the axis before a sample's first.
        return writer.emit(
            "Expand", writer.emit("Unsqueeze", x, missing) if missing else x, self.vector([rows, *shape])
        )

    def index(self, x: str, items: Sequence[Any]) -> str:
        for axis, item in reversed(list(enumerate(items, 1))):
            if not isinstance(item, tuple) or isinstance(item[0], str):
                x = self.writer.emit("Squeeze", self.writer.emit("Gather", x, self.name(item), axis=axis), [axis])
            elif item != (None, None, None):
                start, stop, step = item
                if not isinstance(step, int | None):
                    self.writer.fix_sizes()
                first, beyond = (0, OPEN_END) if (step or 1) > 0 else (-1, -OPEN_END)
                ends = (self.name(default if end is None else end) for end, default in ((start, first), (stop, beyond)))
                x = self.writer.emit("Slice", x, *ends, [axis], [step or 1])
        return x

    def pad(self, x: str, widths: Sequence[Any], mode: str = "constant") -> str:
        before, after = zip((0, 0), *widths, strict=True)
        if mode == "wrap":
            self.writer.fix_sizes()
        return self.writer.emit("Pad", x, self.vector([*before, *after]), mode=mode)

    def interpolate(self, x: str, sizes: Sequence[Any], scales: Sequence[Any], resampling: Sequence[Any]) -> str:
        writer, method = self.writer, Resampling(*resampling)
        has_sizes, has_scales = (any(item is not None for item in items) for items in (sizes, scales))
        if not _is_resize(method) or has_sizes == has_scales or sizes[0] is not None or scales[0] not in (None, 1):
            writer.fix_sizes()
        attributes = {
            "mode": method.mode,
            "coordinate_transformation_mode": method.transformation,
            "cubic_coeff_a": float(method.cubic_coefficient),
            "exclude_outside": int(method.exclude_outside),
            "nearest_mode": method.rounding if method.mode == "nearest" else "floor",
        }
        if has_scales:
            factors = self.vector([1, *(1 if scale is None else scale for scale in scales)], "float32")
            return writer.emit("Resize", x, "", factors, **attributes)
        lengths = [writer.emit_size(x, axis) if n is None else self.name(n) for axis, n in enumerate([None, *sizes])]
        return writer.emit("Resize", x, "", "", writer.emit("Concat", *lengths, axis=0), **attributes)

    def require(self, x: str, actual: Sequence[Any], expected: Sequence[float]) -> str:
        """ONNX has no assertion, so at a size that the model refuses, a Gather is given an index out of bounds."""
        writer = self.writer
        error = writer.emit("Sub", self.vector(actual), list(map(int, expected)))
        if not all(isinstance(number, int) for number in expected):
            writer.fix_sizes()
        writer.label = "this_size_is_not_supported"
        zeros = writer.emit("Gather", np.zeros(1, np.int64), writer.emit("Mul", error, error))
        return writer.emit("Slice", x, writer.emit("ReduceMax", zeros, [0]), [OPEN_END], [1])

    def add_positions(self, x: str, count: Any) -> str:
        writer = self.writer
        limit = writer.emit("Squeeze", self.name(count, "float32"), [0])
        positions = writer.emit("Range", float_scalar(0), limit, float_scalar(1))
        return writer.emit("Add", x, writer.emit("Unsqueeze", positions, [0]))

    def add_numbers(self, x: str, numbers: Sequence[Any], shape: Sequence[int]) -> str:
        return self.writer.emit("Add", x, self.writer.emit("Reshape", self.vector(numbers, "float32"), [1, *shape]))


def _is_resize(method: Resampling) -> bool:
    """Whether the Resize of every opset resamples in this way."""
    is_rounded = method.mode != "nearest" or method.rounding != "inward"
    return is_rounded and not method.antialias and method.transformation in _TRANSFORMATIONS


def _with_sizes(writer: OnnxWriter, node: Tensor) -> str | None:
    """Write a `with_sizes` node, or a plain `interpolate`, which is written like one whose settings are numbers."""
    if writer.open_sized.isdisjoint(node.inputs):
        return None
    op, settings = (
        (node.attrs["op"], dict(node.attrs["settings"])) if node.op is with_sizes else ("interpolate", node.attrs)
    )
    formulas = _Formulas(writer, node)
    emitters: dict[str, Callable[..., str]] = {
        "reshape": formulas.reshape,
        "broadcast": formulas.broadcast,
        "index": formulas.index,
        "pad": formulas.pad,
        "pad_with_copies": formulas.pad,
        "interpolate": formulas.interpolate,
        "require": formulas.require,
        "add_positions": formulas.add_positions,
        "add_numbers": formulas.add_numbers,
    }
    return emitters[op](writer.name_of(node.inputs[0]), **settings)


def _expand_dims(writer: OnnxWriter, node: Tensor) -> str | None:
    if not writer.states_sizes:
        return None
    return writer.emit_unary(node, "Unsqueeze", [axis + 1 for axis in node.attrs["axes"]])


RULES: dict[Op[...], ExportRule] = {
    with_sizes: _with_sizes,
    interpolate: _with_sizes,
    expand_dims: _expand_dims,
    expect_shape: lambda writer, node: writer.name_of(node.inputs[0]),
}
