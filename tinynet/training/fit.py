"""The training loop."""

from typing import Any

import numpy as np

from tinynet import checks
from tinynet.layers.base import Input
from tinynet.layers.network import variables_in
from tinynet.runner import ORDER, Runner
from tinynet.samples import check_finite, common_length
from tinynet.training.losses import Loss, get_loss, mean_loss
from tinynet.training.optimizers import Optimizer
from tinynet.training.step import training_program


def fit(
    net: Runner, x: Any, y: Any, loss: str | Loss, optimizer: Optimizer, epochs: int, batch_size: int, shuffle: bool
) -> dict[str, list[float]]:
    epochs, batch_size, chosen = checks.whole(epochs, "epochs"), checks.whole(batch_size, "batch_size"), get_loss(loss)
    arrays = net.samples(x)
    shapes = tuple(array.shape[1:] for array in arrays)
    targets = chosen.targets(y, net.inference(shapes).outputs[0], "y")
    count = common_length([*arrays, targets])
    for array in arrays:
        check_finite(array, "x")

    def compile_step() -> Any:
        inputs, outputs = net.trace(shapes)
        target = Input(targets.shape[1:])
        program = training_program(
            [*inputs, target],
            outputs,
            lambda resolved: [mean_loss(chosen, resolved[0], target)],
            optimizer,
            variables_in(outputs),
            net.training_noise,
        )
        return net.backend.compile(program)

    step = net.inference(shapes).executables.get((net.backend, chosen, optimizer, targets.shape[1:]), compile_step)
    data = net.backend.stage([*arrays, targets], count)
    sizes = np.diff([*range(0, count, batch_size), count])
    history: dict[str, list[float]] = {"loss": []}
    for epoch in range(epochs):
        order = np.random.default_rng((net.seed, ORDER, epoch)).permutation(count) if shuffle else None
        history["loss"].append(float(step.run(data, batch_size, order)[0] @ sizes / count))
    return history
