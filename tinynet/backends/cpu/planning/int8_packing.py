"""int8 ops as ops on 32-bit words that each hold several channels.

Layouts, lists and copies then treat a word as they would a float, and only the micro-kernel looks inside.
"""

import math
from typing import NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.conv.epilogue import epilogue_of, with_epilogue
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.reference import evaluate
from tinynet.ir.geometry import Axis, Geometry, table_array, table_rows
from tinynet.ir.tensor import Array, Spec, Tensor, primitive, scalar
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import scatter
from tinynet.ops.integer import quantize
from tinynet.ops.movement import concat, embed, pad, reshape, transpose


@primitive
def pack_words(x: Tensor, *, packs: int, inverse: float) -> Spec:
    return Spec((ceil_div(x.shape[0], packs), *x.shape[1:]), True)


def _never_negative(x: Tensor) -> bool:
    name, inputs = x.op.name, x.inputs
    if name in ("reshape", "window_max"):
        return _never_negative(inputs[0])
    if name in ("maximum", "minimum"):
        return (any if name == "maximum" else all)(map(_never_negative, inputs[::-1]))
    return name == "sigmoid" or epilogue_of(x).low >= 0 or ((value := scalar(x)) is not None and value >= 0)


def with_paired_taps(node: Tensor) -> Tensor:
    """One int8 channel would fill half of each word, so a convolution gets each cell's neighbour as a second."""
    old, (words, weight, *_) = node.attrs["geometry"], node.inputs
    if node.op is scatter or words.op is not quantize or old.wide_channels > 1 or old.table or old.plane[1].kernel < 4:
        return node
    (x,), (wide, narrow, kernel, stride, dilation, offset) = words.inputs, old.axes[-1]
    before, pairs = min(dilation, offset), ceil_div(kernel, 2)
    x = pad(x, widths=[*[(0, 0)] * len(old.axes), (before, dilation)])
    x = concat(x[..., : wide + before], x[..., dilation:])
    weight = pad(weight, widths=[*[(0, 0)] * (len(old.axes) + 1), (0, kernel % 2)])
    weight = transpose(reshape(weight, shape=(old.narrow_channels, -1, 2)), axes=(0, 2, 1))
    axis = Axis(wide + before, narrow, pairs, stride, 2 * dilation, offset - before)
    new = Geometry((*old.axes[:-1], axis), 2, old.narrow_channels)
    return node.op(quantize(x, **words.attrs), reshape(weight, shape=new.weight_shape), geometry=new)


class _Weights(NamedTuple):
    """int8 weights of one geometry that stand, packed, for those of another."""

    source: Tensor
    old: Geometry
    new: Geometry
    transposed: bool
    packs: int

    def fill(self, words: Array) -> None:
        source, old, new, transposed, packs = self
        merged = old.groups // new.groups
        values = evaluate([source])[0].reshape(*old.weight_shape[:2], -1)
        if old.table:
            values = values * table_array(old.table)[:, :, None]
        values = values.reshape(new.groups, merged, -1, *values.shape[1:])
        target = words.reshape(new.groups, -1, new.weight_shape[1], values.shape[-1])
        if transposed:
            values, target = values.swapaxes(2, 3), target.swapaxes(1, 2)
        outputs, inputs, taps = values.shape[2:]
        wide = np.zeros((*target.shape[:2], target.shape[2] * packs, taps), f"<i{4 // packs}")
        for g in range(merged):  # merged groups lie along the diagonal
            wide[:, g * outputs : (g + 1) * outputs, g * inputs : (g + 1) * inputs] = values[:, g]
        target[...] = wide.reshape(*target.shape[:3], packs, taps).swapaxes(3, 4).copy().view("<i4")[..., 0]


class Int8Packer:
    """Rewrites the integer ops of one program."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self._weights: dict[Tensor, _Weights] = {}  # by the variable that holds their words

    @property
    def nbytes(self) -> int:
        """The memory of the packed weights."""
        return sum(4 * words.size for words in self._weights)

    def refresh(self) -> None:
        """Pack the weights as they are now."""
        for words, weights in self._weights.items():
            assert isinstance(words, Variable)
            weights.fill(words.host())

    def _variable(self, weights: _Weights) -> Variable:
        words = Variable("words", weights.new.weight_shape, dtype="int32")
        self._weights[words] = weights
        return words

    def _packs(self, x: Tensor, readers: list[Tensor]) -> int:
        quads, sums_of_weights = self.isa.quads, any(reader.inputs[1].dtype != "int8" for reader in readers)
        if quads == lib.QUADS_NEVER or sums_of_weights or (quads != lib.QUADS_ALWAYS and not _never_negative(x)):
            return 2
        fewest = min(x.shape[0] // reader.attrs["geometry"].groups for reader in readers)
        return 2 if quads == lib.QUADS_SLOW and fewest < 3 else 4

    def quantized(self, x: Tensor, scale: float, readers: list[Tensor], only_reader: bool) -> Tensor:
        """`x` in words: straight from the integer op that gives it if that can be, or else by a pass of its own."""
        packs, inverse = self._packs(x, readers), 1 / scale
        if only_reader and epilogue_of(x).form != lib.FORM_SCALED and not x.attrs["geometry"].table:
            groups = x.attrs["geometry"].groups
            if groups == 1 and x.shape[0] % packs:
                x = self._widened(x, -x.shape[0] % packs)
            if (packs_of_group := math.gcd(packs, x.shape[0] // groups)) > 1:  # a word lies within one group
                fused = with_epilogue(x, packs=packs_of_group, inverse=inverse)
                fused.shape = (x.shape[0] // packs_of_group, *x.shape[1:])
                return fused
        return pack_words(x, packs=packs, inverse=inverse)

    def _widened(self, linear: Tensor, extra: int) -> Tensor:
        """With outputs of zero added, to fill the last word."""
        words, packed, *vectors = linear.inputs
        weights, outputs = self._weights.pop(packed), linear.shape[0] + extra
        before = weights.new
        new = before._replace(wide_channels=outputs) if weights.transposed else before._replace(narrow_channels=outputs)
        vectors = [embed(v, ranges=(range(v.size),), shape=(outputs,)) for v in vectors]
        inputs = words, self._variable(weights._replace(new=new)), *vectors
        return with_epilogue(linear.op(*inputs, geometry=new), **epilogue_of(linear)._asdict())

    def linear(self, node: Tensor, words: Tensor) -> Tensor:
        """An integer gather or scatter on `words`, with a bias of zero and a scale of one."""
        old, transposed = node.attrs["geometry"], node.op is scatter
        packs = words.attrs["packs"] if words.op is pack_words else epilogue_of(words).packs
        inputs, outputs = node.inputs[0].shape[0], node.shape[0]
        merged = packs // math.gcd(packs, inputs // old.groups)  # so many groups fill whole words
        groups, table = old.groups // merged if old.groups % merged == 0 else 1, None
        if groups == 1 and old.groups > merged:  # words straddle the groups all the way: list which ones each reads
            input_groups, output_groups = (np.arange(count) * old.groups // count for count in (inputs, outputs))
            reads = np.logical_or.reduceat(input_groups == output_groups[:, None], range(0, inputs, packs), axis=1)
            table = table_rows(reads.T if transposed else reads)
        wide, narrow = (outputs, words.shape[0]) if transposed else (words.shape[0], outputs)
        new = Geometry(old.axes, wide, narrow, groups, table)
        weight = self._variable(_Weights(node.inputs[1], old, new, transposed, packs))
        linear = node.op(words, weight, np.zeros(outputs), np.ones(outputs), geometry=new)
        return with_epilogue(linear, form=lib.FORM_QUADS if packs == 4 else lib.FORM_PAIRS)
