"""Many features at once. `python -m tests.helpers.combinations` runs the sweep for more seeds."""

import random
import sys
from pathlib import Path

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.combinations import shipping
from tests.helpers.combinations.checking import Findings, check_seed
from tests.helpers.combinations.comparing import TOLERANCES, assert_close, assert_same_weights, flat, may_refuse
from tests.helpers.combinations.models import FAMILIES
from tests.helpers.combinations.recipes import EPSILON
from tests.helpers.mpi import under_mpiexec
from tests.helpers.support import require
from tinynet.backends import get_backend
from tinynet.backends.cpu import CpuBackend, PlanOptions

QUICK_SEEDS = [5]


def assert_no_faults(seed, backend, folder):
    for oracle in ("onnx", "onnxruntime", "ncnn"):
        require(oracle)
    check_seed(seed, backend, folder, findings := Findings())
    assert not findings.faults, "\n".join(findings.faults)
    assert {"follows_numpy", "resumes", "runs_as_c"} <= set(findings.passed)


@pytest.mark.parametrize(
    "seed",
    [seed if seed in QUICK_SEEDS else pytest.param(seed, marks=pytest.mark.slow) for seed in range(len(FAMILIES))],
)
def test_a_model_of_each_family(seed, tmp_path):
    assert_no_faults(seed, get_backend("auto"), tmp_path)


@pytest.mark.slow
def test_the_sweep_on_vulkan(gpu, tmp_path):
    assert_no_faults(0, gpu, tmp_path)


@pytest.mark.slow
def test_the_sweep_on_two_ranks():
    result = under_mpiexec(2, "mpi4py", "-m", "tests.helpers.combinations", 0, 2, "auto", "--mpi")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "2 passed ranks_agree" in result.stdout


def test_an_error_that_is_not_listed_is_a_fault():
    def check():
        with may_refuse("stream"):
            np.concatenate([])

    (findings := Findings()).attempt("a seed", check)
    assert "need at least one array" in findings.faults[0]


SIGNALS = np.random.default_rng(0).standard_normal((48, 4, 12), np.float32)


def train_a_gru(comm, backend, **options):
    layers = [tn.RandomCrop(padding=1), tn.GaussianNoise(0.1), tn.Mixup(), tn.Conv1D(16, 3, padding="causal")]
    layers += [tn.GRU(16), tn.Dense(16, activation="tanh"), tn.Dense(3)]
    net = tn.Sequential(layers, SIGNALS.shape[1:], backend=backend, precision="mixed", seed=0)
    optimizer = tn.AdamW(0.02, eps=EPSILON, ema_decay=0.7, schedule=tn.schedules.Cosine(final=0.1))
    labels = np.array(["low", "mid", "high"])[SIGNALS[:, :3, -3:].mean(2).argmax(1)]
    options |= {"optimizer": optimizer, "epochs": 3, "batch_size": 16, "validation": 0.2, "progress": False}
    net.fit(SIGNALS, labels, loss="cross_entropy", comm=comm, **options)
    return net


def train_a_gru_on_ranks(comm, folder):
    backend = CpuBackend(options=PlanOptions(always_bfloat16=True))  # By choice, layers so small would stay in float32.
    checkpoint = tn.Checkpoint(folder / "run.safetensors", resume=True)
    train_a_gru(
        comm, backend, checkpoint=checkpoint, on_batch=lambda run: run.epoch == run.rank + 1 == 2 and run.stop()
    )
    resumed, unbroken = train_a_gru(comm, backend, checkpoint=checkpoint), train_a_gru(comm, backend)
    assert "bfloat16" in resumed.explain(8, "cross_entropy")
    assert resumed.history["loss"][-1] < resumed.history["loss"][0]
    for weights in comm.allgather(resumed.weights):
        assert_same_weights(weights, unbroken.weights, "resumed")
    assert_close(flat(resumed.weights), flat(train_a_gru(comm, "numpy").weights), TOLERANCES["mixed"], "NumPy")


@pytest.mark.slow
def test_a_mixed_gru_with_augmentation_ema_a_checkpoint_and_two_ranks_is_quantized_saved_and_exported(tmp_path):
    result = under_mpiexec(2, "mpi4py", "-m", __name__, tmp_path)
    assert result.returncode == 0, result.stderr
    net, arguments = tn.load(tmp_path / "run.safetensors", precision="mixed"), (SIGNALS, tmp_path, random.Random(0))
    small = shipping.saved(shipping.quantized(net, *arguments), *arguments)
    assert shipping.is_int8(small)
    assert small.classes == ("high", "low", "mid")
    for use in (shipping.streams, shipping.through_onnx, shipping.through_ncnn, shipping.streams_as_c):
        use(small, *arguments)


if __name__ == "__main__":
    from mpi4py import MPI

    train_a_gru_on_ranks(MPI.COMM_WORLD, Path(sys.argv[1]))
