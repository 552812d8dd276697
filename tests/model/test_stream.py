"""`net.stream()` must give what `predict` gives for the whole sequence."""

import copy
import pickle

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.parity import Formula
from tests.helpers.runtimes import samples
from tinynet import ops


def causal(channels, kernel, **options):
    return tn.Conv1D(channels, kernel, padding="causal", **options)


def streamed(net, x, cuts):
    stream = net.stream()
    return [stream.push(chunk) for chunk in np.split(x, cuts, -1)]


def test_chunks_of_any_length_give_the_whole_sequence(backend):
    layers = [causal(4, 3, dilation=2), tn.BatchNorm(activation="tanh"), tn.Dropout(0.5), tn.LSTM(4, sequences=True)]
    net, x = tn.Sequential(layers, (2, 8), backend=backend, seed=0), samples(3, 2, 7)
    np.testing.assert_allclose(np.concatenate(streamed(net, x, [1, 2, 3, 4]), -1), net.predict(x), atol=1e-6)


def test_stacked_scans_strides_and_latest_values():
    def smoothed(x, start):
        return ops.scan(lambda mean, step: (mean * 0.5 + step, mean), start, x)[1]

    x = tn.Input((2, 8))
    y = tn.GRU(3, sequences=True)(tn.GRU(3, sequences=True)(Formula(smoothed, parameters=[(2,)])(x)))
    y = tn.Upsample1D(2)(tn.MaxPool1D(2)(causal(3, 3, stride=2)(y + causal(3, 2)(y))))
    net, data = tn.Graph(x, [ops.softmax(y), tn.Dense(2)(tn.LSTM(3)(y)), y[:, -1]], seed=0), samples(2, 2, 16)
    chunks = streamed(net, data, [4, 12])
    np.testing.assert_allclose(np.concatenate([chunk[0] for chunk in chunks], -1), net.predict(data)[0], atol=1e-6)
    for chunk, end in zip(chunks, [4, 12, 16], strict=True):
        for got, wanted in zip(chunk[1:], net.predict(data[..., :end])[1:], strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-6)
    with pytest.raises(ValueError, match=r"conv_. has a stride of 2"):
        net.stream().push(data[..., :7])


def test_an_int8_model_streams():
    x = samples(8, 2, 6)
    net = tn.Sequential([causal(4, 3, activation="relu"), causal(2, 2)], (2, 6), seed=0).quantize(x, tolerance=None)
    np.testing.assert_allclose(np.concatenate(streamed(net, x, [2]), -1), net.predict(x), atol=1e-6)


def test_errors_leave_the_state_and_reset_clears_it():
    net, x = tn.Sequential([tn.GRU(3)], (2, 4), seed=0), samples(2, 2, 4)
    stream = net.stream()
    stream.push(x[..., :1]), stream.push(x[..., 1:2])
    for bad, message in [(x[..., :1] * np.nan, "holds nan"), (x[:1], "holds 2 sequences"), (x[:, :1], r"\(2, ")]:
        with pytest.raises(ValueError, match=message):
            stream.push(bad)
    np.testing.assert_allclose(stream.push(x[..., 2:]), net.predict(x), atol=1e-6)
    stream.reset()
    np.testing.assert_allclose(stream.push(x[:1]), net.predict(x[:1]), atol=1e-6)


def test_new_weights_take_effect_in_the_middle_of_a_stream():
    net, x = tn.Sequential([causal(3, 2)], (2, 4), seed=0), samples(1, 2, 4)
    stream = net.stream()
    for t in range(3):
        stream.push(x[..., t : t + 1])
    net.layers[0].weight = np.ones((3, 2, 2))
    np.testing.assert_allclose(stream.push(x[..., 3:]), net.predict(x)[..., 3:], atol=1e-6)


def test_a_value_that_a_users_layer_reads_takes_effect_in_the_middle_of_a_stream():
    gain = [1.0]
    net, x = tn.Sequential([causal(3, 2), Formula(lambda x: gain[0] * x)], (2, 4), seed=0), samples(1, 2, 4)
    stream = net.stream()
    for t in range(3):
        stream.push(x[..., t : t + 1])
    gain[0] = 2.0
    np.testing.assert_allclose(stream.push(x[..., 3:]), net.predict(x)[..., 3:], atol=1e-6)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda stream: pickle.loads(pickle.dumps(stream))])
def test_a_copy_of_a_stream_continues_on_its_own(duplicate):
    net, x = tn.Sequential([tn.GRU(3)], (2, 4), seed=0), samples(1, 2, 6)
    original = net.stream()
    for t in range(3):
        original.push(x[..., t : t + 1])
    for stream in [original, duplicate(original)]:
        for t in range(3, 6):
            np.testing.assert_allclose(stream.push(x[..., t : t + 1]), net.predict(x[..., : t + 1]), atol=1e-6)


@pytest.mark.parametrize(
    ("layer", "reason"),
    [
        (tn.Conv1D(2, 3, padding="same"), 'looks 1 step ahead; give it padding="causal"'),
        (tn.Conv1D(2, 3), "looks 2 steps ahead"),
        (tn.GRU(2, bidirectional=True), "looks ahead"),
        (tn.GlobalAvgPool1D(), "moves or combines"),
        (tn.GroupNorm(1), "moves or combines"),
        (tn.Flatten(), "moves or combines"),
        (Formula(lambda x: x[:, ::-1]), "moves or combines"),
        (Formula(lambda x: x - x[:, -1:]), "moves or combines"),
        (Formula(lambda x: x + np.arange(4)), "depends on each step's position"),
        (Formula(lambda x: x / x.shape[-1]), "reads the sequence's length"),
    ],
)
def test_a_layer_that_cannot_be_streamed_is_named(layer, reason):
    layer.name = "culprit"
    net = tn.Sequential([causal(2, 2), tn.Dropout(0.1), tn.Sequential([layer], (2, 4))], (2, 4))
    with pytest.raises(ValueError, match=f"cannot stream this model: culprit {reason}"):
        net.stream()
