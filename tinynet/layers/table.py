"""Connection tables: which input channels feed which output channels."""

from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tinynet._util.arrays import real_array
from tinynet._util.checks import check_int
from tinynet.ir.geometry import table_array, table_rows
from tinynet.ir.tensor import Array

_LENET5 = (
    "1000111001111011",
    "1100011100111101",
    "1110001110010111",
    "0111001111001011",
    "0011100111101101",
    "0001110011110111",
)


class ConnectionTable:
    """Which input channels of a convolution or deconvolution feed which output channels.

    Give it as a layer's `table`. The weight keeps its dense shape, and its unconnected entries are always zero.

    Args:
        rows: Booleans of shape (in_channels, out_channels), true where a pair of channels is connected.
    """

    def __init__(self, rows: ArrayLike) -> None:
        array = real_array(rows, "a connection table")
        if array.ndim != 2 or not np.isin(array, (0, 1)).all():
            raise ValueError("a connection table is a 2-D array of booleans: a row per input, a column per output")
        if not array.any():
            raise ValueError("a connection table must connect at least one pair of channels")
        self.rows = table_rows(array)

    @classmethod
    def grouped(cls, groups: int, inputs: int, outputs: int) -> Self:
        """The table of a grouped convolution: each of `groups` equal blocks of inputs feeds one block of outputs."""
        check_int(groups, "groups")
        if check_int(inputs, "inputs") % groups or check_int(outputs, "outputs") % groups:
            raise ValueError(f"{groups} groups must divide both {inputs} inputs and {outputs} outputs")
        return cls(np.kron(np.eye(groups, dtype=bool), np.ones((inputs // groups, outputs // groups), bool)))

    @classmethod
    def lenet5(cls) -> Self:
        """The 6 × 16 table of LeNet-5's second convolution (LeCun et al., 1998)."""
        return cls(table_array(_LENET5))

    @property
    def connected(self) -> Array:
        """The table as booleans of shape (in_channels, out_channels)."""
        return table_array(self.rows)

    @property
    def shape(self) -> tuple[int, int]:
        """(in_channels, out_channels)."""
        return len(self.rows), len(self.rows[0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ConnectionTable) and self.rows == other.rows

    def __hash__(self) -> int:
        return hash(self.rows)

    def __repr__(self) -> str:
        return f"<ConnectionTable {self.shape[0]}×{self.shape[1]}, {self.connected.sum()} pairs>"
