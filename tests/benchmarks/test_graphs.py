"""The U-Net, VAE and DCGAN workloads do the same work in each framework. Nothing here depends on a speed."""

import importlib

import pytest

from benchmarks.__main__ import chosen_workloads, command_line
from benchmarks.graphs.networks import GRAPHS
from benchmarks.task import Task
from tests.helpers.support import require

each_graph = pytest.mark.parametrize("graph", GRAPHS, ids=lambda graph: graph.name)


def built(framework, graph):
    module = require(framework)
    builder = importlib.import_module(f"benchmarks.graphs.with_{framework}")
    run = builder.build(graph, Task(True, 4, 1, 1, "auto"), *graph.data(4))
    if framework == "torch":
        module.set_flush_denormal(False)  # building turns it on for this thread, and so for every later test
    return run


@each_graph
def test_flops_of_a_step_agree_with_pytorchs_counter(graph):
    run = built("torch", graph)
    with require("torch.utils.flop_counter").FlopCounterMode(display=False) as counter:
        run(1)
    assert counter.get_total_flops() == 4 * graph.flops(training=True)


@pytest.mark.slow
@each_graph
@pytest.mark.parametrize("framework", ["tinynet", "torch", "jax"])
def test_each_framework_starts_at_chance_and_learns(framework, graph):
    run, chance = built(framework, graph), 0.693 * (28 * 28 if graph.name == "vae" else 1)
    first = run(1)
    assert first == pytest.approx(chance, rel=0.3)
    later = run(30)
    assert later > 1.5 * first if graph.name == "dcgan" else later < first  # the generator's loss, as the critic learns


def test_they_run_only_by_name_and_only_to_train():
    def names(line):
        return [workload.name for workload in chosen_workloads(command_line().parse_args(line.split()))]

    assert len(names("train")) == 7
    assert names("train --workloads vae mlp") == ["vae", "mlp"]
    with pytest.raises(ValueError, match="no workload vae"):
        names("predict --workloads vae")
