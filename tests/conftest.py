"""The back ends under test. `pytest -k avx2` selects one."""

import gc
import os
import platform
import signal

import pytest
from numpy._core._multiarray_umath import __cpu_features__

from tests.helpers.snapshots import Snapshots
from tests.helpers.support import unavailable
from tinynet.backends import get_backend

# Asked of NumPy, so that a fault in our own detection fails the tests instead of skipping them.
X86 = {"avx:avx2": ("AVX2", "FMA3"), "avx:avx512": ("AVX512_SKX",), "avx:avx512vnni": ("AVX512_CLX",)}
ARM = {"neon:neon": ("ASIMD",), "neon:neondot": ("ASIMDDP",)}
INSTRUCTIONS = {"x86_64": X86, "AMD64": X86, "aarch64": ARM, "arm64": ARM}.get(platform.machine(), {})

BACKENDS = [
    "numpy",
    *INSTRUCTIONS,
    "vulkan",
]

if os.environ.get("CI"):  # users may lack the Khronos layer; any message of it raises in the test that caused it
    os.environ.setdefault("TINYNET_VULKAN_VALIDATION", "1")

os.environ["TINYNET_SHADER_CACHE"] = ""  # Tests must write their shaders, and leave the user's cache alone.

# A shell starts background jobs with SIGINT ignored. The tests of Ctrl-C would then train for ever.
signal.signal(signal.SIGINT, signal.default_int_handler)


# Planning makes many short-lived objects, and by default the collector would look for cycles after every 700 of them.
gc.set_threshold(50_000)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    """A software Vulkan device takes minutes to compile the shaders of all the tests that run on each back end."""
    for item in items:
        if hasattr(item, "callspec") and item.callspec.params.get("backend") == "vulkan":
            item.add_marker("slow")


def pytest_collection_finish():
    gc.freeze()  # The modules and tests last for the whole run, so later collections need not walk them.


def pytest_addoption(parser):
    parser.addoption("--update-snapshots", action="store_true", help="rewrite the stored snapshots, such as plans")


@pytest.fixture
def snapshot(request):
    """`snapshot(name, text)` compares text with snapshots/NAME.txt beside the test's file."""
    return Snapshots(request.path.parent / "snapshots", update=request.config.getoption("--update-snapshots"))


def named(name):
    if not all(__cpu_features__.get(feature) for feature in INSTRUCTIONS.get(name, ())):
        pytest.skip(f"this processor lacks the instructions for {name}")
    try:
        return get_backend(name)
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        return unavailable(f"back end {name} is not usable: {error}")


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    """Each back end in turn, as a `tn.Backend`."""
    return named(request.param)


@pytest.fixture(scope="session", params=INSTRUCTIONS)
def cpu_backend(request):
    """Each instruction set in turn."""
    return named(request.param)


@pytest.fixture(scope="session")
def gpu():
    """The Vulkan back end; without a GPU, on Mesa's software device."""
    backend = named("vulkan")
    yield backend
    backend.device.instance.report()


@pytest.fixture
def vulkan(gpu):
    """`vulkan(options, precision, **machine)` gives a Vulkan back end on a device of its own, which a test may ruin."""
    from tinynet.backends.vulkan import VulkanBackend
    from tinynet.backends.vulkan.driver.device import Device

    def make(options=None, precision="float32", **machine):
        device = Device(gpu.device.instance, gpu.device.adapter, **machine) if machine or not options else gpu.device
        return get_backend(VulkanBackend(device=device, options=options), precision)

    return make
