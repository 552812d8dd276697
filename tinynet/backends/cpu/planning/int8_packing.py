"""Integer ops as ops on 32-bit words that each hold several channels.

Input: a gather or scatter whose input is a `quantize` node.
Output: a `fused_linear` op on words of two int16 or four int8 channels, and a variable for its packed weights.
Invariant: the integer sums are exactly those of the original op. Channels that pad a word have weights of zero.
Method: the VNNI layout, in which consecutive K values share a word for the processor's dot-product instructions.

Layouts, indirection tables and copies treat a word as they would a float. Only the micro-kernel looks inside it.

VNNI multiplies four bytes only if the activations are unsigned. Signed ones are therefore shifted up, and each sum
starts from minus the shift times the sum of its weights. That holds only where no tap is skipped as padding.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet.backends.cpu.fused_ops import (
    NO_EPILOGUE,
    Epilogue,
    epilogue_of,
    fused_linear,
    is_integer_linear,
    pack_words,
    with_epilogue,
)
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.cpu.machine import WORD_BYTES
from tinynet.backends.reference import evaluate
from tinynet.ir.geometry import Axis, Geometry, table_array, table_rows
from tinynet.ir.rewrite import Match
from tinynet.ir.tensor import Array, Tensor, as_tensor, scalar
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.integer import INT8_MAX, INT8_MIN, step_range
from tinynet.ops.movement import embed

_INT16X2, _INT8X4 = 2, 4  # channels in a word
_MIN_PRODUCTS_PER_PADDED_VALUE = 64  # for a padded copy of an input to cost less than multiplying it in pairs


def _never_negative(x: Tensor) -> bool:
    """Whether the ops that make `x` prove that it has no negative value."""
    if x.op is fused_linear:
        return epilogue_of(x).low >= 0
    match x.op.name:
        case "reshape" | "window_max":
            return _never_negative(x.inputs[0])
        case "maximum":
            return any(map(_never_negative, reversed(x.inputs)))  # the constant is usually last
        case "minimum":
            return all(map(_never_negative, reversed(x.inputs)))
        case "sigmoid":
            return True
    value = scalar(x)
    return value is not None and value >= 0


def _padding(axis: Axis) -> tuple[int, int]:
    """The cells that a gather reads before its input, and after it."""
    last = (axis.narrow - 1) * axis.stride + (axis.kernel - 1) * axis.dilation - axis.offset
    return max(0, axis.offset), max(0, last + 1 - axis.wide)


def _uses_every_weight(linear: Tensor) -> bool:
    """Whether each output of an op is a sum over all the weights of its channel, apart from any padding."""
    geometry = linear.attrs["geometry"]
    return linear.op is gather and geometry.groups == 1 and not geometry.table and linear.inputs[1].dtype == "int8"


def _is_padded(geometry: Geometry) -> bool:
    return any(any(_padding(axis)) for axis in geometry.axes)


def _padded(x: Tensor, geometry: Geometry) -> tuple[Tensor, Geometry]:
    """The input of a gather with its padding written out, and the geometry that reads that."""
    ranges, axes = [range(x.shape[0])], []
    for axis in geometry.axes:
        before, after = _padding(axis)
        ranges.append(range(before, before + axis.wide))
        axes.append(axis._replace(wide=before + axis.wide + after, offset=axis.offset - before))
    geometry = geometry._replace(axes=tuple(axes))
    return embed(x, ranges=tuple(ranges), shape=geometry.wide_shape), geometry


def _pays_to_pad(geometry: Geometry) -> bool:
    products = math.prod(geometry.narrow_shape) * math.prod(axis.kernel for axis in geometry.axes)
    cells = math.prod(axis.wide + sum(_padding(axis)) for axis in geometry.axes)
    return products >= _MIN_PRODUCTS_PER_PADDED_VALUE * cells and cells < 2 * math.prod(geometry.wide_shape[1:])


class _PackedWeights(NamedTuple):
    """How the int8 weights `source`, of geometry `old`, become words of geometry `new`."""

    source: Tensor
    old: Geometry
    new: Geometry
    transposed: bool
    channels_per_word: int
    zero: int  # the shift of the activations

    def fill(self, words: Array, *initial_sums: Array) -> None:
        """Write the present value of the weights into `words`, and what makes up for a shift into `initial_sums`."""
        source, old, new, transposed, per_word, zero = self
        merged = old.groups // new.groups  # old groups in each new one
        values = evaluate([source])[0].reshape(*old.weight_shape[:2], -1)
        for sums in initial_sums:
            sums[: len(values)] = -zero * values.sum((1, 2), np.int64)
        if old.table:
            values = values * table_array(old.table)[:, :, None]
        # `values` becomes [group][merged group][output][input][tap], and `target` [group][output][word][tap].
        values = values.reshape(new.groups, merged, -1, *values.shape[1:])
        target = words.reshape(new.groups, -1, new.weight_shape[1], values.shape[-1])
        if transposed:
            values, target = values.swapaxes(2, 3), target.swapaxes(1, 2)
        outputs, inputs, taps = values.shape[2:]
        padded = np.zeros((*target.shape[:2], target.shape[2] * per_word, taps), f"<i{WORD_BYTES // per_word}")
        for group in range(merged):  # merged groups form a block-diagonal matrix
            padded[:, group * outputs : (group + 1) * outputs, group * inputs : (group + 1) * inputs] = values[:, group]
        channels_last = padded.reshape(*target.shape[:3], per_word, taps).swapaxes(3, 4).copy()
        target[...] = channels_last.view("<i4")[..., 0]


def _word_geometry(old: Geometry, transposed: bool, input_words: int, channels_per_word: int) -> Geometry:
    """The geometry of an integer op with its input counted in words. Groups merge until they fill whole words."""
    inputs, outputs = (
        (old.narrow_channels, old.wide_channels) if transposed else (old.wide_channels, old.narrow_channels)
    )
    merged = channels_per_word // math.gcd(channels_per_word, inputs // old.groups)
    groups, table = old.groups // merged if old.groups % merged == 0 else 1, None
    if groups == 1 and old.groups > merged:
        # The groups cannot merge evenly, so a connection table lists the words that each output reads.
        input_groups, output_groups = (np.arange(count) * old.groups // count for count in (inputs, outputs))
        connected = input_groups == output_groups[:, None]
        reads_word = np.logical_or.reduceat(connected, range(0, inputs, channels_per_word), axis=1)
        table = table_rows(reads_word.T if transposed else reads_word)
    wide, narrow = (outputs, input_words) if transposed else (input_words, outputs)
    return Geometry(old.axes, wide, narrow, groups, table)


class Int8Packer:
    """Rewrites the integer ops of one program, and keeps their packed weights up to date."""

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._weights: dict[Tensor, _PackedWeights] = {}  # by the variable that holds their words
        self._initial_sums: dict[Tensor, list[Variable]] = {}  # likewise; there is one if the activations are shifted
        self._activations: dict[Tensor, Tensor] = {}  # the words that take the place of each `quantize` node

    @property
    def nbytes(self) -> int:
        """The memory of the packed weights."""
        return sum(WORD_BYTES * words.size for words in self._weights)

    def pack_weights(self) -> None:
        """Pack the present values of the weights."""
        for words, weights in self._weights.items():
            assert isinstance(words, Variable)
            weights.fill(words.host(), *(sums.host() for sums in self._initial_sums[words]))

    def rewrite(self, match: Match) -> Tensor:
        """An integer gather or scatter as an op on words, with a bias of zero and a scale of one."""
        linear, quantized = match.original, match.original.inputs[0]
        old, transposed = linear.attrs["geometry"], linear.op is scatter
        if quantized not in self._activations:
            x, readers = match.node.inputs[0].inputs[0], match.uses.consumers(quantized)
            steps = step_range(quantized.attrs["zero_point"])
            per_word = self._channels_per_word(x, steps, readers)
            epilogue = Epilogue(channels_per_word=per_word, inverse_scale=1 / quantized.attrs["scale"], steps=steps)
            may_absorb = match.uses.only_consumer(quantized.inputs[0]) is quantized and is_integer_linear(x)
            may_shift = per_word == _INT16X2 < x.shape[0] and self._isa.int8x4 == lib.INT8X4_NOT_NEGATIVE
            if may_shift and all(map(_uses_every_weight, readers)):
                is_padded = any(_is_padded(reader.attrs["geometry"]) for reader in readers)
                if is_padded and len(readers) == 1 and not may_absorb and _pays_to_pad(old):
                    (x, old), is_padded = _padded(x, old), False
                if not is_padded:
                    epilogue = epilogue._replace(channels_per_word=_INT8X4, zero=-steps[0])
            self._activations[quantized] = self._as_words(x, epilogue, may_absorb)
        words = self._activations[quantized]
        per_word, zero = epilogue_of(words).channels_per_word, epilogue_of(words).zero
        geometry = _word_geometry(old, transposed, words.shape[0], per_word)
        weights = _PackedWeights(linear.inputs[1], old, geometry, transposed, per_word, zero)
        return self._linear(words, weights, as_tensor(np.zeros(linear.shape[0])), as_tensor(np.ones(linear.shape[0])))

    def _linear(
        self, x: Tensor, weights: _PackedWeights, bias: Tensor, scale: Tensor, epilogue: Epilogue = NO_EPILOGUE
    ) -> Tensor:
        """An op on words, with new variables for its packed weights."""
        words = Variable("words", weights.new.weight_shape, dtype="int32")
        sums = [Variable("initial_sums", bias.shape, dtype="int32")] if weights.zero else []
        self._weights[words], self._initial_sums[words] = weights, sums
        return fused_linear(
            x,
            words,
            bias,
            scale,
            *sums,
            geometry=weights.new,
            transposed=weights.transposed,
            input_channels_per_word=weights.channels_per_word,
            epilogue=epilogue,
        )

    def _channels_per_word(self, x: Tensor, steps: tuple[int, int], readers: Sequence[Tensor]) -> int:
        """Four if the instruction set can multiply the `steps` of `x` as bytes and that is faster, and else two."""
        support = self._isa.int8x4
        wide_weights = any(reader.inputs[1].dtype != "int8" for reader in readers)  # sums, from folded upsampling
        low, high = 0 if _never_negative(x) else steps[0], steps[1]
        fits = {
            lib.INT8X4_NEVER: False,
            lib.INT8X4_EMULATED: low >= 0 and high <= INT8_MAX,
            lib.INT8X4_NOT_NEGATIVE: low >= 0,
            lib.INT8X4_ALWAYS: low >= INT8_MIN and high <= INT8_MAX,
        }[support]
        if wide_weights or not fits:
            return _INT16X2
        fewest_inputs = min(x.shape[0] // reader.attrs["geometry"].groups for reader in readers)
        return _INT16X2 if support == lib.INT8X4_EMULATED and fewest_inputs <= _INT16X2 else _INT8X4

    def _as_words(self, x: Tensor, epilogue: Epilogue, may_absorb: bool) -> Tensor:
        """`x` quantized into words: by the epilogue of the integer op that makes it, or else by a kernel of its own."""
        if may_absorb and not x.attrs["geometry"].table:
            groups, per_word = x.attrs["geometry"].groups, epilogue.channels_per_word
            if groups == 1 and x.shape[0] % per_word:
                x = self._with_zero_outputs(x, -x.shape[0] % per_word)
            within_group = math.gcd(per_word, x.shape[0] // groups)  # a tile cannot span two groups
            if within_group > 1:
                return with_epilogue(
                    x,
                    channels_per_word=within_group,
                    inverse_scale=epilogue.inverse_scale,
                    steps=epilogue.steps,
                    zero=epilogue.zero if within_group == _INT8X4 else 0,
                )
        return pack_words(x, epilogue=epilogue)

    def _with_zero_outputs(self, linear: Tensor, extra: int) -> Tensor:
        """An integer op with `extra` more output channels, whose weights are zero, to fill its last word."""
        words, old_weight, *vectors = linear.inputs
        weights, outputs = self._weights.pop(old_weight), linear.shape[0] + extra
        if weights.transposed:
            geometry = weights.new._replace(wide_channels=outputs)
        else:
            geometry = weights.new._replace(narrow_channels=outputs)
        bias, scale = (embed(vector, ranges=(range(vector.size),), shape=(outputs,)) for vector in vectors[:2])
        return self._linear(words, weights._replace(new=geometry), bias, scale, epilogue_of(linear))
