"""Merging the states of the threads that share a row, through shared memory, as a tree with a fixed order."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from tinynet._util.intmath import ceil_div, round_up
from tinynet.backends.vulkan.kernels.accumulators import State
from tinynet.backends.vulkan.kernels.writer import KernelWriter
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.indices import Index, Mask, clamp_below, constant, within
from tinynet.backends.vulkan.spirv.memory import Store
from tinynet.backends.vulkan.spirv.values import U32

_WORDS_PER_ROUND = 16  # that a thread reads before a barrier is cheaper
_LEAST_RADIX = 4


class Exchange(NamedTuple):
    """Shared memory for `lanes` states of each of `rows` rows. It is accessed `width` neighbouring rows at a time."""

    rows: int
    lanes: int
    components: int  # of a state
    width: int = 1

    @property
    def pitch(self) -> int:
        """An odd number of vectors, so that threads of neighbouring lanes use different banks."""
        return (ceil_div(self.rows, self.width) | 1) * self.width

    @property
    def words(self) -> int:
        return self.components * self.lanes * self.pitch

    def merge(
        self,
        writer: KernelWriter,
        merge: Callable[[State, State], State],
        lane: Index,
        states: Sequence[tuple[Index, State]],
        mask: Mask = (),
    ) -> Callable[[Index], State]:
        """Every thread gives its lane's state of some rows. The result gives any row's merged state to any thread.

        The caller must have passed a barrier since shared memory was last read.
        """
        shader, memory = writer.shader, writer.shared(self.width, self.words)
        types = [value.type for value in states[0][1]]

        def position(component: int, lane: Index, row: Index) -> Index:
            return (lane + component * self.lanes) * self.pitch + row

        def put(lane: Index, items: Sequence[tuple[Index, State]], mask: Mask) -> None:
            stores = [
                Store(position(component, lane, row), state[component].bitcast(U32), mask)
                for component in range(self.components)
                for row, state in items
            ]
            memory.store(stores, Element.INT32)

        def merged(row: Index, first: Index, stride: int, lanes: int) -> State:
            parts: list[State] = []
            for turn in range(ceil_div(lanes, stride)):
                at = first + turn * stride
                words = [
                    memory.load(position(component, at, row), Element.INT32, within(at, lanes))
                    for component in range(self.components)
                ]
                parts.append([word.bitcast(type) for word, type in zip(words, types, strict=True)])
            while len(parts) > 1:
                parts = [merge(*parts[i : i + 2]) if parts[i + 1 :] else parts[i] for i in range(0, len(parts), 2)]
            return parts[0]

        put(lane, states, mask)
        shader.barrier()
        lanes, vectors = self.lanes, round_up(self.rows, self.width) // self.width
        radix = max(_WORDS_PER_ROUND // self.components, _LEAST_RADIX)
        while lanes > radix:  # each job overwrites the first of the states that it reads, which no other job reads
            fewer = ceil_div(lanes, radix)
            with shader.loop(ceil_div(fewer * vectors, shader.threads)) as turn:
                job = turn * shader.threads + shader.thread
                with shader.when(within(job, fewer * vectors)):
                    first, vector = divmod(clamp_below(job, fewer * vectors), vectors)
                    rows = [vector * self.width + i for i in range(self.width)]
                    put(first, [(row, merged(row, first, fewer, lanes)) for row in rows], ())
            shader.barrier()
            lanes = fewer
        return lambda row: merged(row, constant(0), 1, lanes)
