"""Importing an ONNX file: choosing its inputs, its outputs and its batch, and reading its graph into ops."""

import difflib
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from tinynet.backends.base import Backend
from tinynet.inference.interface import Constructors, Model
from tinynet.inference.signature import Endpoint
from tinynet.interop.common.imported_graph import GUESSED_SIZE, shape_per_input
from tinynet.interop.common.layer_recovery import build_model
from tinynet.interop.common.untrusted import SamplesMixed, check_supported, errors_located, loading
from tinynet.interop.onnx import (  # noqa: F401 (they fill RULES)
    import_arithmetic,
    import_control_flow,
    import_indexing,
    import_layers,
    import_ml,
    import_norms,
    import_products,
    import_recurrent,
    import_reductions,
    import_resize,
    import_sequences,
    import_shapes,
)
from tinynet.interop.onnx.graph_reader import (
    nested_nodes,
    operators_used,
    ordered_nodes,
    read_initializers,
    read_nodes,
    schema_with_body,
)
from tinynet.interop.onnx.inputs import BatchAxes, DeclaredInput, find_batch_axes, fixed_batch_size, initial_states
from tinynet.interop.onnx.layouts import Layouts
from tinynet.interop.onnx.node_reader import RULES, ImportContext, Scope
from tinynet.interop.onnx.operators import CLASSES_KEY, GATE_ORDERS, SHAPES_KEY
from tinynet.interop.onnx.parser import OnnxFile, dtype_of, text
from tinynet.interop.onnx.size_tracker import FREE_BATCH, SizeTracker
from tinynet.interop.onnx.symbolic import Dim
from tinynet.interop.onnx.values import Computed, Entry, KnownArray, Layout, Unavailable
from tinynet.ir.tensor import Tensor
from tinynet.layers.tracing import Input
from tinynet.serialization.limits import limited_constants

_LARGER_GUESS = 1024  # for models whose windows are longer than GUESSED_SIZE, as those for sound are


class Options(NamedTuple):
    """The arguments of `load_onnx` that say how to read the file."""

    input_shape: Any
    batch_axis: BatchAxes
    per_sample: bool
    outputs: Sequence[str] | None
    int8: bool


class _Import:
    """What follows from a file and the options, before any node is read."""

    def __init__(self, file: OnnxFile, options: Options) -> None:
        graph = file.model.graph
        self.file, self.options = file, options
        self.outputs = [info.name for info in graph.output] if options.outputs is None else list(options.outputs)
        self.nodes = ordered_nodes(graph.node, options.outputs)
        kinds = operators_used(file, self.nodes)
        check_supported(kinds, lambda kind: kind in RULES or schema_with_body(file, kind, file.opset), "operators")
        self.is_recurrent = not GATE_ORDERS.keys().isdisjoint(kinds)
        constants = {tensor.name for tensor in graph.initializer}
        self.input_infos = [info for info in graph.input if info.name not in constants]
        shapes = options.input_shape
        if shapes is None and SHAPES_KEY in file.metadata:
            shapes = dict(zip((info.name for info in self.input_infos), file.json_metadata(SHAPES_KEY), strict=False))
        if options.outputs is not None:
            self._keep_needed_inputs()
        if isinstance(shapes, dict):
            shapes = [shapes.get(info.name) for info in self.input_infos]
        self.shapes = shape_per_input(shapes, len(self.input_infos))
        self.inputs = list(map(DeclaredInput.of, self.input_infos))
        self.batch_axes = find_batch_axes(self.inputs, options.batch_axis, initial_states(self.nodes))

    def _keep_needed_inputs(self) -> None:
        graph = self.file.model.graph
        names = [text(name) for proto in graph.node for name in proto.output if name]
        if unknown := [name for name in self.outputs if name not in names]:
            nearest = ", ".join(map(repr, difflib.get_close_matches(unknown[0], names, cutoff=0)))
            raise ValueError(f"no node gives a value named {unknown[0]!r}; the nearest names are {nearest}")
        needed = {name for proto in nested_nodes(self.nodes) for name in proto.input}
        self.input_infos = [info for info in self.input_infos if info.name in needed]

    def batch_sizes(self) -> list[Dim]:
        """The batch sizes to read the file for, in turn. Many a file that declares a free batch works only for 1."""
        if self.options.batch_axis is False:
            return [1]
        fixed = fixed_batch_size(self.inputs, self.batch_axes)
        if self.options.per_sample and fixed not in (None, 1):
            raise ValueError(f"its batch size is fixed at {fixed}, so per_sample cannot run it on one sample")
        return [1] if self.options.per_sample else [FREE_BATCH, 1] if fixed is None else [fixed]

    def _read_inputs(self, layouts: Layouts) -> dict[str, Entry]:
        values: dict[str, Entry] = {}
        inputs = zip(self.input_infos, self.inputs, self.batch_axes, self.shapes, strict=True)
        for info, declared, axis, given in inputs:
            sizes = declared.sample(axis)
            x = Input(self.file.graph.sample_shape(sizes, given, declared.name))
            layouts.sizes.add_input(x, [size is None for size in sizes or [None] * len(x.shape)])
            layout = Layout(axis, has_batch=axis is not None and layouts.batch_size != 1)
            with errors_located(f"its input {declared.name!r}"):
                values[info.name] = Computed(x, layout, dtype := dtype_of(info.type.tensor_type.elem_type))
            self.file.graph.input_endpoints.append(Endpoint(declared.name, dtype.name, axis))
        return values

    def _output_value(self, layouts: Layouts, name: str, entry: Entry) -> Computed:
        y = layouts.from_known(entry) if isinstance(entry, KnownArray) and entry.value.size else entry
        if not isinstance(y, Computed):
            reason = y.reason if isinstance(y, Unavailable) else "it is missing, empty or a sequence"
            raise ValueError(f"it cannot give its output {name!r}: {reason}")
        return y

    def _sample_of(self, layouts: Layouts, name: str, y: Computed, may_move_batch: bool) -> Tensor:
        """One sample of an output."""
        if self.options.batch_axis is False:
            return layouts.whole(y)
        if layouts.batch_size == 1:
            if y.layout.axis == 0 or (y.layout.axis is not None and any(self.batch_axes)):
                return y.tensor
            starts_with_one = layouts.shape(y)[:1] == (1,) and layouts.sizes.is_one(layouts.dims(y)[0])
            return layouts.fit(y, Layout(0)) if starts_with_one else y.tensor
        if y.layout.has_batch and (y.layout.omitted == 0 or (y.layout.omitted and may_move_batch)):
            return y.tensor
        if y.layout == Layout(0, True, 1) and self.file.model.producer_name == "skl2onnx":
            return layouts.sizes.reshape(y.tensor, [y.tensor.size])  # It writes a regressor's targets as one column.
        if any(x.batched for x in layouts.sizes.sources(y.tensor)):
            raise SamplesMixed(f"its output {name!r} does not begin with the batch axis")
        return layouts.whole(y)

    def _output_tensors(self, layouts: Layouts, values: dict[str, Entry]) -> list[Tensor]:
        """One sample of each output. An output that is the same for all samples is repeated for each."""
        outputs = [(name, self._output_value(layouts, name, values.get(name))) for name in self.outputs]
        if self.options.batch_axis is not False and not any(y.tensor.batched for _, y in outputs):
            raise SamplesMixed("none of its outputs has a value for each sample")
        # States have the batch on another axis. In other files, such an output shows that the first axis is no batch.
        has_states = self.is_recurrent or any(self.batch_axes) or any(y.layout == Layout(0, True) for _, y in outputs)
        samples = [self._sample_of(layouts, name, y, has_states) for name, y in outputs]
        for (name, y), sample in zip(outputs, samples, strict=True):
            is_whole = len(sample.shape) == len(layouts.shape(y))
            axis = None if is_whole else y.layout.axis if sample is y.tensor else 0
            self.file.graph.output_endpoints.append(Endpoint(text(name), y.dtype.name, axis))
        return list(map(layouts.sizes.batched, samples))

    def read(self, batch_size: Dim) -> None:
        """Fill the file's `graph`."""
        file = self.file
        layouts = Layouts(SizeTracker(file.graph), batch_size)
        values = read_initializers(file, file.model.graph) | self._read_inputs(layouts)
        read_nodes(ImportContext(file, layouts), Scope(values, file.opset), self.nodes)
        file.graph.outputs = self._output_tensors(layouts, values)
        layouts.sizes.check_inputs()

    def _build_for(self, batch_size: Dim, guess: int, backend: Backend, constructors: Constructors) -> Model:
        self.file.restart()
        self.file.graph.guessed_size, self.file.graph.keeps_int8 = guess, self.options.int8
        with limited_constants():
            return build_model(self.file.graph, lambda: self.read(batch_size), backend, constructors)

    def build(self, backend: Backend, constructors: Constructors) -> Model:
        """Read the file at each batch size and guessed size in turn, until that works."""
        errors: dict[int, ValueError] = {}  # for each guess, the error at the last batch size
        for guess in (GUESSED_SIZE, _LARGER_GUESS):
            for batch_size in self.batch_sizes():
                try:
                    return self._build_for(batch_size, guess, backend, constructors)
                except SamplesMixed:
                    raise
                except ValueError as error:
                    if self.file.graph.is_over_budget and guess == GUESSED_SIZE:
                        raise
                    errors[guess] = ValueError(str(error))  # The traceback would keep the whole attempt in memory.
                    if self.file.graph.mixes_samples:  # A batch of 1 would silently change what it computes.
                        break
            if not self.file.graph.sizes_guessed:
                break
        raise errors[GUESSED_SIZE]

    def name_classes(self, model: Model) -> None:
        """Give the model the file's class names, if its one output is the scores of those classes."""
        file, (y, *others) = self.file, model.outputs
        is_declared = self.outputs[0] in {info.name for info in file.model.graph.output}
        if file.classes is not None and is_declared and not others and (y.shape or CLASSES_KEY in file.metadata):
            with errors_located("its class names"):
                model.classes = file.classes


def load(source: str | bytes, backend: Backend, options: Options, constructors: Constructors) -> Model:
    """Import the model in an ONNX file, given its path or its content."""
    with loading(source if isinstance(source, str) else "the ONNX model"):
        reader = _Import(OnnxFile(source), options)
        model = reader.build(backend, constructors)
        reader.name_classes(model)
    if options.batch_axis is True and (axis := reader.batch_axes[0]):
        warnings.warn(
            f"the file has the batch on axis {axis} of {reader.inputs[0].name!r}, but the model takes and gives it "
            f"first; pass batch_axis={axis} to confirm that",
            stacklevel=3,
        )
    return model
