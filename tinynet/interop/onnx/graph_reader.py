"""Reading the nodes of an ONNX graph in order, with the bodies of functions inlined."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from tinynet.interop.common.untrusted import errors_located
from tinynet.interop.onnx.import_quantized import expand_quantized
from tinynet.interop.onnx.node_reader import RULES, ImportContext, NodeReader, Scope, kind_of
from tinynet.interop.onnx.parser import DTYPES, MAX_DEPTH, OnnxFile, text
from tinynet.interop.onnx.sample_numbers import read_numbered
from tinynet.interop.onnx.values import Computed, Entry, Unavailable, make_constant

# The operators whose function in the standard must not be inlined. Bernoulli's draws 1 with a probability of 1 − p.
_WRONGLY_DEFINED = ("Bernoulli",)
_TYPE_CODES = {np.dtype(name): code for code, name in DTYPES.items()}


def _subgraphs(proto: Any) -> list[Any]:
    return [attribute.g for attribute in proto.attribute if attribute.HasField("g")]


def nested_nodes(protos: Iterable[Any]) -> Iterator[Any]:
    """Some nodes, and all those in their subgraphs."""
    for proto in protos:
        yield proto
        for graph in _subgraphs(proto):
            yield from nested_nodes(graph.node)


def _reads(proto: Any) -> list[str]:
    """The names that a node reads. Those in its subgraphs may be of values outside them."""
    nested = list(nested_nodes([proto]))
    returned = [info.name for node in nested for graph in _subgraphs(node) for info in graph.output]
    return [name for node in nested for name in node.input if name] + returned


def ordered_nodes(protos: Sequence[Any], outputs: Sequence[str] | None = None) -> list[Any]:
    """The nodes in topological order, which some tools do not keep. With `outputs`, only those that these need."""
    producers = {name: number for number, proto in enumerate(protos) for name in proto.output if name}
    roots = range(len(protos)) if outputs is None else [producers[name] for name in outputs if name in producers]
    order, seen, stack = [], set(), [(number, False) for number in reversed(roots)]
    while stack:
        number, inputs_listed = stack.pop()
        if inputs_listed:
            order.append(protos[number])
        elif number not in seen:
            seen.add(number)
            stack.append((number, True))
            stack += [(producers[name], False) for name in reversed(_reads(protos[number])) if name in producers]
    return order


def _local_function(file: OnnxFile, proto: Any) -> Any:
    """The function in the file that a node calls, or None."""
    return file.functions.get((proto.domain, proto.op_type, proto.overload))


def schema_with_body(file: OnnxFile, kind: str, opset: int) -> Any:
    """The standard's definition of an operator, if it spells that out in other operators, or None."""
    if kind in _WRONGLY_DEFINED or not file.onnx.defs.has(kind, opset):
        return None
    schema = file.onnx.defs.get_schema(kind, opset)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def operators_used(file: OnnxFile, protos: Sequence[Any]) -> list[str]:
    """The operator of each of these nodes, and of each node in their subgraphs and in the functions that they call."""
    kinds, called, nodes = list[str](), set(), list(nested_nodes(protos))
    for proto in nodes:  # which grows by the body of each function
        if (function := _local_function(file, proto)) is None:
            kinds += map(kind_of, expand_quantized(file, [proto]))
        elif (key := (function.domain, function.name, function.overload)) not in called:
            called.add(key)
            nodes += nested_nodes(function.node)
    return kinds


def _standard_body(node: NodeReader, schema: Any) -> Any:
    """The function that defines a standard operator for this node's attributes and types."""
    onnx = node.context.file.onnx
    call = onnx.NodeProto(op_type=node.kind, input=node.proto.input, output=node.proto.output)
    call.attribute.extend(node.attribute_protos.values())
    for attribute, name in zip(call.attribute, node.attribute_protos, strict=True):
        attribute.name = name
    checker = onnx.checker.C.CheckerContext()
    checker.ir_version, checker.opset_imports = onnx.IR_VERSION, {"": node.opset}
    types = [onnx.TypeProto() for _ in node.inputs]
    for n in filter(node.has, range(len(types))):
        types[n] = onnx.helper.make_tensor_type_proto(_TYPE_CODES[node.value(n).dtype], node.shape(n))
    versions = schema.context_dependent_function_opset_versions or schema.function_opset_versions
    version = max((each for each in versions if each <= node.opset), default=min(versions))
    try:
        onnx.checker.check_node(call, checker)
        if schema.has_context_dependent_function:
            arguments = call.SerializeToString(), [each.SerializeToString() for each in types]
            data = schema.get_context_dependent_function_with_opset_version(version, *arguments)
        else:
            data = schema.get_function_with_opset_version(version)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError) as error:
        raise ValueError(str(error).splitlines()[0]) from None
    if not (function := onnx.FunctionProto.FromString(data)).node:
        raise ValueError("the standard does not spell it out for these inputs")
    function.attribute_proto.extend(a.default_value for a in schema.attributes.values() if a.default_value.name)
    return function


def _inline(node: NodeReader, function: Any) -> list[Entry]:
    """Read the body of a function on the node's inputs and attributes, and return its outputs."""
    node.graph.charge(function.ByteSize())  # Each call parses its constants and walks its nodes again.
    absent: list[Entry] = [None] * len(function.input)
    values = dict(zip(function.input, node.inputs + absent, strict=False))
    opset = next((item.version for item in function.opset_import if item.domain in ("", "ai.onnx")), node.opset)
    arguments = {attribute.name: attribute for attribute in function.attribute_proto} | node.attribute_protos
    scope = Scope(values, opset, arguments, text(node.proto.name) or node.scope.caller, node.scope.depth + 1)
    read_nodes(node.context, scope, ordered_nodes(function.node))
    return [values.get(name) for name in function.output]


def _read_node(context: ImportContext, scope: Scope, proto: Any) -> None:
    """Apply a node's rule or function, and enter its outputs in the scope."""
    file, values = context.file, scope.values
    if missing := [name for name in proto.input if name and name not in values]:
        raise ValueError(f"no earlier node gives its input {missing[0]!r}")
    file.graph.charge(edges=len(proto.input) + len(proto.output))
    node = NodeReader(context, scope, proto, [values[name] if name else None for name in proto.input])
    if (function := _local_function(file, proto)) is not None:
        results = _inline(node, function)
    elif (numbered := read_numbered(node)) is not None:
        results = [numbered]
    elif node.kind in RULES:
        results = node.results()
    elif schema := schema_with_body(file, node.kind, scope.opset):
        results = _inline(node, _standard_body(node, schema))
    else:
        raise ValueError("tinynet does not support this operator")
    left_out = [Unavailable(f"only the first output of {node.kind} is supported")] * len(proto.output)
    for name, value in zip(proto.output, results + left_out, strict=False):
        if name in (values.maps[0] if isinstance(values, ChainMap) else values):
            raise ValueError(f"its output {name!r} exists already")
        if isinstance(value, Computed):
            file.graph.name_nodes(value.tensor, text(proto.name) or scope.caller)
        if name:
            values[name] = value


def read_nodes(context: ImportContext, scope: Scope, protos: Sequence[Any]) -> None:
    """Read nodes that are in topological order."""
    if scope.depth > MAX_DEPTH:
        raise ValueError(f"its functions and branches are nested more than {MAX_DEPTH} deep, which is the limit")
    for proto in expand_quantized(context.file, protos):
        with errors_located(f"{proto.op_type} node {proto.name or ', '.join(proto.output[:1])!r}"):
            _read_node(context, scope, proto)


def read_initializers(file: OnnxFile, graph: Any) -> dict[str, Entry]:
    file.graph.charge(edges=len(graph.input) + len(graph.output) + len(graph.initializer))
    return {
        tensor.name: make_constant(file.array(tensor))
        if tensor.data_type in DTYPES
        else Unavailable(f"ONNX's data type {tensor.data_type} is not supported; use float32")
        for tensor in graph.initializer
    }
