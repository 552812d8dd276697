"""Verifying graphs, observing passes, and the ops that back ends declare for themselves."""

import pickle

import pytest

import tinynet as tn
from tinynet import ops
from tinynet.ir.geometry import Geometry
from tinynet.ir.rewrite import apply_rules, rule
from tinynet.ir.tensor import OPS, Spec, Tensor, private_op
from tinynet.ir.verify import InvalidGraphError, verify, verify_passes
from tinynet.ops.convolution import gather

X = tn.Input(4)


@private_op
def halve_channels(x):
    return Spec((x.shape[0] // 2,), x.batched)


@pytest.mark.parametrize(
    ("forged", "message"),
    [
        (Tensor(ops.exp, (X,), {}, (5,), True, "float32"), "its rule gives"),
        (Tensor(ops.exp, (X,), {}, (4,), False, "float32"), "its rule gives"),
        (Tensor(ops.exp, (X,), {}, (4,), True, "int8"), "its rule gives"),
        (Tensor(ops.exp, (X,), {"tile": 8}, *X.spec), "refused by its rule.*tile"),
        (Tensor(gather, (X, X), {"geometry": Geometry((), 3, 4)}, *X.spec), "refused by its rule.*wide operand"),
        (Tensor(halve_channels, (X,), {}, *X.spec), "its rule gives"),
    ],
    ids=["shape", "batched", "dtype", "attribute", "operand", "private op"],
)
def test_a_node_that_breaks_its_rule_is_found(forged, message):
    with pytest.raises(InvalidGraphError, match=message):
        verify([ops.reshape(forged, shape=(-1, 1))])


def test_the_pass_at_fault_is_named_only_while_passes_are_verified():
    forge = rule(ops.exp)(lambda match: Tensor(ops.exp, (X,), {}, (5,), True, "float32"))
    with verify_passes(), pytest.raises(InvalidGraphError, match="after forging, <Tensor exp"):
        apply_rules("forging", [ops.exp(X)], [forge])
    assert apply_rules("forging", [ops.exp(X)], [forge])[0].shape == (5,)


def test_a_private_op_has_a_shape_rule_and_no_name_in_the_registry():
    assert halve_channels(X).shape == (2,)
    assert "halve_channels" not in OPS
    assert pickle.loads(pickle.dumps(halve_channels)) is halve_channels
