"""Each row of the Keras table in docs/switching.md, run against Keras 3 on its PyTorch back end."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinynet as tn
from tests.helpers.support import require

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::DeprecationWarning:keras")]

RNG = np.random.default_rng(0)
IMAGES = RNG.normal(size=(6, 7, 8, 3)).astype(np.float32)  # channels last, with an odd and an even side
SEQUENCES = RNG.normal(size=(6, 5, 3)).astype(np.float32)
ROWS = RNG.normal(size=(20, 4)).astype(np.float32)
LABELS = np.arange(20) % 3


@pytest.fixture(scope="module")
def keras(tmp_path_factory):
    require("torch")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KERAS_BACKEND", "torch")
        patch.setenv("KERAS_HOME", str(tmp_path_factory.mktemp("keras")))  # Keras writes its settings there.
        return require("keras")


def channels_first(x):
    return np.moveaxis(x, -1, 1)


def randomized(keras, layers, x):
    """A Keras model of these layers, and its weights, none of which is left at 0 or 1."""
    model = keras.Sequential([keras.Input(x.shape[1:]), *layers])
    rng = np.random.default_rng(1)
    model.set_weights([rng.uniform(-0.5, 0.5, weight.shape) for weight in model.get_weights()])
    return model, model.get_weights()


def counterpart(layers, x, *weights):
    """A tinynet model for Keras's samples `x`, with these weights in order."""
    net = tn.Sequential(layers, channels_first(x).shape[1:], seed=0)
    if weights:
        net.load_weights(dict(zip(net.weights, weights, strict=True)))
    return net


def assert_same_outputs(model, net, x):
    assert_allclose(net.predict(channels_first(x)), channels_first(model.predict_on_batch(x)), atol=1e-5)


@pytest.mark.parametrize("padding", ["valid", "same"])
@pytest.mark.parametrize(("size", "stride"), [(3, 1), (3, 2), (4, 2), (4, 1), (2, 3)])
class TestWindows:
    def test_convolution(self, keras, size, stride, padding):
        model, (kernel, bias) = randomized(keras, [keras.layers.Conv2D(4, size, stride, padding)], IMAGES)
        layer = tn.Conv2D(4, size, stride=stride, padding=padding)
        assert_same_outputs(model, counterpart([layer], IMAGES, kernel.transpose(3, 2, 0, 1), bias), IMAGES)

    def test_transposed_convolution(self, keras, size, stride, padding):
        model, (kernel, bias) = randomized(keras, [keras.layers.Conv2DTranspose(4, size, stride, padding)], IMAGES)
        extra = max(stride - size, 0) if padding == "valid" else 0
        layer = tn.Deconv2D(4, size, stride=stride, padding=padding, output_padding=extra)
        assert_same_outputs(model, counterpart([layer], IMAGES, kernel.transpose(3, 2, 0, 1), bias), IMAGES)

    def test_depthwise_convolution(self, keras, size, stride, padding):
        theirs = keras.layers.DepthwiseConv2D(size, stride, padding, depth_multiplier=2)
        model, (kernel, bias) = randomized(keras, [theirs], IMAGES)
        layer = tn.Conv2D(3 * 2, size, stride=stride, padding=padding, groups=3)
        weight = kernel.transpose(2, 3, 0, 1).reshape(-1, 1, size, size)
        assert_same_outputs(model, counterpart([layer], IMAGES, weight, bias), IMAGES)

    def test_average_pooling(self, keras, size, stride, padding):
        model, _ = randomized(keras, [keras.layers.AveragePooling2D(size, stride, padding)], IMAGES)
        layer = tn.AvgPool2D(size, stride=stride, padding=padding, count_padding=False)
        assert_same_outputs(model, counterpart([layer], IMAGES), IMAGES)


def test_rescaling_and_a_dense_layer_after_flatten(keras):
    x = np.random.default_rng(0).integers(0, 256, IMAGES.shape, np.uint8)
    theirs = [keras.layers.Rescaling(1 / 255), keras.layers.Flatten(), keras.layers.Dense(2)]
    model, (kernel, bias) = randomized(keras, theirs, x)
    weight = kernel.reshape(7, 8, 3, -1).transpose(3, 2, 0, 1).reshape(2, -1)
    assert_same_outputs(model, counterpart([tn.Normalize(std=255), tn.Flatten(), tn.Dense(2)], x, weight, bias), x)


def test_a_dense_layer_at_each_step(keras):
    model, (kernel, bias) = randomized(keras, [keras.layers.Dense(2)], SEQUENCES)
    assert_same_outputs(model, counterpart([tn.Conv1D(2, 1)], SEQUENCES, kernel.T[..., None], bias), SEQUENCES)


def test_lstm(keras):
    model, (kernel, recurrent, bias) = randomized(keras, [keras.layers.LSTM(4, return_sequences=True)], SEQUENCES)
    net = counterpart([tn.LSTM(4, sequences=True)], SEQUENCES, kernel.T, recurrent.T, bias, 0 * bias)
    assert_same_outputs(model, net, SEQUENCES)


def test_batch_norm(keras):
    model = keras.Sequential([keras.Input((4,)), keras.layers.BatchNormalization()])
    model.compile(keras.optimizers.SGD(0.1), "mse")
    model.train_on_batch(ROWS, ROWS[::-1].copy())
    net = counterpart([tn.BatchNorm(momentum=0.01, eps=1e-3)], ROWS)
    net.fit(ROWS, ROWS[::-1], loss="mse", optimizer=tn.SGD(0.1), progress=False)

    *theirs, their_variance = model.get_weights()
    *ours, our_variance = net.weights.values()
    assert_allclose(ours, theirs, atol=1e-6)
    assert_allclose(our_variance - 0.99, (their_variance - 0.99) * 20 / 19, rtol=1e-3)


def test_a_graph(keras):
    given = keras.Input((4,))
    model = keras.Model(given, given + keras.layers.Dense(4, activation="relu")(given))
    given, dense = tn.Input(4), tn.Dense(4, activation="relu")
    net = tn.Graph(given, given + dense(given))
    dense.weight, dense.bias = model.get_weights()[0].T, model.get_weights()[1]
    assert_same_outputs(model, net, ROWS)


@pytest.mark.parametrize("kind", ["Dense", "Conv2D", "Conv2DTranspose"])
def test_initial_weights(keras, kind):
    x, sizes = (np.zeros((1, 40)), [200]) if kind == "Dense" else (np.zeros((1, 5, 5, 20)), [50, 3])
    kernel, bias = keras.Sequential([keras.Input(x.shape[1:]), getattr(keras.layers, kind)(*sizes)]).get_weights()
    layer = getattr(tn, kind.replace("Conv2DTranspose", "Deconv2D"))(*sizes, weight_init="xavier", bias_init="zeros")
    counterpart([layer], x)
    assert_allclose([layer.weight.max(), layer.weight.std()], [kernel.max(), kernel.std()], rtol=0.05)
    assert_allclose(layer.bias, bias)


def classifiers(keras, activation=None):
    model, (kernel, bias) = randomized(keras, [keras.layers.Dense(3, activation)], ROWS)
    return model, counterpart([tn.Dense(3, activation=activation)], ROWS, kernel.T, bias)


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize("sparse", [False, True])
def test_losses_adam_and_the_history(keras, sparse, from_logits):
    model, net = classifiers(keras, None if from_logits else "softmax")
    loss = keras.losses.SparseCategoricalCrossentropy if sparse else keras.losses.CategoricalCrossentropy
    y = LABELS if sparse else np.eye(3)[LABELS]
    settings = {"epochs": 3, "batch_size": 8, "shuffle": False}
    model.compile(keras.optimizers.Adam(0.05), loss(from_logits=from_logits), metrics=["accuracy"])
    theirs = model.fit(ROWS, y, validation_data=(-ROWS, y), verbose=0, **settings).history
    settings |= {"optimizer": tn.Adam(0.05), "loss": "cross_entropy", "metrics": ["accuracy"]}
    ours = net.fit(ROWS, y, validation=(-ROWS, y), progress=False, **settings)
    assert set(ours) == set(theirs)
    assert_allclose([ours[key] for key in theirs], list(theirs.values()), rtol=1e-3)


def test_keras_holds_out_the_last_samples_and_tinynet_random_ones(keras):
    model, net = classifiers(keras)
    y = np.repeat(np.arange(20.0)[:, None], 3, axis=1)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    theirs = model.fit(ROWS, y, validation_split=0.2, verbose=0).history["val_loss"]
    settings = {"loss": "mse", "optimizer": tn.SGD(0), "progress": False}
    assert_allclose(net.fit(ROWS[:16], y[:16], validation=(ROWS[16:], y[16:]), **settings)["val_loss"], theirs, 1e-5)
    assert net.fit(ROWS, y, validation=0.2, **settings)["val_loss"][0] < 0.9 * theirs[0]


def test_weighted_losses_differ_by_the_mean_weight(keras):
    model, net = classifiers(keras, "softmax")
    weights = {0: 1.0, 1: 5.0, 2: 2.0}
    model.compile(keras.optimizers.SGD(0.0), "sparse_categorical_crossentropy")
    theirs = model.fit(ROWS, LABELS, class_weight=weights, verbose=0).history["loss"][0]
    ours = net.evaluate(ROWS, LABELS, loss=tn.CrossEntropy(class_weight=weights)).loss
    assert ours * np.mean([weights[label] for label in LABELS]) == pytest.approx(theirs, rel=1e-5)


def test_callbacks_and_early_stopping(keras):
    model, net = classifiers(keras)
    y, theirs, ours = np.ones((20, 3)), [], []
    callbacks = [
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
        keras.callbacks.LambdaCallback(on_epoch_end=lambda epoch, logs: theirs.append(logs["loss"])),
    ]
    model.compile(keras.optimizers.SGD(0.3), "mse")
    model.fit(ROWS, y, epochs=20, validation_data=(ROWS, y / 2), callbacks=callbacks, verbose=0)
    settings = {"early_stopping": tn.EarlyStopping(patience=2), "on_epoch": lambda run: ours.append(run.loss)}
    net.fit(ROWS, y, loss="mse", optimizer=tn.SGD(0.3), epochs=20, validation=(ROWS, y / 2), progress=False, **settings)
    assert 3 < len(ours) < 20
    assert_allclose(ours, theirs, rtol=1e-4)
    assert_same_outputs(model, net, ROWS)


def test_a_step_does_what_a_train_step_does(keras):
    class Shrinking(keras.Sequential):
        def train_step(self, x):
            self.zero_grad()
            loss = (self(x) ** 4).mean()
            loss.backward()
            self.optimizer.apply([weight.value.grad for weight in self.trainable_weights], self.trainable_weights)
            return {"loss": loss}

    inner, net = classifiers(keras)
    model = Shrinking([keras.Input((4,)), inner])
    model.compile(keras.optimizers.SGD(0.1))
    model.fit(ROWS, verbose=0)
    tn.Step(lambda x: net(x) ** 4, tn.SGD(0.1), update=[net])(ROWS)
    assert_same_outputs(model, net, ROWS)
