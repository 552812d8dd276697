"""How long each layer takes."""

import timeit
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tinynet._util.checks import check_int
from tinynet.backends.base import Data
from tinynet.inference.interface import Model, as_layer
from tinynet.inspection.stages import Stage, stages
from tinynet.inspection.text import Table, Tabular
from tinynet.ir.rewrite import rewrite
from tinynet.ir.tensor import Array, Spec, Tensor
from tinynet.layers.tracing import Input, strip_layer_marks
from tinynet.ops.movement import index
from tinynet.passes.program import Program
from tinynet.passes.resolve_modes import RandomState, resolve_modes
from tinynet.serialization.traced_layer import trace_layer


@dataclass(frozen=True, repr=False)
class Profile(Tabular):
    """`layers` has the seconds of each layer run alone; `total` those of `predict`, where neighbours may fuse."""

    layers: dict[str, float]
    total: float
    samples: int
    backend: str

    def table(self) -> Table:
        apart = sum(self.layers.values())
        rows = [[name, f"{time * 1e3:,.3f}", f"{time / apart:.0%}"] for name, time in self.layers.items()]
        notes = [f"Layer by layer: {apart * 1e3:,.3f} ms. The whole model: {self.total * 1e3:,.3f} ms."]
        return Table.of(f"{self.samples:,} samples on {self.backend}", [["Layer", "ms", "Share"], *rows], notes, 2)


def _program(stage: Stage, sources: Sequence[Tensor]) -> Program:
    inputs = tuple(Input(x.shape) for x in sources)
    outputs = rewrite(stage.outputs, lambda node: node, dict(zip(sources, inputs, strict=True)))
    return Program(inputs, tuple(resolve_modes(strip_layer_marks(outputs), RandomState(0), training=False)[0]))


def _time(model: Model, program: Program, data: Data, batch_size: int | None, repeats: int) -> float:
    # One value of each output makes the back end compute them all, without timing their way back to NumPy.
    corners = tuple(index(y, items=(0,) * len(y.shape)) for y in program.outputs)
    executable = model.backend.compile(Program(program.inputs, corners))
    return min(timeit.repeat(lambda: executable.run(data, batch_size), number=1, repeat=repeats + 1)[1:])


def profile(model: Model, x: Any, batch_size: int | None, repeats: int) -> Profile:
    check_int(repeats, "repeats")
    total = min(timeit.repeat(lambda: model.predict(x, batch_size), number=1, repeat=repeats + 1)[1:])
    arrays = model.samples(x)
    count = len(arrays[0])
    if not count:
        raise ValueError("x must hold at least one sample to time")
    network = trace_layer(as_layer(model), tuple(Spec(array.shape[1:], True) for array in arrays))
    values: dict[Tensor, Array] = dict(zip(network.inputs, arrays, strict=True))
    found = stages(network)
    last_use = {source: stage for stage in found for source in stage.inputs}
    times = {}
    for stage in found:
        sources = list(dict.fromkeys(stage.inputs))
        program = _program(stage, sources)
        data = model.backend.stage([values.pop(s) if last_use[s] is stage else values[s] for s in sources], count)
        values |= zip(stage.outputs, model.backend.compile(program).run(data, batch_size), strict=True)
        times[stage.name] = _time(model, program, data, batch_size, repeats)
    return Profile(times, total, count, model.backend.description)
