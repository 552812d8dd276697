"""ncnn models from other tools give the same outputs as in ncnn itself.

pnnx 20261020 wrote those in data/pnnx from the models of torch_models.py: `pnnx traced.pt inputshape=[1,...]`.
"""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.ncnn_files import IMAGE_SHAPE, PNNX, write_ncnn
from tests.helpers.runtimes import assert_same, export_ncnn_at_any_or_one_size, predict, run_ncnn, run_onnx, samples


@pytest.mark.parametrize(
    ("name", "shape", "stated"),
    [("unet", (3, 16, 24), False), ("classifier", (3, 13, 13), False), ("assorted", (4, 9, 8), True)],
)
def test_pnnx_exports_match_and_fine_tune(name, shape, stated):
    stem, x = PNNX / f"{name}.ncnn", samples(4, *shape)
    net = tn.load_ncnn(stem, input_shape=shape if stated else None)
    before = net.predict(x)
    assert_same([before], run_ncnn(stem, x))
    losses = net.fit(x, np.flip(before, 1), loss="mse", optimizer=tn.Adam(0.01), epochs=20, progress=False)["loss"]
    assert losses[-1] < 0.7 * losses[0]


def test_a_size_that_cannot_be_guessed_is_asked_for():
    with pytest.raises(ValueError, match="pass input_shape="):
        tn.load_ncnn(PNNX / "assorted.ncnn")


def test_param_files_may_have_a_bom_tabs_and_crlf(tmp_path):
    text = (PNNX / "unet.ncnn.param").read_text("utf-8")
    (tmp_path / "m.param").write_bytes(("\ufeff" + text.replace("\n", " \r\n").replace("  ", "\t") + "\r\n").encode())
    (tmp_path / "m.bin").write_bytes((PNNX / "unet.ncnn.bin").read_bytes())
    x = samples(1, 3, 8, 8)
    np.testing.assert_array_equal(
        tn.load_ncnn(tmp_path / "m.param").predict(x), tn.load_ncnn(PNNX / "unet.ncnn").predict(x)
    )


HANDWRITTEN_MODELS = [
    (IMAGE_SHAPE, "Convolution c 1 1 x y 0=2 1=3 3=2 4=-233 6=72 9=6 -23310=2,0.2,0.5", None, 72),
    (IMAGE_SHAPE, "Convolution c 1 1 x y 0=2 1=2 4=-234 5=1 6=32 9=3 10=-0.5,0.5", None, 32, 2),
    (IMAGE_SHAPE, "Convolution c 1 1 x y 0=2 1=3 4=1 14=2 18=0.5 6=72", None, 72),
    (IMAGE_SHAPE, "Deconvolution d 1 1 x y 0=2 1=3 3=2 4=-233 20=16 21=14 6=72", None, 72),
    (IMAGE_SHAPE, "DeconvolutionDepthWise d 1 1 x y 0=4 1=3 3=2 4=-234 18=1 20=15 21=13 6=36 7=4", None, 36),
    (IMAGE_SHAPE, "InnerProduct f 1 1 x y 0=2 2=448 9=4", None, 448),
    ((3, 5), "InnerProduct f 1 1 x y 0=2 1=1 2=10", None, 10, 2),
    (IMAGE_SHAPE, "Pooling p 1 1 x y 0=1 1=3 2=2"),
    (IMAGE_SHAPE, "Pooling p 1 1 x y 0=1 1=3 2=2 3=1 6=1"),
    (IMAGE_SHAPE, "Pooling p 1 1 x y 0=1 1=3 2=2 5=2"),
    (IMAGE_SHAPE, "Pooling p 1 1 x y 0=0 1=2 2=2 5=3"),
    (IMAGE_SHAPE, "Interp i 1 1 x y 0=2 1=2.0 2=2.0 6=1"),
    (IMAGE_SHAPE, "Interp i 1 1 x y 0=2 3=5 4=13"),
    (IMAGE_SHAPE, "Interp i 1 1 x y 0=1 1=1.5 2=0.5"),
    (IMAGE_SHAPE, "Padding p 1 1 x y 0=1 1=2 3=3 4=1"),
    (IMAGE_SHAPE, "Padding p 1 1 x y 2=1 7=1 5=-2.5"),
    (IMAGE_SHAPE, "Split s 1 2 x a b; Sigmoid g 1 1 b c; Eltwise e 2 1 a c y 0=1 -23301=2,0.5,-2.0"),
    (IMAGE_SHAPE, "MemoryData m 0 1 m 0=8; BinaryOp b 2 1 x m y 0=7", 8),
    (IMAGE_SHAPE, "MemoryData m 0 1 m 0=4; BinaryOp b 2 1 x m y 0=2", 4),
    (IMAGE_SHAPE, "MemoryData m 0 1 m 0=7 1=4; BinaryOp b 2 1 m x y 0=1", 28),
    (IMAGE_SHAPE, "Reshape r 1 1 x y 0=0 1=-1"),
    (IMAGE_SHAPE, "Slice s 1 2 x a b -23302=1,-3 1=2; Concat c 2 1 b a y 0=-1"),
    (IMAGE_SHAPE, "Reduction r 1 1 x y 0=2 2=0.5"),
    (IMAGE_SHAPE, "GELU g 1 1 x a 0=1; HardSwish h 1 1 a b; Dropout d 1 1 b c 0=0.5; ELU e 1 1 c y"),
    (IMAGE_SHAPE, "InstanceNorm n 1 1 x a 2=0; LayerNorm l 1 1 a y 0=56", 56, 56),
    (IMAGE_SHAPE, "LRN n 1 1 x y"),
    (IMAGE_SHAPE, "Interp i 1 1 x y 0=3 3=11 4=5 6=1"),
    ((6, 2, 3), "ShuffleChannel s 1 1 x a 0=2; ShuffleChannel r 1 1 a y 0=3 1=1"),
    (IMAGE_SHAPE, "Split s 1 2 x a b; Pooling p 1 1 a c 0=1 4=1; Scale m 2 1 b c y 0=-233"),
    (IMAGE_SHAPE, "Split s 1 2 x a b; Pooling p 1 1 a c 1=2 2=2; Crop m 2 1 b c y 0=1 1=2"),
    (IMAGE_SHAPE, "Crop c 1 1 x y 0=1 1=2 2=1 3=4 4=-233 5=9 7=1"),
    ((5, 3), "RNN r 1 1 x y 0=2 1=6 2=1", None, 6, None, 2, None, 4),
    ((5, 3), "GRU r 1 2 x out0 out1 0=2 1=36 2=2", None, 36, None, 16, None, 24),
    (
        (5, 3),
        "MemoryData h 0 1 h 0=2 1=2; MemoryData c 0 1 c 0=2 1=2; LSTM r 3 3 x h c out0 out1 out2 0=2 1=48 2=2 3=2",
        *(4, 4, None, 48, None, 16, None, 32),
    ),
    ((2, 4, 5, 6), "Convolution3D c 1 1 x a 0=2 1=2 21=3 4=1 6=48; Pooling3D p 1 1 a y 0=1 1=2 22=2", None, 48),
    ((2, 3, 4), "Split s 1 2 x a b; MatMul m 2 1 a b y 0=1"),
]


@pytest.mark.parametrize("case", HANDWRITTEN_MODELS, ids=lambda case: case[1])
def test_parameters_that_the_exporter_never_writes(case, tmp_path):
    stem, x = write_ncnn(tmp_path, *case[1:]), samples(2, *case[0])
    assert_same(predict(tn.load_ncnn(stem, "numpy", input_shape=case[0]), x), run_ncnn(stem, x))


def test_a_pointwise_convolution_of_a_vector_is_an_inner_product(tmp_path):
    """ncnn's own path for this layer is deprecated and has crashed under Wine, so it runs the advised replacement."""
    x = samples(2, 4)
    net = tn.load_ncnn(write_ncnn(tmp_path, "Convolution c 1 1 x y 0=2 1=1 6=8", None, 8), "numpy", input_shape=(4,))
    assert_same(predict(net, x), run_ncnn(write_ncnn(tmp_path, "InnerProduct f 1 1 x y 0=2 2=8", None, 8), x))


@pytest.mark.parametrize(
    "lines",
    [
        "Interp i 1 1 x y 0=3 1=0.75 2=1.5",
        "Interp i 1 1 x a 0=2 1=2.0 2=2.0 6=1; Interp j 1 1 a y 0=1 1=0.5 2=0.5",
        "Split s 1 2 x a b; Pooling p 1 1 a c 1=2 2=2; Crop m 2 1 b c d 0=1; ShuffleChannel r 1 1 d y 0=2",
        "Reshape r 1 1 x a 0=-1 1=0 2=2; Permute p 1 1 a y 0=3",
        "Slice s 1 3 x a b c -23300=3,2,-233,-233 1=2; Concat k 3 1 c a b y 0=2",
    ],
)
def test_free_sizes_stay_free_when_saved_and_exported(lines, tmp_path):
    stem, x = write_ncnn(tmp_path, lines), samples(2, 4, 10, 13)
    tn.load_ncnn(stem, "numpy", input_shape=IMAGE_SHAPE).save(tmp_path / "saved")
    net = tn.load(tmp_path / "saved", "numpy")
    assert_same(predict(net, x), run_ncnn(stem, x))
    net.export_onnx(tmp_path / "again.onnx")
    assert_same(run_onnx(tmp_path / "again.onnx", x), run_ncnn(stem, x))
    export_ncnn_at_any_or_one_size(net, tmp_path / "again")
    assert_same(run_ncnn(tmp_path / "again", samples(1, *IMAGE_SHAPE)), run_ncnn(stem, samples(1, *IMAGE_SHAPE)))


def test_a_recurrent_layer_comes_as_one_and_trains(tmp_path):
    stem, x = write_ncnn(tmp_path, "GRU r 1 1 x y 0=2 1=18", None, 18, None, 8, None, 12), samples(4, 5, 3)
    net = tn.load_ncnn(stem, "numpy", input_shape=(5, 3))
    assert isinstance(net["r"], tn.GRU)
    losses = net.fit(x, np.zeros((4, 5, 2)), loss="mse", optimizer=tn.Adam(0.05), epochs=3, progress=False)["loss"]
    assert losses[-1] < losses[0]


def test_outputs_cuts_off_what_is_not_supported(tmp_path):
    lines = "Split s 1 3 x a b c; PriorBox p 1 1 a boxes; PReLU r 1 1 b d 0=4; Scale m 1 1 c e 0=4; Fold f 1 1 e y"
    net = tn.load_ncnn(write_ncnn(tmp_path, lines, 4, 4), "numpy", input_shape=IMAGE_SHAPE, outputs=["e", "a"])
    x, scales = samples(1, *IMAGE_SHAPE), np.fromfile(next(tmp_path.glob("*.bin")), np.float32)[4:, None, None]
    assert_same(predict(net, x), [x * scales, x])
    with pytest.raises(ValueError, match=r"no blob 'box' .* nearest names are 'boxes'"):
        tn.load_ncnn(write_ncnn(tmp_path, lines, 4, 4), outputs="box")


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ("Fold a 1 1 x a; ReLU r 1 1 a b; Einsum e 1 1 b y", "these layer types: 'Einsum', 'Fold'$"),
        ("Pooling p 1 1 x y 1=2 7=1 8=3", r"Pooling layer 'p': its settings \[7, 8\] are not supported"),
        ("UnaryOp u 1 1 x y 0=11", "operation 11 is not supported"),
    ],
)
def test_unsupported_layers_and_parameters_are_named(lines, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        tn.load_ncnn(write_ncnn(tmp_path, lines), input_shape=IMAGE_SHAPE)
