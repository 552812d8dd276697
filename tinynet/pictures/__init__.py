"""Arrays to pictures and back. Pillow is imported only when one of these is called."""

from tinynet.pictures.images import image_grid, to_image
from tinynet.pictures.read import read_image, read_mask
from tinynet.pictures.weights import weight_image

__all__ = ["image_grid", "read_image", "read_mask", "to_image", "weight_image"]
