"""Predicting: folded batch norm, other spatial sizes, and the arrays that users bring."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinynet as tn
from tests.helpers.cases import CASES
from tests.helpers.parity import Case, Trial, assert_close, check_backend
from tinynet.ops.normalization import batch_norm_inference


def norms_left(net):
    return sum(node.op is batch_norm_inference for node in net.inference(net.built_for).program().nodes)


@pytest.mark.parametrize(
    ("first", "wiring", "left"),
    [
        (tn.Conv1D(4, 3, groups=2), lambda f, x: f[1](f[0](x)), 0),
        (tn.Deconv1D(6, 3, groups=2, bias=False), lambda f, x: f[1](f[0](x)), 0),
        (tn.Deconv1D(2, 2, output_padding=2, table=[[1, 0], [1, 1]] * 2), lambda f, x: f[1](f[0](x)), 0),
        (tn.Dense(3), lambda f, x: f[1](tn.Dropout(0.5)(f[0](x[0]))), 0),
        (tn.Conv1D(4, 1), lambda f, x: f[1](f[0](x)) + f[0](-x), 0),
        (tn.Conv1D(4, 3, activation="relu"), lambda f, x: f[1](f[0](x)), 1),
        (tn.Conv1D(4, 3), lambda f, x: f[1](y := f[0](x)) + y, 1),
        (tn.Conv1D(4, 3), lambda f, x: (f[1](y := f[0](x)), y), 1),
    ],
    ids=["groups", "deconv", "table", "dense", "shared", "activation", "second-reader", "also-an-output"],
)
def test_batch_norm_folds_only_into_a_bare_linear_layer(backend, first, wiring, left):
    case = Case("folding", [(4, 5)], 3, [first, tn.BatchNorm()], wiring, trains=False)
    assert norms_left(Trial(case, backend).net) == left
    check_backend(case, backend)


def test_folding_follows_the_statistics_and_stops_where_it_would_lose_accuracy(backend):
    dense, norm = tn.Dense(1, bias=False, weight_init="ones"), tn.BatchNorm(eps=1e-12)
    net = tn.Sequential([dense, norm], 1, backend=backend)
    for mean, variance, left in [(1, 4, 0), (1e4, 9e-4, 1), (-2, 0.25, 0)]:
        norm.running_mean, norm.running_var = [mean], [variance]
        x = np.float32([[mean + 0.125]])
        assert_allclose(net.predict(x), 0.125 / np.sqrt(variance), rtol=1e-5)
        assert norms_left(net) == left
    assert_array_equal(dense.weight, 1)


@pytest.mark.parametrize(
    "name",
    ["autoencoder", "bilinear", "max-unpool", "pad-and-crop", "avg-pool-uncounted", "group-norm", "global-pools"],
)
def test_a_model_predicts_at_other_sizes_like_one_built_for_them(backend, name):
    (case,) = (case for case in CASES if case.name == name)
    channels, *sizes = case.shapes[0]
    larger = Trial(Case(name, [(channels, *(2 * n + 1 for n in sizes))], 2, case.layers, case.wiring), "numpy")
    small = Trial(case, backend)
    small.x = larger.x
    assert_close(small.predicted(), larger.predicted())


def classifier(backend="numpy"):
    return tn.Sequential([tn.Conv2D(2, 3), tn.Flatten(), tn.Dense(3)], (1, 4, 6), backend=backend, seed=0)


def test_every_form_of_array_gives_the_same_result(backend, tmp_path):
    net = classifier(backend)
    x = np.random.default_rng(0).integers(0, 2, (5, 1, 4, 6)).astype(np.float32)
    expected = net.predict(x)
    np.save(tmp_path / "x.npy", x)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)  # and read-only
    forms = [x.astype(kind) for kind in (np.float64, np.float16, ">f4", np.uint8, np.int64, bool)]
    forms += [x.tolist(), list(x), x[:, 0], np.asfortranarray(x), np.repeat(x, 2, 3)[..., ::2], x[::-1].copy()[::-1]]
    for form in [*forms, unaligned, np.load(tmp_path / "x.npy", mmap_mode="r")]:
        result = net.predict(form)
        assert result.dtype == np.float32
        assert_array_equal(result, expected)
    assert_allclose(net.predict(x, batch_size=2), expected, atol=1e-5)
    assert net.predict(x[:0]).shape == (0, 3)


@pytest.mark.parametrize("bad", [np.nan, -np.inf, 1e300])
def test_a_value_that_is_not_finite_names_its_sample(backend, bad):
    x = np.zeros((40, 1, 4, 6))
    x[37, 0, 3, 5] = bad
    with pytest.raises(ValueError, match="sample 37 of x"):
        classifier(backend).predict(x)


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (np.zeros((2, 4, 6, 1)), r"channels-last.*transpose\(0, 3, 1, 2\)"),
        (np.zeros((4, 6)), r"single sample, pass x\[None\]"),
        (np.zeros((2, 3, 4, 6)), r"\(N, 1, 4, 6\), but has \(2, 3, 4, 6\)"),
        (np.zeros((2, 1, 5, 6)), r"built for samples of \(1, 4, 6\) and cannot take \(1, 5, 6\).*dense_3"),
        (np.zeros((2, 1, 6, 4)), "flatten_2.*other places"),
        (np.zeros((2, 1, 2, 2)), "conv_1.*smaller than the window"),
        (np.zeros((2, 1, 4, 6), complex), "real numbers"),
        ([np.zeros((1, 4, 6)), np.zeros((1, 4, 5))], "samples of one shape"),
        (None, "real numbers"),
    ],
)
def test_unfit_arrays_are_explained(x, message):
    with pytest.raises((ValueError, TypeError), match=message):
        classifier().predict(x)


def test_a_repeated_call_takes_strided_unaligned_and_read_only_arrays(cpu_backend):
    net = tn.Sequential([tn.Dense(20, bias=False)], (3,), backend=cpu_backend, seed=0)
    x = np.random.default_rng(0).random((1, 3), np.float32)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(x.shape)
    read_only = np.frombuffer(x.tobytes(), np.float32).reshape(x.shape)
    for array in x, x.repeat(2, 1)[:, ::2], x, unaligned, read_only:
        net.layers[0].weight = net.layers[0].weight + 1  # so that the packed weights are due again
        for _ in range(2):
            assert_allclose(net.predict(array), x @ net.layers[0].weight.T, rtol=1e-6)
