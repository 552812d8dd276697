"""A layer as the ops and calls that its `forward` makes, so that it can do without its class."""

import dis
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from tinynet.graph.tensor import Spec, Tensor, constant, input_
from tinynet.graph.variable import Variable
from tinynet.layers.base import Layer, layer_output
from tinynet.layers.network import Network, call_inputs
from tinynet.storage.values import encode_all, is_built_in

Specs = tuple[Spec, ...]

# New spatial sizes from old ones: even and odd, one axis at a time, very large and very small.
_PROBES: tuple[Callable[[int, int], int], ...] = (
    lambda size, axis: size * 2,
    lambda size, axis: size + 1,
    lambda size, axis: size * (3 if axis == 1 else 1),
    lambda size, axis: size * 16,
    lambda size, axis: max(size // 2, 1),
)


def specs_of(tensors: Sequence[Tensor]) -> Specs:
    return tuple(x.spec for x in tensors)


def placeholders(specs: Specs) -> list[Tensor]:
    """Like `Input`s, but a layer may also be given a tensor that is the same for every sample."""
    return [Tensor(input_, (), {"shape": spec.shape}, *spec) for spec in specs]


def record(layer: Layer, specs: Specs) -> Network:
    inputs = placeholders(specs)
    return Network(inputs, layer._trace(inputs))


class Recording(NamedTuple):
    network: Network
    any_size: bool  # whether it also holds for other spatial sizes

    def fits(self, specs: Specs) -> bool:
        def outline(items: Specs) -> list[Any]:
            return [(len(spec.shape), spec.shape[:1]) for spec in items]

        return self.any_size and outline(specs) == outline(specs_of(self.network.inputs))


class RecordedLayer(Layer):
    """Replays what another layer did. It refuses shapes for which that layer might have done something else."""

    def __init__(self, class_name: str, recordings: Sequence[Recording], *, name: str | None = None) -> None:
        super().__init__(name=name)
        self.class_name, self.recordings = class_name, tuple(recordings)
        self.built_for = self.recordings[0].network.built_for

    def _check_change(self, name: str) -> None:
        raise AttributeError(
            f"{self.label} is a recorded layer, so its {name} cannot be set; "
            f"assign to layer.variables[name].value, for a name in {list(self.variables)}"
        )

    def recording(self, specs: Specs) -> Recording:
        exact = [r for r in self.recordings if specs_of(r.network.inputs) == specs]
        if found := exact or [r for r in self.recordings if r.fits(specs)]:
            return found[0]
        known = " or ".join(" and ".join(str(x.shape) for x in r.network.inputs) for r in self.recordings)
        raise ValueError(
            f"the ops of this {self.class_name} were recorded for {known} and may not hold for other shapes; "
            "build the model with the class itself and call load_weights"
        )

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self.recording(specs_of(inputs)).network.forward(*inputs)

    @property
    def kind(self) -> str:
        return self.class_name.lower()

    def __repr__(self) -> str:
        return f"<recorded {self.class_name} {self.name!r}>"


def class_name(layer: Layer) -> str:
    return layer.class_name if isinstance(layer, RecordedLayer) else type(layer).__name__


def recording_of(layer: Layer, specs: Specs) -> Recording:
    if isinstance(layer, RecordedLayer):
        return layer.recording(specs)
    network = record(layer, specs)
    return Recording(network, not _reads_sizes(layer) and _same_at_other_sizes(layer, network))


def _steps(network: Network) -> list[Any]:
    """What a network does, apart from the shapes that follow from that."""
    numbers = {node: number for number, node in enumerate([*network.inputs, *network.nodes])}

    def action(node: Tensor) -> Any:
        if node.op is constant:
            return node.shape, node.attrs["value"].tobytes()
        if node.op is not layer_output:
            return id(node) if isinstance(node, Variable) else (node.op, encode_all(node.attrs))
        call = node.attrs["call"]
        layer = call.layer
        if is_built_in(layer) and not layer.variables:  # which `forward` may make anew each time
            layer = type(layer), encode_all(layer.settings())
        return layer, call.training, node.attrs["position"]

    steps = [(action(node), [numbers[x] for x in call_inputs(node)]) for node in network.nodes]
    return [steps, [numbers[y] for y in network.outputs], network.single_output]


def _same_at_other_sizes(layer: Layer, network: Network) -> bool:
    """Whether, at each probed size, the layer does the same again, or it and its recording both refuse."""
    steps, specs = _steps(network), specs_of(network.inputs)
    for probe in _PROBES if any(len(spec.shape) > 1 for spec in specs) else ():
        shapes = ([probe(size, axis) if axis else size for axis, size in enumerate(spec.shape)] for spec in specs)
        probed = tuple(spec._replace(shape=tuple(shape)) for spec, shape in zip(specs, shapes, strict=True))
        try:
            layer.check_inputs(*placeholders(probed))
            if _steps(record(layer, probed)) != steps:
                return False
        except Exception:  # users' code refuses in any way that it likes
            try:
                record(network, probed)
            except (ValueError, IndexError):
                continue
            return False
    return True


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _instructions(inner)


def _reads_sizes(layer: Layer) -> bool:
    """Whether users' code behind `forward` looks at a size other than the channels.

    Probing alone would miss a branch for one particular size.
    """
    functions: list[Any] = [type(layer).forward]
    for function in functions:
        if not isinstance(function, FunctionType) or str(function.__module__).startswith("tinynet."):
            continue
        code = list(_instructions(function.__code__))
        for before, this, after in zip(code, code[1:], code[2:], strict=False):
            if this.opname == "LOAD_ATTR" and this.argval in ("shape", "size") and before.argval != "self":
                if after.argval != 0:
                    return True
            elif isinstance(this.argval, str):
                scopes = vars(layer), function.__globals__, *map(vars, type(layer).__mro__)
                named = (scope.get(this.argval) for scope in scopes)
                functions += [f for f in named if isinstance(f, FunctionType) and f not in functions]
    return False
