"""The programs that `fit` and `predict` hand to a back end for a benchmark workload."""

from collections.abc import Callable
from typing import NoReturn

import tinynet as tn
from benchmarks.chains.spec import Chain
from benchmarks.chains.with_tinynet import network
from benchmarks.recurrent.spec import Recurrent
from benchmarks.recurrent.with_tinynet import network as recurrent_network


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


def _first_program(net: tn.Graph, call: Callable[[tn.Graph], object]) -> tn.Program:
    try:
        call(net.to(_Capturing()))
    except _Captured as captured:
        return captured.program
    raise RuntimeError("no program was run")


def training_program(spec: Chain | Recurrent) -> tn.Program:
    """One step of Adam."""
    x, y = spec.data(spec.batch)
    if isinstance(spec, Chain):
        model, loss = network(spec, "numpy"), str(spec.loss)
    else:
        model, loss = recurrent_network(spec, "numpy"), "cross_entropy"
    return _first_program(
        model, lambda net: net.fit(x, y, loss=loss, optimizer=tn.Adam(), batch_size=spec.batch, progress=False)
    )


def inference_program(chain: Chain) -> tn.Program:
    """A prediction, with batch norm folded."""
    x, _ = chain.data(1)
    return _first_program(network(chain, "numpy"), lambda net: net.predict(x))
