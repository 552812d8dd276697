"""Chains: consecutive calls that treat channels separately, run for a few channels at a time.

Input: calls whose shards divide the channels of all their tensors, with the Refs of their operands.
Output: a number of shards for all of them, and smaller buffers for the tensors that only the chain uses.
Invariant: the number of shards divides every call's channels, so a shard has the same fraction of every tensor.
Method: loop fusion and array contraction. Batch norm, activations, pooling and depthwise convolutions do little
arithmetic, so on tensors that outgrow L2 their time is that of passing over memory. A chain passes over it once.
"""

import math
from dataclasses import dataclass, field
from typing import Any

from tinynet.backends.cpu.buffers import Buffer, Use
from tinynet.backends.cpu.machine import WORD_BYTES, Machine, Partition

_MIN_SHARDS_PER_THREAD = 4  # with fewer, rounding would leave some threads idle
_MAX_CHANNELS = 2**15  # the thread pool counts shards in 16 bits


def can_divide(channels: int, partition: Partition) -> bool:
    """Whether the threads of a group can divide so many channels in a chain."""
    return _MIN_SHARDS_PER_THREAD * partition.group_size <= channels <= _MAX_CHANNELS


@dataclass
class Chain:
    """Calls that follow each other in one barrier interval."""

    use: Use
    first: int  # the position of its first call in the stage
    channels: int = 0  # the greatest common divisor of the calls' channels
    calls: int = 0
    refs: list[tuple[dict[str, Any], Buffer]] = field(default_factory=list)

    def append(self, channels: int, refs: list[tuple[dict[str, Any], Buffer]]) -> None:
        self.channels = math.gcd(self.channels, channels)
        self.calls += 1
        self.refs += refs

    def fuse(self, machine: Machine, partition: Partition) -> int:
        """Shrink the tensors that no other call uses to one shard for each thread, and return the number of shards."""
        tensors = {buffer for _, buffer in self.refs if buffer.batched}
        wanted = sum(buffer.size for buffer in tensors) / (machine.l2_words * machine.chain_shard_l2_fraction)
        divisors = [count for count in range(1, self.channels + 1) if self.channels % count == 0]
        enough = (count for count in divisors if count >= wanted and can_divide(count, partition))
        shards = next(enough, divisors[-1])
        local = {buffer for buffer in tensors if buffer.tensor_words and set(buffer.uses) == {self.use}}
        for buffer in local:
            buffer.divide_among_threads(buffer.tensor_words // shards, partition.threads)
        for ref, buffer in self.refs:
            if buffer in local:  # this undoes the kernel's own step from one shard's channels to the next's
                ref["per_shard"] = -(buffer.tensor_words // shards) * WORD_BYTES
        return shards
