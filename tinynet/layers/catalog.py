"""`BUILT_IN` with every built-in layer in it, for code that finds layers by name.

A layer is registered when its module is imported, and `import tinynet` leaves out these modules to stay quick.
"""

from tinynet.layers import (  # noqa: F401
    attention,
    augmentation,
    convolution,
    deconvolution,
    elementwise,
    embedding,
    geometric_augmentation,
    normalization,
    pooling,
    recurrent,
    shaping,
    upsampling,
)
from tinynet.layers.base import BUILT_IN
from tinynet.ops import cross_entropy  # noqa: F401  # the one op that no family imports

__all__ = ["BUILT_IN"]
