"""A C program that checks an exported model against known values, which come from the NumPy definitions."""

from collections.abc import Sequence

import numpy as np

from tinynet.backends.reference import evaluate
from tinynet.interop.c.files import Module
from tinynet.interop.c.ports import Port
from tinynet.interop.c.syntax import array_definition, comment, literal
from tinynet.ir.tensor import Array
from tinynet.ops.integer import INT8_MAX, quantize
from tinynet.ops.modes import hashed
from tinynet.ops.pointwise import floor
from tinynet.passes.program import Program

# The errors allowed, as shares of an output's largest magnitude. Where a model rounds, a last bit can change a step.
_TOLERANCE, _ROUNDING_TOLERANCE = 1e-4, 0.03
_PRECISION_MARGIN = 4  # An ill-conditioned model may be off by this many times NumPy's own error in float32.


def _encoded(port: Port, values: Array) -> Array:
    if port.scale is None:
        return values.astype(np.float32)
    return np.clip(np.rint(values / port.scale), -INT8_MAX - 1, INT8_MAX).astype(np.int8)


def _default_sample(port: Port, rng: np.random.Generator) -> Array:
    return (
        rng.uniform(0, 1, port.shape) if port.scale is None else rng.uniform(-1, 1, port.shape) * INT8_MAX * port.scale
    )


def _expected(program: Program, inputs: Sequence[Array]) -> list[tuple[Array, float]]:
    """Each output for one sample and a seed of 0, and the error to allow."""
    given = {x: sample[None] for x, sample in zip(program.inputs, inputs, strict=True)}
    given |= {node.inputs[1]: np.zeros(()) for node in program.nodes if node.op is hashed}
    share = _ROUNDING_TOLERANCE if any(node.op in (quantize, floor) for node in program.nodes) else _TOLERANCE
    results = []
    exact, rounded = (evaluate(program.outputs, given, 1, dtype) for dtype in (np.float64, np.float32))
    for y, single in zip(exact, rounded, strict=True):
        if not np.isfinite(single).all():
            raise ValueError("the model's output is not finite for the self-test's input; pass self_test=samples")
        results.append((y, float(max(share * np.abs(y).max(), _PRECISION_MARGIN * np.abs(y - single).max()))))
    return results


def self_test_source(module: Module, program: Program, sample: Sequence[Array] | None) -> str:
    """The test's text. `program` is lowered and has float32 ports, and `sample` has an array for each input."""
    name, macro, rng = module.name, module.name.upper(), np.random.default_rng(0)
    sample = [_default_sample(port, rng) for port in module.inputs] if sample is None else sample
    inputs = [_encoded(port, values) for port, values in zip(module.inputs, sample, strict=True)]
    decoded = [values * np.float32(port.scale or 1) for port, values in zip(module.inputs, inputs, strict=True)]
    arrays = [array_definition(f"{name}_test_{p.name}", x) for p, x in zip(module.inputs, inputs, strict=True)]
    declarations, checks = "", ""
    for port, (values, tolerance) in zip(module.outputs, _expected(program, decoded), strict=True):
        arrays.append(array_definition(f"{name}_test_{port.name}", _encoded(port, values)))
        allowed = literal(tolerance if port.scale is None else tolerance / port.scale + 1)
        error = f"fabsf((float){port.name}[i] - (float){name}_test_{port.name}[i])"
        declarations += f"    static {port.c_type} {port.name}[{port.size}];\n"
        checks += f"    for (int i = 0; i < {port.size}; i++)\n        wrong += !({error} <= {allowed});\n"
    arguments = [f"{name}_test_{port.name}" for port in module.inputs] + [port.name for port in module.outputs]
    arguments += ["workspace"] + ["0"] * module.translation.is_random
    definitions = "\n\n".join(arrays)
    return f"""\
{comment(f"A self-test of {module.label}, exported by tinynet.")}
/* To call {name}_self_test from a program of your own, define TINYNET_NO_MAIN. */
#include "{module.header_name}"

#include <math.h>

{definitions}

/* Returns the number of output values that are wrong. */
int {name}_self_test(void);
int {name}_self_test(void) {{
    static float workspace[{macro}_WORKSPACE_BYTES / sizeof(float)];
{declarations}    int wrong = 0;
    for (unsigned i = 0; i < sizeof workspace / sizeof(float); i++)
        workspace[i] = NAN; /* The result must not depend on what the workspace held. */
    {name}_predict({", ".join(arguments)});
{checks}    return wrong;
}}

#ifndef TINYNET_NO_MAIN
#include <stdio.h>

int main(void) {{
    const int wrong = {name}_self_test();
    printf("{name}: %s, %d wrong values\\n", wrong ? "FAILED" : "passed", wrong);
    return wrong != 0;
}}
#endif
"""
