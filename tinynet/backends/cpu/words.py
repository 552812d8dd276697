"""int8 ops as ops on 32-bit words that each hold several channels.

Layouts, lists and copies then treat a word as they would a float, and only the micro-kernel looks inside.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tinynet._cpu import lib
from tinynet.backends.cpu.epilogue import Epilogue, epilogue_of, with_epilogue
from tinynet.backends.cpu.isa import Isa
from tinynet.backends.reference import evaluate
from tinynet.graph.convolution import scatter
from tinynet.graph.geometry import Geometry, table_array, table_rows
from tinynet.graph.movement import embed
from tinynet.graph.tensor import Spec, Tensor, as_tensor, primitive, scalar
from tinynet.graph.variable import Variable


@primitive
def pack_words(x: Tensor, *, packs: int, inverse: float) -> Spec:
    return Spec((-(-x.shape[0] // packs), *x.shape[1:]), True)


class PackedWeights(NamedTuple):
    """Words that `refresh` fills again from the int8 weights that they stand for."""

    words: Variable
    refresh: Callable[[], None]


def _never_negative(x: Tensor) -> bool:
    name, inputs = x.op.name, x.inputs
    if name in ("reshape", "window_max"):
        return _never_negative(inputs[0])
    if name in ("maximum", "minimum"):
        return (any if name == "maximum" else all)(map(_never_negative, inputs[::-1]))
    return name == "sigmoid" or epilogue_of(x).low >= 0 or ((value := scalar(x)) is not None and value >= 0)


def _packed(weight: Tensor, old: Geometry, new: Geometry, transposed: bool, packs: int) -> PackedWeights:
    words = Variable("words", new.weight_shape, dtype="int32")
    merged = old.groups // new.groups

    def refresh() -> None:
        (values,) = evaluate([weight])
        values = values.reshape(*old.weight_shape[:2], -1)
        if old.table:
            values = values * table_array(old.table)[:, :, None]
        values = values.reshape(new.groups, merged, -1, *values.shape[1:])
        target = words.host().reshape(new.groups, -1, new.weight_shape[1], values.shape[-1])
        if transposed:
            values, target = values.swapaxes(2, 3), target.swapaxes(1, 2)
        outputs, inputs, taps = values.shape[2:]
        wide = np.zeros((*target.shape[:2], target.shape[2] * packs, taps), f"<i{4 // packs}")
        for g in range(merged):  # merged groups lie along the diagonal
            wide[:, g * outputs : (g + 1) * outputs, g * inputs : (g + 1) * inputs] = values[:, g]
        target[...] = wide.reshape(*target.shape[:3], packs, taps).swapaxes(3, 4).copy().view("<i4")[..., 0]

    return PackedWeights(words, refresh)


class Words:
    """Rewrites the integer ops of one program."""

    def __init__(self, isa: Isa) -> None:
        self.isa = isa
        self.weights: list[PackedWeights] = []
        self._originals: dict[Tensor, tuple[Tensor, Geometry, int]] = {}  # by packed weights

    def refresh(self) -> None:
        for weights in self.weights:
            weights.refresh()

    def _packs(self, x: Tensor, readers: list[Tensor]) -> int:
        quads = self.isa.quads
        if quads == lib.QUADS_NEVER or (quads != lib.QUADS_ALWAYS and not _never_negative(x)):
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
        weight, old, packs = self._originals[packed]
        side = "wide_channels" if linear.op is scatter else "narrow_channels"
        new = linear.attrs["geometry"]._replace(**{side: linear.shape[0] + extra})
        inputs = (
            words,
            self._weights(weight, old, new, linear.op is scatter, packs),
            *(embed(v, ranges=(range(v.size),), shape=(v.size + extra,)) for v in vectors),
        )
        return Tensor(
            linear.op,
            inputs,
            linear.attrs | {"geometry": new},
            (linear.shape[0] + extra, *linear.shape[1:]),
            True,
            "float32",
        )

    def _weights(self, weight: Tensor, old: Geometry, new: Geometry, transposed: bool, packs: int) -> Tensor:
        self.weights.append(_packed(weight, old, new, transposed, packs))
        self._originals[self.weights[-1].words] = weight, old, packs
        return self.weights[-1].words

    def linear(self, node: Tensor, words: Tensor) -> Tensor:
        """An integer gather or scatter on `words`, with a bias of zero and a scale of one."""
        old, transposed = node.attrs["geometry"], node.op is scatter
        packs = words.attrs["packs"] if words.op is pack_words else epilogue_of(words).packs
        inputs, outputs = node.inputs[0].shape[0], node.shape[0]
        merged = packs // math.gcd(packs, inputs // old.groups)  # so many groups fill whole words
        groups, table = old.groups // merged if old.groups % merged == 0 else 1, None
        if groups == 1 and old.groups > merged:  # words straddle the groups all the way: list which ones each reads
            reads = np.arange(inputs) // (inputs // old.groups) == np.arange(outputs)[:, None] // (
                outputs // old.groups
            )
            reads = np.logical_or.reduceat(reads, range(0, inputs, packs), axis=1)
            table = table_rows(reads.T if transposed else reads)
        wide, narrow = (outputs, words.shape[0]) if transposed else (words.shape[0], outputs)
        new = Geometry(old.axes, wide, narrow, groups, table)
        weight = self._weights(node.inputs[1], old, new, transposed, packs)
        attrs = {"geometry": new, "epilogue": Epilogue(lib.FORM_QUADS if packs == 4 else lib.FORM_PAIRS)}
        return Tensor(
            node.op, (words, weight, as_tensor(np.zeros(outputs)), as_tensor(np.ones(outputs))), attrs, *node.spec
        )
