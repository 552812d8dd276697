"""A step in float64, and how far float32 may rightly stray from it.

Most results are within `TOLERANCE`, and need no more thought. For the rest, the step is repeated with random errors the
size of float32's roundings. A cell that those move, through a near tie or by cancellation, may be off by a few times
as much; every other cell still may not. The errors belong to values, so all readers of a value see the same one, and
a back end that rounds one value in two ways is not excused.
"""

import numpy as np

from tinynet.backends.reference import evaluate
from tinynet.ir.tensor import constant, topological
from tinynet.ops import convolution, pointwise, pooling, reductions
from tinynet.passes.lower import lower

TOLERANCE = 2e-5  # of a tensor's largest value
ROUNDING = 1e-6  # the largest relative error of one op: a few units in float32's last place
MARGIN = 4  # times the largest change that such errors make
PROBES = 48
NEGLIGIBLE = 1e-30  # native back ends flush denormals, in intermediate values too
SMALLEST_NORMAL = float(np.finfo(np.float32).tiny)
LARGEST = 1e30  # beyond this float32 could rightly overflow

_SUMS = (
    reductions.reduce_sum,
    convolution.gather,
    convolution.scatter,
    convolution.weight_gradient,
    pooling.window_place,
)
_NAMES = "add subtract multiply divide sqrt exp log log1p tanh sigmoid"
_ROUNDED = {getattr(pointwise, name) for name in _NAMES.split()}


def _hashed(values, key):
    """Numbers in -1..1 that are equal for equal magnitudes: a pointwise op keeps the ties among its inputs."""
    with np.errstate(over="ignore"):
        bits = (np.abs(values).view(np.uint64) ^ key) * np.uint64(0x9E3779B97F4A7C15)
        bits = (bits ^ bits >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)
    return (bits >> np.uint64(11)) * 2.0**-52 - 1


def _coarse(values, steps):
    """Rounded to so many steps of the mantissa."""
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.round(mantissa * steps) / steps, exponent)


class Oracle:
    """For `tensors` on one batch, with the values that the variables have when it is made."""

    def __init__(self, tensors, feeds, samples):
        self.roots, self.samples = lower(tensors), samples
        self.nodes = topological(self.roots)
        leaves = [node for node in self.nodes if not node.inputs]
        self.leaves = dict(zip(leaves, evaluate(leaves, feeds, samples, np.float64), strict=True))
        self.leaves |= {x: np.asarray(np.float32(v), np.float64) for x, v in self.leaves.items() if x.op is constant}
        values = dict(zip(self.nodes, evaluate(self.nodes, self.leaves, samples, np.float64), strict=True))
        self.in_range = all(np.abs(value).max() < LARGEST for node, value in values.items() if node.inputs)
        self.expected = [values[y] for y in self.roots]
        self._spreads = [np.zeros_like(value) for value in self.expected]
        self._probes = 0

    def _apply(self, node, values):
        return evaluate([node], values, self.samples, np.float64)[0]

    def _probe(self):
        """Probes come in threes. Two have opposite errors, so that one of them pushes a near tie the other way.

        The third rounds and underflows, which turns near ties into exact ones, as where tanh or a sigmoid saturates.
        """
        turn, kind = divmod(self._probes, 3)
        rng, error = np.random.default_rng(turn), ROUNDING * (-1) ** kind
        steps = 2 * round(2 ** rng.uniform(19, 23))
        self._probes += 1
        values = dict(self.leaves)
        for node in (node for node in self.nodes if node.inputs):
            inputs = {x: values[x] for x in node.inputs}
            value = self._apply(node, inputs)
            if kind == 2 and (node.op in _SUMS or node.op in _ROUNDED):
                value = np.where(np.abs(value) < SMALLEST_NORMAL, 0, _coarse(value, steps))
            elif node.op in _SUMS:  # the order of the terms is free, so each cell errs on its own
                terms = self._apply(node, {x: np.abs(array) for x, array in inputs.items()})
                value = value + terms * error * rng.uniform(-1, 1, value.shape)
            elif node.op in _ROUNDED:
                value = value * (1 + error * _hashed(value, rng.integers(2**63, dtype=np.uint64)))
            values[node] = np.asarray(value)
        for spread, y, expected in zip(self._spreads, self.roots, self.expected, strict=True):
            np.fmax(spread, np.abs(values[y] - expected), out=spread)

    def complaint(self, position, actual):
        """What is wrong with a value of the tensor at `position`, or None."""
        expected = self.expected[position]
        excess = np.abs(actual - expected) - TOLERANCE * np.abs(expected).max() - NEGLIGIBLE
        while (wrong := ~(excess <= MARGIN * self._spreads[position])).any():
            if self._probes == PROBES:
                worst = np.argmax(np.where(wrong, excess, 0))
                at = tuple(map(int, np.unravel_index(worst, expected.shape)))
                example = f"at {at}, {actual[at]:.7g} is not {expected[at]:.7g}"
                return f"{wrong.sum()} of {wrong.size} values are wrong; {example}"
            with np.errstate(all="ignore"):
                self._probe()
        return None
