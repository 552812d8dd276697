"""The case table under every way of dividing a batch and of filling the lanes, not just the one to be chosen."""

import pytest

from tests.cases import CASES
from tests.parity import check_backend
from tinynet.backends.cpu import builder, connection, division, linear, weight_gradient

# Vectors in a block's cell (0 for blocks of one sample), teams, members, and whether channels go across the lanes.
WAYS = [(0, 1, 1, False), (0, 2, 1, True), (0, 1, 3, False), (0, 1, 2, True), (1, 2, 2, False), (2, 1, 3, True)]


def force(way, cpu_backend, monkeypatch):
    vectors, teams, members, across_channels = way
    shape = builder.Shape(vectors * cpu_backend.isa.lanes or 1, teams, members)
    monkeypatch.setattr(division.Divider, "divide", lambda *_: division.Division(1e8, shape))
    monkeypatch.setattr(builder, "_CYCLES_A_PART", 1)
    monkeypatch.setattr(builder, "_VECTORS_A_STRIPE", 2)
    monkeypatch.setattr(connection.Choice, "between", lambda *_: connection.Choice(1, across_channels))
    for module in (linear, weight_gradient):  # small cases then need several passes, as large ones do
        monkeypatch.setattr(module, "L1_WORDS", 40 * cpu_backend.isa.lanes)


@pytest.mark.parametrize("way", WAYS, ids=lambda way: "{}v-{}x{}-{}".format(*way))
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_every_division_matches_the_definition(case, way, cpu_backend, monkeypatch):
    force(way, cpu_backend, monkeypatch)
    check_backend(case, cpu_backend)
