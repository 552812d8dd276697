"""The C export as a back end of the case table: many cases in one C program, for this machine or another.

Exported code takes one sample, so each case is compared with the float64 definition at a batch of one.
"""

import shutil
import subprocess
from typing import NamedTuple

import numpy as np

from tests.helpers.parity import Trial, assert_close, numbered
from tests.helpers.support import unavailable
from tinynet.backends.reference import evaluate
from tinynet.interop.c.exporter import make_module
from tinynet.passes.program import Program

WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Wshadow", "-Wconversion", "-Wdouble-promotion", "-Wvla", "-Werror"]
STRICT_C99 = ["-std=c99", *WARNINGS]

# Each array is allocated at its exact size, so that AddressSanitizer sees any access beyond it.
MAIN = """\
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
%s
static FILE *inputs, *outputs;
static float *dirty(size_t bytes) { return (float *)memset(malloc(bytes), 0xFF, bytes); }
static float *given(size_t count) {
    float *x = dirty(count * sizeof(float));
    if (fread(x, sizeof(float), count, inputs) != count) abort();
    return x;
}
static void report(float *y, size_t count) { fwrite(y, sizeof(float), count, outputs); }
int main(void) {
    inputs = fopen("inputs.bin", "rb");
    outputs = fopen("outputs.bin", "wb");
%s
    return fclose(inputs) | fclose(outputs);
}
"""


def run(*command, cwd):
    """Run a tool, and return what it printed. If it fails, so does the test."""
    if not shutil.which(command[0]) and not command[0].startswith("./"):
        unavailable(f"needs {command[0]}")
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    assert done.returncode == 0, f"{' '.join(command)}\n{done.stdout[:3000]}{done.stderr[:3000]}"
    return done.stdout


class Job(NamedTuple):
    """A lowered program, one sample for it, and the outputs that it must give, by name."""

    label: str
    program: Program
    inputs: list
    expected: dict


def _job(label, inputs, tensors, arrays):
    program = Program(tuple(inputs), tuple(tensors.values())).lower()
    values = evaluate(program.outputs, {x: array[:1] for x, array in zip(inputs, arrays, strict=True)}, 1, np.float64)
    return Job(label, program, [array[0] for array in arrays], dict(zip(tensors, values, strict=True)))


def prediction_job(case):
    """A case as `predict` computes it."""
    trial = Trial(case, "numpy")
    program = trial.net.inference(tuple(x.shape for x in trial.net.inputs)).program()
    return _job(case.name, program.inputs, numbered("prediction", program.outputs), trial.x)


def gradient_job(case):
    """A case's training outputs and gradients, which reach the primitives that predictions seldom do."""
    trial = Trial(case, "numpy")
    return _job(f"{case.name}, training", *trial.training_tensors(), trial.x + trial.dy)


def _call(module):
    arrays = [f"given({port.size})" for port in module.inputs] + [f"dirty({4 * port.size})" for port in module.outputs]
    arrays.append(f"dirty({module.name.upper()}_WORKSPACE_BYTES)")
    names = [f"a{n}" for n in range(len(arrays))]
    lines = [f"float *{name} = {array};" for name, array in zip(names, arrays, strict=True)]
    lines.append(f"{module.name}_predict({', '.join(names + ['0'] * module.translation.is_random)});")
    lines += [
        f"report({name}, {port.size});" for name, port in zip(names[len(module.inputs) :], module.outputs, strict=False)
    ]
    return "{ " + "\n".join(lines + [f"free({name});" for name in names]) + " }"


def write_program(jobs, folder):
    """Write main.c, which includes every job's source, and the inputs that it reads."""
    modules = [make_module(job.program, f"case{n}", f"case{n}.h", job.label) for n, job in enumerate(jobs)]
    for module in modules:
        (folder / f"{module.name}.c").write_text(module.source())
        (folder / module.header_name).write_text(module.header())
    includes = "\n".join(f'#include "{module.name}.c"' for module in modules)
    (folder / "main.c").write_text(MAIN % (includes, "\n".join(map(_call, modules))))
    (folder / "inputs.bin").write_bytes(b"".join(x.astype("<f4").tobytes() for job in jobs for x in job.inputs))


def check_outputs(jobs, folder):
    """Compare what the program wrote with the definition, and remove it, so that the next run must write its own."""
    path, faults = folder / "outputs.bin", []
    with path.open("rb") as file:
        for job in jobs:
            actual = {name: np.fromfile(file, "<f4", y.size).reshape(y.shape) for name, y in job.expected.items()}
            try:
                assert_close(actual, job.expected)
            except AssertionError as error:
                faults.append(f"{job.label}: {error}")
    path.unlink()
    assert not faults, "\n".join(faults)
