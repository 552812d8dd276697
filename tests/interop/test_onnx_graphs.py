"""ONNX graphs that move the batch axis, leave sizes free, branch, index or recur give what ONNX Runtime gives."""

import os

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.links import link
from tests.helpers.onnx_files import onnx
from tests.helpers.runtimes import assert_same, predict, samples
from tests.helpers.support import require


def parsed(text, opset=17, **constants):
    """The content of a file, from ONNX's text syntax. A tuple among the constants is the shape of random weights."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "ai.onnx.ml" : 1, "local" : 1]>'
    model, rng = onnx.parser.parse_model(header + text), np.random.default_rng(0)
    for name, value in constants.items():
        array = np.float32(rng.normal(0, 0.4, value)) if isinstance(value, tuple) else np.array(value)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model.SerializeToString()


def graph(shape, body, opset=17, **constants):
    return parsed(f"g (float[{shape}] x) => (float[] y) {{ {body} }}", opset, **constants)


def run_onnx(content, *arrays):
    runtime = require("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = runtime.InferenceSession(content, options)
    return session.run(None, {info.name: array for info, array in zip(session.get_inputs(), arrays, strict=True)})


def assert_matches(net, content, *arrays):
    assert_same(predict(net, *arrays), [np.float32(y) for y in run_onnx(content, *arrays)])


def exported(net, folder):
    net.export_onnx(folder / "again.onnx")
    return (folder / "again.onnx").read_bytes()


BATCH = "s = Shape(x) b = Slice(s, zero, one)"
# Each takes samples of (4, 6), and must work for any batch size.
MOVING_THE_BATCH = {
    "qkv": (
        "r = Reshape(x, a) t = Transpose<perm=[2,0,1,3]>(r) q = Gather(t, i) k = Gather(t, j) "
        "u = Transpose<perm=[0,2,1]>(k) y = MatMul(q, u)",
        {"a": [0, 4, 3, 2], "i": 0, "j": -1},
    ),
    "channel shuffle": (
        "r = Reshape(x, a) t = Transpose<perm=[1,0,2]>(r) u = Reshape(t, c) y = Gather(u, i)",
        {"a": [-1, 2, 6], "c": [2, -1, 2, 6], "i": 1},
    ),
    "rows behind the steps": (
        "t = Transpose<perm=[1,0,2]>(x) r = Reshape(t, a) m = Gemm(r, w, c) u = Reshape(m, d) "
        "y = Transpose<perm=[1,0,2]>(u)",
        {"a": [-1, 6], "w": (6, 5), "c": (5,), "d": [4, -1, 5]},
    ),
    "convolution of each row": (
        "r = Reshape(x, a) c = Conv(r, w) y = Reshape(c, d)",
        {"a": [-1, 1, 6], "w": (2, 1, 3), "d": [-1, 4, 8]},
    ),
    "joined batches": (
        "n = Neg(x) c = Concat<axis=0>(x, n) m = MatMul(c, w) t = Tanh(m) p, q = Split(t) y = Mul(p, q)",
        {"w": (6, 2)},
    ),
    "batch as columns": ("f = Flatten(x) t = Transpose(f) m = MatMul(w, t) y = Transpose(m)", {"w": (3, 24)}),
    "einsum": ('y = Einsum<equation="bij,jk,bil->blk">(x, w, x)', {"w": (6, 2)}),
    "class token": (
        f"{BATCH} d = Concat<axis=0>(b, rest) e = Expand(token, d) y = Concat<axis=1>(e, x)",
        {"rest": [1, 1], "token": (1, 1, 6)},
    ),
    "a row of each sample": (
        f"{BATCH} n = Squeeze(b) r = Range(i, n, j) o = Mul(r, rows) m = ReduceMax<axes=[2], keepdims=0>(x) "
        "p = ArgMax<axis=1, keepdims=0>(m) k = Add(p, o) f = Flatten<axis=2>(x) y = Gather(f, k)",
        {"i": 0, "j": 1, "rows": 4},
    ),
    "gather by data": ("p = ArgMin<axis=1>(x) y = GatherElements<axis=1>(x, p)", {}),
    "dynamic quantization": ("q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)", {}),
    "maximum of all": ("m = ReduceMax<keepdims=0>(x) y = Sub(x, m)", {}),
}


@pytest.mark.parametrize("name", MOVING_THE_BATCH)
def test_graphs_that_move_the_batch_axis(name, tmp_path):
    body, constants = MOVING_THE_BATCH[name]
    content, x = graph("N,4,6", body, zero=[0], one=[1], **constants), samples(3, 4, 6)
    net = tn.load_onnx(content, "numpy")
    assert_matches(net, content, x)
    assert_matches(net, exported(net, tmp_path), x)


def test_a_fixed_batch_takes_any_number_of_samples():
    body = "r = Reshape(x, a) t = Transpose<perm=[1,0,2]>(r) u = Add(t, c) y = ReduceSum<keepdims=0>(u, zero)"
    content = graph("2,6", body, a=[2, 2, 3], c=np.float32([[[1, 2, 3]] * 2]), zero=[0])
    x = samples(6, 6)
    expected = np.concatenate([run_onnx(content, pair)[0] for pair in np.split(x, 3)])
    assert_same(predict(tn.load_onnx(content, "numpy"), x), [expected])


@pytest.mark.parametrize(("shape", "options"), [("1,6", {}), ("N,6", {"per_sample": True})])
def test_a_file_for_one_sample_may_do_anything_along_its_first_axis(shape, options):
    body = "r = Reshape(x, a) m = Softmax<axis=0>(r) t = Transpose(m) y = Reshape(t, row)"
    content, x = graph(shape, body, a=[-1, 2], row=[1, -1]), samples(3, 6)
    expected = np.concatenate([run_onnx(content, sample[None])[0] for sample in x])
    assert_same(predict(tn.load_onnx(content, "numpy", **options), x), [expected])


def test_a_free_batch_that_only_works_for_one_sample():
    content, x = graph("N,2,3", "r = Reshape(x, row) y = MatMul(r, w)", row=[1, -1], w=(6, 2)), samples(3, 2, 3)
    expected = np.concatenate([run_onnx(content, sample[None])[0] for sample in x])
    assert_same(predict(tn.load_onnx(content, "numpy"), x), [expected])


HALVED = "p = MaxPool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x) s = Shape(x)"
# Each takes images of two channels and any size.
FREE_SIZES = {
    "nearest to a shape": (f"{HALVED} y = Resize(p, , , s)", {}),
    "bicubic to a shape": (f'{HALVED} y = Resize<mode="cubic">(p, , , s)', {}),
    "fractional scale": ('y = Resize<mode="linear">(x, , k)', {"k": np.float32([1, 1, 1.5, 0.7])}),
    "grid": ("t = Transpose<perm=[0,2,3,1]>(x) y = GridSample(x, t)", {}),
    "spectrogram": ("r = Reshape(x, a) y = STFT(r, step, window)", {"a": [0, -1, 1], "step": 3, "window": (8,)}),
    "rows of cells": ("t = Transpose<perm=[0,2,3,1]>(x) y = Reshape(t, a)", {"a": [0, -1, 2]}),
    "tokens and back": (
        "r = Reshape(x, a) t = Transpose<perm=[0,2,1]>(r) g = MatMul(t, r) m = Softmax(g) u = MatMul(r, m) "
        "s = Shape(x) y = Reshape(u, s)",
        {"a": [0, 2, -1]},
    ),
    "pad to a multiple": (
        "s = Shape(x) n = Neg(s) m = Mod(n, k) p = Concat<axis=0>(none, m) y = Pad(x, p)",
        {"k": [1, 1, 4, 4], "none": [0] * 4},
    ),
    "positions": (
        "s = Shape(x) w = Gather(s, last) r = Range(i, w, j) f = Cast<to=1>(r) n = Cast<to=1>(w) q = Div(f, n) "
        "a = Add(x, q) t = Trilu(a) y = CumSum<reverse=1>(t, last)",
        {"last": -1, "i": 0, "j": 1},
    ),
}


@pytest.mark.parametrize("name", FREE_SIZES)
def test_free_sizes_stay_free(name, tmp_path):
    body, constants = FREE_SIZES[name]
    content = graph("N,2,H,W", body, **constants)
    tn.load_onnx(content, "numpy", input_shape=(2, 4, 6)).save(tmp_path / "saved")
    net = tn.load(tmp_path / "saved", "numpy")
    for size in ((4, 6), (6, 4), (7, 3)):
        assert_matches(net, content, samples(2, 2, *size))


def test_a_channels_last_model_takes_any_height_and_trains_at_it():
    body = "t = Transpose<perm=[0,3,1,2]>(x) c = Conv(t, w) y = Transpose<perm=[0,2,3,1]>(c)"
    content, x = graph("N,H,W,3", body, w=(2, 3, 3, 3)), samples(2, 5, 7, 3)
    net = tn.load_onnx(content, "numpy")
    assert_matches(net, content, x)
    losses = net.fit(x, np.zeros((2, 3, 5, 2)), loss="mse", epochs=2, progress=False)["loss"]
    assert losses[1] < losses[0]


def test_a_branch_on_a_size_refuses_sizes_that_take_the_other_one():
    body = """s = Shape(x) w = Gather(s, last) c = Greater(w, limit)
        y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
            else_branch = b () => (float[] q) { q = Abs(x) }>"""
    content = graph("N,2,W", body, last=-1, limit=4)
    net = tn.load_onnx(content, "numpy")
    assert_matches(net, content, samples(2, 2, 5))
    with pytest.raises(ValueError, match="another path at this size"):
        net.predict(samples(2, 2, 4))


@pytest.mark.parametrize(
    ("shape", "body"),
    [
        ("N,2,W", "y = Squeeze(x)"),
        (
            "N,2,4",
            "u = Unsqueeze(x, one) s = Shape(u) w = Gather(s, last) n = Cast<to=1>(w) y = Div(u, n)",
        ),
    ],
)
def test_a_size_that_was_taken_as_a_number_is_guarded(shape, body):
    content = graph(shape, body, one=[1], last=-1)
    net = tn.load_onnx(content, "numpy", input_shape=(2, 4))
    assert_matches(net, content, samples(2, 2, 4))
    with pytest.raises(ValueError, match="cannot take"):
        net.predict(samples(2, 2, 1))


def test_a_mean_over_the_batch_is_never_read_as_one_over_each_sample():
    body = "m = ReduceMean<axes=[0]>(x) p = MaxPool<kernel_shape=[1]>(m) y = Sub(x, p)"
    content = graph("N,2,3", body)
    assert_matches(tn.load_onnx(content, "numpy"), content, samples(3, 2, 3))


def test_a_branch_on_a_scalar_input():
    content = parsed(
        """g (float[N,3] x, int64 rate) => (float[N,3] y) { c = Equal(rate, high) y = If(c)
        <then_branch = a () => (float[] p) { p = Sin(x) }, else_branch = b () => (float[] q) { q = Sign(x) }> }""",
        high=16000,
    )
    net = tn.load_onnx(content, "numpy")
    for rate in (8000, 16000):
        assert_matches(net, content, samples(2, 3), np.array(rate))


def test_a_transformer_with_ids_and_a_mask(backend, tmp_path):
    """Its layer norm and its GELU are spelled out, as before opset 17."""
    content = parsed(
        """g (int64[batch,T] ids, int64[batch,T] mask) => (float[batch,T,4] y) {
        s = Shape(ids) n = Slice(s, one, two) p = Slice(places, zero, n) e = Gather(table, ids) x = Add(e, p)
        m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) cc = Pow(c, square) v = ReduceMean<axes=[-1]>(cc) ve = Add(v, eps)
        d = Sqrt(ve) z = Div(c, d) zs = Mul(z, scale) h = Add(zs, shift)
        k = Transpose<perm=[0,2,1]>(h) scores = MatMul(h, k) u = Unsqueeze(mask, one) seen = Cast<to=9>(u)
        masked = Where(seen, scores, low) a = Softmax(masked) o = MatMul(a, h) f = MatMul(o, w)
        g = Div(f, root) r = Erf(g) r1 = Add(r, unit) fr = Mul(f, r1) y = Mul(fr, half) }""",
        **{"zero": [0], "one": [1], "two": [2], "places": (9, 4), "table": (7, 4), "scale": (4,), "shift": (4,)},
        **dict(
            zip(
                ["square", "eps", "low", "root", "unit", "half"],
                np.float32([2, 1e-5, -np.inf, 2**0.5, 1, 0.5]),
                strict=True,
            )
        ),
        w=(4, 4),
    )
    net = tn.load_onnx(content, backend, input_shape=[(3,), (3,)])
    assert [layer.kind for layer in net.layers] == ["embedding", "layernorm", "softmax", "conv"]
    assert net.layers[-1].activation == "gelu"
    x = np.array([[1, 6, 2, 0, 0], [3, 3, 4, 5, 1]]), np.array([[1, 1, 1, 0, 0], [1] * 5])
    assert_matches(net, content, *x)
    before = net.weights
    net.fit(x, np.ones((2, 5, 4)), loss="mse", progress=False)
    assert all((net.weights[name] != value).any() for name, value in before.items())


RECURRENT = [
    ("LSTM", 4, 'direction="bidirectional"', "lstm"),
    ("GRU", 3, "linear_before_reset=1", "gru"),
    ("RNN", 1, 'activations=["Relu"]', "rnn"),
    ("GRU", 3, 'direction="bidirectional"', "recurrent"),
    ("LSTM", 4, 'direction="reverse"', "recurrent"),
    (
        "LSTM",
        4,
        'clip=0.5, activations=["HardSigmoid", "Tanh", "Softsign"], activation_alpha=[0.2], activation_beta=[0.5]',
        "recurrent",
    ),
]


@pytest.mark.parametrize(("operator", "gates", "attributes", "kind"), RECURRENT)
def test_recurrent_operators_with_lengths_and_states(operator, gates, attributes, kind, tmp_path):
    directions = 1 + ("bidirectional" in attributes)
    content = parsed(
        f"""g (float[N,T,2] x, int32[N] lengths, float[{directions},N,3] h) => (float[] y, float[] last) {{
        t = Transpose<perm=[1,0,2]>(x) u, last = {operator}<hidden_size=3, {attributes}>(t, w, r, b, lengths, h)
        y = Transpose<perm=[2,0,1,3]>(u) }}""",
        w=(directions, 3 * gates, 2),
        r=(directions, 3 * gates, 3),
        b=(directions, 6 * gates),
    )
    net = tn.load_onnx(content, "numpy")
    assert [layer.kind for layer in net.layers if layer.variables] == [kind]
    net.save(tmp_path / "saved")
    x, lengths, h = samples(3, 4, 2), np.int32([4, 0, 2]), samples(3, directions, 3)
    y, last = run_onnx(content, x, lengths, h.swapaxes(0, 1))
    assert_same(predict(tn.load(tmp_path / "saved", "numpy"), x, lengths, h), [y, last.swapaxes(0, 1)])


def test_an_export_with_a_state_keeps_its_length_free(tmp_path):
    content = parsed(
        """g (float[N,T,2] x, float[1,N,3] h) => (float[] y) {
        t = Transpose<perm=[1,0,2]>(x) u, y = RNN<hidden_size=3>(t, w, r, , , h) }""",
        w=(1, 3, 2),
        r=(1, 3, 3),
    )
    again, arrays = exported(tn.load_onnx(content, "numpy"), tmp_path), (samples(2, 5, 2), samples(1, 2, 3))
    assert_same(run_onnx(again, *arrays), run_onnx(content, *arrays))


def test_a_file_with_the_steps_first_gives_a_warning_unless_its_batch_axis_is_named():
    body = "u = RNN<hidden_size=3>(x, w, r) y = Squeeze(u, one)"
    content, x = graph("T,batch,2", body, w=(1, 3, 2), r=(1, 3, 3), one=[1]), samples(4, 2, 2)
    with pytest.warns(UserWarning, match="batch_axis=1"):
        tn.load_onnx(content, "numpy")
    y = tn.load_onnx(content, "numpy", batch_axis=1).predict(x.swapaxes(0, 1))
    assert_same([y.swapaxes(0, 1)], run_onnx(content, x))


def test_integer_arithmetic_is_exact_or_refused():
    content = parsed("g (int64[N,6] x) => (int64[] y, int64[] z) { y = Div(x, d) z = Mod(x, d) }", d=[7, -7] * 3)
    net = tn.load_onnx(content, "numpy")
    assert_matches(net, content, np.array([[20, 20, -20, -21, 2**24 - 2, 0]]))
    with pytest.raises(ValueError, match=r"holds 16777217: .* 'x' in float32"):
        net.predict(np.full((1, 6), 2**24 + 1))
    with pytest.raises(ValueError, match="whole numbers above"):
        tn.load_onnx(parsed("g (int64[N,1] x) => (int64[] y) { y = Mul(x, prime) }", prime=2**31 - 1))


def test_a_pipeline_of_scikit_learn():
    content = parsed(
        """g (float[N,2] x) => (string[N] label, seq(map(string, float)) scores)
        <string[3] classes = {"a", "b", "c"}> {
        s = ai.onnx.ml.Scaler<offset=[1.0,2.0], scale=[0.5,2.0]>(x) m = MatMul(s, w) p = Softmax(m)
        i = ArgMax<axis=1>(p) f = ai.onnx.ml.ArrayFeatureExtractor(classes, i) label = Reshape(f, flat)
        scores = ai.onnx.ml.ZipMap<classlabels_strings=["a", "b", "c"]>(p) }""",
        w=(2, 3),
        flat=[-1],
    )
    x = samples(8, 2) + 1.5
    labels, scores = run_onnx(content, x)
    numbers, probabilities = tn.load_onnx(content, "numpy").predict(x)
    assert ["abc"[int(number)] for number in numbers] == labels.tolist()
    assert_same([probabilities], [np.float32([list(row.values()) for row in scores])])
    assert tn.load_onnx(content, "numpy", outputs="scores").classify(x).tolist() == labels.tolist()


def test_an_export_keeps_its_class_names(tmp_path):
    net = tn.Sequential([tn.Dense(2, name="scores")], 3)
    net.classes = ["no", "sí"]
    assert tn.load_onnx(exported(net, tmp_path)).classes == ("no", "sí")


def test_outputs_cut_a_graph_before_what_cannot_be_read():
    content = parsed(
        "g (float[N,3] x, float[N,1] z) => (int64[] y) { hidden = Relu(x) s = Add(hidden, z) y = NonZero(s) }"
    )
    x = samples(2, 3)
    np.testing.assert_array_equal(tn.load_onnx(content, "numpy", outputs=["hidden"]).predict(x), x.clip(0))
    with pytest.raises(ValueError, match="no node gives a value named 'hiden'; the nearest names are 'hidden'"):
        tn.load_onnx(content, outputs="hiden")


def test_unsorted_nodes_functions_and_loops():
    content = parsed(
        """g (float[N,3] x) => (float[N,3] y) {
        y = Loop(count, , f) <body = b (int64 i, bool c, float[] v) => (bool d, float[] u) {
            d = Identity(c) u = Mul(v, e) }>
        f = local.leak<slope=0.3>(e) e = Celu<alpha=2.0>(x) }
        <domain: "local", opset_import: ["" : 17]>
        leak <slope> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }""",
        count=3,
    )
    assert_matches(tn.load_onnx(content, "numpy"), content, samples(2, 3))


def test_a_function_that_calls_itself_is_refused():
    text = 'g (float[N,3] x) => (float[] y) { y = local.f(x) } <domain: "local"> f (a) => (b) { b = local.f(a) }'
    with pytest.raises(ValueError, match="nested more than 32 deep"):
        tn.load_onnx(parsed(text))


def test_a_loop_without_end_is_refused():
    body = "y = Loop(, , x) <body = b (int64 i, bool c, float[] v) => (bool c, float[] v) <float[2] w = {1, 2}> { }>"
    with pytest.raises(ValueError, match="more than the limit"):
        tn.load_onnx(graph("N,3", body))


def test_external_data_may_be_linked_as_in_a_model_hub(tmp_path):
    content, x = graph("N,3", "y = MatMul(x, w)", w=(3, 2)), samples(2, 3)
    blobs, snapshot, elsewhere = (tmp_path / name for name in ("blobs", "snapshot", "elsewhere"))
    for folder in (blobs, snapshot, elsewhere):
        folder.mkdir()
    onnx.save(
        onnx.load_from_string(content), blobs / "1", save_as_external_data=True, location="data", size_threshold=0
    )
    link(snapshot / "model.onnx", os.path.join("..", "blobs", "1"))
    link(snapshot / "data", (blobs / "data").rename(blobs / "2"))
    assert_matches(tn.load_onnx(snapshot / "model.onnx", "numpy"), content, x)
    with pytest.raises(ValueError, match="load it by its path"):
        tn.load_onnx((blobs / "1").read_bytes())
    (snapshot / "data").unlink()
    link(snapshot / "data", (blobs / "2").rename(elsewhere / "2"))
    with pytest.raises(ValueError, match="outside the model's folder"):
        tn.load_onnx(snapshot / "model.onnx")
