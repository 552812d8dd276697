"""Times the cases of the test suite's case table on one back end: python -m benchmarks.cases

Each case is timed twice: through `predict`, and as one program that computes its outputs and all their gradients.
Times are the median microseconds of one call on one batch, and include the call's overhead and reading its results.
Run it from the root of the repository, since the table is part of the tests.
"""

import argparse
import dataclasses
import fnmatch
import json
import math
import statistics
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

from tests.helpers.cases import CASES
from tests.helpers.parity import Case, Trial
from tinynet.backends import get_backend
from tinynet.backends.base import Backend

Timing: TypeAlias = dict[str, float]  # "batch", and microseconds for each of the MODES that the case has

MODES = ("predict", "gradients")
ROUNDS = 5
NAME_WIDTH = max(len(case.name) for case in CASES)


def select_cases(patterns: Sequence[str]) -> list[Case]:
    """Return the cases whose names match any of the shell-style patterns, in the order of the table."""
    for pattern in patterns:
        if not fnmatch.filter([case.name for case in CASES], pattern):
            raise ValueError(f"no case matches {pattern!r}; --list shows their names, and * matches any text")
    return [case for case in CASES if any(fnmatch.fnmatch(case.name, pattern) for pattern in patterns)]


def microseconds(call: Callable[[], object], seconds: float) -> float:
    """Return the median time of a call over several rounds that take about `seconds` in all."""
    call()  # The first call compiles.
    calls_per_slot = math.ceil(seconds / ROUNDS / timeit.timeit(call, number=1))
    return statistics.median(timeit.repeat(call, number=calls_per_slot, repeat=ROUNDS)) / calls_per_slot * 1e6


def time_case(case: Case, backend: Backend, batch: int | None, seconds: float) -> Timing:
    """Time one case, at its own batch size unless `batch` is given."""
    case = dataclasses.replace(case, batch=batch or case.batch)
    trial = Trial(case, backend)
    x = trial.x if len(trial.x) > 1 else trial.x[0]
    timing = {"batch": case.batch, "predict": microseconds(lambda: trial.net.predict(x, case.batch), seconds)}
    if case.trains:
        executable = trial.compile(*trial.training_tensors())
        data = backend.stage(trial.x + trial.dy, case.batch)
        timing["gradients"] = microseconds(lambda: executable.run(data, case.batch), seconds)
    return timing


def time_ratios(timing: Timing, earlier: Timing | None) -> dict[str, float]:
    """Divide each time by the earlier one. Runs at different batch sizes are not compared."""
    if earlier is None or earlier["batch"] != timing["batch"]:
        return {}
    return {mode: timing[mode] / earlier[mode] for mode in MODES if mode in timing and mode in earlier}


def read_earlier_run(path: Path) -> tuple[str, dict[str, Timing]]:
    """Return the back end and the timings in a file that --json wrote."""
    try:
        run = json.loads(path.read_text(encoding="utf-8"))
        timings = {name: {key: float(value) for key, value in timing.items()} for name, timing in run["cases"].items()}
        if not all("batch" in timing and min(timing.values()) > 0 for timing in timings.values()):
            raise ValueError("each case needs a batch size and positive times")
        return run["backend"], timings
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"cannot compare with {path}; expected a file that --json wrote ({error!r})") from None


def print_row(name: str, cells: Sequence[Any]) -> None:
    print(name.ljust(NAME_WIDTH), *(f"{cell:>12}" for cell in cells), flush=True)


def format_cells(values: dict[str, float], number_format: str) -> list[str]:
    return [format(values[mode], number_format) if mode in values else "-" for mode in MODES]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.cases", description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=["*"], help="names or patterns such as 'conv2d-*' (default: all)")
    parser.add_argument("--list", action="store_true", help="print the selected names and stop")
    parser.add_argument("--backend", default="auto", help="a back end, such as numpy, avx:avx2 or vulkan")
    parser.add_argument("--batch", type=int, help="the batch size (default: each case's own)")
    parser.add_argument("--seconds", type=float, default=0.05, help="the time to spend on each measurement")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the timings")
    parser.add_argument("--compare", type=Path, metavar="FILE", help="divide each time by that in an earlier --json")
    return parser


def main(arguments: Sequence[str] | None = None) -> None:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if (options.batch is not None and options.batch < 1) or not 0 < options.seconds < math.inf:
        parser.error("--batch and --seconds must be positive")
    if options.json and not options.json.parent.is_dir():
        parser.error(f"there is no folder {options.json.parent} for --json")
    try:
        cases, backend = select_cases(options.names), get_backend(options.backend)
        earlier_backend, earlier = read_earlier_run(options.compare) if options.compare else ("", {})
    except ValueError as error:
        parser.error(str(error))
    if options.list:
        print(*(case.name for case in cases), sep="\n")
        return

    print(f"{backend.description}; microseconds for one batch.")
    if options.compare:
        print(f"× is this time over that of {options.compare} ({earlier_backend}), so above 1 is slower.")
    print_row("case", ["batch", *MODES, *(f"× {mode}" for mode in MODES if options.compare)])
    timings, ratios = {}, []
    for case in cases:
        timings[case.name] = timing = time_case(case, backend, options.batch, options.seconds)
        cells = [timing["batch"], *format_cells(timing, ",.1f")]
        if options.compare:
            ratios.append(time_ratios(timing, earlier.get(case.name)))
            cells += format_cells(ratios[-1], ".2f")
        print_row(case.name, cells)
    if any(ratios):
        columns = {mode: [row[mode] for row in ratios if mode in row] for mode in MODES}
        means = {mode: statistics.geometric_mean(column) for mode, column in columns.items() if column}
        print_row("geometric mean", ["", "", "", *format_cells(means, ".2f")])
    elif options.compare:
        print("Nothing was compared: the earlier run has none of these cases at the same batch size.")
    if options.json:
        options.json.write_text(
            json.dumps({"backend": backend.description, "cases": timings}, indent=1) + "\n", encoding="utf-8"
        )


if __name__ == "__main__":
    main()
