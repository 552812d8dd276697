"""Data sets as NumPy arrays: images are float32 in 0..1 and channels-first, labels are int64."""

from tinynet.datasets.cifar import cifar10
from tinynet.datasets.corruption import corrupt
from tinynet.datasets.image_folders import ImageFolder, image_folder, image_paths
from tinynet.datasets.mnist_files import mnist, mnist_sample

__all__ = ["ImageFolder", "cifar10", "corrupt", "image_folder", "image_paths", "mnist", "mnist_sample"]

ImageFolder.__module__ = __name__  # Pickles then name no internal module, and so outlast its moving.
