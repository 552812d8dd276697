"""The cross-entropies of models that have further ops after a sigmoid or a softmax."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import LABELS, X, Y, fit, plain
from tests.helpers.support import require
from tinynet import ops

BCE, CE = "binary_cross_entropy", "cross_entropy"
LOGITS = np.random.default_rng(0).normal(size=(5, 6, 4)) * 2


class Tail(tn.Layer):
    """A formula of two halves of the channels. One step of SGD(1) leaves minus the gradient in `offset`."""

    def __init__(self, formula):
        self.formula = formula

    def build(self, shape):
        self.offset = self.add_parameter("offset", shape, "zeros")

    def forward(self, x):
        x = x + self.offset
        return self.formula(x[:3], x[3:])


def network(formula, backend="numpy"):
    return tn.Sequential([Tail(formula)], (6, 4), backend=backend)


def after(activation, tail):
    return lambda a, b: tail(activation(a), activation(b))


def gated(a, b):
    gate = ops.sigmoid(ops.log(b[0]))
    return gate * a + (1 - gate) * b


# Each formula is written with tinynet's ops and, where the spelling differs, with PyTorch's.
TAILS = {
    "average": (lambda a, b: (a + b) / 2, None),
    "weighted": (lambda a, b: 0.3 * a + b * 0.7, None),
    "product": (lambda a, b: a * b, None),
    "complement": (lambda a, b: 1 - a, None),
    "noisy or": (lambda a, b: a + b - a * b, None),
    "gated": (gated, lambda a, b: (gate := b[:, :1].log().sigmoid()) * a + (1 - gate) * b),
    "concat": (lambda a, b: ops.concat(a, b, axis=1), lambda a, b: require("torch").cat([a, b], 2)),
    "maximum": (ops.maximum, lambda a, b: a.maximum(b)),
    "clip": (lambda a, b: ops.clip(a, low=0.1, high=0.9), lambda a, b: a.clamp(0.1, 0.9)),
    "mean": (lambda a, b: ops.mean(a, axis=1), lambda a, b: a.mean(2)),
    "pool": (lambda a, b: ops.avg_pool(a, size=2), lambda a, b: a.unflatten(2, (2, 2)).mean(3)),
    "renormalised": (
        lambda a, b: a * b / ops.sum(a * b, axis=0, keepdims=True),
        lambda a, b: a * b / (a * b).sum(1, keepdim=True),
    ),
}


def check_tail(name, loss, backend):
    torch, (ours, theirs) = require("torch"), TAILS[name]
    offset = torch.zeros(6, 4, dtype=torch.float64, requires_grad=True)
    halves = (torch.tensor(LOGITS) + offset).split(3, 1)
    p = (theirs or ours)(*(half.sigmoid() if loss == BCE else half.softmax(1) for half in halves))
    rng = np.random.default_rng(1)
    if loss == BCE:
        y = rng.integers(2, size=p.shape)
        expected, right = torch.nn.functional.binary_cross_entropy(p, torch.tensor(y * 1.0)), (p > 0.5).numpy() == y
    else:
        y = rng.integers(3, size=p[:, 0].shape)
        expected, right = torch.nn.functional.nll_loss(p.log(), torch.tensor(y)), p.argmax(1).numpy() == y
    expected.backward()
    net = network(after(ops.sigmoid if loss == BCE else ops.softmax, ours), backend)
    history = fit(net, LOGITS, y, loss=loss, optimizer=tn.SGD(1), metrics=["accuracy"])
    assert history == {"loss": pytest.approx([expected.item()], 1e-5), "accuracy": pytest.approx([right.mean()])}
    np.testing.assert_allclose(-net.layers[0].offset.value, offset.grad, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("loss", [BCE, CE])
@pytest.mark.parametrize("name", TAILS)
def test_the_loss_is_that_of_the_probabilities(name, loss):
    check_tail(name, loss, "auto")


@pytest.mark.parametrize(("name", "loss"), [("average", BCE), ("maximum", BCE), ("mean", CE)])
def test_probabilities_on_every_back_end(name, loss, backend):
    check_tail(name, loss, backend)


@pytest.mark.parametrize(("name", "logit"), [("average", 40), ("mean", 40), ("concat", 1000), ("maximum", 1000)])
def test_saturated_sigmoids_keep_their_loss_and_gradient(name, logit):
    net, x = network(after(ops.sigmoid, TAILS[name][0]), "auto"), np.full((1, 6, 4), logit)
    y = np.zeros_like(net.predict(x))
    assert fit(net, x, y, loss=BCE, optimizer=tn.SGD(1))["loss"] == pytest.approx([logit])
    assert net.layers[0].offset.value.sum() == pytest.approx(-1, 1e-5)


@pytest.mark.parametrize(
    "formula",
    [
        lambda a, b: ops.log(ops.softmax(a)),
        lambda a, b: 10 * ops.sigmoid(a) - 5,
        lambda a, b: a * ops.sigmoid(b),
        lambda a, b: a + ops.softmax(b),
    ],
    ids=["logarithm", "bounded", "gate", "residual"],
)
def test_other_uses_of_an_activation_give_logits(formula):
    net = network(formula)
    logits = net.predict(LOGITS).astype(float)
    expected = np.log(np.exp(logits).sum(1)) - logits[:, 0]
    assert net.evaluate(LOGITS, np.zeros((5, 4)), loss=CE).loss == pytest.approx(expected.mean(), 1e-5)


@pytest.mark.parametrize(
    ("formula", "loss", "message"),
    [
        (after(ops.sigmoid, lambda a, b: a + b), BCE, "more than 1"),
        (lambda a, b: ops.dropout(ops.sigmoid(a), rate=0.1), BCE, "more than 1"),
        (lambda a, b: ops.concat(ops.sigmoid(a), b), BCE, "mixes probabilities"),
        (lambda a, b: ops.sigmoid(ops.sigmoid(a)), BCE, "sigmoid of probabilities"),
        (lambda a, b: ops.sigmoid(a), lambda o, t: ops.softplus(o) - o * t, "takes the output for logits"),
        (after(ops.sigmoid, TAILS["average"][0]), CE, "ends in sigmoid"),
        (after(ops.softmax, TAILS["average"][0]), BCE, "ends in softmax"),
        (lambda a, b: ops.softmax(a)[1:], CE, "put the softmax last"),
        (lambda a, b: ops.softmax(a, axis=1), CE, "put the softmax last"),
        (lambda a, b: ops.softmax(ops.softmax(a)), CE, "earlier softmax"),
        (lambda a, b: ops.softmax((ops.softmax(a) + ops.softmax(b)) / 2), "mse", "earlier softmax"),
        (lambda a, b: ops.softmax(a), lambda o, t: -t * ops.log_softmax(o), "earlier softmax"),
        (lambda a, b: ops.softmax(a[:1]) * b, "mse", "has one unit"),
    ],
)
def test_what_is_neither_probabilities_nor_logits_is_refused(formula, loss, message):
    net = network(formula)
    with pytest.raises(ValueError, match=message):
        fit(net, LOGITS, np.ones_like(net.predict(LOGITS)) / 3, loss=loss)
    assert not net.layers[0].offset.value.any()


def test_evaluate_and_step_refuse_a_second_softmax():
    net = plain(activation="softmax")
    with pytest.raises(ValueError, match="earlier softmax"):
        tn.Sequential([net, tn.Activation("softmax")], 6).evaluate(X, LABELS, loss=CE)
    with pytest.raises(ValueError, match="earlier softmax"):
        tn.Step(lambda x, y: -y * ops.log_softmax(net(x)), tn.SGD(), net)(X, Y)


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        (BCE, lambda a, b: (ops.tanh(a / 4) + 1) / 2),
        (BCE, lambda a, b: 1 / (1 + ops.exp(-a))),
        (BCE, lambda a, b: ops.clip(a / 4 + 3, low=0, high=6) / 6),
        (CE, lambda a, b: ops.exp(ops.log_softmax(a))),
        (CE, lambda a, b: ops.exp(a) / ops.sum(ops.exp(a), axis=0, keepdims=True)),
    ],
)
def test_an_activation_that_is_written_out_gives_probabilities(loss, formula):
    net = network(formula)
    p = net.predict(LOGITS).astype(np.float64)
    y = np.eye(3)[np.arange(20).reshape(5, 4) % 3].transpose(0, 2, 1)
    expected = -np.log(np.where(y, p, 1 - p)).mean() if loss == BCE else -(y * np.log(p)).sum(1).mean()
    assert net.evaluate(LOGITS, y, loss=loss).loss == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("formula", [lambda a, b: ops.tanh(a) * 5, lambda a, b: ops.exp(a / 4)])
def test_other_formulas_of_the_same_ops_give_logits(formula):
    net = network(formula)
    expected = np.logaddexp(0, net.predict(LOGITS)).mean()
    assert net.evaluate(LOGITS, np.zeros((5, 3, 4)), loss=BCE).loss == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize(("axis", "torch_axes"), [((1, 2), (2, 3)), (None, (1, 2, 3))])
def test_a_softmax_over_several_axes_trains(axis, torch_axes):
    torch, image = require("torch"), tn.Input((2, 3, 4))
    shift = tn.ScaleShift()
    net = tn.Graph(image, tn.ops.softmax(shift(image), axis=axis), backend="numpy")
    x, y = np.random.default_rng(0).random((2, 5, 2, 3, 4), np.float32)
    net.fit(x, y, loss="mse", optimizer=tn.SGD(1.0), progress=False)

    scale = torch.ones(2, 1, 1, requires_grad=True)
    logits = torch.from_numpy(x) * scale
    ((logits - logits.logsumexp(torch_axes, keepdim=True)).exp() - torch.from_numpy(y)).square().mean().backward()
    np.testing.assert_allclose(1 - shift.weight, scale.grad.ravel(), atol=2e-7)
