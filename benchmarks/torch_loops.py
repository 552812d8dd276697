"""Training and predicting in PyTorch at its best, whatever the network."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from benchmarks.task import LEARNING_RATE, Array, Run, Task, repeated

Function = Callable[[Tensor], Tensor]


def _device(task: Task) -> str:
    return "cuda" if task.gpu else "cpu"


def placed(net: nn.Module, task: Task) -> nn.Module:
    """Set PyTorch up for the task, and give the network its device, mode and layout."""
    torch.set_flush_denormal(True)
    torch.set_num_threads(task.threads)
    torch.backends.cudnn.benchmark = True
    if "compiled" in task.options:
        torch.compiler.reset()  # earlier workloads would count against the limit on recompiling
    net = net.to(_device(task)).train(task.training)
    return net.to(memory_format=torch.channels_last) if "channels_last" in task.options else net


def gatherer(array: Array, task: Task) -> Function:
    """Keep data on the device in the task's layout; the result picks samples by index."""
    data = torch.from_numpy(array).to(_device(task))
    if "channels_last" in task.options and data.ndim == 4:
        data = data.permute(0, 2, 3, 1).contiguous()
        return lambda batch: data.index_select(0, batch).permute(0, 3, 1, 2)
    return lambda batch: data.index_select(0, batch)


def trainer(phases: Sequence[tuple[Function, nn.Module]], task: Task) -> Run:
    """A step runs each phase in turn: a loss from a batch's indices, and the network that learns from it."""
    updates = [
        (_prepared(loss, task), torch.optim.Adam(net.parameters(), LEARNING_RATE, fused=True, capturable=task.gpu))
        for loss, net in phases
    ]
    order = torch.arange(task.steps * task.batch, device=_device(task))
    batches = order.split(task.batch)

    def epoch() -> Tensor:
        for batch in batches:
            for loss, adam in updates:
                adam.zero_grad()
                value = loss(batch)
                value.backward()
                adam.step()
        return value.detach()

    replay = _graphed(epoch, task)

    def run(epochs: int) -> float:
        for _ in range(epochs):
            order.copy_(torch.randperm(len(order), device=order.device))
            last_loss = replay()
        return float(last_loss)  # waits for the device

    return run


def predictor(net: nn.Module, x: Array, task: Task) -> Run:
    """From a host array to a host array."""
    host = torch.from_numpy(x)
    if "channels_last" in task.options and host.ndim == 4:
        host = host.contiguous(memory_format=torch.channels_last)
    forward, inputs = _prepared(net, task), host.to(_device(task))
    with torch.inference_mode():
        replay = _graphed(lambda: forward(inputs), task)

    def predict() -> object:
        if task.gpu:
            inputs.copy_(host)
        return replay().cpu().numpy()

    run: Run = torch.inference_mode()(repeated(predict))
    return run


def _prepared(function: Function, task: Task) -> Function:
    """The function compiled and under autocast, as far as the task asks for those."""
    if "compiled" in task.options:  # freezing folds batch norm and packs weights
        function = torch.compile(function, fullgraph=True, dynamic=False, options={"freezing": not task.training})
    if not task.mixed:
        return function

    def mixed(x: Tensor) -> Tensor:
        # CUDA graphs do not support autocast's cache of weights. bfloat16 has float32's range, so it needs no scaler.
        with torch.autocast(_device(task), torch.bfloat16, cache_enabled=False):
            return function(x).float()

    return mixed


def _graphed(work: Callable[[], Tensor], task: Task) -> Callable[[], Tensor]:
    """Record the work as one CUDA graph, if the task asks for that."""
    if "graphs" not in task.options:
        return work
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):  # compiling, tuning and Adam's first allocations cannot be recorded
        work()
        work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        result = work()

    def replay(_keep: object = work) -> Tensor:  # the graph uses the work's tensors without owning them
        graph.replay()
        return result

    return replay
