"""The ONNX operators that stand for exactly one op, and the keys of an export's metadata."""

from tinynet.ir.tensor import Op
from tinynet.ops import activations as act
from tinynet.ops import pointwise as pw

SHAPES_KEY = "tinynet.input_shapes"  # metadata: the sizes that a model with free axes was built for
CLASSES_KEY = "tinynet.classes"  # metadata: the names of the classes, for the program that runs the file

# Each entry holds the op and, for each of the op's attributes, ONNX's name and default for it.
UNARY: dict[str, tuple[Op[...], dict[str, tuple[str, float]]]] = {
    "Abs": (pw.abs_, {}),
    "Asinh": (act.asinh, {}),
    "Cos": (pw.cos, {}),
    "Elu": (act.elu, {"alpha": ("alpha", 1.0)}),
    "Exp": (pw.exp, {}),
    "Floor": (pw.floor, {}),
    "Gelu": (act.gelu, {}),
    "HardSwish": (act.hard_swish, {}),
    "LeakyRelu": (act.leaky_relu, {"slope": ("alpha", 0.01)}),
    "Log": (pw.log, {}),
    "Mish": (act.mish, {}),
    "Relu": (act.relu, {}),
    "Selu": (act.selu, {}),
    "Sigmoid": (pw.sigmoid, {}),
    "Sin": (pw.sin, {}),
    "Softplus": (act.softplus, {}),
    "Softsign": (act.softsign, {}),
    "Sqrt": (pw.sqrt, {}),
    "Tanh": (pw.tanh, {}),
}
BINARY: dict[str, Op[...]] = {
    "Add": pw.add,
    "Sub": pw.subtract,
    "Mul": pw.multiply,
    "Div": pw.divide,
    "Max": pw.maximum,
    "Min": pw.minimum,
}
# For each gate of ONNX's recurrent operators, its position in PyTorch's order, which tinynet's layers have.
GATE_ORDERS = {"RNN": [0], "GRU": [1, 0, 2], "LSTM": [0, 3, 1, 2]}
COMPARISONS: dict[str, Op[...]] = {"Greater": pw.greater, "Equal": pw.equal}
