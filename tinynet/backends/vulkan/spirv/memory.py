"""Loads and stores of single elements, which become vector accesses wherever their indices allow that."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.spirv import opcodes
from tinynet.backends.vulkan.spirv.elements import Element, pack, unpack
from tinynet.backends.vulkan.spirv.indices import NEVER, Index, Mask, condition, within
from tinynet.backends.vulkan.spirv.opcodes import Decoration, Op, StorageClass
from tinynet.backends.vulkan.spirv.shader import Shader
from tinynet.backends.vulkan.spirv.values import (
    U8,
    U16,
    U32,
    Type,
    Value,
    pointer_type,
    u32,
    vector,
    vector_type,
    zero,
)

VECTOR_WORDS = 4  # the widest access; a buffer is bound to a multiple of this, so that a load may overhang its end
_MAKE_AVAILABLE, _MAKE_VISIBLE, _NON_PRIVATE = 0x8, 0x10, 0x20
_NARROW_STORES = {2: (U16, opcodes.STORAGE_16_BIT), 4: (U8, opcodes.STORAGE_8_BIT)}  # by the elements in a word


class Store(NamedTuple):
    position: Index
    value: Value
    mask: Mask = ()


class _Memory(ABC):
    """An array of words that is accessed in vectors of one of `widths`, the widest first."""

    def __init__(self, shader: Shader, widths: Sequence[int], *, coherent: bool) -> None:
        self.shader, self.widths = shader, widths
        self.coherent = coherent  # whether the shader reads what it has written
        self.stores = 0
        # A barrier alone should do, but NVIDIA's compiler moves loads without these operands past it.
        scoped, scope = coherent and shader.vulkan_memory_model, u32(opcodes.WORKGROUP_SCOPE)
        self.load_options: tuple[int | Value, ...] = (_NON_PRIVATE | _MAKE_VISIBLE, scope) if scoped else ()
        self.store_options: tuple[int | Value, ...] = (_NON_PRIVATE | _MAKE_AVAILABLE, scope) if scoped else ()

    @abstractmethod
    def _pointers(self, type: Type, bits: int, position: Index) -> list[tuple[Callable[[], Value], Mask]]:
        """The places where an item of this type and size may lie, each with the condition that it lies there."""

    @abstractmethod
    def finish(self) -> None:
        """Writes the declarations that depend on all the accesses."""

    def _load_words(self, width: int, position: Index, mask: Mask) -> list[Value]:
        shader = self.shader
        key = self, self.stores, self.coherent and shader.barriers, width, position, mask
        words: list[Value] | None = shader.loaded.get(key)
        if words is None:
            type = vector_type(U32, width)
            pages = [
                shader.load_when(condition(mask + on_page), type, pointer, *self.load_options)
                for pointer, on_page in self._pointers(type, 32 * width, position)
            ]
            words = [functools.reduce(Value.__or__, [page[i] for page in pages] or [u32(0)]) for i in range(width)]
            shader.loaded[key] = words
        return words

    def load(self, position: Index, element: Element, mask: Mask = ()) -> Value:
        """The element, or zero where the mask does not hold. The other elements of its aligned vector come along."""
        if NEVER in mask:
            return zero(element.register)
        step, per_word = position.step, element.per_word
        for width in self.widths:
            if step % (width * per_word) == 0:
                start, place = divmod(position, width * per_word)
                word, place_in_word = divmod(place.offset, per_word)
                return unpack(self._load_words(width, start, mask)[word], place_in_word, element)
        start, place = divmod(position, per_word)
        return unpack(self._load_words(1, start, mask)[0], place.value, element)

    def _widest_store(self, stores: Sequence[Store], element: Element) -> tuple[int, Value, int]:
        """How many of the first stores one instruction does, what it stores, and the size of that in bits."""
        first, per_word = stores[0], element.per_word
        for width in self.widths:
            count = width * per_word
            run = stores[:count]
            aligned = len(run) == count and first.position.step % count == first.position.offset % count == 0
            if aligned and all(s.position == first.position + i and s.mask == first.mask for i, s in enumerate(run)):
                values = [store.value for store in run]
                words = [pack(values[i : i + per_word], element) for i in range(0, count, per_word)]
                return count, vector(*words), 32 * width
        type, capability = _NARROW_STORES[per_word]
        self.shader.module.capabilities.add(capability)
        return 1, Value(type, Op.U_CONVERT, pack([first.value] * per_word, element)), 32 // per_word

    def store(self, stores: Iterable[Store], element: Element) -> None:
        """Neighbours in the list that are neighbours in memory are stored as one vector."""
        pending = [store for store in stores if NEVER not in store.mask]
        by_mask: dict[Mask, list[tuple[Callable[[], Value], Value]]] = {}
        while pending:
            count, value, bits = self._widest_store(pending, element)
            for pointer, on_page in self._pointers(value.type, bits, pending[0].position // count):
                by_mask.setdefault(pending[0].mask + on_page, []).append((pointer, self.shader.pin(value)))
            del pending[:count]
        for mask, items in by_mask.items():
            self.shader.store_when(condition(mask), items, *self.store_options)
        self.stores += 1


@functools.cache
def _block_type(item: Type) -> Type:
    return Type(Op.TYPE_STRUCT, Type(Op.TYPE_RUNTIME_ARRAY, item))


class StorageBuffer(_Memory):
    """A buffer of `words` words. One that a single descriptor cannot cover takes a binding for each page."""

    def __init__(self, shader: Shader, binding: int, words: int, page_words: int, *, coherent: bool) -> None:
        super().__init__(shader, (VECTOR_WORDS, 2, 1), coherent=coherent)
        self.binding, self.words, self.page_words = binding, words, page_words
        self.pages = ceil_div(words, page_words)
        self._views: dict[tuple[int, Type], int] = {}  # a variable for each page and each type that it is accessed as

    def _view(self, page: int, type: Type) -> int:
        if (page, type) not in self._views:
            module = self.shader.module
            self._views[page, type] = view = module.variable(StorageClass.STORAGE_BUFFER, _block_type(type))
            module.decorate(view, Decoration.DESCRIPTOR_SET, 0)
            module.decorate(view, Decoration.BINDING, self.binding + page)
        return self._views[page, type]

    def _pointers(self, type: Type, bits: int, position: Index) -> list[tuple[Callable[[], Value], Mask]]:
        pointer, per_page = pointer_type(StorageClass.STORAGE_BUFFER, type), self.page_words * 32 // bits
        found: list[tuple[Callable[[], Value], Mask]] = []
        for page in range(self.pages):
            offset = position - page * per_page if page else position
            on_page = within(offset, per_page) if self.pages > 1 else ()
            if NEVER not in on_page:
                chain = self._view(page, type), u32(0), self.shader.id(offset.value)
                found.append((functools.partial(self.shader.compute, pointer, Op.ACCESS_CHAIN, *chain), on_page))
        return found

    def finish(self) -> None:
        """Tells the driver what it may assume. Without `ALIASED`, it could move a load past a store to another view."""
        for view in self._views.values():
            self.shader.module.decorate(view, Decoration.ALIASED if self.stores else Decoration.NON_WRITABLE)
            if self.coherent and not self.shader.vulkan_memory_model:
                self.shader.module.decorate(view, Decoration.COHERENT)


class SharedMemory(_Memory):
    """A workgroup's scratch array, which is always accessed `width` words at a time. Its users `reserve` their size."""

    def __init__(self, shader: Shader, width: int) -> None:
        super().__init__(shader, (width,), coherent=True)
        self.width, self.words = width, 0
        self._type = vector_type(U32, width)
        self._id = shader.module.new_id()

    def reserve(self, words: int) -> None:
        self.words = max(self.words, words)

    def pointer(self, position: Index) -> Callable[[], Value]:
        """`position` counts vectors."""
        pointer, offset = pointer_type(StorageClass.WORKGROUP, self._type), self.shader.id(position.value)
        return functools.partial(self.shader.compute, pointer, Op.ACCESS_CHAIN, self._id, offset)

    def _pointers(self, type: Type, bits: int, position: Index) -> list[tuple[Callable[[], Value], Mask]]:
        assert type is self._type, "shared memory is only accessed in whole, aligned vectors"
        return [(self.pointer(position), ())]

    def finish(self) -> None:
        array = Type(Op.TYPE_ARRAY, self._type, u32(ceil_div(self.words, self.width)))
        self.shader.module.variable(StorageClass.WORKGROUP, array, self._id)
