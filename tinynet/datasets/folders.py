"""Folders of image files."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tinynet._util.paths import PathLike
from tinynet.datasets.common import BLOCK, Images, Labels, existing_folder
from tinynet.datasets.splits import training_folders
from tinynet.pictures.formats import holds_image, image_suffixes
from tinynet.pictures.reading import Size, read_image

THREADED_BYTES = 8192  # smaller files spend their time in Python, where threads only contend


class ImageFolder(NamedTuple):
    images: Images
    labels: Labels
    classes: list[str]
    """The name of each label."""


def image_paths(folder: PathLike) -> list[Path]:
    """The image files in and below a folder, sorted by name, whatever their suffixes, but without hidden ones."""
    return list(_walk(existing_folder(folder), (), image_suffixes()))


def image_folder(
    folder: PathLike, *, size: Size | None = None, channels: int = 3, classes: Sequence[str] | None = None
) -> ImageFolder:
    """Read a folder of images as `images, labels, classes`, in the order of `image_paths`.

    Each subfolder is a class, numbered in sorted order, or in the order of `classes`, which must name all that hold
    images. Without `classes`, a test folder is numbered as the training folder beside it. A folder with no images in
    subfolders is one class. `size` and `channels` are as in `read_image`; without `size`, all images must have the
    same size.
    """
    root = existing_folder(folder)
    paths, labels, names = _labelled(root, classes)
    first = read_image(paths[0], size=size, channels=channels)
    images = np.empty((len(paths), *first.shape), np.float32)
    images[0] = first

    def load(indices: range) -> None:
        for index in indices:
            image = read_image(paths[index], size=size, channels=len(first))
            if image.shape != first.shape:
                raise ValueError(
                    f"{paths[index]} has the size {image.shape[1:]}, but {paths[0]} has {first.shape[1:]}; "
                    "pass size=(height, width) to scale all images alike"
                )
            images[index] = image

    rest, file_bytes = range(1, len(paths)), paths[0].stat().st_size
    if file_bytes < THREADED_BYTES:
        load(rest)
    else:
        from concurrent.futures import ThreadPoolExecutor

        step = max(1, min(8, BLOCK // file_bytes))  # short tasks, so that an error or Ctrl-C ends the rest quickly
        with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
            list(pool.map(load, (rest[start : start + step] for start in range(0, len(rest), step))))
    return ImageFolder(images, labels, names)


def _labelled(root: Path, classes: Sequence[str] | None) -> tuple[list[Path], Labels, list[str]]:
    paths, depth = image_paths(root), len(root.parts)
    if not paths:
        raise FileNotFoundError(f"{root} holds no images")
    if nested := [path for path in paths if len(path.parts) > depth + 1]:
        if loose := len(paths) - len(nested):
            if loose >= len(nested):  # too many to be strays, such as a preview beside the classes
                raise ValueError(
                    f"{root} has {loose} images of its own and {len(nested)} in subfolders; "
                    "put every image into a class's subfolder, or none"
                )
            warnings.warn(f"left out {loose} images in {root} that are in no class's subfolder", stacklevel=3)
        paths, owners = nested, [path.parts[depth] for path in nested]
        found = _class_names(root)
        if classes is None:
            found = _training_classes(root, set(owners)) or found
    else:
        found = [root.resolve().name]
        owners = found * len(paths)
    names = found if classes is None else list(classes)
    numbers = {name: number for number, name in enumerate(names)}
    if len(numbers) < len(names) or not numbers.keys() >= set(owners):
        raise ValueError(f"classes must name each of {sorted(set(owners))} once, but is {classes!r}")
    return paths, np.array([numbers[owner] for owner in owners], np.int64), names


def _class_names(folder: Path) -> list[str]:
    return [entry.name for entry in _visible(folder) if entry.is_dir()]  # an empty class still takes its number


def _training_classes(root: Path, present: set[str]) -> list[str] | None:
    """The classes of the training set that `root` is held out from, so that one which it lacks shifts no labels."""
    readable = (path for path in training_folders(Path(os.path.abspath(root))) if os.access(path, os.R_OK))
    related = {path: names for path in readable if present.intersection(names := _class_names(path))}
    if not related:
        return None
    (first, names), *others = related.items()
    advice = "so its labels are ambiguous; pass classes= with the names in the order that the model was trained on"
    for other, other_names in others:
        if other_names != names:
            raise ValueError(f"{root} lies beside {first} and {other}, whose classes differ, {advice}")
    if unknown := sorted(present.difference(names)):
        raise ValueError(f"{root} has the classes {unknown}, which {first} lacks, {advice}")
    return names


def _visible(folder: Path) -> list[os.DirEntry[str]]:
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(shown, key=lambda entry: entry.name)


def _walk(folder: Path, above: tuple[Path, ...], suffixes: frozenset[str]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:  # a link back to an enclosing folder
        return
    for entry in _visible(folder):
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*above, real), suffixes)
        elif os.path.splitext(entry.name)[1].lower() in suffixes:
            if not entry.is_file():
                raise OSError(f"{entry.path} is a broken link or not a regular file")
            yield folder / entry.name
        elif entry.is_file() and holds_image(entry.path):
            yield folder / entry.name
