"""Traces of layers: the ops and layer calls that a `forward` makes, which can be saved without the layer's class.

A trace is made for one set of input shapes. It also holds for other spatial sizes only if `forward` does not depend on
them, which `trace_of` finds out by watching what it reads and by tracing it at other sizes.
"""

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

# The other sizes at which a layer is traced, from each spatial size and its axis: an even size, the other parity,
# another aspect ratio, a very large size and a small one.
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
    """Inputs with these specs. Unlike those from `Input`, they may be unbatched, as a layer's inputs may."""
    return [Tensor(input_, (), {"shape": spec.shape}, *spec) for spec in specs]


def trace_layer(layer: Layer, specs: Specs, reads: SizeReads | None = None) -> Network:
    """Run a layer's `forward` on new inputs with these specs. `reads` collects the sizes that it looks at."""
    inputs = placeholders(specs)
    return Network(inputs, layer._trace(inputs) if reads is None else reads.observe(layer._trace, inputs))


class LayerTrace(NamedTuple):
    """What a layer computes for one set of input specs."""

    network: Network
    any_size: bool  # whether it also holds for other spatial sizes

    def fits(self, specs: Specs) -> bool:
        """Whether the trace holds for inputs with these specs, which differ from its own."""

        def ranks_and_channels(items: Specs) -> list[Any]:
            return [(len(spec.shape), spec.shape[:1]) for spec in items]

        return self.any_size and ranks_and_channels(specs) == ranks_and_channels(specs_of(self.network.inputs))


class TracedLayer(Layer):
    """A layer that replays the traces of another. The manual and the file format call it a recorded layer.

    It refuses shapes for which the original might have computed something else. While it is not trainable it uses
    `frozen_traces`, which is empty unless the original's `forward` depended on that flag.
    """

    def __init__(
        self,
        class_name: str,
        traces: Sequence[LayerTrace],
        frozen_traces: Sequence[LayerTrace] = (),
        *,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name)
        self.class_name = class_name
        self.traces, self.frozen_traces = tuple(traces), tuple(frozen_traces)
        self.built_for = self.traces[0].network.built_for

    def _check_change(self, name: str) -> None:
        raise AttributeError(
            f"{self.label} is a recorded layer, so its {name} cannot be set; "
            f"assign to layer.variables[name].value, for a name in {list(self.variables)}"
        )

    def trace_for(self, specs: Specs) -> LayerTrace:
        """The trace that was made for these specs, or else one that holds at any size."""
        traces = self.frozen_traces if self.frozen_traces and not self.trainable else self.traces
        exact = [trace for trace in traces if specs_of(trace.network.inputs) == specs]
        if found := exact or [trace for trace in traces if trace.fits(specs)]:
            return found[0]
        known = " or ".join(" and ".join(str(x.shape) for x in trace.network.inputs) for trace in self.traces)
        raise ValueError(
            f"the ops of this {self.class_name} were recorded for {known} and may not hold for other shapes; "
            "build the model with the class itself and call load_weights"
        )

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        return self.trace_for(specs_of(inputs)).network.forward(*inputs)

    @property
    def kind(self) -> str:
        return self.class_name.lower()

    def __repr__(self) -> str:
        return f"<recorded {self.class_name} {self.name!r}>"


def class_name(layer: Layer) -> str:
    """The name of a layer's class or, for a traced layer, of the original's."""
    return layer.class_name if isinstance(layer, TracedLayer) else type(layer).__name__


def trace_of(layer: Layer, specs: Specs) -> LayerTrace:
    """A layer's trace for these specs, and whether it holds at other spatial sizes."""
    if isinstance(layer, TracedLayer):
        return layer.trace_for(specs)
    network, reads = trace_layer(layer, specs), SizeReads()
    trace_layer(layer, specs, reads)
    if reads.spatial:
        return LayerTrace(network, False)
    any_size = _same_at_other_sizes(layer, network, reads)
    # A layer may store a tensor whose shape a later layer reads. Trace once more, so that the stored tensor has the
    # real size, not that of the last probe, and so that reading its shape is still observed.
    trace_layer(layer, specs, SizeReads())
    return LayerTrace(network, any_size)


def trainable_and_frozen_traces(layer: Layer, specs: Specs) -> tuple[LayerTrace, LayerTrace]:
    """A layer's trace while it is trainable, and while it is not. They are one object if `forward` ignores the flag."""
    trainable = layer.trainable
    network = trace_layer(layer, specs)
    vars(layer)["trainable"] = not trainable  # an assignment would also set the flags of the layers inside
    try:
        flipped = trace_layer(layer, specs)
        same = trace_fingerprint(network.inputs, network.outputs) == trace_fingerprint(flipped.inputs, flipped.outputs)
        flipped_trace = None if same else trace_of(layer, specs)
    finally:
        vars(layer)["trainable"] = trainable
    current = trace_of(layer, specs)
    other = flipped_trace or current
    return (current, other) if trainable else (other, current)


def _shapeless_fingerprint(network: Network) -> list[Any]:
    """A value that is equal for networks with the same ops, settings, layers and connections, whatever their sizes."""
    numbers = {node: number for number, node in enumerate([*network.inputs, *network.nodes])}

    def operation(node: Tensor) -> Any:
        if node.op is constant:
            return node.shape, node.attrs["value"].tobytes()
        if node.op is not layer_output:
            return id(node) if isinstance(node, Variable) else (node.op, encode_all(node.attrs))
        call = node.attrs["call"]
        layer = call.layer
        if is_built_in(layer) and not layer.variables:  # `forward` may create such a layer anew in each trace
            layer = type(layer), encode_all(layer.settings())
        return layer, call.training, node.attrs["position"]

    steps = [(operation(node), [numbers[x] for x in call_inputs(node)]) for node in network.nodes]
    return [steps, [numbers[y] for y in network.outputs], network.single_output]


def _resized(spec: Spec, probe: Callable[[int, int], int]) -> Spec:
    return spec._replace(shape=tuple(probe(size, axis) if axis else size for axis, size in enumerate(spec.shape)))


def _refuses(network: Network, specs: Specs) -> bool:
    try:
        trace_layer(network, specs)
    except (ValueError, IndexError):
        return True
    return False


def _same_at_other_sizes(layer: Layer, network: Network, reads: SizeReads) -> bool:
    """Whether, at each probed size, the layer reads the same sizes and makes the same ops, or it and its trace fail.

    `SizeReads` takes the first axis for the channels. Probing finds a spatial size that has moved there, as it does
    when a tensor is flattened.
    """
    specs = specs_of(network.inputs)
    fingerprint = _shapeless_fingerprint(network)
    if all(len(spec.shape) <= 1 for spec in specs):
        return True
    for probe in _PROBES:
        probed_specs = tuple(_resized(spec, probe) for spec in specs)
        probed_reads = SizeReads()
        try:
            layer.check_inputs(*placeholders(probed_specs))
            probed = _shapeless_fingerprint(trace_layer(layer, probed_specs, probed_reads))
            if probed != fingerprint or probed_reads != reads:
                return False
        except Exception:  # a user's layer may refuse a size with any kind of error
            read_the_same_so_far = probed_reads.first_axes == reads.first_axes[: len(probed_reads.first_axes)]
            if not (read_the_same_so_far and _refuses(network, probed_specs)):
                return False
    return True
