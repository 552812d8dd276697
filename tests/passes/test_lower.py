"""Each simplification of lowering, on the smallest graph that needs it."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinynet as tn
from tinynet import ops
from tinynet.backends.reference import evaluate
from tinynet.ir.tensor import topological
from tinynet.ops.pointwise import broadcast
from tinynet.passes.lower import lower

VALUES = np.float32([[1, 4, 9, 16, 25, 36]])

# A formula, the ops that remain of it, and its value.
SIMPLIFIED = {
    "no-op": (lambda x: ops.sum(ops.reshape(x, shape=(6,)), axis=()), [], VALUES),
    "reshapes": (lambda x: ops.reshape(ops.reshape(x, shape=(2, 3)), shape=(6, 1)), ["reshape"], VALUES[..., None]),
    "whole slice": (lambda x: x[:], [], VALUES),
    "slices": (lambda x: x[::-1][1::2], ["extract"], [[25, 9, 1]]),
    "constants": (lambda x: x + ops.reshape(ops.sqrt(VALUES), shape=(6,)), ["constant", "add"], VALUES + VALUES**0.5),
    "identities": (lambda x: (0 + 1 * x * 1 - 0) / 1, [], VALUES),
    "no identities": (lambda x: 0 - x, ["constant", "subtract"], -VALUES),
    "broadcast": (lambda x: ops.sqrt(broadcast(x, shape=(1, 6), batched=True)), ["sqrt", "broadcast"], [VALUES**0.5]),
    "equal nodes": (lambda x: ops.sqrt(x) * ops.sqrt(x), ["sqrt", "multiply"], VALUES),
}


@pytest.mark.parametrize(("formula", "remaining", "expected"), SIMPLIFIED.values(), ids=SIMPLIFIED)
def test_a_simplification_applies_and_keeps_the_value(formula, remaining, expected):
    x = tn.Input(6)
    lowered = lower([formula(x)])
    assert [node.op.name for node in topological(lowered, stop={x})] == remaining
    assert_array_equal(evaluate(lowered, {x: VALUES})[0], expected)
