"""Finding the parameters that an optimizer's `lr_factors` and `weight_decay_on` single out."""

from collections.abc import Sequence

from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.serialization.paths import layer_paths, no_such_layer, variable_paths
from tinynet.training.optimizers import Optimizer, Treatment


def treatments(optimizer: Optimizer, update: Sequence[Layer]) -> dict[Variable, Treatment]:
    """Return the treatment of the variables of the updated models and layers, or nothing if all are treated alike."""
    if not optimizer.lr_factors and optimizer.weight_decay_on == "all":
        return {}
    from tinynet.layers.normalization import Affine  # A model without such layers need not load them.

    named = [(path, layer) for root in update for path, layer in [(root.label, root), *layer_paths(root).items()]]
    factors = {variable: 1.0 for root in update for variable in variable_paths(root).values()}
    wanted = optimizer.lr_factors or {}
    if unknown := wanted.keys() - dict(named).keys():
        raise ValueError(f"lr_factors: {no_such_layer(min(unknown), dict(named))}")
    for path, layer in named:  # Outer layers come first, so the factor of one inside replaces theirs.
        if path in wanted:
            factors |= dict.fromkeys(variable_paths(layer).values(), wanted[path])
    of_norms = {variable for _, layer in named if isinstance(layer, Affine) for variable in layer.variables.values()}

    def decays(variable: Variable) -> bool:
        is_weight = len(variable.shape) > 1 and variable not in of_norms and "bias" not in variable.name
        return is_weight or optimizer.weight_decay_on == "all"

    return {variable: Treatment(factor, decays(variable)) for variable, factor in factors.items()}
