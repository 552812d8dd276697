"""A dispatch graph with its tensors placed in a device's memory."""

import itertools
from collections.abc import Hashable, Iterator, Mapping, Sequence

from tinynet.backends.vulkan.compiler.dispatch_graph import DispatchGraph
from tinynet.backends.vulkan.driver.commands import Commands, Dispatch, bind, independent_sets
from tinynet.backends.vulkan.driver.device import Device
from tinynet.backends.vulkan.driver.memory import Region, allocate
from tinynet.backends.vulkan.kernels.writer import Kernel
from tinynet.backends.vulkan.runtime.staging import Staging
from tinynet.ir.tensor import Tensor, constant


def _with_repeats(dispatches: list[Dispatch]) -> Iterator[list[Dispatch]]:
    """Independent dispatches as one list for each turn of those that repeat, which are told the number of the turn."""
    for turn in range(max(each.kernel.repeats for each in dispatches)):
        due = [each for each in dispatches if turn < each.kernel.repeats]
        yield [each._replace(pushed=(turn, 0, 0)) if each.kernel.repeats > 1 else each for each in due]


class Plan:
    """`step` has a barrier between each two of its lists. `commit` follows it, and may run beside other work."""

    def __init__(self, device: Device, graph: DispatchGraph, state: Mapping[Hashable, Region]) -> None:
        """`state` has the regions of the variables and of the flags."""
        self.device, self.graph, self.batch = device, graph, graph.plan.batch
        places = {**state, **allocate(device, graph.live_ranges)}
        constants = [x for x in graph.live_ranges if isinstance(x, Tensor) and x.op is constant]
        device.part(Staging).upload((x.attrs["value"], places[x]) for x in constants)
        self.inputs, self.outputs = [places[x] for x in graph.inputs], [places[y] for y in graph.outputs]
        bound = iter(bind(device, graph.kernels, places))

        def separated(levels: Sequence[Sequence[Kernel]]) -> list[list[Dispatch]]:
            parts = [part for level in levels for part in independent_sets(itertools.islice(bound, len(level)))]
            return [each for part in parts for each in _with_repeats(part)]

        setup, self.step, commit = map(separated, (graph.setup, graph.step, graph.commit))
        self.commit = [dispatch for part in commit for dispatch in part]
        self._setup = [Commands(device, setup)] if setup else []
        self.versions: list[int] | None = None

    def pending_setup(self) -> list[Commands]:
        """What must run before the next step, because variables that the step only reads have changed."""
        versions = [variable.version for variable in self.graph.setup_variables]
        stale, self.versions = versions != self.versions, versions
        return self._setup if stale else []
