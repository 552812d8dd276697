"""Run ONNX's own node tests, which the onnx package holds, through `load_onnx`. None may give a wrong result.

A test's first input is the model's input, and the others become constants, since weights are inputs there. A test that
mixes the rows of that input is loaded without a batch axis. Arguments choose tests by name and show why they fail.
"""

import sys
import warnings
from collections import Counter

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests

import tinynet as tn

REQUIRED = 1000
OLDEST_OPSET = 7  # The operators of the few older tests are the same in it.
HALF_TOLERANCE = 4e-3  # tinynet computes in float32, and the tests in float16


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def with_constants(case, arrays):
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    for info, array in list(zip(model.graph.input, arrays, strict=True))[1:]:
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), info.name))
    for item in model.opset_import:
        item.version = max(item.version, OLDEST_OPSET) if not item.domain else item.version
    return model.SerializeToString()


def predict(content, x):
    def listed(outputs):
        return list(outputs) if isinstance(outputs, tuple) else [outputs]

    if x.ndim and len(x) > 1:
        try:
            return listed(tn.load_onnx(content, "numpy").predict(x, batch_size=len(x)))
        except ValueError as error:
            if "batch_axis=False" not in str(error):
                raise
    return [y[0] for y in listed(tn.load_onnx(content, "numpy", batch_axis=False).predict(x[None]))]


def outcome(case):
    """ "passed", "refused" or "wrong", or "left out" for a test that gives no arrays to predict; and the reason."""
    inputs, expected = ([as_array(value) for value in values] for values in case.data_sets[0])
    if not inputs or not all(isinstance(value, np.ndarray | np.generic) for value in (*inputs, *expected)):
        return "left out", ""
    if any(node.op_type.startswith(("Random", "Bernoulli")) for node in case.model.graph.node):
        return "left out", ""
    try:
        actual = predict(with_constants(case, inputs), np.asarray(inputs[0]))
    except (ValueError, TypeError) as error:
        return "refused", str(error)
    is_half = any(value.dtype == np.float16 for value in (*inputs, *expected))
    for result, reference in zip(actual, expected, strict=True):
        if result.shape != reference.shape:
            return "wrong", f"the shape is {result.shape}, not {reference.shape}"
        rtol, atol = (HALF_TOLERANCE, HALF_TOLERANCE) if is_half else (case.rtol, 1e-5)
        if not np.allclose(result, reference, rtol, atol, equal_nan=True):
            return "wrong", f"it gives {result.ravel()[:8]}, not {reference.ravel()[:8]}"
    return "passed", ""


def main(patterns):
    warnings.simplefilter("ignore")
    counts = Counter()
    for case in load_model_tests(kind="node"):
        if not patterns or any(pattern in case.name for pattern in patterns):
            verdict, reason = outcome(case)
            counts[verdict] += 1
            if verdict == "wrong" or (patterns and reason):
                print(f"{case.name}: {verdict}: {reason}")
    print(", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()))
    return bool(counts["wrong"] or (not patterns and counts["passed"] < REQUIRED))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
