"""The table of cases that every back end must pass. ../twins.py has each layer's counterpart in PyTorch.

`python -m benchmarks.cases` times the same cases. The large ones use only smooth activations: among very many
values, one would round to the other side of a kink such as ReLU's, and get a different gradient.
"""

from tests.helpers.cases.augmentation import AUGMENTATION
from tests.helpers.cases.formulas import OPS
from tests.helpers.cases.layers import LAYERS, NETWORKS, VOLUMES
from tests.helpers.cases.linear import CONVOLUTIONS
from tests.helpers.cases.sequences import RECURRENT, SEQUENCES

CASES = [*CONVOLUTIONS, *LAYERS, *RECURRENT, *OPS, *VOLUMES, *NETWORKS, *SEQUENCES, *AUGMENTATION]
