"""The record of a run."""

from typing import Any

_SHOWN = 10  # epochs at each end of a long table


class History(dict[str, list[float]]):
    """One number an epoch for each loss and metric: `history["loss"]`, `history["val_loss"]` and so on."""

    @property
    def epochs(self) -> int:
        return len(self.get("loss", ()))

    def plot(self) -> Any:
        """The curves as a matplotlib figure."""
        from tinynet.pictures.plots import loss_curves

        return loss_curves(self)

    def _repr_html_(self) -> str:
        import html

        def row(tag: str, cells: list[str]) -> str:
            return f"<tr>{''.join(f'<{tag}>{html.escape(cell)}</{tag}>' for cell in cells)}</tr>"

        rows = [row("th", ["epoch", *map(str, self)])]
        for epoch in range(self.epochs):
            if epoch < _SHOWN or epoch >= self.epochs - _SHOWN:
                cells = [f"{values[epoch]:.5g}" if epoch < len(values) else "" for values in self.values()]
                rows.append(row("td", [str(epoch + 1), *cells]))
            elif epoch == _SHOWN:
                rows.append(row("td", ["…"] * (len(self) + 1)))
        return f"<table>{''.join(rows)}</table>"
