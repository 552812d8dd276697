"""The ids of ncnn's layer parameters, and the codes that some of them take, for the exporter and the importer alike.

A .param file gives each parameter as `id=value`, and the meaning of an id depends on the layer type. The names follow
ncnn's operator reference. The 1-D layer types use the ids for the width, the left and the right.
"""

from enum import IntEnum
from types import MappingProxyType
from typing import NamedTuple

UNSET = -233  # the value that stands for "not given" where 0 has another meaning
SAME_PADDING = {"same": -233, "same_lower": -234}  # pad values that ask ncnn to work out the padding
HINTS = (30, 31)  # Any layer may have these hints about shapes and precision. They change no result.


class AxisIds(NamedTuple):
    """The ids of a parameter that has a value for each spatial axis."""

    width: int
    height: int
    depth: int


class Size(IntEnum):
    """The shape of Input, MemoryData and Reshape."""

    W = 0
    H = 1
    C = 2
    D = 11


# For each rank, the ids of a shape's sizes, outermost axis first.
SIZE_IDS = {1: (Size.W,), 2: (Size.H, Size.W), 3: (Size.C, Size.H, Size.W), 4: (Size.C, Size.D, Size.H, Size.W)}


class LinearParam:
    """The ids that InnerProduct, the convolutions and the deconvolutions have in common."""

    NUM_OUTPUT = 0
    INT8_SCALE_TERM = 8
    ACTIVATION_TYPE = 9
    ACTIVATION_PARAMS = 10


class InnerProductParam(LinearParam):
    BIAS_TERM = 1
    WEIGHT_DATA_SIZE = 2


class ConvolutionParam(LinearParam):
    """Convolution and Deconvolution, with their DepthWise, 1D and 3D variants."""

    KERNEL = AxisIds(1, 11, 21)
    DILATION = AxisIds(2, 12, 22)
    STRIDE = AxisIds(3, 13, 23)
    PAD_BEGIN = AxisIds(4, 14, 24)
    PAD_END = AxisIds(15, 16, 17)
    BIAS_TERM = 5
    WEIGHT_DATA_SIZE = 6
    GROUP = 7
    PAD_VALUE = 18  # convolutions only
    OUTPUT_PAD = AxisIds(18, 19, 20)  # deconvolutions only
    OUTPUT_SIZE = AxisIds(20, 21, 22)  # 1-D and 2-D deconvolutions only
    OUTPUT_SIZE_3D = AxisIds(25, 26, 27)


class Int8Scales(IntEnum):
    """Codes of `LinearParam.INT8_SCALE_TERM`. Only the DepthWise types tell PER_GROUP from PER_TENSOR."""

    NONE = 0
    PER_GROUP = 1
    PER_TENSOR = 2
    PER_GROUP_REQUANTIZED = 101  # "Requantized" layers also store a scale for their output.
    PER_TENSOR_REQUANTIZED = 102


class ActivationType(IntEnum):
    NONE = 0
    RELU = 1
    LEAKY_RELU = 2
    CLIP = 3
    SIGMOID = 4
    MISH = 5
    HARD_SWISH = 6


class GemmParam:
    ALPHA = 0
    BETA = 1
    TRANS_B = 3
    CONSTANT_B = 5
    CONSTANT_C = 6
    CONSTANT_M = 7
    CONSTANT_N = 8
    CONSTANT_K = 9
    BROADCAST_TYPE_C = 10


class GemmBias(IntEnum):
    """Codes of `GemmParam.BROADCAST_TYPE_C`."""

    NONE = -1
    PER_COLUMN = 4


class PoolingParam:
    TYPE = 0
    KERNEL = AxisIds(1, 11, 21)
    STRIDE = AxisIds(2, 12, 22)
    PAD_BEGIN = AxisIds(3, 13, 23)
    PAD_END = AxisIds(14, 15, 16)
    GLOBAL = 4
    PAD_MODE = 5
    COUNT_INCLUDE_PAD = 6


class PoolingType(IntEnum):
    MAX = 0
    AVERAGE = 1


class PoolingPadMode(IntEnum):
    FULL = 0  # The output size is rounded up.
    VALID = 1  # The output size is rounded down.
    SAME_UPPER = 2
    SAME_LOWER = 3


class InterpParam:
    RESIZE_TYPE = 0
    HEIGHT_SCALE = 1
    WIDTH_SCALE = 2
    OUTPUT_HEIGHT = 3
    OUTPUT_WIDTH = 4
    ALIGN_CORNERS = 6


class ResizeType(IntEnum):
    NEAREST = 1
    BILINEAR = 2
    BICUBIC = 3


class BinaryOpParam:
    OP_TYPE = 0
    WITH_SCALAR = 1
    SCALAR = 2


class BinaryType(IntEnum):
    ADD = 0
    SUB = 1
    MUL = 2
    DIV = 3
    MAX = 4
    MIN = 5
    POW = 6
    RSUB = 7
    RDIV = 8


class UnaryOpParam:
    OP_TYPE = 0


class UnaryType(IntEnum):
    ABS = 0
    NEG = 1
    FLOOR = 2
    CEIL = 3
    SQUARE = 4
    SQRT = 5
    RSQRT = 6
    EXP = 7
    LOG = 8
    SIN = 9
    COS = 10
    RECIPROCAL = 15
    TANH = 16


class EltwiseParam:
    OP_TYPE = 0
    COEFFICIENTS = 1


class EltwiseType(IntEnum):
    PROD = 0
    SUM = 1
    MAX = 2


class ReductionParam:
    OPERATION = 0
    REDUCE_ALL = 1
    COEFFICIENT = 2
    AXES = 3
    KEEPDIMS = 4
    FIXED_AXES = 5  # ncnn's "fixbug0": the axes are in the current numbering.


class ReductionType(IntEnum):
    SUM = 0
    ABS_SUM = 1
    SQUARE_SUM = 2
    MEAN = 3
    MAX = 4


class SoftmaxParam:
    AXIS = 0
    FIXED_AXIS = 1  # ncnn's "fixbug0": the axis is in the current numbering.


class PaddingParam:
    HEIGHT = (0, 1)  # top and bottom
    WIDTH = (2, 3)  # left and right
    DEPTH = (7, 8)  # front and behind
    TYPE = 4
    VALUE = 5


class PaddingType(IntEnum):
    CONSTANT = 0
    REPLICATE = 1
    REFLECT = 2


class BatchNormParam:
    CHANNELS = 0
    EPS = 1


class GroupNormParam:
    GROUP = 0
    CHANNELS = 1
    EPS = 2
    AFFINE = 3


class InstanceNormParam:
    CHANNELS = 0
    EPS = 1
    AFFINE = 2


class LayerNormParam:
    AFFINE_SIZE = 0
    EPS = 1
    AFFINE = 2


class LRNParam:
    REGION_TYPE = 0
    LOCAL_SIZE = 1
    ALPHA = 2
    BETA = 3
    BIAS = 4


class ScaleParam:
    SIZE = 0
    BIAS_TERM = 1


class ReLUParam:
    SLOPE = 0


class PReLUParam:
    NUM_SLOPE = 0


class ClipParam:
    MIN = 0
    MAX = 1


class ELUParam:
    ALPHA = 0


class SELUParam:
    ALPHA = 0
    LAMBDA = 1


class GELUParam:
    FAST = 0


class HardSigmoidParam:
    ALPHA = 0
    BETA = 1


class HardSwishParam:
    ALPHA = 0
    BETA = 1


class ThresholdParam:
    THRESHOLD = 0


class DropoutParam:
    SCALE = 0


class ConcatParam:
    AXIS = 0


class CropParam:
    """A crop has either `STARTS`, `ENDS` and `AXES`, or the others. Those are by `Size`."""

    OFFSET = MappingProxyType({Size.W: 0, Size.H: 1, Size.C: 2, Size.D: 13})
    OUTPUT_SIZE = MappingProxyType({Size.W: 3, Size.H: 4, Size.C: 5, Size.D: 14})
    END_OFFSET = MappingProxyType({Size.W: 6, Size.H: 7, Size.C: 8, Size.D: 15})
    STARTS = 9
    ENDS = 10
    AXES = 11


class SliceParam:
    SIZES = 0
    AXIS = 1
    INDICES = 2


class ExpandDimsParam:
    AXES = 3


class SqueezeParam:
    AXES = 3


class FlipParam:
    AXES = 0


class PermuteParam:
    ORDER_TYPE = 0


class PixelShuffleParam:
    UPSCALE_FACTOR = 0


class ShuffleChannelParam:
    GROUP = 0
    REVERSE = 1


class EmbedParam:
    NUM_OUTPUT = 0
    INPUT_DIM = 1
    BIAS_TERM = 2
    WEIGHT_DATA_SIZE = 3


class MatMulParam:
    TRANS_B = 0


class RecurrentParam:
    """RNN, GRU and LSTM."""

    NUM_OUTPUT = 0
    WEIGHT_DATA_SIZE = 1
    DIRECTION = 2
    HIDDEN_SIZE = 3  # LSTM only


class MemoryDataParam:
    LOAD_TYPE = 21
