"""Cases of the augmentation layers. Their draws differ from PyTorch's, so tests/ops/test_warp.py has their oracle."""

import tinynet as tn
from tests.helpers.cases.builders import parallel_case, sequential_case

AUGMENTATION = [
    parallel_case(
        "augment-geometry",
        (2, 5, 9),
        19,
        tn.RandomFlip("both"),
        tn.RandomCrop((4, 6), 2, fill=0.5),
        tn.RandomAffine(40, shift=0.2, scale=0.3, shear=10, fill=-1),
        has_twin=False,
    ),
    sequential_case(
        "augment-values",
        (2, 3, 7),
        35,
        tn.RandomBrightness(0.3),
        tn.RandomContrast(0.4),
        tn.Mixup(1.0),
        tn.GaussianNoise(0.1),
        tn.RandomErasing(),
        has_twin=False,
    ),
]
