"""The ops behind augmentation against PyTorch and NumPy, on each back end and in each of the CPU's partitions."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cpu_plans import FORCINGS, forced
from tests.helpers.support import require
from tinynet import ops
from tinynet.backends.numpy import NumpyBackend
from tinynet.backends.vulkan.machine import PlanOptions
from tinynet.ops.augmentation import roll_batch
from tinynet.ops.warping import warp
from tinynet.passes.autodiff import gradients

FILL = 0.75


def run(backend, function, *arrays):
    inputs = tuple(tn.Input(array.shape[1:]) for array in arrays)
    program = tn.Program(inputs, tuple(function(*inputs)))
    return backend.compile(program).run(tn.Data(arrays, len(arrays[0])), len(arrays[0]))


def grid_sample(x, transform, size, mode, dy):
    """PyTorch's result and gradient. Its positions run from -1 to 1, last axis first, and it has no signals."""
    torch = require("torch")
    cells = np.stack([*np.meshgrid(*(np.arange(n) - (n - 1) / 2 for n in size), indexing="ij"), np.ones(size)])
    grid = np.einsum("nij,j...->n...i", transform, cells) * 2 / x.shape[2:]
    source = image = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    if len(size) == 1:
        image, grid = source[:, :, None], np.pad(grid, ((0, 0), (0, 0), (1, 0)))[:, None]
    y = torch.nn.functional.grid_sample(image - FILL, torch.tensor(grid[..., ::-1].copy()), mode, "zeros", False)
    y = y.reshape(dy.shape) + FILL
    y.backward(torch.tensor(dy, dtype=torch.float64))
    return y.detach().numpy(), source.grad.numpy()


def check_warp(backend, shape, size, nearest, batch=19, with_gradient=False, computed=False):
    rng, rank = np.random.default_rng(0), len(size)
    x, dy = (rng.normal(size=(batch, shape[0], *cells)).astype(np.float32) for cells in (shape[1:], size))
    transform = (np.eye(rank, rank + 1) + rng.normal(0, [*[0.4] * rank, 2], (batch, rank, rank + 1))).astype(np.float32)
    transform[0, :, -1] = 1e30

    def warped(x, transform, dy):
        # The CPU reads an input from the caller's array, and anything computed from a block.
        y = warp(ops.maximum(x, -1e9) if computed else x, transform, size=size, fill=FILL, nearest=nearest)
        return [y, *gradients(y * dy, [x] * with_gradient)]

    transform_in_range = transform.clip(-1e3, 1e3)
    expected = grid_sample(x, transform_in_range, size, "nearest" if nearest else "bilinear", dy)
    for actual, wanted in zip(run(backend, warped, x, transform, dy), expected, strict=False):
        np.testing.assert_allclose(actual, wanted, atol=2e-5)


@pytest.mark.parametrize(
    ("shape", "size", "nearest"),
    [((2, 6, 17), (5, 18), False), ((1, 7, 5), (7, 5), True), ((2, 21), (16,), False), ((1, 3, 4, 5), (2, 4, 3), True)],
)
def test_warp_and_its_gradient_match_grid_sample(backend, shape, size, nearest):
    check_warp(backend, shape, size, nearest, with_gradient=True)


def test_a_warp_reads_the_samples_of_a_shuffled_order(backend):
    x = np.random.default_rng(0).normal(size=(40, 2, 3, 27)).astype(np.float32)
    image, transform, order = tn.Input((2, 3, 27)), tn.Input((2, 3)), np.random.default_rng(0).permutation(40)
    program = tn.Program((image, transform), (warp(image, transform, size=(3, 27), fill=FILL, nearest=False),))
    data = backend.stage([x, np.tile(np.eye(2, 3, dtype=np.float32), (40, 1, 1))], 40)
    np.testing.assert_array_equal(backend.compile(program).run(data, 19, order)[0], x[order])


@pytest.mark.parametrize("forcing", FORCINGS[2:], ids=str)
def test_each_partition_warps_and_rolls(cpu_backend, forcing):
    backend = forced(cpu_backend, forcing, isolate_buffers=True)
    check_warp(backend, (2, 4, 16), (5, 17), False, batch=37)
    check_warp(backend, (2, 4, 25), (5, 17), False, batch=37, computed=True)
    for batch in (1, 32, 70):
        x = np.random.default_rng(0).normal(size=(batch, 3, 8)).astype(np.float32)
        up, down = run(backend, lambda x: [roll_batch(x * 2, step=1), roll_batch(x, step=-1)], x)
        np.testing.assert_array_equal([up, down], [np.roll(x * 2, -1, 0), np.roll(x, 1, 0)])


def test_a_vulkan_chain_ends_where_samples_move_along_the_batch(vulkan):
    x, weight = np.float32(np.arange(20).reshape(5, 4)), np.eye(4) * 2
    (y,) = run(
        vulkan(PlanOptions(chains=True)), lambda x: [ops.dense(roll_batch(ops.dense(x, weight), step=1), weight)], x
    )
    np.testing.assert_array_equal(y, np.roll(x * 4, -1, 0))


def test_a_warp_reads_on_chip_inside_a_vulkan_chain(vulkan):
    def warped(x, transform):
        return [ops.sum(warp(ops.tanh(x), ops.tanh(transform), size=(4, 6), fill=FILL, nearest=False), axis=1)]

    rng, gpu = np.random.default_rng(0), vulkan(PlanOptions(chains=True))
    arrays = [rng.normal(size=(5, *shape)).astype(np.float32) for shape in ((2, 5, 7), (2, 3))]
    inputs = tuple(tn.Input(array.shape[1:]) for array in arrays)
    assert "chain of" in gpu.compile(tn.Program(inputs, tuple(warped(*inputs)))).explain(5)
    np.testing.assert_allclose(run(gpu, warped, *arrays), run(NumpyBackend(), warped, *arrays), atol=1e-5)
