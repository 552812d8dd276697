"""Decoding an untrusted tiny-dnn model into plain records.

A file holds each layer's type and settings; for a graph, its connections; and then each layer's type and weights.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

from tinynet._util.paths import LFS_POINTER, LFS_START
from tinynet.interop.common.untrusted import MAX_NODES, errors_located
from tinynet.interop.tiny_dnn.archives import Archive, BinaryArchive, JsonArchive, binary_layout
from tinynet.interop.tiny_dnn.cells import CELLS
from tinynet.ir.tensor import Array, Shape

T = TypeVar("T")
MAX_JSON_BYTES = 2**27  # JSON takes many times its size in memory, and a second or so for this much
_MAX_CONNECTIONS = 5 * MAX_NODES
HEAD_BYTES = 1024  # of a file, which tell its format


class LayerRecord(NamedTuple):
    """A layer's type, and its settings by their names in the file. Shapes are (depth, height, width)."""

    kind: str
    settings: dict[str, Any]


class Connection(NamedTuple):
    """An edge from an output of one layer to an input of another."""

    source: int
    target: int
    source_port: int
    target_port: int


class ModelRecord(NamedTuple):
    """A whole file. `weights` has the flat arrays of each layer, and is None if the file has none."""

    layers: list[LayerRecord]
    connections: list[Connection]
    inputs: list[int]
    outputs: list[int]
    weights: list[list[Array]] | None


def _at_most(limit: int, items: Iterable[T], what: str) -> Iterator[T]:
    for count, item in enumerate(items):
        if count == limit:
            raise ValueError(f"it has more {what} than the limit of {limit:,}")
        yield item


def _dimensions(archive: Archive) -> Shape:
    return tuple(archive.size(name) for name in ("width", "height", "depth"))[::-1]


def _table(archive: Archive, name: str) -> Array | None:
    table = archive.child(name)
    rows, columns = table.size("rows"), table.size("cols")
    if rows or columns:
        return table.array("connection", bool).reshape(rows, columns).astype(bool)
    table.text("connection")  # "all"
    return None


def _choice(archive: Archive, name: str) -> bool:
    """Whether an enumeration of two members has the second."""
    if (value := archive.size(name)) > 1:
        raise ValueError(f"{name!r} should be 0 or 1, not {value}")
    return bool(value)


def _cell(archive: Archive, name: str) -> LayerRecord:
    cell = archive.child(next(filter(archive.has, CELLS), name))  # In JSON it is named after its type.
    if (kind := cell.text("type")) not in CELLS:
        raise ValueError(f"{kind!r} is not a recurrent cell")
    return LayerRecord(kind, _settings(cell, _DENSE))


_READERS: dict[str, Callable[[Archive, str], Any]] = {
    "size": lambda archive, name: archive.size(name),
    "real": lambda archive, name: archive.real(name),
    "flag": lambda archive, name: archive.flag(name),
    "reals": lambda archive, name: archive.array(name, float),
    "shape": lambda archive, name: _dimensions(archive.child(name)),
    "shapes": lambda archive, name: list(map(_dimensions, _at_most(MAX_NODES, archive.items(name), "inputs"))),
    "choice": _choice,
    "table": _table,
    "cell": _cell,
}

# Each type's fields in the order of writing, as name:reader. A name alone is a size.
_IMAGE = "in_size:shape"
_DENSE = "in_size out_size has_bias:flag"
_WINDOW = f"{_IMAGE} window_width window_height out_channels connection_table:table pad_type:choice has_bias:flag"
_CONVOLUTION = f"{_WINDOW} w_stride h_stride"
_POOLING = f"{_IMAGE} pool_size_x pool_size_y stride_x stride_y ceil_mode:flag pad_type:choice"
_FIELDS = {
    "input": "shape:shape",
    "fully_connected": _DENSE,
    "q_fully_connected": _DENSE,
    "conv": f"{_CONVOLUTION} w_dilation h_dilation",
    **dict.fromkeys(("q_conv", "deconv", "q_deconv"), _CONVOLUTION),
    "avepool": _POOLING,
    "maxpool": _POOLING,
    "aveunpool": f"{_IMAGE} pool_size stride",
    "maxunpool": f"{_IMAGE} unpool_size stride",
    "global_average_pooling": "in_shape:shape",
    "batchnorm": "in_spatial_size in_channels epsilon:real momentum:real phase:choice mean:reals variance:reals",
    "l2norm": "in_spatial_size in_channels epsilon:real scale:real",
    "lrn": "in_shape:shape size alpha:real beta:real region:choice",
    "dropout": "in_size dropout_rate:real phase:choice",
    "linear": "in_size scale:real bias:real",
    "power": f"{_IMAGE} factor:real scale:real",
    "zero_pad": f"{_IMAGE} w_pad_size h_pad_size",
    "elementwise_add": "num_args dim",
    "concat": "in_size:shapes",
    "slice": f"{_IMAGE} slice_type:choice num_outputs",
    "recurrent_layer": "seq_len cell:cell",
    **dict.fromkeys(("sigmoid", "asinh", "tanh", "relu", "softmax", "tanh_scaled", "softsign"), _IMAGE),
    "leaky_relu": f"{_IMAGE} epsilon:real",
    "elu": f"{_IMAGE} alpha:real",
    "selu": f"{_IMAGE} lambda:real alpha:real",
    "softplus": f"{_IMAGE} beta:real threshold:real",
}
_LATER_FIELDS = {"w_dilation": 1, "h_dilation": 1, "ceil_mode": False}  # which JSON from before 2018 lacks


def _settings(archive: Archive, fields: str) -> dict[str, Any]:
    settings = {}
    for field in fields.split():
        name, _, reader = field.partition(":")
        is_absent = name in _LATER_FIELDS and not archive.has(name)
        settings[name] = _LATER_FIELDS[name] if is_absent else _READERS[reader or "size"](archive, name)
    return settings


def _layer(archive: Archive, number: int) -> LayerRecord:
    kind = archive.text("type")
    if "<" in kind:
        raise ValueError(
            f"its layer type {kind!r} is from tiny-dnn 1.0.0a3 or earlier; build the network in tinynet, save the "
            "weights in C++ with `stream << net`, and read them with load_weights"
        )
    if kind not in _FIELDS:
        raise ValueError(f"layer {number} has the type {kind!r}, which tinynet does not know as a layer of tiny-dnn")
    with errors_located(f"layer {number} ({kind})"):
        return LayerRecord(kind, _settings(archive, _FIELDS[kind]))


def _array_count(layer: LayerRecord) -> int:
    """How many arrays of weights a layer saves."""
    if cell := layer.settings.get("cell"):
        return len(CELLS[cell.kind].parameter_names(has_bias=cell.settings["has_bias"]))
    if "has_bias" in layer.settings:
        return 2 if layer.settings["has_bias"] else 1
    return 2 if layer.kind in ("avepool", "aveunpool") else 0


def _weights(archive: Archive, layer: LayerRecord, number: int) -> list[Array]:
    with errors_located(f"the weights of layer {number} ({layer.kind})"):
        entry = archive.child(f"value{number}")
        if (kind := entry.text("type")) != layer.kind:
            raise ValueError(f"they are marked as those of {kind!r}")
        return [entry.array(f"value{n}", float) for n in range(_array_count(layer))]


def _topology(graph: Archive) -> tuple[list[Connection], list[int], list[int]]:
    connections = [
        Connection(*(item.size(f"tuple_element{n}", wide=True) for n in range(len(Connection._fields))))
        for item in _at_most(_MAX_CONNECTIONS, graph.items("connections"), "connections")
    ]
    inputs, outputs = (list(map(int, _at_most(MAX_NODES, graph.array(n, int), n))) for n in ("in_nodes", "out_nodes"))
    return connections, inputs, outputs


def _model(archive: Archive) -> ModelRecord:
    layers = [_layer(item, n) for n, item in enumerate(_at_most(MAX_NODES, archive.items("nodes"), "layers"))]
    if not layers:
        raise ValueError("it has no layers")
    if isinstance(archive, JsonArchive):
        is_graph = archive.has("graph")
    else:
        is_graph = archive.remaining > 0 and not archive.starts_with_text(layers[0].kind)
    chain = [Connection(n, n + 1, 0, 0) for n in range(len(layers) - 1)], [0], [len(layers) - 1]
    topology = _topology(archive.child("graph")) if is_graph else chain
    has_weights = archive.has("value0") if isinstance(archive, JsonArchive) else archive.remaining > 0
    weights = [_weights(archive, layer, n) for n, layer in enumerate(layers)] if has_weights else None
    if isinstance(archive, BinaryArchive) and archive.remaining:
        raise ValueError(f"{archive.remaining:,} bytes follow the end of the model")
    return ModelRecord(layers, *topology, weights)


def _is_json(head: bytes) -> bool:
    """Whether a file starts as JSON does, in any of the encodings that an editor may have saved."""
    return head.translate(None, b"\0\xef\xbb\xbf\xfe\xff \t\r\n").startswith(b'{"')


def looks_like_model(head: bytes) -> bool:
    """Whether a file that starts with these bytes may be a tiny-dnn model."""
    return binary_layout(head) is not None or _is_json(head)


def parse(data: bytes) -> ModelRecord:
    """Decode a model in any of the three formats, from a build of tiny-dnn with float or with double."""
    if layout := binary_layout(data):
        try:
            return _model(BinaryArchive(data, *layout, "f"))
        except ValueError as error:  # Only a successful reading tells the width of the real numbers.
            try:
                return _model(BinaryArchive(data, *layout, "d"))
            except ValueError:
                raise error from None
    if data.startswith(LFS_START):
        raise ValueError(f"it is {LFS_POINTER}")
    if _is_json(data[:HEAD_BYTES]):
        if len(data) > MAX_JSON_BYTES:
            raise ValueError(
                f"it has {len(data):,} bytes, over the limit of {MAX_JSON_BYTES:,} for JSON; save it as binary"
            )
        if (archive := JsonArchive.parse(data)).has("nodes"):
            return _model(archive)
    raise ValueError(
        "it holds no tiny-dnn network in JSON, binary or portable binary form. Weights alone cannot be loaded so: "
        "save with content_type::weights_and_model, or read text weights with net.load_weights"
    )
