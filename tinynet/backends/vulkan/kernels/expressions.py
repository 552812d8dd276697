"""The value of a tensor at symbolic coordinates, as a formula of the named tensors behind it.

Pointwise ops, views and stencils all fuse this way: each maps its result's coordinates to those of its inputs.
"""

import functools
import math
from collections.abc import Callable, Container, Sequence

from tinynet.backends.vulkan import ops
from tinynet.backends.vulkan.kernels.functions import FUNCTIONS, quantized, uniform_hash
from tinynet.backends.vulkan.kernels.tensors import broadcast_from, dimensions, reshaped
from tinynet.backends.vulkan.kernels.windows import narrow_cell, phase_taps, wide_cell
from tinynet.backends.vulkan.kernels.writer import TensorAccess
from tinynet.backends.vulkan.spirv.elements import is_nan
from tinynet.backends.vulkan.spirv.indices import (
    NEVER,
    ZERO,
    Coordinates,
    Index,
    Mask,
    condition,
    constant,
    flatten,
    inside,
    unflatten,
    variable,
    within,
)
from tinynet.backends.vulkan.spirv.opcodes import Glsl, Op
from tinynet.backends.vulkan.spirv.shader import Variables
from tinynet.backends.vulkan.spirv.values import F32, FALSE, U32, Value, f32, glsl, multiply_add, select, u32, zero
from tinynet.ir import tensor
from tinynet.ir.geometry import Geometry
from tinynet.ir.tensor import Tensor
from tinynet.ops import convolution, indexing, integer, modes, movement, pooling
from tinynet.ops.augmentation import roll_batch
from tinynet.ops.warping import centre, warp

MAX_UNROLLED_TERMS = 49  # of a stencil; longer ones are a loop
_MAX_COMPARED_TAPS = 16  # of a window, whose cells are all loaded to pick one; vector loads make that the quicker way
_MAX_SOFTWARE_TERMS = 2**15  # of a stencil on a software device; see `MESA_TURNS`

State = tuple[Value, ...]


class Evaluator:
    """Evaluates tensors for one element of a kernel, within one scope of its shader.

    The `members` are the named tensors that this kernel computes for the element. Fusion has made sure that they are
    only needed at that element, so each has one value here, in `known`. Other named tensors are loaded.
    """

    def __init__(self, access: TensorAccess, members: Container[Tensor], known: dict[Tensor, Value]) -> None:
        self.access, self.members, self.known = access, members, known
        self._computed: dict[tuple[Tensor, Coordinates], Value] = {}

    def value(self, node: Tensor, at: Coordinates) -> Value:
        """Coordinates out of range give some value, without touching memory that is out of range."""
        if node in self.known:
            return self.known[node]
        plan = self.access.plan
        if node in plan.numbers:
            return f32(plan.numbers[node])
        key = node, at
        found = self._computed.get(key)
        if found is None:
            if node in plan.named and node not in self.members:
                found = self.access.load(node, at)
            elif node.op in FUNCTIONS:
                found = FUNCTIONS[node.op](*[self.value(x, broadcast_from(at, x)) for x in node.inputs])
            else:
                found = _RULES[node.op](self, node, at)
            self._computed[key] = found
        return found

    def padded(self, node: Tensor, at: Coordinates, mask: Mask = ()) -> Value:
        """The value, or zero where the coordinates are out of range or the mask does not hold."""
        batch, plan = self.access.batch, self.access.plan
        if NEVER in mask + self.inside(node, at):
            return zero(plan.element(node).register)
        source, source_at = node, at
        while source.op is movement.reshape:
            (before,) = source.inputs
            source_at = reshaped(source_at, dimensions(source, batch), dimensions(before, batch))
            source = before
        if source in plan.named and not (source in self.members or source in self.known or source in plan.numbers):
            return self.access.load(source, source_at, mask if source is node else mask + self.inside(node, at))
        return select(condition(mask + self.inside(node, at)), self.value(node, at), 0)

    def inside(self, node: Tensor, at: Coordinates) -> Mask:
        return inside(at, dimensions(node, self.access.batch))

    def fold(
        self, sizes: Sequence[int], state: State, step: Callable[["Evaluator", Coordinates, State], State]
    ) -> State:
        """Applies `step` for each of the coordinates in `sizes`, in row-major order."""
        count = math.prod(sizes)
        if count <= MAX_UNROLLED_TERMS:
            for turn in range(count):
                state = step(self, unflatten(constant(turn), sizes), state)
            return state
        if self.access.plan.machine.software and count > _MAX_SOFTWARE_TERMS:
            raise ValueError(f"on a software device, a pooling window has at most {_MAX_SOFTWARE_TERMS:,} cells")
        shader = self.access.shader
        variables = Variables(shader, state)
        with shader.loop(count) as counter:
            inner = Evaluator(self.access, self.members, self.known)
            values = step(inner, unflatten(counter, sizes), tuple(variables.get()))
            variables.set(values)
        return tuple(variables.get())


def _reshape(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    (x,), batch = node.inputs, evaluator.access.batch
    return evaluator.value(x, reshaped(at, dimensions(node, batch), dimensions(x, batch)))


def _transpose(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    axes = node.attrs["axes"]
    return evaluator.value(node.inputs[0], (at[0], *(at[1 + axes.index(axis)] for axis in range(len(axes)))))


def _extract(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    picked = (index * cells.step + cells.start for index, cells in zip(at[1:], node.attrs["ranges"], strict=True))
    return evaluator.value(node.inputs[0], (at[0], *picked))


def _embed(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    source = [at[0]]
    mask: Mask = ()
    for index, cells in zip(at[1:], node.attrs["ranges"], strict=True):
        steps, between = divmod((index - cells.start) * (1 if cells.step > 0 else -1), abs(cells.step))
        source.append(steps)
        mask += within(between, 1)
    return evaluator.padded(node.inputs[0], tuple(source), mask)


def _concat(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    """Each element is loaded from one part and is zero in the others, so their bits are simply combined."""
    axis, start, parts = 1 + movement.axis_index(node.attrs["axis"], node), 0, []
    for part in node.inputs:
        parts.append(evaluator.padded(part, (*at[:axis], at[axis] - start, *at[axis + 1 :])))
        start += part.shape[axis - 1]
    return functools.reduce(Value.__or__, [part.bitcast(U32) for part in parts]).bitcast(parts[0].type)


def _hashed(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    access = evaluator.access
    stream, step = (evaluator.value(x, (ZERO,)) for x in node.inputs)
    sample = access.first_sample + at[0] if node.batched else ZERO
    position = flatten((sample, *at[1:]), dimensions(node, access.plan.batch))
    return uniform_hash(stream, step, node.attrs["salt"], position.value)


def _quantize(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    steps = evaluator.value(node.inputs[0], at) * (1 / node.attrs["scale"])
    return quantized(steps, *integer.step_range(node.attrs["zero_point"]))


def nearest_row(index: Value, rows: int) -> Index:
    """The row that a float32 or int32 index names. A value outside the table gives one of its rows too."""
    if index.type is F32:
        index = select(index > 0, select(index < rows, index, rows), 0)
        whole = glsl(Glsl.FLOOR, index)  # adding a half first would round a second time
        index = Value(U32, Op.CONVERT_F_TO_U, whole) + select(index - whole < 0.5, u32(0), 1)
    return variable(glsl(Glsl.U_MIN, index, rows - 1), rows)


def _take_rows(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    (table, indices), (sample, position, column) = node.inputs, at
    index = evaluator.value(indices, (sample if indices.batched else ZERO, position))
    return evaluator.value(table, (sample if table.batched else ZERO, nearest_row(index, table.shape[0]), column))


def _roll_batch(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    batch = evaluator.access.batch
    return evaluator.value(node.inputs[0], ((at[0] + node.attrs["step"] % batch) % batch, *at[1:]))


def _as_float(index: Index) -> Value:
    return Value(F32, Op.CONVERT_U_TO_F, index.value) if index.terms else f32(index.offset)


def _warp(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    (x, transform), nearest = node.inputs, node.attrs["nearest"]
    from_centre = [_as_float(cell) - centre(count) for cell, count in zip(at[2:], node.shape[1:], strict=True)]
    below, fractions = [], []
    for axis, count in enumerate(x.shape[1:]):
        *factors, position = (
            evaluator.value(transform, (at[0], constant(axis), constant(column))) for column in range(len(x.shape))
        )
        for factor, distance in zip(factors, from_centre, strict=True):
            position = multiply_add(factor, distance, position)
        position += centre(count) + 1 + nearest / 2  # counted from the cell before the first, so as not to be negative
        position = select(position > 0, select(position < count + 1, position, count + 1), 0)
        whole = glsl(Glsl.FLOOR, position)
        below.append(variable(Value(U32, Op.CONVERT_F_TO_U, whole), count + 2) - 1)
        fractions.append(position - whole)

    def interpolated(*cells: Index) -> Value:
        """The value at these cells of the first axes, and between cells along the others."""
        axis = len(cells)
        if axis == len(below):
            value = evaluator.value(x, (*at[:2], *cells))
            return select(condition(inside(cells, x.shape[1:])), value, node.attrs["fill"])
        low = interpolated(*cells, below[axis])
        return low if nearest else multiply_add(interpolated(*cells, below[axis] + 1) - low, fractions[axis], low)

    return interpolated()


def wide_cells(geometry: Geometry, narrow: Coordinates, taps: Coordinates) -> Coordinates:
    return tuple(map(wide_cell, geometry.axes, narrow, taps))


def narrow_cells(geometry: Geometry, wide: Coordinates, turns: Coordinates) -> tuple[Coordinates, Coordinates, Mask]:
    """`narrow_cell` along every axis."""
    found = list(map(narrow_cell, geometry.axes, wide, turns))
    mask = tuple(bound for _, _, bounds in found for bound in bounds)
    return tuple(cell for cell, _, _ in found), tuple(tap for _, tap, _ in found), mask


def _kernel(geometry: Geometry) -> list[int]:
    return [axis.kernel for axis in geometry.axes]


def stencil_terms(node: Tensor) -> list[int]:
    """The sizes of the loops that give one output of a linear or a window op: over channels, then along each axis."""
    geometry: Geometry = node.attrs["geometry"]
    if node.op is pooling.window_pick and math.prod(_kernel(geometry)) > _MAX_COMPARED_TAPS:
        return [1]
    if node.op in (convolution.scatter, pooling.window_place):
        return [geometry.narrow_channels // geometry.groups, *map(phase_taps, geometry.axes)]
    return [geometry.wide_channels // geometry.groups, *_kernel(geometry)]


def _unfold(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    geometry: Geometry = node.attrs["geometry"]
    sample, channel, tap, cell = at
    cells = wide_cells(geometry, unflatten(cell, geometry.narrow_shape[1:]), unflatten(tap, _kernel(geometry)))
    return evaluator.padded(node.inputs[0], (sample, channel, *cells))


def _linear(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    geometry: Geometry = node.attrs["geometry"]
    (x, weight), (sample, channel, *cells) = node.inputs, at
    sizes = stencil_terms(node)
    group, in_group = divmod(channel, node.shape[0] // geometry.groups)

    def add_term(inner: Evaluator, term: Coordinates, total: State) -> State:
        source = group * sizes[0] + term[0]
        mask: Mask = ()
        if node.op is convolution.gather:
            sources, weight_at = wide_cells(geometry, tuple(cells), term[1:]), (ZERO, channel, *term)
        else:
            sources, taps, mask = narrow_cells(geometry, tuple(cells), term[1:])
            weight_at = (ZERO, source, in_group, *taps)
        return (
            multiply_add(inner.padded(x, (sample, source, *sources), mask), inner.value(weight, weight_at), *total),
        )

    if x.dtype == "int8":
        return Value(F32, Op.CONVERT_S_TO_F, *evaluator.fold(sizes, (u32(0),), add_term))
    return evaluator.fold(sizes, (f32(0),), add_term)[0]


def _tap_number(geometry: Geometry, taps: Coordinates) -> Value:
    return _as_float(flatten(taps, _kernel(geometry)))


def _window_best(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    """The first largest value of a window, or its tap. NaN counts as the largest."""
    geometry, (x,) = node.attrs["geometry"], node.inputs

    def compare(inner: Evaluator, taps: Coordinates, state: State) -> State:
        best, best_tap, seen = state
        cell = (*at[:2], *wide_cells(geometry, at[2:], taps))
        value, present = inner.value(x, cell), condition(inside(cell[2:], x.shape[1:]))
        wins = present & (~seen | ~is_nan(best) & ((value > best) | is_nan(value)))
        return select(wins, value, best), select(wins, _tap_number(geometry, taps), best_tap), seen | present

    best, best_tap, _ = evaluator.fold(_kernel(geometry), (f32(0), f32(0), FALSE), compare)
    return best if node.op is pooling.window_max else best_tap


def _window_pick(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    geometry, (x, taps) = node.attrs["geometry"], node.inputs
    tap, count = evaluator.value(taps, at), math.prod(_kernel(geometry))

    def choose(inner: Evaluator, taps: Coordinates, state: State) -> State:
        cell = inner.padded(x, (*at[:2], *wide_cells(geometry, at[2:], taps)))
        return (select(tap.equals(_tap_number(geometry, taps)), cell, *state),)

    if count <= _MAX_COMPARED_TAPS:
        return evaluator.fold(_kernel(geometry), (f32(0),), choose)[0]
    valid = (tap > -1) & (tap < count) & tap.equals(glsl(Glsl.FLOOR, tap))
    number: Index = variable(select(valid, Value(U32, Op.CONVERT_F_TO_U, tap), 0), count)
    cells = wide_cells(geometry, at[2:], unflatten(number, _kernel(geometry)))
    return select(valid, evaluator.padded(x, (*at[:2], *cells)), 0)


def _window_place(evaluator: Evaluator, node: Tensor, at: Coordinates) -> Value:
    geometry, (x, chosen_taps) = node.attrs["geometry"], node.inputs
    sizes = stencil_terms(node)[1:]

    def add_window(inner: Evaluator, turns: Coordinates, total: State) -> State:
        cells, taps, mask = narrow_cells(geometry, at[2:], turns)
        window = (*at[:2], *cells)
        chosen = inner.value(chosen_taps, window).equals(_tap_number(geometry, taps))
        placed = select(chosen, inner.padded(x, window, mask), 0)
        return (total[0] + placed if math.prod(sizes) > 1 else placed,)

    return evaluator.fold(sizes, (f32(0),), add_window)[0]


_RULES: dict[tensor.Op[...], Callable[[Evaluator, Tensor, Coordinates], Value]] = {
    movement.reshape: _reshape,
    movement.transpose: _transpose,
    movement.extract: _extract,
    movement.embed: _embed,
    movement.concat: _concat,
    indexing.take_rows: _take_rows,
    roll_batch: _roll_batch,
    warp: _warp,
    ops.unfold: _unfold,
    modes.hashed: _hashed,
    integer.quantize: _quantize,
    convolution.gather: _linear,
    convolution.scatter: _linear,
    pooling.window_max: _window_best,
    pooling.window_argmax: _window_best,
    pooling.window_pick: _window_pick,
    pooling.window_place: _window_place,
}
