"""Charts, drawn with matplotlib (the `plot` extra). The figures belong to no window, so they need no display."""

from __future__ import annotations

import io
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from tinynet._util.arrays import real_array
from tinynet._util.extras import require
from tinynet._util.intmath import ceil_div

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ANNOTATED_CLASSES = 20  # With more classes, counts in the cells would be too small to read.
_MAX_TICKS = 40
_MAX_PANELS_PER_ROW = 3
_PANEL_INCHES = (4.8, 3.4)
_MAX_MARKED_EPOCHS = 30  # Longer curves are drawn without markers.
_LOG_SCALE_RATIO = 20  # Positive values that span more than this ratio get a logarithmic axis.


def _render_png(figure: Figure) -> bytes:
    figure.savefig(buffer := io.BytesIO(), format="png")
    return buffer.getvalue()


def _figure(width: float, height: float) -> Figure:
    figure: Figure = require("matplotlib.figure", "plot").Figure((width, height), layout="constrained")
    # Without this, a notebook shows the figure only after pyplot has been imported.
    vars(figure)["_repr_png_"] = partial(_render_png, figure)
    return figure


def _escape_mathtext(text: object) -> str:
    """Escape dollar signs, between which matplotlib would read a formula."""
    return str(text).replace("$", r"\$")


def loss_curves(history: Mapping[str, Sequence[float]]) -> Figure:
    """Plot each quantity of a history over the epochs in a panel of its own, with `val_NAME` beside `NAME`."""
    panels: dict[str, dict[str, NDArray[Any]]] = {}
    for key, given in history.items():
        if len(values := real_array(given, f"history[{key!r}]")):
            part = "validation" if key.startswith("val_") else "training"
            panels.setdefault(key.removeprefix("val_"), {})[part] = values
    if not panels:
        raise ValueError("the history is empty; train for at least one epoch first")
    columns = min(len(panels), _MAX_PANELS_PER_ROW)
    rows = ceil_div(len(panels), columns)
    figure = _figure(_PANEL_INCHES[0] * columns, _PANEL_INCHES[1] * rows)
    for position, (name, curves) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(rows, columns, position)
        for part, values in curves.items():
            colour, marker = "C0" if part == "training" else "C1", "o" if len(values) <= _MAX_MARKED_EPOCHS else ""
            axes.plot(range(1, len(values) + 1), values, color=colour, marker=marker, markersize=4, label=part)
        all_values = np.concatenate(list(curves.values()))
        if all_values.max() > _LOG_SCALE_RATIO * all_values.min() > 0:
            axes.set_yscale("log")
        axes.set(xlabel="epoch", ylabel=_escape_mathtext(name))
        axes.xaxis.set_major_locator(require("matplotlib.ticker", "plot").MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        axes.legend()
    return figure


def confusion_matrix(matrix: ArrayLike, labels: Sequence[object] | None = None) -> Figure:
    """Plot counts with a row for each true class and a column for each predicted one.

    The colour of a cell shows its share of the row.
    """
    counts = real_array(matrix, "the confusion matrix")
    classes = len(counts) if counts.ndim else 0
    if not classes or counts.shape != (classes, classes) or counts.dtype.kind not in "iuf":
        raise ValueError(f"a confusion matrix is a square array of counts, not {counts.dtype} {counts.shape}")
    if not (np.isfinite(counts) & (counts >= 0)).all():
        raise ValueError("the counts of a confusion matrix must be finite and not negative")
    names = [_escape_mathtext(label) for label in (range(classes) if labels is None else labels)]
    if len(names) != classes:
        raise ValueError(f"the matrix has {classes} classes, but there are {len(names)} labels")
    totals = counts.sum(1, keepdims=True)
    shares = counts / np.where(totals, totals, 1)
    side = min(2.5 + 0.4 * classes, 10)
    figure = _figure(side + 1, side)
    axes = figure.add_subplot()
    figure.colorbar(axes.imshow(shares, cmap="Blues", vmin=0, vmax=1), label="share of the true class", shrink=0.8)
    ticks = slice(None, None, ceil_div(classes, _MAX_TICKS))
    slant: dict[str, Any] = {"rotation": 45, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(classes)[ticks], names[ticks], **(slant if max(map(len, names)) > 2 else {}))
    axes.set_yticks(range(classes)[ticks], names[ticks])
    axes.set(xlabel="predicted", ylabel="true")
    if classes <= _MAX_ANNOTATED_CLASSES:
        for row, column in np.argwhere(counts):
            colour = "white" if shares[row, column] > 0.5 else "black"
            axes.text(column, row, f"{counts[row, column]:.10g}", ha="center", va="center", color=colour, fontsize=8)
    return figure
