"""Writing one dispatch's shader: its bindings, its shared memory, and the loads and stores of a plan's tensors."""

import functools
from collections.abc import Container, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.tensors import PlanTensors, dimensions
from tinynet.backends.vulkan.machine import Machine
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import (
    ZERO,
    Coordinates,
    Index,
    Mask,
    constant,
    dot,
    inside,
    row_major_strides,
    variable,
    within,
)
from tinynet.backends.vulkan.spirv.memory import SharedMemory, StorageBuffer, Store
from tinynet.backends.vulkan.spirv.shader import Shader
from tinynet.backends.vulkan.spirv.values import FALSE, WORD_MASK, Value, u32
from tinynet.ir.tensor import Tensor

FLAG_COUNT = 16  # checks that can run side by side; dispatches that wrote to one word would need a barrier between them
FLAGS = "flags"  # the key of the buffer that holds all the flags; each flag alone has its number as its key


class Binding(NamedTuple):
    key: Hashable  # a tensor, or whatever else the runtime has a region for
    words: int
    written: bool


@dataclass(frozen=True, eq=False)
class Kernel:
    """A dispatch, before its buffers have a place in memory."""

    label: str
    spirv: bytes
    workgroups: int
    threads: int
    bindings: tuple[Binding, ...]
    descriptors: int  # one for each page of each binding
    subgroup_size: int | None = None  # if it requires full subgroups of one size
    repeats: int = 1  # as for a `Stage`


class KernelWriter:
    """A shader with buffers that are bound by key, in the order of their first use."""

    def __init__(
        self, machine: Machine, threads: int, *, subgroups: bool = False, coherent: Container[Hashable] = ()
    ) -> None:
        """`subgroups` allows cooperative matrices. The `coherent` buffers are read after a workgroup wrote them."""
        self.machine, self._coherent = machine, coherent
        self._subgroup_size = machine.subgroup_size if subgroups else None
        self.shader = Shader(threads, vulkan_memory_model=subgroups or (bool(coherent) and machine.vulkan_memory_model))
        self._buffers: dict[Hashable, StorageBuffer] = {}
        self._shared: dict[int, SharedMemory] = {}
        self._descriptors = 0

    def buffer(self, key: Hashable, words: int) -> StorageBuffer:
        if key not in self._buffers:
            machine = self.machine
            self._buffers[key] = StorageBuffer(
                self.shader,
                self._descriptors,
                words,
                machine.page_words,
                coherent=key in self._coherent,
            )
            self._descriptors += self._buffers[key].pages
        return self._buffers[key]

    def shared(self, width: int, words: int) -> SharedMemory:
        """Scratch memory of at least `words` words. All who ask for one width get the same array."""
        if width not in self._shared:
            self._shared[width] = SharedMemory(self.shader, width)
        self._shared[width].reserve(words)
        return self._shared[width]

    def workgroup(self, count: int) -> Index:
        """The workgroup's number in a dispatch of `count`. It reaches past `count` if the dispatch has several axes."""
        x, y, z = dispatch_grid(count, self.machine.max_workgroups)
        return variable(self.shader.workgroup(one_axis=y * z == 1), x * y * z)

    def finish(self, label: str, workgroups: int) -> Kernel:
        for memory in (*self._buffers.values(), *self._shared.values()):
            memory.finish()
        assert sum(memory.words for memory in self._shared.values()) <= self.machine.shared_words, label
        bindings = tuple(Binding(key, buffer.words, buffer.stores > 0) for key, buffer in self._buffers.items())
        spirv, threads = self.shader.assemble(), self.shader.threads
        return Kernel(label, spirv, workgroups, threads, bindings, self._descriptors, self._subgroup_size)


def dispatch_grid(workgroups: int, most: int) -> tuple[int, int, int]:
    """At least that many workgroups, with at most `most` along each axis."""
    z = ceil_div(workgroups, most**2)
    y = ceil_div(workgroups, most * z)
    return ceil_div(workgroups, y * z), y, z


@dataclass
class TensorAccess:
    """Loads and stores by coordinates, for the `batch` samples from `first_sample` on.

    That is the whole batch, except in a chain. Coordinates out of range read zero and are not written.
    """

    writer: KernelWriter
    plan: PlanTensors
    batch: int
    first_sample: Index = ZERO
    flag: Hashable = None  # the word that a failed check sets
    on_chip: Mapping[Tensor, int] = field(default_factory=dict)  # a chain's tensors in shared memory, with offsets
    private: Container[Tensor] = ()  # those of them that nothing outside the chain needs
    _strides: dict[Tensor, list[int]] = field(default_factory=dict)

    @property
    def shader(self) -> Shader:
        return self.writer.shader

    def in_batch(self, sample: Index) -> Mask:
        """The condition that a sample exists, as the last workgroup of a chain may have fewer than the others."""
        return within(self.first_sample + sample, self.plan.batch) if self.plan.batch % self.batch else ()

    def _position(self, tensor: Tensor, at: Coordinates) -> tuple[Index, Mask]:
        """Counted from the first of these samples."""
        if tensor not in self._strides:
            sizes, order = self.plan.layout(tensor)
            strides = row_major_strides(tuple(sizes[axis] for axis in order))
            self._strides[tensor] = [strides[order.index(axis)] for axis in range(len(order))]
        return dot(at, self._strides[tensor]), inside(at, dimensions(tensor, self.batch))

    def _in_buffer(self, tensor: Tensor, position: Index, mask: Mask) -> tuple[StorageBuffer, Index, Mask]:
        plan = self.plan
        if tensor.batched:
            position += self.first_sample * tensor.size
            mask += within(position, tensor.size * plan.batch) if plan.batch % self.batch else ()
        owner, first_word = plan.buffer_of(tensor)
        position += first_word * plan.element(tensor).per_word
        return self.writer.buffer(owner, plan.words(owner)), position, mask

    def _shared(self, tensor: Tensor) -> SharedMemory:
        return self.writer.shared(1, self.on_chip[tensor] + tensor.size * self.batch)

    def load_stored(self, tensor: Tensor, position: Index, mask: Mask) -> Value:
        """Loads by a position in the order of storage, which the mask must keep in range."""
        if tensor in self.on_chip:
            return self._shared(tensor).load(position + self.on_chip[tensor], self.plan.element(tensor), mask)
        buffer, position, mask = self._in_buffer(tensor, position, mask)
        return buffer.load(position, self.plan.element(tensor), mask)

    def load(self, tensor: Tensor, at: Coordinates, mask: Mask = ()) -> Value:
        position, in_range = self._position(tensor, at)
        return self.load_stored(tensor, position, in_range + mask)

    def raise_flag(self, failed: Value) -> None:
        if failed is not FALSE:
            with self.shader.when(failed):
                self.writer.buffer(self.flag, 1).store([Store(ZERO, u32(1))], Element.INT32)

    def no_check_failed(self) -> Mask:
        """The condition that all flags are clear, under which a variable may be overwritten."""
        stride = self.plan.machine.alignment_words
        flags = self.writer.buffer(FLAGS, FLAG_COUNT * stride)
        words = [flags.load(constant(flag * stride), Element.INT32) for flag in range(FLAG_COUNT)]
        return within(variable(functools.reduce(Value.__or__, words), WORD_MASK), 1)

    def store(self, tensor: Tensor, items: Iterable[tuple[Coordinates, Value, Mask]]) -> None:
        element, stores = self.plan.element(tensor), []
        for at, value, mask in items:
            position, in_range = self._position(tensor, at)
            stores.append(Store(position, value, mask + in_range))
        if tensor in self.on_chip:
            offset = self.on_chip[tensor]
            self._shared(tensor).store([each._replace(position=each.position + offset) for each in stores], element)
        if tensor not in self.private:
            placed = [(*self._in_buffer(tensor, position, mask), value) for position, value, mask in stores]
            placed[0][0].store([Store(position, value, mask) for _, position, mask, value in placed], element)
