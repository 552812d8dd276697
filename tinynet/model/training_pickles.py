"""The pickled forms of optimizers, losses, schedules and a model's training state. See `pickling`.

Importing this module registers them. That happens before a user can hold any such object: when a public name of
`tinynet.training` is first looked up, and when a model first needs its training state.
"""

import copyreg
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable
from tinynet.model.pickling import READERS, PickleReduction, reduction, register_public
from tinynet.training import schedules
from tinynet.training.evaluation import Evaluation
from tinynet.training.history import History
from tinynet.training.losses.base import FunctionLoss, LossSum
from tinynet.training.losses.classification import BinaryCrossEntropy, CrossEntropy
from tinynet.training.losses.regression import MAE, MSE, Huber
from tinynet.training.optimizer_state import OptimizerState
from tinynet.training.optimizers import Adam
from tinynet.training.state import TrainingState

# Training makes objects of these classes itself, so a user may hold one without ever having looked up its class.
_MADE_BY_TRAINING = (Adam, Evaluation, History, BinaryCrossEntropy, CrossEntropy, Huber, MAE, MSE)


def training_record(state: TrainingState) -> dict[str, Any]:
    """What a pickle keeps of a model's training state. The rest of it is caches."""
    return {"history": state.history, "optimizer": state.optimizer, "epochs": state.epochs}


def restore_training_state(record: Mapping[str, Any]) -> TrainingState:
    """The state for a `training_record`. An empty record gives that of a new model."""
    return TrainingState(**record)


def _reduce_optimizer_state(state: OptimizerState) -> PickleReduction:
    """The arrays that a checkpoint would hold, and the variables that they name by position."""
    owners = (owner for owner, _ in (*state.slots, *state.scalars) if owner is not None)
    variables = list(dict.fromkeys([*state.leaders, *owners]))
    return reduction("optimizer_state", state.rate.host(), variables, state.arrays(variables), list(state.claimed))


def _read_optimizer_state(
    rate: Array, variables: Sequence[Variable], arrays: Mapping[str, Array], claimed: Sequence[Variable]
) -> OptimizerState:
    state = OptimizerState()
    state.prepare_restore(variables, arrays)()
    state.rate.value = rate
    state.claimed.update(claimed)
    return state


def _reduce_schedule(schedule: Any) -> PickleReduction:
    return reduction("schedule", type(schedule).__name__, dataclasses.asdict(schedule))


def _register() -> None:
    for cls in _MADE_BY_TRAINING:
        register_public(cls, "tinynet", cls.__name__)
    for name in schedules.__all__:
        copyreg.pickle(getattr(schedules, name), _reduce_schedule)
    copyreg.pickle(OptimizerState, _reduce_optimizer_state)
    copyreg.pickle(LossSum, lambda loss: reduction("loss_sum", loss.addends))
    copyreg.pickle(FunctionLoss, lambda loss: reduction("loss_function", loss.function))
    READERS.update(
        optimizer_state=_read_optimizer_state,
        schedule=lambda name, settings: getattr(schedules, name)(**settings),
        loss_sum=LossSum,
        loss_function=FunctionLoss,
    )


_register()
