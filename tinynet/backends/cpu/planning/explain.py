"""A plan as text, for `Executable.explain`."""

from tinynet._cpu import ffi, lib
from tinynet._util.intmath import ceil_div
from tinynet.backends.cpu.buffers import SETUP_STAGE, Stage
from tinynet.backends.cpu.machine import KIB, WORD_BYTES
from tinynet.backends.cpu.plan_builder import Fields, KernelCall, PlanBuilder
from tinynet.backends.cpu.planning.analysis import ProgramAnalysis
from tinynet.backends.cpu.planning.partition import PartitionChoice
from tinynet.ir.printing import Names
from tinynet.passes.fusion import FusedKernel, writes

_LEGEND = "A call shows the tensors that it is for. | marks a barrier before it. A GEMM shows its largest task."


def _enum_name(ctype: str, value: int) -> str:
    """The name of a constant of plan.h, in lower case and without its prefix."""
    name: str = ffi.typeof(ctype).elements[value]
    return name.partition("_")[2].lower()


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _kibibytes(byte_count: int) -> str:
    return f"{ceil_div(byte_count, KIB):,} KiB"


def _igemm_details(builder: PlanBuilder, call: KernelCall) -> list[str]:
    fields: Fields = call.fields
    details = [_enum_name("MicroKernel", fields["ukernel"]), call.remark, _count(fields["task_count"], "task")]
    if fields["groups"] > 1:
        details.append(f"{fields['groups']} groups")
    depth: int = fields["depth"]
    partition, blocks = builder.parts[call.for_remainder]
    largest_depths = {lib.DEPTH_OF_STEP: blocks, lib.DEPTH_OF_BLOCK: partition.lanes}
    passes = ceil_div(largest_depths.get(depth, depth), fields["pass_depth"])
    if passes > 1:
        details.append(f"{passes} passes")
    if call.shards > 1:
        dimension = _enum_name("Split", fields["split"])
        details.append(f"split {dimension if fields['split'] == lib.SPLIT_GROUPS else dimension.upper()}")
    return details


def _call_line(analysis: ProgramAnalysis, builder: PlanBuilder, call: KernelCall, waits: bool, names: Names) -> str:
    details = [call.remark] if call.remark else []
    if call.kernel == lib.KERNEL_IGEMM:
        details = _igemm_details(builder, call)
    elif call.kernel == lib.KERNEL_ELEMENTWISE and isinstance(call.origin, FusedKernel):
        code = analysis.bytecode[call.origin]
        steps = [instruction.name for instruction in code.instructions] + [y.op.name for y in code.reductions]
        details = [" ".join(steps), f"tile of {call.fields['tile_vectors']} vectors"]
    if call.for_remainder:
        details.append("for the remainder")
    if call.loop[0]:
        details.append(f"begins a loop of {_count(call.loop[0], 'call')} and {call.loop[1]} iterations")
    if call.chained:
        details.append(f"begins a chain of {call.chained + 1} calls")
    if call.fields.get("check_finite"):
        details.append("checks for NaN")
    if call.shards > 1:
        details.append(f"{call.shards} shards")
    elif call.threads > 1:
        details.append("repeated by each thread")
    elif call.first_thread:
        details.append(f"on thread {call.first_thread}")
    results = () if call.origin is None else writes(call.origin)
    tensors = " ".join(names[analysis.schedule.homes.get(y, y)] for y in results)
    line = f"  {'|' if waits else ' '} {_enum_name('Kernel', call.kernel)} [{tensors}]"
    return f"{line} {', '.join(details)}".rstrip()


def _summary(builder: PlanBuilder, batch: int, choice: PartitionChoice) -> list[str]:
    machine, workspace = builder.machine, builder.lay_out_workspace()
    calls = [call for stage_calls in builder.calls_by_stage().values() for call in stage_calls]
    table_bytes = sum(call.fields["indirection"].nbytes for call in calls if call.kernel == lib.KERNEL_IGEMM)
    blocks = f"{_count(choice.blocks(batch), 'block')} of {_count(builder.lanes, 'sample')}"
    threads = f"{_count(builder.thread_groups, 'thread group')} of {_count(builder.group_size, 'thread')}"
    if choice.remainder:
        threads += f", and a remainder of {_count(choice.remainder.samples, 'sample')}"
        threads += f" on {_count(choice.remainder.threads, 'thread')}"
    return [
        f"CPU plan for a batch of {batch}, about {choice.cycles:,.0f} cycles",
        f"machine: {builder.target.isa.name}, L1 {_kibibytes(machine.l1_bytes)}, L2 {_kibibytes(machine.l2_bytes)}, "
        f"L3 {_kibibytes(machine.l3_bytes)}",
        f"partition: {blocks}, {threads}{', work stealing' if builder.work_stealing else ''}",
        f"memory: workspace {_kibibytes(workspace.words * WORD_BYTES)} "
        f"({_kibibytes(workspace.shared_words * WORD_BYTES)} shared, "
        f"{_kibibytes(workspace.words_per_thread_group * WORD_BYTES)} for each thread group), "
        f"indirection tables {_kibibytes(table_bytes)}",
    ]


def explain_plan(
    analysis: ProgramAnalysis, builder: PlanBuilder, commit_stage: Stage, batch: int, choice: PartitionChoice
) -> str:
    """The program as the CPU kernels see it, and then the plan in `builder`, which refers to its tensors by name."""
    names = analysis.program.names()
    lines = [str(analysis.program), "", *_summary(builder, batch, choice), _LEGEND]
    special_stages = {SETUP_STAGE: "setup, after weights change", commit_stage: "commit, unless a check failed"}
    for number, (stage, calls) in enumerate(builder.calls_by_stage().items()):
        kind = special_stages.get(stage, "for each block" if stage.batched else "once")
        waits = [
            call.barrier and builder.threads(stage) > 1 and not (call.for_remainder and stage.batched) for call in calls
        ]
        lines.append(f"stage {number} ({kind}): {_count(len(calls), 'call')}, {_count(sum(waits), 'barrier')}")
        lines += [_call_line(analysis, builder, call, wait, names) for call, wait in zip(calls, waits, strict=True)]
    return "\n".join(lines)
