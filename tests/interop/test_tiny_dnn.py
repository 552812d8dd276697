"""tiny-dnn's files, against the outputs that tiny-dnn gave for them."""

import copy
import json
import random
import re

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.paths import ROOT
from tests.helpers.tiny_dnn_files import (
    ENCODINGS,
    NETWORKS,
    QUANTIZED,
    SAME,
    Network,
    conv,
    dense,
    layer,
    recurrent,
    shape,
)
from tinynet.interop.tiny_dnn.import_layers import RULES

FUZZ_ROUNDS = 300
KNOWN_OUTPUTS = json.loads((ROOT / "tests/data/tiny_dnn_outputs.json").read_text("utf-8"))


@pytest.fixture
def load(tmp_path):
    """Loads a network, its JSON content or a file's bytes."""

    def load(item, encoding="binary", backend="numpy", **options):
        content = item.content() if isinstance(item, Network) else item
        (tmp_path / "model").write_bytes(content if isinstance(content, bytes) else ENCODINGS[encoding](content))
        return tn.load_tiny_dnn(tmp_path / "model", backend, **options)

    return load


def samples(net, network):
    """The rows of tiny-dnn's batch as samples or, for a recurrent network, as the steps of one."""
    pairs = zip(network.inputs(), net.inputs, strict=True)
    arrays = [(rows.T if network.is_recurrent else rows).reshape(-1, *x.shape) for rows, x in pairs]
    return arrays if len(arrays) > 1 else arrays[0]


def check(net, name):
    network = NETWORKS[name]
    outputs = net.predict(samples(net, network))
    for y, expected in zip(outputs if len(net.outputs) > 1 else [outputs], KNOWN_OUTPUTS[name], strict=True):
        rows = y[0].T if network.is_recurrent else y.reshape(len(y), -1)
        np.testing.assert_allclose(rows, expected, rtol=0, atol=3e-6 * np.abs(expected).max())


@pytest.mark.parametrize("name", NETWORKS)
def test_every_format_gives_tiny_dnns_outputs(name, load):
    for encoding in ENCODINGS:
        check(load(NETWORKS[name], encoding), name)


@pytest.mark.parametrize("name", NETWORKS)
def test_text_weights_and_saving(name, load, tmp_path):
    net = load(NETWORKS[name].content(weights=False), weights=False)
    (tmp_path / "weights").write_text(NETWORKS[name].text_weights())
    net.load_weights(tmp_path / "weights")
    net.save(tmp_path / "saved")
    check(tn.load(tmp_path / "saved"), name)


def test_the_networks_hold_every_layer_type():
    used = {settings["type"] for network in (NETWORKS | QUANTIZED).values() for settings, _ in network.layers}
    assert set(RULES) == used


@pytest.mark.parametrize("name", ["classifier", "gru"])
def test_a_loaded_network_trains(name, load):
    net = load(NETWORKS[name], backend="auto")
    x = samples(net, NETWORKS[name])
    history = net.fit(x, np.full((len(x), *net.outputs[0].shape), 0.25), loss="mse", epochs=3, progress=False)
    assert history["loss"][-1] < history["loss"][0]
    assert isinstance(net, tn.Sequential) == (name == "classifier")


@pytest.mark.parametrize("name", QUANTIZED)
def test_quantized_layers_round_as_tiny_dnn_does_and_train(name, load, tmp_path):
    network, (expected,) = QUANTIZED[name], np.array(KNOWN_OUTPUTS[name])
    untrained = load(network.content(weights=False), weights=False)
    (tmp_path / "weights").write_text(network.text_weights())
    untrained.load_weights(tmp_path / "weights")
    untrained.save(tmp_path / "saved")
    x = samples(untrained, network)
    for net in (tn.load(tmp_path / "saved", "numpy"), load(network)):
        levels = np.abs(net.predict(x).reshape(expected.shape) - expected) / np.ptp(expected, axis=1)[:, None] * 255
        assert levels.max() < 1.1  # The last bit of a range can move a value to the next level.
        assert np.median(levels) < 0.02
    history = net.fit(x, net.predict(x) / 2, loss="mse", optimizer=tn.Adam(0.05), epochs=4, progress=False)
    assert history["loss"][-1] < history["loss"][0]


def test_text_weights_fill_a_model_that_was_written_by_hand(tmp_path):
    features = [
        tn.Conv2D(3, (2, 4), padding="same_lower", table=tn.ConnectionTable([[1, 0, 1], [0, 1, 1]])),
        tn.BatchNorm(eps=0.125, activation="relu"),
        tn.Subsample2D((2, 3), stride=(2, 1)),
        tn.MaxPool2D((2, 3), stride=2, padding=[(0, 1), (0, 2)]),
    ]
    head = [tn.Flatten(), tn.Dense(4, activation="sigmoid"), tn.Activation("softmax")]
    net = tn.Sequential([tn.Sequential(features, (2, 6, 9)), *head], (2, 6, 9), backend="numpy")
    path, text = tmp_path / "weights.txt", NETWORKS["classifier"].text_weights()
    path.write_text("\ufeff" + text.replace(" ", "\r\n"), encoding="utf-8")
    net.load_weights(path)
    check(net, "classifier")
    zeros = "0 " * (len(text.split()) - 1)
    for damaged, message in [(zeros, r"takes 178 \(conv_1 51, "), (zeros + "nan", "NaN"), (zeros + "1,5", "1,5")]:
        path.write_text(damaged)
        with pytest.raises(ValueError, match=message):
            net.load_weights(path)
    check(net, "classifier")  # nothing has changed
    with pytest.raises(ValueError, match="no layer like layernorm_1"):
        tn.Sequential([tn.LayerNorm()], 3).load_weights(path)


def test_older_json_lacks_some_fields(load):
    content = copy.deepcopy(NETWORKS["classifier"].content())
    for settings in content["nodes"]:
        for name in ("w_dilation", "h_dilation", "ceil_mode"):
            settings.pop(name, None)
    check(load(content, "json"), "classifier")


def alone(*layers, graph=None):
    return Network([], list(layers), graph).content(weights=False)


HUGE = 2**31
LONG_SEQUENCE = recurrent("lstm_cell", 1, 1)[0] | {"seq_len": HUGE}, ()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "holds no tiny-dnn network"),
        (b"0.5 0.25 1 ", "load_weights"),
        (b"version https://git-lfs", "Git LFS"),
        (b'{"a":' * 100_000, "not valid JSON"),
        (ENCODINGS["binary"](NETWORKS["gru"].content())[:-1], "ends early"),
        (ENCODINGS["binary"](NETWORKS["gru"].content()) + b"\0", "1 bytes follow"),
        (alone(layer("conv<tan_h>")), "1.0.0a3 or earlier"),
        (alone(layer("mine")), "type 'mine'"),
        (alone(dense(2, 3), dense(4, 1)), "layer 1 (fully_connected): it takes (4,), but is given (3,)"),
        (alone(dense(40_000, 40_000)), "more than the limit"),
        (alone(LONG_SEQUENCE), "more than the limit"),
        (alone(*[dense(1, 1)] * 10_001), "more layers than the limit"),
        (alone(layer("elementwise_add", num_args=HUGE, dim=1)), "over the limit"),
        (alone(conv((1, 5, 5), 1, (3, 3), SAME, dilation=(2, 2))), "reads outside its input"),
        (alone(layer("slice", in_size=shape(2), slice_type=0, num_outputs=2)), "slice_samples"),
        (alone(dense(1, 1), dense(1, 1), graph=([(1, 0, 0, 0), (0, 1, 0, 0)], [0], [1])), "no earlier layer"),
        (alone(dense(1, 1), graph=([], [0], [1])), "cannot be its inputs and outputs"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_refusals(load, content, message):
    with pytest.raises(ValueError, match=f"cannot load .*{re.escape(message)}"):
        load(content, weights=False)


def test_a_network_without_weights_is_not_taken_for_a_trained_one(load):
    with pytest.raises(ValueError, match="no weights; pass weights=False"):
        load(alone(dense(2, 3)))


def damaged_bytes(rng, content):
    data = bytearray(ENCODINGS[rng.choice(["binary", "portable", "big-endian"])](content))
    for _ in range(rng.randint(1, 2)):
        data[int(len(data) * rng.random() ** 2)] = rng.choice([0, 1, 2, 3, 127, 255, rng.randrange(256)])
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def damaged_json(rng, content):
    parent = content = copy.deepcopy(content)
    key = rng.choice(["nodes", "nodes", *content])
    while isinstance(parent[key], dict | list) and parent[key] and rng.random() < 0.9:
        parent = parent[key]
        key = rng.choice(list(parent) if isinstance(parent, dict) else range(len(parent)))
    parent[key] = rng.choice([0, 1, 2, 5, -1, 2**32 - 1, 10**400, 1e308, float("nan"), True, None, "relu", [], {}])
    return json.dumps(content).encode()


@pytest.mark.parametrize("damage", [damaged_bytes, damaged_json])
def test_a_damaged_file_loads_or_is_refused_with_a_value_error(load, damage):
    rng, refusals = random.Random(0), []
    for _ in range(FUZZ_ROUNDS):
        try:
            load(damage(rng, rng.choice(list(NETWORKS.values())).content()))
        except ValueError as error:
            refusals.append(str(error))
    assert all(message.startswith("cannot load") for message in refusals)
    assert FUZZ_ROUNDS // 3 < len(refusals) < FUZZ_ROUNDS
