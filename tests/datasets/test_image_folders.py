"""Reading folders of images, with a subfolder for each class."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

from tests.helpers.links import link
from tinynet.datasets import image_folder, image_paths


def write_image(path, level=0, size=(4, 4), mode="L"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).convert(mode).save(path)


def test_a_link_to_an_enclosing_folder_is_not_followed(tmp_path):
    write_image(tmp_path / "dog" / "a.png", 30)
    link(tmp_path / "dog" / "loop", tmp_path)
    assert image_paths(tmp_path) == [tmp_path / "dog" / "a.png"]


def test_a_messy_folder(tmp_path):
    write_image(tmp_path / "dog" / "b.JPG", 40, (30, 20), "RGB")
    write_image(tmp_path / "dog" / "a.png", 30, (3, 9), "P")
    write_image(tmp_path / "cat" / "more" / "c.png", 20, mode="RGBA")
    Image.fromarray(np.full((5, 5), 10 * 257, np.uint16)).save(tmp_path / "cat" / "deep.PNG")
    (tmp_path / "cow").mkdir()
    for stray in ("notes.txt", "cat/Thumbs.db", "cat/._deep.PNG", "__MACOSX/a.png", ".ipynb_checkpoints/a.png"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("stray")
    images, labels, classes = image_folder(tmp_path, size=(6, 8))
    assert (labels.tolist(), classes) == ([0, 0, 2, 2], ["cat", "cow", "dog"])
    assert [path.name for path in image_paths(tmp_path)] == ["deep.PNG", "c.png", "a.png", "b.JPG"]
    expected = np.broadcast_to(np.array([10, 20, 30, 40]).reshape(4, 1, 1, 1) / 255, (4, 3, 6, 8))
    np.testing.assert_allclose(images, expected, atol=1e-6)
    assert image_folder(tmp_path, size=2, classes=["dog", "ant", "cat"]).labels.tolist() == [2, 2, 0, 0]
    with pytest.raises(ValueError, match=r"each of \['cat', 'dog'\]"):
        image_folder(tmp_path, size=2, classes=["dog"])


@pytest.mark.parametrize("side", [4, 128])  # read in turn, and by threads
def test_a_flat_folder_keeps_its_order_and_names_bad_files(tmp_path, side):
    for level in range(20):
        write_image(tmp_path / f"{level:02}.bmp", level, (side, side))
    images, labels, classes = image_folder(tmp_path, channels=1)
    assert (images.shape, labels.tolist(), classes) == ((20, 1, side, side), [0] * 20, [tmp_path.name])
    np.testing.assert_allclose(images.mean((1, 2, 3)) * 255, range(20), atol=1e-3)
    write_image(tmp_path / "17.bmp", size=(5, 4))
    with pytest.raises(ValueError, match=r"17.bmp has the size \(4, 5\).*pass size"):
        image_folder(tmp_path)
    (tmp_path / "17.bmp").write_text("damaged")
    with pytest.raises(ValueError, match=r"17\.bmp is damaged"):
        image_folder(tmp_path)


def test_images_outside_the_classes(tmp_path):
    with pytest.raises(FileNotFoundError, match="no images"):
        image_folder(tmp_path)
    write_image(tmp_path / "preview.png")
    write_image(tmp_path / "cat" / "a.png")
    with pytest.raises(ValueError, match="1 images of its own"):
        image_folder(tmp_path)
    write_image(tmp_path / "cat" / "b.png")
    with pytest.warns(UserWarning, match="left out 1"):
        assert len(image_folder(tmp_path).images) == 2


def make_class_folders(root, *classes):
    for name in classes:
        (root / name).mkdir(parents=True)
        Image.new("L", (1, 1)).save(root / name / "a.png")
    return root


def test_images_are_found_whatever_their_suffix(tmp_path):
    files = {"a": "PNG", "b.jpe": "JPEG", "c.jpg_large": "JPEG", "d.pnm": "PPM", "e.tga": "TGA", "f.pcx": "PCX"}
    files |= {"g.dat": "TGA", "h.dib": "DIB", "i.sgi": "SGI", "j.apng": "PNG", "k.png": "BMP"}
    for name, kind in (files | {"thumbnail.nef": "TIFF"}).items():
        Image.new("RGB", (4, 4), "#808080").save(tmp_path / name, kind)
    for name, text in {"notes": "BMW, P1", "labels.csv": "P1 x,2\n", "empty": "", "weights.h5": "\x89HDF"}.items():
        (tmp_path / name).write_text(text, "utf-8")
    assert [path.name for path in image_paths(tmp_path)] == list(files)
    assert_allclose(image_folder(tmp_path).images, 128 / 255)
    (tmp_path / "z.tga").write_text("damaged")
    with pytest.raises(ValueError, match=r"z\.tga is damaged"):
        image_folder(tmp_path)


@pytest.mark.parametrize(
    ("training", "test"),
    [
        ("train", "test"),
        ("Training", "Validation"),
        ("train2017", "val2017"),
        ("petsTrainSet", "petsTestSet"),
        ("train/images", "test/images"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train", "monday"),
        ("photos", "test"),
    ],
)
def test_a_test_folder_is_numbered_as_its_training_folder(tmp_path, monkeypatch, training, test):
    make_class_folders(tmp_path / training, "ant", "bee", "cat")
    monkeypatch.chdir(make_class_folders(tmp_path / test, "ant", "cat"))
    _, labels, classes = image_folder(".")
    assert (labels.tolist(), classes) == ([0, 2], ["ant", "bee", "cat"])
    assert image_folder(".", classes=["cat", "ant"]).labels.tolist() == [1, 0]
    assert image_folder(tmp_path / training).labels.tolist() == [0, 1, 2]


def test_test_folders_that_fit_no_training_folder(tmp_path):
    make_class_folders(tmp_path / "train", "bee", "cat")
    assert image_folder(make_class_folders(tmp_path / "val", "dog", "eel")).classes == ["dog", "eel"]
    with pytest.raises(ValueError, match=r"\['ant'\], which .*train lacks.*classes="):
        image_folder(make_class_folders(tmp_path / "test", "ant", "cat"))
    make_class_folders(tmp_path / "training", "ant", "cat")
    with pytest.raises(ValueError, match="classes differ"):
        image_folder(tmp_path / "test")
