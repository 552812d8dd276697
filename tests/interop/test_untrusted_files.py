"""Bad ONNX and ncnn files get a quick error that names the cause, under caps on memory and time."""

import os
import random
import tempfile
from pathlib import Path

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.ncnn_files import IMAGE_SHAPE, PNNX, write_ncnn
from tests.helpers.onnx_files import model, node, onnx, written
from tests.helpers.processes import in_own_process, linux_only, status
from tests.helpers.random_networks import random_network
from tests.helpers.runtimes import samples

FUZZ_ROUNDS = int(os.environ.get("TINYNET_FUZZ_ROUNDS", 150))
EXTREMES = [0, 1, -1, 2, 3, 7, -233, 1000, 2**20, 2**31 - 1, -(2**31)]


def limit_resources():
    """Limit this process to another gibibyte of memory and about a minute of CPU time, and make a folder."""
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (status("VmSize") * 1024 + 2**30,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (60 + FUZZ_ROUNDS // 50,) * 2)
    return tempfile.TemporaryDirectory()


def assert_refused(load, path, message, **options):
    with pytest.raises(ValueError, match=f"(?s)^cannot load .*{message}"):
        load(path, "numpy", **options)


def dense_model(**changes):
    proto = model(["n", 3], node("MatMul", "x w", "y"), w=(3, 2))
    for name, value in changes.items():
        proto.graph.initializer[0].ClearField(name)
        proto.graph.initializer[0].MergeFrom(onnx.TensorProto(**{name: value}))
    return proto


def nested_messages(depth):
    data = b""
    for key in b"\x32\x2a\x0a" * depth + b"\x3a":  # a graph in an attribute in a node, and at last in a model
        length = bytes((len(data) >> shift) & 127 | 128 for shift in (0, 7, 14)) + b"\0"
        data = bytes([key]) + length + data
    return data


def bad_onnx_files():
    image, relu, use = ["n", 1, 8, 8], node("Relu", "x", "y"), node("Add", "x c", "y")
    doubling = [node("Concat", f"c{n} c{n}", f"c{n + 1}", axis=0) for n in range(60)]
    resize = onnx.helper.make_node("Resize", ["x", "", "s"], ["y"], mode="linear")
    return [
        (b"", "empty or truncated"),
        (b"PK\x03\x04" + bytes(50), "not an ONNX file"),
        (b"version https://git-lfs", "Git LFS"),
        (dense_model().SerializeToString()[:-20], "truncated"),
        (nested_messages(2000), "nested more than 32 deep"),
        (b"\x3a\x80\x80\x80\x08" + b"\x0a\x00" * 2**23, "500,000 fields"),
        (model(image, relu, opset=1000), "newer than the installed onnx"),
        (model(image, relu, opset=3), "opset is 3"),
        (dense_model(dims=[2**40, 2**20]), "does not fill its shape"),
        (dense_model(dims=[-3, -2]), "impossible shape"),
        (dense_model(dims=[2**40, 0], raw_data=b""), "absurd shape"),
        (dense_model(data_type=8), "data type 8"),
        (dense_model(raw_data=np.full(6, np.nan, np.float32).tobytes()), "holds NaN"),
        (dense_model(dims=[2, 3]), "take 2 input"),
        (model(["n", 2**40, 2**20], relu), "at most 2,147,483,647 values"),
        (model(image, node("Relu", "y", "y")), "no earlier node gives its input 'y'"),
        (model(image, relu, relu), "exists already"),
        (model(image, node("Relu", "x", "y", slope=2)), r"attributes \['slope'\]"),
        (model(image, *[relu] * 10_001), "over the limit of 10,000"),
        (model(image, node("Sum", "x " * 60_000, "y")), "50,000 steps"),
        (model(image, node("Unsqueeze", "x", "y", axes=[1] * 5000)), "limit of 1,024"),
        (model(image, node("ConstantOfShape", "s", "c"), use, s=[10**5, 10**5]), "constants come to more"),
        (model(image, node("Add", "a b", "c"), use, a=(20_000, 1), b=(20_000,)), "constants come to more"),
        (model(image, node("MatMul", "a b", "c"), use, a=(20_000, 1), b=(1, 20_000)), "constants come to more"),
        (model(image, *doubling, relu, c0=[1]), "constants come to more"),
        (model(image, *(node("Add", "x w", f"y{n}") for n in range(999)), w=(10**5, 1, 1)), "constants come to more"),
        (model(image, resize, s=np.float32([1, 1, 1e9, 1])), "constants come to more"),
        (model(image, node("Pad", "x p", "y", mode="edge"), p=[0, 0, 10**9, 0, 0, 0, 0, 0]), "2,147,483,647 values"),
        (
            model(image, node("AveragePool", "x", "y", kernel_shape=[10**5] * 2, auto_pad="SAME_UPPER")),
            "over the limit",
        ),
    ]


BAD_NCNN_FILES = [
    ("Convolution c 1 1 x y 0=2 1=3 6=2000000000", [None, 72], "truncated"),
    ("Convolution c 1 1 x y 0=2 1=3 6=72", [None, 72, 5], "20 bytes of the .bin file are left over"),
    ("Convolution c 1 1 x y 0=2 1=3 6=72", [1, 72], "have the tag"),
    ("Convolution c 1 1 x y 0=2 1=3 6=54", [None, 54], "take 3 input channels"),
    ("Convolution c 1 1 x y 0=2 1=3 6=72 8=1", [None, 72], "int8 weights and int8 scales"),
    ("MemoryData m 0 1 m 0=100000 1=100000", [], "truncated"),
    ("InstanceNorm n 1 1 x y 0=2000000000 2=0", [], "constants come to more"),
    ("Interp i 1 1 x y 0=2 3=2000000000 4=3", [], "over 16,777,216 constants"),
    ("Padding p 1 1 x y 0=1000000000 4=1", [], "2,147,483,647 values"),
    ("ReLU r 1 1 y y", [], "no earlier layer gives its input 'y'"),
    ("ReLU r 1 1 x x", [], "needs a new name"),
    ("ReLU r 99999999999 1 x y", [], "fewer blobs than it counts"),
    ("ReLU r 1 1 x y 0=" + "9" * 5000, [], "32-bit numbers"),
    ("Crop c 1 1 x y -23309=2000000000,1", [], "length that it states"),
    ("; ".join(["Noop n 0 0"] * 10_000), [], "over the limit of 10,000"),
    ("ReLU " + "r" * 2**22 + " 1 1 x y", [], "over the limit of 4,194,304"),
]


@linux_only
@in_own_process
def test_bad_files_are_refused_with_their_cause():
    with limit_resources() as name:
        folder = Path(name)
        for proto, message in bad_onnx_files():
            assert_refused(tn.load_onnx, written(proto, folder), message)
        for lines, counts, message in BAD_NCNN_FILES:
            assert_refused(tn.load_ncnn, write_ncnn(folder, lines, *counts), message, input_shape=IMAGE_SHAPE)
        for text, message in [
            ("", "does not begin with"),
            ("7767517\n3 3\nInput x 0 1 x\n", "counts 3 layers and has 1"),
        ]:
            (folder / "m.param").write_text(text)
            assert_refused(tn.load_ncnn, folder / "m", message)
        os.mkfifo(folder / "pipe")
        assert_refused(tn.load_onnx, folder / "pipe", "a pipe")


def test_external_data_must_lie_beside_the_model(tmp_path):
    folder, weight = tmp_path / "inner", samples(3, 2)
    folder.mkdir()
    for place in (folder, tmp_path):
        (place / "w.data").write_bytes(bytes(8) + weight.tobytes())

    def external(**entries):
        pairs = [onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in entries.items()]
        return written(dense_model(raw_data=b"", data_location=1, external_data=pairs), folder)

    np.testing.assert_array_equal(tn.load_onnx(external(location="w.data", offset=8)).layers[0].weight, weight.T)
    for location in ("../w.data", tmp_path / "w.data"):
        assert_refused(tn.load_onnx, external(location=location, offset=8), "outside the model's folder")
    for entries in ({"offset": 12}, {"offset": -1}, {"length": 2**60}):
        assert_refused(tn.load_onnx, external(location="w.data", **entries), "truncated, or does not fit")
    with pytest.raises(FileNotFoundError, match=r"gone\.data"):
        tn.load_onnx(external(location="gone.data"))
    if hasattr(os, "mkfifo"):  # Windows has no FIFOs, and makes links only with a privilege.
        os.mkfifo(folder / "pipe")
        assert_refused(tn.load_onnx, external(location="pipe"), "a pipe")
        (folder / "link").symlink_to(tmp_path / "w.data")
        assert_refused(tn.load_onnx, external(location="link", offset=8), "outside the model's folder")


def mutated_bytes(rng, data):
    at = rng.randrange(len(data))
    return data[:at] + rng.choice([b"", rng.randbytes(1) + data[at + 1 :], data[at + rng.randint(1, 9) :]])


def mutated_onnx(rng, data, kinds):
    """Most changes keep the encoding valid, so that they reach the operators' rules."""
    proto = onnx.ModelProto.FromString(data)
    item, tensor, choice = rng.choice(proto.graph.node), rng.choice(proto.graph.initializer), rng.randrange(7)
    if choice == 0:
        item.op_type = rng.choice(kinds)
    elif choice == 1 and item.input:
        item.input[rng.randrange(len(item.input))] = rng.choice(["", "input", tensor.name])
    elif choice in (2, 3) and item.attribute:
        attribute = rng.choice(item.attribute)
        attribute.i = attribute.f = rng.choice(EXTREMES)
        attribute.ints[:] = [rng.choice([n, rng.choice(EXTREMES)]) for n in attribute.ints]
    elif choice == 4:
        array = onnx.numpy_helper.to_array(tensor).copy()
        array.flat[rng.randrange(array.size)] = np.array(rng.choice(EXTREMES)).astype(array.dtype)
        tensor.raw_data = array.tobytes()
    elif choice == 5:
        tensor.dims[:] = rng.choice([tensor.dims[::-1], [1, *tensor.dims], [np.prod(tensor.dims, dtype=int)]])
    else:
        return mutated_bytes(rng, data)
    return proto.SerializeToString()


def mutated_param(rng, data, kinds):
    rows = [row.split() for row in data.decode().splitlines()]
    row, choice = rng.choice(rows[2:]), rng.randrange(5)
    if choice == 0:
        row[0] = rng.choice(kinds)
    elif choice == 1:
        del row[rng.randrange(len(row))]
    elif choice == 2:
        return mutated_bytes(rng, data)
    else:
        row.append(f"{rng.choice([rng.randrange(4), rng.randrange(22)])}={rng.choice([*EXTREMES, 0.5, '1,2', 'nan'])}")
    return "\n".join(map(" ".join, rows)).encode()


def try_loading(load, path, **options):
    """Tell whether a file loads. If it does, its model must also lower to a program."""
    try:
        net = load(path, "numpy", **options)
    except ValueError as error:
        assert str(error).startswith("cannot load")  # noqa: PT017
        return False
    if max(step.size for step in [*net.inputs, *net.network.nodes]) < 20_000:
        net.inference(tuple(x.shape for x in net.inputs)).program().lower()
    return True


@pytest.mark.slow
@linux_only
@in_own_process
def test_mutated_files_load_or_are_refused():
    from tinynet.interop.ncnn import importer as ncnn_importer
    from tinynet.interop.onnx import importer

    rng, outcomes = random.Random(0), []
    with limit_resources() as name:
        stem = Path(name, "m")
        protos, pairs = [], [[(PNNX / f"assorted.ncnn.{end}").read_bytes() for end in ("param", "bin")]]
        for net in map(random_network, range(12)):
            net.export_onnx(stem)
            net.export_ncnn(stem)
            protos.append(stem.read_bytes())
            pairs.append([stem.with_suffix(end).read_bytes() for end in (".param", ".bin")])
        for _ in range(FUZZ_ROUNDS):
            stem.write_bytes(mutated_onnx(rng, rng.choice(protos), sorted(importer.RULES)))
            param, weights = pair = rng.choice([pairs[0], *pairs])
            stem.with_suffix(".param").write_bytes(mutated_param(rng, param, sorted(ncnn_importer.RULES)))
            stem.with_suffix(".bin").write_bytes(weights)
            outcomes += (
                try_loading(tn.load_onnx, stem),
                try_loading(tn.load_ncnn, stem, input_shape=(4, 9, 8) if pair is pairs[0] else None),
            )
    assert 0.1 < np.mean(outcomes) < 0.9
