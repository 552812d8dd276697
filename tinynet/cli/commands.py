"""One function for each command. Its docstring is the command's help."""

import re
import statistics
import time
from argparse import Namespace
from functools import partial
from typing import Any

import numpy as np

import tinynet as tn
from tinynet.backends import get_backend
from tinynet.backends.cpu import instruction_sets
from tinynet.cli.files import check_output, open_model, read_samples, write_model
from tinynet.ir.tensor import topological
from tinynet.layers.network import layers_in
from tinynet.passes.index_inputs import index_uses

_FEWEST_CALLS = 3
_LONGEST_FILE_NAME = 80


def devices(arguments: Namespace) -> None:
    """List the back ends that this machine offers."""
    print(f"tinynet {tn.__version__}")
    print(f"auto: {get_backend('auto').description}")
    print(f"threads: {tn.get_threads()}")
    print("numpy: available")
    for isa in instruction_sets():
        print(f"{isa.family}:{isa.name}: {'available' if isa.supported else 'not on this processor'}")
    try:
        from tinynet.backends.vulkan import device_names

        for index, name in enumerate(device_names()):
            print(f"vulkan:{index}: {name}")
    except RuntimeError as error:
        print(f"vulkan: not available: {error}")


def info(arguments: Namespace) -> None:
    """Show a model's format, inputs, outputs and layers."""
    net, kind = open_model(arguments)
    print(f"format: {kind}")
    for side, (role, tensors) in enumerate({"inputs": net.inputs, "outputs": net.outputs}.items()):
        print(f"{role}: {', '.join(str(x.shape) for x in tensors)}")
        if net.signature:
            print(f"  named: {', '.join(repr(endpoint.name) for endpoint in net.signature[side])}")
    print(net.summary())


def convert(arguments: Namespace) -> None:
    """Write a model in another format."""
    check_output(arguments)
    write_model(open_model(arguments)[0], arguments)


def quantize(arguments: Namespace) -> None:
    """Write a model with int8 layers, and report their errors."""
    check_output(arguments)
    net, _ = open_model(arguments)
    if len(arguments.samples) != len(net.inputs):
        raise ValueError(f"the model has {len(net.inputs)} inputs; give --samples once for each")
    arrays = [read_samples(path, x.shape) for path, x in zip(arguments.samples, net.inputs, strict=True)]
    samples = arrays if len(arrays) > 1 else arrays[0]
    options = {"per_channel": not arguments.per_layer, "quantile": arguments.quantile, "skip": arguments.skip}
    quantized = net.quantize(samples, tolerance=arguments.tolerance, **options)
    print(quantized.quantization_report(samples, net))
    write_model(quantized, arguments)


def benchmark(arguments: Namespace) -> None:
    """Time a model's predictions on random samples."""
    if arguments.threads:
        tn.set_threads(arguments.threads)
    net, _ = open_model(arguments, arguments.backend)
    print(f"{net.backend.description}; threads: {tn.get_threads()}")
    rng = np.random.default_rng(0)
    # Inputs from which indices are computed get zeros, since row 0 exists in any table.
    ids = set(topological([use.indices for use in index_uses(topological(net.outputs))]))
    for batch_size in arguments.batch_size or [1]:
        arrays = [rng.random((batch_size, *x.shape), np.float32) * (x not in ids) for x in net.inputs]
        samples = arrays if len(arrays) > 1 else arrays[0]
        net.predict(samples, batch_size)  # The first call makes the plan.
        times: list[float] = []
        end = time.perf_counter() + arguments.seconds
        while (start := time.perf_counter()) < end or len(times) < _FEWEST_CALLS:
            net.predict(samples, batch_size)
            times.append(time.perf_counter() - start)
        median = statistics.median(times)
        rate = f"{batch_size / median:,.0f} samples/s"
        print(f"batch {batch_size}: {median * 1e3:,.3f} ms, {rate} (the median of {len(times):,} calls)")


def _is_int8(layer: tn.Layer) -> bool:
    weight = layer.variables.get("weight")
    return weight is not None and weight.dtype == "int8" and len(weight.shape) <= 4


def _int8_image(layer: tn.Layer, **options: Any) -> Any:
    """Draw an int8 layer's weights as they are stored, in the arrangement that a float32 layer's have."""
    weight = layer.variables["weight"].value
    tiles = weight.reshape(len(weight), *(weight.shape[1:2] if weight.ndim > 2 else (1,)), -1, weight.shape[-1])
    tiles = tiles if layer.kind.lower().startswith("deconv") else tiles.swapaxes(0, 1)
    return tn.pictures.weight_image(tiles, np.ones(tiles.shape[:2], bool), **options)


def weights(arguments: Namespace) -> None:
    """Draw the weights of dense and convolution layers, as one PNG file for each."""
    net, _ = open_model(arguments)
    layers = [layer for layer in layers_in(net.outputs) if hasattr(layer, "weight_image") or _is_int8(layer)]
    if not layers:
        raise ValueError("the model has no dense or convolution layers to draw")
    labels = [layer.label for layer in layers]
    if unknown := [name for name in arguments.layer if name not in labels]:
        raise ValueError(f"there is no layer {unknown[0]!r} to draw; there are {', '.join(labels)}")
    images = {}
    for number, layer in enumerate(layers, 1):
        if not arguments.layer or layer.label in arguments.layer:
            # A layer's name comes from the file, so it must not be able to name a path.
            name = re.sub(r"[^\w-]+", "_", layer.label, flags=re.ASCII)[:_LONGEST_FILE_NAME]
            path = arguments.folder / f"{number:0{len(str(len(layers)))}}_{name}.png"
            draw = getattr(layer, "weight_image", partial(_int8_image, layer))
            images[path] = draw(zoom=arguments.zoom, signed=arguments.signed)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for path, image in images.items():
        image.save(path)
        print(f"wrote {path}")
