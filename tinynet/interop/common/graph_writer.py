"""The walk over a model's inference graph that both exporters share.

Each op goes to the format's export rule. An op without one is decomposed into others. Whatever depends only on
variables is evaluated here and written as a constant.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import numpy as np

from tinynet._util.checks import check_bool
from tinynet.backends.reference import evaluate
from tinynet.inference.interface import Model, as_layer
from tinynet.inference.signature import Signature
from tinynet.interop.common.decompositions import DECOMPOSITIONS, is_size_independent
from tinynet.interop.common.windows import WindowSpec, end_padding, same_padding_by_remainder
from tinynet.ir.geometry import SAME, Geometry, check_margins, table_array, window_extent
from tinynet.ir.rewrite import Match, Uses, apply_rules, expand, rule
from tinynet.ir.tensor import Array, Op, Tensor, topological
from tinynet.layers.base import Layer
from tinynet.layers.geometric_augmentation import RandomCrop
from tinynet.layers.tracing import layer_output
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.interpolation import interpolate
from tinynet.ops.modes import by_mode, random, track
from tinynet.ops.movement import index, transpose
from tinynet.ops.pointwise import add, multiply
from tinynet.ops.reductions import batch_size, max_, mean, resolve_axes, sum_
from tinynet.ops.scan import SCAN_OPS, scan_loop, stepwise_among
from tinynet.ops.sizes import expect_shape, with_sizes
from tinynet.passes.fold_batch_norm import fold_batch_norms, foldable_batch_norms, folds_accurately
from tinynet.passes.index_inputs import index_uses
from tinynet.passes.loops import placeholder
from tinynet.passes.lower import lower
from tinynet.quantization.linear_sites import scale_outputs
from tinynet.serialization.serialize import is_plain_model
from tinynet.serialization.traced_layer import specs_of, trace_of
from tinynet.serialization.values import is_built_in

# A rule takes the format's writer and a node. It writes the node and returns the name of its value, or returns an
# equivalent tensor to be written instead, or returns None to ask for the default decomposition.
ExportRule = Callable[[Any, Tensor], str | Tensor | None]
_MAX_INT32_BIAS = 2**30  # half of int32's range; a sum of int8 products takes at most the other half
_MIN_MULTIPLIER = 1e-30  # its reciprocal is well within float32


class _FixedSizeRequired(Exception):
    """Raised when something can be written only for the present spatial sizes, to restart the export."""

    def __init__(self, layer: str) -> None:
        super().__init__(layer)
        self.layer = layer


class ExportOptions(NamedTuple):
    """What the user chose for an export."""

    signature: Signature
    any_size: bool  # Spatial sizes stay open, unless some op needs them fixed.
    float16: bool  # The main weights are stored in 16 bits.
    opset: int | None = None  # ONNX's; None for the oldest that serves


def export_options(
    model: Model, input_names: Any, output_names: Any, float16: bool, any_size: bool = True, opset: int | None = None
) -> ExportOptions:
    """Check the arguments of an export."""
    signature = Signature.checked(model.signature, len(model.inputs), len(model.outputs))
    flags = check_bool(any_size, "any_size"), check_bool(float16, "float16")
    return ExportOptions(signature.renamed(input_names, output_names), *flags, opset)


class LinearWeights(NamedTuple):
    """The arrays of a linear op. With int8 weights, its result is sums·multiplier + bias."""

    weight: Array
    bias: Array | None
    multiplier: Array
    last: Tensor  # the last op that was absorbed into these arrays


def evaluate_constant(tensor: Tensor) -> Array:
    """Compute a tensor that depends on no input."""
    return evaluate(lower([tensor]))[0]


def as_float16(weights: Array) -> Array | None:
    """Round weights to float16, or return None if they are too large for it or so small that they lose digits."""
    largest, limits = np.abs(weights).max(), np.finfo(np.float16)
    return weights.astype(np.float16) if not largest or limits.smallest_normal <= largest <= limits.max else None


def _with_usable_scales(linear: Tensor, quantized: Array, multiplier: Array, bias: Array) -> tuple[Array, Array]:
    """Requantize the channels whose scale is too small for a runtime, and return weights and multipliers.

    ncnn divides by the multiplier, and ONNX Runtime rounds bias / multiplier to int32. Such a channel is nearly
    constant, so the precision that its weights lose is negligible beside its bias.
    """
    least = np.maximum(np.abs(bias) / _MAX_INT32_BIAS, _MIN_MULTIPLIER)
    usable = np.maximum(np.where(multiplier, multiplier, multiplier.max()), least).astype(np.float32)
    return np.rint(scale_outputs(linear, quantized, multiplier / usable)).astype(np.int8), usable


def as_slice(item: int | tuple[int | None, ...]) -> slice:
    """Turn an item of an `index` op into a slice. An integer becomes a slice of one cell."""
    return slice(item, item + 1 or None) if isinstance(item, int) else slice(*item)


@rule((layer_output, track, by_mode))
def keep_inference_value(match: Match) -> Tensor:
    """Drop the marks of layers and of running statistics, and take the inference branch of `by_mode`."""
    return match.node.inputs[1 if match.node.op is by_mode else 0]


@rule((with_sizes, expect_shape))
def evaluate_sizes(match: Match) -> Tensor:
    """At a fixed size, the settings that follow from sizes are numbers."""
    return expand(match.node)


def _inference_graph(outputs: Sequence[Tensor], *, any_size: bool) -> tuple[list[Tensor], dict[Tensor, str]]:
    """Return the outputs for inference with batch norm folded, and for each op the name of its innermost layer."""
    nodes = topological(outputs)
    rules = [keep_inference_value] if any_size else [keep_inference_value, evaluate_sizes]
    plain = dict(zip(nodes, apply_rules("export_inference", nodes, rules), strict=True))
    labels: dict[Tensor, str] = {}
    for node in nodes:
        if node.op is layer_output:
            for inner in topological([plain[node]], {plain[x] for x in node.attrs["call"].inputs}):
                labels.setdefault(inner, node.attrs["call"].layer.label)
    outputs = [plain[y] for y in outputs]
    nodes, norms = topological(outputs), set(filter(folds_accurately, foldable_batch_norms(outputs)))
    folded = dict(zip(nodes, fold_batch_norms(nodes, norms), strict=True))
    named = {folded[node]: labels.get(node.inputs[0] if node in norms else node, node.op.name) for node in nodes}
    return [folded[y] for y in outputs], named


def _holds_at_any_size(layer: Layer, inputs: Sequence[Tensor]) -> bool:
    """Tell whether a layer gives the same ops at other input sizes, which a user's own layer need not."""
    if isinstance(layer, RandomCrop) and layer.crops_at_inference:  # Its margins depend on the size.
        return False
    return is_built_in(layer) or is_plain_model(layer) or trace_of(layer, specs_of(inputs)).any_size


class GraphWriter:
    """The state of one export. A format subclasses it with the means to write nodes and constants.

    - `names` maps each tensor that has been written to the name of its value in the file.
    - `runtime_values` holds the tensors that are computed when the model runs. All others are constants.
    - `open_sized` holds the tensors whose spatial sizes the file leaves open. Their channel count is known,
      unless they are in `open_first` too. That takes an imported model whose ops state how they depend on the sizes.
    - `states_sizes` tells that the model is such an import, so that rules may leave more sizes open.
    - `label` is the name of the layer that is being written.
    - `size_fixed_by` is the name of the layer that kept the spatial sizes from staying open, if one did.
    """

    FORMAT: ClassVar[str]

    def __init__(self, model: Model, options: ExportOptions) -> None:
        self.options = options
        self.rules: Mapping[Op[...], ExportRule] = {}
        self.inputs, traced = model.trace([x.shape for x in model.inputs])
        self.outputs, self.labels = _inference_graph(traced, any_size=options.any_size)
        self.uses = Uses(self.outputs)
        self.open_sized = {x for x in self.inputs if options.any_size and len(x.shape) > 1}
        nodes = topological(self.outputs)
        self.states_sizes = options.any_size and any(
            node.op in (with_sizes, expect_shape, interpolate) for node in nodes
        )
        # The sizes that an imported model's inputs must have, with None for the others.
        self.declared = {x.inputs[0]: x.attrs["shape"] for x in nodes if x.op is expect_shape and options.any_size}
        self.open_first = {x for x, shape in self.declared.items() if shape[:1] == (None,)}
        self.open_sized = (self.open_sized - set(self.declared)) | {x for x, s in self.declared.items() if None in s}
        self.runtime_values = set(self.inputs)
        # The inputs that are looked up as they are, which files take as integers, and how many ids each can hold.
        uses_of_ids = sorted(index_uses(nodes), key=lambda use: -use.rows)
        self.id_inputs = {use.indices: use.rows for use in uses_of_ids if use.indices in self.runtime_values}
        self._written_once: dict[Hashable, list[str]] = {}
        self.label = ""
        self.size_fixed_by: str | None = None
        self._name_counts = Counter[str]()
        input_names, self.output_names = ([self.endpoint_name(x.name) for x in side] for side in options.signature)
        self.names = dict(zip(self.inputs, input_names, strict=True))
        calls = dict.fromkeys(node.attrs["call"] for node in topological(traced) if node.op is layer_output)
        for layer, inputs in [*((call.layer, call.inputs) for call in calls), (as_layer(model), self.inputs)]:
            if self.open_sized and not _holds_at_any_size(layer, inputs):
                raise _FixedSizeRequired(layer.label)

    @classmethod
    def translate(cls, model: Model, rules: Mapping[Op[...], ExportRule], options: ExportOptions) -> Self:
        """Write all ops of a model."""
        try:
            writer = cls(model, options)
            writer.rules = rules
            writer.write(*writer.outputs)
        except _FixedSizeRequired as required:
            writer = cls.translate(model, rules, options._replace(any_size=False))
            writer.size_fixed_by = required.layer
        return writer

    def write(self, *roots: Tensor) -> None:
        """Write the ops up to `roots` that are neither constant nor written yet."""
        nodes = topological(roots, self.runtime_values)
        in_cells = stepwise_among(nodes)  # The rule for a loop's results writes these.
        for node in nodes:
            if node in in_cells or node.op is scan_loop:
                continue
            if not (node.batched or node.op in (random, batch_size) or not self.runtime_values.isdisjoint(node.inputs)):
                continue
            self.runtime_values.add(node)
            self.label = self.labels.get(node, self.label)
            self._propagate_open_sizes(node)
            if node in self.names:  # It was fused into an earlier op.
                continue
            result = self.rules[node.op](self, node) if node.op in self.rules else None
            if result is None:
                result = self._decompose(node)
            if isinstance(result, Tensor):
                result = self.written(result)
            self.names.setdefault(node, result)

    def written(self, x: Tensor) -> str:
        """Write a tensor that a rule has built, and return its name."""
        self.write(x)
        return self.name_of(x)

    def once(self, key: Hashable, emit: Callable[[], list[str]]) -> list[str]:
        """Write a node with several outputs when the first op asks for it, and return their names to each op."""
        if key not in self._written_once:
            self._written_once[key] = emit()
        return self._written_once[key]

    def alias(self, name: str, like: Tensor) -> Tensor:
        """Make a tensor of the type of `like` that stands for a value of the file, so that ops can be applied to it."""
        x = placeholder(like)
        self.names[x] = name
        self.runtime_values.add(x)
        if like in self.open_sized:
            self.open_sized.add(x)
        return x

    def _decompose(self, node: Tensor) -> Tensor:
        """Express a node that the format has no rule for in terms of other ops."""
        if not is_size_independent(node):
            self.require_fixed_size(*node.inputs)
        if node.op in DECOMPOSITIONS:
            return DECOMPOSITIONS[node.op](node)
        if node.op in SCAN_OPS:
            raise self.unsupported("a scan of your own; use export_onnx")
        if not node.op.composite:
            raise self.unsupported(f"the op {node.op.name}")
        return expand(node)

    def _propagate_open_sizes(self, node: Tensor) -> None:
        """Add a node to `open_sized` if an open size of its inputs reaches its shape."""
        if self.open_sized.isdisjoint(node.inputs) or node.op in (dense, *SCAN_OPS):
            return
        x, open_axis_comes_first = node.inputs[0], False
        if node.op in (sum_, mean, max_):
            axes = resolve_axes(x, node.attrs["axis"])
            first_open_axis = 0 if x in self.open_first else 1
            if set(axes) >= set(range(first_open_axis, len(x.shape))):
                return
            open_axis_comes_first = 0 in axes and not node.attrs["keepdims"]
        elif node.op is transpose:
            open_axis_comes_first = node.attrs["axes"][0] != 0
        elif node.op is index:
            open_axis_comes_first = any(isinstance(item, int) for item in node.attrs["items"][:1])
        if open_axis_comes_first and not self.states_sizes:
            self.fix_sizes()
        inherits = node.op not in (conv, deconv) and not self.open_first.isdisjoint(node.inputs)
        if open_axis_comes_first or inherits or node.op is with_sizes:
            self.open_first.add(node)
        self.open_sized.add(node)

    def fix_sizes(self) -> NoReturn:
        """Start the export again, for the present sizes only."""
        raise _FixedSizeRequired(self.label)

    def require_fixed_size(self, *tensors: Tensor) -> None:
        """Declare that what is being written holds only for the present sizes of these tensors."""
        if not self.open_sized.isdisjoint(tensors):
            self.fix_sizes()

    def unsupported(self, what: str) -> ValueError:
        """Make the error for something that the format cannot express."""
        return ValueError(f"cannot export {self.label!r}: {self.FORMAT} cannot express {what}")

    def unique_name(self, wanted: str) -> str:
        """Reserve a name that nothing else in the file has."""
        name = wanted
        while name in self._name_counts:
            self._name_counts[wanted] += 1
            name = f"{wanted}_{self._name_counts[wanted]}"
        self._name_counts[name] = 1
        return name

    def endpoint_name(self, wanted: str) -> str:
        """Reserve the name of an input or an output."""
        return self.unique_name(wanted)

    def name_of(self, x: Tensor) -> str:
        """Return the name of a tensor's value in the file, writing it first if it is a constant."""
        return self.names[x] if x in self.runtime_values else self.emit_constant(evaluate_constant(x))

    def emit_constant(self, sample: Array) -> str:
        """Write a constant in the layout of one sample, and return its name."""
        raise NotImplementedError

    def constant_of(self, x: Tensor) -> Array:
        """Evaluate a tensor that the format can hold only as a constant."""
        if x in self.runtime_values:
            raise self.unsupported("weights that change from one run to the next")
        return evaluate_constant(x)

    def weights_of(self, node: Tensor) -> list[Array]:
        """Evaluate all inputs of a node but the first."""
        return [self.constant_of(x) for x in node.inputs[1:]]

    def per_channel_consumer(self, node: Tensor, op: Op[...]) -> tuple[Tensor, Array] | None:
        """If a node's only consumer is `op` with a constant for each channel, return both."""
        consumer = self.uses.only_consumer(node)
        if consumer is None or consumer.op is not op or consumer.inputs[0] is not node:
            return None
        other = consumer.inputs[1]
        varies = any(x.batched or x.op in (random, batch_size) for x in topological([other]))
        if varies or other.shape != (node.shape[0], *[1] * (len(node.shape) - 1)):
            return None
        return consumer, evaluate_constant(other).ravel()

    def linear_weights(self, node: Tensor, geometry: Geometry, *, absorb_scales: bool) -> LinearWeights:
        """Evaluate a linear op's weights. With `absorb_scales`, an int8 op takes in its multiplier and bias."""
        weight, *biases = self.weights_of(node)
        if geometry.table:
            weight = weight * table_array(geometry.table).reshape(*weight.shape[:2], *[1] * len(geometry.axes))
        if absorb_scales and weight.dtype == np.int8 and (scaling := self.per_channel_consumer(node, multiply)):
            product, multiplier = scaling
            if multiplier.min() >= 0 and (shifting := self.per_channel_consumer(product, add)):
                last, bias = shifting
                if centering := self.per_channel_consumer(last, add):  # the next layer's input offsets
                    last, bias = centering[0], bias + centering[1]
                weight, multiplier = _with_usable_scales(node, weight, multiplier, bias)
                return LinearWeights(weight, bias, multiplier, last)
        return LinearWeights(weight, biases[0] if biases else None, np.ones(node.shape[0], np.float32), node)

    def name_fused(self, node: Tensor, last: Tensor, name: str) -> str:
        """Give one name to the chain of ops from `node` to `last`, which were written as one."""
        while node is not last:
            node = self.uses.consumers(node)[0]
            self.names[node] = name
        return name

    def window_of(self, node: Tensor, geometry: Geometry, *, transposed: bool = False) -> WindowSpec:
        """Describe a node's window with explicit pads that hold at every input size that the file allows."""
        axes, mode = geometry.axes, node.attrs["padding"]
        pad_end, same_mode = [end_padding(axis) for axis in axes], None
        if transposed:
            if node.attrs["output_size"] is not None:
                self.require_fixed_size(node)
        elif node not in self.open_sized:
            pad_end = [max(margin, 0) for margin in pad_end]
        elif mode in SAME:
            # With all the padding that any size needs at the end, only the padding at the start can differ.
            pad_end = [max(window_extent(axis.kernel, axis.dilation) - 1 - axis.offset, 0) for axis in axes]
            tables = (same_padding_by_remainder(axis.kernel, axis.stride, axis.dilation, mode) for axis in axes)
            same_mode = mode if any(len({begin for begin, _ in table}) > 1 for table in tables) else None
        else:
            pad_end = [pair[1] for pair in check_margins(0 if isinstance(mode, str) else mode, len(axes), "padding")]
        _, _, kernel, stride, dilation, pad_begin = zip(*axes, strict=True)
        end_pads, output_padding = tuple(max(n, 0) for n in pad_end), tuple(max(-n, 0) for n in pad_end)
        return WindowSpec(kernel, stride, dilation, pad_begin, end_pads, output_padding, same_mode)
