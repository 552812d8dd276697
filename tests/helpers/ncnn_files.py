"""Small ncnn models written by hand, and the files that pnnx wrote."""

from tests.helpers.paths import DATA
from tests.helpers.runtimes import samples

PNNX = DATA / "pnnx"
IMAGE_SHAPE = (4, 7, 8)


def write_ncnn(folder, lines, *counts):
    """Write a model with the input blob x and the layers in `lines`, separated by "; ", and return its stem.

    In the .bin file, each count becomes that many random weights, and None becomes the tag of float32.
    """
    rows = ["Input x 0 1 x", *lines.split("; ")]
    blobs = sum(int(row.split()[3]) for row in rows)
    (folder / "m.param").write_text("\n".join(["7767517", f"{len(rows)} {blobs}", *rows, ""]))
    (folder / "m.bin").write_bytes(b"".join(bytes(4) if n is None else samples(n, seed=n).tobytes() for n in counts))
    return folder / "m"
