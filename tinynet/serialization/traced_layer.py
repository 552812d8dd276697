"""A layer as the ops and calls that its `forward` makes, so that it can do without its class."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tinynet.ir.size_reads import SizeReads
from tinynet.ir.tensor import Spec, Tensor, constant, input_
from tinynet.ir.variable import Variable
from tinynet.layers.base import Layer
from tinynet.layers.network import Network, call_inputs
from tinynet.layers.tracing import layer_output, trace_fingerprint
from tinynet.serialization.values import encode_all, is_built_in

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


def trace_layer(layer: Layer, specs: Specs, reads: SizeReads | None = None) -> Network:
    inputs = placeholders(specs)
    return Network(inputs, layer._trace(inputs) if reads is None else reads.observe(layer._trace, inputs))


class LayerTrace(NamedTuple):
    network: Network
    any_size: bool  # whether it also holds for other spatial sizes

    def fits(self, specs: Specs) -> bool:
        def outline(items: Specs) -> list[Any]:
            return [(len(spec.shape), spec.shape[:1]) for spec in items]

        return self.any_size and outline(specs) == outline(specs_of(self.network.inputs))


class TracedLayer(Layer):
    """Replays what another layer did. It refuses shapes for which that layer might have done something else.

    `frozen` takes the place of `recordings` while the layer is not trainable, if that made a difference.
    """

    def __init__(
        self,
        class_name: str,
        recordings: Sequence[LayerTrace],
        frozen: Sequence[LayerTrace] = (),
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.class_name, self.recordings, self.frozen = class_name, tuple(recordings), tuple(frozen)
        self.built_for = self.recordings[0].network.built_for

    def _check_change(self, name: str) -> None:
        raise AttributeError(
            f"{self.label} is a recorded layer, so its {name} cannot be set; "
            f"assign to layer.variables[name].value, for a name in {list(self.variables)}"
        )

    def recording(self, specs: Specs) -> LayerTrace:
        recordings = self.frozen if self.frozen and not self.trainable else self.recordings
        exact = [r for r in recordings if specs_of(r.network.inputs) == specs]
        if found := exact or [r for r in recordings if r.fits(specs)]:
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
    return layer.class_name if isinstance(layer, TracedLayer) else type(layer).__name__


def trace_of(layer: Layer, specs: Specs) -> LayerTrace:
    if isinstance(layer, TracedLayer):
        return layer.recording(specs)
    network, reads = trace_layer(layer, specs), SizeReads()
    trace_layer(layer, specs, reads)
    if reads.spatial:
        return LayerTrace(network, False)
    any_size = _same_at_other_sizes(layer, network, reads)
    # A layer may keep a tensor whose shape a later layer reads. That must be this shape, observed, and no probe's.
    trace_layer(layer, specs, SizeReads())
    return LayerTrace(network, any_size)


def recordings_by_flag(layer: Layer, specs: Specs) -> tuple[LayerTrace, LayerTrace]:
    """What a layer does while it is trainable, and while it is not: one recording twice, if `forward` does not care."""
    flag = layer.trainable
    network = trace_layer(layer, specs)
    vars(layer)["trainable"] = not flag  # not by assignment, which would reach the layers inside
    try:
        first, second = (trace_fingerprint(n.inputs, n.outputs) for n in (network, trace_layer(layer, specs)))
        other = None if first == second else trace_of(layer, specs)
    finally:
        vars(layer)["trainable"] = flag
    own = trace_of(layer, specs)
    return (own, other or own) if flag else (other or own, own)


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


def _same_at_other_sizes(layer: Layer, network: Network, reads: SizeReads) -> bool:
    """Whether, at each probed size, the layer reads and does the same again, or it and its recording both refuse.

    This finds a spatial size that has moved to the first axis, as by flattening, where it passes for the channels.
    """
    steps, specs = _steps(network), specs_of(network.inputs)
    for probe in _PROBES if any(len(spec.shape) > 1 for spec in specs) else ():
        shapes = ([probe(size, axis) if axis else size for axis, size in enumerate(spec.shape)] for spec in specs)
        probed = tuple(spec._replace(shape=tuple(shape)) for spec, shape in zip(specs, shapes, strict=True))
        again = SizeReads()
        try:
            layer.check_inputs(*placeholders(probed))
            if _steps(trace_layer(layer, probed, again)) != steps or again != reads:
                return False
        except Exception:  # users' code refuses in any way that it likes
            if again.first_axes != reads.first_axes[: len(again.first_axes)]:
                return False
            try:
                trace_layer(network, probed)
            except (ValueError, IndexError):
                continue
            return False
    return True
