"""All of `BUILT_IN`, for code that finds layers by name. `import tinynet` leaves out these families."""

from tinynet.layers import (  # noqa: F401
    attention,
    augmentation,
    deconvolution,
    embedding,
    geometric_augmentation,
    pooling,
    recurrent,
    upsampling,
)
from tinynet.layers.base import BUILT_IN

__all__ = ["BUILT_IN"]
