"""Graphs in PyTorch, with the options of the chains."""

import torch
from torch import Tensor, nn

from benchmarks import torch_loops
from benchmarks.chains.with_torch import network
from benchmarks.graphs.spec import Graph, Ops, Phase
from benchmarks.task import Array, Run, Task


def _fixed(net: nn.Module) -> torch_loops.Function:
    """The network with detached weights, so that no work goes into their gradients."""
    weights = {name: parameter.detach() for name, parameter in net.named_parameters()}
    return lambda x: torch.func.functional_call(net, weights, x)


def build(graph: Graph, task: Task, x: Array, y: Array) -> Run:
    nets = {part.name: torch_loops.placed(network(part), task) for part in graph.parts}
    inputs, targets = torch_loops.gatherer(x, task), torch_loops.gatherer(y, task)
    device = next(nets[graph.parts[0].name].parameters()).device

    def normal(size: int) -> Tensor:
        return torch.randn(task.batch, size, device=device)

    ops = Ops(torch.exp, nn.functional.softplus, torch.mean, lambda a, b: torch.cat([a, b], 1), normal)

    def prepared(phase: Phase) -> tuple[torch_loops.Function, nn.Module]:
        parts, loss = {name: net if name in phase.update else _fixed(net) for name, net in nets.items()}, phase.loss
        learners = nn.ModuleList(nets[name] for name in phase.update)
        return lambda batch: loss(ops, parts, inputs(batch), targets(batch)), learners

    return torch_loops.trainer([prepared(phase) for phase in graph.phases], task)
