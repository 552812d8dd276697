"""The kernel for formulas alone.

Contract: it computes every member of a group without an anchor or reductions. A thread takes `width` neighbours along
the group's innermost axis, in each of `unroll` neighbouring lines, so that loads of per-channel values and the
overlapping loads of a stencil are shared. A group of new values for variables stores nothing once a check has failed.
"""

import math

from tinynet._util.intmath import ceil_div
from tinynet.backends.vulkan.kernels.group import Epilogue, Group, Point, Stage
from tinynet.backends.vulkan.kernels.powers_of_two import power_of_two_dividing
from tinynet.backends.vulkan.kernels.tensors import PlanTensors
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.indices import Index, assume_below, within

THREADS = 128  # every device allows this many

_BUSY_THREADS = 1024  # on each multiprocessor; with fewer, threads take less each
_POOLING_TERMS = 4  # a stencil of so few shares no loads with its neighbours, and is as light as a pointwise op
_MAX_TERMS = 200  # of all the stencils of one thread; longer code compiles slowly and gains little


def vector_width(group: Group, plan: PlanTensors) -> int:
    """The elements that fill a 16-byte access of most of the large tensors."""
    large = [
        x for x in (*group.loads, *group.stored) if x.size * 4 >= group.space.size and x.batched == group.space.batched
    ]
    narrow = sum(plan.element(x).per_word > 1 for x in large)
    return 8 if narrow and narrow * 2 >= len(large) and group.terms <= _POOLING_TERMS else 4


def elements_per_thread(group: Group, plan: PlanTensors, count: int, units: int) -> int:
    """How many elements a thread may take while all of `units` multiprocessors stay busy."""
    plenty = count // (units * _BUSY_THREADS)
    if plan.machine.software:
        plenty = min(plenty, 4)
    return max(plenty, 4) if group.terms == 1 else max(min(plenty, _MAX_TERMS // group.terms), 1)


def streaming_nanoseconds(group: Group, plan: PlanTensors, batch: int, units: int, turns: int) -> float:
    """The time of a kernel whose threads each make `turns` round trips to memory."""
    costs = plan.machine.stream
    words = group.layout(batch).count * (len(group.stored) + group.terms)
    return math.hypot(turns * costs.turn_latency, words * costs.word / units)


def elementwise_stage(group: Group, plan: PlanTensors, batch: int, chain_threads: int | None = None) -> Stage:
    layout, threads = group.layout(batch), chain_threads or THREADS
    units = 1 if chain_threads else plan.machine.units
    budget = elements_per_thread(group, plan, layout.count, units)
    line = layout.dimensions[layout.innermost] if group.innermost is not None else layout.count
    width = power_of_two_dividing(line, min(vector_width(group, plan), budget))
    if group.innermost is None:  # lines of one vector for each thread, so that every access is contiguous
        line = math.gcd(line, threads * width)
    most_lines = 2 if group.innermost is None else 4 if group.terms > _POOLING_TERMS else 1
    unroll = power_of_two_dividing(layout.count // line, min(budget // width, most_lines))
    jobs = layout.count // (width * unroll)

    def write(access: TensorAccess, workgroup: Index) -> None:
        job = workgroup * threads + access.shader.thread
        with access.shader.when(within(job, jobs)):
            lines, vector = divmod(assume_below(job, jobs), line // width)
            first = lines * (unroll * line) + vector * width
            mask = access.no_check_failed() if any(x in plan.homes for x in group.members) else ()
            offsets = [turn * line + lane for turn in range(unroll) for lane in range(width)]
            points = [Point(layout.coordinates(first + offset), mask, {}) for offset in offsets]
            Epilogue(access, layout.dimensions, list(group.members), points).store(group.stored)

    workgroups = ceil_div(jobs, threads)
    time = streaming_nanoseconds(group, plan, batch, units, workgroups if chain_threads else 1)
    return Stage(f"elementwise {unroll}×{width}", threads, workgroups, time, write)
