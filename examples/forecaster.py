"""Forecast one column of a CSV file, whose rows are evenly spaced in time, with an LSTM."""

import csv
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from PIL import Image, ImageDraw

import common
import tinynet as tn

HISTORY, HORIZON, BATCH = 48, 12, 64  # rows that the model reads, rows that it predicts, and windows in a step
MIN_ROWS = 5 * (HISTORY + HORIZON)  # so that the last fifth holds a window to test on


def network(backend: str, seed: int) -> tn.Sequential:
    return tn.Sequential([tn.LSTM(32), tn.Dense(HORIZON)], input_shape=(1, HISTORY), backend=backend, seed=seed)


def read_column(path: Path, name: str | None) -> common.Array:
    """The numbers under a heading; by default, the last."""
    with path.open(newline="", encoding="utf-8-sig") as file:
        reader = csv.DictReader(file, restval="")
        headings = reader.fieldnames or [""]
        name = name or headings[-1]
        if name not in headings:
            raise ValueError(f"{path} has no column {name!r}; its headings are {headings}")
        try:
            values = np.array([float(row[name]) for row in reader])
        except ValueError as error:
            raise ValueError(f"{path}, line {reader.line_num}, column {name!r}: {error}") from None
    if len(values) < MIN_ROWS or not np.isfinite(values).all():
        raise ValueError(f"column {name!r} of {path} needs at least {MIN_ROWS} numbers, all finite")
    return values


def windows(series: common.Array) -> common.Split:
    """Each history and what follows it, relative to the history's last value, so that trends do no harm."""
    both = sliding_window_view(series, HISTORY + HORIZON)
    both = both - both[:, HISTORY - 1 : HISTORY]
    return both[:, None, :HISTORY], both[:, HISTORY:]


def plot(histories: common.Array, futures: common.Array, forecasts: common.Array) -> Image.Image:
    image = Image.new("RGB", (10 * (HISTORY + HORIZON), 150 * len(futures)), "white")
    for row, ((history,), future, forecast) in enumerate(zip(histories, futures, forecasts, strict=True)):
        height = 70 / (np.abs([*history, *future, *forecast]).max() or 1)
        for start, values, colour in ((0, [*history, *future], "black"), (HISTORY - 1, [0, *forecast], "red")):
            points = [(10 * t, 150 * row + 75 - height * value) for t, value in enumerate(values, start)]
            ImageDraw.Draw(image).line(points, colour, width=2)
    return image


def main(argv: list[str] | None = None) -> None:
    parser = common.command_line("forecaster", __doc__, epochs=10, samples=10_000)
    parser.add_argument("csv", type=Path, help="a file with headings in its first line, and commas between columns")
    parser.add_argument("--column", help="its heading (default: the last column)")
    args = parser.parse_args(argv)
    series = read_column(args.csv, args.column)
    past, recent = np.split(series, [len(series) * 4 // 5])  # the test lies wholly after the training data
    scale = windows(past)[0].std() or 1.0
    (x, y), (x_test, y_test) = windows(past / scale), windows(recent / scale)
    chosen = np.random.default_rng(args.seed).integers(len(x), size=args.samples)

    net, adam = network(args.backend, args.seed), tn.Adam(1e-2, schedule=common.cosine(args, args.samples, BATCH))
    with common.training(net, args):
        net.fit(x[chosen], y[chosen], loss="mse", optimizer=adam, epochs=args.epochs, batch_size=BATCH)
    forecasts = net.predict(x_test)
    error, naive = scale * np.abs(forecasts - y_test).mean(), scale * np.abs(y_test).mean()
    print(f"test mean absolute error: {error:.4f} (repeating the last value: {naive:.4f})")

    shown = np.linspace(0, len(x_test) - 1, 3).astype(int)
    plot(x_test[shown], y_test[shown], forecasts[shown]).save(args.out / "forecasts.png")


if __name__ == "__main__":
    common.run(main)
