"""From a lowered program to the ordered kernels of a step, for back ends that plan ahead."""

from dataclasses import dataclass

from tinynet.ir.tensor import Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.ops.movement import storage
from tinynet.ops.pointwise import broadcast
from tinynet.ops.reductions import batch_size
from tinynet.passes.fusion import FusedKernel, Kernel, fuse, reads, writes
from tinynet.passes.program import Program

SETUP, COMPUTE, COMMIT = range(3)


@dataclass(frozen=True)
class Schedule:
    """Kernels in three phases, each in an order that respects what they read and write."""

    program: Program
    setup: list[Kernel]  # unbatched, and needed again only when a variable that the program does not update changes
    compute: list[Kernel]  # everything batched, and whatever outputs and checks need
    commit: list[Kernel]  # unbatched, and skipped once a check has failed
    homes: dict[Tensor, Variable]  # outputs of commit loops that are written straight into a variable


def _copy(x: Tensor) -> Tensor:
    return broadcast(x, shape=x.shape, batched=x.batched)


def schedule(program: Program) -> Schedule:
    """Schedule a program that is already lowered."""
    results = {_copy(value): variable for variable, value in program.updates.items()}
    nodes = [*program.nodes, *results]
    early = set(topological([*program.outputs, *program.checked, *(n for n in nodes if n.batched)]))
    phases: dict[Tensor, int] = {}
    for node in nodes:
        latest = max((phases[x] for x in node.inputs), default=SETUP)
        if node in results:
            phases[node] = COMMIT
        elif node.batched or node.op is batch_size or node in program.updates or any(x.batched for x in node.inputs):
            phases[node] = COMPUTE
        else:
            phases[node] = latest if latest == SETUP or node in early else COMMIT
    by_phase: tuple[list[Kernel], ...] = ([], [], [])
    for kernel in fuse(nodes, [*program.outputs, *program.checked, *results], phases.__getitem__):
        by_phase[phases[writes(kernel)[0]]].append(kernel)

    # A new value goes straight into its variable unless a later kernel still needs the old one.
    commit = by_phase[COMMIT]
    last_read = {storage(x): position for position, kernel in enumerate(commit) for x in reads(kernel)}
    homes = {}
    for position, kernel in enumerate(list(commit)):
        for value in writes(kernel):
            if (variable := results.get(value)) is None:
                continue
            reshaped = any(storage(x) is variable and x is not variable for x in reads(kernel))
            if reshaped or last_read.get(variable, -1) > position:
                copy = _copy(value)
                commit.append(FusedKernel(value.shape, False, [value], [copy], [copy]))
                value = copy
            homes[value] = variable
    return Schedule(program, by_phase[SETUP], by_phase[COMPUTE], commit, homes)
