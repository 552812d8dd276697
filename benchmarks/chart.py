"""Draw the README's chart from the tables in docs/: `python -m benchmarks.chart`."""

import itertools
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"
SERIES = {  # the page and heading of each table
    "2 cores, AVX-512": ("performance.md", "### With AVX-512"),
    "2 cores, AVX2": ("performance.md", "### With AVX2 alone"),
    "H200 GPU, Vulkan": ("vulkan.md", "### Training"),
}


def ratios(page: str, heading: str) -> dict[str, float]:
    """The first "×" column of the first table under a heading."""
    lines = (DOCS / page).read_text(encoding="utf-8").splitlines()
    after = itertools.dropwhile(lambda line: not line.startswith("|"), lines[lines.index(heading) :])
    table = itertools.takewhile(lambda line: line.startswith("|"), after)
    header, _, *rows = ([cell.strip(" *") for cell in line.strip("|").split("|")] for line in table)
    return {row[0]: float(row[header.index("×")]) for row in rows}


def main() -> None:
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(SERIES)
    for position, (label, source) in enumerate(SERIES.items()):
        values = ratios(*source)
        bars = axes.bar(np.arange(len(values)) + (position - 1) * width, list(values.values()), width, label=label)
        axes.bar_label(bars, fmt="%.1f", fontsize=8)
        axes.set_xticks(range(len(values)), [name.replace(" ", "\n") for name in values])
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_ylabel("× the best of PyTorch and JAX")
    axes.set_title("Training speed")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(DOCS / "images" / "speed.png", dpi=90)


if __name__ == "__main__":
    main()
