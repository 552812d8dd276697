"""Random sequence networks: GRUs, LSTMs and transformers at sizes that nobody tuned for."""

from random import Random

from benchmarks.recurrent.spec import Recurrent
from benchmarks.sweep import between
from benchmarks.transformer.spec import Transformer

BATCHES = (10, 24, 50, 100)


def random_sequence_network(seed: str, index: int) -> Recurrent | Transformer:
    """The three kinds take turns. Half of the recurrent ones read tokens."""
    rng, name = Random(f"sequence/{seed}/{index}"), f"net{index}"
    batch, length, tokens = rng.choice(BATCHES), between(rng, 20, 150), between(rng, 20, 200)
    if index % 3 == 2:
        heads = rng.choice([2, 4, 6])
        features = heads * rng.choice([8, 16, 24])
        return Transformer(
            name, batch, tokens, length, features, rng.choice([1, 2]), heads, rng.choice([2, 4]) * features
        )
    features, units, tokens = between(rng, 4, 64), 4 * between(rng, 4, 64), tokens * rng.choice([0, 1])
    classes = tokens or between(rng, 2, 20)
    return Recurrent(name, batch, "LSTM" if index % 3 else "GRU", features, length, units, classes, tokens)
