"""Collecting the nodes and initializers of an ONNX export, and serializing them."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from tinynet._util.extras import require
from tinynet.inference.interface import Model
from tinynet.inference.signature import Endpoint
from tinynet.interop.common.graph_writer import ExportOptions, GraphWriter, as_float16
from tinynet.interop.common.untrusted import MAX_FILE_BYTES
from tinynet.interop.common.windows import WindowSpec, same_padding_by_remainder
from tinynet.interop.onnx import opsets
from tinynet.interop.onnx.operators import CLASSES_KEY, SHAPES_KEY
from tinynet.ir.rewrite import Uses
from tinynet.ir.tensor import Array, Tensor
from tinynet.ops.pointwise import broadcast

_GRAPH_BYTES = 2**24  # of a file's size limit, kept free for everything but the initializers


def _inputs_of(node: Any) -> list[str]:
    """The names that a node reads, including those that the body of a Scan takes from outside."""
    return [*node.input, *(name for attribute in node.attribute for inner in attribute.g.node for name in inner.input)]


def needed_nodes(nodes: Sequence[Any], outputs: Sequence[str]) -> tuple[list[Any], set[str]]:
    """Those of `nodes` that the outputs depend on, and all the names that are read."""
    kept, needed = [], set(outputs)
    for node in reversed(nodes):
        if not needed.isdisjoint(node.output):
            kept.append(node)
            needed.update(_inputs_of(node))
    return kept[::-1], needed - {""}


def _batch_first_order(x: Tensor, axis: int) -> list[int]:
    if axis > len(x.shape):
        raise ValueError(f"the model's signature has the batch on axis {axis} of samples of {x.shape}")
    return [axis, *(other for other in range(len(x.shape) + 1) if other != axis)]


class OnnxWriter(GraphWriter):
    """An ONNX model under construction. Every value has a leading batch axis, of size 1 if it is unbatched.

    The values in `names` are float32. `typed_names` has those that exist in another type too, such as an integer input.
    Nodes that turn out to be unused, such as the casts between the two, are dropped at the end.
    """

    FORMAT = "ONNX"

    def __init__(self, model: Model, options: ExportOptions) -> None:
        super().__init__(model, options)
        self.onnx = require("onnx", "onnx")
        self.nodes: list[Any] = []
        self.initializers: dict[str, Array] = {}
        self.typed_names: dict[tuple[Tensor, str], str] = {}
        self.newest_opset = options.opset or opsets.NEWEST_BY_DEFAULT  # Newer operators are spelled out.
        self._raw_inputs = list(self.names.values())
        self._input_types = [
            endpoint.dtype or ("int64" if x in self.id_inputs else "float32")
            for x, endpoint in zip(self.inputs, options.signature.inputs, strict=True)
        ]
        for x, endpoint, dtype in zip(self.inputs, options.signature.inputs, self._input_types, strict=True):
            self.names[x] = self.from_type(x, self._with_batch_first(self.names[x], x, endpoint.batch_axis), dtype)

    def _with_batch_first(self, name: str, x: Tensor, axis: int | None) -> str:
        """An input whose batch is on another `axis` in the file, or which has none and so serves all samples."""
        if axis is None:
            return self.emit("Expand", name, self.emit("Concat", self.emit_batch_size(), *[[1]] * len(x.shape), axis=0))
        return self.emit("Transpose", name, perm=_batch_first_order(x, axis)) if axis else name

    def _with_batch_on(self, name: str, y: Tensor, axis: int | None) -> str:
        """The reverse of `_with_batch_first`, for an output."""
        if axis is None:
            return self.emit("Gather", name, np.array(0, np.int64))
        return self.emit("Transpose", name, perm=np.argsort(_batch_first_order(y, axis)).tolist()) if axis else name

    def emit_batch_size(self) -> str:
        """The number of samples, as an int64 vector of one element."""
        for name, endpoint in zip(self._raw_inputs, self.options.signature.inputs, strict=True):
            if endpoint.batch_axis is not None:
                return self.emit_size(name, endpoint.batch_axis)
        return self.emit_initializer([1])

    def unique_name(self, wanted: str) -> str:
        return super().unique_name(wanted.encode(errors="replace").decode())

    def type_code(self, dtype: str) -> int:
        """ONNX's number for one of NumPy's types."""
        return int(self.onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def emit_cast(self, name: str, dtype: str) -> str:
        """Convert a value to another type."""
        return self.emit("Cast", name, to=self.type_code(dtype))

    def from_type(self, x: Tensor, name: str, dtype: str) -> str:
        """Note that `name` holds `x` in some type, and return the name of `x` as float32."""
        self.typed_names[x, dtype] = name
        return name if dtype == "float32" else self.emit_cast(name, "float32")

    def as_type(self, x: Tensor, dtype: str) -> str:
        """Return the name of `x` in some type."""
        if dtype == "float32":
            return self.name_of(x)
        return self.typed_names.get((x, dtype)) or self.emit_cast(self.name_of(x), dtype)

    def emit(self, kind: str, *inputs: str | Array | Sequence[int], **attributes: Any) -> str:
        """Append a node and return its name, which its output shares. Inputs are names, arrays or integer lists."""
        names = [x if isinstance(x, str) else self.emit_initializer(x) for x in inputs]
        # A conversion must not take the name of the layer that it serves.
        converts = kind in ("Cast", "QuantizeLinear", "DequantizeLinear") and self.label
        name = self.unique_name(f"{self.label}.{kind}" if converts else self.label or kind)
        self.nodes.append(self.onnx.helper.make_node(kind, names, [name], name, **attributes))
        return name

    @contextmanager
    def subgraph(self, outputs: Sequence[Tensor]) -> Iterator[list[Any]]:
        """Collect the nodes that are written meanwhile in a list of their own, as the graph of `outputs`."""
        outer = self.nodes, self.uses
        self.nodes, self.uses = [], Uses(outputs)
        yield self.nodes
        self.nodes, self.uses = outer

    def more_outputs(self, count: int) -> list[str]:
        """Give the last node further outputs, and return their names."""
        names = [self.unique_name(f"{self.label}.output") for _ in range(count)]
        self.nodes[-1].output.extend(names)
        return names

    def emit_initializer(self, value: Array | Sequence[int], role: str = "constant") -> str:
        """Store a constant array and return its name."""
        name = self.unique_name(f"{self.label}.{role}")
        self.initializers[name] = value if isinstance(value, np.ndarray) else np.array(value, np.int64)
        return name

    def emit_weights(self, value: Array, role: str = "weight") -> str:
        """Store a layer's main weights, as float16 if that was asked for, and return their name as float32."""
        halved = as_float16(value) if self.options.float16 else None
        if halved is None:
            return self.emit_initializer(value, role)
        return self.emit_cast(self.emit_initializer(halved, role), "float32")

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

    def emit_size(self, name: str, axis: int) -> str:
        """The size of one axis of a value, as an int64 vector of one element."""
        return self.emit("Gather", self.emit("Shape", name), [axis])

    def emit_expand(self, name: str, like: Tensor) -> str:
        """Broadcast a value to the shape of `like`, with the batch size of the model's input."""
        self.require_fixed_size(like)
        rows = self.emit_batch_size() if like.batched else self.emit_initializer([1])
        return self.emit("Expand", name, self.emit("Concat", rows, like.shape, axis=0) if like.shape else rows)

    def emit_padded(self, source: Tensor, window: WindowSpec, fill: float = 0) -> tuple[str, dict[str, Any]]:
        """Return a windowed op's input and attributes. Padding that depends on the size becomes a Pad node.

        That node's doc string names the "same" mode, so that the importer can restore it.
        """
        x, rank = self.name_of(source), len(window.kernel)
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

    def _value_info(self, name: str, x: Tensor, dtype: str, endpoint: Endpoint) -> Any:
        """Describe an input or output, with symbolic names for the sizes that are open."""
        known = [
            None if x in self.open_sized and (axis or x in self.open_first) else n for axis, n in enumerate(x.shape)
        ]
        shape = [size or f"{name}_{axis}" for axis, size in enumerate(self.declared.get(x, known), 1)]
        if endpoint.batch_axis is not None:
            shape.insert(endpoint.batch_axis, 1 if self._takes_one_sample else "batch")
        return self.onnx.helper.make_tensor_value_info(name, self.type_code(dtype), shape)

    @property
    def _takes_one_sample(self) -> bool:
        """Whether an output that differs between samples has no batch axis in the file."""
        pairs = zip(self.outputs, self.options.signature.outputs, strict=True)
        return any(end.batch_axis is None and (y.op is not broadcast or y.inputs[0].batched) for y, end in pairs)

    def serialize(self, title: str, classes: Sequence[str] | None) -> bytes:
        """Finish the graph and return the content of the file."""
        helper, dtypes = self.onnx.helper, [endpoint.dtype or "float32" for endpoint in self.options.signature.outputs]
        signature = self.options.signature
        values = [
            self._with_batch_on(self.as_type(y, dtype), y, endpoint.batch_axis)
            for y, dtype, endpoint in zip(self.outputs, dtypes, signature.outputs, strict=True)
        ]
        nodes, _ = needed_nodes(self.nodes, values)
        # A node's output takes the name of the model's output, unless something else knows it by its present one.
        renamable = {name for node in nodes for name in node.output}
        renamable -= {name for node in nodes for name in _inputs_of(node)[len(node.input) :]}
        renamed = dict[str, str]()
        for value, name in zip(values, self.output_names, strict=True):
            if value in renamable and value not in renamed:
                renamed[value] = name
            else:
                nodes.append(helper.make_node("Identity", [value], [name], name))
        for node in nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        opset = opsets.choose_opset(nodes, self.options.opset)
        opsets.convert(nodes, self.initializers, opset, helper)
        _, needed = needed_nodes(nodes, self.output_names)
        arrays = {name: array for name, array in self.initializers.items() if name in needed}
        if sum(array.nbytes for array in arrays.values()) > MAX_FILE_BYTES - _GRAPH_BYTES:
            raise ValueError("the model's weights are over the 2 GB that one ONNX file can hold")
        graph = helper.make_graph(
            nodes,
            self.unique_name(title),
            list(map(self._value_info, self._raw_inputs, self.inputs, self._input_types, signature.inputs)),
            list(map(self._value_info, self.output_names, self.outputs, dtypes, signature.outputs)),
            [self.onnx.numpy_helper.from_array(array, name) for name, array in arrays.items()],
        )
        versions = [helper.make_opsetid("", opset)]
        ir_version = helper.find_min_ir_version_for(versions)
        model = helper.make_model(graph, producer_name="tinynet", opset_imports=versions, ir_version=ir_version)
        has_samples = any(endpoint.batch_axis is not None for endpoint in signature.inputs)
        metadata = {SHAPES_KEY: [x.shape for x in self.inputs] if has_samples else None, CLASSES_KEY: classes}
        helper.set_model_props(model, {key: json.dumps(value) for key, value in metadata.items() if value is not None})
        return bytes(model.SerializeToString())


def float_scalar(value: float) -> Array:
    return np.array(value, np.float32)
