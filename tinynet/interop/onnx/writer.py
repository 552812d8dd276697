"""Collecting the nodes and initializers of an ONNX export, and serializing them."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from tinynet._util.extras import require
from tinynet.inference.interface import Model
from tinynet.interop.common.graph_writer import GraphWriter
from tinynet.interop.common.untrusted import MAX_FILE_BYTES
from tinynet.interop.common.windows import WindowSpec, same_padding_by_remainder
from tinynet.interop.onnx.operators import CLASSES_KEY, IR_VERSION, OPSET, SHAPES_KEY
from tinynet.ir.tensor import Array, Shape, Tensor, topological
from tinynet.passes.index_inputs import index_uses

_GRAPH_BYTES = 2**24  # of a file's size limit, kept free for everything but the initializers

ONNX_FLOAT, ONNX_INT64 = 1, 7  # ONNX's numbers for the types


class OnnxWriter(GraphWriter):
    """An ONNX model under construction. Every value has a leading batch axis, of size 1 if it is unbatched."""

    FORMAT = "ONNX"

    def __init__(self, model: Model, *, any_size: bool) -> None:
        super().__init__(model, any_size=any_size)
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.initializers: dict[str, Array] = {}
        # The inputs that are looked up as they are, which the file declares as int64.
        self.id_inputs = {use.indices for use in index_uses(topological(self.outputs))}.intersection(self.inputs)

    def name_of(self, x: Tensor) -> str:
        name = super().name_of(x)
        return self.emit("Cast", name, to=ONNX_FLOAT) if x in self.id_inputs else name

    def unique_name(self, wanted: str) -> str:
        return super().unique_name(wanted.encode(errors="replace").decode())

    def emit(self, kind: str, *inputs: str | Array | Sequence[int], **attributes: Any) -> str:
        """Append a node and return its name, which its output shares. Inputs are names, arrays or integer lists."""
        names = [x if isinstance(x, str) else self.emit_initializer(x) for x in inputs]
        name = self.unique_name(self.label or kind)
        self.nodes.append(self.onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    def emit_initializer(self, value: Array | Sequence[int], role: str = "constant") -> str:
        """Store a constant array and return its name."""
        name = self.unique_name(f"{self.label}.{role}")
        self.initializers[name] = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        return name

    def emit_constant(self, sample: Array) -> str:
        return self.emit_initializer(sample[None])

    def operands(self, node: Tensor) -> list[str]:
        """Name the inputs of an elementwise op, adding axes after the batch axis where ranks differ."""
        names = []
        for x in node.inputs:
            missing = list(range(1, 1 + len(node.shape) - len(x.shape)))
            if x not in self.runtime_values:
                names.append(self.emit_initializer(self.constant_of(x)))
            else:
                names.append(self.emit("Unsqueeze", self.name_of(x), missing) if missing else self.name_of(x))
        return names

    def emit_unary(self, node: Tensor, kind: str, *more: Array | Sequence[int], **attributes: Any) -> str:
        """Append a node that reads the first input of `node`, and then the constants in `more`."""
        return self.emit(kind, self.name_of(node.inputs[0]), *more, **attributes)

    def emit_expand(self, name: str, like: Tensor) -> str:
        """Broadcast a value to the shape of `like`, with the batch size of the model's input."""
        self.require_fixed_size(like)
        rows = self.emit("Shape", self.name_of(self.inputs[0]), end=1) if like.batched else self.emit_initializer([1])
        return self.emit("Expand", name, self.emit("Concat", rows, like.shape, axis=0) if like.shape else rows)

    def emit_padded(self, node: Tensor, window: WindowSpec, fill: float = 0) -> tuple[str, dict[str, Any]]:
        """Return a windowed op's input and attributes. Padding that depends on the size becomes a Pad node.

        That node's doc string names the "same" mode, so that the importer can restore it.
        """
        x, rank = self.name_of(node.inputs[0]), len(window.kernel)
        attributes = {
            "kernel_shape": window.kernel,
            "strides": window.stride,
            "pads": window.pad_begin + window.pad_end,
        }
        if not window.same_mode:
            return x, attributes
        # The table holds each axis's pads for every value of size % stride. Batch and channels get no padding.
        rows = [[(0, 0)]] * 2 + [
            same_padding_by_remainder(*axis, window.same_mode)
            for axis in zip(window.kernel, window.stride, window.dilation, strict=True)
        ]
        counts = [len(row) for row in rows]
        table_columns = self.emit("Add", self.emit("Mod", self.emit("Shape", x), counts), np.cumsum([0, *counts[:-1]]))
        pairs = self.emit("Gather", np.concatenate(rows).T.astype(np.int64), table_columns, axis=1)
        x = self.emit("Pad", x, self.emit("Reshape", pairs, [-1]), float_scalar(fill), doc_string=window.same_mode)
        return x, attributes | {"pads": (0, 0) * rank}

    def _value_info(self, name: str, x: Tensor, element: int = ONNX_FLOAT) -> Any:
        """Describe an input or output, with symbolic names for the sizes that are open."""
        spatial = [f"{name}_{axis}" for axis in range(2, len(x.shape) + 1)]
        shape: Shape | tuple[Any, ...] = (x.shape[0], *spatial) if x in self.open_sized else x.shape
        return self.onnx.helper.make_tensor_value_info(name, element, ["batch", *shape])

    def serialize(self, title: str, classes: Sequence[str] | None) -> bytes:
        """Finish the graph and return the content of the file."""
        if sum(array.nbytes for array in self.initializers.values()) > MAX_FILE_BYTES - _GRAPH_BYTES:
            raise ValueError("the model's weights are over the 2 GB that one ONNX file can hold")
        helper, renamed = self.onnx.helper, dict[str, str]()
        for y, name in zip(self.outputs, self.output_names, strict=True):
            value = self.name_of(y)
            if value in renamed or value in map(self.names.get, self.inputs):
                self.nodes.append(helper.make_node("Identity", [value], [name], name))
            else:
                renamed[value] = name
        for node in self.nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        graph = helper.make_graph(
            self.nodes,
            self.unique_name(title),
            [
                self._value_info(self.names[x], x, ONNX_INT64 if x in self.id_inputs else ONNX_FLOAT)
                for x in self.inputs
            ],
            list(map(self._value_info, self.output_names, self.outputs)),
            [self.onnx.numpy_helper.from_array(array, name) for name, array in self.initializers.items()],
        )
        opsets = [helper.make_opsetid("", OPSET)]
        model = helper.make_model(graph, producer_name="tinynet", opset_imports=opsets, ir_version=IR_VERSION)
        metadata = {SHAPES_KEY: [x.shape for x in self.inputs], CLASSES_KEY: classes}
        helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items() if value is not None})
        return bytes(model.SerializeToString())


def float_scalar(value: float) -> Array:
    return np.array(value, np.float32)
