"""`ops.scan` with cells of one's own, against the same cells unrolled."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.runtimes import assert_same, run_onnx
from tests.serialization.test_untrusted_files import fuzz
from tinynet import ops
from tinynet.backends import get_backend
from tinynet.backends.base import Data
from tinynet.backends.numpy import NumpyBackend
from tinynet.ir.variable import Variable
from tinynet.ir.verify import verify_passes
from tinynet.passes.autodiff import gradients
from tinynet.passes.program import Program


def unrolled(cell, initial, sequences, *, reverse=False):
    """What `ops.scan` means, for tuples of states, sequences and outputs."""
    states, outputs = tuple(map(ops.constant, initial)), {}
    for t in range(sequences[0].shape[-1])[:: -1 if reverse else 1]:
        states, outputs[t] = cell(states, tuple(x[..., t] for x in sequences))
    steps = zip(*(outputs[t] for t in sorted(outputs)), strict=True)
    return states, tuple(ops.concat(*(ops.reshape(y, shape=(*y.shape, 1)) for y in ys), axis=-1) for ys in steps)


def attending(scan, x, memory, weight, start):
    """Reductions in the cell, a captured tensor for each sample, a learned initial state and a shared weight."""

    def cell(states, steps):
        scores = ops.softmax(ops.sum(memory * ops.reshape(states[0], shape=(-1, 1)), axis=0))
        h = ops.tanh(ops.dense(ops.sum(memory * scores, axis=1), weight) + ops.dense(steps[0], weight, start) * start)
        return (h,), (ops.max(h),)

    return scan(cell, (start,), (x,), reverse=True)


def swapping(scan, x, z):
    """States that trade places, a step that is passed through, and a second scan on the first one's results."""

    def cell(states, steps):
        a, b, c = states
        return (b, a * steps[1] + steps[0], c[::-1]), (a, steps[0], ops.concat(b[1:], c[:1] * b[:1]))

    finals, sequences = scan(cell, (x[:, 0], x[:, 1], x[:, 2]), (x, z))
    totals, _ = scan(lambda total, steps: ((total[0] * 0.5 + steps[0] * steps[1],), ()), (x[:, 0],), sequences[::2])
    return (*finals, *totals), sequences[1:2]


def convolutional(scan, x, weight, down):
    def cell(states, steps):
        h = ops.tanh(ops.conv(ops.concat(states[0], steps[0]), weight, padding="same"))
        return (h,), (ops.conv(h, down, stride=2, padding=1),)

    return scan(cell, (x[..., 0],), (x,))


def second_order(scan, x, weight):
    (h,), _ = scan(lambda h, steps: ((ops.tanh(ops.dense(h[0], weight) + steps[0]),), ()), (x[:, 0],), (x,))
    return (), gradients(h * h, [x])


CELLS = {
    attending: ([(3, 4), (3, 5)], [(3, 3), (3,)]),
    swapping: ([(3, 3), (3,)], []),
    convolutional: ([(2, 4, 3, 3)], [(2, 4, 3, 3), (2, 2, 3, 2)]),
    second_order: ([(3, 3)], [(3, 3)]),
}


def values_and_gradients(function, scan, backend, batch=5):
    rng, (input_shapes, weight_shapes) = np.random.default_rng(0), CELLS[function]
    inputs, weights = tuple(map(tn.Input, input_shapes)), [Variable("w", shape) for shape in weight_shapes]
    for weight in weights:
        weight.value = rng.uniform(-0.7, 0.7, weight.shape)
    finals, sequences = function(scan, *inputs, *weights)
    loss = sum(ops.sum(ops.tanh(y * rng.normal(size=y.shape))) for y in (*finals, *sequences))
    program = Program(inputs, (*finals, *sequences, *gradients(loss, [*inputs, *weights])))
    arrays = [rng.normal(size=(batch, *shape)).astype(np.float32) for shape in input_shapes]
    return backend.compile(program).run(Data(arrays, batch), batch)


def assert_matches_unrolled(function, backend, batch=5):
    expected = values_and_gradients(function, unrolled, NumpyBackend(np.float64), batch)
    for got, wanted in zip(values_and_gradients(function, ops.scan, backend, batch), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize("function", CELLS)
def test_a_scan_equals_its_unrolled_cell(function, backend):
    with verify_passes():
        assert_matches_unrolled(function, backend)


def test_a_state_too_large_for_shared_memory(vulkan):
    x = tn.Input((2100, 3))
    _, y = ops.scan(lambda state, step: (state[::-1] + step, state), x[:, 0], x)
    net = tn.Graph(x, y, backend=vulkan(shared_words=4096, vulkan_memory_model=False))
    assert "tensors in global memory" in net.explain(2)
    data = np.random.default_rng(0).normal(size=(2, 2100, 3)).astype(np.float32)
    np.testing.assert_array_equal(net.predict(data), tn.Graph(x, y, backend="numpy").predict(data))


def test_workgroups_of_several_samples_with_a_short_last_one(vulkan):
    assert_matches_unrolled(second_order, vulkan(units=2))


def test_a_loop_longer_than_mesa_allows_one_thread(gpu):
    x = tn.Input(70_001)
    net = tn.Graph(x, ops.scan(lambda total, step: (total + step, total), 0.0, x, reverse=True), backend=gpu)
    data = np.random.default_rng(0).integers(0, 3, (1, 70_001)).astype(np.float32)
    total, later = net.predict(data)
    assert total == data.sum()
    np.testing.assert_array_equal(later, total - data.cumsum(1))


class Smoother(tn.Layer):
    def build(self, shape):
        self.mix = tn.Dense(4, activation="tanh")

    def forward(self, x):
        return ops.scan(lambda h, step: (new := self.mix(ops.concat(h, step)), new), np.zeros(4), x)[1]


def test_a_cell_of_ones_own_trains_and_is_saved_for_any_length(tmp_path):
    net = tn.Sequential([Smoother(), tn.Conv1D(2, 1)], (2, 6), seed=0)
    x = np.random.default_rng(0).normal(size=(32, 2, 9)).astype(np.float32)
    history = net.fit(x, np.roll(x, 1, -1) / 2, loss="mse", optimizer=tn.Adam(0.03), epochs=40, progress=False)
    assert history["loss"][-1] < history["loss"][0] / 3
    net.save(tmp_path / "net.safetensors")
    np.testing.assert_array_equal(tn.load(tmp_path / "net.safetensors").predict(x), net.predict(x))
    np.testing.assert_allclose(net.quantize(x, tolerance=None).predict(x), net.predict(x), atol=0.05)
    net.export_onnx(tmp_path / "net.onnx")
    assert_same(run_onnx(tmp_path / "net.onnx", x), [net.predict(x)])


def test_a_scan_between_layers_is_one_stage_of_a_model():
    x, mix = tn.Input((3, 4)), tn.Dense(3)
    net = tn.Graph(x, tn.Dense(2, name="head")(ops.scan(lambda h, step: (mix(h + step), None), np.zeros(3), x)[0]))
    assert list(net.layer_outputs(np.ones((1, 3, 4)))) == ["head"]
    assert "scan_final" in str(net.profile(np.ones((1, 3, 4)), repeats=1))


def test_a_model_file_holds_only_so_many_scans(tmp_path):
    x = y = tn.Input(2)
    for _ in range(101):
        y = ops.scan(lambda total, step: (total + step, total), 0.0, y)[1]
    with pytest.raises(ValueError, match="the limit for a model file"):
        tn.Graph(x, y, backend="numpy").save(tmp_path / "net")


def test_a_fuzzed_file_is_refused_or_works(tmp_path):
    x = tn.Input((2, 3))
    total, y = ops.scan(lambda h, step: (h + step, h), np.zeros(2), x)
    net = tn.Graph(x, ops.scan(lambda h, step: (h * step + total, h), total, y, reverse=True), backend="numpy")
    assert fuzz(net, tmp_path / "file", seed=0, rounds=150) > 0


def leaked(x):
    inside = []
    ops.scan(lambda h, step: (inside.append(h + step) or h, None), np.zeros(2), x)
    return inside[0]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda x: ops.scan(lambda h, s: (ops.concat(h, s), h), np.zeros(2), x), r"starts with shape \(2,\)"),
        (lambda x: ops.scan(lambda h, s: ((h, h), h), np.zeros(2), x), "its cell returns 2"),
        (lambda x: ops.scan(lambda h, s: h + s, np.zeros(2), x), "must return"),
        (lambda x: ops.scan(lambda h, s: (h + s[0] + s[1], h), np.zeros(2), (x, x[:, 1:])), "one length"),
        (lambda x: ops.scan(lambda h, s: (ops.dropout(h, rate=0.5), h), np.zeros(2), x), "random numbers"),
        (lambda x: ops.scan(lambda h, s: (h + ops.sum(s, batch=True), h), np.zeros(2), x), "over the batch"),
        (lambda x: ops.scan(lambda h, s: (tn.GRU(2)(x, h), h), np.zeros(2), x), "inside the cell of another"),
        (lambda x: ops.scan(lambda h, s: ops.scan(lambda *a: a, h, x), np.zeros(2), x), "inside the cell of another"),
        (leaked, "used outside it"),
    ],
)
def test_misuse_is_refused(build, message):
    x = tn.Input((2, 3))
    with pytest.raises((ValueError, TypeError), match=message):
        tn.Graph(x, build(x), backend=get_backend("numpy")).predict(np.ones((2, 2, 3)))


def test_a_failed_step_names_the_scan():
    x = tn.Input((1, 300))
    net = tn.Graph(x, tn.Dense(1)(ops.scan(lambda h, step: (2 * h + step, None), np.zeros(1), x)[0]))
    with pytest.raises(tn.NonFiniteError, match="infinity arose in a scan"):
        net.fit(np.ones((2, 1, 300)), np.ones((2, 1)), loss="mse")
