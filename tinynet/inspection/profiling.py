"""Timing each layer of a model."""

import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tinynet._util.checks import check_int
from tinynet.backends.base import Data
from tinynet.inference.interface import Model, as_layer
from tinynet.inspection.stages import ModelStage, stages
from tinynet.inspection.tables import ShowsAsTable, TextTable
from tinynet.ir.rewrite import substitute
from tinynet.ir.tensor import Array, Spec, Tensor
from tinynet.layers.tracing import Input, strip_layer_marks
from tinynet.ops.derivatives import grad
from tinynet.ops.movement import index
from tinynet.passes.program import Program
from tinynet.passes.resolve_modes import RandomState, resolve_modes
from tinynet.serialization.traced_layer import trace_layer


@dataclass(frozen=True, repr=False)
class Profile(ShowsAsTable):
    """Times in seconds: `layers` for each layer run alone, and `total` for `predict`, in which layers may be fused."""

    layers: dict[str, float]
    total: float
    samples: int
    backend: str

    def table(self) -> TextTable:
        layer_total = sum(self.layers.values())
        rows = [[name, f"{time * 1e3:,.3f}", f"{time / layer_total:.0%}"] for name, time in self.layers.items()]
        notes = [f"Layer by layer: {layer_total * 1e3:,.3f} ms. The whole model: {self.total * 1e3:,.3f} ms."]
        return TextTable.from_rows(
            f"{self.samples:,} samples on {self.backend}", [["Layer", "ms", "Share"], *rows], notes, numeric_columns=2
        )


def _stage_program(stage: ModelStage, sources: Sequence[Tensor]) -> Program:
    """Make an inference program of one stage, with new inputs in place of `sources`."""
    if stage.outputs[0].op is grad:
        raise ValueError("an ops.grad between layers cannot be timed apart from them; put it in a layer with them")
    inputs = tuple(Input(x.shape) for x in sources)
    outputs = substitute(stage.outputs, dict(zip(sources, inputs, strict=True)))
    return Program(inputs, tuple(resolve_modes(strip_layer_marks(outputs), RandomState(0), training=False)[0]))


def _best_time(call: Callable[[], object], repeats: int) -> float:
    """Return the shortest of `repeats` runs in seconds, after one run to warm up."""
    return min(timeit.repeat(call, number=1, repeat=repeats + 1)[1:])


def _time_program(model: Model, program: Program, data: Data, batch_size: int | None, repeats: int) -> float:
    # Asking for one value of each output makes the back end compute all of it, but not copy it back to NumPy.
    first_values = tuple(index(y, items=(0,) * len(y.shape)) for y in program.outputs)
    executable = model.backend.compile(Program(program.inputs, first_values))
    return _best_time(lambda: executable.run(data, batch_size), repeats)


def profile(model: Model, x: Any, batch_size: int | None, repeats: int) -> Profile:
    """Time the whole model, and then each stage on the real outputs of the stages before it."""
    check_int(repeats, "repeats")
    total = _best_time(lambda: model.predict(x, batch_size), repeats)
    arrays = model.samples(x)
    count = len(arrays[0])
    if not count:
        raise ValueError("x must hold at least one sample to time")
    network = trace_layer(as_layer(model), tuple(Spec(array.shape[1:], True) for array in arrays))
    values: dict[Tensor, Array] = dict(zip(network.inputs, arrays, strict=True))
    all_stages = stages(network)
    last_use = {source: stage for stage in all_stages for source in stage.inputs}
    times = {}
    for stage in all_stages:
        sources = list(dict.fromkeys(stage.inputs))
        program = _stage_program(stage, sources)
        data = model.backend.stage(
            [values.pop(source) if last_use[source] is stage else values[source] for source in sources], count
        )
        values |= zip(stage.outputs, model.backend.compile(program).run(data, batch_size), strict=True)
        times[stage.name] = _time_program(model, program, data, batch_size, repeats)
    return Profile(times, total, count, model.backend.description)
