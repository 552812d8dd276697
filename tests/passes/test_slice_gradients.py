"""The gradients of many slices of one tensor: right for any slices, and linear in cost."""

import random

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.parity import Case, Formula, check_backend
from tinynet import ops
from tinynet.backends.reference import evaluate
from tinynet.ir.tensor import topological
from tinynet.ir.variable import Variable
from tinynet.passes.autodiff import gradients
from tinynet.passes.lower import lower


def random_index(rng, shape):
    def item(size):
        start, stop = sorted(rng.sample(range(size + 1), 2))
        stepped = slice(start, stop, rng.choice([1, 2, 3])), slice(start, None, rng.choice([2, 2, -1, -2]))
        return rng.choice([slice(None), start, *stepped])

    return tuple(map(item, shape))


def test_any_slices_and_slices_of_slices_get_the_gradient_of_their_cells():
    for seed in range(150):
        rng = random.Random(seed)
        x = Variable("x", tuple(rng.randint(1, 9) for _ in range(rng.randint(1, 3))))
        expected, loss = np.zeros(x.size), 0
        for _ in range(rng.randint(1, 12)):
            part, cells = x, np.arange(x.size).reshape(x.shape)
            for _ in range(rng.randint(1, 2)):
                if part.shape:
                    index = random_index(rng, part.shape)
                    part, cells = part[index], cells[index]
            weights = np.random.default_rng(rng.randrange(2**32)).integers(1, 100, part.shape)
            loss = loss + ops.sum(part * weights)
            expected[cells] += weights
        (found,) = evaluate(lower(gradients(loss, [x])))
        np.testing.assert_array_equal(found.ravel(), expected, f"seed {seed}")


def drop_one_step_at_a_time(x, n):
    for _ in range(n - 1):
        yield x[:, 0]
        x = x[:, 1:]


ACCESS_PATTERNS = {
    "steps": lambda x, n: (x[:, t] for t in range(n)),
    "both directions": lambda x, n: (x[:, t] * x[:, -1 - t] for t in range(n)),
    "gates": lambda x, n: (x[:2, t] * x[2:, t] for t in range(n)),
    "windows": lambda x, n: (x[:, t : t + 3] for t in range(n - 2)),
    "every other": lambda x, n: (x[:, t] for t in range(0, n, 2)),
    "phases": lambda x, n: (x[:, t :: n // 4] for t in range(n // 4)),
    "cells": lambda x, n: (x[t % 4, t] for t in range(n)),
    "slices of slices": drop_one_step_at_a_time,
}


@pytest.mark.parametrize("pattern", ACCESS_PATTERNS)
def test_the_work_of_a_gradient_grows_linearly_with_the_length(pattern):
    def element_count(n):
        x = tn.Input((4, n))
        loss = sum(ops.sum(ops.tanh(part)) for part in ACCESS_PATTERNS[pattern](x, n))
        return sum(node.size for node in topological(lower(gradients(loss, [x]))))

    assert element_count(64) < 4.6 * element_count(16)  # quadratic growth would give 16


def test_a_recurrence_trains_on_every_back_end(backend):
    def recurrence(x, table):
        h = x[:, 0]
        for t in range(1, 4):
            h = ops.tanh(h + x[:, t] * table[t])
        return h

    check_backend(Case("recurrence", [(3, 5)], 4, [Formula(recurrence, parameters=[(4, 3)])]), backend)
