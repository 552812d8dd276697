"""What a model file may hold. These limits bound the time and memory that loading an untrusted file can take."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

from tinynet._util.checks import check_int
from tinynet.ir.tensor import Op, Tensor, topological
from tinynet.layers.tracing import layer_output
from tinynet.ops.allocation import on_constant_allocation
from tinynet.ops.convolution import conv, deconv, dense
from tinynet.ops.derivatives import grad
from tinynet.ops.integer import quantize
from tinynet.ops.modes import by_mode, random, track
from tinynet.ops.movement import concat, reshape, transpose
from tinynet.ops.pointwise import POINTWISE
from tinynet.ops.reductions import batch_size
from tinynet.ops.scan import SCAN_OPS, scan_loop
from tinynet.passes.loops import outline_loops
from tinynet.passes.resolve_modes import pin_mode

T = TypeVar("T")

MAX_STEPS = 20_000  # variables and uses of a tensor, counted again for each enclosing model or layer
_CHARACTERS_PER_STEP = 500  # of settings, such as a table, which take about as long to check as one step
_STEPS_PER_SCAN = 200  # planning copies a cell for each scan that uses it, so a file may hold only so many scans
MAX_DEPTH = 32  # of layers within layers
MAX_CONSTANTS = 2**24  # the total size of the arrays that pooling and upsampling allocate when they are traced

# The primitives, apart from pointwise ones, that validate their own settings. The others trust their geometries and
# index ranges, so a file may reach them only through a composite op, which validates its settings first.
_CHECKED_PRIMITIVES = {reshape, transpose, concat, by_mode, track, random, batch_size, quantize, grad, *SCAN_OPS}


def check_op(op: Op[...], inputs: Sequence[Tensor]) -> None:
    """Refuse an op that a model file may not name, or int8 inputs that it cannot take."""
    is_built_in = op.rule.__module__.startswith("tinynet.") and op is not layer_output
    validates_settings = op.composite or op in POINTWISE or op in _CHECKED_PRIMITIVES
    if not (is_built_in and validates_settings):
        raise ValueError(f"the op {op.name} is not one of tn.ops, so a model file cannot hold it")
    # The input and the weight of a linear op may be int8; its bias may not.
    check_float32_tensors(inputs[2:] if op in (dense, conv, deconv) else inputs)


def check_float32_tensors(tensors: Sequence[Tensor]) -> None:
    if any(x.dtype != "float32" for x in tensors):
        raise ValueError("int8 values may only be the input and weights of dense, conv and deconv")


def check_scans(outputs: Sequence[Tensor]) -> None:
    """Refuse scans that are nested, or whose cells or lengths do not fit together. No single node shows that."""
    if any(node.op in SCAN_OPS for node in topological(outputs)):
        outline_loops(pin_mode(outputs, (), training=False))


def earlier(items: Sequence[T], number: object, what: str) -> T:
    """`items[number]`, for a number read from a file. Entries refer only to earlier ones, which rules out cycles."""
    position = check_int(number, f"the number of a {what}", 0)
    if position >= len(items):
        raise ValueError(f"it refers to {what} {position}, but there are only {len(items)} before it")
    return items[position]


class _TracingCost(NamedTuple):
    steps: int
    depth: int


def _tracing_cost(entry: Mapping[str, Any], earlier_costs: Sequence[_TracingCost]) -> _TracingCost:
    """The cost of one call of a layer, including the layers that it calls."""
    bodies = entry.get("bodies", ())
    nodes = [node for body in bodies for node in body["nodes"]]
    nodes += [{"layer": number} for number in entry.get("chain", ())]
    called = [earlier(earlier_costs, node["layer"], "layer") for node in nodes if "layer" in node]
    steps = len(entry["variables"])
    steps += sum(len(body["inputs"]) + len(body["outputs"]) for body in bodies)
    steps += sum(max(1, len(node.get("inputs", ()))) for node in nodes)
    steps += sum(len(str(item.get("settings"))) // _CHARACTERS_PER_STEP for item in (entry, *nodes))
    steps += _STEPS_PER_SCAN * sum(node.get("op") == scan_loop.name for node in nodes)
    steps += sum(cost.steps for cost in called)
    return _TracingCost(steps, 1 + max((cost.depth for cost in called), default=0))


def check_size(layers: Sequence[Mapping[str, Any]]) -> None:
    """Bound the work of tracing before any is done, because a few nested layers can expand to billions of ops."""
    costs: list[_TracingCost] = []
    total_steps = 0
    for entry in layers:
        cost = _tracing_cost(entry, costs)
        costs.append(cost)
        total_steps += max(cost.steps, 1)
        if cost.depth > MAX_DEPTH:
            raise ValueError(f"layers are nested more than {MAX_DEPTH} deep, which is the limit for a model file")
        if total_steps > MAX_STEPS:
            raise ValueError(f"the graph has more than {MAX_STEPS:,} steps, which is the limit for a model file")


@contextmanager
def limited_constants() -> Iterator[None]:
    """Within this block, limit the constant arrays that pooling and upsampling allocate to `MAX_CONSTANTS` values.

    Without it, a few bytes of settings in a file could ask for gigabytes, once for each node.
    """
    total = 0

    def count_allocation(count: int) -> None:
        nonlocal total
        total += count
        if total > MAX_CONSTANTS:
            raise ValueError(
                f"pooling and upsampling need over {MAX_CONSTANTS:,} constants, the limit for a model file"
            )

    token = on_constant_allocation.set(count_allocation)
    try:
        yield
    finally:
        on_constant_allocation.reset(token)
