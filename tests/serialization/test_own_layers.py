"""A user's layer that was saved computes what the original does, or refuses the input. Also `load_weights`."""

import copy
import functools
import math
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.parity import Formula
from tests.helpers.runtimes import samples
from tinynet import ops
from tinynet.serialization.model_file import ModelFile

SHAPE = (2, 6, 6)
UNPROBED = (2, 11, 11)  # not among the sizes at which saving probes a layer built for SHAPE


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


def chain(*layers, shape=SHAPE, seed=0):
    return tn.Sequential(layers, shape, backend="numpy", seed=seed)


def reloaded(net, path):
    net.save(path)
    return tn.load(path, "numpy")


def fails_to_broadcast(x):
    try:
        x + np.ones((11, 11))
    except ValueError:
        return False
    return True


# Each reads a spatial size in another way, and is true for UNPROBED only.
SIZE_READS = {
    "index": lambda x: x.shape[-1] == 11,
    "slice": lambda x: x.shape[1:] == (11, 11),
    "equal": lambda x: x.shape == UNPROBED,
    "reflected": lambda x: (2, 11, 11) == x.shape,  # noqa: SIM300
    "contains": lambda x: 11 in x.shape,
    "hash": lambda x: x.shape in {UNPROBED: 1},
    "cached": lambda x: functools.cache(lambda shape: shape == UNPROBED)(x.shape),
    "joined": lambda x: ((1,) + x.shape)[2] == 11,  # noqa: RUF005
    "starred": lambda x: max(*x.shape) == 11,
    "product": lambda x: math.prod(x.shape) == 242,
    "size": lambda x: x.size == 242,
    "numpy": lambda x: np.zeros(x.shape).size == 242,
    "np.shape": lambda x: np.array(np.shape(x))[1] == 11,
    "text": lambda x: "11" in f"{x.shape}",
    "copied": lambda x: copy.copy(x.shape)[1] == 11,
    "of an op": lambda x: ops.relu(x + 1).shape[1] == 11,
    "of a layer": lambda x: tn.MaxPool2D(2)([x]).shape[1] == 5,
    "flattened": lambda x: tn.Flatten()(x).shape[0] == 242,
    "transposed": lambda x: ops.transpose(x, axes=(2, 1, 0)).shape[0] == 11,
    "error": fails_to_broadcast,
}


@pytest.mark.parametrize("name", SIZE_READS)
def test_every_way_of_reading_a_size_is_detected(name, path):
    net = chain(Formula(lambda x: x * 2 if SIZE_READS[name](x) else x))
    loaded, x, other = reloaded(net, path), samples(1, *SHAPE), samples(1, *UNPROBED)
    assert_array_equal(net.predict(other), 2 * other)
    assert_array_equal(loaded.predict(x), x)
    with pytest.raises(ValueError, match="recorded for"):
        loaded.predict(other)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w: ops.mean(x, axis=tuple(range(1, len(x.shape)))),
        lambda x, w: x / x.shape[-3] / math.prod(x.shape[:1]),
        lambda x, w: ops.conv(x, w) / w.shape[1] / (w * 2).size,
        lambda x, w: x * ops.per_channel(ops.sum(w, axis=(0, 2, 3)), x)[...] + ops.dropout(x, rate=0.5),
        lambda x, w: tn.MaxUnpool2D(2)(*tn.MaxPool2D(2, positions=True)(x), x),
        lambda x, w: tn.GlobalAvgPool2D()(tn.Upsample2D(2)(x), training=False),
    ],
)
def test_channels_ranks_and_weights_may_be_read(function, path):
    net, x = chain(Formula(function, parameters=[(3, 2, 1, 1)])), samples(1, *UNPROBED)
    assert_array_equal(reloaded(net, path).predict(x), net.predict(x))


def test_a_shape_that_one_layer_keeps_for_another(path):
    class Shrink(tn.Layer):
        def forward(self, x):
            self.seen = x.shape
            return ops.mean(x, axis=(1, 2))

    shrink = Shrink()
    net, x = chain(shrink, Formula(lambda x: x * shrink.seen[1])), samples(1, *SHAPE)
    loaded = reloaded(net, path)
    assert_allclose(loaded.predict(x), 6 * x.mean((2, 3)), rtol=1e-5)
    assert type(pickle.loads(pickle.dumps(shrink.seen))) is tuple
    with pytest.raises(ValueError, match="recorded for"):
        loaded.predict(samples(1, *UNPROBED))


class OwnNorm(tn.BatchNorm):
    """Its forward reads `trainable`, and makes a layer only while that is set."""

    def forward(self, x):
        return tn.Activation("tanh")(super().forward(x)) if self.trainable else super().forward(x)


@pytest.mark.parametrize("saved_trainable", [True, False])
def test_a_loaded_layer_follows_its_trainable_flag(saved_trainable, path):
    net, x = chain(tn.Dense(3), OwnNorm(), shape=3), samples(8, 3)
    net.layers[1].trainable = saved_trainable
    loaded = reloaded(reloaded(net, path), path)
    losses = []
    for model in (net, loaded):
        model.layers[1].trainable = not saved_trainable
        model.load_weights(path)
        losses.append(model.fit(x, x, loss="mse", epochs=2, progress=False)["loss"])
    assert_allclose(*losses, rtol=1e-6)


@pytest.mark.parametrize("before_building", [True, False])
def test_freezing_reaches_a_layer_wherever_it_is_kept(before_building):
    parts = SimpleNamespace(dense=tn.Dense(3))
    block, x = Formula(lambda x: parts.dense(x)), samples(8, 3)
    block.trainable = not before_building
    net = chain(block, tn.Dense(3), shape=3)
    if not before_building:
        block.trainable = False
    weight = parts.dense.weight
    net.fit(x, x, loss="mse", progress=False)
    assert_array_equal(parts.dense.weight, weight)


def test_random_numbers_from_numpy_are_refused():
    rng = np.random.default_rng(0)
    noisy = Formula(lambda x: x + rng.normal(size=x.shape))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"traced a second time.*tn\.ops\.normal"):
            chain(noisy)


def regularised(rate, momentum, seed):
    own = Formula(lambda x, w: ops.dropout(x * w, rate=rate), parameters=[4])
    inner = chain(tn.Dense(4), *[tn.Dropout(rate)] * (rate > 0), tn.BatchNorm(momentum=momentum), shape=4, seed=seed)
    x = tn.Input(4)
    y = ops.dropout(own(inner(x)), rate=rate)
    return tn.Graph(x, tn.Dense(2)(tn.Dropout(rate)(y) if rate else y), backend="numpy", seed=seed)


@pytest.mark.parametrize(("rate", "momentum"), [(0.1, 0.1), (0, 0.1), (0.5, 0.01)])
def test_other_training_settings_allow_load_weights_but_not_resuming(rate, momentum, path):
    net, other, x = regularised(0.5, 0.1, 0), regularised(rate, momentum, 1), samples(3, 4)
    net.save(path)
    with pytest.raises(ValueError, match="another model"):
        ModelFile(path).load_into(other)
    other.load_weights(path)
    assert_array_equal(other.predict(x), net.predict(x))


def test_weights_load_into_a_size_reading_model_of_another_size(path):
    def make(shape, seed):
        return chain(tn.Conv2D(2, 1), Formula(lambda x: x / x.size), shape=shape, seed=seed)

    net, other, x = make(SHAPE, 0), make(UNPROBED, 1), samples(1, *UNPROBED)
    net.save(path)
    other.load_weights(path)
    assert_array_equal(other.predict(x), net.predict(x))


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ([tn.Dense(4), tn.Dense(4)], [tn.Dense(4)] * 2, "shares its weights in another way"),
        ([tn.Dense(4)] * 2, [tn.Dense(4), tn.Dense(4)], "shares its weights in another way"),
        ([tn.BatchNorm()], [tn.BatchNorm(eps=0.1)], "has eps 0.1"),
        ([Formula(lambda x: x * 2)], [Formula(lambda x: x * 3)], "other ops"),
        ([Formula(lambda x: x * samples(4))], [Formula(lambda x: x * samples(4, seed=1))], "another constant array"),
    ],
)
def test_load_weights_refuses_a_model_that_computes_something_else(first, second, message, path):
    chain(*first, shape=4).save(path)
    with pytest.raises(ValueError, match=message):
        chain(*second, shape=4).load_weights(path)


@pytest.mark.parametrize("contents", [b"x" * 9999, bytearray(9999), "7767517\n" * 999], ids=["bytes", "array", "text"])
def test_contents_in_place_of_a_path_get_a_short_error(contents):
    loaders = tn.load, tn.load_ncnn, chain(tn.Flatten()).load_weights
    for load in (*loaders, tn.load_onnx) if isinstance(contents, str) else loaders:  # `load_onnx` takes bytes.
        with pytest.raises((TypeError, ValueError), match=r"^expected the path of a file.{,150}$"):
            load(contents)
