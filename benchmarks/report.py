"""Results as Markdown."""

import platform
import statistics
from collections.abc import Callable, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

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
    names = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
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


def tables(rows: Sequence[Row], contenders: Sequence[Contender], peak: float | None, baseline: str | None) -> str:
    """Times and ratios, then first-call costs, then failures. The baseline peer gets a ratio of its own."""
    subject, *peers = names = [contender.name for contender in contenders]
    columns = {"Workload": [row.workload.name for row in rows]}
    columns["MFLOP"] = [f"{row.flops / 1e6:,.1f}" for row in rows]
    columns |= {name: [cell(row.entries.get(name)) for row in rows] for name in names}
    columns["% of peak" if peak else "GFLOP/s"] = [_rate(row, subject, peak) for row in rows]
    rivals = {"fastest peer": [name for name in peers if name != "tinynet"]}
    if baseline in peers:
        rivals[baseline] = [baseline]
    notes = []
    for title, group in rivals.items():
        ratios = [speed_up(row, subject, group) for row in rows]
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
