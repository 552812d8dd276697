"""MNIST, and data sets in its format. mnist_sample.md has the credit and licence."""

from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike

from tinynet._util.paths import PathLike
from tinynet.datasets.common import Split, empty_images, existing_folder, store_pixels
from tinynet.datasets.downloads import download
from tinynet.datasets.idx import read_split

_SAMPLE_TRAINING, _SAMPLE_TEST = 10_000, 2_000  # the digits in mnist_sample.npz, in this order
URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
SHA256 = {
    "train-images-idx3-ubyte.gz": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte.gz": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte.gz": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte.gz": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


def mnist_sample(*, dtype: DTypeLike = "float32") -> tuple[Split, Split]:
    """The 10,000 training and 2,000 test digits that ship with the package, as `(x, labels), (x_test, labels_test)`.

    Images are in 0..1 or, with `dtype="uint8"`, in 0..255.
    """
    images = empty_images((_SAMPLE_TRAINING + _SAMPLE_TEST, 1, 28, 28), dtype)
    with np.load(Path(__file__).with_name("mnist_sample.npz")) as archive:
        store_pixels(images, archive["images"])
        labels = archive["labels"].astype(np.int64)
    train, test = slice(_SAMPLE_TRAINING), slice(_SAMPLE_TRAINING, None)
    return (images[train], labels[train]), (images[test], labels[test])


def mnist(folder: PathLike | None = None, *, dtype: DTypeLike = "float32") -> tuple[Split, Split]:
    """All of MNIST, as `(x, labels), (x_test, labels_test)`.

    `folder` holds the four IDX files, gzipped or not; Fashion-MNIST and KMNIST have the same form.
    Without it, MNIST is downloaded once into the user's cache, or into the folder that TINYNET_DATA_DIR names.
    Images are in 0..1 or, with `dtype="uint8"`, in 0..255.
    """
    root = _downloaded() if folder is None else existing_folder(folder)
    paths = [_find(root, name.removesuffix(".gz")) for name in SHA256]
    train, test = read_split(paths[0], paths[1], dtype), read_split(paths[2], paths[3], dtype)
    if train[0].shape[1:] != test[0].shape[1:]:
        raise ValueError(f"{root} has training images of {train[0].shape[2:]}, but test images of {test[0].shape[2:]}")
    return train, test


def _downloaded() -> Path:
    try:
        return download(URL, SHA256, "mnist")
    except OSError as error:
        advice = "Pass a folder that has the files to mnist(), or use mnist_sample(), which needs no network."
        raise OSError(f"{error}\n{advice}") from error


def _find(root: Path, name: str) -> Path:
    """Find one IDX file under any of the names and subfolders that downloads and unpackers give it."""
    spellings = [stem + suffix for suffix in ("", ".gz") for stem in (name, name.replace("-idx", ".idx"))]
    # torchvision keeps the files in raw/, and some unpackers put each into a folder of its own name.
    for inner in ("", "raw", "MNIST/raw", *spellings):
        for spelling in spellings:
            if (path := root / inner / spelling).is_file():
                return path
    raise FileNotFoundError(f"{root} has none of {', '.join(spellings)}; mnist() without a folder downloads the files")
