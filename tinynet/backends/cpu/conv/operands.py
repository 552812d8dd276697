"""The operands of a linear op, as its emitters receive them."""

from typing import NamedTuple

from tinynet.backends.cpu.buffers import BufferRef
from tinynet.backends.cpu.fused_ops import Epilogue
from tinynet.backends.cpu.layout import TensorView


class LinearOperands(NamedTuple):
    """What a `fused_linear` node reads and writes."""

    x: TensorView
    y: TensorView
    weight: BufferRef
    vectors: list[BufferRef]  # as `fused_linear` has them, with the bias first
    ukernel: int  # for the type of `x` and `weight`
    epilogue: Epilogue
