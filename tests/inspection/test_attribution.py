"""`net.gradient`, saliency and Grad-CAM."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.runtimes import assert_same, samples
from tests.helpers.support import require


def test_gradients_match_pytorch(backend):
    torch = require("torch")
    conv, dense = tn.Conv2D(2, 3, activation="tanh", name="features"), tn.Dense(3, activation="softmax")
    net = tn.Sequential([conv, tn.Dropout(0.5), tn.GlobalAvgPool2D(), dense], (1, 4, 4), backend=backend, seed=0)
    x, labels = samples(2, 1, 5, 6), [2, 0]
    image = torch.tensor(x, requires_grad=True)
    features = torch.conv2d(image, torch.tensor(conv.weight), torch.tensor(conv.bias)).tanh()
    y = (features.mean((2, 3)) @ torch.tensor(dense.weight).T + torch.tensor(dense.bias)).softmax(1)
    expected = torch.autograd.grad(y[[0, 1], labels].sum(), [image, features], retain_graph=True)
    expected += torch.autograd.grad(y[:, 1].sum(), image)
    found = [net.gradient(x, labels), net.gradient(x, labels, layer="features"), net.gradient(x, 1)]
    assert_same(found, [gradient.numpy() for gradient in expected])


def test_several_inputs_and_outputs():
    a, b = tn.Input(2), tn.Input(2)
    net, x = tn.Graph([a, b], [a * b, a * 3]), (samples(3, 2), samples(3, 2, seed=1))
    assert_same(net.gradient(x), [x[1] + 3, x[0]])
    assert_same(net.gradient(x, 0), x[::-1])
    with pytest.raises(ValueError, match="no output 2"):
        net.gradient(x, 2)


@pytest.mark.parametrize("output", [3, -1, 0.5, [0, 1, 2]])
def test_a_bad_output_is_refused(output):
    with pytest.raises(ValueError, match="an index from 0 to 2"):
        tn.Sequential([tn.Dense(3)], 2).gradient(samples(2, 2), output)


@pytest.mark.parametrize("method", ["saliency", "grad_cam"])
def test_pictures_are_hot_where_the_class_is(method):
    conv = tn.Conv2D(2, 1, activation="relu", bias=False)
    net = tn.Sequential([conv, tn.GlobalAvgPool2D(), tn.Activation("softmax")], (1, 4, 4))
    conv.weight = np.reshape([1000, -1000], (2, 1, 1, 1))  # so confident that the softmax has no gradient
    x = np.zeros((1, 1, 4, 4))
    x[0, 0, 0, 1], x[0, 0, 3, 2] = 2, -1
    for output, hot in [(None, [[0, 1]]), (1, [[3, 2]])]:
        overlay = np.asarray(getattr(net, method)(x, output, zoom=1))[6:-1, 1:-1]
        assert np.argwhere((overlay == (255, 255, 0)).all(-1)).tolist() == hot
