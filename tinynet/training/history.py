"""The record of a run."""

import math
from typing import Any

_SHOWN_EPOCHS = 10  # A notebook shows this many at each end of a long run.


class History(dict[str, list[float]]):
    """The record of a run, as `fit` returns it: a dict of lists with one float for each finished epoch.

    The keys are "loss", each metric's name and, with validation, the same with "val_" in front. With several outputs, a
    name ends in its output's position, as in "accuracy_1". With a schedule, "lr" is each epoch's mean learning rate.
    `run.record` adds further keys.
    """

    @property
    def epochs(self) -> int:
        """The number of finished epochs."""
        return len(self.get("loss", ()))

    def _record(self, name: str, epoch: int, value: float) -> None:
        """Set the value of an epoch, from 1. Earlier epochs that have none get NaN."""
        values = self.setdefault(name, [])
        values += [math.nan] * (epoch - len(values))
        values[epoch - 1] = value

    def plot(self) -> Any:
        """Return the curves as a matplotlib figure."""
        from tinynet.pictures.plots import loss_curves

        return loss_curves(self)

    def _repr_html_(self) -> str:
        import html

        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        rows = [row("th", ["epoch", *map(str, self)])]
        for epoch in range(self.epochs):
            if epoch < _SHOWN_EPOCHS or epoch >= self.epochs - _SHOWN_EPOCHS:
                cells = [f"{values[epoch]:.5g}" if epoch < len(values) else "" for values in self.values()]
                rows.append(row("td", [str(epoch + 1), *cells]))
            elif epoch == _SHOWN_EPOCHS:
                rows.append(row("td", ["…"] * (len(self) + 1)))
        return f"<table>{''.join(rows)}</table>"
