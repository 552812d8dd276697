"""Collecting the layers and weights of an ncnn export, and turning the layers into .param text."""

import string
from collections import Counter
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

import numpy as np

from tinynet.inference.interface import Model
from tinynet.interop.common.graph_writer import ExportOptions, GraphWriter, as_float16
from tinynet.interop.ncnn import file_format as ncnn
from tinynet.interop.ncnn.file_format import LayerLine, Params
from tinynet.interop.ncnn.params import SIZE_IDS, EmbedParam
from tinynet.ir.tensor import Array, Shape, Tensor

_MAX_NAME_BYTES = 200  # ncnn reads 255 bytes, and a suffix may follow.
_BLOB_PUNCTUATION = string.punctuation.replace("=", "")  # stays as it is in the names of inputs and outputs
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def _as_float32(value: Any) -> Any:
    """Round a parameter to a finite float32, since ncnn parses neither "inf" nor an exponent of three digits."""
    if isinstance(value, list):
        return list(map(_as_float32, value))
    return float(np.float32(np.clip(value, -_FLOAT32_MAX, _FLOAT32_MAX))) if isinstance(value, float) else value


class NcnnWriter(GraphWriter):
    """An ncnn model under construction. A blob holds one sample, and a scalar sample is a vector of one value."""

    FORMAT = "ncnn"

    def __init__(self, model: Model, options: ExportOptions) -> None:
        super().__init__(model, options)
        self.lines: list[LayerLine] = []
        self.bin_chunks: list[bytes] = []
        for x, name in self.names.items():
            self.label = name
            self.lines.append(LayerLine("Input", name, [], [name], self.shape_params(x.shape)))

    def unique_name(self, wanted: str) -> str:
        # Percent-encoding keeps white space and "=" out of the .param file.
        return super().unique_name(quote(wanted, errors="replace")[:_MAX_NAME_BYTES])

    def endpoint_name(self, wanted: str) -> str:
        return super().unique_name(quote(wanted, safe=_BLOB_PUNCTUATION, errors="replace")[:_MAX_NAME_BYTES])

    def shape_params(self, shape: Shape) -> Params:
        """Return the parameters that state a shape for Input, MemoryData or Reshape."""
        shape = shape or (1,)
        if len(shape) not in SIZE_IDS:
            raise self.unsupported(f"samples of more than four axes, such as {shape}")
        return dict(sorted(zip(SIZE_IDS[len(shape)], shape, strict=True)))

    def emit(self, kind: str, inputs: Sequence[str], params: Params | None = None, *vectors: Array) -> str:
        """Append a layer and return its name, which its output blob shares. `vectors` are stored untagged."""
        name = self.unique_name(self.label or kind)
        rounded = {param_id: _as_float32(value) for param_id, value in (params or {}).items()}
        self.lines.append(LayerLine(kind, name, list(inputs), [name], rounded))
        self.bin_chunks += [np.asarray(vector, "<f4").tobytes() for vector in vectors]
        return name

    def emit_unary(self, node: Tensor, kind: str, params: Params | None = None, *vectors: Array) -> str:
        """Append a layer that reads the first input of `node`."""
        return self.emit(kind, [self.name_of(node.inputs[0])], params, *vectors)

    def more_outputs(self, count: int) -> list[str]:
        """Give the last layer further outputs, and return their names."""
        names = [self.unique_name(f"{self.label}_state") for _ in range(count)]
        self.lines[-1].outputs += names
        return names

    def emit_lookup(self, indices: Tensor, table: Array, shape: Shape, *, exact: bool = False) -> str:
        """Look the int32 ids of an input up in a table, and give the result a shape."""
        name = self.names[indices] if len(indices.shape) < 2 else self.emit("Flatten", [self.names[indices]])
        self.store_weights(table, exact=exact)
        params = {
            EmbedParam.NUM_OUTPUT: table[0].size,
            EmbedParam.INPUT_DIM: len(table),
            EmbedParam.WEIGHT_DATA_SIZE: table.size,
        }
        name = self.emit("Embed", [name], params)
        return (
            name if shape == (indices.size, table[0].size) else self.emit("Reshape", [name], self.shape_params(shape))
        )

    def name_of(self, x: Tensor) -> str:
        if x not in self.id_inputs:
            return super().name_of(x)
        self.require_fixed_size(x)
        # ncnn cannot convert integers to floats, but it can look each id up in a table of them all.
        return self.once(x, lambda: [self.emit_lookup(x, np.arange(self.id_inputs[x]), x.shape, exact=True)])[0]

    def emit_constant(self, sample: Array) -> str:
        return self.emit("MemoryData", [], self.shape_params(sample.shape), sample)

    def store_weights(self, weight: Array, *, int8: bool = False, exact: bool = False) -> None:
        """Append the main weights of the next layer to the .bin file, with a type tag. `exact` rules float16 out."""
        tag, dtype = (ncnn.TAG_INT8, "i1") if int8 else (ncnn.TAG_FLOAT32, "<f4")
        if self.options.float16 and not (int8 or exact) and as_float16(weight) is not None:
            tag, dtype = ncnn.TAG_FLOAT16, "<f2"
        data = np.asarray(weight, dtype).tobytes()
        self.bin_chunks += [tag.to_bytes(4, "little"), data, bytes(-len(data) % ncnn.ALIGNMENT)]

    def param_text(self) -> str:
        """Finish the graph and return the content of the .param file."""
        # A temporary last layer reads the model's outputs, so that they count as consumers.
        sink = LayerLine("", "", [self.name_of(y) for y in self.outputs], [])
        *lines, sink = self._with_splits([*self.lines, sink])
        renamed = dict(zip(sink.inputs, self.output_names, strict=True))
        for line in lines:
            line.outputs = [renamed.get(name, name) for name in line.outputs]
        blob_count = sum(len(line.outputs) for line in lines)
        return "\n".join(map(str, [ncnn.MAGIC, f"{len(lines)} {blob_count}", *lines, ""]))

    def _with_splits(self, lines: list[LayerLine]) -> list[LayerLine]:
        """Insert a Split after each blob that has several consumers, as ncnn allows only one.

        An input that is also an output gets one too, so that the blob can have both names.
        """
        reads = Counter(name for line in lines for name in line.inputs)
        model_outputs = lines[-1].inputs
        unique_name = super().unique_name  # These names are percent-encoded already.
        copies: dict[str, list[str]] = {}
        result = []
        for line in lines:
            line.inputs = [copies[name].pop(0) if name in copies else name for name in line.inputs]
            result.append(line)
            for name in line.outputs:
                if reads[name] > 1 or (line.kind == "Input" and name in model_outputs):
                    copies[name] = [unique_name(f"{name}_copy") for _ in range(reads[name])]
                    result.append(LayerLine("Split", unique_name(f"{name}_split"), [name], list(copies[name])))
        return result
