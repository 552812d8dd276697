"""What a model file may hold."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

from tinynet._util.checks import check_int
from tinynet.ir.tensor import Op, Tensor
from tinynet.layers.tracing import layer_output
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.integer import quantize
from tinynet.ops.modes import by_mode, random, track
from tinynet.ops.movement import concat, reshape, transpose
from tinynet.ops.pointwise import POINTWISE
from tinynet.ops.pooling import on_constant_allocation
from tinynet.ops.reductions import batch_size

T = TypeVar("T")

MAX_STEPS = 20_000  # variables, and uses of a tensor, counted again for each model or layer around it
_STEP_TEXT = 500  # characters of settings, such as a table, that take about as long to check as a step
MAX_DEPTH = 32  # of layers within layers
MAX_CONSTANTS = 2**24  # values that pooling and upsampling work out while they are traced, all together

# The other primitives take geometries and ranges on trust, and only composites, which check theirs, may make them.
_CHECKED_PRIMITIVES = {reshape, transpose, concat, by_mode, track, random, batch_size, quantize}


def check_op(op: Op[...], inputs: Sequence[Tensor]) -> None:
    ours = op.rule.__module__.startswith("tinynet.") and op is not layer_output
    if not (ours and (op.composite or op in POINTWISE or op in _CHECKED_PRIMITIVES)):
        raise ValueError(f"the op {op.name} is not one of tn.ops, so a model file cannot hold it")
    check_float32_tensors(inputs[2:] if op in (dense, conv, deconv) else inputs)


def check_float32_tensors(tensors: Sequence[Tensor]) -> None:
    if any(x.dtype != "float32" for x in tensors):
        raise ValueError("int8 values may only be the input and weights of dense, conv and deconv")


def earlier(items: Sequence[T], number: object, what: str) -> T:
    """An item by its number. Entries refer only to those before them, so a file holds no cycle."""
    position = check_int(number, f"the number of a {what}", 0)
    if position >= len(items):
        raise ValueError(f"it refers to {what} {position}, but there are only {len(items)} before it")
    return items[position]


def check_size(layers: Sequence[Mapping[str, Any]]) -> None:
    """Bound the work of tracing before any is done: a few nested layers can stand for billions of ops."""
    measures: list[tuple[int, int]] = []
    total = 0
    for entry in layers:
        bodies = entry.get("bodies", ())
        nodes = [node for body in bodies for node in body["nodes"]] + [{"layer": n} for n in entry.get("chain", ())]
        called = [earlier(measures, node["layer"], "layer") for node in nodes if "layer" in node]
        steps = sum(len(body["inputs"]) + len(body["outputs"]) for body in bodies)
        steps += sum(max(1, len(node.get("inputs", ()))) for node in nodes) + sum(size for size, _ in called)
        steps += len(entry["variables"]) + sum(len(str(item.get("settings"))) // _STEP_TEXT for item in (entry, *nodes))
        measures.append((steps, 1 + max((depth for _, depth in called), default=0)))
        total += max(steps, 1)
        if measures[-1][1] > MAX_DEPTH:
            raise ValueError(f"layers are nested more than {MAX_DEPTH} deep, which is the limit for a model file")
        if total > MAX_STEPS:
            raise ValueError(f"the graph has more than {MAX_STEPS:,} steps, which is the limit for a model file")


@contextmanager
def limited_constants() -> Iterator[None]:
    """A few bytes of settings can ask for gigabytes of windows, again and again."""
    total = 0

    def charge(count: int) -> None:
        nonlocal total
        total += count
        if total > MAX_CONSTANTS:
            raise ValueError(
                f"pooling and upsampling need over {MAX_CONSTANTS:,} constants, the limit for a model file"
            )

    token = on_constant_allocation.set(charge)
    try:
        yield
    finally:
        on_constant_allocation.reset(token)
