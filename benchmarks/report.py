"""Results as Markdown, and as plain data."""

import platform
import statistics
from collections.abc import Callable, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

from benchmarks.contenders import Contender
from benchmarks.race import Entry, Row, Settings


def conditions(settings: Settings, contenders: Sequence[Contender], backend: str, peak: float | None) -> str:
    frameworks = dict.fromkeys(contender.framework for contender in contenders if contender.framework != "tinynet")
    versions = [f"Python {platform.python_version()}", *(f"{name} {_version(name)}" for name in frameworks)]
    lines = [
        f"{_processor()}; threads: {settings.threads}" + (f"; FMA peak {peak:.0f} GFLOP/s." if peak else "."),
        f"Back end: {backend}. {', '.join(versions)}.",
        f"Medians of {settings.rounds} interleaved rounds of about {settings.seconds:g} s.",
    ]
    if settings.avx2:
        lines.append("PyTorch and XLA's generated code are limited to AVX2; ONNX Runtime and ncnn have no such switch.")
    if settings.jobs > 1:
        lines.append(f"Peers were built up to {settings.jobs} at a time, which lengthens their first calls.")
    return "\n".join(lines)


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    names = (
        [line for line in info.read_text("utf-8").splitlines() if line.startswith("model name")]
        if info.exists()
        else []
    )
    return names[0].partition(":")[2].strip() if names else platform.machine()


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "(not installed)"


def speed_up(row: Row, subject: str, peers: Sequence[str]) -> float | None:
    """How many times as fast the subject is as the fastest of those peers that ran."""
    times = [entry.seconds for name in peers if (entry := row.entries.get(name)) and not entry.failure]
    return min(times) / row.entries[subject].seconds if times and not row.entries[subject].failure else None


def cell(entry: Entry | None, number: Callable[[Entry], float] = lambda entry: entry.seconds * 1e6) -> str:
    if entry is None:
        return "–"
    if entry.failure:
        return "failed"
    return f"{number(entry):,.{1 if number(entry) < 100 else 0}f}"


def comparisons(contenders: Sequence[Contender]) -> dict[str, tuple[str, list[str]]]:
    """By title, a subject and its rivals. Float32 races float32, and mixed precision races every peer."""
    subject = contenders[0].name
    peers = [contender for contender in contenders if contender.framework != "tinynet"]
    if Contender("tinynet-mixed") not in contenders:
        return {"fastest peer": (subject, [peer.name for peer in peers])}
    return {
        "fastest float32 peer": (subject, [peer.name for peer in peers if not peer.mixed]),
        "fastest peer at any precision (tinynet-mixed)": ("tinynet-mixed", [peer.name for peer in peers]),
    }


def progress(row: Row, contenders: Sequence[Contender]) -> str:
    """One workload's times and ratios on a line."""
    times = ", ".join(f"{name} {cell(entry)}" for name, entry in row.entries.items())
    ratios = {title: speed_up(row, *sides) for title, sides in comparisons(contenders).items()}
    return "; ".join([f"{row.workload.name}: {times}", *(f"{r:.2f}× {title}" for title, r in ratios.items() if r)])


def record(row: Row) -> dict[str, Any]:
    """All that was measured on one workload. A round's time is per step, or per call when predicting."""
    task = next(iter(row.entries.values())).task
    contenders = {
        name: {
            "first_call_seconds": entry.first or None,
            "round_seconds": [seconds / task.steps for seconds in entry.rounds],
            "failure": entry.failure,
        }
        for name, entry in row.entries.items()
    }
    sizes = {"batch": task.batch, "steps": task.steps, "flops": row.flops}
    return {"workload": row.workload.name, "network": str(row.workload), **sizes, "contenders": contenders}


def tables(rows: Sequence[Row], contenders: Sequence[Contender], peak: float | None, baseline: str | None) -> str:
    """Times and ratios, then first-call costs, then failures. The baseline peer gets a ratio of its own."""
    subject, *peers = names = [contender.name for contender in contenders]
    columns = {"Workload": [row.workload.name for row in rows]}
    columns["MFLOP"] = [f"{row.flops / 1e6:,.1f}" for row in rows]
    columns |= {name: [cell(row.entries.get(name)) for row in rows] for name in names}
    columns["% of peak" if peak else "GFLOP/s"] = [_rate(row, subject, peak) for row in rows]
    rivals = comparisons(contenders)
    if baseline in peers:
        rivals[baseline] = subject, [baseline]
    notes = []
    for title, sides in rivals.items():
        ratios = [speed_up(row, *sides) for row in rows]
        if known := [ratio for ratio in ratios if ratio]:
            columns[f"× {title}"] = [f"{ratio:.2f}" if ratio else "–" for ratio in ratios]
            notes.append(
                f"- Against {title}: geometric mean **{statistics.geometric_mean(known):.2f}×**, "
                f"worst {min(known):.2f}×, over {len(known)} of {len(rows)} workloads."
            )
    for row in rows:
        notes += [f"- {n} **failed** on {row.workload.name}: {e.failure}" for n, e in row.entries.items() if e.failure]
    first = {"Workload": columns["Workload"]}
    first |= {name: [cell(row.entries.get(name), lambda e: e.start_up * 1e3) for row in rows] for name in names}
    heading = "Milliseconds to build and make the first call, beyond a later call:"
    return "\n\n".join(filter(None, [table(columns), "\n".join(notes), heading, table(first)]))


def _rate(row: Row, subject: str, peak: float | None) -> str:
    return cell(row.entries[subject], lambda entry: row.flops / entry.seconds / 1e9 * (100 / peak if peak else 1))


def table(columns: dict[str, list[str]]) -> str:
    lines = [list(columns), ["---", *["---:"] * (len(columns) - 1)], *zip(*columns.values(), strict=True)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def table_of_rows(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    return table({head: list(column) for head, *column in zip(heads, *rows, strict=True)})
