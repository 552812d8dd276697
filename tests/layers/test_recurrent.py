"""What the case table leaves out of the recurrent layers: lengths, carried state, long sequences and exports."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.runtimes import assert_same, predict, run_onnx, samples
from tests.helpers.support import require
from tinynet import ops

LENGTHS = np.array([5, 1, 3, 4], np.float32)


def padded_model(layer, valid_shape=(), backend="auto"):
    """A model of a sequence, its lengths or mask, and the initial states."""
    states = [tn.Input(layer.units * (1 + layer.bidirectional)) for _ in range(1 + isinstance(layer, tn.LSTM))]
    inputs = [tn.Input((3, 5)), tn.Input(valid_shape), *states]
    return tn.Graph(inputs, layer(*inputs), backend=backend, seed=0), [samples(4, s.size, seed=1) for s in states]


@pytest.mark.parametrize("valid", [LENGTHS, LENGTHS[:, None] > np.arange(5)], ids=["lengths", "mask"])
def test_padded_batches_match_packed_sequences_in_pytorch(valid):
    torch = require("torch")
    layer = tn.LSTM(2, sequences=True, bidirectional=True, states=True, masked=True)
    (net, states), x = padded_model(layer, valid.shape[1:]), samples(4, 3, 5)
    twin = torch.nn.LSTM(3, 2, bidirectional=True, batch_first=True)
    net.load_weights(torch.nn.Sequential(twin).state_dict())
    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(x).mT, LENGTHS, True, enforce_sorted=False)
    with torch.no_grad():
        y, finals = twin(packed, tuple(torch.tensor(s).view(4, 2, 2).transpose(0, 1) for s in states))
    expected = [torch.nn.utils.rnn.pad_packed_sequence(y, True)[0].mT, *(s.transpose(0, 1).flatten(1) for s in finals)]
    for got, wanted in zip(net.predict((x, valid, *states)), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-6)


@pytest.mark.parametrize("kind", [tn.RNN, tn.GRU, tn.LSTM, lambda *a, **k: tn.RNN(*a, activation="relu", **k)])
def test_onnx_runtime_agrees_at_any_length(kind, tmp_path):
    net, states = padded_model(kind(2, sequences=True, bidirectional=True, states=True, masked=True), backend="numpy")
    net.export_onnx(tmp_path / "padded")
    stacked = tn.Sequential([kind(4, sequences=True), kind(3), tn.Dense(2)], (3, 5), backend="numpy")
    stacked.export_onnx(tmp_path / "stacked")
    for steps in (5, 8):
        x, lengths = samples(4, 3, steps), np.float32([0, 9, 2, 5])
        assert_same(run_onnx(tmp_path / "padded", x, lengths, *states), predict(net, x, lengths, *states))
        assert_same(run_onnx(tmp_path / "stacked", x), predict(stacked, x))


def test_truncated_backpropagation_carries_the_state():
    """The target is the first input, which later chunks can know only through the state."""
    x, h = tn.Input((1, 4)), tn.Input(8)
    y, final = tn.GRU(8, sequences=True, states=True)(x, h)
    net = tn.Graph([x, h], [tn.Conv1D(1, 1)(y), final], seed=0)

    def loss(x, target, h):
        y, h = net(x, h)
        return (y - ops.reshape(target, shape=(1, 1))) ** 2, h

    step, target = tn.Step(loss, tn.Adam(0.03), net), np.linspace(-1, 1, 16)
    sequence = np.zeros((16, 1, 12))
    sequence[:, 0, 0] = target
    for _ in range(100):
        state = np.zeros((16, 8))
        for chunk in np.split(sequence, 3, -1):
            error, state = step(chunk, target, state)
    assert error < target.var() / 20


def test_neither_the_plan_nor_the_file_grows_with_the_length(cpu_backend, tmp_path):
    calls, sizes = [], []
    for steps in (1000, 9999):
        net = tn.Sequential([tn.LSTM(16)], (2, steps), backend=cpu_backend, seed=0)
        calls.append(net.explain(16, loss="mse").count("\n"))
        net.save(tmp_path / "net")
        sizes.append((tmp_path / "net").stat().st_size)
    assert abs(calls[1] - calls[0]) < 10
    assert sizes[0] == sizes[1]


def test_int8_leaves_recurrent_layers_in_float32():
    net, x = tn.Sequential([tn.Conv1D(4, 1), tn.GRU(4), tn.Dense(2)], (3, 5), seed=0), samples(32, 3, 5)
    quantized = net.quantize(x, tolerance=None)
    np.testing.assert_array_equal(quantized.layers[1].weight_hh, net.layers[1].weight_hh)
    np.testing.assert_allclose(quantized.predict(x), net.predict(x), atol=0.02)


@pytest.mark.parametrize(
    ("layer", "shapes", "message"),
    [
        (tn.GRU(2), [(3,)], r"needs \(features, steps\) per sample.*sequences=True"),
        (tn.GRU(2), [(3, 4), (4,)], "set masked=True"),
        (tn.LSTM(2), [(3, 4), (2,)], r"2 initial states of \(2,\)"),
        (tn.RNN(2, masked=True), [(3, 4)], "needs lengths or a mask"),
        (tn.RNN(2, masked=True), [(3, 4), (5,)], r"a length or a mask of \(4,\)"),
    ],
)
def test_wrong_inputs_are_explained(layer, shapes, message):
    with pytest.raises(ValueError, match=message):
        layer(*map(tn.Input, shapes))
