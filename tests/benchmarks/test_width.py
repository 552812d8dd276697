"""The measurements beside the main tables. Nothing here depends on a speed."""

import sys

import numpy as np
import pytest

from benchmarks.width import __main__ as command
from benchmarks.width import measuring
from tests.helpers.processes import posix_only


@posix_only
def test_a_fresh_process_does_not_inherit_the_peak_memory():
    ballast = np.ones(200_000_000, np.uint8)
    ours = measuring.peak_megabytes()
    assert ours > ballast.nbytes / 1e6
    assert 10 < measuring.in_fresh_process(measuring.peak_megabytes) < ours - 150


@posix_only
def test_a_command_is_charged_its_own_memory_alone():
    idle, busy = (measuring.command_megabytes([sys.executable, "-c", f"b'x' * {n}"]) for n in (1, 50_000_000))
    assert idle < 30
    assert 35 < busy - idle < 65


def test_tables_have_a_row_for_each_name():
    text = measuring.tabulated(["Name", "a", "b"], {"x": [1234.4, 0.126], "y": [12.34, -5]})
    assert text.splitlines() == [
        "| Name | a | b |",
        "| --- | ---: | ---: |",
        "| x | 1,234 | 0.13 |",
        "| y | 12.3 | -5.00 |",
    ]


def test_an_unknown_measurement_is_refused(capsys):
    with pytest.raises(SystemExit):
        command.main(["table", "speed"])
    assert "no measurement speed; choose from large" in capsys.readouterr().err
