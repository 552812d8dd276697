"""One streamed step of an LSTM, beside ONNX Runtime with the state passed by hand: python -m benchmarks.streaming"""

import statistics
import timeit
from collections.abc import Callable

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

import tinynet as tn
from benchmarks.task import Array

FEATURES, UNITS, ROUNDS, CALLS = 9, 32, 15, 2000
_ONNX_GATES = [0, 3, 1, 2]  # input, output, forget and candidate, by their positions in tinynet


def onnx_step(layer: tn.LSTM) -> Callable[[Array], Array]:
    """A bare LSTM node with the layer's weights, which is the least that ONNX Runtime can be asked to do."""

    def reordered(weights: Array) -> Array:
        return weights.reshape(4, UNITS, -1)[_ONNX_GATES].reshape(1, *weights.shape)

    biases = np.concatenate([reordered(layer.bias_ih), reordered(layer.bias_hh)], 1)
    weights = {"w": reordered(layer.weight_ih), "r": reordered(layer.weight_hh), "b": biases}
    sizes = {"x": FEATURES, "h": UNITS, "c": UNITS, "new_h": UNITS, "new_c": UNITS}
    values = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 1, size]) for name, size in sizes.items()]
    node = helper.make_node("LSTM", ["x", *weights, "", "h", "c"], ["", "new_h", "new_c"], hidden_size=UNITS)
    initializers = [numpy_helper.from_array(array, name) for name, array in weights.items()]
    graph = helper.make_graph([node], "step", values[:3], values[3:], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds: dict[str, Array] = {name: np.zeros((1, 1, UNITS), np.float32) for name in "hc"}

    def step(x: Array) -> Array:
        feeds["x"] = x
        feeds["h"], feeds["c"] = session.run(["new_h", "new_c"], feeds)
        return feeds["h"]

    return step


def main() -> None:
    tn.set_threads(1)
    layer, x = tn.LSTM(UNITS), np.random.default_rng(0).random((1, FEATURES, 1), np.float32)
    push, step, steps_first = tn.Sequential([layer], (FEATURES, 1), seed=0).stream().push, onnx_step(layer), x.mT
    for _ in range(4):
        np.testing.assert_allclose(push(x), step(steps_first)[0], atol=1e-5)
    calls = (lambda: push(x), lambda: step(steps_first))
    rounds = [[timeit.timeit(call, number=CALLS) / CALLS * 1e6 for call in calls] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"microseconds a step: tinynet {ours:.2f}, ONNX Runtime {theirs:.2f}; {theirs / ours:.1f} times as fast")


if __name__ == "__main__":
    main()
