"""Reading an ONNX graph, node by node, into ops."""

import json
from typing import Any

from tinynet._util.paths import PathLike
from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model
from tinynet.interop.common.layering import imported
from tinynet.interop.common.reading import blamed, check_supported, each_input, loading
from tinynet.interop.common.writing import constant_value
from tinynet.interop.onnx import import_arithmetic, import_layers, import_resize, import_shapes  # noqa: F401 (they fill RULES)
from tinynet.interop.onnx.names import SHAPES_KEY
from tinynet.interop.onnx.node import RULES, Context, Known, Node, Value, known
from tinynet.interop.onnx.parser import OnnxFile, dtype_of
from tinynet.ir.tensor import Tensor, topological
from tinynet.layers.tracing import Input
from tinynet.passes.lower import lower

# Integers are held as float32, in which these give what they would give on integers.
_TAKE_INTEGERS = {*import_shapes.MOVES, *import_arithmetic.GIVE_BOOLEANS, "Where", "Cast", "CastLike", "Shape"}
_TAKE_INTEGERS |= {"DequantizeLinear"}


def _text(name: str | bytes) -> str:
    return name if isinstance(name, str) else name.decode(errors="replace")


def _declared(info: Any) -> list[int | None] | None:
    described = info.type.tensor_type
    if not described.HasField("shape"):
        return None
    return [dim.dim_value if dim.dim_value > 0 else None for dim in described.shape.dim]


def _read_inputs(context: Context, values: dict[str, Value], input_shape: Any) -> None:
    model, draft = context.file.model, context.file.draft
    infos = [info for info in model.graph.input if info.name not in values]
    notes = {entry.key: entry.value for entry in model.metadata_props}
    if input_shape is None and SHAPES_KEY in notes and notes[SHAPES_KEY].count("[") == len(infos) + 1 < 100:
        with blamed(f"its {SHAPES_KEY}"):
            input_shape = json.loads(notes[SHAPES_KEY])
    batches = set()
    for info, given in zip(infos, each_input(input_shape, len(infos)), strict=True):
        sizes = _declared(info)
        if sizes is not None and context.lead:
            batches.add(sizes.pop(0) if sizes else 0)
        values[info.name] = x = Input(draft.sample_shape(sizes, given, info.name))
        draft.inputs.append(x)
        if dtype_of(info.type.tensor_type.elem_type).kind != "f":
            context.whole.add(x)
    if len(batches) > 1 or 0 in batches:
        raise ValueError("its inputs do not share a batch axis; if the model has none, pass batch_axis=False")
    context.batch = batches.pop() if batches else None


def _worked_out(node: Node, result: Tensor) -> Known:
    """The value of a node on constants whose rule gave ops."""
    node.draft.charge(8 * sum(x.size for x in topological([result])))
    node.draft.charge(sum(x.size for x in topological(lower([result]))), 8)
    return known(constant_value(result).reshape(result.shape).astype(node.known(0).value.dtype))


def _read_node(context: Context, proto: Any, values: dict[str, Value]) -> None:
    if missing := [name for name in proto.input if name and name not in values]:
        raise ValueError(f"no earlier node gives its input {missing[0]!r}")
    context.file.draft.charge(0, len(proto.input) + len(proto.output))
    node = Node(context, proto, [values[name] if name else None for name in proto.input])
    integers = [isinstance(x, Tensor) and x in context.whole for x in node.inputs]
    if any(integers) and node.kind not in _TAKE_INTEGERS:
        raise ValueError("arithmetic on integer tensors is not supported; cast them to float32 first")
    passing = [x for x in node.inputs if isinstance(x, Tensor) and x in context.passing]
    by_row = passing and node.kind == "MatMul" and passing == node.inputs[:1] and len(passing[0].shape) == 2
    by_row = by_row and isinstance(node.value(1), Known) and len(node.shape(0)) == len(node.shape(1)) == 2
    if passing and not by_row and node.kind not in ("Reshape", "Squeeze"):
        raise node.off_batch()
    result = RULES[node.kind](node)
    if by_row and isinstance(result, Tensor):
        context.passing[result] = node.shape()[0], result.shape[1]
    results = result if isinstance(result, list) else [result]
    if node.attributes:
        raise ValueError(f"its attributes {sorted(node.attributes)} are not supported")
    whole = node.kind in import_arithmetic.GIVE_BOOLEANS or (
        any(integers[node.kind == "Where" :]) and node.kind in (*import_shapes.MOVES, "Where")
    )
    for name, value in zip(proto.output, results, strict=False):  # further outputs are missed only if they are read
        if name in values:
            raise ValueError(f"its output {name!r} exists already")
        if isinstance(value, Tensor) and node.constant:
            value = _worked_out(node, value)
        if isinstance(value, Tensor):
            context.whole.update([value] * whole)
            node.draft.name(value, _text(proto.name))
        values[name] = value


def _read(file: OnnxFile, input_shape: Any, batch_axis: bool) -> None:
    graph, context = file.model.graph, Context(file, int(batch_axis))
    kinds = [n.op_type if n.domain in ("", "ai.onnx") else f"{_text(n.domain)}.{_text(n.op_type)}" for n in graph.node]
    check_supported(kinds, RULES.__contains__, "operators")
    file.draft.charge(0, len(graph.input) + len(graph.output) + len(graph.initializer))
    values: dict[str, Value] = {tensor.name: known(file.array(tensor)) for tensor in graph.initializer}
    _read_inputs(context, values, input_shape)
    needed = {info.name for info in graph.output}
    for proto in graph.node:
        needed.update(proto.input)
    for proto in graph.node:
        with blamed(f"{proto.op_type} node {proto.name or ', '.join(proto.output[:1])!r}"):
            _read_node(context, proto, values)
            if lost := [name for name in proto.output if name and name in needed and name not in values]:
                raise ValueError(f"only its first output is supported, but {lost[0]!r} is used")
    for info in graph.output:
        if not isinstance(y := values.get(info.name), Tensor):
            raise ValueError(f"its output {info.name!r} is missing, or does not depend on its inputs")
        if not y.batched or y in context.passing:
            raise ValueError(
                f"its output {info.name!r} has no batch axis; if the model has none, pass batch_axis=False"
            )
        file.draft.one_size |= y in context.same
        file.draft.outputs.append(y)


def load(path: PathLike, backend: Backend, input_shape: Any, batch_axis: bool, constructors: Constructors) -> Model:
    with loading(path):
        file = OnnxFile(path)
        return imported(file.draft, lambda: _read(file, input_shape, batch_axis), backend, constructors)
