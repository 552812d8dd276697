"""The plans of the benchmark workloads on a described GPU.

Any tile or grouping gives right results, so only these tests notice when the compiler starts to choose slow ones. After
a deliberate change, measure it on a GPU, run this file with --update-snapshots, and commit the files in snapshots/.
"""

import pytest

from benchmarks.workloads import SEQUENCES, WORKLOADS
from tests.backends.vulkan.plans import H200, training_plan
from tests.helpers.snapshots import Snapshots
from tinynet.backends.vulkan.machine import PlanOptions

SMALL = ["autoencoder", "denoiser", "lenet", "mlp", "mobile", "signal", "generator"]
MEDIUM = ["cifar", "restorer", "decoder", "radiance", "wide"]


@pytest.mark.parametrize("name", [*SMALL, *MEDIUM, "char-gru", "sensor-lstm"])
def test_the_plan_is_unchanged(name, snapshot):
    precision = "mixed" if name in MEDIUM else "float32"
    snapshot(f"{name}-{precision}", str(training_plan((WORKLOADS | SEQUENCES)[name], H200, precision)))


def test_forcing_slow_tiles_fails_the_snapshot(snapshot):
    plan = training_plan(WORKLOADS["wide"], H200, "mixed", PlanOptions(choose_tile=lambda offers: len(offers) - 1))
    with pytest.raises(AssertionError, match="differs from the snapshot"):
        Snapshots(snapshot.folder, update=False)("wide-mixed", str(plan))
