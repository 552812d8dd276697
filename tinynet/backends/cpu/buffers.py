"""The buffers of a plan, before they have addresses, and the stages in which they are used."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tinynet._util.intmath import round_up
from tinynet.ir.tensor import Array

CACHE_LINE_WORDS = 16

# Strides that are multiples of this map to few sets of a set-associative cache. Short strides are left alone, because
# padding would be a large part of them.
_CONFLICT_PERIOD_WORDS = 128
_MIN_PADDED_STRIDE_WORDS = 256
_LONG_STRIDE_WORDS = 1024
_LONG_STRIDE_PADDING_LINES = 5
_THREAD_GAP_WORDS = 1024  # keeps one thread's prefetches out of the next one's part of a buffer


class Stage(NamedTuple):
    """A stage's place in a plan. Unbatched and batched stages alternate, and stages compare in the order they run.

    In a batched stage, each thread group runs all the calls on one block before it takes the next. An unbatched stage
    runs once, on all threads. A sum over the batch is therefore complete only in the stage after the one that adds it.
    """

    number: int  # shared by an unbatched stage and the batched one after it
    batched: bool

    def next(self) -> "Stage":
        return Stage(self.number + 1, False) if self.batched else Stage(self.number, True)

    def previous(self) -> "Stage":
        return Stage(self.number, False) if self.batched else Stage(self.number - 1, True)

    def this_or_next(self, *, batched: bool) -> "Stage":
        """The first stage of the given kind, from this one on."""
        return self if self.batched == batched else self.next()


SETUP_STAGE = Stage(-1, False)  # runs only when a variable that the program does not update has changed
FIRST_STAGE = Stage(0, False)


class Use(NamedTuple):
    """When a call touches a buffer. Calls in the same barrier interval may overlap in time."""

    stage: Stage
    barrier_interval: int


@dataclass(eq=False)
class Buffer:
    """A piece of memory. It gets its address in the workspace once all its uses are known."""

    size: int  # in words; for one block, if batched
    batched: bool = False
    in_remainder: bool = False  # whether its blocks are those of the remainder
    array: Array | None = None  # memory of its own, such as a variable's, instead of the workspace's
    private: bool = False  # each thread of a group writes and reads a whole copy of its own
    per_thread: int = 0  # if not 0, the words of a part for each thread of the plan, which it uses within a shard
    tensor_words: int = 0  # if it holds nothing but equally long channels of a tensor, their size
    uses: list[Use] = field(default_factory=list)
    derived: dict[Hashable, Any] = field(default_factory=dict)  # rearranged copies made since it was last written

    def divide_among_threads(self, words: int, threads: int) -> None:
        """Make room for a part of at least `words` for each of a plan's threads."""
        self.per_thread = max(self.per_thread, whole_cache_lines(words) + _THREAD_GAP_WORDS)
        self.size, self.batched = self.per_thread * threads, False


class BufferRef(NamedTuple):
    """A position in a buffer."""

    buffer: Buffer
    offset: int = 0  # in words
    per_iteration: int = 0  # how far it moves with each iteration of a loop

    def shifted(self, words: int) -> "BufferRef":
        return BufferRef(self.buffer, self.offset + words, self.per_iteration)


def whole_cache_lines(words: int) -> int:
    """Round a size up to whole cache lines."""
    return round_up(words, CACHE_LINE_WORDS)


def conflict_free_stride(words: int) -> int:
    """A stride of at least `words` whose multiples spread over the sets of the cache."""
    if words < _MIN_PADDED_STRIDE_WORDS or words % _CONFLICT_PERIOD_WORDS:
        return words
    return words + CACHE_LINE_WORDS * (1 if words < _LONG_STRIDE_WORDS else _LONG_STRIDE_PADDING_LINES)
