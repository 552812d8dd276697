"""tinynet: the fastest and simplest way to train a small network."""

import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from tinynet import initializers, ops
from tinynet._util.threads import get_threads, set_threads
from tinynet.backends.base import Backend, Data, Executable, NonFiniteError
from tinynet.ir.tensor import Tensor
from tinynet.ir.variable import Variable
from tinynet.layers.activation import Activation, PReLU
from tinynet.layers.attention import MultiHeadAttention, TransformerBlock
from tinynet.layers.base import Layer
from tinynet.layers.convolution import Conv1D, Conv2D, Conv3D
from tinynet.layers.deconvolution import Deconv1D, Deconv2D, Deconv3D
from tinynet.layers.elementwise import Add, Dropout, Normalize, Power, ScaleShift
from tinynet.layers.embedding import Embedding, PositionEmbedding
from tinynet.layers.linear import Dense
from tinynet.layers.normalization import BatchNorm, GroupNorm, L2Norm, LayerNorm, LocalResponseNorm
from tinynet.layers.pooling import (
    AvgPool1D,
    AvgPool2D,
    AvgPool3D,
    GlobalAvgPool1D,
    GlobalAvgPool2D,
    GlobalAvgPool3D,
    GlobalMaxPool1D,
    GlobalMaxPool2D,
    GlobalMaxPool3D,
    MaxPool1D,
    MaxPool2D,
    MaxPool3D,
    Subsample2D,
)
from tinynet.layers.recurrent import GRU, LSTM, RNN
from tinynet.layers.shaping import Concat, Crop1D, Crop2D, Flatten, Reshape, Slice, ZeroPad1D, ZeroPad2D
from tinynet.layers.table import ConnectionTable
from tinynet.layers.tracing import Input
from tinynet.layers.upsampling import (
    AvgUnpool1D,
    AvgUnpool2D,
    MaxUnpool1D,
    MaxUnpool2D,
    MaxUnpool3D,
    PixelShuffle,
    Upsample1D,
    Upsample2D,
)
from tinynet.model import pickling as _pickling
from tinynet.model.loading import load, load_ncnn, load_onnx, load_tiny_dnn
from tinynet.model.model import Graph, Sequential
from tinynet.model.pickling import _unpickle as _unpickle  # pickles name it, so it must stay here
from tinynet.passes.program import Program
from tinynet.training.checkpoints import Checkpoint
from tinynet.training.early_stopping import EarlyStopping
from tinynet.training.evaluation import Evaluation
from tinynet.training.gradient_check import gradient_check
from tinynet.training.history import History
from tinynet.training.losses.base import Loss
from tinynet.training.losses.classification import BinaryCrossEntropy, CrossEntropy
from tinynet.training.losses.regression import MAE, MSE, Huber
from tinynet.training.optimizers import SGD, Adagrad, Adam, Adamax, AdamW, Optimizer, RMSprop
from tinynet.training.run import Run
from tinynet.training.step import Step
from tinynet.training.step_checkpoints import load_checkpoint, save_checkpoint

__version__ = "0.1.0"  # pyproject.toml reads it without importing the package, so it must stay a literal

if TYPE_CHECKING:
    from tinynet import datasets, pictures
    from tinynet.training import schedules
    from tinynet.training import scores as metrics
    from tinynet.training.losses.imbalanced import Dice, Focal
    from tinynet.training.losses.spread import GaussianNLL, Quantile
    from tinynet.training.losses.structural import SSIM
else:
    # Imported when they are first used, to keep `import tinynet` quick.
    _LATER = {
        "datasets": ".datasets",
        "metrics": ".training.scores",
        "pictures": ".pictures",
        "schedules": ".training.schedules",
    }

    _LATER_CLASSES = {
        "Dice": ".training.losses.imbalanced",
        "Focal": ".training.losses.imbalanced",
        "GaussianNLL": ".training.losses.spread",
        "Quantile": ".training.losses.spread",
        "SSIM": ".training.losses.structural",
    }

    def __getattr__(name: str) -> ModuleType | type:
        if name in _LATER_CLASSES:
            return _pickling.register_class(getattr(import_module(_LATER_CLASSES[name], __name__), name))
        if name not in _LATER:
            raise AttributeError(f"module 'tinynet' has no attribute {name!r}")
        return import_module(_LATER[name], __name__)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "GRU",
    "LSTM",
    "MAE",
    "MSE",
    "RNN",
    "SGD",
    "SSIM",
    "Activation",
    "Adagrad",
    "Adam",
    "AdamW",
    "Adamax",
    "Add",
    "AvgPool1D",
    "AvgPool2D",
    "AvgPool3D",
    "AvgUnpool1D",
    "AvgUnpool2D",
    "Backend",
    "BatchNorm",
    "BinaryCrossEntropy",
    "Checkpoint",
    "Concat",
    "ConnectionTable",
    "Conv1D",
    "Conv2D",
    "Conv3D",
    "Crop1D",
    "Crop2D",
    "CrossEntropy",
    "Data",
    "Deconv1D",
    "Deconv2D",
    "Deconv3D",
    "Dense",
    "Dice",
    "Dropout",
    "EarlyStopping",
    "Embedding",
    "Evaluation",
    "Executable",
    "Flatten",
    "Focal",
    "GaussianNLL",
    "GlobalAvgPool1D",
    "GlobalAvgPool2D",
    "GlobalAvgPool3D",
    "GlobalMaxPool1D",
    "GlobalMaxPool2D",
    "GlobalMaxPool3D",
    "Graph",
    "GroupNorm",
    "History",
    "Huber",
    "Input",
    "L2Norm",
    "Layer",
    "LayerNorm",
    "LocalResponseNorm",
    "Loss",
    "MaxPool1D",
    "MaxPool2D",
    "MaxPool3D",
    "MaxUnpool1D",
    "MaxUnpool2D",
    "MaxUnpool3D",
    "MultiHeadAttention",
    "NonFiniteError",
    "Normalize",
    "Optimizer",
    "PReLU",
    "PixelShuffle",
    "PositionEmbedding",
    "Power",
    "Program",
    "Quantile",
    "RMSprop",
    "Reshape",
    "Run",
    "ScaleShift",
    "Sequential",
    "Slice",
    "Step",
    "Subsample2D",
    "Tensor",
    "TransformerBlock",
    "Upsample1D",
    "Upsample2D",
    "Variable",
    "ZeroPad1D",
    "ZeroPad2D",
    "datasets",
    "get_threads",
    "gradient_check",
    "initializers",
    "load",
    "load_checkpoint",
    "load_ncnn",
    "load_onnx",
    "load_tiny_dnn",
    "metrics",
    "ops",
    "pictures",
    "save_checkpoint",
    "schedules",
    "set_threads",
]

_pickling.register(sys.modules[__name__], ops)
