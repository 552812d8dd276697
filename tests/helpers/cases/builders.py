"""Short ways to write a case, and the values that several families of cases use."""

import numpy as np

import tinynet as tn
from tests.helpers.parity import Case, Formula
from tinynet.ops.integer import quantize

BATCHES = [1, 15, 16, 17, 50]
LEAKY = tn.Activation("leaky_relu", slope=0.2)


def sequential_case(name, shape, batch, *chain, **options):
    """Make a case whose layers each feed the next."""
    return Case(name, [shape], batch, list(chain), **options)


def parallel_case(name, shape, batch, *parts, **options):
    """Make a case whose layers all read the same input, and each give an output."""
    return Case(name, [shape], batch, list(parts), lambda f, x: tuple(layer(x) for layer in f), **options)


def formula_case(name, shapes, batch, function, twin, parameters=(), **options):
    """Make a case from a function of ops and its PyTorch twin, which may be None."""
    return Case(name, shapes, batch, [Formula(function, twin, parameters)], has_twin=twin is not None, **options)


def int8_case(name, shape, batch, linear, weight_shape, zero_point=None, **options):
    weight = tn.Variable("weight", weight_shape, dtype="int8")
    weight.value = np.random.default_rng(0).integers(-127 if zero_point is None else -128, 128, weight_shape)

    def function(x):
        return linear(quantize(x, scale=0.02, zero_point=zero_point), weight, **options) * 1e-4

    return formula_case(f"int8-{name}", [shape], batch, function, None, trains=False)


def same_padded(kind, outputs, kernel, **options):
    return kind(outputs, kernel, padding="same", **options)
