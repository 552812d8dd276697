"""Plans of the benchmark workloads for described machines, which need no device."""

from dataclasses import replace

from benchmarks.calibration.programs import training_program
from tinynet.backends.vulkan.compiler.dispatch_graph import DispatchGraph
from tinynet.backends.vulkan.machine import Machine, MatrixShape, PlanOptions
from tinynet.backends.vulkan.spirv.elements import Element

H200 = Machine(
    max_threads=1024,
    max_buffers=96,
    shared_words=12288,
    page_words=2**30 - 4,
    alignment_words=4,
    vulkan_memory_model=True,
    matrices=(MatrixShape(Element.BFLOAT16, 16, 16, 16), MatrixShape(Element.INT8, 16, 16, 32)),
    units=132,
)
WITHOUT_MATRICES = replace(H200, matrices=(), max_buffers=31, shared_words=8192, units=16)  # such as a Mac


def training_plan(workload, machine, precision="float32", options=None):
    options = options or PlanOptions()
    return DispatchGraph(training_program(workload), workload.batch, machine, options, mixed=precision == "mixed")
