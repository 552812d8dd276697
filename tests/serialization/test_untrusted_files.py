"""Damaged and hostile model files get a quick ValueError that names the cause."""

import contextlib
import json
import random
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import save_file

import tinynet as tn
from tests.helpers.models_to_keep import MODELS, chain, inputs_for, tangle
from tinynet.serialization import container


class Sample:
    """A saved model, whose document and arrays can be changed and written again with a right checksum."""

    def __init__(self, net, path):
        net.save(path)
        self.path, self.bytes = path, path.read_bytes()
        self.document, self.arrays = container.read(path)
        self.layers = self.document["layers"]

    def write(self):
        container.write(self.path, self.document, self.arrays)
        return self.path

    def refused(self, message):
        with pytest.raises(ValueError, match=f"cannot load .*{self.path.name}: .*{message}"):
            tn.load(self.write(), "numpy")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)


@pytest.fixture
def sample(tmp_path):
    return Sample(chain(), tmp_path / "chain")


def graph(path, shape, *nodes):
    """A file whose model is `nodes` on one input."""
    x = tn.Input(shape)
    sample = Sample(tn.Graph(x, x, backend="numpy"), path)
    sample.layers[-1]["bodies"][0] |= {"nodes": list(nodes), "outputs": [len(nodes)]}
    return sample


def op(name, *inputs, **settings):
    return {"op": name, "inputs": list(inputs), "settings": settings}


def test_every_truncation_is_noticed(sample):
    for size in [*range(20), *range(20, len(sample.bytes), 97), len(sample.bytes) - 1]:
        sample.path.write_bytes(sample.bytes[:size])
        with pytest.raises(ValueError, match="truncated"):
            tn.load(sample.path)


def test_a_flipped_bit_anywhere_is_noticed(sample):
    rng = random.Random(0)
    for position in [*range(12), *rng.sample(range(len(sample.bytes)), 600)]:
        damaged = bytearray(sample.bytes)
        damaged[position] ^= 1 << rng.randrange(8)
        sample.path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cannot load"):
            tn.load(sample.path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"PK\x03\x04" + bytes(99), "zip archive"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"\x80\x04\x95" + bytes(99), "not a safetensors file"),
        ((2**60).to_bytes(8, "little") + b"{" * 99, "over the limit"),
    ],
)
def test_other_kinds_of_file_are_named(content, message, tmp_path):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        tn.load(tmp_path / "file")


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        (None, "another program wrote it"),
        ({"tinynet": '{"format": 2, "anything": "else"}'}, "format 2, newer than the 1"),
        ({"tinynet": "[]"}, "no format version"),
        ({"tinynet": "[" * 200_000}, "nested too deeply"),
    ],
)
def test_other_safetensors_files_are_named(metadata, message, tmp_path):
    save_file({"weight": np.zeros(2, np.float32)}, tmp_path / "file", metadata)
    with pytest.raises(ValueError, match=message):
        tn.load(tmp_path / "file")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s: s.arrays.pop("first.weight"), "'first.weight' is missing"),
        (lambda s: s.arrays.update(spare=np.zeros(1)), "no use for the arrays .'spare'"),
        (lambda s: s.arrays.update({"first.bias": np.zeros(7, np.float32)}), r"\(7,\), not float32 \(6,\)"),
        (lambda s: s.arrays.update({"first.bias": np.zeros(6)}), "float64"),
        (lambda s: s.arrays["first.bias"].fill(np.nan), "NaN"),
        (lambda s: s.layers[0].update({"class": "os.system"}), "no layer class 'os.system'"),
        (lambda s: s.layers[0]["settings"].update(weight_init={"initializer": "eval"}), "unknown initialiser"),
        (lambda s: s.layers[0]["settings"].update(stride=0), "'first' is inconsistent: stride"),
        (lambda s: s.layers[-1]["chain"].append(len(s.layers) - 1), "refers to layer 7"),
        (lambda s: s.layers[-1]["chain"].append(-1), "at least 0"),
        (lambda s: s.layers.pop(), "not a model"),
        (lambda s: s.layers[0].pop("built_for"), "'built_for' is missing"),
    ],
)
def test_inconsistencies_are_named(change, message, sample):
    change(sample)
    sample.refused(message)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([op("__import__", 0)], "no op '__import__'"),
        *(([op(name, 0)], "not one of tn.ops") for name in ["extract", "embed", "gather", "hashed", "layer_output"]),
        ([op("relu", 1)], "refers to node 1"),
        ([op("relu", x=3)], "no setting 'x'"),
        ([op("quantize", 0, scale=1.0)], "int8 values may only"),
        ([op("quantize", 0, scale=1.0), op("max_pool", 1, size=2)], "int8 values may only"),
        ([op("pad", 0, widths=[[0, 0], [0, 2**40], [0, 0]])], "at most 2,147,483,647 values"),
    ],
)
def test_only_checked_ops_are_accepted(nodes, message, tmp_path):
    graph(tmp_path / "file", (1, 4, 4), *nodes).refused(message)


def test_int8_weights_keep_to_their_range(tmp_path):
    sample = Sample(chain().quantize(inputs_for(chain())), tmp_path / "file")
    sample.arrays["first.weight"].flat[0] = -128
    sample.refused("holds -128")


def bombs(folder):
    """Small files that ask for a great deal, each with what it must be told."""
    doubling = Sample(tn.Sequential([tn.Flatten()], 2), folder / "doubling")
    doubling.layers += [doubling.layers[1] | {"chain": [n, n]} for n in range(1, 31)]
    yield doubling, "more than 20,000 steps"
    deep = Sample(tn.Sequential([tn.Flatten()], 2), folder / "deep")
    deep.layers += [deep.layers[1] | {"chain": [n]} for n in range(1, 5000)]
    yield deep, "nested more than 32 deep"
    for units, message in [
        (10**4, "not float32 (10000, 10000)"),
        (10**5 * 2, "more memory"),
        (10**12, "over the limit"),
    ]:
        wide = Sample(tn.Sequential([tn.Dense(2)], 2), folder / f"wide{units}")
        wide.layers[0]["settings"]["units"], wide.layers[0]["built_for"] = units, [[10**4]]
        yield wide, message
    wordy = Sample(tn.Sequential([tn.Normalize([0] * 10**5)], 10**5), folder / "wordy")
    wordy.layers[1]["chain"] *= 9000
    yield wordy, "more than 20,000 steps"
    yield graph(folder / "long", (1, 2**30), op("upsample_linear", 0, scale=1)), "constants"
    yield graph(folder / "window", (1, 1, 1), op("upsample", 0, scale=40_000)), "over the limit"
    yield graph(folder / "windows", (1, 1, 1), *[op("upsample", 0, scale=2000)] * 9000), "constants"


CAPPED = """
import resource, sys, tinynet as tn
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
for path in sys.argv[1:]:
    try:
        print(tn.load(path, "numpy"))
    except (ValueError, MemoryError) as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_absurd_sizes_are_refused_under_caps_on_memory_and_time(tmp_path):
    samples, messages = zip(*bombs(tmp_path), strict=True)
    command = [sys.executable, "-c", CAPPED, *(sample.write() for sample in samples)]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    for message, line in zip(messages, lines, strict=True):
        assert line.startswith("cannot load")
        assert message in line


ODD_VALUES = [None, True, 0, -1, 1, 2, 3, 2**31, 10**30, 0.5, -1e300, "", "same", "é", [], [0], [[1, 2]], {}, [1] * 9]


def places(value):
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield value, key
        yield from places(item)


def fuzz(net, path, seed, rounds):
    """Change one or two things in the graph. Returns how many of the files still loaded and predicted."""
    sample, rng, working = Sample(net, path), random.Random(seed), 0
    text = json.dumps(sample.document)
    for _ in range(rounds):
        sample.document = json.loads(text)
        spots = list(places(sample.document))
        for holder, key in rng.sample(spots, rng.choice([1, 1, 2])):
            other, other_key = rng.choice(spots)
            with contextlib.suppress(LookupError):
                if rng.random() < 0.1:
                    del holder[key]
                else:
                    holder[key] = json.loads(json.dumps(rng.choice([other[other_key], *rng.sample(ODD_VALUES, 3)])))
        try:
            loaded = tn.load(sample.write(), "numpy")
        except ValueError as error:
            assert str(error).startswith("cannot load")  # noqa: PT017
            continue
        if max(node.size for node in (*loaded.inputs, *loaded.nodes)) < 10**5:
            loaded.summary()
            loaded.predict(inputs_for(loaded, 2))
            working += 1
    return working


@pytest.mark.parametrize("make", [*MODELS, lambda: tangle().quantize(inputs_for(tangle()))])
def test_a_fuzzed_graph_is_refused_or_works(make, tmp_path):
    assert 0 < fuzz(make(), tmp_path / "file", seed=0, rounds=150) < 100
