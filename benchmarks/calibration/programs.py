"""The programs that `fit` and `predict` hand to a back end for a benchmark workload."""

from collections.abc import Callable
from typing import NoReturn

import tinynet as tn
from benchmarks.chains.spec import Chain
from benchmarks.chains.with_tinynet import network


class _Captured(Exception):
    def __init__(self, program: tn.Program) -> None:
        self.program = program


class _Capture(tn.Executable):
    def __init__(self, program: tn.Program) -> None:
        self._program = program

    def run(self, *arguments: object, **keywords: object) -> NoReturn:
        raise _Captured(self._program)


class _Capturing(tn.Backend):
    """Stops at the first run of a program. Nothing has been computed by then, but all its variables have values."""

    name = "capturing"

    def compile(self, program: tn.Program) -> tn.Executable:
        return _Capture(program)


def _first_program(chain: Chain, call: Callable[[tn.Graph], object]) -> tn.Program:
    try:
        call(network(chain, "numpy").to(_Capturing()))
    except _Captured as captured:
        return captured.program
    raise RuntimeError(f"no program was run for {chain.name}")


def training_program(chain: Chain) -> tn.Program:
    """One step of Adam."""
    x, y = chain.data(chain.batch)
    return _first_program(
        chain, lambda net: net.fit(x, y, loss=chain.loss, optimizer=tn.Adam(), batch_size=chain.batch, progress=False)
    )


def inference_program(chain: Chain) -> tn.Program:
    """A prediction, with batch norm folded."""
    x, _ = chain.data(1)
    return _first_program(chain, lambda net: net.predict(x))
