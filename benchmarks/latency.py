"""Predicting one sample on a GPU, beside a submit with as many barriers and no work: python -m benchmarks.latency"""

import statistics
import timeit
from collections.abc import Callable
from functools import partial

from benchmarks.chains.with_tinynet import network
from benchmarks.workloads import CHAINS
from tinynet.backends.base import Executable
from tinynet.backends.vulkan import VulkanBackend
from tinynet.backends.vulkan.driver.commands import Commands
from tinynet.backends.vulkan.driver.device import Submitter
from tinynet.backends.vulkan.runtime.executable import VulkanExecutable
from tinynet.passes.program import Program


class Watched(VulkanBackend):
    def compile(self, program: Program) -> Executable:
        self.latest = VulkanExecutable(self.device, program, self.options, mixed=False)
        return self.latest


def microseconds(call: Callable[[], object]) -> float:
    return statistics.median(timeit.repeat(call, number=1, repeat=2000)) * 1e6


def submit(submitter: Submitter, commands: Commands, poll: bool) -> None:
    submitter.start([commands])
    if not poll:
        submitter.device.lib.vkQueueWaitIdle(submitter.device.queue.handle)
    submitter.wait()


def main() -> None:
    backend = Watched()
    submitter = Submitter(backend.device)
    print(f"{backend.description}; microseconds, medians of 2,000 calls.\n")
    print("| Workload | predict | barriers | submit, sleeping | × | submit, polling | × |\n| --- |" + " ---: |" * 6)
    for chain in CHAINS:
        call = partial(network(chain, "numpy").to(backend).predict, chain.data(1)[0])
        call()
        stages = backend.latest.frame(1).block(0, 1).work
        idle = stages[0][0]._replace(workgroups=1, pushed=(0, 0, 0))  # moves no rows
        empty = Commands(backend.device, [[idle]] * len(stages))
        ours, floors = microseconds(call), [microseconds(partial(submit, submitter, empty, p)) for p in (False, True)]
        cells = " | ".join(f"{floor:.0f} | {ours / floor:.2f}" for floor in floors)
        print(f"| {chain.name} | {ours:.0f} | {len(stages)} | {cells} |")


if __name__ == "__main__":
    main()
