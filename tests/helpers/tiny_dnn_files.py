"""Small networks in tiny-dnn's terms, and a writer of its formats.

A network is the structure of a JSON file, with fields in the order of writing. tests/data/tiny_dnn_outputs.json holds
what tiny-dnn (commit c0f576f5) computed after loading each network from JSON, for `inputs`. The other formats that it
then saved were equal to this writer's, byte for byte.
"""

import json
import math
import struct
from typing import NamedTuple

import numpy as np

VALID, SAME = 0, 1
SEQUENCE_LENGTH = 3


def values(count, salt):
    """Numbers from -1 to 1 that are exact in float32 and in text."""
    return [((n * n * 7 + n * 29 + salt * 13) % 65 - 32) / 32 for n in range(count)]


def shape(depth, height=1, width=1):
    return {"width": width, "height": height, "depth": depth}


def vector(size):
    return shape(1, 1, size)


def layer(kind, *array_sizes, **settings):
    """The settings of a layer, and the sizes of its arrays of weights."""
    return {"type": kind, **settings}, array_sizes


def dense(inputs, outputs, bias=True, kind="fully_connected"):
    return layer(kind, inputs * outputs, *[outputs] * bias, in_size=inputs, out_size=outputs, has_bias=bias)


def conv(size, channels, kernel, pad=VALID, stride=(1, 1), dilation=(1, 1), table=None, bias=True, kind="conv"):
    connections = {"rows": 0, "cols": 0, "connection": "all"}
    if table:
        connections = {"rows": size[0], "cols": channels, "connection": [c == "1" for c in table]}
    settings = {
        "in_size": shape(*size),
        "window_width": kernel[1],
        "window_height": kernel[0],
        "out_channels": channels,
    }
    settings |= {"connection_table": connections, "pad_type": pad, "has_bias": bias}
    settings |= {"w_stride": stride[1], "h_stride": stride[0]}
    settings |= {"w_dilation": dilation[1], "h_dilation": dilation[0]} if kind == "conv" else {}
    return layer(kind, size[0] * channels * math.prod(kernel), *[channels] * bias, **settings)


def pool(kind, size, window, stride, ceil=False, pad=VALID):
    arrays = (size[0] * math.prod(window), size[0]) if kind == "avepool" else ()
    settings = {"pool_size_x": window[1], "pool_size_y": window[0], "stride_x": stride[1], "stride_y": stride[0]}
    return layer(kind, *arrays, in_size=shape(*size), **settings, ceil_mode=ceil, pad_type=pad)


def recurrent(kind, inputs, units, bias=True):
    counts = {"rnn_cell": (1, 2, 2), "gru_cell": (3, 3, 3), "lstm_cell": (4, 4, 4)}[kind]
    arrays = [inputs * units] * counts[0] + [units * units] * counts[1] + [units] * counts[2] * bias
    cell = {"type": kind, "in_size": inputs, "out_size": units, "has_bias": bias}
    return layer("recurrent_layer", *arrays, seq_len=SEQUENCE_LENGTH, **{kind: cell})


def batch_norm(cells, channels):
    statistics = {"mean": values(channels, 1), "variance": [1.5 + v for v in values(channels, 2)]}
    return layer(
        "batchnorm", in_spatial_size=cells, in_channels=channels, epsilon=0.125, momentum=0.75, phase=1, **statistics
    )


class Network(NamedTuple):
    """The sizes of the inputs, the layers and, for a graph, its connections, input layers and output layers."""

    input_sizes: list
    layers: list
    graph: tuple | None = None

    @property
    def is_recurrent(self):
        return any(settings["type"] == "recurrent_layer" for settings, _ in self.layers)

    def inputs(self):
        """For each input, the rows of a batch: two samples, or the steps of one sequence."""
        rows = SEQUENCE_LENGTH if self.is_recurrent else 2
        return [np.reshape(values(rows * size, 50 + n), (rows, size)) for n, size in enumerate(self.input_sizes)]

    def content(self, weights=True):
        content = {"nodes": [settings for settings, _ in self.layers]}
        if self.graph:
            edges = [{f"tuple_element{n}": number for n, number in enumerate(edge)} for edge in self.graph[0]]
            content["graph"] = {"connections": edges, "in_nodes": self.graph[1], "out_nodes": self.graph[2]}
        for number, (settings, sizes) in enumerate(self.layers if weights else []):
            arrays = {f"value{n}": values(size, 3 * number + n) for n, size in enumerate(sizes)}
            content[f"value{number}"] = {"type": settings["type"], **arrays}
        return content

    def text_weights(self):
        content, numbers = self.content(), []
        for number, settings in enumerate(content["nodes"]):
            for array in [*content[f"value{number}"].values()][1:] + [
                settings.get(k, []) for k in ("mean", "variance")
            ]:
                numbers += array
        return "".join(f"{number:.8g} " for number in numbers)


def binary(item, order="<", real="f", size="I"):
    """cereal's binary form of JSON content."""
    if isinstance(item, dict):
        return b"".join(binary(value, order, real, "Q" if key == "graph" else size) for key, value in item.items())
    if isinstance(item, str):
        return binary(len(item), order, real, "Q") + item.encode()
    if isinstance(item, list):
        return binary(len(item), order, real, "Q") + b"".join(binary(value, order, real, size) for value in item)
    return struct.pack(order + {bool: "B", int: size, float: real}[type(item)], item)


ENCODINGS = {
    "json": lambda content: json.dumps(content, indent=1).encode(),
    "binary": binary,
    "portable": lambda content: b"\1" + binary(content),
    "big-endian": lambda content: b"\0" + binary(content, ">"),
    "double": lambda content: binary(content, real="d"),
    "utf-16": lambda content: json.dumps(content).encode("utf-16"),
}


def _activations(size):
    plain = [layer(kind, in_size=vector(size)) for kind in ("asinh", "softsign", "tanh")]
    return [
        layer("linear", in_size=size, scale=-2.5, bias=0.25),
        *plain,
        layer("selu", in_size=vector(size), **{"lambda": 1.25, "alpha": 1.5}),
        layer("leaky_relu", in_size=vector(size), epsilon=0.5),
        layer("elu", in_size=vector(size), alpha=2.0),
        layer("softplus", in_size=vector(size), beta=2.0, threshold=1.0),
        layer("dropout", in_size=size, dropout_rate=0.25, phase=1),
        layer("power", in_size=vector(size), factor=1.5, scale=-2.0),
        layer("softplus", in_size=vector(size), beta=1.0, threshold=20.0),
        layer("tanh_scaled", in_size=vector(size)),
        dense(size, size),
    ]


NETWORKS = {
    "classifier": Network(
        [2 * 6 * 9],
        [
            conv((2, 6, 9), 3, (2, 4), SAME, table="101011"),
            batch_norm(54, 3),
            layer("relu", in_size=shape(3, 6, 9)),
            pool("avepool", (3, 6, 9), (2, 3), (2, 1)),
            pool("maxpool", (3, 3, 7), (2, 3), (2, 2), pad=SAME),
            dense(24, 4),
            layer("sigmoid", in_size=vector(4)),
            layer("softmax", in_size=vector(4)),
        ],
    ),
    "strides": Network(
        [2 * 11 * 12],
        [
            conv((2, 11, 12), 2, (2, 3), dilation=(2, 2), bias=False),
            conv((2, 9, 8), 2, (3, 4), SAME, stride=(2, 2)),
            pool("maxpool", (2, 5, 4), (3, 3), (2, 2), ceil=True),
        ],
    ),
    "edges": Network(
        [2 * 6 * 7],
        [
            layer("zero_pad", in_size=shape(2, 6, 7), w_pad_size=1, h_pad_size=0),
            pool("avepool", (2, 6, 9), (2, 3), (3, 4), ceil=True),
            pool("avepool", (2, 3, 3), (3, 1), (1, 1), pad=SAME),
        ],
    ),
    "decoder": Network(
        [3],
        [
            dense(3, 8, bias=False),
            conv((2, 2, 2), 3, (2, 3), stride=(1, 2), table="110011", kind="deconv"),
            conv((3, 3, 6), 2, (4, 3), SAME, stride=(2, 1), kind="deconv"),
            layer("aveunpool", 18, 2, in_size=shape(2, 6, 6), pool_size=3, stride=2),
            pool("maxpool", (2, 13, 13), (4, 4), (4, 4)),
        ],
    ),
    "unpooling": Network(
        [4],
        [
            layer("aveunpool", 4, 2, in_size=shape(2, 1, 2), pool_size=2, stride=2),
            layer("maxunpool", in_size=shape(2, 2, 4), unpool_size=2, stride=2),
            dense(90, 2),
        ],
    ),
    "norms": Network(
        [5 * 2 * 2],
        [
            layer("lrn", in_shape=shape(5, 2, 2), size=3, alpha=2.0, beta=0.75, region=0),
            layer("lrn", in_shape=shape(5, 2, 2), size=2, alpha=3.0, beta=0.5, region=0),
            layer("l2norm", in_spatial_size=4, in_channels=5, epsilon=0.5, scale=3.0),
            layer("softmax", in_size=shape(5, 2, 2)),
            layer("global_average_pooling", in_shape=shape(5, 2, 2)),
            batch_norm(5, 1),
        ],
    ),
    "activations": Network([8], _activations(8)),
    "graph": Network(
        [5 * 2 * 2, 3],
        [
            layer("input", shape=vector(3)),
            dense(3, 8),
            layer("input", shape=shape(5, 2, 2)),
            layer("slice", in_size=shape(5, 2, 2), slice_type=1, num_outputs=2),
            layer("elementwise_add", num_args=2, dim=8),
            layer("concat", in_size=[shape(3, 2, 2), shape(2, 4, 1)]),
        ],
        ([(2, 3, 0, 0), (3, 4, 0, 1), (3, 5, 1, 0), (4, 5, 0, 1), (1, 4, 0, 0), (0, 1, 0, 0)], [2, 0], [5, 1]),
    ),
    "rnn": Network([2], [dense(2, 3), recurrent("rnn_cell", 3, 4), dense(4, 2)]),
    "gru": Network([2], [recurrent("gru_cell", 2, 3)]),
    "lstm": Network([2], [recurrent("lstm_cell", 2, 3), recurrent("rnn_cell", 3, 2, bias=False)]),
}

# tiny-dnn's quantized dense layer does not build, so the known outputs for it come from calling its kernel.
QUANTIZED = {
    "quantized_conv": Network([32], [conv((2, 4, 4), 4, (3, 3), table="10110111", kind="q_conv")]),
    "quantized_deconv": Network([18], [conv((2, 3, 3), 2, (3, 3), stride=(2, 2), table="1011", kind="q_deconv")]),
    "quantized_same": Network([24], [conv((2, 3, 4), 3, (3, 3), SAME, kind="q_deconv")]),
    "quantized_dense": Network([9], [dense(9, 5, kind="q_fully_connected")]),
}
