"""An op that remembers its result types must check and type each call as if it were the first."""

import pytest

import tinynet as tn
from tinynet import ops
from tinynet.ir.tensor import Spec
from tinynet.ir.variable import Variable


@pytest.mark.parametrize("stride", [True, 1.0, (1, True)])
def test_a_refused_setting_that_equals_an_accepted_one_stays_refused(stride):
    x, weight = tn.Input((2, 8, 8)), Variable("weight", (3, 2, 3, 3))
    for accepted in (1, (1, 1)):
        assert ops.conv(x, weight, stride=accepted).shape == (3, 6, 6)
    with pytest.raises(TypeError, match="stride must be a whole number"):
        ops.conv(x, weight, stride=stride)


def test_each_part_of_an_input_type_counts():
    x, weight = tn.Input((4,)), Variable("weight", (3, 4))
    assert ops.dense(x, weight).spec == Spec((3,), True)
    with pytest.raises(ValueError, match="the same for every sample"):
        ops.dense(x, tn.Input((3, 4)))
    with pytest.raises(ValueError, match="int8 needs int8 inputs"):
        ops.dense(x, Variable("weight", (3, 4), dtype="int8"))
    assert [ops.relu(y).batched for y in (x, Variable("bias", (4,)))] == [True, False]
