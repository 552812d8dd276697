"""The case table: each back end against the float64 definition, and that against two independent oracles."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.parity import Trial, as_tuple, assert_close, check_backend, definition, numbered
from tests.helpers.support import require
from tinynet.ir.tensor import OPS, topological
from tinynet.ir.verify import verify_passes
from tinynet.layers.base import BUILT_IN
from tinynet.ops import modes
from tinynet.ops.scan import SCAN_OPS
from tinynet.passes.lower import lower


def for_each(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)


@for_each(CASES)
def test_back_end_matches_the_definition(case, backend):
    """On the way, every node that each pass leaves must obey its op's rule."""
    with verify_passes() as passes:
        check_backend(case, backend)
    assert {"resolve_modes", "fold_batch_norm", "lower"} <= set(passes)


@for_each([case for case in CASES if case.trains])
def test_definition_matches_finite_differences(case):
    trial = Trial(case, "numpy")
    assert tn.gradient_check(trial.net, *(x[:4] for x in trial.x)) <= 1e-5


@for_each([case for case in CASES if case.has_twin])
def test_definition_matches_pytorch(case):
    torch = require("torch")
    from tests.helpers.twins import twin

    trial, expected = Trial(case, "numpy"), definition(case)
    inputs = numbered("input", [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in trial.x])
    values = {v: torch.tensor(v.value, dtype=torch.float64, requires_grad=v.learned) for v in trial.variables.values()}

    def run(training):
        return as_tuple(case.wiring([twin(layer, values, training) for layer in trial.layers], *inputs.values()))

    results, outputs = numbered("prediction", run(False)), run(True)
    sum((y * torch.tensor(dy)).sum() for y, dy in zip(outputs, trial.dy, strict=True)).backward()
    results |= numbered("output", outputs)
    for name, tensor in (inputs | {name: values[v] for name, v in trial.variables.items()}).items():
        if tensor.grad is not None:
            results[f"gradient of {name}"] = tensor.grad
        elif name in trial.variables and not np.array_equal(tensor.detach(), trial.variables[name].value):
            results[f"new {name}"] = tensor
    assert_close(expected, {name: tensor.detach().numpy() for name, tensor in results.items()}, 1e-6)


def test_the_table_reaches_every_primitive_op():
    reached = set()
    for case in CASES:
        trial = Trial(case, "numpy")
        tensors = list(trial.training_tensors()[1].values()) if case.trains else trial.net.outputs
        reached |= {node.op for node in topological(lower(tensors))}
    packages = ("tinynet.ir.", "tinynet.ops.")
    primitives = {op for op in OPS.values() if not op.composite and op.rule.__module__.startswith(packages)}
    placeholders = {modes.by_mode, modes.track, modes.random, tn.ops.grad}  # replaced before a back end sees them
    assert primitives - reached == {*placeholders, *SCAN_OPS}


def test_the_table_holds_every_built_in_layer():
    assert set(BUILT_IN) - {type(layer).__name__ for case in CASES for layer in case.layers} == set()


def test_the_comparison_rejects_small_errors_and_nan():
    expected = {"gradient of a": np.array([1.0, -2.0]), "gradient of b": np.array([1e-3])}
    for wrong in (1.001e-3, np.nan):
        with pytest.raises(AssertionError, match="gradient of b"):
            assert_close(expected | {"gradient of b": np.array([wrong])}, expected)
