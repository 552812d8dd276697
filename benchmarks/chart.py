"""Draw the README's chart from the tables in docs/: `python -m benchmarks.chart`."""

import itertools
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
_BARS_WIDTH = 0.85  # of one network's bars together, where 1 is the distance to the next network's


class Series(NamedTuple):
    """One colour of bars, and the table that has their heights."""

    label: str
    colour: str
    page: str
    heading: str
    column: int = 0  # among those that are headed "×"


PANELS = {
    "Small networks": [
        Series("2 cores, AVX-512", "tab:blue", "performance.md", "### With AVX-512"),
        Series("2 cores, AVX2", "tab:gray", "performance.md", "### With AVX2"),
        Series("H200 GPU", "tab:green", "vulkan.md", "### Training"),
    ],
    "Medium networks": [
        Series("2 cores, AVX-512", "tab:blue", "performance.md", "### Medium networks"),
        Series("AVX-512, mixed precision", "lightsteelblue", "performance.md", "### Medium networks", 1),
        Series("2 cores, AVX2", "tab:gray", "performance.md", "### Medium networks with AVX2"),
        Series("H200 GPU", "tab:green", "vulkan.md", "### Training medium networks"),
        Series("H200, mixed precision", "darkseagreen", "vulkan.md", "### Training medium networks", 1),
    ],
}


def ratios(series: Series) -> dict[str, float]:
    """The series' column of the first table under its heading, by workload."""
    lines = (DOCS / series.page).read_text(encoding="utf-8").splitlines()
    after = itertools.dropwhile(lambda line: not line.startswith("|"), lines[lines.index(series.heading) :])
    table = itertools.takewhile(lambda line: line.startswith("|"), after)
    header, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in table)
    column = [number for number, name in enumerate(header) if name == "×"][series.column]
    return {row[0]: float(row[column]) for row in rows}


def draw(axes: Axes, title: str, panel: list[Series]) -> None:
    width = _BARS_WIDTH / len(panel)
    for number, series in enumerate(panel):
        values = ratios(series)
        positions = np.arange(len(values)) + (number - (len(panel) - 1) / 2) * width
        bars = axes.bar(positions, list(values.values()), width, label=series.label, color=series.colour)
        axes.bar_label(bars, fmt=lambda ratio: f"{ratio:.2f}" if ratio < 1 else f"{ratio:.1f}", fontsize=7)
        axes.set_xticks(range(len(values)), [name.replace(" ", "\n") for name in values])
    axes.axhline(1, color="black", linewidth=0.8)
    axes.margins(x=0.01, y=0.1)
    axes.set_title(title, loc="left")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=3, loc="upper right")


def main() -> None:
    figure = Figure(figsize=(9, 5.4), layout="constrained")
    for axes, (title, panel) in zip(figure.subplots(len(PANELS)), PANELS.items(), strict=True):
        draw(axes, title, panel)
    figure.supylabel("Training speed, × the best of PyTorch and JAX")
    figure.savefig(DOCS / "images" / "speed.png", dpi=90)


if __name__ == "__main__":
    main()
