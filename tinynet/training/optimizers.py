"""Optimizers: each is one formula in ops, with PyTorch's definitions and defaults."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

from tinynet import checks, ops
from tinynet.graph.tensor import Tensor
from tinynet.graph.variable import Variable

Updates = dict[Variable, Tensor]


class Optimizer(ABC):
    """Holds the learning rate and the state for the parameters of one model."""

    def __init__(self, lr: float, weight_decay: float) -> None:
        self.rate = Variable("lr", ())
        self.lr = lr
        self.weight_decay = checks.real(weight_decay, "weight_decay", 0)
        self.slots: dict[tuple[Variable | None, str], Variable] = {}
        self._parameters: set[Variable] = set()

    @property
    def lr(self) -> float:
        """The learning rate; it may be set between steps."""
        return self._lr

    @lr.setter
    def lr(self, value: float) -> None:
        self.rate.value = self._lr = checks.real(value, "lr", 0, 1e38)

    def slot(self, parameter: Variable | None, name: str) -> Variable:
        """State that starts at zero: in the shape of a parameter, or one number for the whole optimizer."""
        if (parameter, name) not in self.slots:
            self.slots[parameter, name] = Variable(name, () if parameter is None else parameter.shape)
        return self.slots[parameter, name]

    def updates(self, gradients: Mapping[Variable, Tensor]) -> Updates:
        """New values for the parameters and for the optimizer's own state."""
        if self._parameters and self._parameters.isdisjoint(gradients):
            raise ValueError("this optimizer holds the state of another model's parameters; make one for each model")
        self._parameters.update(gradients)
        updates: Updates = {}
        for parameter, gradient in gradients.items():
            if self.weight_decay:
                gradient = gradient + self.weight_decay * parameter
            updates[parameter] = self.step(parameter, gradient, self.rate, updates)
        return updates

    @abstractmethod
    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        """The parameter's new value. New values of slots go into `updates`."""


class SGD(Optimizer):
    """Gradient descent, with optional momentum, Nesterov's look-ahead and weight decay."""

    def __init__(
        self, lr: float = 1e-3, momentum: float = 0.0, *, nesterov: bool = False, weight_decay: float = 0.0
    ) -> None:
        super().__init__(lr, weight_decay)
        self.momentum = checks.real(momentum, "momentum", 0, 1)
        self.nesterov = checks.flag(nesterov, "nesterov")
        if nesterov and not momentum:
            raise ValueError("nesterov=True needs a momentum above 0")

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        if self.momentum:
            slot = self.slot(parameter, "velocity")
            velocity = updates[slot] = self.momentum * slot + gradient
            gradient = gradient + self.momentum * velocity if self.nesterov else velocity
        return parameter + -lr * gradient


class Adam(Optimizer):
    """Adam (Kingma and Ba, 2015). `weight_decay` is added to the gradient."""

    def __init__(
        self,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        *,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        super().__init__(lr, weight_decay)
        first, second = (checks.real(beta, "each of betas", 0, 1) for beta in betas)
        self.betas = first, second
        self.eps = checks.real(eps, "eps", 1e-30)

    def _average(
        self, owner: Variable | None, name: str, value: Tensor | float, beta: float, updates: Updates
    ) -> Tensor:
        slot = self.slot(owner, name)
        return updates.setdefault(slot, slot + (1 - beta) * (value - slot))

    def step(self, parameter: Variable, gradient: Tensor, lr: Tensor, updates: Updates) -> Tensor:
        first, second = self.betas
        mean = self._average(parameter, "mean", gradient, first, updates)
        square = self._average(parameter, "square", gradient * gradient, second, updates)
        # The same averages of the constant 1 are the corrections 1 − beta^t, without the cancellation.
        mean_weight = self._average(None, "mean_weight", 1.0, first, updates)
        square_weight = self._average(None, "square_weight", 1.0, second, updates)
        return parameter + (-lr / mean_weight) * (mean / (ops.sqrt(square) * (1 / ops.sqrt(square_weight)) + self.eps))
