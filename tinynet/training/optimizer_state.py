"""The variables that an optimizer's programs read and write."""

from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np

from tinynet.ir.tensor import Array
from tinynet.ir.variable import Variable


def _copied(variable: Variable) -> Variable:
    twin = Variable(variable.name, variable.shape)
    twin.value = variable.host()
    return twin


class OptimizerState:
    """Programs are compiled for this object and not for the optimizer, so a new optimizer can take both over."""

    def __init__(self) -> None:
        self.rate = Variable("lr", ())
        self.slots: dict[tuple[Variable, str], Variable] = {}
        self.scalars: dict[tuple[Variable | None, str], Variable] = {}
        self.leaders: dict[Variable, Variable] = {}  # parameters that have taken the same steps share one's scalars
        self.claimed: set[Variable] = set()  # the variables of its model
        self.revision = 0  # changes when the programs that were compiled for it no longer hold
        self.planning = False  # while the optimizer's formula is being traced

    @property
    def unused(self) -> bool:
        return not (self.claimed or self.slots or self.scalars)

    def slot(self, parameter: Variable, name: str) -> Variable:
        if (parameter, name) not in self.slots:
            self.slots[parameter, name] = Variable(name, parameter.shape)
        return self.slots[parameter, name]

    def scalar(self, parameter: Variable | None, name: str) -> Variable:
        key = (None if parameter is None else self.leaders[parameter], name)
        if key not in self.scalars:
            self.scalars[key] = Variable(name, ())
        return self.scalars[key]

    def regroup(self, moving: Collection[Variable]) -> None:
        """Part each group whose parameters will no longer step together, as when a layer is frozen."""
        leaders: dict[tuple[Variable | None, bool], Variable] = {}
        for parameter in dict.fromkeys([*self.leaders, *moving]):
            former = self.leaders.get(parameter)
            self.leaders[parameter] = leader = leaders.setdefault((former, parameter in moving), parameter)
            if former is not None and leader is parameter and leader is not former:
                self.revision += 1
                for (owner, name), shared in list(self.scalars.items()):
                    if owner is former:
                        self.scalar(leader, name).value = shared.value

    def copy(self) -> "OptimizerState":
        """The same values for the same parameters, in variables of its own."""
        twin = OptimizerState()
        twin.rate, twin.leaders, twin.claimed = _copied(self.rate), dict(self.leaders), set(self.claimed)
        twin.slots = {key: _copied(variable) for key, variable in self.slots.items()}
        twin.scalars = {key: _copied(variable) for key, variable in self.scalars.items()}
        return twin

    def reset(self) -> None:
        """Go back to before the first step, in the same variables."""
        for variable in (*self.slots.values(), *self.scalars.values()):
            variable.value = np.zeros(variable.shape, np.float32)

    def arrays(self, variables: Sequence[Variable]) -> dict[str, Array]:
        """Everything that it holds for a model with these variables, which are named by their positions."""
        places: dict[Variable | None, int] = {None: -1} | {variable: place for place, variable in enumerate(variables)}
        arrays = {"leaders": np.array([places.get(self.leaders.get(v), -1) for v in variables], np.int64)}
        for kind, held in (("slot", self.slots.items()), ("scalar", self.scalars.items())):
            arrays |= {f"{kind}.{places[p]}.{name}": v.value for (p, name), v in held if p in places}
        return arrays

    def prepare_restore(self, variables: Sequence[Variable], arrays: Mapping[str, Array]) -> Callable[[], None]:
        """Check a result of `arrays`, and give a function that replaces what this holds with it."""
        held = self.arrays(variables)
        if held.keys() == arrays.keys() and all(np.array_equal(held[key], arrays[key]) for key in held):
            return lambda: None  # so that its programs stay good
        owners: dict[str, Variable | None] = {"-1": None} | {str(place): v for place, v in enumerate(variables)}
        slots, scalars = {}, {}
        leaders = {v: owners[str(place)] for v, place in zip(variables, arrays["leaders"], strict=True)}
        for key in arrays.keys() - {"leaders"}:
            kind, place, name = key.split(".", 2)
            owner = owners[place]
            if kind == "slot" and owner is not None:
                variable = slots[owner, name] = Variable(name, owner.shape)
            else:
                variable = scalars[owner, name] = Variable(name, ())
            variable.value = arrays[key]
        pairs = sorted(leaders.items(), key=lambda pair: pair[0] is not pair[1])  # each leader ahead of its group

        def restore() -> None:
            self.slots, self.scalars = slots, scalars
            self.leaders = {variable: leader for variable, leader in pairs if leader is not None}
            self.revision += 1

        return restore
