"""Depthwise and pointwise layers that absorb the batch norms next to them."""

import random
import re

import pytest

import tinynet as tn
from tests.helpers.cpu_plans import Forcing, Recording, forced, with_machine
from tests.helpers.parity import Case, check_backend

FORCINGS = [Forcing(1, 2, 1, False), Forcing(2, 1, 3, False), Forcing(1, 2, 2, True)]


def fused_calls(backend, batch):
    return re.findall(r"(depthwise|pointwise) \[.*?\] (forward|backward)", backend.explain(batch))


def test_a_separable_block_takes_one_call_for_each_pass_of_each_layer(cpu_backend):
    """The last block is partial, and a small L2 makes several bands."""
    layers = [
        tn.Conv2D(7, 3),
        tn.BatchNorm(activation="relu"),
        tn.Conv2D(7, 5, stride=2, padding="same", groups=7),
        tn.BatchNorm(activation="relu6"),
        tn.Conv2D(13, 1),
        tn.BatchNorm(activation="relu"),
    ]
    backend = Recording(with_machine(forced(cpu_backend, FORCINGS[1], isolate_buffers=True), l2_bytes=2**17))
    check_backend(Case("separable", [(2, 19, 23)], 37, layers), backend)
    assert fused_calls(backend, 37)[-4:] == [
        ("depthwise", "forward"),
        ("pointwise", "forward"),
        ("pointwise", "backward"),
        ("depthwise", "backward"),
    ]
    assert backend.explain(37).count(" batch_norm_backward") == 1  # that of the first layer


def random_case(seed):
    """Layers of any stride, dilation and direction, with batch norm on neither side, either or both."""
    rng = random.Random(seed)
    channels, rank = rng.randint(2, 9), rng.choice([1, 2, 2])
    kinds = [(tn.Conv1D, tn.Deconv1D), (tn.Conv2D, tn.Deconv2D)][rank - 1]
    layers = [kinds[0](channels, 1), tn.BatchNorm(activation="relu")]
    for _ in range(2):
        window = {"stride": rng.randint(1, 3), "dilation": rng.randint(1, 2), "padding": "same"}
        depthwise = rng.choice(kinds)(channels, rng.randint(2, 5), groups=channels, bias=rng.random() < 0.5, **window)
        channels = rng.randint(2, 14)
        for layer in (depthwise, kinds[0](channels, 1, bias=rng.random() < 0.5)):
            activation = rng.choice(["relu", "relu", "relu6", "tanh", None])
            layers += [layer, tn.BatchNorm(activation=activation)] if rng.random() < 0.8 else [layer]
    return Case(f"random{seed}", [(2, 50) if rank == 1 else (2, 5, 7)], rng.choice([19, 35]), layers)


@pytest.mark.parametrize("seed", range(3))
def test_random_layers_match_the_definition(seed, cpu_backend):
    case, options = random_case(seed), {"isolate_buffers": True, "remainder_threads": seed % 2}
    backend = Recording(forced(cpu_backend, FORCINGS[seed % len(FORCINGS)], **options))
    check_backend(case, backend)
    assert {way for _, way in fused_calls(backend, case.batch)} == {"forward", "backward"}


def test_two_branches_that_share_a_gradient_both_get_theirs(cpu_backend):
    def wiring(layers, x, other):
        first_norm, second_norm, first, second, last = layers
        return last(first(first_norm(x)) + second(second_norm(other)))

    layers = [tn.BatchNorm(), tn.BatchNorm(), tn.Conv2D(3, 1), tn.Conv2D(3, 1), tn.BatchNorm()]
    case = Case("branches", [(3, 4, 5)] * 2, 5, layers, wiring)
    check_backend(case, forced(cpu_backend, FORCINGS[0], isolate_buffers=True))
