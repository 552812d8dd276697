"""A `Step` whose arguments have different numbers of rows."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.runtimes import assert_same, samples
from tests.helpers.support import require
from tinynet import ops


def test_each_term_is_averaged_over_its_own_rows_as_in_pytorch(backend):
    torch = require("torch")
    net = tn.Sequential([tn.Dense(3, activation="tanh")], 2, backend=backend, seed=0)
    weight, bias = (torch.tensor(v, requires_grad=True) for v in (net.layers[0].weight, net.layers[0].bias))

    def loss(edge, target, inner, few):
        penalty = ops.sqrt(ops.sum(ops.grad(net(edge), edge) ** 2))
        by_weight = ops.sum(ops.grad(net(few), net.layers[0].weight) ** 2)
        terms = ops.mean(net(inner) ** 2) - 2 * (tn.MSE()(net(edge), target) + penalty)
        return terms / 3 + ops.sum(net(few), batch=True) ** 2 + by_weight, net(edge)

    arrays = [samples(*shape, seed=seed) for seed, shape in enumerate([(3, 2), (3, 3), (7, 2), (2, 2)])]
    found = tn.Step(loss, tn.SGD(1.0), net)(*arrays)

    edge, target, inner, few = (torch.tensor(array, requires_grad=True) for array in arrays)
    at_edge, at_inner, at_few = (torch.tanh(x @ weight.T + bias) for x in (edge, inner, few))
    penalty = torch.autograd.grad(at_edge.sum(), edge, create_graph=True)[0].norm(dim=1).mean()
    by_weight = torch.autograd.grad(at_few.sum(), weight, create_graph=True)[0].square().sum()
    terms = at_inner.square().mean() - 2 * ((at_edge - target).square().mean() + penalty)
    total = terms / 3 + at_few.sum() ** 2 + by_weight
    total.backward()
    expected = [y.detach().numpy() for y in (total, at_edge, weight - weight.grad)]
    assert_same([np.array(found[0]), found[1], net.layers[0].weight], expected, 1e-5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda net, a, b: (net(a) - b) ** 2, "pass equally many"),
        (lambda net, a, b: net(a) * b, "pass equally many"),
        (lambda net, a, b: (net(a), net(a) + b), "for each sample"),
        (lambda net, a, b: net(a) + net(b), "training=False"),
        (lambda net, a, b: net(a) / ops.batch_size(), "ambiguous"),
    ],
)
def test_rows_that_cannot_be_paired_are_refused(loss, message):
    net = tn.Sequential([tn.Dense(2), tn.BatchNorm()], 2, backend="numpy")
    with pytest.raises(ValueError, match=message):
        tn.Step(lambda a, b: loss(net, a, b), tn.SGD(), net)(samples(5, 2), samples(3, 2))
