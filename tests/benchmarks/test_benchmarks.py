"""The benchmarks compare like with like, and report what they measured. Nothing here depends on a speed."""

import importlib

import numpy as np
import pytest

from benchmarks import report, sweep, worker
from benchmarks.chains.spec import Chain, Conv, Reshape, Sized
from benchmarks.contenders import Contender, lineup
from benchmarks.race import Entry, Race, Row, Settings
from benchmarks.task import Task
from benchmarks.workloads import CHAINS, WORKLOADS
from tests.helpers.support import require

# Uneven margins, a kernel below its stride, dilation and groups, on sizes that the strides do not divide.
AWKWARD = [
    Chain("awkward2d", (4, 9, 14), 3, "mse", (
        Conv(6, 4, groups=2), Conv(3, 3, 2), Conv(3, 2, 3, transposed=True), Conv(5, 4, transposed=True), "tanh",
        Sized("maxpool", 2), Conv(2, 3, 2, 2, transposed=True), Conv(2, 2, 4),
    )),
    Chain("awkward1d", (2, 23), 3, "mse", (Conv(3, 2, 1, 3), "bn", Sized("avgpool", 2), Conv(2, 5, transposed=True))),
]  # fmt: skip


def builder(framework):
    require(framework)
    return importlib.import_module(f"benchmarks.chains.with_{framework}")


def torch_result(chain):
    """PyTorch's (weight, bias) pairs, an input, and the output."""
    torch, x = require("torch"), chain.data(2)[0]
    torch.manual_seed(0)
    net = builder("torch").network(chain).eval().requires_grad_(False)
    pairs = [(module.weight.numpy(), module.bias.numpy()) for module in net if hasattr(module, "weight")]
    return pairs, x, net(torch.from_numpy(x)).numpy()


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-4 * np.abs(expected).max(), strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("chain", CHAINS + AWKWARD, ids=lambda chain: chain.name)
def test_jax_builds_pytorchs_network(chain):
    pairs, x, expected = torch_result(chain)
    with_jax = builder("jax")
    parameters, statistics = with_jax.initial(chain)
    for (index, own), (weight, bias) in zip(list(parameters.items()), pairs, strict=True):
        layer, shapes = chain.layers[index], chain.shapes()
        if isinstance(layer, Conv):
            taps = tuple(range(2, weight.ndim))
            weight = np.flip(weight, taps).transpose(*taps, 0, 1) if layer.transposed else weight.transpose(*taps, 1, 0)
        elif isinstance(layer, Sized):  # flat vectors are in channels-last order
            before = shapes[index - 1] if index and chain.layers[index - 1] == "flatten" else shapes[index]
            after = next((n.shape for n in chain.layers[index + 1 : index + 3] if isinstance(n, Reshape)), len(bias))
            rows, columns = (np.moveaxis(np.arange(np.prod(s)).reshape(s), 0, -1).ravel() for s in (before, after))
            weight, bias = weight.T[rows][:, columns], bias[columns]
        assert (weight.shape, bias.shape) == (own[0].shape, own[1].shape)
        parameters[index] = weight, bias
    output = require("jax").jit(lambda x: with_jax.forward(chain, parameters, statistics, x)[0])(np.moveaxis(x, 1, -1))
    assert_close(np.moveaxis(np.asarray(output), -1, 1), expected)


@pytest.mark.parametrize(
    "chain", CHAINS + AWKWARD + [sweep.random_chain("tests", n) for n in range(2, 12)], ids=lambda chain: chain.name
)
def test_tinynet_builds_pytorchs_network(chain):
    pairs, x, expected = torch_result(chain)
    net = builder("tinynet").network(chain, same="same_lower")
    layers = [layer for layer, spec in zip(net.layers, chain.layers, strict=True) if has_parameters(spec)]
    for layer, (weight, bias) in zip(layers, pairs, strict=True):
        assert layer.weight.shape == weight.shape
        layer.weight, layer.bias = weight, bias
    assert expected.shape[1:] == chain.shapes()[-1]
    assert_close(net.predict(x), expected)


def has_parameters(layer):
    return isinstance(layer, Conv) or layer == "bn" or (isinstance(layer, Sized) and layer.kind == "dense")


@pytest.mark.parametrize("chain", CHAINS, ids=lambda chain: chain.name)
def test_flops_agree_with_pytorchs_counter(chain):
    net, x = builder("torch").network(chain), require("torch").from_numpy(chain.data(2)[0])
    with require("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        net(x)
    assert counter.get_total_flops() == 2 * chain.flops(training=False)


def test_flops_of_a_step():
    assert [round(c.flops(training=True) * c.batch / 1e6) for c in CHAINS] == [379, 43, 35, 64, 867, 111, 1795]


@pytest.mark.slow
@pytest.mark.parametrize("options", [(), ("scan",)])
def test_jax_really_trains(options):
    chain = Chain("small", (1, 8), 4, "cross_entropy", (Conv(4, 3), "bn", "relu", "flatten", Sized("dense", 3)))
    run = builder("jax").build(chain, Task(True, 4, 2, 1, "auto", frozenset(options)), *chain.data(8))
    assert run(1) > 0.5 > 0.1 > run(400)


def test_sweep_is_seeded_wide_and_capped():
    chains = [sweep.random_chain("a", index) for index in range(50)]
    assert chains[7] == sweep.random_chain("a", 7) != sweep.random_chain("b", 7)
    convs = [layer for chain in chains for layer in chain.layers if isinstance(layer, Conv)]
    assert {(chain.batch, chain.has_images) for chain in chains} == {(b, i) for b in sweep.BATCHES for i in (0, 1)}
    assert ({conv.kernel for conv in convs}, {conv.stride for conv in convs}) == (set(range(1, 10)), {1, 2, 3, 4})
    assert all(max(getattr(conv, name) for conv in convs) > 1 for name in ("dilation", "groups"))
    assert 128 < max(conv.channels for conv in convs) <= 256
    assert max(chain.flops(training=True) * chain.batch for chain in chains) <= sweep.MAX_FLOPS


def test_report_takes_medians_and_the_fastest_peer():
    contenders, task = lineup("train", False, ["torch", "jax"]), Task(True, 1, 10, 1, "auto")

    def row(name, *rounds):
        entries = [Entry(c, task, 9.0, r, None if r else "broke") for c, r in zip(contenders, rounds, strict=True)]
        return Row(WORKLOADS[name], 10**9, {entry.contender.name: entry for entry in entries})

    text = report.tables([row("mlp", [1, 9, 0.5], [4], [2]), row("lenet", [1], [8], [])], contenders, 40.0, "torch")
    assert "| mlp | 1,000.0 | 100,000 | 400,000 | 200,000 | 25.0 | 2.00 | 4.00 |" in text
    assert "| lenet | 1,000.0 | 100,000 | 800,000 | failed | 25.0 | 8.00 | 8.00 |" in text
    assert "fastest peer: geometric mean **4.00×**, worst 2.00×" in text
    assert "jax **failed** on lenet: broke" in text
    assert "| mlp | 8,000 | 5,000 | 7,000 |" in text


def test_busy_threads_keep_the_next_round_waiting(monkeypatch):
    cpu_seconds = iter([0, 1, 1, 2, 2, 2])  # before and after each look
    monkeypatch.setattr(worker.time, "process_time", lambda: next(cpu_seconds))
    worker.settle()
    assert not list(cpu_seconds)


def test_a_race_times_everyone_and_shows_who_failed():
    race = Race(Settings(True, "auto", 1, rounds=2, seconds=1e-6, steps=1), [Contender("tinynet"), Contender("absent")])
    try:
        (row,) = race.run([WORKLOADS["mlp"]], batch=2)
    finally:
        race.close()
    assert (len(row.entries["tinynet"].rounds), row.entries["tinynet"].failure) == (2, None)
    assert "with_absent" in row.entries["absent"].failure
