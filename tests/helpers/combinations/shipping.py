"""What is done with a trained model. A conversion gives a new model, and a use gives numbers. Each is checked."""

import copy
import ctypes
import pickle
import warnings

import numpy as np

import tinynet as tn
from tests.helpers.c_programs import STRICT_C99, run
from tests.helpers.combinations.comparing import TOLERANCES, assert_close, may_refuse
from tests.helpers.runtimes import export_ncnn_at_any_or_one_size, onnx_session, run_ncnn, run_onnx
from tinynet.backends.numpy import NumpyBackend
from tinynet.ir.tensor import topological
from tinynet.ops.integer import note_result_grid

QUANTIZE_TOLERANCE = 0.05
INT8_STEP = 0.05  # of the largest output: what a few values that land on a neighbouring step may do to a sample
HALF = 4  # the steps of a first chunk, which is a multiple of every stride


def definition(net, x):
    """The model's outputs in float64."""
    backend = net.backend
    try:
        return net.to(NumpyBackend(np.float64)).predict(x)
    finally:
        net.to(backend, precision=backend.precision)


def is_int8(net):
    return any(array.dtype == np.int8 for array in net.weights.values())


def rounds(net):
    """Whether a model rounds to steps, as do int8 layers and those that a file spells out in floats."""
    inference = net.inference(tuple(x.shape for x in net.inputs))
    return is_int8(net) or any(node.op is tn.ops.floor for node in topological(inference.outputs))


def assert_outputs(actual, net, x, what, precision="float32"):
    """An int8 value near a tie may land on either step, so only the typical sample must then be as close as usual."""
    expected = definition(net, x)
    assert_close(actual, expected, INT8_STEP if rounds(net) else TOLERANCES[precision], what)
    errors = abs(actual - expected).reshape(len(x), -1).max(1) / abs(expected).max()
    assert np.median(errors) <= TOLERANCES[precision], f"{what}: a typical sample is off by {np.median(errors):.2g}"


def _checked(result, net, x, what):
    assert_outputs(definition(result, x), net, x, what)
    return result


# Conversions


def saved(net, x, folder, rng):
    net.save(folder / "model.safetensors")
    loaded = tn.load(folder / "model.safetensors", net.backend)
    assert loaded.classes == net.classes
    assert_close(loaded.predict(x), net.predict(x), 0, "the loaded model")
    return loaded


def pickled(net, x, folder, rng):
    result = pickle.loads(pickle.dumps(net)) if rng.random() < 0.5 else copy.deepcopy(net)
    assert_close(result.predict(x), net.predict(x), 0, "the copy")
    return result


def reloaded(net, x, folder, rng):
    """A copy whose weights are wiped, and then taken from a file, a dict or the model."""
    result = copy.deepcopy(net)
    result.load_weights({name: np.ones_like(array) for name, array in net.weights.items()})
    result.predict(x)  # so that there is a plan to go stale
    net.save(path := folder / "weights.safetensors")
    ways = [lambda: result.load_weights(path), lambda: result.load_weights(net.weights), lambda: result.copy_from(net)]
    with may_refuse("copy"):
        rng.choice(ways)()
    assert_outputs(result.predict(x), net, x, "the reloaded model", net.precision)
    return result


def cut(net, x, folder, rng):
    outputs = net.layer_outputs(x)
    names = [name for name in outputs if not name.endswith("]")]  # Such a name is one of a layer's several outputs.
    name = rng.choice(names[len(names) // 2 :])
    part = net.until(name)
    assert_outputs(outputs[name], part, x, f"the model until {name}", net.precision)
    return part


def quantized(net, x, folder, rng):
    with may_refuse("quantize"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "every layer stays float32")
        small = net.quantize(x, per_channel=rng.random() < 0.8, tolerance=QUANTIZE_TOLERANCE)
    expected = definition(net, x)
    error = np.linalg.norm(definition(small, x) - expected) / np.linalg.norm(expected)
    assert error <= QUANTIZE_TOLERANCE, f"the int8 model is off by {error:.2g}"
    assert small.classes == net.classes
    return small


def _run_onnx(path, x, **options):
    return run_onnx(path, x if x.dtype == np.int64 else np.float32(x), signed_weights=True, **options)[0]


def through_onnx(net, x, folder, rng):
    path = folder / "model.onnx"
    with may_refuse("onnx"):
        net.export_onnx(path, any_size=rng.random() < 0.7, opset=rng.choice([None, None, 13, 17, 20]))
    loaded = tn.load_onnx(path, net.backend, input_shape=x.shape[1:])
    assert_outputs(_run_onnx(path, x, optimized=not is_int8(net)), loaded, x, "ONNX Runtime")
    if is_int8(net):  # Its integer kernels round the biases too.
        assert_close(_run_onnx(path, x), definition(loaded, x), INT8_STEP, "ONNX Runtime in integers")
    if any(node.op is note_result_grid for node in topological(net.outputs)):  # The file rounds more than the model.
        assert_close(definition(loaded, x), definition(net, x), 2 * QUANTIZE_TOLERANCE, "load_onnx")
        return loaded
    return _checked(loaded, net, x, "load_onnx")


def through_ncnn(net, x, folder, rng):
    with may_refuse("ncnn"):
        export_ncnn_at_any_or_one_size(net, folder / "model")
    assert_outputs(run_ncnn(folder / "model", x)[0], net, x, "ncnn")
    return _checked(tn.load_ncnn(folder / "model", net.backend, input_shape=x.shape[1:]), net, x, "load_ncnn")


def fine_tuned(net, x, folder, rng):
    """A new head on a copy of the model, which is frozen if it is int8, and trains too otherwise."""
    shape = net.outputs[0].shape

    def trained(backend):
        base = copy.deepcopy(net)
        base.trainable = not is_int8(net)
        head = getattr(tn, f"Conv{len(shape) - 1}D")(2, 1) if len(shape) > 1 else tn.Dense(2)
        result = tn.Sequential([base, tn.Activation("tanh"), head], x.shape[1:], backend=backend, seed=0)
        y, optimizer = np.ones((len(x), 2, *shape[1:])), tn.SGD(0.02, ema_decay=0.5)
        result.fit(x, y, loss="mse", optimizer=optimizer, batch_size=len(x) // 2, progress=False)
        return result

    result = trained(net.backend)
    tolerance = INT8_STEP if rounds(net) else TOLERANCES[net.precision]
    assert_close(definition(result, x), definition(trained("numpy"), x), tolerance, "the fine-tuned model")
    return result


CONVERSIONS = [saved, pickled, reloaded, cut, fine_tuned, *[quantized, through_onnx] * 2, through_ncnn]


# Uses


def predicts(net, x, folder, rng):
    for rows in (x, x[:3]):
        assert_outputs(net.predict(rows), net, rows, "predict", net.precision)


def takes_a_longer_input(net, x, folder, rng):
    """So do its saved copy and, unless it fixes the sizes, its ONNX file."""
    x = np.concatenate([x, x[::-1, ..., :HALF]], -1)
    with may_refuse("size"):
        assert_outputs(net.predict(x), net, x, "a longer input", net.precision)
    saved(net, x, folder, rng)
    with may_refuse("onnx"):
        net.export_onnx(path := folder / "free.onnx")
    if not isinstance(onnx_session(path).get_inputs()[0].shape[-1], int):
        tolerance = 2 * QUANTIZE_TOLERANCE if rounds(net) else TOLERANCES["float32"]
        assert_close(_run_onnx(path, x), definition(net, x), tolerance, "a longer input in ONNX Runtime")


def _joined(first, second, whole):
    """The outputs for a whole sequence from those of its two chunks. One without a time axis is that of the end."""
    return second if second.shape == whole.shape else np.concatenate([first, second], -1)


def streams(net, x, folder, rng):
    with may_refuse("stream"):
        stream = net.stream()
        stream.push(x[::-1, ..., :HALF])
    stream.reset()
    chunks = stream.push(x[..., :HALF]), stream.push(x[..., HALF:])
    assert_outputs(_joined(*chunks, net.predict(x)), net, x, "the stream", net.precision)


def _compiled(net, folder, **options):
    """A function from one sample, the output's shape and any state to the output of the exported C."""
    report = net.export_c(folder / "model.c", **options)
    library = folder / f"model{len(list(folder.glob('*.so')))}.so"  # A name that was loaded once is not read again.
    run("cc", *STRICT_C99, "-shared", "-fPIC", "model.c", "-o", library.name, "-lm", cwd=folder)
    function = ctypes.CDLL(str(library)).model_predict

    def predict(sample, shape, *state):
        output, workspace = np.empty(shape, np.float32), np.full(report.workspace_bytes, 255, np.uint8)
        arrays = np.ascontiguousarray(sample, np.float32), output, *state, workspace
        function(*(ctypes.c_void_p(array.ctypes.data) for array in arrays))
        return output

    return predict, report


def runs_as_c(net, x, folder, rng):
    predict, _ = _compiled(net, folder)
    assert_outputs(np.stack([predict(sample, net.outputs[0].shape) for sample in x]), net, x, "C")


def streams_as_c(net, x, folder, rng):
    with may_refuse("stream"):
        shape = net.stream().push(x[..., :2]).shape[1:]
    (predict, report), results = _compiled(net, folder, stream=2), []
    for sample in x:
        state = np.zeros(report.ram_bytes, np.uint8)  # The state is a part of the RAM.
        chunks = [predict(sample[..., t : t + 2], shape, state) for t in range(0, x.shape[-1], 2)]
        results.append(chunks[-1] if shape == net.outputs[0].shape else np.concatenate(chunks, -1))
    assert_outputs(np.stack(results), net, x, "the stream in C")


USES = [predicts, takes_a_longer_input, streams, runs_as_c, streams_as_c, through_onnx, through_ncnn]
