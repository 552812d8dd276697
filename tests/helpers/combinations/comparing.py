"""What counts as equal, and what counts as a clear refusal."""

import contextlib
import re

import numpy as np

TOLERANCES = {"float32": 1e-4, "mixed": 3e-2}  # of the largest value, after several layers or steps

# The only errors that a combination may end in. Each is documented, and says what cannot be done.
REFUSALS = {
    "stream": [
        r"cannot stream this model: .* looks (\d+ steps? )?ahead",
        "cannot stream this model: .* moves or combines values across time steps",
        "cannot stream this model: .* depends on each step's position",
        "cannot stream this model: .* attends to other steps",
        r"the chunk must have shape \(N, \d+\)",  # a sample without a time axis
    ],
    "size": ["the model was built for samples of .* and cannot take", r"x must have shape \(N, \d+\), but has"],
    "copy": ["int8 weights hold only with their own scales"],
    "quantize": ["ops.grad cannot be quantized", "this model is int8 already", "there is nothing to quantize"],
    "onnx": ["ONNX cannot express the op grad"],
    "ncnn": [
        "ncnn cannot express the op grad",
        "ncnn cannot express a scan of your own",
        "ncnn cannot express a recurrent layer with lengths, a mask or ReLU",
    ],
}


class Refused(Exception):
    """The product has declined a combination with one of the `REFUSALS`."""


@contextlib.contextmanager
def may_refuse(action):
    try:
        yield
    except (ValueError, MemoryError) as error:
        for pattern in REFUSALS[action]:
            if re.search(pattern, str(error)):
                raise Refused(f"{action}: {pattern}") from error
        raise


def assert_close(actual, expected, tolerance, what):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape, f"{what}: the shape is {actual.shape}, not {expected.shape}"
    error = abs(actual - expected).max() / (abs(expected).max() or 1)
    assert error <= tolerance, f"{what}: the error is {error:.2g} of the largest value, and {tolerance} is allowed"


def flat(weights):
    return np.concatenate([array.ravel() for array in weights.values()])


def assert_same_weights(actual, expected, what):
    assert list(actual) == list(expected), f"{what}: the weights have other names"
    assert_close(flat(actual), flat(expected), 0, what)


def assert_same_history(actual, expected, what):
    np.testing.assert_equal(dict(actual), dict(expected), what)
