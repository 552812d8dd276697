"""The plans of the benchmark workloads, on fixed machine descriptions.

Any tile or partition gives right results, so only these tests notice when the planner starts to choose slow ones. They
only make plans and never run them, so they pass on any host. After a deliberate change, measure it with the benchmarks,
run `pytest tests/backends/cpu/test_snapshots.py --update-snapshots`, and commit the new files in snapshots/.
"""

import functools
import re

import pytest

import tinynet as tn
from benchmarks.calibration.programs import inference_program, training_program
from benchmarks.workloads import CHAINS
from tests.helpers.snapshots import Snapshots
from tinynet._cpu import lib
from tinynet.backends.cpu.executable import CpuExecutable
from tinynet.backends.cpu.isa import Isa, Tile, instruction_sets, tiles_up_to
from tinynet.backends.cpu.machine import AVX2_MACHINE, AVX512_MACHINE, PlanOptions, Target

THREADS = 4


def described_isa(name, simd_width, registers, int8x4, float_max_nr, integer_max_nr):
    """An instruction set that the host need not have, or even have compiled."""
    tiles = tiles_up_to(float_max_nr), tiles_up_to(integer_max_nr)
    return Isa(0, name, simd_width, registers, int8x4, *tiles, supported=False)


AVX512 = described_isa("avx512", 16, 32, lib.INT8X4_NEVER, [8, 8, 7, 6, 5, 4, 3, 2], [8, 8, 7, 6, 5, 4, 3, 2])
AVX2 = described_isa("avx2", 8, 16, lib.INT8X4_EMULATED, [8, 6, 4, 3, 2, 2, 1, 1], [8, 6, 3, 2, 2, 2, 1, 1])
TARGETS = {"avx512": Target(AVX512, AVX512_MACHINE), "avx2": Target(AVX2, AVX2_MACHINE)}


@pytest.fixture(autouse=True)
def _fixed_thread_count():
    tn.set_threads(THREADS)
    yield
    tn.set_threads(None)


@functools.cache
def programs(chain):
    """A training step at the workload's batch size, and a prediction for one sample."""
    return [("training", training_program(chain), chain.batch), ("prediction", inference_program(chain), 1)]


def plan_summary(chain, target):
    """The partition, the memory, the stages and the GEMMs, without tensor names, which change too easily."""
    lines = []
    for title, program, batch in programs(chain):
        lines.append(f"# {title}, batch of {batch}")
        for line in CpuExecutable(program, target).explain(batch).splitlines():
            if line.startswith(("partition:", "memory:", "stage ")):
                lines.append(line)
            elif "across lanes" in line:
                lines.append(re.sub(r"igemm \[.*?\] |\[.*?\] | across lanes", "", line))
    return "\n".join(lines)


@pytest.mark.parametrize("machine", TARGETS)
@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: chain.name)
def test_the_plan_is_unchanged(chain, machine, snapshot):
    snapshot(f"{chain.name}-{machine}", plan_summary(chain, TARGETS[machine]))


@pytest.mark.parametrize("machine", TARGETS)
@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: chain.name)
def test_forcing_the_smallest_tile_fails_the_snapshot(chain, machine, snapshot):
    summary = plan_summary(chain, TARGETS[machine]._replace(options=PlanOptions(max_tile=Tile(1, 1), winograd_tile=0)))
    assert set(re.findall(r"tile (\d+x\d+)", summary)) == {"1x1"}
    with pytest.raises(AssertionError, match="differs from the snapshot"):
        Snapshots(snapshot.folder, update=False)(f"{chain.name}-{machine}", summary)


@pytest.mark.parametrize("described", [AVX512, AVX2], ids=lambda isa: isa.name)
def test_the_described_instruction_sets_match_the_compiled_ones(described):
    compiled = {isa.name: isa for isa in instruction_sets()}.get(described.name)
    if compiled is None:
        pytest.skip("this build is not for x86-64")
    for field in ("simd_width", "registers", "int8x4", "float_tiles", "integer_tiles"):
        assert getattr(described, field) == getattr(compiled, field)
