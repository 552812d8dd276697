"""Checks the workloads' shaders for GPUs that CI lacks.

Those for matrix units in bfloat16 must be valid SPIR-V. Those for a GPU without matrix units must translate to Metal as
MoltenVK does it, without a reserved name or an infinity, which Metal's fast math need not keep.
"""

import re
import subprocess

from benchmarks.workloads import SEQUENCES, WORKLOADS
from tests.backends.vulkan.plans import H200, WITHOUT_MATRICES, training_plan
from tinynet.backends.vulkan.kernels.transfer import Operand, transfer_kernel

TO_METAL = ["spirv-cross", "-", "--msl", "--msl-version", "30000", "--msl-argument-buffers"]
# SPIR-V without names translates to names of these forms alone, none of which Metal reserves.
SAFE_NAME = re.compile(r"_\w+|spv\w+|gl_\w+|main0|m_\w+")
DECLARED = re.compile(r"\b(?:struct|void|bool|u?int[234]?|float[234]?)[&*]? (?!const\b)([A-Za-z_]\w*)")
INFINITE = re.compile(r"INFINITY|NAN|1\.0 / 0\.0|as_type<float>\(0x[7f]f8", re.IGNORECASE)


def output(command, spirv):
    done = subprocess.run(command, input=spirv, capture_output=True)
    assert not done.returncode, (done.stderr + done.stdout).decode()
    return done.stdout.decode()


def shaders(machine, names, precisions):
    known = WORKLOADS | SEQUENCES
    plans = [training_plan(known[name], machine, precision) for name in names for precision in precisions]
    ordered = transfer_kernel(machine, 12, Operand("target", 120), Operand("source", 120), Operand("order", 10))
    return {ordered.spirv} | {kernel.spirv for plan in plans for kernel in plan.kernels}


checked = shaders(H200, ["lenet", "cifar", "decoder", "radiance", "char-gru"], ["float32", "mixed"])
for spirv in checked:
    output(["spirv-val", "--target-env", "vulkan1.1", "-"], spirv)
print(f"{len(checked)} shaders for matrix units are valid")

checked = shaders(WITHOUT_MATRICES, ["denoiser", "mobile", "cifar", "wide", "sensor-lstm"], ["float32"])
for spirv in checked:
    metal = output(TO_METAL, spirv)
    names = DECLARED.findall(metal[metal.rindex("kernel void") :])
    assert "main0" in names, metal
    assert all(map(SAFE_NAME.fullmatch, names)), [name for name in names if not SAFE_NAME.fullmatch(name)]
    assert not INFINITE.search(metal), metal
print(f"{len(checked)} shaders translate to Metal")
