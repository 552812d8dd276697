"""Mixed precision, and the 16-bit formats behind it and behind the default's split products."""

import copy
import pickle

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.parity import Case, Trial, assert_close, definition
from tinynet.backends.vulkan.driver.commands import Commands, bind
from tinynet.backends.vulkan.driver.device import Submitter
from tinynet.backends.vulkan.driver.memory import Memory, regions
from tinynet.backends.vulkan.kernels.writer import KernelWriter
from tinynet.backends.vulkan.machine import PlanOptions
from tinynet.backends.vulkan.spirv.elements import Element
from tinynet.backends.vulkan.spirv.memory import Store

EVERYTHING_NARROW = PlanOptions(linear="gemm", narrow_from=1)
CASE = Case("mixed", [(8, 4, 4)], 4, [tn.Conv2D(8, 3, padding="same", activation="tanh"), tn.Flatten(), tn.Dense(8)])


@pytest.mark.parametrize("scale", [1e-7, 1, 1e6])
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 3e-5), ("mixed", 2e-2)])  # for three ops in a row
def test_gradients_of_any_size_need_no_loss_scale(vulkan, precision, tolerance, scale):
    trial = Trial(CASE, vulkan(EVERYTHING_NARROW, precision))
    trial.dy = [dy * np.float32(scale) for dy in trial.dy]
    expected = {name: value * scale for name, value in definition(CASE).items() if name.startswith("gradient")}
    assert_close({name: value for name, value in trial.trained().items() if name in expected}, expected, tolerance)


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 3e-5), ("mixed", 2e-2)])
def test_fed_and_relayed_operands_of_dense_layers_keep_their_precision(vulkan, precision, tolerance):
    case = Case("fed", [(7,)], 5, [tn.Dense(16, activation="tanh"), tn.Dense(3)])
    trial = Trial(case, vulkan(PlanOptions(linear="gemm", narrow_from=1, chains=True), precision))
    assert_close(trial.predicted() | trial.trained(), definition(case), tolerance)


def test_a_huge_sample_does_not_cost_the_others_their_accuracy(vulkan):
    x = np.random.default_rng(0).normal(size=(3, 16)) * [[1e-12], [1], [1e12]]
    net = tn.Sequential([tn.Dense(8, bias=False)], 16, backend=vulkan(EVERYTHING_NARROW), seed=0)
    expected = x @ net.layers[0].weight.T.astype(float)
    assert (abs(net.predict(x) - expected).max(1) < 1e-5 * abs(expected).max(1)).all()


def test_explain_says_whether_mixed_precision_is_used(vulkan):
    net = tn.Sequential([tn.Dense(8)], 8, backend=vulkan(EVERYTHING_NARROW), precision="mixed")
    assert ("float16, tile" in net.explain()) == bool(net.backend.device.machine.matrices)
    assert "has no matrix units, so all is float32" in net.to(vulkan(EVERYTHING_NARROW, matrices=())).explain()
    assert "all is float32" in net.to("numpy").explain()
    assert "all is float32" not in net.to(precision="float32").explain()


def test_precision_stays_with_a_model_and_out_of_its_file(backend, tmp_path):
    net = tn.Sequential([tn.Dense(2)], 3, backend=backend, precision="mixed")
    assert backend.precision == "float32"
    twins = [copy.deepcopy(net), pickle.loads(pickle.dumps(net)), net.clone(), net.quantize(np.eye(3), tolerance=None)]
    assert {twin.precision for twin in [*twins, net.to("numpy")]} == {"mixed"}
    net.save(tmp_path / "mixed")
    net.to(precision="float32").save(tmp_path / "float32")
    assert (tmp_path / "mixed").read_bytes() == (tmp_path / "float32").read_bytes()
    assert tn.load(tmp_path / "mixed").precision == "float32"
    assert tn.load(tmp_path / "mixed", backend, precision="mixed").precision == "mixed"
    with pytest.raises(ValueError, match=r"precision.*float16.*mixed|mixed.*float16"):
        net.to(precision="float16")


def stored_and_loaded(device, values, element):
    """The values after a trip through memory in that format."""
    places = dict(zip("abc", regions(device, [len(values)] * 3, Memory.HOST), strict=True))
    places["a"].words[:] = values
    places["a"].buffer.flush()
    kernels = []
    for source, before, target, after in (("a", Element.FLOAT32, "b", element), ("b", element, "c", Element.FLOAT32)):
        writer = KernelWriter(device.machine, len(values) // 2)
        positions = [writer.shader.thread * 2 + i for i in range(2)]
        loaded = [writer.buffer(source, len(values)).load(position, before) for position in positions]
        writer.buffer(target, len(values)).store(map(Store, positions, loaded), after)
        kernels.append(writer.finish("convert", 1))
    submitter = Submitter(device)
    submitter.start([Commands(device, [[dispatch] for dispatch in bind(device, kernels, places)])])
    submitter.wait()
    places["c"].buffer.invalidate()
    return places["c"].words.copy()


@pytest.mark.parametrize(("element", "bits"), [(Element.BFLOAT16, 8), (Element.BFLOAT16_PAIR, 16)])
def test_narrow_formats_round_to_nearest_and_keep_nan(gpu, element, bits):
    rng = np.random.default_rng(0)
    values = np.float32(rng.normal(size=256) * 10.0 ** rng.integers(-25, 25, 256))
    values[:4] = 0, 200, -3, np.uint32(0x7FFFFFFF).view(np.float32)  # rounding this NaN as an integer gives −0
    result = stored_and_loaded(gpu.device, values, element)
    np.testing.assert_array_equal(result[:4], values[:4])
    errors = result[4:] / values[4:].astype(float) - 1
    assert 2.0 ** -(bits + 3) < abs(errors).max() <= 2.0**-bits
    assert abs(errors.mean()) < 2.0 ** -(bits + 3)  # truncation would fail this
