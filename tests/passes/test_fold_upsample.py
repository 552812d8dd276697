"""Folding upsampling as a pass of its own, judged by the NumPy definitions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinynet as tn
from tinynet import ops
from tinynet.backends.reference import evaluate
from tinynet.ir.verify import verify_passes
from tinynet.passes.autodiff import gradients
from tinynet.passes.fold_upsample import UPSAMPLING_RULES


@pytest.mark.parametrize("linear", [ops.conv, ops.deconv], ids=["conv", "deconv"])
def test_the_output_and_both_gradients_fold_and_keep_their_values(linear):
    rng = np.random.default_rng(0)
    x, dy, weight = tn.Input((2, 4, 5)), tn.Input((2, 8, 10)), tn.Variable("weight", (2, 2, 3, 3))
    weight.value = rng.normal(size=weight.shape)
    y = linear(ops.upsample(x, scale=2), weight, padding="same")
    program = tn.Program((x, dy), (y, *gradients(y * dy, [x, weight])))
    with verify_passes():
        plain, folded = program.lower(), program.lower(rules=UPSAMPLING_RULES)
    strides = [node.attrs["geometry"].axes[0].stride for node in folded.nodes if "geometry" in node.attrs]
    assert strides == [2, 2, 2]
    feeds = {source: rng.normal(size=(3, *source.shape)) for source in program.inputs}
    for actual, expected in zip(*(evaluate(p.outputs, feeds, 3, np.float64) for p in (folded, plain)), strict=True):
        assert_allclose(actual, expected, atol=1e-12)
