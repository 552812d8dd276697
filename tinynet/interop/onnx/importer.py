"""Reading an ONNX graph, node by node, into ops."""

import json
from typing import Any

from tinynet._util.paths import PathLike
from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model
from tinynet.inference.signature import Endpoint
from tinynet.interop.common.graph_writer import evaluate_constant
from tinynet.interop.common.imported_graph import shape_per_input
from tinynet.interop.common.layer_recovery import build_model
from tinynet.interop.common.untrusted import check_supported, errors_located, loading
from tinynet.interop.onnx import import_arithmetic, import_layers, import_norms, import_resize, import_shapes  # noqa: F401 (they fill RULES)
from tinynet.interop.onnx.import_quantized import expand_quantized
from tinynet.interop.onnx.node_reader import RULES, ImportContext, KnownArray, NodeReader, Value, make_constant
from tinynet.interop.onnx.operators import SHAPES_KEY
from tinynet.interop.onnx.parser import DTYPES, OnnxFile, dtype_of
from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.tracing import Input
from tinynet.passes.lower import lower

# Integer tensors are held as float32. These operators give the same results either way.
_INTEGER_SAFE = {
    *import_shapes.DATA_MOVEMENT,
    *import_arithmetic.BOOLEAN_OPERATORS,
    "Where",
    "Cast",
    "CastLike",
    "Shape",
}
_INTEGER_SAFE |= {"DequantizeLinear", "Clip", "MaxPool", "Resize"}


def _text(name: str | bytes) -> str:
    """Decode a name. Protobuf gives bytes for one that is not valid UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="replace")


def _endpoint(info: Any) -> Endpoint:
    """The name and the type of an input or an output, which exports keep."""
    element = info.type.tensor_type.elem_type
    return Endpoint(_text(info.name), dtype_of(element).name if element in DTYPES else None)


def _declared_shape(info: Any) -> list[int | None] | None:
    """Return an input's shape in the file, with None for each open size, or None if it has no shape."""
    described = info.type.tensor_type
    if not described.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else None for dim in described.shape.dim]


def _read_inputs(context: ImportContext, values: dict[str, Value], input_shape: Any) -> None:
    """Create the model's inputs, and find the batch size if the file fixes it."""
    model, graph = context.file.model, context.file.graph
    infos = [info for info in model.graph.input if info.name not in values]
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    if input_shape is None and SHAPES_KEY in metadata and metadata[SHAPES_KEY].count("[") == len(infos) + 1 < 100:
        with errors_located(f"its {SHAPES_KEY}"):
            input_shape = json.loads(metadata[SHAPES_KEY])
    batches = set()
    for info, given in zip(infos, shape_per_input(input_shape, len(infos)), strict=True):
        sizes = _declared_shape(info)
        if sizes is not None and context.batch_axes:
            batches.add(sizes.pop(0) if sizes else 0)
        values[info.name] = x = Input(graph.sample_shape(sizes, given, info.name))
        graph.inputs.append(x)
        graph.input_endpoints.append(_endpoint(info))
        if dtype_of(info.type.tensor_type.elem_type).kind != "f":
            context.integers.add(x)
    if len(batches) > 1 or 0 in batches:
        raise ValueError("its inputs do not share a batch axis; if the model has none, pass batch_axis=False")
    context.batch_size = batches.pop() if batches else None


def _evaluate(node: NodeReader, result: Tensor) -> KnownArray:
    """Fold a node whose inputs are all constant but whose rule built ops."""
    node.graph.charge(8 * sum(x.size for x in topological([result])))
    node.graph.charge(sum(x.size for x in topological(lower([result]))), 8)
    return make_constant(evaluate_constant(result).reshape(result.shape).astype(node.constant_input(0).value.dtype))


def _read_node(context: ImportContext, proto: Any, values: dict[str, Value]) -> None:
    """Apply a node's rule, and enter its outputs in `values`."""
    if missing := [name for name in proto.input if name and name not in values]:
        raise ValueError(f"no earlier node gives its input {missing[0]!r}")
    context.file.graph.charge(edges=len(proto.input) + len(proto.output))
    node = NodeReader(context, proto, [values[name] if name else None for name in proto.input])
    integers = [isinstance(x, Tensor) and x in context.integers for x in node.inputs]
    if any(integers) and node.kind not in _INTEGER_SAFE:
        raise ValueError("arithmetic on integer tensors is not supported; cast them to float32 first")
    # A tensor of irregular shape may only be reshaped back, or have its rows multiplied by a constant matrix.
    irregular = [x for x in node.inputs if isinstance(x, Tensor) and x in context.irregular_shapes]
    row_matmul = irregular and node.kind == "MatMul" and irregular == node.inputs[:1] and len(irregular[0].shape) == 2
    row_matmul = row_matmul and isinstance(node.value(1), KnownArray) and len(node.shape(0)) == len(node.shape(1)) == 2
    if irregular and not row_matmul and node.kind not in ("Reshape", "Squeeze"):
        raise node.batch_axis_error()
    result = RULES[node.kind](node)
    if row_matmul and isinstance(result, Tensor):
        context.irregular_shapes[result] = node.shape()[0], result.shape[1]
    results = result if isinstance(result, list) else [result]
    if node.attributes:
        raise ValueError(f"its attributes {sorted(node.attributes)} are not supported")
    gives_integers = node.kind in import_arithmetic.BOOLEAN_OPERATORS or (
        any({"Where": integers[1:], "Gather": integers[:1]}.get(node.kind, integers))
        and node.kind in (*import_shapes.DATA_MOVEMENT, "Where")
    )
    for name, value in zip(proto.output, results, strict=False):  # `_read` checks that no omitted output is used.
        if name in values:
            raise ValueError(f"its output {name!r} exists already")
        if isinstance(value, Tensor) and node.all_constant:
            value = _evaluate(node, value)
        if isinstance(value, Tensor):
            context.integers.update([value] * gives_integers)
            node.graph.name_nodes(value, _text(proto.name))
        values[name] = value


def _read(file: OnnxFile, input_shape: Any, batch_axis: bool) -> None:
    """Fill `file.graph` from the file's nodes, which ONNX requires to be in topological order."""
    onnx_graph, context = file.model.graph, ImportContext(file, int(batch_axis))
    protos = expand_quantized(file, onnx_graph.node)
    kinds = [
        node.op_type if node.domain in ("", "ai.onnx") else f"{_text(node.domain)}.{_text(node.op_type)}"
        for node in protos
    ]
    check_supported(kinds, RULES.__contains__, "operators")
    file.graph.charge(edges=len(onnx_graph.input) + len(onnx_graph.output) + len(onnx_graph.initializer))
    values: dict[str, Value] = {tensor.name: make_constant(file.array(tensor)) for tensor in onnx_graph.initializer}
    _read_inputs(context, values, input_shape)
    needed = {info.name for info in onnx_graph.output}
    for proto in protos:
        needed.update(proto.input)
    for proto in protos:
        with errors_located(f"{proto.op_type} node {proto.name or ', '.join(proto.output[:1])!r}"):
            _read_node(context, proto, values)
            if unsupported := [name for name in proto.output if name and name in needed and name not in values]:
                raise ValueError(f"only its first output is supported, but {unsupported[0]!r} is used")
    for info in onnx_graph.output:
        if not isinstance(y := values.get(info.name), Tensor):
            raise ValueError(f"its output {info.name!r} is missing, or does not depend on its inputs")
        if not y.batched or y in context.irregular_shapes:
            raise ValueError(
                f"its output {info.name!r} has no batch axis; if the model has none, pass batch_axis=False"
            )
        file.graph.fixed_size |= y in context.same_padded
        file.graph.outputs.append(y)
        file.graph.output_endpoints.append(_endpoint(info))


def load(path: PathLike, backend: Backend, input_shape: Any, batch_axis: bool, constructors: Constructors) -> Model:
    """Import the model in an ONNX file."""
    with loading(path):
        file = OnnxFile(path)
        return build_model(file.graph, lambda: _read(file, input_shape, batch_axis), backend, constructors)
