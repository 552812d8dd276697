"""Reading MNIST and CIFAR-10: common layouts, damaged files, and downloading from a local server."""

import gzip
import hashlib
import struct
import sys
import threading
import tracemalloc
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest

from tinynet.datasets import cifar, cifar10, mnist, mnist_files, mnist_sample

RNG = np.random.default_rng(0)
ARRAYS = {
    "train-images-idx3-ubyte": RNG.integers(0, 256, (7, 4, 5), np.uint8),
    "train-labels-idx1-ubyte": RNG.integers(0, 10, 7, np.uint8),
    "t10k-images-idx3-ubyte": RNG.integers(0, 256, (3, 4, 5), np.uint8),
    "t10k-labels-idx1-ubyte": RNG.integers(0, 10, 3, np.uint8),
}
IMAGES, LABELS, TEST_IMAGES, _ = ARRAYS


def header(*shape):
    return struct.pack(f">4B{len(shape)}I", 0, 0, 8, len(shape), *shape)


def idx(array):
    return header(*array.shape) + array.tobytes()


def write_mnist(folder, rename=str, pack=bytes):
    for name, array in ARRAYS.items():
        path = folder / rename(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pack(idx(array)))


def assert_intact(splits):
    for result, array in zip((*splits[0], *splits[1]), ARRAYS.values(), strict=True):
        expected = array.astype(np.int64) if array.ndim == 1 else array[:, None].astype(np.float32) / 255
        np.testing.assert_array_equal(result, expected, strict=True)


@pytest.fixture
def peak_bytes():
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()


def test_sample_holds_real_digits():
    (x, labels), (x_test, labels_test) = mnist_sample()
    assert (x.shape, x_test.shape, x.dtype) == ((10_000, 1, 28, 28), (2000, 1, 28, 28), np.float32)
    assert (x.min(), x.max(), labels[:5].tolist()) == (0, 1, [5, 0, 4, 1, 9])
    means = np.stack([x[labels == digit].mean(0).ravel() for digit in range(10)])
    nearest = np.argmax(x_test.reshape(2000, -1) @ means.T - (means**2).sum(1) / 2, axis=1)
    assert np.mean(nearest == labels_test) > 0.78


@pytest.mark.parametrize(
    ("rename", "pack"),
    [
        (str, bytes),
        ("{}.gz".format, gzip.compress),
        ("{}.gz".format, bytes),
        (str, gzip.compress),
        (lambda name: name.replace("-idx", ".idx"), bytes),
        (lambda name: f"{name}/{name.replace('-idx', '.idx')}", bytes),
        ("MNIST/raw/{}".format, bytes),
    ],
)
def test_idx_files_are_found_under_common_names_and_compression(tmp_path, rename, pack):
    write_mnist(tmp_path, rename, pack)
    assert_intact(mnist(tmp_path))


def test_reading_needs_little_beyond_the_result(tmp_path, peak_bytes):
    write_mnist(tmp_path)
    count = 600_000
    (tmp_path / IMAGES).write_bytes(gzip.compress(header(count, 4, 5) + bytes(range(20)) * count, 1))
    (tmp_path / LABELS).write_bytes(header(count) + bytes(count))
    tracemalloc.reset_peak()
    (x, labels), _ = mnist(tmp_path)
    assert peak_bytes() < x.nbytes + labels.nbytes + 6e6
    assert (x.reshape(count, 20) == np.arange(20, dtype=np.float32) / 255).all()


@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        (IMAGES, lambda good: b"", "not an IDX file"),
        (IMAGES, lambda good: b"<html>Forbidden", "not an IDX file of images.*<htm"),
        (IMAGES, lambda good: idx(ARRAYS[LABELS]), "not an IDX file of images"),
        (IMAGES, lambda good: good[:9], "truncated inside its header"),
        (IMAGES, lambda good: good[:-1], "truncated: it claims 140 values, but has 139"),
        (IMAGES, lambda good: good + b"\0", "holds more than"),
        (IMAGES, lambda good: gzip.compress(good)[:-3], "truncated or corrupt gzip"),
        (IMAGES, lambda good: gzip.compress(good)[:-8] + bytes(8), "CRC"),
        (IMAGES, lambda good: gzip.compress(gzip.compress(good)), "gzipped twice"),
        (IMAGES, lambda good: header(7, 0, 5), "empty"),
        (IMAGES, lambda good: header(7, 2**32 - 1, 2**32 - 1), "over the limit"),
        (IMAGES, lambda good: header(7, 10_000, 10_000), "truncated"),
        (IMAGES, lambda good: gzip.compress(good) + gzip.compress(bytes(10**6)) * 700, "holds more than"),
        (IMAGES, lambda good: gzip.compress(header(7, 10**4, 10**4)) + gzip.compress(bytes(10**6)) * 700, "expands"),
        (LABELS, lambda good: header(6) + bytes(6), "7 images, but .* 6 labels"),
        (LABELS, lambda good: good[:-1] + b"\x0a", "sample 6 the label 10"),
        (TEST_IMAGES, lambda good: header(3, 5, 4) + bytes(60), r"test images of \(5, 4\)"),
    ],
)
def test_bad_idx_files_are_refused_cheaply(tmp_path, peak_bytes, name, make, message):
    write_mnist(tmp_path)
    (tmp_path / name).write_bytes(make(idx(ARRAYS[name])))
    with pytest.raises(ValueError, match=message):
        mnist(tmp_path)
    assert peak_bytes() < 5e6


def mutations(data, count, reach):
    """Copies of the data, cut short or with a few of the first `reach` bytes changed."""
    rng = np.random.default_rng(0)
    for _ in range(count):
        changed = np.frombuffer(data, np.uint8).copy()
        changed[rng.choice(min(reach, len(data)), rng.integers(1, 4), replace=False)] ^= rng.integers(1, 256, 1, "B")
        yield data[: rng.integers(len(data))] if rng.random() < 0.3 else changed.tobytes()


@pytest.mark.parametrize("name", [IMAGES, LABELS])
@pytest.mark.parametrize("zipped", [False, True])
def test_fuzzed_idx_files_are_refused_or_read_right(tmp_path, name, zipped):
    write_mnist(tmp_path)
    data = idx(ARRAYS[name])
    # Only gzip can notice changed values, so plain files are damaged in the header alone.
    cases = mutations(gzip.compress(data, mtime=0), 200, 999) if zipped else mutations(data, 200, 8)
    errors = []
    for case in cases:
        (tmp_path / name).write_bytes(case)
        try:
            assert_intact(mnist(tmp_path))
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 150
    assert all(name in error for error in errors)


@pytest.mark.parametrize(("read", "first"), [(mnist, IMAGES), (cifar10, "data_batch_1.bin")])
def test_missing_files_are_named(tmp_path, read, first):
    with pytest.raises(FileNotFoundError, match=first):
        read(tmp_path)
    with pytest.raises(FileNotFoundError, match="no folder"):
        read(tmp_path / "data.tar.gz")
    (tmp_path / "data.tar.gz").touch()
    with pytest.raises(NotADirectoryError, match="unpacking"):
        read(tmp_path / "data.tar.gz")


@pytest.fixture
def mnist_site(tmp_path, monkeypatch):
    """The folder behind a local server that stands in for MNIST's site."""
    site = tmp_path / "site"
    write_mnist(site, "{}.gz".format, gzip.compress)
    sums = {name: hashlib.sha256((site / name).read_bytes()).hexdigest() for name in mnist_files.SHA256}
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=site)) as server:
        monkeypatch.setenv("TINYNET_DATA_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(mnist_files, "URL", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setattr(mnist_files, "SHA256", sums)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield site
        server.shutdown()


def test_download_happens_once_and_repairs_the_cache(mnist_site, tmp_path):
    assert_intact(mnist())
    (mnist_site / f"{IMAGES}.gz").unlink()
    (tmp_path / "cache" / "mnist" / f"{LABELS}.gz").write_bytes(b"damaged")
    assert_intact(mnist())


@pytest.mark.skipif(sys.platform != "linux", reason="moves the user's cache as Linux does")
def test_earlier_downloads_are_found_in_the_users_cache(mnist_site, tmp_path, monkeypatch):
    monkeypatch.setenv("TINYNET_DATA_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (tmp_path / "tinynet").mkdir()
    mnist_site.rename(tmp_path / "tinynet" / "mnist")  # which leaves the server nothing to serve
    assert_intact(mnist())


def test_failed_downloads_keep_nothing(mnist_site, tmp_path, monkeypatch):
    (mnist_site / f"{IMAGES}.gz").write_bytes(gzip.compress(idx(ARRAYS[IMAGES][::-1])))
    with pytest.raises(OSError, match=r"SHA-256 .* does not match"):
        mnist()
    monkeypatch.setattr(mnist_files, "URL", f"{mnist_files.URL}missing/")
    with pytest.raises(OSError, match=r"404(.|\n)*mnist_sample"):
        mnist()
    assert not list((tmp_path / "cache" / "mnist").iterdir())


@pytest.fixture
def records(tmp_path):
    """Six small CIFAR-10 batches in tmp_path, as (batch, record, byte)."""
    batches = np.random.default_rng(1).integers(0, 256, (6, 2, 3073), np.uint8)
    batches[..., 0] %= 10
    (tmp_path / "cifar-10-batches-bin").mkdir()
    for name, batch in zip(cifar.FILE_NAMES, batches, strict=True):
        batch.tofile(tmp_path / "cifar-10-batches-bin" / name)
    return batches


@pytest.mark.parametrize("inner", ["", "cifar-10-batches-bin"])
def test_cifar(tmp_path, records, inner):
    (x, labels), (x_test, labels_test) = cifar10(tmp_path / inner)
    assert (x.shape, x.dtype, x_test.shape) == ((10, 3, 32, 32), np.float32, (2, 3, 32, 32))
    assert [*labels, *labels_test] == records[..., 0].ravel().tolist()
    np.testing.assert_allclose(np.concatenate([x, x_test]).reshape(6, 2, -1), records[..., 1:] / 255, rtol=1e-6)


def test_bad_cifar_files_are_refused_cheaply(tmp_path, records, peak_bytes):
    path = tmp_path / "cifar-10-batches-bin" / "data_batch_3.bin"
    good = records[2].tobytes()
    rng = np.random.default_rng(0)
    cases = [(b"", "truncated"), (good[:3073], "has 1 records"), (good + b"\0", "not a CIFAR-10 batch")]
    cases += [(good[:length], "truncated") for length in rng.integers(1, 3073, 20)]
    cases += [(good[:3073] + bytes([label]) + good[3074:], "sample 1 the label") for label in rng.integers(10, 256, 20)]
    for data, message in cases:
        path.write_bytes(data)
        with pytest.raises(ValueError, match=f"{path.name}.*{message}"):
            cifar10(tmp_path)
    with path.open("wb") as file:
        file.truncate(3073 * 400_000)  # sparse
    with pytest.raises(ValueError, match="over the limit"):
        cifar10(tmp_path)
    assert peak_bytes() < 5e6


def test_images_stay_uint8_on_request(tmp_path, records):
    write_mnist(tmp_path)
    for read in (partial(mnist, tmp_path), partial(cifar10, tmp_path), mnist_sample):
        for (pixels, _), (images, _) in zip(read(dtype="uint8"), read(), strict=True):
            assert pixels.dtype == np.uint8
            np.testing.assert_array_equal(pixels / np.float32(255), images)
        with pytest.raises(ValueError, match="dtype must be"):
            read(dtype="int8")
