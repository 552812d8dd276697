"""ONNX models written by hand."""

import numpy as np

from tests.helpers.support import require

onnx = require("onnx")


def node(kind, inputs, output, **attributes):
    return onnx.helper.make_node(kind, inputs.split(), output.split(), **attributes)


def model(shape, *nodes, opset=15, **constants):
    """From "x" to the last node's output. Lists are whole numbers, and a tuple is the shape of random weights."""
    helper, rng = onnx.helper, np.random.default_rng(0)
    tensors = []
    for name, value in constants.items():
        value = np.float32(rng.normal(0, 0.4, value)) if isinstance(value, tuple) else value
        tensors.append(onnx.numpy_helper.from_array(np.array(value), name))
    x, y = (helper.make_tensor_value_info(name, 1, size) for name, size in (("x", shape), (nodes[-1].output[0], None)))
    graph = helper.make_graph(nodes, "graph", [x], [y], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=8)


def written(proto, folder, name="model.onnx"):
    (folder / name).write_bytes(proto if isinstance(proto, bytes) else proto.SerializeToString())
    return folder / name
