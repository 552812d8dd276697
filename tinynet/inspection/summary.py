"""A model as a table, or in one line."""

from collections.abc import Iterable, Iterator

import numpy as np

from tinynet.inference.interface import Model, network_of
from tinynet.inspection.stages import format_shapes, input_names, output_names, stages
from tinynet.inspection.tables import TextTable
from tinynet.ir.variable import Variable
from tinynet.layers.network import Network, variables_in
from tinynet.serialization.traced_layer import specs_of, trace_layer


def parameter_count(variables: Iterable[Variable]) -> int:
    """Count the learned and the int8 weights, without those that a connection table leaves out."""
    return sum(
        variable.size if variable.mask is None else int(np.broadcast_to(variable.mask, variable.shape).sum())
        for variable in variables
        if variable.learned or variable.dtype == "int8"
    )


def _rows(network: Network, indent: str) -> Iterator[list[str]]:
    """Yield a table row for each stage, followed by indented rows for the stages of a nested model."""
    found = stages(network)
    names = input_names(network) | output_names(found)
    previous = list(network.inputs)
    for stage in found:
        sources = "" if stage.inputs == previous else ", ".join(names[x] for x in stage.inputs)
        previous = stage.outputs
        count = parameter_count(stage.variables)
        yield [indent + stage.name, stage.kind, sources, format_shapes(stage.outputs), f"{count:,}" if count else ""]
        if stage.layer and network_of(stage.layer):
            yield from _rows(trace_layer(stage.layer, specs_of(stage.outputs[0].attrs["call"].inputs)), indent + "  ")


def summarize(model: Model) -> TextTable:
    """Tabulate a model's layers, output shapes and parameter counts."""
    rows = [["Layer", "Type", "From", "Output", "Parameters"]]
    rows += [[name, "Input", "", str(x.shape), ""] for x, name in input_names(model.network).items()]
    rows += _rows(model.network, "")
    if not any(row[2] for row in rows[1:]):  # In a plain chain, the "From" column is empty.
        rows = [row[:2] + row[3:] for row in rows]
    variables = variables_in(model.outputs)
    kilobytes = sum(variable.size * np.dtype(variable.dtype).itemsize for variable in variables) / 1000
    notes = [f"{parameter_count(variables):,} parameters, {kilobytes:,.1f} kB"]
    notes.append(f"Back end: {model.backend.description}. Seed: {model.seed}.")
    return TextTable.from_rows(
        " ".join(filter(None, [type(model).__name__, model.name])), rows, notes, numeric_columns=1
    )


def one_line(model: Model) -> str:
    """Describe a model in one line, for its `repr`."""
    title = type(model).__name__ + (f" {model.name!r}" if model.name else "")
    counts = {"layer": len(model.layers), "parameter": parameter_count(variables_in(model.outputs))}
    sizes = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
    return f"<{title}: {format_shapes(model.inputs)} -> {format_shapes(model.outputs)}; {sizes}>"
