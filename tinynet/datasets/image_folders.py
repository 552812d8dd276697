"""Reading a folder of image files, with a subfolder for each class."""

import os
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tinynet._util.paths import PathLike
from tinynet.datasets.common import BLOCK_VALUES, Images, Labels, existing_folder
from tinynet.datasets.split_folders import training_folders
from tinynet.pictures.file_formats import holds_image, image_suffixes
from tinynet.pictures.read import ImageSize, read_image

MIN_BYTES_FOR_THREADS = 8192  # Decoding smaller files is mostly Python code, where threads only contend.
_MAX_THREADS = 8
_MAX_FILES_PER_TASK = 8


class ImageFolder(NamedTuple):
    """The images of a folder, their labels, and the class names."""

    images: Images
    labels: Labels
    classes: list[str]
    """The name of each label."""


def image_paths(folder: PathLike) -> list[Path]:
    """The image files in and below a folder, sorted by name, whatever their suffixes, but without hidden ones."""
    return list(_walk(existing_folder(folder), (), image_suffixes()))


def image_folder(
    folder: PathLike, *, size: ImageSize | None = None, channels: int = 3, classes: Sequence[str] | None = None
) -> ImageFolder:
    """Read a folder of images as `images, labels, classes`, in the order of `image_paths`.

    Each subfolder is a class, numbered in sorted order, or in the order of `classes`, which must name all that hold
    images. Without `classes`, a test folder is numbered as the training folder beside it. A folder with no images in
    subfolders is one class. `size` and `channels` are as in `read_image`; without `size`, all images must have the
    same size.
    """
    root = existing_folder(folder)
    paths, labels, names = _label_paths(root, classes)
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
    if file_bytes < MIN_BYTES_FOR_THREADS:
        load(rest)
    else:
        from concurrent.futures import ThreadPoolExecutor

        # Tasks are short, so that an error or Ctrl-C cancels the rest quickly.
        step = max(1, min(_MAX_FILES_PER_TASK, BLOCK_VALUES // file_bytes))
        with ThreadPoolExecutor(min(_MAX_THREADS, os.cpu_count() or 1)) as pool:
            list(pool.map(load, (rest[start : start + step] for start in range(0, len(rest), step))))
    return ImageFolder(images, labels, names)


def _label_paths(root: Path, classes: Sequence[str] | None) -> tuple[list[Path], Labels, list[str]]:
    """Return the image files, their labels and the class names."""
    paths, depth = image_paths(root), len(root.parts)
    if not paths:
        raise FileNotFoundError(f"{root} holds no images")
    if nested := [path for path in paths if len(path.parts) > depth + 1]:
        if stray_count := len(paths) - len(nested):
            if stray_count >= len(nested):  # A few may be previews and the like, but these are too many.
                raise ValueError(
                    f"{root} has {stray_count} images of its own and {len(nested)} in subfolders; "
                    "put every image into a class's subfolder, or none"
                )
            warnings.warn(f"left out {stray_count} images in {root} that are in no class's subfolder", stacklevel=3)
        paths, class_of_path = nested, [path.parts[depth] for path in nested]
        found = _class_names(root)
        if classes is None:
            found = _training_classes(root, set(class_of_path)) or found
    else:
        found = [root.resolve().name]
        class_of_path = found * len(paths)
    names = found if classes is None else list(classes)
    numbers = {name: number for number, name in enumerate(names)}
    if len(numbers) < len(names) or not numbers.keys() >= set(class_of_path):
        raise ValueError(f"classes must name each of {sorted(set(class_of_path))} once, but is {classes!r}")
    return paths, np.array([numbers[owner] for owner in class_of_path], np.int64), names


def _class_names(folder: Path) -> list[str]:
    return [entry.name for entry in _visible_entries(folder) if entry.is_dir()]  # An empty class keeps its number.


def _training_classes(root: Path, present: set[str]) -> list[str] | None:
    """Return the classes of the training set that `root` is held out from, or None if there is none.

    Numbering by those keeps the labels right when `root` lacks a class.
    """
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


def _visible_entries(folder: Path) -> list[os.DirEntry[str]]:
    """List a folder in sorted order, without hidden files or those that macOS and Synology add."""
    with os.scandir(folder) as entries:
        shown = [entry for entry in entries if not entry.name.startswith((".", "__MACOSX", "@eaDir"))]
    return sorted(shown, key=lambda entry: entry.name)


def _walk(folder: Path, ancestors: tuple[Path, ...], suffixes: frozenset[str]) -> Iterator[Path]:
    """Yield the image files in and below `folder`, following symbolic links but not cycles."""
    real = folder.resolve()
    if real in ancestors:  # A symbolic link leads back to an enclosing folder.
        return
    for entry in _visible_entries(folder):
        if entry.is_dir():
            yield from _walk(folder / entry.name, (*ancestors, real), suffixes)
        elif os.path.splitext(entry.name)[1].lower() in suffixes:
            if not entry.is_file():
                raise OSError(f"{entry.path} is a broken link or not a regular file")
            yield folder / entry.name
        elif entry.is_file() and holds_image(entry.path):
            yield folder / entry.name
