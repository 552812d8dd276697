"""Winograd's algorithm along the rows alone: every form under odd blockings, its accuracy, and where it is chosen."""

import random

import numpy as np
import pytest

import tinynet as tn
from tests.backends.cpu.test_winograd import INPUTS, TOLERANCE, plan_of
from tests.helpers.cpu_plans import Forcing, Recording, forced
from tests.helpers.parity import Case, Trial, assert_close, definition
from tinynet.backends.cpu.isa import Tile
from tinynet.backends.numpy import NumpyBackend

FORMS = [(4, 2), (5, 2), (7, 2), (4, 3), (6, 3), (3, 4), (5, 4), (2, 5), (4, 5), (3, 6), (2, 7)]


@pytest.mark.parametrize("kind", [tn.Conv2D, tn.Deconv2D])
@pytest.mark.parametrize(("m", "r"), FORMS)
def test_each_form_at_every_edge(m, r, kind, cpu_backend):
    """A convolution's last stride phase may lack a tap, and its padding may be taller than its kernel."""
    rng = random.Random(f"{m} {r} {kind.__name__}")
    stride, is_conv = (rng.randint(1, 2), rng.randint(1, 3)), kind is tn.Conv2D
    kernel = stride[0] * rng.randint(1, 2), stride[1] * r - (is_conv and stride[1] > 1)
    padding = [(rng.randint(0, 3 if is_conv else 1), rng.randint(0, 1)), (rng.randint(0, 3), rng.randint(0, 3))]
    options = {"bias": rng.random() < 0.7, "activation": rng.choice([None, "relu6", "leaky_relu"])}
    nchwc = (FORMS.index((m, r)) + is_conv) % 2 == 0
    most_channels, batch = (37, 2) if nchwc else (7, 17)
    layer = kind(rng.randint(1, most_channels), kernel, stride=stride, padding=padding, **options)
    case = Case(
        "rows", [(rng.randint(1, most_channels), rng.randint(4, 13), rng.randint(20, 30))], batch, [layer], trains=False
    )
    forcing = Forcing(0 if nchwc else rng.randint(1, 2), 1, rng.randint(1, 3), nchwc)
    max_tile = Tile(8, rng.randint(1, 8))
    recording = Recording(forced(cpu_backend, forcing, winograd_1d_outputs=m, max_tile=max_tile, isolate_buffers=True))
    assert_close(Trial(case, recording).predicted(), definition(case), TOLERANCE)
    assert f"F({m}, " in recording.explain(batch)


@pytest.mark.parametrize("kind", INPUTS)
@pytest.mark.parametrize(("m", "r"), [(7, 2), (6, 3), (4, 5), (2, 7)])
def test_the_longest_sums_stay_close_to_float64(m, r, kind, cpu_backend):
    case = Case("accuracy", [(64, 4, 15)], 2, [tn.Conv2D(8, (4, r), padding="same")])
    recording = Recording(forced(cpu_backend, Forcing(1, 1, 1, False), winograd_1d_outputs=m))
    trials = Trial(case, recording), Trial(case, NumpyBackend(np.float64))
    for trial in trials:
        trial.x = [np.float32(INPUTS[kind](np.random.default_rng(0), trial.x[0].shape))]
    assert_close(*(trial.trained() for trial in trials), TOLERANCE / 2)
    assert f"F({m}, {r})" in recording.explain(2)


def test_the_planner_chooses_it_for_few_channels_and_for_signals(cpu_backend):
    assert "winograd_1d" in plan_of([tn.Conv2D(12, 5)], (4, 16, 16), cpu_backend, 64)
    assert "winograd_1d" in plan_of([tn.Conv1D(32, 3)], (32, 100), cpu_backend, 64)
    assert "winograd_1d" in plan_of([tn.Conv1D(32, 5), tn.Conv1D(32, 5)], (32, 100), cpu_backend, 1)
    assert "winograd_1d" not in plan_of([tn.Conv2D(1, 2)], (4, 16, 16), cpu_backend, 64)
