"""tinynet: the fastest and simplest way to train a small network."""

from tinynet import datasets, initializers, ops, pictures
from tinynet.backends.base import Backend, Data, Executable, NonFiniteError
from tinynet.graph.program import Program
from tinynet.graph.tensor import Tensor
from tinynet.graph.variable import Variable
from tinynet.layers.activation import Activation
from tinynet.layers.base import Input, Layer
from tinynet.layers.linear import Conv1D, Conv2D, Deconv1D, Deconv2D, Dense
from tinynet.layers.normalization import BatchNorm
from tinynet.layers.pooling import AvgPool1D, AvgPool2D, MaxPool1D, MaxPool2D, Upsample2D
from tinynet.layers.shaping import Flatten, Reshape
from tinynet.layers.table import ConnectionTable
from tinynet.models import Graph, Sequential, load
from tinynet.training.losses import MAE, MSE, BinaryCrossEntropy, CrossEntropy, Loss
from tinynet.training.optimizers import SGD, Adam, Optimizer

__all__ = [
    "MAE",
    "MSE",
    "SGD",
    "Activation",
    "Adam",
    "AvgPool1D",
    "AvgPool2D",
    "Backend",
    "BatchNorm",
    "BinaryCrossEntropy",
    "ConnectionTable",
    "Conv1D",
    "Conv2D",
    "CrossEntropy",
    "Data",
    "Deconv1D",
    "Deconv2D",
    "Dense",
    "Executable",
    "Flatten",
    "Graph",
    "Input",
    "Layer",
    "Loss",
    "MaxPool1D",
    "MaxPool2D",
    "NonFiniteError",
    "Optimizer",
    "Program",
    "Reshape",
    "Sequential",
    "Tensor",
    "Upsample2D",
    "Variable",
    "datasets",
    "initializers",
    "load",
    "ops",
    "pictures",
]
