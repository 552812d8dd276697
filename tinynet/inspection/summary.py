"""A model as a table, or in one line."""

from collections.abc import Iterable, Iterator

import numpy as np

from tinynet.inference.interface import Model, network_of
from tinynet.inspection.stages import input_names, output_names, shapes, stages
from tinynet.inspection.text import Table
from tinynet.ir.variable import Variable
from tinynet.layers.network import Network, variables_in
from tinynet.serialization.traced_layer import specs_of, trace_layer


def parameter_count(variables: Iterable[Variable]) -> int:
    """Weights, whether learned or int8, apart from those that a table leaves unconnected."""
    return sum(
        v.size if v.mask is None else int(np.broadcast_to(v.mask, v.shape).sum())
        for v in variables
        if v.learned or v.dtype == "int8"
    )


def _rows(network: Network, indent: str) -> Iterator[list[str]]:
    found = stages(network)
    names = input_names(network) | output_names(found)
    previous = list(network.inputs)
    for stage in found:
        sources = "" if stage.inputs == previous else ", ".join(names[x] for x in stage.inputs)
        previous = stage.outputs
        count = parameter_count(stage.variables)
        yield [indent + stage.name, stage.kind, sources, shapes(stage.outputs), f"{count:,}" if count else ""]
        if stage.layer and network_of(stage.layer):
            yield from _rows(trace_layer(stage.layer, specs_of(stage.outputs[0].attrs["call"].inputs)), indent + "  ")


def summarize(model: Model) -> Table:
    rows = [["Layer", "Type", "From", "Output", "Parameters"]]
    rows += [[name, "Input", "", str(x.shape), ""] for x, name in input_names(model.network).items()]
    rows += _rows(model.network, "")
    if not any(row[2] for row in rows[1:]):  # a plain chain
        rows = [row[:2] + row[3:] for row in rows]
    variables = variables_in(model.outputs)
    kilobytes = sum(v.size * np.dtype(v.dtype).itemsize for v in variables) / 1000
    notes = [f"{parameter_count(variables):,} parameters, {kilobytes:,.1f} kB"]
    notes.append(f"Back end: {model.backend.description}. Seed: {model.seed}.")
    return Table.of(" ".join(filter(None, [type(model).__name__, model.name])), rows, notes, numeric=1)


def one_line(model: Model) -> str:
    title = type(model).__name__ + (f" {model.name!r}" if model.name else "")
    counts = {"layer": len(model.layers), "parameter": parameter_count(variables_in(model.outputs))}
    sizes = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    return f"<{title}: {shapes(model.inputs)} -> {shapes(model.outputs)}; {sizes}>"
