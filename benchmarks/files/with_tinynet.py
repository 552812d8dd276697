"""Model files in tinynet."""

from benchmarks.files.spec import ModelFile
from benchmarks.task import Array, Run, Task, repeated


def build(model: ModelFile, task: Task, x: Array, y: Array) -> Run:
    net = model.load(task.backend)
    return repeated(lambda: net.predict(x))
