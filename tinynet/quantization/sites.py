"""The linear ops that may become int8, and the graph with any choice of them in int8."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tinynet.ir.tensor import Array, Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import deconv, per_channel
from tinynet.passes.fold_batch_norm import output_channel_shape
from tinynet.quantization.linear import int8_linear, round_weights, stored

SharedWeights = dict[tuple[Tensor, bytes], Variable]


@dataclass(eq=False)
class Site:
    """One use of a linear op, with batch norm folded in. Each stage of `quantize` fills in some of its fields."""

    name: str
    node: Tensor  # in the flat float32 graph
    origin: Tensor  # the weights that it may share with other uses
    weight: Array
    bias: list[Array]
    skipped: bool
    input_scale: float = 1.0
    input_gain: Array | None = None  # multiplies each input channel before it is rounded; the weights undo it
    output_gain: Array | None = None  # is in `weight`, and not yet in `bias`
    correction: Array | float = 0.0  # for the int8 op's bias, in the units of its output
    _steps: Variable = field(init=False)
    _weight_scale: Array = field(init=False)

    @property
    def _mask(self) -> Array | None:
        return self.origin.mask if isinstance(self.origin, Variable) else None

    def round(self, shared: SharedWeights, *, per_channel: bool) -> None:
        """Fix the int8 weights. Uses of one layer share them if they come out the same."""
        weight = self.weight if self.input_gain is None else scale_inputs(self.node, self.weight, 1 / self.input_gain)
        steps, self._weight_scale = round_weights(self.node, weight, per_channel=per_channel)
        variable = stored("weight", steps, dtype="int8", mask=self._mask)
        self._steps = shared.setdefault((self.origin, steps.tobytes()), variable)

    def in_float32(self, x: Tensor) -> Tensor:
        gain = 1.0 if self.output_gain is None else self.output_gain
        bias = [stored("bias", value * gain, learned=True) for value in self.bias]
        return self.node.op(x, stored("weight", self.weight, learned=True, mask=self._mask), *bias, **self.node.attrs)

    def in_int8(self, x: Tensor) -> Tensor:
        linear = self.node.with_inputs([self.gained(x), *self.node.inputs[1:]])
        bias = sum(self.bias) + self.correction / (1.0 if self.output_gain is None else self.output_gain)
        return int8_linear(linear, self._steps, self._weight_scale, self.input_scale, bias, self.output_gain)

    def gained(self, x: Tensor) -> Tensor:
        """What the int8 op rounds, given its input."""
        return x if self.input_gain is None else x * per_channel(stored("input_gain", self.input_gain), x)


def by_group(linear: Tensor, weight: Array) -> Array:
    """A view of a linear op's weights as (groups, outputs of a group, inputs of a group, taps)."""
    groups = linear.attrs.get("groups", 1)
    split = weight.reshape(groups, weight.shape[0] // groups, weight.shape[1], -1)
    return split.swapaxes(1, 2) if linear.op is deconv else split


def scale_inputs(linear: Tensor, weight: Array, factors: Array) -> Array:
    """Weights in which those that read each input channel are multiplied by its factor."""
    result = np.array(weight, np.float32, order="C")
    view = by_group(linear, result)
    view *= factors.reshape(len(view), 1, -1, 1)
    return result


def scale_outputs(linear: Tensor, weight: Array, factors: Array) -> Array:
    """Weights in which those of each output channel are multiplied by its factor."""
    split = output_channel_shape(linear)
    return np.asarray(weight.reshape(split) * factors.reshape(split[0], 1, -1, 1), np.float32).reshape(weight.shape)


@dataclass
class FlatGraph:
    """A model's inference ops without their layers. `sites` is in the order of computation."""

    inputs: tuple[Tensor, ...]
    outputs: list[Tensor]
    sites: Mapping[Tensor, Site]  # by node

    @property
    def candidates(self) -> list[Site]:
        return [site for site in self.sites.values() if not site.skipped]

    def rebuilt(self, make: Callable[[Site, Tensor], Tensor]) -> dict[Tensor, Tensor]:
        """What each node becomes when `make(site, its input)` stands for each site."""
        done: dict[Tensor, Tensor] = {}
        for node in topological(self.outputs):
            inputs = [done[x] for x in node.inputs]
            done[node] = make(self.sites[node], inputs[0]) if node in self.sites else node.with_inputs(inputs)
        return done

    def outputs_with(self, int8: Iterable[Site]) -> list[Tensor]:
        chosen = set(int8)
        values = self.rebuilt(lambda site, x: site.in_int8(x) if site in chosen else site.in_float32(x))
        return [values[y] for y in self.outputs]
