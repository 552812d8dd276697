"""Kernels also run on the caller's thread, whose stack may be as small as musl's."""

import threading

import numpy as np

import tinynet as tn
from tests.helpers.processes import in_own_process


@in_own_process
def test_a_thread_with_a_small_stack_trains_and_predicts():
    x, results = np.random.default_rng(0).random((40, 2, 8, 8)), []

    def work():
        layers = [tn.Conv2D(4, 3), tn.BatchNorm(activation="gelu"), tn.MaxPool2D(2), tn.Flatten(), tn.Dense(3)]
        net = tn.Sequential(layers, x.shape[1:], seed=0)
        net.fit(x, np.arange(40) % 3, loss="cross_entropy", progress=False)
        results.append(net.predict(x))

    threading.stack_size(128 * 1024)
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    work()
    np.testing.assert_array_equal(*results)
