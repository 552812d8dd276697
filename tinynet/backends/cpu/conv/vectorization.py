"""What the SIMD lanes of a linear op hold, if it reads and writes the plain layout."""

import enum
from typing import NamedTuple

from tinynet.backends.cpu.conv.arithmetic import PLAIN, Arithmetic
from tinynet.backends.cpu.conv.winograd_1d import Winograd1dPlan
from tinynet.backends.cpu.conv.winograd_plan import WinogradPlan


class Strategy(enum.Enum):
    """How a linear op fills the lanes."""

    SAMPLES = enum.auto()  # whenever a block has several
    BFLOAT16 = enum.auto()  # samples, with the operands rounded: bfloat16.py
    PACKED = enum.auto()  # samples, with both operands packed: packed_gemm.py
    PIXELS = enum.auto()  # polyphase.py
    COLUMN_PAIRS = enum.auto()  # pixels too: column_pairs.py
    CHANNELS = enum.auto()  # nchwc.py
    GEMV = enum.auto()  # gemv.py
    WINOGRAD = enum.auto()  # samples, or in blocks of one sample its tiles: winograd.py
    WINOGRAD_1D = enum.auto()  # samples: winograd_1d.py


class Vectorization(NamedTuple):
    """The choice for one linear op."""

    strategy: Strategy
    cycles: float  # for one block
    winograd: WinogradPlan | None = None
    arithmetic: Arithmetic = PLAIN  # of the packed GEMM
    winograd_1d: Winograd1dPlan | None = None
