"""Connection tables that the planner drops in favour of Winograd's algorithm."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cpu_plans import Recording


@pytest.mark.parametrize(("share", "dropped"), [(0.7, True), (0.03, False)])
def test_only_a_table_of_many_pairs_is_dropped(share, dropped, cpu_backend):
    rng = np.random.default_rng(0)
    table, (x, y) = rng.random((24, 24)) < share, rng.normal(size=(2, 16, 24, 8, 8))

    def trained_weight(backend):
        layer = tn.Conv2D(24, 3, padding="same", table=table)
        net = tn.Sequential([layer], x.shape[1:], backend=backend, seed=0)
        net.fit(x, y, loss="mse", optimizer=tn.SGD(1.0), batch_size=16, progress=False)
        return layer.weight

    backend = Recording(cpu_backend)
    weight = trained_weight(backend)
    np.testing.assert_allclose(weight, trained_weight("numpy"), atol=1e-6)
    assert np.count_nonzero(weight.any(axis=(2, 3))) == table.sum()
    assert ("winograd" in backend.explain(16)) == dropped
