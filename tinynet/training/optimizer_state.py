"""The variables that an optimizer's programs read and write."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable


def _copied(variable: Variable) -> Variable:
    duplicate = Variable(variable.name, variable.shape)
    duplicate.value = variable.host()
    return duplicate


class OptimizerState:
    """An optimizer's variables. Programs are compiled for this object, so a new optimizer can take over both.

    A slot has the shape of its parameter, such as Adam's mean. A scalar depends only on the number of steps taken, such
    as Adam's bias correction. Parameters that have taken the same steps form a group, and share the scalars of one of
    them, their leader.
    """

    def __init__(self) -> None:
        self.rate = Variable("lr", ())
        self.slots: dict[tuple[Variable, str], Variable] = {}
        self.scalars: dict[tuple[Variable | None, str], Variable] = {}
        self.leaders: dict[Variable, Variable] = {}  # The leader of each parameter's group.
        self.claimed: set[Variable] = set()  # The variables of the model that it belongs to.
        self.revision = 0  # Incremented when the programs compiled for this object become invalid.
        self.planning = False  # True while the optimizer's formula is being traced.

    @property
    def unused(self) -> bool:
        """Whether no step has been planned with it yet."""
        return not (self.claimed or self.slots or self.scalars)

    def slot(self, parameter: Variable, name: str) -> Variable:
        """Return a parameter's slot of this name, creating it as zeros if need be."""
        if (parameter, name) not in self.slots:
            self.slots[parameter, name] = Variable(name, parameter.shape)
        return self.slots[parameter, name]

    def scalar(self, parameter: Variable | None, name: str) -> Variable:
        """Return the scalar of this name for a parameter's group or, with None, for the whole optimizer."""
        key = (None if parameter is None else self.leaders.get(parameter, parameter), name)
        if key not in self.scalars:
            self.scalars[key] = Variable(name, ())
        return self.scalars[key]

    def regroup(self, updated: Collection[Variable]) -> None:
        """Split each group of which only some parameters will be updated from now on, as when a layer is frozen."""
        # A new group is the parameters that had one leader and are all updated, or all not. Its first one leads it.
        leaders: dict[tuple[Variable | None, bool], Variable] = {}
        for parameter in dict.fromkeys([*self.leaders, *updated]):
            old_leader = self.leaders.get(parameter)
            self.leaders[parameter] = leader = leaders.setdefault((old_leader, parameter in updated), parameter)
            if old_leader is not None and leader is parameter and leader is not old_leader:
                # The group has split off, and starts with copies of the old group's scalars.
                self.revision += 1
                for (owner, name), shared in list(self.scalars.items()):
                    if owner is old_leader:
                        self.scalar(leader, name).value = shared.value

    def copy(self) -> "OptimizerState":
        """Return the same state for the same parameters, in new variables."""
        duplicate = OptimizerState()
        duplicate.rate, duplicate.leaders, duplicate.claimed = _copied(self.rate), dict(self.leaders), set(self.claimed)
        duplicate.slots = {key: _copied(variable) for key, variable in self.slots.items()}
        duplicate.scalars = {key: _copied(variable) for key, variable in self.scalars.items()}
        return duplicate

    def reset(self) -> None:
        """Return to the state before the first step, keeping the variables so that programs stay valid."""
        for variable in (*self.slots.values(), *self.scalars.values()):
            variable.value = np.zeros(variable.shape, np.float32)

    def arrays(self, variables: Sequence[Variable]) -> dict[str, Array]:
        """Return the state for these variables, as "leaders", "slot.<position>.<name>" and "scalar.<position>.<name>".

        A position is an index into `variables`, and −1 stands for none. The names are part of the checkpoint format.
        """
        positions: dict[Variable | None, int] = {None: -1} | {
            variable: position for position, variable in enumerate(variables)
        }
        arrays = {"leaders": np.array([positions.get(self.leaders.get(v), -1) for v in variables], np.int64)}
        for kind, held in (("slot", self.slots.items()), ("scalar", self.scalars.items())):
            arrays |= {f"{kind}.{positions[p]}.{name}": v.value for (p, name), v in held if p in positions}
        return arrays

    def prepare_restore(self, variables: Sequence[Variable], arrays: Mapping[str, Array]) -> Callable[[], None]:
        """Check a result of `arrays`, and return a function that replaces the state with it and cannot fail."""
        held = self.arrays(variables)
        if held.keys() == arrays.keys() and all(np.array_equal(held[key], arrays[key]) for key in held):
            return lambda: None  # Keeping the variables keeps the compiled programs valid.
        owners: dict[str, Variable | None] = {"-1": None} | {str(position): v for position, v in enumerate(variables)}
        slots, scalars = {}, {}
        leaders = {v: owners[str(position)] for v, position in zip(variables, arrays["leaders"], strict=True)}
        for key in arrays.keys() - {"leaders"}:
            kind, position, name = key.split(".", 2)
            owner = owners[position]
            if kind == "slot" and owner is not None:
                variable = slots[owner, name] = Variable(name, owner.shape)
            else:
                variable = scalars[owner, name] = Variable(name, ())
            variable.value = arrays[key]
        pairs = sorted(leaders.items(), key=lambda pair: pair[0] is not pair[1])  # `regroup` needs the leaders first.

        def restore() -> None:
            self.slots, self.scalars = slots, scalars
            self.leaders = {variable: leader for variable, leader in pairs if leader is not None}
            self.revision += 1

        return restore
