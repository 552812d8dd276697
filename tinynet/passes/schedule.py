"""Ordering the kernels of a step, for back ends that plan ahead.

Input: a lowered program.
Output: its fused kernels in three phases: setup, compute and commit.
Invariant: a kernel comes after those whose results it reads. Only the commit phase writes variables, and it overwrites
none whose old value a later kernel needs, so a step that fails a check changes nothing.
Method: loop-invariant code motion for the setup phase, and in-place updates with write-after-read hazards resolved by
copies for the commit phase.
"""

from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass

from tinynet.ir.tensor import Tensor, topological
from tinynet.ir.variable import Variable
from tinynet.ir.verify import report_pass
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
    compute: list[Kernel]  # everything batched, and whatever the outputs and checks need
    commit: list[Kernel]  # unbatched, and skipped once a check has failed
    homes: dict[Tensor, Variable]  # for each new value of a variable, that variable: its kernel writes it in place


def _copy(x: Tensor) -> Tensor:
    return broadcast(x, shape=x.shape, batched=x.batched)


def _assign_phases(program: Program, nodes: Sequence[Tensor], stores: Container[Tensor]) -> dict[Tensor, int]:
    """The phase of each node. Work that only updates need goes to the commit phase, where it fuses with the stores."""
    batched = [node for node in nodes if node.batched]
    needed_before_commit = set(topological([*program.outputs, *program.checked, *batched]))
    phases: dict[Tensor, int] = {}
    for node in nodes:
        latest_input = max((phases[x] for x in node.inputs), default=SETUP)
        if node in stores:
            phases[node] = COMMIT
        elif node.batched or node.op is batch_size or node in program.updates or any(x.batched for x in node.inputs):
            phases[node] = COMPUTE
        elif latest_input == SETUP or node in needed_before_commit:
            phases[node] = latest_input
        else:
            phases[node] = COMMIT
    return phases


def _place_stores(
    commit: Sequence[Kernel], stores: Mapping[Tensor, Variable]
) -> tuple[dict[Tensor, Variable], list[Kernel]]:
    """The tensors that are written into variables, and the copy kernels that must follow `commit` for that.

    A new value goes straight into its variable unless the old one is still needed: by a later kernel, or by the same
    kernel in another shape, which may read an element after it has been overwritten.
    """
    last_read = {storage(x): position for position, kernel in enumerate(commit) for x in reads(kernel)}
    homes: dict[Tensor, Variable] = {}
    copies: list[Kernel] = []
    for position, kernel in enumerate(commit):
        for value in writes(kernel):
            if (variable := stores.get(value)) is None:
                continue
            read_reshaped = any(storage(x) is variable and x is not variable for x in reads(kernel))
            if read_reshaped or last_read.get(variable, -1) > position:
                copy = _copy(value)
                copies.append(FusedKernel(value.shape, False, loads=[value], nodes=[copy], outputs=[copy]))
                homes[copy] = variable
            else:
                homes[value] = variable
    return homes, copies


def schedule(program: Program) -> Schedule:
    """Schedule a program that is already lowered."""
    # Each update gets a node of its own, since its value may also be an output, a variable or another's new value.
    stores = {_copy(value): variable for variable, value in program.updates.items()}
    nodes = [*program.nodes, *stores]
    phases = _assign_phases(program, nodes, stores)
    required = [*program.outputs, *program.checked, *stores]
    by_phase: tuple[list[Kernel], ...] = ([], [], [])
    for kernel in fuse(nodes, required, phases.__getitem__):
        by_phase[phases[writes(kernel)[0]]].append(kernel)
    homes, copies = _place_stores(by_phase[COMMIT], stores)
    report_pass("schedule", [*required, *homes])
    return Schedule(program, by_phase[SETUP], by_phase[COMPUTE], by_phase[COMMIT] + copies, homes)
