"""`export_c`, as a user compiles it. .ci/c_export runs the whole case table, with sanitizers and on other targets."""

import ctypes
import re
import subprocess

import numpy as np
import pytest

import tinynet as tn
from tests.helpers import c_programs
from tests.helpers.c_programs import STRICT_C99, WARNINGS, run
from tests.helpers.cases import CASES
from tests.helpers.parity import Formula
from tinynet import ops
from tinynet.interop.c.kernels import KERNELS, VIEWS
from tinynet.interop.c.scalar_math import EXPRESSIONS
from tinynet.ir.tensor import OPS, Spec, constant, input_, private_op
from tinynet.ir.variable import variable
from tinynet.ops import modes, reductions
from tinynet.ops.integer import dequantize_linear, quantize_linear
from tinynet.ops.pointwise import broadcast
from tinynet.ops.scan import SCAN_OPS
from tinynet.quantization.linear import int8_linear, variable_with_value

SAMPLE_STRIDE = 14  # The suite takes every so many cases of the table.


def compiled(net, folder, **options):
    """Export and compile a model. Return the report, and a function from one array for each input to the outputs."""
    report = net.export_c(folder / "model.c", **options)
    run("cc", *STRICT_C99, "-shared", "-fPIC", "model.c", "-o", "model.so", "-lm", cwd=folder)
    library = ctypes.CDLL(str(folder / "model.so"))

    def predict(*inputs, dtype=np.float32, state=(), seed=()):
        outputs = [np.empty(y.shape, dtype) for y in net.outputs]
        arrays = [*map(np.ascontiguousarray, inputs), *outputs, *state, np.full(report.workspace_bytes, 255, np.uint8)]
        library.model_predict(*(ctypes.c_void_p(array.ctypes.data) for array in arrays), *seed)
        return outputs

    return report, predict


def macro(folder, name):
    return re.search(rf"#define MODEL_{name} (\{{.*\}}|\S+)", (folder / "model.h").read_text("utf-8"))[1]


def samples(count, *shape):
    return np.random.default_rng(0).normal(size=(count, *shape)).astype(np.float32)


def small_classifier():
    layers = [
        tn.Conv2D(16, 3, padding="same", activation="relu"),
        tn.MaxPool2D(2),
        tn.Conv2D(32, 3, padding="same", activation="relu"),
        tn.AvgPool2D(12),
        tn.Flatten(),
        tn.Dense(4),
    ]
    return tn.Sequential(layers, (2, 24, 24), backend="numpy", seed=0)


def test_a_sample_of_the_case_table(tmp_path):
    cases = CASES[::SAMPLE_STRIDE]
    jobs = [*map(c_programs.prediction_job, cases), *(c_programs.gradient_job(c) for c in cases[::3] if c.trains)]
    c_programs.write_program(jobs, tmp_path)
    run("cc", *STRICT_C99, "main.c", "-lm", cwd=tmp_path)
    run("./a.out", cwd=tmp_path)
    c_programs.check_outputs(jobs, tmp_path)


def test_every_primitive_has_code():
    packages = ("tinynet.ir.", "tinynet.ops.")
    primitives = {op for op in OPS.values() if not op.composite and op.rule.__module__.startswith(packages)}
    resolved = {
        input_,
        constant,
        variable,
        reductions.batch_size,
        modes.by_mode,
        modes.track,
        modes.random,
        OPS["grad"],
    }
    assert primitives.difference(EXPRESSIONS, VIEWS, KERNELS, reductions.REDUCTIONS, SCAN_OPS) == resolved


def test_an_unknown_primitive_is_refused_by_name(tmp_path):
    @private_op
    def mystery(x):
        return Spec(x.shape, x.batched)

    with pytest.raises(ValueError, match="no code for these ops: mystery"):
        tn.Sequential([Formula(mystery)], 3).export_c(tmp_path / "model.c")
    assert not list(tmp_path.iterdir())


def test_several_inputs_and_outputs_of_every_kind(tmp_path):
    a, b, unused = tn.Input((2, 5)), tn.Input((5,)), tn.Input((1,))
    y = tn.Conv1D(3, 2)(a * b)
    net = tn.Graph([a, b, unused], [y, y, a, ops.sum(y), a[:, ::-2]], backend="numpy")
    x = samples(1, 2, 5), samples(1, 5), samples(1, 1)
    report, predict = compiled(net, tmp_path)
    for actual, expected in zip(predict(*x), net.predict(x), strict=True):
        np.testing.assert_allclose(actual, expected[0], atol=1e-6)
    assert (macro(tmp_path, "INPUT_1_SHAPE"), macro(tmp_path, "OUTPUT_2_SIZE")) == ("{2, 5}", "12")
    assert int(macro(tmp_path, "WORKSPACE_BYTES")) == report.workspace_bytes
    assert report.ram_bytes == report.workspace_bytes + 4 * (16 + 12 + 12 + 10 + 1 + 6)
    assert report.flash_bytes == 4 * (3 * 2 * 2 + 3)


def test_a_scan_is_a_loop_whose_states_may_swap(tmp_path):
    def fibonacci(x):
        start = np.ones((2, 2)), x[..., 0]
        (a, _), y = ops.scan(
            lambda s, step: ((s[1], ops.transpose(s[0], axes=(1, 0))), s[0] * step), start, x, reverse=True
        )
        return y + ops.reshape(a, shape=(2, 2, 1))

    layers = [Formula(fibonacci), tn.Reshape((4, -1)), tn.LSTM(3, bidirectional=True)]
    net, x = tn.Sequential(layers, (2, 2, 50), backend="numpy", seed=0), samples(1, 2, 2, 50)
    _, predict = compiled(net, tmp_path)
    np.testing.assert_allclose(predict(x[0])[0], net.predict(x)[0], atol=1e-6)
    assert (tmp_path / "model.c").read_text("utf-8").count("\n") < 1000


@pytest.mark.parametrize("steps", [1, 3])
def test_a_stream_gives_the_outputs_of_the_whole_sequence(tmp_path, steps):
    layers = [tn.Conv1D(8, 3, padding="causal", dilation=2, activation="relu"), tn.LSTM(3, sequences=True)]
    net, x = tn.Sequential(layers, (2, 9), backend="numpy", seed=0), samples(1, 2, 9)
    _, predict = compiled(net, tmp_path, stream=steps, self_test=True)
    state = np.zeros(int(macro(tmp_path, "STATE_SIZE")), np.float32)
    for chunk, expected in zip(np.split(x[0], 9 // steps, 1), np.split(net.predict(x)[0], 9 // steps, 1), strict=True):
        np.testing.assert_allclose(predict(chunk, state=[state])[0].flat[: expected.size], expected.flat, atol=1e-6)
    run("cc", *STRICT_C99, "model.c", "model_test.c", "-lm", cwd=tmp_path)
    assert "passed" in run("./a.out", cwd=tmp_path)


def test_elementwise_functions_over_the_whole_range(tmp_path):
    magnitudes = np.concatenate(
        [np.geomspace(1e-30, 1e30, 200), np.linspace(0, 110, 441), [2**23 - 0.5, np.inf, np.nan]]
    )
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    functions = {ops.exp: np.exp, ops.tanh: np.tanh, ops.floor: np.floor, ops.sigmoid: lambda v: 1 / (1 + np.exp(-v))}
    functions[ops.relu] = lambda v: np.maximum(v, 0)
    given = tn.Input(x.shape)
    _, predict = compiled(tn.Graph(given, [op(given) for op in functions], backend="numpy"), tmp_path)
    with np.errstate(over="ignore"):
        for actual, function in zip(predict(x), functions.values(), strict=True):
            np.testing.assert_allclose(actual, np.float32(function(np.float64(x))), rtol=5e-7, atol=1e-38)


def test_a_long_sum_keeps_its_precision(tmp_path):
    x = np.full(1_000_000, 0.1, np.float32)
    _, predict = compiled(tn.Sequential([Formula(ops.mean)], x.shape, backend="numpy"), tmp_path)
    assert predict(x)[0] == pytest.approx(0.1, rel=1e-6)


def test_int8_tensors_take_one_byte_inside_and_at_the_ports(tmp_path):
    x = samples(4, 2, 24, 24)
    net = small_classifier().quantize(x, tolerance=None)
    expected = net.predict(x[:1])[0]
    scale = float(np.abs(expected).max() / 127)
    report, predict = compiled(net, tmp_path, int8_input=True, int8_output=scale, self_test=x)
    assert report.workspace_bytes < 16 * 24 * 24 + 16 * 12 * 12 + 256  # the first two results, as bytes
    assert report.flash_bytes < 1.2 * (16 * 18 + 32 * 144 + 4 * 32)
    steps = np.rint(x[0] / float(macro(tmp_path, "INPUT_SCALE").rstrip("f"))).astype(np.int8)
    np.testing.assert_allclose(predict(steps, dtype=np.int8)[0], expected / scale, atol=0.6)
    run("cc", *STRICT_C99, "model.c", "model_test.c", "-lm", cwd=tmp_path)
    assert "passed" in run("./a.out", cwd=tmp_path)


@pytest.mark.parametrize("zero_point", [None, -100])
def test_int8_layers_read_constants_that_are_joined_to_their_input(zero_point, tmp_path):
    """Coordinates and first states are such constants. Each of them reaches the rounding by another way."""
    grid, x = np.linspace(0, 3, 24).reshape(1, 4, 6), abs(samples(3, 2, 4, 6))
    weight = variable_with_value("weight", np.int8(20 * samples(2, 5, 1, 1)), dtype="int8")

    def formula(x):
        for_each_sample = broadcast(grid, shape=grid.shape, batched=True)
        turned = ops.transpose(for_each_sample.reshape(1, 6, 4), axes=(0, 2, 1))
        joined = ops.concat(x, x[:1] * 0 + grid, for_each_sample, turned), ops.concat(*[for_each_sample] * 5)
        return sum(
            int8_linear(ops.conv(y, np.ones(weight.shape)), weight, 0.01, 0.02, zero_point=zero_point) for y in joined
        )

    net = tn.Graph(sample := tn.Input(x.shape[1:]), formula(sample), backend="numpy")
    np.testing.assert_allclose(compiled(net, tmp_path)[1](x[0])[0], net.predict(x)[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("unsigned", [False, True])
def test_simulated_8_bit_tensors_are_stored_as_bytes(tmp_path, unsigned):
    grid = {"scale": 0.02, "zero_point": 100, "unsigned": unsigned}
    layers = [
        Formula(lambda x: dequantize_linear(quantize_linear(x, **grid), **grid)),
        tn.MaxPool1D(2),
        Formula(lambda x: quantize_linear(x, **grid)),
    ]
    net, x = tn.Sequential(layers, (4, 500), backend="numpy"), samples(1, 4, 500)
    report, predict = compiled(net, tmp_path, int8_output=not unsigned)
    np.testing.assert_array_equal(predict(x[0], dtype=np.float32 if unsigned else np.int8)[0], net.predict(x)[0])
    assert report.workspace_bytes <= 2048 + 1024


def test_random_numbers_follow_from_the_seed_as_from_the_count_of_calls(tmp_path):
    net, x = tn.Sequential([Formula(lambda x: x + ops.normal(x))], (3, 4), backend="numpy", seed=0), samples(1, 3, 4)
    _, predict = compiled(net, tmp_path)
    for seed in range(2):
        np.testing.assert_allclose(predict(x[0], seed=[seed])[0], net.predict(x)[0], atol=1e-5)


def test_two_models_with_hostile_names_in_one_cpp_program(tmp_path):
    name = "*/\n#error $x ??/\\\n/* é %s"
    net = tn.Sequential([tn.Dense(3, name=name, activation="tanh")], 2, name=name, backend="numpy")
    net.export_c(tmp_path / "2 a-b$.c", self_test=True)
    net.export_c(tmp_path / "other.c", name="int", self_test=True)
    (tmp_path / "main.cpp").write_text(
        '#define TINYNET_NO_MAIN\n#include "2 a-b$_test.c"\n#include "other_test.c"\n#include "other.c"\n'
        "int main() { return model_2_a_b_self_test() + int_self_test(); }\n"
    )
    run("cc", *STRICT_C99, "-c", "2 a-b$.c", "-o", "first.o", cwd=tmp_path)
    run("c++", *WARNINGS, "main.cpp", "first.o", cwd=tmp_path)
    run("./a.out", cwd=tmp_path)
    kinds = {line.split()[-2] for line in run("nm", "first.o", cwd=tmp_path).splitlines()}
    assert kinds.isdisjoint("bBdDC")  # no writable data


def test_the_self_test_notices_other_weights(tmp_path):
    net = tn.Sequential([tn.Dense(3)], 2, backend="numpy")
    net.export_c(tmp_path / "model.c", self_test=True)
    net.layers[0].bias = net.layers[0].bias + 0.001
    net.export_c(tmp_path / "model.c")
    run("cc", "model.c", "model_test.c", "-lm", cwd=tmp_path)
    done = subprocess.run(["./a.out"], cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (1, "model: FAILED, 3 wrong values\n")


@pytest.mark.parametrize(
    ("path", "options", "message"),
    [
        ("model.h", {}, "ends in .c"),
        ('a"b.c', {}, "cannot include a header"),
        ("model.c", {"name": "a-b"}, "C identifier"),
        ("model.c", {"stream": 0}, "stream"),
        ("model.c", {"int8_input": True}, "give the scale instead"),
        ("model.c", {"int8_output": True}, "give a scale instead"),
        ("model.c", {"int8_input": [1, 1]}, "one for each of 1 inputs"),
        ("model.c", {"int8_input": -1}, "int8_input"),
        ("model.c", {"self_test": -np.ones((1, 2))}, "not finite"),
    ],
)
def test_bad_arguments_write_nothing(tmp_path, path, options, message):
    with pytest.raises(ValueError, match=message):
        tn.Sequential([Formula(ops.log)], 2, backend="numpy").export_c(tmp_path / path, **options)
    assert not list(tmp_path.iterdir())


def test_each_form_of_convolution_at_awkward_sizes(tmp_path):
    """Along rows, with patches in place and at the padding, and depthwise with a border."""
    x = tn.Input((3, 19, 35))
    wide = tn.Conv2D(10, (2, 3), padding=[(2, 0), (0, 3)], dilation=(1, 2), activation="relu")(x)
    outputs = [
        tn.Conv2D(2, (3, 2), padding=[(0, 4), (3, 1)], dilation=2)(wide),
        tn.Deconv2D(7, (2, 4), padding=[(1, 0), (4, 1)], activation="tanh")(x),
        tn.Deconv2D(9, 3, stride=2, padding=1)(wide),
        tn.Conv2D(9, (5, 2), padding=(2, 0))(x[:, :2] * 2),  # taller than its input
        tn.GlobalMaxPool2D()(tn.Conv2D(10, (3, 5), groups=10, stride=(2, 1), padding="same")(wide)),
    ]
    net, values = tn.Graph(x, outputs, backend="numpy", seed=0), samples(1, 3, 19, 35)
    for got, expected in zip(compiled(net, tmp_path)[1](values[0]), net.predict(values), strict=True):
        np.testing.assert_allclose(got, expected[0], atol=1e-5)
