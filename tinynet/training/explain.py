"""`explain`: the lowered ops and the back end's plan of a prediction or a training step, as text.

Everything is traced and compiled afresh and then discarded, so the model, its optimizer and its caches stay untouched.
"""

from typing import Any

import numpy as np

from tinynet.inference.interface import Model
from tinynet.inference.predictor import plan_inference, trace_inference
from tinynet.passes.program import Program
from tinynet.training.examples import ExampleLayout
from tinynet.training.fit_plan import FitGraph
from tinynet.training.objective import Objective
from tinynet.training.optimizers import Adam


def _describe(model: Model, program: Program, batch_size: int) -> str:
    lowered = str(program.lower())
    plan = model.backend.compile_program(program).explain(batch_size)
    if plan == lowered:
        plan = "The back end describes no plan beyond the ops above."
    if model.backend.precision == "mixed" and not model.backend.mixes_precision:
        plan += "\nMixed precision is allowed, but this back end gains nothing from it, so all is float32."
    return f"Lowered ops:\n{lowered}\n\nPlan on {model.backend.description} for a batch of {batch_size}:\n{plan}"


def explain_prediction(model: Model, batch_size: int) -> str:
    """Describe `predict` on samples of the shapes that the model was built for."""
    program, tiling = plan_inference(model, trace_inference(model, [x.shape for x in model.inputs]))
    if tiling is None:
        return f"Prediction\n\n{_describe(model, program, batch_size)}"
    tile = _describe(model, tiling.program, tiling.batch_size)
    return f"Prediction, in {tiling.tiles_per_sample} tiles a sample\n\n{tile}"


def explain_training(model: Model, batch_size: int, loss: Any) -> str:
    """Describe a step of `fit` with Adam. Targets have each loss's usual shape, which for classes is labels."""
    objective = Objective.of(len(model.outputs), loss, None, ())
    target_shapes = tuple(spec.loss._target_shape(y.shape) for spec, y in zip(objective, model.outputs, strict=True))
    # Placeholder targets let each loss refuse an unfit output as in `fit`, and settle "balanced" class weights.
    targets = [
        spec.targets(np.zeros((1, *shape), np.float32), output, "y") if spec.loss.classifies else np.zeros((1, *shape))
        for spec, shape, output in zip(objective, target_shapes, model.outputs, strict=True)
    ]
    layout = ExampleLayout(tuple(x.shape for x in model.inputs), target_shapes, (None,) * len(targets), ())
    graph = FitGraph(model, objective.adapted(targets, model.outputs), layout, Adam())
    return f"Training step with Adam\n\n{_describe(model, graph.program(), batch_size)}"
