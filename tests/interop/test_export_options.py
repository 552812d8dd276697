"""Exports replace the original file: its names and types, an old opset, float16, and loops."""

import pickle

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.runtimes import assert_same, onnx_session, predict, run_ncnn, run_onnx, samples
from tests.helpers.support import require
from tinynet import ops
from tinynet.ops.sizes import INPUT_SIZE, SIZE_FUNCTIONS, with_sizes

onnx = require("onnx")


def endpoints(path):
    session = onnx_session(path)
    return [(value.name, value.type) for value in (*session.get_inputs(), *session.get_outputs())]


def sequential(shape, *layers):
    return tn.Sequential(layers, shape, backend="numpy", seed=0)


def test_names_and_types_survive_importing_saving_and_quantizing(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]>
    g (uint8[N, 2] pixels) => (float16[N, 2] scores, bool[N, 2] found) <float[2, 2] w = {1, -2, 3, 1}, float z = {0}> {
        x = Cast<to = 1>(pixels)  y = MatMul(x, w)  scores = Cast<to = 10>(y)  found = Greater(y, z)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "original")
    x = np.uint8([[1, 5], [200, 3]])
    tn.load_onnx(tmp_path / "original", "numpy").save(tmp_path / "saved")
    net = pickle.loads(pickle.dumps(tn.load(tmp_path / "saved", "numpy")))
    for model in (net.quantize(x, tolerance=None), net):
        model.export_onnx(tmp_path / "again")
        assert endpoints(tmp_path / "again") == endpoints(tmp_path / "original")
    np.testing.assert_equal(run_onnx(tmp_path / "again", x), run_onnx(tmp_path / "original", x))


def test_names_can_be_given_and_pass_between_formats(tmp_path):
    net = sequential(3, tn.Dense(2, name="x"))
    net.export_ncnn(tmp_path / "net", input_names="x", output_names=["/head/out:0"])
    tn.load_ncnn(tmp_path / "net", "numpy").export_onnx(tmp_path / "net.onnx")
    assert [name for name, _ in endpoints(tmp_path / "net.onnx")] == ["x", "/head/out:0"]
    for names, message in [(["a", "b"], "must be 1 in"), ("input", "must all differ"), ([3], "must be a name")]:
        with pytest.raises(ValueError, match=message):
            net.export_onnx(tmp_path / "net.onnx", output_names=names)


@pytest.mark.parametrize("opset", [None, 11, 13, 18, 22])
def test_every_opset_gives_the_same_outputs(opset, tmp_path):
    x = tn.Input((2, 4, 5))
    y = tn.Conv2D(3, 3, padding=1, padding_mode="wrap", activation="gelu")(x)
    y = ops.mish(tn.Upsample2D(2)(ops.hard_swish(tn.LayerNorm()(y))))
    net = tn.Graph(x, [ops.softmax(ops.sum(y, axis=1), axis=1), ops.mean(y, axis=0)[0]], backend="numpy", seed=0)
    net.export_onnx(tmp_path / "net", opset=opset)
    assert onnx.load(tmp_path / "net").opset_import[0].version == (opset or 17)
    assert_same(run_onnx(tmp_path / "net", samples(2, 2, 4, 5)), predict(net, samples(2, 2, 4, 5)))


def test_the_default_opset_is_old_and_one_that_is_too_old_is_refused(tmp_path):
    net = sequential((1, 4, 4), tn.Conv2D(2, 3, activation="softmax"))
    net.export_onnx(tmp_path / "net")
    assert onnx.load(tmp_path / "net").opset_import[0].version == 13
    with pytest.raises(ValueError, match="its Softmax needs opset 13"):
        net.export_onnx(tmp_path / "net", opset=12)
    with pytest.raises(ValueError, match="opset must be from 11 to 22"):
        net.export_onnx(tmp_path / "net", opset=99)


@pytest.mark.parametrize(("kind", "run", "file"), [("onnx", run_onnx, "net"), ("ncnn", run_ncnn, "net.bin")])
def test_float16_halves_the_file_but_spares_weights_beyond_its_range(kind, run, file, tmp_path):
    net, x, sizes = sequential(100, tn.Dense(100), tn.Dense(1)), samples(2, 100), []
    net.layers[1].weight = net.layers[1].weight * 1e7
    for float16 in (False, True):
        getattr(net, f"export_{kind}")(tmp_path / "net", float16=float16)
        sizes.append((tmp_path / file).stat().st_size)
    assert sizes[1] < 0.55 * sizes[0]
    assert_same(run(tmp_path / "net", x), predict(net, x), 2e-3)
    loaded = getattr(tn, f"load_{kind}")(tmp_path / "net", "numpy")
    np.testing.assert_array_equal(loaded.layers[0].weight, net.layers[0].weight.astype(np.float16))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_with_several_states_and_sequences(reverse, tmp_path):
    x, start, mix = tn.Input((3, 4)), tn.Input(3), tn.Dense(3, activation="tanh")
    outside = ops.tanh(start)

    def cell(state, step):
        h = mix(state[0] * step[0] + outside) * step[1]
        return (h, state[1] + ops.sum(h)), (h, state[1], outside)

    finals, sequences = ops.scan(cell, (start, np.zeros(())), (x, ops.mean(x, axis=0)), reverse=reverse)
    net = tn.Graph([x, start], [*finals, *sequences, outside], backend="numpy", seed=0)
    net.export_onnx(tmp_path / "net")
    inputs = samples(2, 3, 4), samples(2, 3)
    assert_same(run_onnx(tmp_path / "net", *inputs), predict(net, *inputs))


@pytest.mark.parametrize("kind", [tn.GRU, tn.LSTM])
def test_a_recurrent_layer_with_a_mask_takes_any_length(kind, tmp_path):
    x, mask = tn.Input((3, 4)), tn.Input((1, 4))
    y = kind(2, sequences=True, bidirectional=True, masked=True)(x, mask)
    net = tn.Graph([x, mask], [y, kind(2, masked=True)(y, mask)], backend="numpy", seed=0)
    net.export_onnx(tmp_path / "net")
    for steps in (4, 7):
        inputs = samples(2, 3, steps), np.float32(samples(2, 1, steps, seed=1) > 0)
        assert_same(run_onnx(tmp_path / "net", *inputs), predict(net, *inputs))


@pytest.mark.parametrize("kind", [tn.RNN, tn.GRU, tn.LSTM])
def test_recurrent_layers_with_states_go_to_ncnn_and_back_at_any_length(kind, tmp_path):
    x, states = tn.Input((3, 4)), [tn.Input(4) for _ in range(2 if kind is tn.LSTM else 1)]
    y, *finals = kind(2, sequences=True, bidirectional=True, states=True)(x, *states)
    net = tn.Graph([x, *states], [*finals, *kind(3, states=True)(y)], backend="numpy", seed=0)
    net.export_ncnn(tmp_path / "net")
    inputs = samples(2, 3, 6), *(samples(2, 4, seed=seed) for seed in range(len(states)))
    assert_same(run_ncnn(tmp_path / "net", *inputs), predict(net, *inputs))
    assert_same(predict(tn.load_ncnn(tmp_path / "net", "numpy"), *inputs), predict(net, *inputs))


@pytest.mark.parametrize(
    ("sizes", "nodes"),
    [
        (
            "H, W, 3",
            "t = Transpose<perm=[0,3,1,2]>(x) p = MaxPool<kernel_shape=[2,2]>(t) y = Transpose<perm=[0,2,3,1]>(p)",
        ),
        ("3, H, W", "p = MaxPool<kernel_shape=[3,3], strides=[2,2], ceil_mode=1>(x) s = Shape(x) y = Resize(p, , , s)"),
        (
            "3, H, W",
            """k = Constant<value_ints=[0,3,-1]>() r = Reshape(x, k) t = Transpose<perm=[0,2,1]>(r) m = MatMul(t, r)
            a = Softmax(m) b = MatMul(r, a) s = Shape(x) y = Reshape(b, s)""",
        ),
        (
            "3, H, W",
            """s = Shape<start=3>(x) two = Constant<value_ints=[2]>() axis = Constant<value_ints=[3]>() h = Div(s, two)
            c = Slice(x, h, s, axis) f = Cast<to=1>(h) y = Mul(c, f)""",
        ),
    ],
)
def test_the_export_of_an_imported_model_takes_any_size_as_its_file_did(sizes, nodes, tmp_path):
    text = f'<ir_version: 8, opset_import: ["" : 17]> g (float[N, {sizes}] x) => (float[N, A, B, C] y) {{ {nodes} }}'
    onnx.save(onnx.parser.parse_model(text), tmp_path / "original")
    tn.load_onnx(tmp_path / "original", "numpy", input_shape=(3, 3, 3) if sizes[0] == "H" else (3, 4, 6)).export_onnx(
        tmp_path / "again"
    )
    x = samples(2, 7, 9, 3) if sizes[0] == "H" else samples(2, 3, 7, 9)
    expected = run_onnx(tmp_path / "original", x)
    assert_same(run_onnx(tmp_path / "again", x), expected)
    assert_same(predict(tn.load_onnx(tmp_path / "again", "numpy"), x), expected)


@pytest.mark.parametrize(
    ("graph", "shapes", "options"),
    [
        (
            "(float[N,2] x, float[3,N,2] h, float k) => (float[N,2] y, float[3,N,2] g) { y = Mul(x, k) g = Add(h, x) }",
            [(4, 2), (3, 4, 2), ()],
            {},
        ),
        ("(float[3,2] x) => (float[2,3] y) { y = Transpose(x) }", [(3, 2)], {"batch_axis": False}),
        ("(float[1,3] x) => (float[3] y) { y = Squeeze(x) }", [(1, 3)], {}),
    ],
)
def test_the_batch_axis_goes_back_to_where_the_file_had_it(graph, shapes, options, tmp_path):
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> g {graph}'), tmp_path / "original")
    tn.load_onnx(tmp_path / "original", "numpy", **options).save(tmp_path / "saved")
    tn.load(tmp_path / "saved", "numpy").export_onnx(tmp_path / "again")
    inputs = [samples(*shape) for shape in shapes]
    assert_same(run_onnx(tmp_path / "again", *inputs), run_onnx(tmp_path / "original", *inputs))


def test_a_size_that_the_imported_model_refuses_fails_in_its_export(tmp_path):
    text = """<ir_version: 8, opset_import: ["" : 17]> g (float[N, 1, H, W] x) => (float[N, 1, W] y) {
        p = MaxPool<kernel_shape=[4, 1], strides=[4, 1]>(x)  axes = Constant<value_ints=[2]>()  y = Squeeze(p, axes)
    }"""
    onnx.save(onnx.parser.parse_model(text), tmp_path / "original")
    tn.load_onnx(tmp_path / "original", "numpy", input_shape=(1, 4, 3)).export_onnx(tmp_path / "again")
    x = samples(2, 1, 5, 7)
    assert_same(run_onnx(tmp_path / "again", x), run_onnx(tmp_path / "original", x))
    assert_same(predict(tn.load_onnx(tmp_path / "again", "numpy"), x), run_onnx(tmp_path / "original", x))
    with pytest.raises(Exception, match="this_size_is_not_supported"):
        run_onnx(tmp_path / "again", samples(2, 1, 8, 7))


@pytest.mark.parametrize("function", SIZE_FUNCTIONS)
def test_every_formula_in_the_sizes_of_an_imported_model_is_written_or_fixes_them(function, tmp_path):
    length = (INPUT_SIZE, 0, 1)
    special = {"choose": (1, 2, length), "slice_length": (length, -2, None, None)}
    special |= dict.fromkeys(("floor", "ceil", "truncate", "sqrt", "float32"), (length,))
    formula = (function, *special.get(function, (length, 2)))
    x, settings = tn.Input((2, 9)), (("numbers", (formula,)), ("shape", (1, 1)))
    net = tn.Graph(x, with_sizes(x, x, op="add_numbers", settings=settings), backend="numpy")
    net.export_onnx(path := tmp_path / "model.onnx")
    is_fixed = onnx_session(path).get_inputs()[0].shape[-1] == 9
    assert is_fixed == (function in ("equal", "greater", "sqrt", "choose", "slice_length"))
    data = samples(3, 2, 9 if is_fixed else 12)
    assert_same(run_onnx(path, data), predict(net, data))
