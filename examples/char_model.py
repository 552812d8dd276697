"""Learn to predict the next character of a text file, with a GRU or a transformer, and then write new text."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

import common
import tinynet as tn

CONTEXT = 64  # characters in a training sample, and the most that the transformer looks back
BATCH, TEMPERATURE = 32, 0.7


def network(kind: str, characters: int, backend: str, seed: int) -> tn.Sequential:
    layers: list[tn.Layer] = [tn.Embedding(characters, 32), tn.GRU(128, sequences=True)]
    if kind == "transformer":
        blocks = [tn.TransformerBlock(4, 256, causal=True) for _ in range(2)]
        layers = [tn.Embedding(characters, 64), tn.PositionEmbedding(), *blocks, tn.LayerNorm()]
    return tn.Sequential([*layers, tn.Conv1D(characters, 1)], input_shape=CONTEXT, backend=backend, seed=seed)


def excerpts(ids: common.Array, count: int, rng: np.random.Generator) -> common.Split:
    """Random excerpts, and for each of their characters the one after it."""
    windows = ids[rng.integers(len(ids) - CONTEXT, size=(count, 1)) + np.arange(CONTEXT + 1)]
    return windows[:, :-1], windows[:, 1:]


def continued(net: tn.Sequential, kind: str, start: common.Array, count: int, rng: np.random.Generator) -> list[int]:
    """`start` and `count` sampled ids. A GRU streams, while a transformer reads its whole context for each one."""
    ids, unread = start.tolist(), CONTEXT
    predict: Callable[[common.Array], common.Array] = net.stream().push if kind == "gru" else net.predict
    for _ in range(count):
        logits = predict(np.array([ids[-unread:]]))[0, :, -1]
        ids.append(int(np.argmax(logits / TEMPERATURE + rng.gumbel(size=len(logits)))))  # a draw from the softmax
        unread = 1 if kind == "gru" else CONTEXT
    return list(ids)


def main(argv: list[str] | None = None) -> None:
    parser = common.command_line("char_model", __doc__, epochs=2, samples=20_000)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", choices=["gru", "transformer"], default="gru", help="default: %(default)s")
    args = parser.parse_args(argv)
    text, rng = args.text.read_text(encoding="utf-8-sig"), np.random.default_rng(args.seed)
    if len(text) < 20 * CONTEXT:
        raise ValueError(f"{args.text} has {len(text)} characters, but training needs at least {20 * CONTEXT}")
    alphabet, ids = np.unique(list(map(ord, text)), return_inverse=True)
    train, test = np.split(ids, [len(ids) * 9 // 10])

    net = network(args.model, len(alphabet), args.backend, args.seed)
    adam = tn.Adam(5e-3, schedule=common.cosine(args, args.samples, BATCH), clip_norm=1.0)
    with common.training(net, args):
        x, y = excerpts(train, args.samples, rng)
        net.fit(x, y, loss="cross_entropy", optimizer=adam, epochs=args.epochs, batch_size=BATCH)
    loss = net.evaluate(*excerpts(test, 256, rng), loss="cross_entropy").loss
    print(f"test bits per character: {loss / np.log(2):.3f} (guessing: {np.log2(len(alphabet)):.3f})")

    sample = "".join(map(chr, alphabet[continued(net, args.model, test[:CONTEXT], 400, rng)]))
    (args.out / "sample.txt").write_text(sample, encoding="utf-8")
    print("".join(c if c.isprintable() or c == "\n" else " " for c in sample))  # no control codes for the terminal


if __name__ == "__main__":
    common.run(main)
