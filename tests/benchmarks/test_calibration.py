"""The calibration's fitting and output. No test here depends on how long anything takes."""

import dataclasses
import math

import pytest

from benchmarks import calibrate
from benchmarks.calibration import cpu
from benchmarks.calibration.fitting import Sample, fit, typical_error
from tinynet.backends.cpu import CpuBackend, Machine
from tinynet.backends.cpu.kernels.copy import copy_cycles


def test_fitting_recovers_known_constants():
    truth = Machine(copy_cycles=130, copy_cycles_per_vector=0.8)
    samples = [
        Sample(copy_cycles(truth, words, 8), lambda machine, words=words: copy_cycles(machine, words, 8))
        for words in (8, 64, 512, 4096, 32768)
    ]
    fitted = fit(Machine(), cpu.COPY_FIELDS, samples)
    assert (fitted.copy_cycles, fitted.copy_cycles_per_vector) == pytest.approx((130, 0.8), rel=0.06)
    assert typical_error(fitted, samples) < 0.05 < typical_error(Machine(), samples)


def test_a_printed_description_gives_the_same_machine():
    machine = Machine(l1_bytes=49152, barrier_cycles=312.5)
    assert dataclasses.asdict(eval(cpu.describe(machine))) == dataclasses.asdict(machine)


def test_each_kind_of_measurement_runs():
    watch = cpu.Stopwatch(CpuBackend().target, seconds=0)
    kernels = [cpu.gemm_samples, cpu.pooling_samples, cpu.copy_samples, cpu.elementwise_samples]
    for samples in [*(measure(watch) for measure in kernels), cpu.step_samples(watch, threaded=False)]:
        measured, predict = next(samples)
        assert 0 < measured < math.inf
        assert 0 < predict(watch.target.machine) < math.inf


def test_a_back_end_without_a_cost_model_is_refused(capsys):
    with pytest.raises(SystemExit):
        calibrate.main(["--backend", "numpy"])
    assert "no cost model" in capsys.readouterr().err
