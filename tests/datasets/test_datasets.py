"""Image folders and corruption."""

import numpy as np
import pytest
from PIL import Image

from tinynet.datasets import corrupt, image_folder, image_paths


def paint(path, level=0, size=(4, 4), mode="L"):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("L", size, level).convert(mode).save(path)


def test_a_messy_folder(tmp_path):
    paint(tmp_path / "dog" / "b.JPG", 40, (30, 20), "RGB")
    paint(tmp_path / "dog" / "a.png", 30, (3, 9), "P")
    paint(tmp_path / "cat" / "more" / "c.png", 20, mode="RGBA")
    Image.fromarray(np.full((5, 5), 10 * 257, np.uint16)).save(tmp_path / "cat" / "deep.PNG")
    (tmp_path / "cow").mkdir()
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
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
        paint(tmp_path / f"{level:02}.bmp", level, (side, side))
    images, labels, classes = image_folder(tmp_path, channels=1)
    assert (images.shape, labels.tolist(), classes) == ((20, 1, side, side), [0] * 20, [tmp_path.name])
    np.testing.assert_allclose(images.mean((1, 2, 3)) * 255, range(20), atol=1e-3)
    paint(tmp_path / "17.bmp", size=(5, 4))
    with pytest.raises(ValueError, match=r"17.bmp has the size \(4, 5\).*pass size"):
        image_folder(tmp_path)
    (tmp_path / "17.bmp").write_text("damaged")
    with pytest.raises(ValueError, match=r"17\.bmp is damaged"):
        image_folder(tmp_path)


def test_images_outside_the_classes(tmp_path):
    with pytest.raises(FileNotFoundError, match="no images"):
        image_folder(tmp_path)
    paint(tmp_path / "preview.png")
    paint(tmp_path / "cat" / "a.png")
    with pytest.raises(ValueError, match="1 images of its own"):
        image_folder(tmp_path)
    paint(tmp_path / "cat" / "b.png")
    with pytest.warns(UserWarning, match="left out 1"):
        assert len(image_folder(tmp_path).images) == 2


def test_corrupt_replaces_a_share_and_leaves_the_original():
    x = np.ones((1100, 1000), np.float32).T
    result = corrupt(x, 0.1, value=-1, seed=0)
    assert (x == 1).all()
    assert np.unique(result).tolist() == [-1, 1]
    assert [np.mean(part == -1) for part in (result[:40], result[-40:])] == pytest.approx([0.1, 0.1], abs=0.005)
    assert not corrupt([1, 2], 1).any()


def test_corrupt_adds_seeded_noise():
    x = np.full(100_000, 2)
    result = corrupt(x, noise=0.3, seed=1)
    assert (result.mean(), result.std()) == pytest.approx((2, 0.3), abs=0.005)
    np.testing.assert_array_equal(result, corrupt(x, noise=0.3, seed=1))
    assert not np.array_equal(corrupt(x, 0.5), corrupt(x, 0.5))


@pytest.mark.parametrize("options", [{"rate": 10}, {"rate": np.nan}, {"noise": -1}, {"value": np.inf}])
def test_corrupt_refuses(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        corrupt([1.0], **options)
