"""tinynet: the fastest and simplest way to train a small network."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING

from tinynet import initializers, ops
from tinynet._util.threads import get_threads, set_threads
from tinynet.backends.base import Backend, Data, Executable, NonFiniteError
from tinynet.ir.tensor import Tensor
from tinynet.ir.variable import Variable
from tinynet.layers.activation import Activation, PReLU
from tinynet.layers.base import Layer
from tinynet.layers.linear import Dense
from tinynet.layers.tracing import Input
from tinynet.model import pickling as _pickling
from tinynet.model.loading import load, load_ncnn, load_onnx, load_tiny_dnn
from tinynet.model.model import Graph, Sequential
from tinynet.model.pickling import _unpickle as _unpickle  # pickles name it, so it must stay here
from tinynet.passes.program import Program

__version__ = "0.2.0"  # pyproject.toml reads it without importing the package, so it must stay a literal

if TYPE_CHECKING:
    from tinynet import datasets, pictures
    from tinynet.layers.attention import MultiHeadAttention, TransformerBlock
    from tinynet.layers.augmentation import GaussianNoise, Mixup, RandomBrightness, RandomContrast, RandomErasing
    from tinynet.layers.convolution import Conv1D, Conv2D, Conv3D
    from tinynet.layers.deconvolution import Deconv1D, Deconv2D, Deconv3D
    from tinynet.layers.elementwise import Add, Dropout, Normalize, Power, ScaleShift
    from tinynet.layers.embedding import Embedding, PositionEmbedding
    from tinynet.layers.geometric_augmentation import RandomAffine, RandomCrop, RandomFlip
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
    from tinynet.training import schedules
    from tinynet.training import scores as metrics
    from tinynet.training.checkpoints import Checkpoint
    from tinynet.training.early_stopping import EarlyStopping
    from tinynet.training.evaluation import Evaluation
    from tinynet.training.gradient_check import gradient_check
    from tinynet.training.history import History
    from tinynet.training.losses.base import Loss
    from tinynet.training.losses.classification import BinaryCrossEntropy, CrossEntropy
    from tinynet.training.losses.imbalanced import Dice, Focal
    from tinynet.training.losses.regression import MAE, MSE, Huber
    from tinynet.training.losses.spread import GaussianNLL, Quantile
    from tinynet.training.losses.structural import SSIM
    from tinynet.training.optimizers import SGD, Adagrad, Adam, Adamax, AdamW, Optimizer, RMSprop
    from tinynet.training.run import Run
    from tinynet.training.step import Step
    from tinynet.training.step_checkpoints import load_checkpoint, save_checkpoint
else:
    # Imported when they are first used, to keep `import tinynet` quick.
    _LAZY_MODULES = {
        "datasets": ".datasets",
        "metrics": ".training.scores",
        "pictures": ".pictures",
        "schedules": ".training.schedules",
    }

    _LAZY_NAMES = {
        ".layers.attention": ["MultiHeadAttention", "TransformerBlock"],
        ".layers.augmentation": ["GaussianNoise", "Mixup", "RandomBrightness", "RandomContrast", "RandomErasing"],
        ".layers.convolution": ["Conv1D", "Conv2D", "Conv3D"],
        ".layers.deconvolution": ["Deconv1D", "Deconv2D", "Deconv3D"],
        ".layers.elementwise": ["Add", "Dropout", "Normalize", "Power", "ScaleShift"],
        ".layers.embedding": ["Embedding", "PositionEmbedding"],
        ".layers.geometric_augmentation": ["RandomAffine", "RandomCrop", "RandomFlip"],
        ".layers.normalization": ["BatchNorm", "GroupNorm", "L2Norm", "LayerNorm", "LocalResponseNorm"],
        ".layers.pooling": [
            "AvgPool1D",
            "AvgPool2D",
            "AvgPool3D",
            "GlobalAvgPool1D",
            "GlobalAvgPool2D",
            "GlobalAvgPool3D",
            "GlobalMaxPool1D",
            "GlobalMaxPool2D",
            "GlobalMaxPool3D",
            "MaxPool1D",
            "MaxPool2D",
            "MaxPool3D",
            "Subsample2D",
        ],
        ".layers.recurrent": ["GRU", "LSTM", "RNN"],
        ".layers.shaping": ["Concat", "Crop1D", "Crop2D", "Flatten", "Reshape", "Slice", "ZeroPad1D", "ZeroPad2D"],
        ".layers.table": ["ConnectionTable"],
        ".layers.upsampling": [
            "AvgUnpool1D",
            "AvgUnpool2D",
            "MaxUnpool1D",
            "MaxUnpool2D",
            "MaxUnpool3D",
            "PixelShuffle",
            "Upsample1D",
            "Upsample2D",
        ],
        ".training.checkpoints": ["Checkpoint"],
        ".training.early_stopping": ["EarlyStopping"],
        ".training.evaluation": ["Evaluation"],
        ".training.gradient_check": ["gradient_check"],
        ".training.history": ["History"],
        ".training.losses.base": ["Loss"],
        ".training.losses.classification": ["BinaryCrossEntropy", "CrossEntropy"],
        ".training.losses.imbalanced": ["Dice", "Focal"],
        ".training.losses.regression": ["MAE", "MSE", "Huber"],
        ".training.losses.spread": ["GaussianNLL", "Quantile"],
        ".training.losses.structural": ["SSIM"],
        ".training.optimizers": ["SGD", "Adagrad", "Adam", "Adamax", "AdamW", "Optimizer", "RMSprop"],
        ".training.run": ["Run"],
        ".training.step": ["Step"],
        ".training.step_checkpoints": ["load_checkpoint", "save_checkpoint"],
    }

    def __getattr__(name: str) -> object:
        path = _LAZY_MODULES.get(name) or next((path for path, names in _LAZY_NAMES.items() if name in names), None)
        if path is None:
            raise AttributeError(f"module 'tinynet' has no attribute {name!r}")
        if path.startswith(".training"):
            import_module(".model.training_pickles", __name__)  # registers how the objects of training are pickled
        module = import_module(path, __name__)
        globals()[name] = value = module if name in _LAZY_MODULES else getattr(module, name)
        _pickling.register_public(value, __name__, name)
        return value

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
    "GaussianNoise",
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
    "Mixup",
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
    "RandomAffine",
    "RandomBrightness",
    "RandomContrast",
    "RandomCrop",
    "RandomErasing",
    "RandomFlip",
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
