"""The standard's own cases, for every operator that `load_onnx` reads. docs/export.md lists those left out."""

import functools
import re
import warnings

import numpy as np

import tinynet as tn
from tests.helpers.runtimes import predict
from tests.helpers.support import require
from tinynet.interop.onnx.importer import RULES

onnx = require("onnx")

# Patterns for the names of cases that may be refused, and for the error that they must then give.
LEFT_OUT = {
    "training": "training mode",
    "blocked": "in blocks",
    "tf_crop_and_resize": "tf_crop_and_resize",
    "cast|quantizelinear": "data type",
    "mod_float_edge_cases": "NaN",
}
# This case counts the cells that `ceil_mode` adds in its means. ONNX Runtime and PyTorch do not.
DISPUTED = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
ONLY_ON_CONSTANTS = ("Constant", "ConstantOfShape", "Shape")
WITHOUT_CASES = {"Erfc", "RandomNormalLike", "RandomUniformLike"}


def as_array(value):
    """Convert a TensorProto, which only the Cast cases hold, replacing the NaN and infinity that a model would
    refuse.
    """
    if not isinstance(value, onnx.TensorProto):
        return value
    array = onnx.numpy_helper.to_array(value)
    return np.nan_to_num(array, posinf=0, neginf=0) if is_representable(array) else array


@functools.cache
def standard_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = require("onnx.backend.test.loader").load_model_tests(kind="node")
    return [case for case in cases if len(case.model.graph.node) == 1]


def is_representable(value):
    """Whether tinynet has such tensors: not empty, and of one of NumPy's own types of number."""
    array = isinstance(value, np.ndarray | np.generic)
    return array and value.size > 0 and value.dtype.kind in "fiub" and value.dtype.isbuiltin == 1


def with_constant_inputs(case, constants):
    """The case's model with its last inputs as constants, and without optional outputs."""
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, arrays = model.graph, list(map(as_array, case.data_sets[0][0]))
    for info, array in list(zip(graph.input, arrays, strict=True))[constants]:
        graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), info.name))
    if graph.node[0].op_type != "Split":
        del graph.output[1:]
    model.opset_import[0].version = max(model.opset_import[0].version, 7)
    return model


def run_on_samples(case, path, x):
    onnx.save(with_constant_inputs(case, slice(1, None)), path)
    try:
        return predict(tn.load_onnx(path, "numpy"), x)
    except ValueError as error:
        if "batch_axis=False" not in str(error):
            raise
    return [y[0] for y in predict(tn.load_onnx(path, "numpy", batch_axis=False), np.asarray(x)[None])]


def run_on_constants(case, path):
    """Make all inputs constant, so that the node is folded while loading, and add its outputs to a zero input."""
    model, helper = with_constant_inputs(case, slice(None)), onnx.helper
    model.graph.input.append(helper.make_tensor_value_info("zero", onnx.TensorProto.FLOAT, []))
    for info in model.graph.output:
        model.graph.node.append(helper.make_node("Cast", [info.name], [f"{info.name} real"], to=onnx.TensorProto.FLOAT))
        model.graph.node.append(helper.make_node("Add", ["zero", f"{info.name} real"], [f"{info.name} sum"]))
        info.name += " sum"
    onnx.save(model, path)
    return [y[0] for y in predict(tn.load_onnx(path, "numpy", batch_axis=False), np.zeros(1))]


def check(case, path):
    """Run floating-point cases on samples, and the others through constant folding, as shape computations use it."""
    inputs, expected = (list(map(as_array, values)) for values in case.data_sets[0])
    kind = case.model.graph.node[0].op_type
    sampled = kind not in ONLY_ON_CONSTANTS and np.isfinite(inputs[0]).all()
    try:
        actual = run_on_samples(case, path, inputs[0]) if sampled else run_on_constants(case, path)
    except ValueError as error:
        if "arithmetic on integer tensors" not in str(error):
            raise
        actual = run_on_constants(case, path)
    for result, reference in zip(actual, expected, strict=False):
        assert result.shape == reference.shape
        four_digits_only = (
            np.float16 in (reference.dtype, *(x.dtype for x in inputs)) or "starts_on_pad" in case.name
        )  # 4 digits
        np.testing.assert_allclose(result, reference, rtol=2e-3 if four_digits_only else 1e-4, atol=1e-5)


def test_the_standard_cases(tmp_path):
    """All cases share one test, since generating them takes some seconds."""
    passed, faults = [], []
    for case in standard_cases():
        kind, (inputs, outputs) = case.model.graph.node[0].op_type, case.data_sets[0]
        values = list(map(as_array, [*inputs[:1], *outputs]))
        if kind not in RULES or case.name == DISPUTED or not all(map(is_representable, values)):
            continue
        refusal = "|".join(why for name, why in LEFT_OUT.items() if re.search(name, case.name))
        try:
            check(case, tmp_path / "case.onnx")
            passed.append(kind)
        except (AssertionError, ValueError) as error:
            if not (refusal and isinstance(error, ValueError) and re.search(refusal, str(error))):
                faults.append(f"{case.name}: {error}")
    assert not faults, "\n".join(faults)
    assert set(passed) == set(RULES) - WITHOUT_CASES
