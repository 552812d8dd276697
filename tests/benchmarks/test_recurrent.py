"""Each framework's builder of the recurrent workloads must learn, or its time would mean nothing."""

import importlib
from dataclasses import replace
from functools import partial

import pytest

from benchmarks.recurrent.spec import CHAR_GRU, SENSOR_LSTM
from benchmarks.task import Task
from tests.helpers.support import require


@pytest.mark.parametrize(("spec", "framework"), [(CHAR_GRU, "tinynet"), (CHAR_GRU, "torch"), (SENSOR_LSTM, "jax")])
def test_the_loss_falls(spec, framework, request):
    module = require(framework)
    if framework == "torch":  # building changes these for every later test
        request.addfinalizer(partial(module.set_flush_denormal, False))
        request.addfinalizer(partial(module.set_num_threads, module.get_num_threads()))
    spec = replace(spec, length=3, units=4)
    builder = importlib.import_module(f"{spec.builders}.with_{framework}")
    run = builder.build(spec, Task(True, 4, 1, 1, "auto"), *spec.data(4))
    first, later = (loss if isinstance(loss, float) else loss["loss"][-1] for loss in (run(1), run(20)))
    assert later < first
