"""Wrong settings and shapes are refused early, with messages that name the layer and say what to try."""

import copy
import itertools
import json

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.parity import as_tuple
from tinynet import ops
from tinynet.ir.tensor import topological
from tinynet.layers.tracing import strip_layer_marks
from tinynet.passes.lower import lower

REFUSED = (ValueError, TypeError)
BAD_VALUES = [
    None,
    True,
    "x",
    "",
    -1,
    0,
    1.5,
    2**40,
    10**400,
    float("nan"),
    (),
    (0,),
    (-1, 2**40),
    ((1,),),
    ((), None),
    {},
]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tn.Dense(0), "units must be at least 1"),
        (lambda: tn.Dense(2.0), "units must be a whole number"),
        (lambda: tn.Dense(2, bias=1), "bias must be True or False"),
        (lambda: tn.Dense(2, activation="rleu"), "unknown activation 'rleu'; choose from 'relu'"),
        (lambda: tn.Dense(2, activation="prelu"), r"add tn.PReLU\(\)"),
        (lambda: tn.Dense(2, weight_init=tn.initializers.He), r"not its class: He\(\)"),
        (lambda: tn.Dense(2, name=3), "name must be text"),
        (lambda: tn.Conv2D(2, (3, 3, 3)), "kernel takes one number, or one for each of 2 axes"),
        (lambda: tn.Conv2D(2, 3, stride=0), "stride must be at least 1"),
        (lambda: tn.Conv2D(2, 3, padding="full"), "unknown padding 'full'"),
        (lambda: tn.Conv2D(2, 3, padding=-1), "padding must be at least 0"),
        (lambda: tn.Conv2D(2, 3, padding=(1, 1, 1, 1)), "pair for each of 2 axes"),
        (lambda: tn.Conv2D(3, 3, groups=2), "2 groups do not divide 3 output"),
        (lambda: tn.Conv2D(2, 3, groups=2, table=[[1, 1]]), "a table or groups, not both"),
        (lambda: tn.Conv2D(6, 3, table=tn.ConnectionTable.lenet5()), "16 columns, but the layer has 6"),
        (lambda: tn.ConnectionTable([[0, 2]]), "booleans"),
        (lambda: tn.ConnectionTable([[0, 0]]), "at least one pair"),
        (lambda: tn.Deconv2D(2, 3, padding="same", output_padding=1), "give output_size instead"),
        (lambda: tn.Deconv1D(2, 3, output_size=9), "use output_padding"),
        (lambda: tn.Activation("relu", slope=0.1), "'relu' cannot take"),
        (lambda: tn.Activation("clip", low=1, high=0), "high must be at least 1"),
        (lambda: tn.Activation("elu", alpha=np.nan), "alpha must be finite"),
        (lambda: tn.BatchNorm(momentum=2), "from 0 to 1"),
        (lambda: tn.BatchNorm(eps=0), "eps must be above 0"),
        (lambda: tn.Dropout(1), "rate must be below 1"),
        (lambda: tn.Upsample2D(1.5), "scale must be a whole number"),
        (lambda: tn.Upsample2D(2, mode="cubic"), "choose from 'nearest', 'bilinear'"),
        (lambda: tn.AvgPool2D(2, count_padding="no"), "True or False"),
        (lambda: tn.ZeroPad2D("same"), "widths must be a whole number"),
        (lambda: tn.Slice(0, 4, 0), "step must not be 0"),
        (lambda: tn.Normalize(0, [1, 0]), "std must be above 0"),
        (lambda: tn.Normalize(np.zeros((3, 2))), "mean must be a number"),
        (lambda: tn.LocalResponseNorm(3, k=0), "k must be above 0"),
        (lambda: tn.Input(np.array([3, 4])), "each size in the input shape must be a whole number"),
        (lambda: tn.Input((None, 3)), "without a batch axis"),
        (lambda: tn.Sequential([tn.Flatten], 3), r"layers\[0\] must be a layer"),
        (lambda: tn.Dense(2)(np.zeros((1, 3))), "use a model's predict"),
    ],
)
def test_bad_settings(make, message):
    with pytest.raises(REFUSED, match=message):
        make()


@pytest.mark.parametrize(
    ("layers", "shape", "message"),
    [
        (
            [tn.Conv2D(16, 5), tn.Dense(3)],
            (1, 28, 28),
            r"^dense_2 needs one vector per sample, but conv_1 gives \(16, 24, 24\); add Flatten\(\) between them.$",
        ),
        ([tn.Conv2D(2, 3)], (28, 28), r"conv_1 needs \(channels, height, width\).*the input gives \(28, 28\)"),
        ([tn.Dense(3), tn.MaxPool1D(2)], 4, r"maxpool_2 needs \(channels, length\).*dense_1 gives \(3,\)"),
        ([tn.Conv1D(2, 3, dilation=2)], (1, 4), "conv_1.*smaller than the window of 5"),
        ([tn.Deconv1D(2, 2, padding=2)], (1, 3), "deconv_1.*crops all of its output"),
        ([tn.Conv1D(4, 1, groups=2)], (3, 4), "2 groups do not divide 3 input"),
        ([tn.Conv1D(2, 1, table=[[1, 1]])], (3, 4), "1 rows, but needs one for each input"),
        ([tn.MaxPool1D(2, padding=2)], (1, 4), "no input in them"),
        ([tn.Reshape((5, -1))], 12, r"reshape_1.*cannot reshape \(12,\)"),
        ([tn.BatchNorm()], (1, 2, 3, 4, 5), "rank 1 to 4"),
        ([tn.GroupNorm(4)], (6, 3), "4 groups do not divide"),
        ([tn.LayerNorm(2)], (6, 3), "has no axis 2"),
        ([tn.PixelShuffle(2)], (6, 3, 3), "multiple of 4 channels"),
        ([tn.Crop1D(2)], (1, 4), "crop_1.*is empty"),
        ([tn.Normalize([0, 0, 0])], (1, 3), "mean has 3 values"),
        ([tn.Add()], 3, "two or more inputs"),
        ([tn.MaxPool2D(2), tn.MaxUnpool2D(2)], (1, 4, 4), r"maxunpool_2 takes the inputs \(x, positions, like\)"),
        ([tn.MaxPool2D(2, positions=True), tn.Flatten()], (1, 4, 4), r"flatten_2 takes the inputs \(x\), but.* 2"),
        ([tn.MaxPool1D(3, positions=True), tn.MaxUnpool1D(2)], (1, 6), "windows differ"),
        (
            [tn.MaxPool1D(3, stride=2, padding="same", positions=True), tn.MaxUnpool1D(3, stride=2, padding="same")],
            (1, 7),
            "third input",
        ),
        ([tn.Dense(2**20)], 2**20, "over the limit"),
        ([tn.Upsample2D(2**15)], (1, 1, 1), "over the limit"),
        ([tn.ZeroPad2D(2**20)], (1, 1, 1), "at most 2,147,483,647 values"),
    ],
)
def test_wrong_input_shapes(layers, shape, message):
    with pytest.raises(REFUSED, match=message):
        tn.Sequential(layers, shape, backend="numpy")


@pytest.mark.parametrize("layer", [tn.Conv1D(2, 1), tn.BatchNorm(), tn.ScaleShift(), tn.LayerNorm(), tn.PReLU()])
def test_a_built_layer_refuses_other_channels(layer):
    layer(tn.Input((2, 4)))
    with pytest.raises(ValueError, match=rf"{layer.kind}, given \(3, 4\)"):
        layer(tn.Input((3, 4)))


def test_a_layer_that_was_refused_can_still_be_used_and_is_then_fixed():
    layer = tn.Conv1D(2, 3, groups=2)
    with pytest.raises(ValueError, match="groups"):
        layer(tn.Input((3, 8)))
    assert layer(tn.Input((4, 8))).shape == (2, 6)
    with pytest.raises(AttributeError, match="stride is fixed"):
        layer.stride = 2


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: x + np.ones(4), r"\(2, 3\) and \(4,\) do not broadcast"),
        (lambda x: x[0, 0, 0], "leave out the batch"),
        (lambda x: x[2], "index 2 is outside"),
        (lambda x: x[0.5], "must be a whole number"),
        (lambda x: x ** "2", "exponent must be a number"),
        (lambda x: ops.sum(x, axis=2), "channels are axis 0"),
        (lambda x: ops.concat(x, x[:, :2]), "all else must agree"),
        (lambda x: ops.transpose(x, axes=(0, 0)), "each axis"),
        (lambda x: ops.conv(x, np.ones((1, 2, 1)), table=("1", "x")), "0 and 1"),
        (lambda x: ops.max_unpool(x, x[:1], size=2), "a position for each value"),
        (lambda x: ops.max_unpool(x, x, x, size=2), "pools to the size"),
    ],
)
def test_misused_ops(build, message):
    with pytest.raises(REFUSED, match=message):
        build(tn.Input((2, 3)))


def test_settings_become_plain_data():
    kernel = [np.int64(3), 2]
    layer = tn.Conv2D(np.int32(2), kernel, padding=np.array([[1, 0], [0, 2]]))
    kernel[0] = 9
    assert repr(layer) == "Conv2D(out_channels=2, kernel=(3, 2), padding=((1, 0), (0, 2)))"
    assert json.dumps(tn.Normalize(np.float32([1, 2]), np.float32(2)).settings()) == '{"mean": [1.0, 2.0], "std": 2.0}'


def test_composites_refuse_bad_settings_or_give_a_valid_shape():
    """Settings come from model files, so anything that JSON holds may arrive."""
    nodes = {}
    for case in CASES:
        inputs = [tn.Input(shape) for shape in case.shapes]
        outputs = case.wiring(copy.deepcopy(case.layers), *inputs)
        graph = topological(strip_layer_marks(as_tuple(outputs)))
        nodes |= {node.op: node for node in graph if node.op.composite and node.attrs}
    assert len(nodes) > 20
    for node in nodes.values():
        for key, bad_value in itertools.product(node.attrs, BAD_VALUES):
            try:
                y = node.op(*node.inputs, **node.attrs | {key: bad_value})
            except REFUSED:
                continue
            assert min(y.shape, default=1) > 0, (node, key, bad_value)
            assert lower([y])[0].spec == y.spec
