"""What both exporters share: a walk over a model's inference graph that hands each op to a format's rule.

An op without a rule is put in terms of others. Whatever depends on variables alone is worked out here.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from tinynet.backends.reference import evaluate
from tinynet.inference.interface import Model, as_layer
from tinynet.inspection.stages import input_names
from tinynet.interop.common.equivalents import EQUIVALENTS, SIZE_FREE, margin_after, same_margins
from tinynet.ir.geometry import SAME, Geometry, check_margins, table_array
from tinynet.ir.rewrite import consumers, expand
from tinynet.ir.tensor import Array, Op, Shape, Tensor, topological
from tinynet.layers.base import Layer
from tinynet.layers.tracing import layer_output
from tinynet.ops.convolution import dense
from tinynet.ops.modes import by_mode, random, track
from tinynet.ops.movement import index, transpose
from tinynet.ops.pointwise import add, multiply
from tinynet.ops.reductions import batch_size, max_, mean, resolve_axes, sum_
from tinynet.passes.fold_batch_norm import fold_batch_norms, foldable_batch_norms, folds_accurately
from tinynet.passes.lower import lower
from tinynet.quantization.sites import scale_outputs
from tinynet.serialization.serialize import is_model
from tinynet.serialization.traced_layer import specs_of, trace_of
from tinynet.serialization.values import is_built_in

# Writes a node and gives its value's name, or gives other ops that do the same, or None for the usual ones.
Rule = Callable[[Any, Tensor], str | Tensor | None]
REDUCTIONS = (sum_, mean, max_)
_MOST_BIAS_STEPS = 2**30  # half of int32's range; a sum of int8 products takes at most the other half
_LEAST_MULTIPLIER = 1e-30  # its reciprocal is well within float32


class _NeedsSize(Exception):
    """Something is right at one spatial size only."""


class Window(NamedTuple):
    """A geometry as files state it. A deconvolution's margins crop, and its `extra` cells come at the end."""

    kernel: Shape
    stride: Shape
    dilation: Shape
    before: Shape
    after: Shape
    extra: Shape
    same: str | None  # the mode, if no fixed margins are right at every size


class Weights(NamedTuple):
    """A linear op's arrays. With int8 weights, it gives sums·multiplier + bias."""

    weight: Array
    bias: Array | None
    multiplier: Array
    last: Tensor  # the last op that these stand for


def constant_value(tensor: Tensor) -> Array:
    return evaluate(lower([tensor]))[0]


def _within_reach(linear: Tensor, steps: Array, multiplier: Array, bias: Array) -> tuple[Array, Array]:
    """The same int8 weights, on a coarser scale in the channels whose own a runtime cannot use.

    ncnn divides by the multiplier, and ONNX Runtime rounds bias / multiplier to int32. Such a channel is all but
    constant, so what its weights lose is next to nothing beside its bias.
    """
    least = np.maximum(np.abs(bias) / _MOST_BIAS_STEPS, _LEAST_MULTIPLIER)
    usable = np.maximum(np.where(multiplier, multiplier, multiplier.max()), least).astype(np.float32)
    return np.rint(scale_outputs(linear, steps, multiplier / usable)).astype(np.int8), usable


def _for_inference(outputs: Sequence[Tensor]) -> tuple[list[Tensor], dict[Tensor, str]]:
    """The ops of inference with batch norm folded, and for each the name of its innermost layer."""
    nodes = topological(outputs)
    labels: dict[Tensor, str] = {}
    plain: dict[Tensor, Tensor] = {}
    for node in nodes:
        inputs = [plain[x] for x in node.inputs]
        passed = node.op in (layer_output, track, by_mode)
        plain[node] = inputs[node.op is by_mode] if passed else node.with_inputs(inputs)
        if node.op is layer_output:
            for inner in topological([plain[node]], {plain[x] for x in node.attrs["call"].inputs}):
                labels.setdefault(inner, node.attrs["call"].layer.label)
    outputs = [plain[y] for y in outputs]
    nodes, norms = topological(outputs), set(filter(folds_accurately, foldable_batch_norms(outputs)))
    folded = dict(zip(nodes, fold_batch_norms(nodes, norms), strict=True))
    named = {folded[node]: labels.get(node.inputs[0] if node in norms else node, node.op.name) for node in nodes}
    return [folded[y] for y in outputs], named


def _holds_at_any_size(layer: Layer, inputs: Sequence[Tensor]) -> bool:
    return is_built_in(layer) or is_model(layer) or trace_of(layer, specs_of(inputs)).any_size


class Writer:
    """`free` holds the tensors whose spatial sizes are left open. Their first axis always has a known size."""

    FORMAT: ClassVar[str]
    RULES: ClassVar[dict[Op[...], Rule]]

    def __init__(self, model: Model, *, any_size: bool) -> None:
        self.inputs, traced = model.trace([x.shape for x in model.inputs])
        self.outputs, self.labels = _for_inference(traced)
        self.users = consumers(topological(self.outputs))
        self.free = {x for x in self.inputs if any_size and len(x.shape) > 1}
        self.varying = set(self.inputs)  # those that are no constants
        self.names = dict(zip(self.inputs, input_names(model.network).values(), strict=True))
        several = len(self.outputs) > 1
        self.output_names = [f"output_{n}" if several else "output" for n in range(1, len(self.outputs) + 1)]
        self.label = ""
        self._taken = Counter([*self.names.values(), *self.output_names])
        calls = dict.fromkeys(node.attrs["call"] for node in topological(traced) if node.op is layer_output)
        uses = [(as_layer(model), self.inputs), *((call.layer, call.inputs) for call in calls)]
        if self.free and not all(_holds_at_any_size(*use) for use in uses):
            raise _NeedsSize

    @classmethod
    def of(cls, model: Model, *, any_size: bool) -> Self:
        """A writer that has been through a model: for any spatial size, if that is wanted and can be right."""
        try:
            writer = cls(model, any_size=any_size)
            writer._write(writer.outputs)
        except _NeedsSize:
            return cls.of(model, any_size=False)
        return writer

    def _write(self, roots: Sequence[Tensor]) -> None:
        for node in topological(roots, self.varying):
            if not (node.batched or node.op in (random, batch_size) or not self.varying.isdisjoint(node.inputs)):
                continue
            self.varying.add(node)
            self.label = self.labels.get(node, self.label)
            self._follow_sizes(node)
            if node in self.names:  # written together with an earlier op
                continue
            result = self.RULES[node.op](self, node) if node.op in self.RULES else None
            if result is None:
                result = self._equivalent(node)
            if isinstance(result, Tensor):
                self._write([result])
                result = self.name(result)
            self.names.setdefault(node, result)

    def _equivalent(self, node: Tensor) -> Tensor:
        if node.op not in SIZE_FREE:
            self.needs_size(*node.inputs)
        if node.op in EQUIVALENTS:
            return EQUIVALENTS[node.op](node)
        if not node.op.composite:
            raise self.refusal(f"the op {node.op.name}")
        return expand(node)

    def _follow_sizes(self, node: Tensor) -> None:
        if self.free.isdisjoint(node.inputs) or node.op is dense:
            return
        x, moves_first = node.inputs[0], False
        if node.op in REDUCTIONS:
            axes = resolve_axes(x, node.attrs["axis"])
            if set(axes) >= set(range(1, len(x.shape))):
                return
            moves_first = 0 in axes and not node.attrs["keepdims"]
        elif node.op is transpose:
            moves_first = node.attrs["axes"][0] != 0
        elif node.op is index:
            moves_first = any(isinstance(item, int) for item in node.attrs["items"][:1])
        if moves_first:
            raise _NeedsSize
        self.free.add(node)

    def needs_size(self, *tensors: Tensor) -> None:
        """Note that what is being written holds only for the sizes that these tensors have now."""
        if not self.free.isdisjoint(tensors):
            raise _NeedsSize

    def refusal(self, what: str) -> ValueError:
        return ValueError(f"cannot export {self.label!r}: {self.FORMAT} cannot express {what}")

    def fresh(self, wanted: str) -> str:
        """A name that nothing else in the file has."""
        name = wanted
        while name in self._taken:
            self._taken[wanted] += 1
            name = f"{wanted}_{self._taken[wanted]}"
        self._taken[name] = 1
        return name

    def name(self, x: Tensor) -> str:
        """The name of a tensor's value in the file."""
        return self.names[x] if x in self.varying else self.store(constant_value(x))

    def store(self, sample: Array) -> str:
        """Write a constant that stands where a sample would."""
        raise NotImplementedError

    def value(self, x: Tensor) -> Array:
        if x in self.varying:
            raise self.refusal("weights that change from one run to the next")
        return constant_value(x)

    def follower(self, node: Tensor) -> Tensor | None:
        """The one op that reads a node, if nothing else needs its value."""
        users = self.users[node]
        return users[0] if len(users) == 1 and node not in self.outputs else None

    def _channel_step(self, node: Tensor, op: Op[...]) -> tuple[Tensor, Array] | None:
        """The `op` with a constant for each channel that follows a node, and those constants."""
        step = self.follower(node)
        if step is None or step.op is not op or step.inputs[0] is not node:
            return None
        other = step.inputs[1]
        varies = any(x.batched or x.op in (random, batch_size) for x in topological([other]))
        if varies or other.shape != (node.shape[0], *[1] * (len(node.shape) - 1)):
            return None
        return step, constant_value(other).ravel()

    def weights(self, node: Tensor, geometry: Geometry, *, scaled: bool) -> Weights:
        """With `scaled`, an int8 op takes in the multiplier and the bias that follow it."""
        weight, *biases = map(self.value, node.inputs[1:])
        if geometry.table:
            weight = weight * table_array(geometry.table).reshape(*weight.shape[:2], *[1] * len(geometry.axes))
        found = Weights(weight, biases[0] if biases else None, np.ones(node.shape[0], np.float32), node)
        product = self._channel_step(node, multiply) if scaled and weight.dtype == np.int8 else None
        if product and product[1].min() >= 0 and (total := self._channel_step(product[0], add)):
            steps, multiplier = _within_reach(node, weight, product[1], total[1])
            return Weights(steps, total[1], multiplier, total[0])
        return found

    def finish(self, node: Tensor, last: Tensor, name: str) -> str:
        """Give one name to the chain of ops from `node` to `last`, which were written as one."""
        while node is not last:
            node = self.users[node][0]
            self.names[node] = name
        return name

    def window(self, node: Tensor, geometry: Geometry, *, transposed: bool = False) -> Window:
        axes, mode = geometry.axes, node.attrs["padding"]
        after, same = [margin_after(axis) for axis in axes], None
        if transposed:
            if node.attrs["output_size"] is not None:
                self.needs_size(node)
        elif node not in self.free:
            after = [max(margin, 0) for margin in after]
        elif mode in SAME:
            # With all the padding that any size needs at the end, only the padding at the start can differ.
            after = [max(a.dilation * (a.kernel - 1) - a.offset, 0) for a in axes]
            starts = ({before for before, _ in same_margins(a.kernel, a.stride, a.dilation, mode)} for a in axes)
            same = mode if any(len(found) > 1 for found in starts) else None
        else:
            after = [pair[1] for pair in check_margins(0 if mode == "valid" else mode, len(axes), "padding")]
        _, _, kernel, stride, dilation, before = zip(*axes, strict=True)
        cropped, extra = tuple(max(n, 0) for n in after), tuple(max(-n, 0) for n in after)
        return Window(kernel, stride, dilation, before, cropped, extra, same)
