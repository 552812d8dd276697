"""Trigonometry, products and indexing, beyond what the case table holds."""

import itertools

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cases.builders import formula_case
from tests.helpers.parity import Trial, check_backend
from tests.helpers.support import require
from tinynet import ops
from tinynet.ops.products import matrix_product


def computed(function, *arrays, backend="numpy"):
    inputs = [tn.Input(array.shape[1:]) for array in arrays]
    return tn.Graph(inputs, function(*inputs), backend=backend).predict(arrays if len(arrays) > 1 else arrays[0])


def test_sine_and_cosine_are_accurate_for_every_magnitude(backend):
    magnitudes = np.concatenate([np.geomspace(1e-30, 3.4e38, 2000), np.arange(999) * np.pi / 4, [2**18, 2**18 + 1]])
    x = np.float32([magnitudes, -magnitudes])
    sine, cosine = computed(lambda x: (ops.sin(x), ops.cos(x)), x, backend=backend)
    np.testing.assert_allclose(sine, np.sin(np.float64(x)), rtol=3e-7, atol=1e-8)
    np.testing.assert_allclose(cosine, np.cos(np.float64(x)), rtol=3e-7, atol=1e-8)
    np.testing.assert_allclose(sine[abs(x) < 1], np.sin(np.float64(x[abs(x) < 1])), rtol=3e-7)
    assert (cosine[x == 0] == 1).all()


@pytest.mark.parametrize(
    ("left", "right"), [((3,), (3,)), ((2, 3), (3,)), ((3,), (2, 3, 4)), ((2, 1, 2, 3), (4, 3, 5))], ids=str
)
def test_matmul_follows_numpy_whichever_operand_is_fixed(left, right):
    rng = np.random.default_rng(0)
    a, b = rng.normal(size=(2, *left)), rng.normal(size=(2, *right))
    results = computed(lambda x, y: (x @ y, a[0] @ y, x @ b[0]), a, b)
    expected = [[a[n] @ b[n], a[0] @ b[n], a[n] @ b[0]] for n in range(2)]
    np.testing.assert_allclose(np.stack(results, 1), expected, atol=1e-5)


def test_products_of_transposed_operands(backend):
    def products(a, b):
        flags = itertools.product([False, True], repeat=2)
        return sum(matrix_product(a, b, transpose_a=left, transpose_b=right) for left, right in flags)

    check_backend(formula_case("transposed", [(2, 3, 3), (2, 3, 3)], 2, products, None), backend)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resize_matches_pytorch(mode):
    torch = require("torch")
    x = np.float32(np.random.default_rng(0).normal(size=(2, 2, 14, 6)))
    for size in [(46, 74), (3, 1), (14, 7), (28, 4)]:
        expected = torch.nn.functional.interpolate(torch.tensor(x), size, mode=mode.replace("linear", "bilinear"))
        np.testing.assert_allclose(
            computed(lambda x, size=size: ops.resize(x, size=size, mode=mode), x), expected, atol=1e-5
        )


def test_shapes_follow_numpy():
    x, ids = np.arange(48.0).reshape(2, 2, 3, 4), np.array([[2, 0], [1, 1]])
    functions = [
        lambda m, x: x[None],
        lambda m, x: x[1, None, ..., None],
        lambda m, x: x[..., None, 0, None, :],
        lambda m, x: x.reshape(-1, 4),
        lambda m, x: x.reshape((6, 4)),
        lambda m, x: m.take(x, ids, axis=1),
        lambda m, x: m.take(x, 3, axis=-1),
        lambda m, x: m.cumsum(x, axis=-1),
        lambda m, x: m.argmax(m.minimum(x, 6), axis=2, keepdims=True),  # the first of equal maxima
        lambda m, x: (x - 5) ** m.floor(x / 16),
    ]
    for function, result in zip(functions, computed(lambda x: [f(ops, x) for f in functions], x), strict=True):
        np.testing.assert_allclose(result, [function(np, sample) for sample in x], rtol=1e-6, strict=False)
        assert result.shape[1:] == function(np, x[0]).shape


def test_logsumexp_does_not_overflow():
    x = np.float32([[1000, 1000], [-1000, -3e38]])
    np.testing.assert_allclose(computed(ops.logsumexp, x), [1000 + np.log(2), -1000])


def test_indices_that_the_host_cannot_know_are_clamped(backend):
    def looked_up(x, p):
        return ops.take(np.arange(10.0, 14), x + 0 * p)

    net = Trial(formula_case("clamped", [(4,)], 1, looked_up, None, [()]), backend).net
    np.testing.assert_array_equal(net.predict([[-3e38, 3e38, 1.4, 1.6]])[0], [[10, 13, 11, 12]])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x @ x, "inner sizes must agree"),
        (lambda x: ops.take(x, [0, 2]), "whole numbers from 0 to 1"),
        (lambda x: ops.stack(x, x[0]), "of one shape"),
        (lambda x: ops.resize(x, size=4, mode="cubic"), "nearest"),
        (lambda x: x[x], "tn.ops.take"),
    ],
)
def test_errors(function, message):
    with pytest.raises((TypeError, ValueError), match=message):
        function(tn.Input((2, 3)))
