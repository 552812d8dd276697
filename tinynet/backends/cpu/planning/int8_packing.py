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
from functools import partial
from typing import NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet._util.intmath import ceil_div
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
from tinynet.backends.cpu.planning.int8_weights import (
    PackedWeights,
    Rearrangement,
    in_word_order,
    taps_as_channels,
    word_geometry,
)
from tinynet.ir.geometry import Axis, Geometry
from tinynet.ir.rewrite import Match
from tinynet.ir.tensor import Tensor, as_tensor, scalar
from tinynet.ir.variable import Variable
from tinynet.ops.convolution import gather, scatter
from tinynet.ops.integer import INT8_MAX, INT8_MIN, step_range
from tinynet.ops.movement import embed, reshape, storage, transpose

_INT16X2, _INT8X4 = 2, 4  # channels in a word
_MIN_PRODUCTS_PER_PADDED_VALUE = 64  # for a padded copy of an input to cost less than multiplying it in pairs
_MAX_GROWTH_BY_PADDING = 2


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


def _padded(geometry: Geometry) -> Geometry:
    """The geometry of a gather whose input has its padding written out."""
    margins = zip(geometry.axes, map(_padding, geometry.axes), strict=True)
    axes = [axis._replace(wide=axis.wide + sum(cells), offset=axis.offset - cells[0]) for axis, cells in margins]
    return geometry._replace(axes=tuple(axes))


def _grows_little_by_padding(geometry: Geometry) -> bool:
    return math.prod(_padded(geometry).wide_shape) < _MAX_GROWTH_BY_PADDING * math.prod(geometry.wide_shape)


def _pays_to_pad(geometry: Geometry) -> bool:
    products = math.prod(geometry.narrow_shape) * math.prod(axis.kernel for axis in geometry.axes)
    cells = math.prod(_padded(geometry).wide_shape[1:])
    return products >= _MIN_PRODUCTS_PER_PADDED_VALUE * cells and _grows_little_by_padding(geometry)


def _takes_neighbours(linear: Tensor) -> bool:
    """Whether an op has a single channel, which would leave words mostly empty, and reads adjacent columns of it."""
    geometry = linear.attrs["geometry"]
    columns = geometry.plane[1]
    is_single = geometry.wide_channels == 1 and _uses_every_weight(linear)
    return is_single and columns.kernel > 1 and columns.dilation == 1 and _grows_little_by_padding(geometry)


def _is_plain_dense(linear: Tensor) -> bool:
    geometry = linear.attrs["geometry"]
    is_gather = linear.op is gather or (linear.op is fused_linear and not linear.attrs["transposed"])
    return is_gather and not geometry.axes and geometry.groups == 1 and not geometry.table


def _vector_in_word_order(vector: Tensor, channels: int, per_word: int) -> Tensor:
    """As `in_word_order`, on a tensor."""
    by_word = reshape(vector, shape=(channels // per_word, per_word, -1))
    return reshape(transpose(by_word, axes=(0, 2, 1)), shape=(-1,))


class _Input(NamedTuple):
    """The words that take the place of a `quantize` node, and how a linear op must change to read them."""

    words: Tensor
    geometry: Geometry | None = None  # in channels, if it changes
    rearrangements: tuple[Rearrangement, ...] = ()  # of the weights


def _pad_and_quantize(x: Tensor, epilogue: Epilogue, old: Geometry, neighbours: bool) -> _Input:
    """The input of a gather with its padding written out. With `neighbours`, adjacent columns serve as channels."""
    words = pack_words(x, epilogue=epilogue, padding=tuple(map(_padding, old.axes)), neighbours=neighbours)
    new, per_word = _padded(old), epilogue.channels_per_word
    if not neighbours:
        return _Input(words, new)
    columns = new.axes[-1]._replace(kernel=ceil_div(new.axes[-1].kernel, per_word), dilation=per_word)
    new = new._replace(axes=(*new.axes[:-1], columns), wide_channels=per_word)
    return _Input(words, new, (partial(taps_as_channels, per_word=per_word),))


class Int8Packer:
    """Rewrites the integer ops of one program, and keeps their packed weights up to date."""

    def __init__(self, isa: Isa) -> None:
        self._isa = isa
        self._weights: dict[Tensor, PackedWeights] = {}  # by the variable that holds their words
        self._initial_sums: dict[Tensor, list[Variable]] = {}  # likewise; there is one if the activations are shifted
        self._inputs: dict[Tensor, _Input] = {}  # by the `quantize` node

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
        if quantized not in self._inputs:
            self._inputs[quantized] = self._quantize(match)
        words, old, rearrangements = self._inputs[quantized]
        old, transposed, epilogue = old or linear.attrs["geometry"], linear.op is scatter, epilogue_of(storage(words))
        per_word = epilogue.channels_per_word
        new = word_geometry(old, transposed, words.shape[0], per_word)
        weights = PackedWeights(linear.inputs[1], old, new, transposed, per_word, epilogue.zero, rearrangements)
        return self._linear(words, weights, as_tensor(np.zeros(linear.shape[0])), as_tensor(np.ones(linear.shape[0])))

    def _quantize(self, match: Match) -> _Input:
        """The input of an integer op as words."""
        linear, quantized, uses = match.original, match.original.inputs[0], match.uses
        x, readers, old = match.node.inputs[0].inputs[0], uses.consumers(quantized), linear.attrs["geometry"]
        is_only_use, is_only_reader = uses.only_consumer(quantized.inputs[0]) is quantized, len(readers) == 1
        neighbours = is_only_reader and _takes_neighbours(linear)
        channels = old.plane[1].kernel if neighbours else x.shape[0]  # that could share words
        steps = step_range(quantized.attrs["zero_point"])
        per_word = self._channels_per_word(x, channels, steps, readers)
        epilogue = Epilogue(channels_per_word=per_word, inverse_scale=1 / quantized.attrs["scale"], steps=steps)
        may_absorb, pads = is_only_use and is_integer_linear(x), neighbours
        may_shift = per_word == _INT16X2 < channels and self._isa.int8x4 == lib.INT8X4_NOT_NEGATIVE
        if may_shift and all(map(_uses_every_weight, readers)):
            is_padded = any(_is_padded(reader.attrs["geometry"]) for reader in readers)
            pads = pads or (is_padded and is_only_reader and not may_absorb and _pays_to_pad(old))
            if pads or not is_padded:
                epilogue = epilogue._replace(channels_per_word=_INT8X4, zero=-steps[0])
        if pads:
            return _pad_and_quantize(x, epilogue, old, neighbours)
        source = quantized.inputs[0]
        is_reshaped = source.op is reshape and uses.only_consumer(source.inputs[0]) is source
        if is_reshaped and is_only_use and is_only_reader and (found := self._absorb_reshaped(x, epilogue, linear)):
            return found
        return _Input(self._as_words(x, epilogue, may_absorb))

    def _absorb_reshaped(self, x: Tensor, epilogue: Epilogue, reader: Tensor) -> _Input | None:
        """Let an integer op quantize its result even if that is flattened, or unflattened, before `reader` takes it.

        The words are then those of the image, and the dense layer on the other side has its weights reordered.
        """
        maker, per_word = storage(x), epilogue.channels_per_word
        if not is_integer_linear(maker) or maker.attrs["geometry"].groups > 1 or maker.attrs["geometry"].table:
            return None
        flattens = _is_plain_dense(reader)
        channels = (maker if flattens else x).shape[0]
        if channels % per_word or not (flattens or _is_plain_dense(maker)):
            return None
        reorder = partial(in_word_order, axis=int(flattens), channels=channels, per_word=per_word)
        if not flattens:
            words, old_weight, *vectors = maker.inputs
            weights = self._weights.pop(old_weight)
            weights = weights._replace(rearrangements=(*weights.rearrangements, reorder))
            bias, scale = (_vector_in_word_order(vector, channels, per_word) for vector in vectors[:2])
            maker = self._linear(words, weights, bias, scale, epilogue_of(maker))
        words = reshape(self._as_words(maker, epilogue, may_absorb=True), shape=(-1, *x.shape[1:]))
        return _Input(words, rearrangements=(reorder,) if flattens else ())

    def _linear(
        self, x: Tensor, weights: PackedWeights, bias: Tensor, scale: Tensor, epilogue: Epilogue = NO_EPILOGUE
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

    def _channels_per_word(self, x: Tensor, channels: int, steps: tuple[int, int], readers: Sequence[Tensor]) -> int:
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
        fewest_inputs = min(channels // reader.attrs["geometry"].groups for reader in readers)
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
