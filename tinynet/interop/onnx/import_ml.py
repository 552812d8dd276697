"""Import rules for the operators of ONNX-ML that skl2onnx writes around scikit-learn's networks and linear models."""

from typing import Any

import numpy as np

from tinynet._util.checks import check_choice
from tinynet.interop.common.emulated_math import divide_unless_zero
from tinynet.interop.onnx.node_reader import NodeReader, Result, rule
from tinynet.interop.onnx.values import Computed, Value, make_constant
from tinynet.ops import pointwise as pw
from tinynet.ops.reductions import max_, sum_

_FLOAT = np.dtype(np.float32)
_POST_TRANSFORMS = {"NONE": "Identity", "SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid"}


def _floats(node: NodeReader, name: str, default: float = 0.0) -> Value:
    return make_constant(np.array(node.attribute(name, [default]), np.float32))


def _features(node: NodeReader) -> Computed:
    return node.computed()._replace(dtype=_FLOAT)


@rule("ai.onnx.ml.Scaler")
def _scaler(node: NodeReader) -> Result:
    """It holds statistics of the data, so it does not train."""
    return node.call("Mul", node.call("Sub", _features(node), _floats(node, "offset")), _floats(node, "scale", 1.0))


@rule("ai.onnx.ml.Normalizer")
def _normalizer(node: NodeReader) -> Result:
    (x, axes), node.dtype = node.along(-1), _FLOAT
    reduction: dict[str, Any] = {"axis": axes[0], "keepdims": True}
    norms = {"MAX": max_(x, **reduction), "L1": sum_(abs(x), **reduction), "L2": pw.sqrt(sum_(x * x, **reduction))}
    return divide_unless_zero(x, check_choice(node.attribute("norm", "MAX"), norms, "norm"))


@rule("ai.onnx.ml.Binarizer")
def _binarizer(node: NodeReader) -> Result:
    return node.tensor() > float(node.attribute("threshold", 0.0))


@rule("ai.onnx.ml.Imputer")
def _imputer(node: NodeReader) -> Result:
    missing = make_constant(np.float32(node.attribute("replaced_value_float", 0.0)))
    test = ("IsNaN", node.value()) if np.isnan(missing.value) else ("Equal", node.value(), missing)
    return node.call("Where", node.call(*test), _floats(node, "imputed_value_floats"), node.value())


@rule("ai.onnx.ml.OneHotEncoder")
def _one_hot_encoder(node: NodeReader) -> Result:
    """An unknown category gives zeros, also where the file asks for an error."""
    node.ignore("zeros")
    x = node.layouts.unsqueeze(_features(node), [len(node.shape())])
    if "cats_int64s" not in node.attributes:
        raise ValueError("categories that are text are not supported")
    return x.holding(pw.equal(x.tensor, node.graph.constant(np.array(node.attribute("cats_int64s")))))


@rule("ai.onnx.ml.ArrayFeatureExtractor")
def _feature_extractor(node: NodeReader) -> Result:
    """It picks columns, or the label of a class. A label that is text stays the number of its class."""
    indices = node.call("Reshape", node.value(1), make_constant([-1]))
    if node.proto.input[0] in node.context.file.texts:
        return node.call("Unsqueeze", indices, make_constant([0]))
    picked = node.call("Gather", node.value(0), indices, axis=-1)
    return picked if len(node.shape()) > 1 else node.call("Unsqueeze", picked, make_constant([0]))


@rule("ai.onnx.ml.ZipMap")
def _zip_map(node: NodeReader) -> Result:
    """In place of a dictionary for each sample, the model gives the row of values."""
    node.ignore("classlabels_int64s", "classlabels_strings")
    return node.value()


@rule("ai.onnx.ml.LinearRegressor", "ai.onnx.ml.LinearClassifier")
def _linear_model(node: NodeReader) -> Result | tuple[Result, ...]:
    node.ignore("targets", "multi_class", "classlabels_strings")
    weights = np.array(node.attribute("coefficients"), np.float32).reshape(-1, node.shape()[-1])
    scores = node.call("Gemm", _features(node), make_constant(weights), _floats(node, "intercepts"), transB=1)
    transform = check_choice(node.attribute("post_transform", "NONE"), _POST_TRANSFORMS, "post_transform")
    y = node.call(transform, scores, **({"axis": 1} if transform == "Softmax" else {}))
    if node.kind.endswith("Regressor"):
        return y
    if len(weights) < 2:
        raise ValueError("a classifier with one score for two classes is not supported")
    label, numbers = node.call("ArgMax", scores, axis=1, keepdims=0), node.attribute("classlabels_ints")
    return label if numbers is None else node.call("Gather", make_constant(numbers), label), y
