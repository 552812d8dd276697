"""The settings of each shader."""

import math
from collections.abc import Container, Hashable, Sequence

from tinynet.backends.vulkan.contraction import CONTRACTIONS, contraction
from tinynet.backends.vulkan.device import Limits
from tinynet.backends.vulkan.expression import Code, Context, Group, Misaligned
from tinynet.backends.vulkan.patterns import count, dimensions, words
from tinynet.backends.vulkan.pipelines import Kernel, Operands
from tinynet.backends.vulkan.tiling import MAX_ROUNDS, Layout, parts
from tinynet.ir.tensor import Tensor
from tinynet.ops import pooling
from tinynet.ops.movement import MOVES, View, copies, embed, storage

WINDOWS = (pooling.window_max, pooling.window_argmax, pooling.window_pick, pooling.window_place)  # as in window.comp
THREADS = 128  # every device allows this many
FLAGS = 8  # checks that can run side by side; as a key, the words that hold their flags


def power_of_two(size: int) -> int:
    """The smallest that is not less than `size`."""
    return 1 << (size - 1).bit_length()


def _flat(shader: str, count_: int, code: Code, settings: dict[str, int]) -> Kernel:
    return Kernel(shader, THREADS, parts(count_, THREADS), code.inputs, code.outputs, settings, code.words)


def _map(code: Code, width: int) -> Kernel:
    group, limits = code.group, code.context.limits
    gated = any(member in code.context.homes for member in group.members)
    if gated:
        code.inputs.slot(FLAGS, FLAGS * limits.alignment)
    code.pointwise(width)
    settings = {"SIZE": group.size, "WIDTH": width, "FLAGS": FLAGS * gated, "FLAG_STRIDE": limits.alignment}
    return _flat("map", group.size // width, code, settings)


def _slots(code: Code, tensors: Sequence[Tensor]) -> list[int]:
    return [code.inputs.slot(storage(x), words(x, code.context.batch)) for x in tensors]


def _window(code: Code, node: Tensor) -> Kernel:
    if code.context.limits.units == 1 and math.prod(node.attrs["geometry"].weight_shape[2:]) > 4 * MAX_ROUNDS:
        raise ValueError(f"on a software device, a pooling window has at most {4 * MAX_ROUNDS:,} cells")
    settings = {"KIND": WINDOWS.index(node.op), "SIZE": code.group.size, "TAPS": _slots(code, node.inputs)[-1]}
    for letter, axis in zip("YX", node.attrs["geometry"].plane, strict=True):
        settings |= {f"{letter}_{name.upper()}": value for name, value in axis._asdict().items()}
    code.pointwise(1)
    return _flat("window", code.group.size, code, settings)


def _contract(code: Code, node: Tensor, width: int) -> Kernel:
    batch, tiling = code.context.batch, node.attrs["tiling"]
    c = contraction(node, batch)
    lay = Layout(c, tiling)
    settings = {name.upper(): value for name, value in tiling._asdict().items()} | {
        "FACTORS": _slots(code, node.inputs[1::-1] if c.swapped else node.inputs[:2])[1],
        "WORKGROUPS": lay.workgroups,
        "INTEGER": node.inputs[0].dtype == "int8",
        "TRANSPOSED": c.transposed,
        "GROUPS": c.groups,
        "N": c.n,
        "M0": c.m0,
        "K0": c.k0,
        "FACTOR_PER_TAP": c.per_tap,
        "ROUNDS": lay.rounds,
        "Y_CHECKED": bool(lay.y_checked),
        "X_CHECKED": bool(lay.x_checked),
        "IMAGE_WORDS": 4 if lay.image_quads else 1,
        "SKEW": c.start(c.x) % 4 if lay.image_quads else 0,
        "QUADS_ALONG_K": bool(lay.quads_along_k),
        "QUADS_ALONG_N": bool(lay.quads_along_n),
        "OUT_WORDS": width if lay.out_quads else 1,
        "OUT_PER_SPLIT": node.size // tiling.splits,
    }
    settings |= zip(("IMAGE_PER_GROUP", "IMAGE_PER_M0", "IMAGE_PER_K0"), c.image, strict=True)
    settings |= zip(("FACTOR_PER_GROUP", "FACTOR_PER_N", "FACTOR_PER_K0"), c.factor, strict=True)
    settings |= zip(("OUT_PER_GROUP", "OUT_PER_N", "OUT_PER_M0"), c.out, strict=True)
    for letter, number, extent, side in (("Y", 1, "HEIGHT", c.y), ("X", 2, "WIDTH", c.x)):
        settings |= {f"M{number}": side.m, f"K{number}": side.k, extent: side.size, f"OUT_{extent}": side.out}
        for name in ("per_m", "per_k", "offset", "taps", "stride", "dilation", "tap_step"):
            settings[f"{letter}_{name.upper()}"] = getattr(side, name)
        settings[f"{letter}_TAPS_CHECKED"] = c.transposed and (
            side.k * side.stride != side.taps or side.tap_step < side.stride
        )
    code.pointwise(settings["OUT_WORDS"])
    return Kernel("contract", lay.threads, lay.workgroups, code.inputs, code.outputs, settings, code.words)


def _reduce(code: Code, width: int) -> Kernel:
    group, limits = code.group, code.context.limits
    assert group.columns is not None
    columns_first = not group.rows or group.rows[0][0] > 1
    innermost = count((group.columns if columns_first else group.rows)[:1])
    if innermost % width or (width > 1 and not columns_first and (group.splits > 1 or group.size < 2**18)):
        raise Misaligned
    row_width, column_width = (1, width) if columns_first else (width, 1)
    rows, columns = count(group.rows) // row_width, parts(count(group.columns) // column_width, group.splits)
    # As many lanes as keep the device busy, and at least enough for loads to fill cache lines.
    wanted = max(
        parts(limits.units * 2048, rows * group.splits), 32 if columns_first else 1, parts(columns, MAX_ROUNDS)
    )
    neighbours = 1 if columns_first else min(power_of_two(rows), 8)
    lanes = min(power_of_two(wanted), power_of_two(parts(columns, 2)), limits.threads // neighbours)
    rows_at_once = max(neighbours, min(THREADS // lanes, power_of_two(rows)))
    turns = parts(columns, lanes)
    unroll = 1 if limits.units == 1 else 4 if turns % 4 == 0 or turns > 16 else 2 if turns % 2 == 0 else 1
    workgroups = parts(rows, rows_at_once) * group.splits
    settings = code.passes(row_width, column_width) | {
        "WORKGROUPS": workgroups,
        "ROWS": count(group.rows),
        "COLUMNS": count(group.columns),
        "ROW_WIDTH": row_width,
        "COLUMN_WIDTH": column_width,
        "LANES": lanes,
        "COLUMNS_FIRST": columns_first,
        "SPLITS": group.splits,
        "ROUNDS": parts(turns, unroll),
        "UNROLL": unroll,
    }
    return Kernel("reduce", lanes * rows_at_once, workgroups, code.inputs, code.outputs, settings, code.words)


def _whole(x: Tensor) -> View:
    return View(0, tuple(math.prod(x.shape[axis + 1 :]) for axis in range(len(x.shape))))


def _move(node: Tensor, batch: int, limits: Limits) -> list[Kernel]:
    boxes = copies(node, [_whole(x) for x in node.inputs], _whole(node))
    jobs = [(x, *box) for x, box in zip(node.inputs, boxes, strict=True)]
    kernels = []
    for x, shape, source, target in [(node, node.shape, _whole(node), _whole(node))] * (node.op is embed) + jobs:
        inputs, outputs = Operands(limits), Operands(limits)
        outputs.slot(node, words(node, batch))
        if x is not node:
            inputs.slot(storage(x), words(x, batch))
        sizes = (dimensions(node, batch)[0], *shape)
        settings = {"SIZE": math.prod(sizes), "ZEROS": x is node, "SOURCE": source.offset, "TARGET": target.offset}
        for name, values in (
            ("SIZE", sizes),
            ("SOURCE", (x.size, *source.strides)),
            ("TARGET", (node.size, *target.strides)),
        ):
            settings |= {f"{name}_{axis}": value for axis, value in enumerate(reversed(values))}
        kernels.append(Kernel("copy", THREADS, parts(settings["SIZE"], THREADS), inputs, outputs, settings))
    return kernels


def kernels_of(group: Group, context: Context, kept: Container[Tensor], flag: Hashable = None) -> list[Kernel]:
    """Four values a thread where every operand allows that, else one. Only data movers take several kernels."""
    node = group.producer
    if node is not None and node.op in MOVES:
        return _move(node, context.batch, context.limits)

    def build(width: int) -> Kernel:
        code = Code(context, group, kept, flag)
        if node is None:
            return _map(code, width) if group.columns is None else _reduce(code, width)
        return _contract(code, node, width) if node.op in CONTRACTIONS else _window(code, node)

    try:
        return [build(4)]
    except Misaligned:
        return [build(1)]


def transfer(limits: Limits, size: int, *operands: tuple[Hashable, int]) -> Kernel:
    """Copies rows of `size` words. Operands are (key, words): the target, the source, and perhaps a list of rows."""
    inputs, outputs = Operands(limits), Operands(limits)
    outputs.slot(*operands[0])
    slots = [inputs.slot(*operand) for operand in operands[1:]]
    settings = {"SIZE": size, "WIDTH": 1 if size % 4 else 4, "ORDERED": len(slots) > 1, "ORDER": slots[-1]}
    return Kernel("transfer", THREADS, 0, inputs, outputs, settings)
