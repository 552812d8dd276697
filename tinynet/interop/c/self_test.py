"""A C program that checks an exported model against known values, which come from the NumPy definitions."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import DTypeLike

from tinynet.backends.reference import evaluate
from tinynet.interop.c.files import Module
from tinynet.interop.c.ports import CPort
from tinynet.interop.c.syntax import array_definition, comment, literal
from tinynet.ir.rewrite import Rule
from tinynet.ir.tensor import Array
from tinynet.ops.integer import INT8_MAX, quantize, quantize_linear
from tinynet.ops.modes import hashed
from tinynet.ops.pointwise import floor
from tinynet.passes.program import Program

# The errors allowed, as shares of an output's largest magnitude. Where a model rounds, a last bit can change a step.
_TOLERANCE, _ROUNDING_TOLERANCE = 1e-4, 0.03
_NUDGE = 1e-6  # relative; enough to send a value that lies between two steps either way, as a last bit can
_STREAM_CALLS = 3  # A stream gets the same chunk several times, so that its state counts.
_PRECISION_MARGIN = 4  # An ill-conditioned model may be off by this many times NumPy's own error in float32.


def _encoded(port: CPort, values: Array) -> Array:
    if port.scale is None:
        return values.astype(np.float32)
    return np.clip(np.rint(values / port.scale), -INT8_MAX - 1, INT8_MAX).astype(np.int8)


def _default_sample(port: CPort, rng: np.random.Generator) -> Array:
    return (
        rng.uniform(0, 1, port.shape) if port.scale is None else rng.uniform(-1, 1, port.shape) * INT8_MAX * port.scale
    )


def _evaluate(module: Module, program: Program, inputs: Sequence[Array], dtype: DTypeLike) -> list[Array]:
    """The outputs of the test's last call, with a seed of 0."""
    seeds = {node.inputs[1]: np.zeros(()) for node in program.nodes if node.op is hashed}
    state = [np.zeros((1, port.size)) for port in module.state]
    for _ in range(_STREAM_CALLS if state else 1):
        given = dict(zip(program.inputs, [*(sample[None] for sample in inputs), *state], strict=True))
        results = evaluate(program.outputs, given | seeds, 1, dtype)
        state = results[len(module.outputs) :]
    return results[: len(module.outputs)]


def _nudged(program: Program, factor: float) -> Program:
    """The program with each value multiplied by `factor` before it is rounded to a byte."""
    nudge = Rule("nudge", (quantize, quantize_linear), lambda m: m.node.with_inputs([m.node.inputs[0] * factor]))
    return program.apply_rules("nudge_ties", [nudge]).lower()


def _expected(module: Module, program: Program, inputs: Sequence[Array]) -> list[tuple[Array, float]]:
    """Each output, and the error to allow."""
    lowered = program.lower()
    rounds = any(node.op in (quantize, floor) for node in lowered.nodes)
    variants = [lowered, *(_nudged(program, 1 + sign * _NUDGE) for sign in (-1, 1) if rounds)]
    exact = _evaluate(module, lowered, inputs, np.float64)
    results = []
    for y, *singles in zip(exact, *(_evaluate(module, each, inputs, np.float32) for each in variants), strict=True):
        if not np.isfinite(singles).all():
            raise ValueError("the model's output is not finite for the self-test's input; pass self_test=samples")
        least = (_ROUNDING_TOLERANCE if rounds else _TOLERANCE) * np.abs(y).max()
        results.append((y, float(max(least, _PRECISION_MARGIN * np.abs(y - singles).max()))))
    return results


def self_test_source(module: Module, program: Program, sample: Sequence[Array] | None) -> str:
    """The test's text. `program` has float32 ports, and `sample` has an array for each input."""
    name, macro, rng = module.name, module.name.upper(), np.random.default_rng(0)
    sample = [_default_sample(port, rng) for port in module.inputs] if sample is None else sample
    inputs = [_encoded(port, values) for port, values in zip(module.inputs, sample, strict=True)]
    decoded = [values * np.float32(port.scale or 1) for port, values in zip(module.inputs, inputs, strict=True)]
    arrays = [array_definition(f"{name}_test_{p.name}", x) for p, x in zip(module.inputs, inputs, strict=True)]
    declarations, checks = "", ""
    for port, (values, tolerance) in zip(module.outputs, _expected(module, program, decoded), strict=True):
        arrays.append(array_definition(f"{name}_test_{port.name}", _encoded(port, values)))
        allowed = literal(tolerance if port.scale is None else tolerance / port.scale + 1)
        error = f"fabsf((float){port.name}[i] - (float){name}_test_{port.name}[i])"
        declarations += f"    static {port.c_type} {port.name}[{port.size}];\n"
        checks += f"    for (int i = 0; i < {port.size}; i++)\n        wrong += !({error} <= {allowed});\n"
    arguments = [f"{name}_test_{port.name}" for port in module.inputs] + [port.name for port in module.outputs]
    arguments += ["state"] * len(module.state) + ["workspace"] + ["0"] * module.translation.is_random
    calls = f"    {name}_predict({', '.join(arguments)});\n"
    for port in module.state:
        declarations += f"    static float state[{port.size}];\n"
        calls = f"    for (int i = 0; i < {port.size}; i++)\n        state[i] = 0.0f;\n" + calls * _STREAM_CALLS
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
{calls}{checks}    return wrong;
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
