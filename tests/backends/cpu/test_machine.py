"""Machine descriptions, plan options and `explain`."""

import dataclasses
import pickle
import re
import sys

import numpy as np
import pytest
from numpy._core._multiarray_umath import __cpu_features__

import tinynet as tn
from tests.conftest import INSTRUCTIONS
from tests.helpers.cpu_plans import Forcing, forced
from tests.helpers.parity import Case, check_backend
from tinynet import ops
from tinynet.backends.cpu import CpuBackend, Machine, Partition, PlanOptions
from tinynet.backends.cpu.caches import cache_sizes, sysfs_cache_sizes
from tinynet.backends.cpu.isa import Tile, instruction_sets


def convolution_program(channels=64):
    x = tn.Input((channels, 8, 8))
    return tn.Program((x,), (ops.tanh(ops.conv(x, np.ones((32, channels, 3, 3)))),))


def test_cache_sizes_are_read_from_sysfs(tmp_path):
    caches = [("1", "Data", "48K"), ("1", "Instruction", "32K"), ("2", "Unified", "1280K"), ("3", "Unified", "0K")]
    for index, cache in enumerate(caches):
        (folder := tmp_path / f"index{index}").mkdir()
        for name, text in zip(("level", "type", "size"), cache, strict=True):
            (folder / name).write_text(text + "\n")
    assert sysfs_cache_sizes(tmp_path) == {1: 48 * 1024, 2: 1280 * 1024}
    assert sysfs_cache_sizes(tmp_path / "missing") == {}


def test_the_instruction_sets_are_those_that_numpy_finds():
    """This also fails where the tests do not know the processor's name, and so would skip the C back ends."""
    found = {f"{isa.family}:{isa.name}": isa.supported for isa in instruction_sets()}
    assert found == {name: all(map(__cpu_features__.get, needs)) for name, needs in INSTRUCTIONS.items()}


@pytest.mark.skipif(sys.platform == "linux", reason="Linux may report no caches")
def test_the_system_reports_plausible_caches():
    sizes = cache_sizes()
    assert 2**14 <= sizes[1] < sizes[2] <= 2**26


def test_the_default_machine_has_the_reported_cache_sizes(cpu_backend):
    reported = {level: size for level, size in cache_sizes().items() if level <= 3}
    if not reported:
        pytest.skip("this system reports no cache sizes")
    assert {level: getattr(cpu_backend.target.machine, f"l{level}_bytes") for level in reported} == reported


def test_a_smaller_l1_cache_makes_more_passes(cpu_backend):
    def passes(l1_bytes):
        options = PlanOptions(Partition(cpu_backend.isa.simd_width, 1, 1), winograd_tile=0)
        backend = CpuBackend(None, cpu_backend.isa.name, Machine(l1_bytes=l1_bytes), options)
        return int(re.search(r"(\d+) passes", backend.compile(convolution_program(256)).explain(16))[1])

    assert passes(8192) > passes(32768)


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "1"])
def test_a_machine_refuses_a_senseless_constant(value):
    with pytest.raises(ValueError, match="barrier_cycles must be a finite number above 0"):
        Machine(barrier_cycles=value)
    with pytest.raises(TypeError, match="no field"):
        Machine(barrier=value)


@pytest.mark.parametrize("partition", [Partition(3, 1, 1), Partition(1, 0, 1), Partition(0, 1, 1)], ids=str)
def test_a_partition_that_the_kernels_cannot_run_is_refused(partition, cpu_backend):
    with pytest.raises(ValueError, match="a partition needs"):
        CpuBackend(None, cpu_backend.isa.name, options=PlanOptions(partition))


def test_a_pickled_back_end_keeps_the_machine_that_it_was_given(cpu_backend):
    machine = Machine(barrier_cycles=123)
    copy = pickle.loads(pickle.dumps(CpuBackend(None, cpu_backend.isa.name, machine)))
    assert dataclasses.asdict(copy.target.machine) == dataclasses.asdict(machine)


def test_the_smallest_tile_gives_the_same_results(cpu_backend):
    case = Case("smallest tile", [(3, 6, 7)], 5, [tn.Conv2D(9, 3, padding="same"), tn.Flatten(), tn.Dense(4)])
    check_backend(case, forced(cpu_backend, None, max_tile=Tile(1, 1)))


def test_explain_shows_the_program_and_its_plan(cpu_backend):
    lanes = cpu_backend.isa.simd_width
    text = forced(cpu_backend, Forcing(1, 2, 2, False)).compile(convolution_program()).explain(3 * lanes)
    convolution = re.search(r"(%\d+) = fused_linear", text)[1]
    assert f"partition: 3 blocks of {lanes} samples, 2 thread groups of 2 threads\n" in text
    assert "stage 0 (for each block): 4 calls, 3 barriers\n" in text
    assert re.search(rf"\| igemm \[{convolution}\] broadcast, samples across lanes, M=32 N=36 K=\d+, tile \dx\d", text)
    assert re.search(r"\| elementwise \[%\d+\] tanh, tile of \d+ vectors, 4 shards", text)


def test_explain_refuses_an_empty_batch(cpu_backend):
    with pytest.raises(ValueError, match="batch_size"):
        cpu_backend.compile(convolution_program()).explain(0)
