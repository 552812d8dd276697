"""Random geometries with each buffer in an allocation of its own, filled with NaN.

A result that depends on memory that was never written then fails here, and an overrun, which the workspace would hide,
fails under AddressSanitizer (.ci/sanitizers).
"""

import numpy as np
import pytest

from tests import test_cpu_plans
from tests.cases import CASES, random_geometry
from tests.parity import check_backend
from tinynet.backends.cpu.builder import WORD, Builder
from tinynet.graph import variable

GEOMETRIES = [*CASES, *map(random_geometry, range(1000, 1090))]
WAYS = [None, *test_cpu_plans.WAYS]


@pytest.fixture(autouse=True)
def _separate_buffers(monkeypatch):
    assign_addresses = Builder._assign_addresses

    def separate(builder, blocks):
        refs = [(ref, buffer, ref["offset"]) for ref, buffer in builder._refs if buffer.array is None]
        assign_addresses(builder, blocks)
        for ref, buffer, offset in refs:
            copies = blocks if ref.get("block") else 1
            if buffer.batched and not ref.get("block"):
                copies, ref["team"] = builder.teams, buffer.size * WORD
            if buffer.array is None:
                buffer.array = np.full(buffer.size * copies, np.nan, np.float32)
            ref |= {"base": 0, "offset": buffer.array.ctypes.data + offset}
        return 1

    monkeypatch.setattr(Builder, "_assign_addresses", separate)
    monkeypatch.setattr(variable, "ALIGNMENT", 1)  # leaves no spare word around weights and constants


@pytest.mark.parametrize("position", range(len(GEOMETRIES)), ids=[case.name for case in GEOMETRIES])
def test_kernels_stay_inside_their_buffers(position, cpu_backend, monkeypatch):
    case, way = GEOMETRIES[position], WAYS[position % len(WAYS)]
    if way:
        test_cpu_plans.test_every_division_matches_the_definition(case, way, cpu_backend, monkeypatch)
    else:
        check_backend(case, cpu_backend)
