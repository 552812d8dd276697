"""The linear ops that may become int8, and the graph with any choice of them in int8."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tinynet.ir.rewrite import Match, Rule, apply_rules
from tinynet.ir.tensor import Array, Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import deconv, per_channel
from tinynet.passes.fold_batch_norm import output_channel_shape
from tinynet.quantization.linear import LINEAR, Grid, int8_linear, round_weights, variable_with_value

SharedWeights = dict[tuple[Tensor, bytes], Variable]


@dataclass(eq=False)
class LinearSite:
    """One use of a linear op, with its batch norm folded in. Each stage of quantization sets some of its fields."""

    name: str
    node: Tensor  # in the flat float32 graph
    origin: Tensor  # the original weights, which other sites may share
    weight: Array
    bias: list[Array]
    skipped: bool  # The user asked for it to stay float32.
    input_scale: float = 1.0
    zero_point: int | None = None  # of the input
    input_gain: Array | None = None  # multiplies each input channel before quantization; the weights undo it
    input_offset: Array | None = None  # is added to each input channel after that; the bias undoes it
    output_gain: Array | None = None  # already multiplied into `weight`, but not into `bias`
    correction: Array | float = 0.0  # for the int8 op's bias, in the units of its output
    squared_error: float = 0.0  # the mean square of what int8 adds to the op's own output, after that correction
    result_grid: Grid | None = None  # to which an export may round the result to bytes
    _int8_weight: Variable = field(init=False)
    _weight_scale: Array = field(init=False)

    @property
    def _mask(self) -> Array | None:
        return self.origin.mask if isinstance(self.origin, Variable) else None

    @property
    def _unrounded_weight(self) -> Array:
        return self.weight if self.input_gain is None else scale_inputs(self.node, self.weight, 1 / self.input_gain)

    def quantize_weights(self, shared: SharedWeights, *, per_channel: bool) -> None:
        """Round the weights to int8. Uses of one layer share the variable if their results are equal."""
        quantized, self._weight_scale = round_weights(self.node, self._unrounded_weight, per_channel=per_channel)
        variable = variable_with_value("weight", quantized, dtype="int8", mask=self._mask)
        self._int8_weight = shared.setdefault((self.origin, quantized.tobytes()), variable)

    def build_float32(self, x: Tensor) -> Tensor:
        """Apply the op to `x` in float32, with the equalized weights."""
        gain = 1.0 if self.output_gain is None else self.output_gain
        bias = [variable_with_value("bias", value * gain, learned=True) for value in self.bias]
        return self.node.op(
            x, variable_with_value("weight", self.weight, learned=True, mask=self._mask), *bias, **self.node.attrs
        )

    def build_int8(self, x: Tensor) -> Tensor:
        """Apply the op to `x` in int8. `quantize_weights` must have run."""
        linear = self.node.with_inputs([self.prepare_input(x), *self.node.inputs[1:]])
        change = self.correction
        if self.input_offset is not None:
            terms = by_group(self.node, scale_inputs(self.node, self._unrounded_weight, self.input_offset))
            change = change - terms.sum((2, 3), np.float64).ravel()
        bias = sum(self.bias) + change / (1.0 if self.output_gain is None else self.output_gain)
        scales = self._weight_scale, self.input_scale
        return int8_linear(
            linear, self._int8_weight, *scales, bias, self.output_gain, self.zero_point, self.result_grid
        )

    def prepare_input(self, x: Tensor) -> Tensor:
        """Return the tensor that the int8 op quantizes, given the op's input."""
        if self.input_gain is not None:
            x = x * per_channel(variable_with_value("input_gain", self.input_gain), x)
        if self.input_offset is not None:
            x = x + per_channel(variable_with_value("input_offset", self.input_offset), x)
        return x


def by_group(linear: Tensor, weight: Array) -> Array:
    """A view of a linear op's weights as (groups, outputs of a group, inputs of a group, taps)."""
    groups = linear.attrs.get("groups", 1)
    split = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    return split.swapaxes(1, 2) if linear.op is deconv else split


def scale_inputs(linear: Tensor, weight: Array, factors: Array) -> Array:
    """Return a copy of the weights in which those of each input channel are multiplied by its factor."""
    result = np.array(weight, np.float32, order="C")
    view = by_group(linear, result)
    view *= factors.reshape(len(view), 1, -1, 1)
    return result


def scale_outputs(linear: Tensor, weight: Array, factors: Array) -> Array:
    """Return a copy of the weights in which those of each output channel are multiplied by its factor."""
    split = output_channel_shape(linear)
    return np.asarray(weight.reshape(split) * factors.reshape(split[0], 1, -1, 1), np.float32).reshape(weight.shape)


@dataclass
class FlatGraph:
    """A model's inference ops without their layers. `sites` is in the order of computation."""

    inputs: tuple[Tensor, ...]
    outputs: list[Tensor]
    sites: Mapping[Tensor, LinearSite]  # by node

    @property
    def candidates(self) -> list[LinearSite]:
        """The sites that may become int8."""
        return [site for site in self.sites.values() if not site.skipped]

    def replace_sites(self, build: Callable[[LinearSite, Tensor], Tensor]) -> dict[Tensor, Tensor]:
        """Replace each site by `build(site, its input)`, and return what every node of the graph has become."""

        def replace(match: Match) -> Tensor | None:
            site = self.sites.get(match.original)
            return None if site is None else build(site, match.node.inputs[0])

        nodes = topological(self.outputs)
        replaced = apply_rules("replace_sites", nodes, [Rule("replace_site", LINEAR, replace)])
        return dict(zip(nodes, replaced, strict=True))

    def values_with(self, int8: Iterable[LinearSite]) -> dict[Tensor, Tensor]:
        """Return what every node becomes with these sites in int8, and the others in float32."""
        chosen = set(int8)
        return self.replace_sites(lambda site, x: site.build_int8(x) if site in chosen else site.build_float32(x))

    def outputs_with(self, int8: Iterable[LinearSite]) -> list[Tensor]:
        """The outputs among `values_with`."""
        values = self.values_with(int8)
        return [values[y] for y in self.outputs]
