"""A warp's product of two small matrices in shared memory: on matrix units, or in float32 multiply-adds."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from tinynet.backends.vulkan.machine import WARP, MatrixShape
from tinynet.backends.vulkan.spirv import opcodes
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import Index
from tinynet.backends.vulkan.spirv.memory import VECTOR_WORDS, SharedMemory, Store
from tinynet.backends.vulkan.spirv.opcodes import Op
from tinynet.backends.vulkan.spirv.shader import Shader
from tinynet.backends.vulkan.spirv.values import BF16, F16, F32, I8, I32, Type, Value, f32, multiply_add, u32, zero

Fragment = Sequence[Value]

_A, _B, _SUM = range(3)  # the uses of a cooperative matrix
_ROW_MAJOR, _COLUMN_MAJOR = 0, 1
_ALL_SIGNED = 0xF
_COMPONENTS = {Element.BFLOAT16: BF16, Element.FLOAT16: F16, Element.INT8: I8}
_LANES_N = 4  # in float32, a warp's threads form a grid this wide
_THREAD_TILE = 4  # and each holds a square this large of a fragment
FLOAT32_SHAPE = MatrixShape(Element.FLOAT32, WARP // _LANES_N * _THREAD_TILE, _LANES_N * _THREAD_TILE, VECTOR_WORDS)


class Engine(NamedTuple):
    """How a GEMM multiplies."""

    shape: MatrixShape
    warp: int  # threads
    split: bool = False  # whether each operand is the sum of two 16-bit parts, which gives float32's accuracy

    @property
    def on_matrix_units(self) -> bool:
        return self.shape.element is not Element.FLOAT32

    @property
    def stored_element(self) -> Element:
        """The format in which to keep an operand, so that staging it needs no rounding. float16 is scaled first."""
        if self.shape.element is Element.FLOAT16:
            return Element.FLOAT32
        return Element.BFLOAT16_PAIR if self.split else self.shape.element

    @property
    def vector_words(self) -> int:
        """The width of the accesses to shared memory, where a fragment's rows must start on a whole vector."""
        return min(VECTOR_WORDS, min(self.shape[1:]) // self.shape.element.per_word)

    @property
    def chunk(self) -> int:
        """The elements of one vector."""
        return self.vector_words * self.shape.element.per_word

    def __str__(self) -> str:
        return f"{self.shape.element.value}{'×3' * self.split}"


class FragmentView(NamedTuple):
    """Where a fragment of an operand lies in shared memory. Positions count elements."""

    start: Index
    pitch: int
    k_contiguous: bool

    def position(self, row: Index, k: int) -> Index:
        """`row` is a row of A, or a column of B."""
        return self.start + row * self.pitch + k if self.k_contiguous else self.start + row + k * self.pitch


class Fragments(ABC):
    warp: Index

    @abstractmethod
    def zero(self) -> Fragment: ...

    @abstractmethod
    def load(self, view: FragmentView, *, first: bool) -> Fragment:
        """A fragment of A if `first`, else of B."""

    @abstractmethod
    def multiply(self, a: Fragment, b: Fragment, sums: Fragment) -> Fragment: ...

    def add(self, a: Fragment, b: Fragment) -> Fragment:
        return [Value(x.type, Op.F_ADD, x, y) for x, y in zip(a, b, strict=True)]

    @abstractmethod
    def store(self, sums: Fragment, start: Index, pitch: int) -> None:
        """Row-major, at positions that count words."""


@functools.cache
def _matrix_type(component: Type, rows: int, columns: int, use: int) -> Type:
    needs = (opcodes.COOPERATIVE_MATRIX, *[opcodes.BFLOAT16_MATRIX] * (component is BF16))
    sizes = map(u32, (opcodes.SUBGROUP_SCOPE, rows, columns, use))
    return Type(Op.TYPE_COOPERATIVE_MATRIX, component, *sizes, capabilities=needs)


class CooperativeFragments(Fragments):
    def __init__(self, engine: Engine, shader: Shader, memory: SharedMemory) -> None:
        self.engine, self.shader, self.memory = engine, shader, memory
        self.warp = shader.subgroup(engine.warp)
        element, m, n, k = engine.shape
        component = _COMPONENTS[element]
        self._a, self._b = _matrix_type(component, m, k, _A), _matrix_type(component, k, n, _B)
        self._sum = _matrix_type(I32 if component is I8 else F32, m, n, _SUM)
        self._signs = [_ALL_SIGNED] * (component is I8)

    def zero(self) -> Fragment:
        return [zero(self._sum)]

    def load(self, view: FragmentView, *, first: bool) -> Fragment:
        chunk = self.engine.chunk
        pointer = self.memory.pointer(view.start // chunk)()
        order = _ROW_MAJOR if view.k_contiguous == first else _COLUMN_MAJOR
        operands = pointer, u32(order), u32(view.pitch // chunk), *self.memory.load_options
        return [self.shader.compute(self._a if first else self._b, Op.COOPERATIVE_MATRIX_LOAD, *operands)]

    def multiply(self, a: Fragment, b: Fragment, sums: Fragment) -> Fragment:
        return [self.shader.compute(self._sum, Op.COOPERATIVE_MATRIX_MUL_ADD, *a, *b, *sums, *self._signs)]

    def store(self, sums: Fragment, start: Index, pitch: int) -> None:
        memory = self.memory
        operands = memory.pointer(start // memory.width)(), *sums, u32(_ROW_MAJOR), u32(pitch // memory.width)
        self.shader.write(Op.COOPERATIVE_MATRIX_STORE, *operands, *memory.store_options)


class FloatFragments(Fragments):
    """Each thread holds 4×4 sums. It needs no subgroup operation, so it runs whatever the true size of a subgroup."""

    def __init__(self, shader: Shader, memory: SharedMemory, a_k_contiguous: bool) -> None:
        self.shader, self.memory = shader, memory
        self.warp, lane = divmod(shader.thread, WARP)
        down, across = divmod(lane, _LANES_N)
        # Where K is contiguous, neighbouring threads take neighbouring rows, which lie in different banks.
        lanes_m = WARP // _LANES_N
        self._rows = [down + i * lanes_m if a_k_contiguous else down * _THREAD_TILE + i for i in range(_THREAD_TILE)]
        self._columns = [across * _THREAD_TILE + j for j in range(_THREAD_TILE)]

    def zero(self) -> Fragment:
        return [f32(0)] * _THREAD_TILE**2

    def load(self, view: FragmentView, *, first: bool) -> Fragment:
        own, depth = self._rows if first else self._columns, range(FLOAT32_SHAPE.k)
        return [self.memory.load(view.position(i, step), Element.FLOAT32) for step in depth for i in own]

    def multiply(self, a: Fragment, b: Fragment, sums: Fragment) -> Fragment:
        for start in range(0, len(a), _THREAD_TILE):
            pairs = [(x, y) for x in a[start : start + _THREAD_TILE] for y in b[start : start + _THREAD_TILE]]
            sums = [self.shader.pin(multiply_add(x, y, total)) for (x, y), total in zip(pairs, sums, strict=True)]
        return sums

    def store(self, sums: Fragment, start: Index, pitch: int) -> None:
        positions = [start + row * pitch + column for row in self._rows for column in self._columns]
        self.memory.store(map(Store, positions, sums), Element.FLOAT32)
