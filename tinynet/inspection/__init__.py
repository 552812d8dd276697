"""Looking into a model: its layers as a table or a drawing, their outputs and gradients, and their times."""

from tinynet.inspection.activations import layer_images, layer_outputs
from tinynet.inspection.attribution import grad_cam, gradient, saliency
from tinynet.inspection.graphviz_export import to_graphviz
from tinynet.inspection.profiling import Profile, profile
from tinynet.inspection.summary import one_line, summarize

__all__ = [
    "Profile",
    "grad_cam",
    "gradient",
    "layer_images",
    "layer_outputs",
    "one_line",
    "profile",
    "saliency",
    "summarize",
    "to_graphviz",
]
