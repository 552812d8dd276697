"""The medium workloads, their sweep and mixed precision. Nothing here depends on a speed."""

import importlib
import json

import numpy as np
import pytest

import tinynet as tn
from benchmarks import race, report
from benchmarks.__main__ import chosen_contenders, chosen_workloads, command_line, main
from benchmarks.chains.spec import Chain, Conv, Residual, Sized
from benchmarks.contenders import lineup
from benchmarks.medium_sweep import FAMILIES, random_medium_chain
from benchmarks.race import Entry, Race, Row, Settings
from benchmarks.task import Task
from benchmarks.workloads import GROUPS, MEDIUM_CHAINS, WORKLOADS
from tests.helpers.support import require

RESIDUAL = Chain("residual", (2, 7, 6), 4, "mse", (
    Conv(3, 3), Residual((Conv(3, 3), "bn")), "relu",
    Residual((Conv(5, 3, 2), "relu", Conv(5, 3)), (Conv(5, 1, 2), "bn")), Sized("avgpool", 2),
))  # fmt: skip
FAST = ["torch-compiled-channels_last-graphs", "jax-scan"]


def builder(framework):
    require(framework)
    return importlib.import_module(f"benchmarks.chains.with_{framework}")


def parsed(line):
    return command_line().parse_args(line.split())


def test_flops_of_a_step():
    gigaflops = [chain.flops(training=True) * chain.batch / 1e9 for chain in MEDIUM_CHAINS]
    assert [round(n, None if n > 9 else 1) for n in gigaflops] == [146, 42, 10, 2.7, 5.5]


def test_groups_of_workloads():
    def names(line):
        return [workload.name for workload in chosen_workloads(parsed(line))]

    assert names("train") == names("predict --workloads small") == GROUPS["small"]
    assert names("train --workloads mlp medium wide") == ["mlp", "cifar", "restorer", "decoder", "radiance", "wide"]
    assert len(names("int8 --workloads all")) == 12
    with pytest.raises(ValueError, match="use --workloads medium"):
        names("train --size medium")


def test_sweep_is_seeded_varied_and_medium():
    chains = [random_medium_chain(seed, index) for seed in "abc" for index in range(len(FAMILIES))]
    assert chains[0] == random_medium_chain("a", 0) != random_medium_chain("b", 0)
    assert all(2e9 <= chain.flops(training=True) * chain.batch <= 150e9 for chain in chains)
    for chain in chains[:: len(FAMILIES)]:
        assert {bool(layer.shortcut) for layer in chain.layers if isinstance(layer, Residual)} == {False, True}
    convs = [(layer, shape) for chain in chains for layer, shape in chain.with_inputs() if isinstance(layer, Conv)]
    assert {(conv.transposed, len(shape)) for conv, shape in convs} == {(t, n) for t in (False, True) for n in (2, 3)}
    assert any(1 < conv.groups < conv.channels for conv, _ in convs)
    assert sum(conv.channels % 16 > 0 for conv, _ in convs) > len(convs) / 2


@pytest.mark.parametrize("index", range(len(FAMILIES)))
def test_pytorch_agrees_on_the_sweeps_shapes_and_flops(index):
    chain, torch = random_medium_chain("tests", index), require("torch")
    net = builder("torch").network(chain).eval()
    with require("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        output = net(torch.from_numpy(chain.data(1)[0]))
    assert (output.shape[1:], counter.get_total_flops()) == (chain.shapes()[-1], chain.flops(training=False))


def test_residual_blocks_are_the_same_in_each_framework():
    torch, x = require("torch"), RESIDUAL.data(2)[0]
    net = builder("torch").network(RESIDUAL).eval().requires_grad_(False)
    expected = net(torch.from_numpy(x)).numpy()
    pairs = [(module.weight.numpy(), module.bias.numpy()) for module in net.modules() if hasattr(module, "weight")]

    ours = builder("tinynet").network(RESIDUAL, same="same_lower")
    layers = [layer for layer in ours.layers if isinstance(layer, tn.Conv2D)]
    by_shape = {weight.shape: (weight, bias) for weight, bias in pairs}  # no two convolutions here are alike
    for layer in layers:
        layer.weight, layer.bias = by_shape[layer.weight.shape]
    np.testing.assert_allclose(ours.predict(x), expected, atol=1e-6)

    parameters, statistics = builder("jax").initial(RESIDUAL)
    for index, (weight, bias) in zip(list(parameters), pairs, strict=True):
        parameters[index] = weight.transpose(2, 3, 1, 0) if weight.ndim == 4 else weight, bias
    forward = require("jax").jit(lambda x: builder("jax").forward(RESIDUAL, parameters, statistics, x)[0])
    np.testing.assert_allclose(np.moveaxis(forward(np.moveaxis(x, 1, -1)), -1, 1), expected, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_mixed_peers_round_to_bfloat16_and_learn(framework):
    torch = require("torch")

    def built(training, *options):
        torch.manual_seed(0)
        run = builder(framework).build(RESIDUAL, Task(training, 4, 1, 1, "auto", frozenset(options)), *RESIDUAL.data(4))
        torch.set_flush_denormal(False)  # building turns it on for this thread, and so for every later test
        return run

    exact, rounded = built(False)(1), built(False, "mixed")(1)
    assert rounded.dtype == np.float32
    assert 1e-4 < np.abs(rounded - exact).max() / np.abs(exact).max() < 3e-2
    run = built(True, "mixed", "channels_last")
    assert 0.7 * run(1) > run(40)


@pytest.mark.parametrize(("chain", "model"), [(RESIDUAL, "Graph"), (WORKLOADS["mlp"], "Sequential")])
def test_only_the_mixed_contender_sets_the_precision(chain, model, monkeypatch):
    asked = []
    monkeypatch.setattr(tn, model, lambda *args, **options: asked.append(options.get("precision")))
    for contender in lineup("train", False, ["none"], mixed=True):
        builder("tinynet").build(chain, Task(True, 1, 1, 1, "auto", contender.options), *chain.data(1))
    assert asked == [None, "mixed"]


def test_a_gpu_sweep_races_the_fast_peers_on_every_network():
    contenders = chosen_contenders(parsed("sweep --size medium --backend vulkan --mixed"))
    assert [c.name for c in contenders] == ["tinynet", "tinynet-mixed", *FAST, *(f"{name}-mixed" for name in FAST)]
    assert all(contender.suits(WORKLOADS["wide"], contenders) for contender in contenders)
    everyone = lineup("train", True, None, mixed=True)
    assert [c.name for c in everyone if not c.suits(WORKLOADS["wide"], everyone)] == FAST[:1]


def test_gpu_epochs_are_as_long_as_their_data_allows():
    settings = Settings(True, "vulkan", 1, 1, 1)
    assert {settings.epoch_steps(chain, chain.batch) for chain in WORKLOADS.values()} == {64}
    assert settings.epoch_steps(WORKLOADS["cifar"], 1024) == 20


def test_the_slowest_builds_start_first_and_tinynet_builds_last(monkeypatch):
    built = []
    monkeypatch.setattr(Race, "worker", lambda *args: None)
    monkeypatch.setattr(Race, "_time", lambda *args: None)
    monkeypatch.setattr(race, "ThreadPoolExecutor", lambda jobs, pool=race.ThreadPoolExecutor: pool(1))
    monkeypatch.setattr(race, "_build", lambda row, own, _: built.append((row.workload.name, own[0].contender.name)))
    contest = Race(Settings(True, "vulkan", 1, 1, 1, jobs=16), lineup("train", True, ["fast"]))
    next(contest.run([WORKLOADS["wide"], WORKLOADS["cifar"]], None))
    assert built == [*((name, peer) for name in ("cifar", "wide") for peer in FAST), ("wide", "tinynet")]


def test_each_precision_has_its_own_rivals():
    contenders, task = lineup("train", False, ["torch", "jax-mixed"], mixed=True), Task(True, 1, 1, 1, "auto")

    def row(*times):
        entries = {c.name: Entry(c, task, 9.0, [time]) for c, time in zip(contenders, times, strict=True)}
        return Row(WORKLOADS["wide"], 1, entries)

    text = report.tables([row(4, 1, 8, 3), row(1, 0.5, 8, 20)], contenders, None, None)
    assert "fastest float32 peer: geometric mean **4.00×**, worst 2.00×" in text
    assert "any precision (tinynet-mixed): geometric mean **6.93×**, worst 3.00×" in text


def test_json_keeps_every_round(tmp_path):
    line = "train --workloads radiance --peers none --batch 2 --steps 2 --rounds 3 --seconds 1e-6 --threads 1 --json"
    assert main([*line.split(), str(tmp_path / "times.json")]) == 0
    (row,) = json.loads((tmp_path / "times.json").read_text("utf-8"))["rows"]
    assert (row["workload"], row["batch"], len(row["contenders"]["tinynet"]["round_seconds"])) == ("radiance", 2, 3)
