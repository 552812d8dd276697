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


class EditableFile:
    """A saved model, whose document and arrays can be changed and written again with a valid checksum."""

    def __init__(self, net, path):
        net.save(path)
        self.path, self.bytes = path, path.read_bytes()
        self.document, self.arrays = container.read(path)
        self.layers = self.document["layers"]

    def write(self):
        container.write(self.path, self.document, self.arrays)
        return self.path

    def assert_refused(self, message):
        with pytest.raises(ValueError, match=f"cannot load .*{self.path.name}: .*{message}"):
            tn.load(self.write(), "numpy")


@pytest.fixture(autouse=True)
def skip_fsync(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda file: None)


@pytest.fixture
def saved(tmp_path):
    return EditableFile(chain(), tmp_path / "chain")


def file_of_nodes(path, shape, *nodes):
    """A file whose model is `nodes` on one input."""
    x = tn.Input(shape)
    saved = EditableFile(tn.Graph(x, x, backend="numpy"), path)
    saved.layers[-1]["bodies"][0] |= {"nodes": list(nodes), "outputs": [len(nodes)]}
    return saved


def op(name, *inputs, **settings):
    return {"op": name, "inputs": list(inputs), "settings": settings}


def test_every_truncation_is_noticed(saved):
    for size in [*range(20), *range(20, len(saved.bytes), 97), len(saved.bytes) - 1]:
        saved.path.write_bytes(saved.bytes[:size])
        with pytest.raises(ValueError, match="truncated"):
            tn.load(saved.path)


def test_a_flipped_bit_anywhere_is_noticed(saved):
    rng = random.Random(0)
    for position in [*range(12), *rng.sample(range(len(saved.bytes)), 600)]:
        damaged = bytearray(saved.bytes)
        damaged[position] ^= 1 << rng.randrange(8)
        saved.path.write_bytes(damaged)
        with pytest.raises(ValueError, match="cannot load"):
            tn.load(saved.path)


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
        ({"tinynet": '{"format": 3, "anything": "else"}'}, "format 3, newer than the 2"),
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
        (lambda s: s.layers[0]["settings"].update(weight_init={"initializer": "eval"}), "unknown initializer"),
        (lambda s: s.layers[0]["settings"].update(stride=0), "'first' is inconsistent: stride"),
        (lambda s: s.layers[-1]["chain"].append(len(s.layers) - 1), "refers to layer 7"),
        (lambda s: s.layers[-1]["chain"].append(-1), "at least 0"),
        (lambda s: s.layers.pop(), "not a model"),
        (lambda s: s.layers[0].pop("built_for"), "'built_for' is missing"),
    ],
)
def test_inconsistencies_are_named(change, message, saved):
    change(saved)
    saved.assert_refused(message)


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
    file_of_nodes(tmp_path / "file", (1, 4, 4), *nodes).assert_refused(message)


def oversized_files(folder):
    """Small files that describe huge models, each with the error that it must raise."""
    doubling = EditableFile(tn.Sequential([tn.Flatten()], 2), folder / "doubling")
    doubling.layers += [doubling.layers[1] | {"chain": [n, n]} for n in range(1, 31)]
    yield doubling, "more than 20,000 steps"
    deep = EditableFile(tn.Sequential([tn.Flatten()], 2), folder / "deep")
    deep.layers += [deep.layers[1] | {"chain": [n]} for n in range(1, 5000)]
    yield deep, "nested more than 32 deep"
    for units, message in [
        (10**4, "not float32 (10000, 10000)"),
        (10**5 * 2, "more memory"),
        (10**12, "over the limit"),
    ]:
        wide = EditableFile(tn.Sequential([tn.Dense(2)], 2), folder / f"wide{units}")
        wide.layers[0]["settings"]["units"], wide.layers[0]["built_for"] = units, [[10**4]]
        yield wide, message
    long_settings = EditableFile(tn.Sequential([tn.Normalize([0] * 10**5)], 10**5), folder / "long_settings")
    long_settings.layers[1]["chain"] *= 9000
    yield long_settings, "more than 20,000 steps"
    yield file_of_nodes(folder / "long", (1, 2**30), op("upsample_linear", 0, scale=1)), "constants"
    yield file_of_nodes(folder / "window", (1, 1, 1), op("upsample", 0, scale=40_000)), "over the limit"
    yield file_of_nodes(folder / "windows", (1, 1, 1), *[op("upsample", 0, scale=2000)] * 9000), "constants"


LOAD_UNDER_LIMITS = """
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
    files, messages = zip(*oversized_files(tmp_path), strict=True)
    command = [sys.executable, "-c", LOAD_UNDER_LIMITS, *(saved.write() for saved in files)]
    lines = subprocess.run(command, check=True, capture_output=True, text=True).stdout.splitlines()
    for message, line in zip(messages, lines, strict=True):
        assert line.startswith("cannot load")
        assert message in line


FUZZ_VALUES = [None, True, 0, -1, 1, 2, 3, 2**31, 10**30, 0.5, -1e300, "", "same", "é", [], [0], [[1, 2]], {}, [1] * 9]


def json_slots(value):
    """Each (container, key) pair in a JSON value, at any depth."""
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, item in items:
        yield value, key
        yield from json_slots(item)


def fuzz(net, path, seed, rounds):
    """Change one or two things in the graph. Returns how many of the files still loaded and predicted."""
    saved, rng, working = EditableFile(net, path), random.Random(seed), 0
    text = json.dumps(saved.document)
    for _ in range(rounds):
        saved.document = json.loads(text)
        slots = list(json_slots(saved.document))
        for holder, key in rng.sample(slots, rng.choice([1, 1, 2])):
            other, other_key = rng.choice(slots)
            with contextlib.suppress(LookupError):
                if rng.random() < 0.1:
                    del holder[key]
                else:
                    holder[key] = json.loads(json.dumps(rng.choice([other[other_key], *rng.sample(FUZZ_VALUES, 3)])))
        try:
            loaded = tn.load(saved.write(), "numpy")
        except ValueError as error:
            assert str(error).startswith("cannot load")  # noqa: PT017
            continue
        if max(node.size for node in (*loaded.inputs, *loaded.network.nodes)) < 10**5:
            loaded.summary()
            loaded.predict(inputs_for(loaded, 2))
            working += 1
    return working


@pytest.mark.slow
@pytest.mark.parametrize("make", [*MODELS, lambda: tangle().quantize(inputs_for(tangle()))])
def test_a_fuzzed_graph_is_refused_or_works(make, tmp_path):
    assert 0 < fuzz(make(), tmp_path / "file", seed=0, rounds=150) < 100
