"""Pooling of one sample that separates pairs of columns in registers."""

import numpy as np
import pytest

import tinynet as tn
from tests.backends.cpu.test_nchwc import kernels_in, predicted_plan, randomized
from tests.helpers.cpu_plans import Forcing, forced


@pytest.mark.parametrize(("shape", "threads"), [((5, 7, 9), 1), ((2, 9, 70), 3), ((3, 4, 64), 2)])
def test_pairs_of_columns_need_no_copies(shape, threads, cpu_backend):
    image, channels = tn.Input(shape), shape[0]
    layers = [tn.MaxPool2D(2), tn.AvgPool2D(2), tn.Conv2D(channels, (3, 2), stride=(1, 2), groups=channels)]
    outputs = [tn.Flatten()(tn.Activation("relu")(layer(image))) for layer in layers]
    net = randomized(tn.Graph(image, tn.Concat()(*outputs), backend="numpy", seed=0), 0)
    backend = forced(cpu_backend, Forcing(0, 1, threads, False), isolate_buffers=True)
    plan = predicted_plan(net, np.random.default_rng(0).normal(size=(2, *shape)), backend)
    assert kernels_in(plan).count("column_pairs") == 3
