"""Checking that a file and a model have the same structure, so that the file's values can go into the model.

Both are compared in serialized form. Throughout, `saved` is the file's side and `ours` is the model's.
"""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from tinynet.ir.tensor import Array
from tinynet.layers.augmentation import Augmentation
from tinynet.layers.base import BUILT_IN, Layer
from tinynet.serialization.body import Entry
from tinynet.serialization.limits import earlier
from tinynet.serialization.serialize import Serializer

_TRAINING_SETTINGS = {("Dropout", "rate"), ("BatchNorm", "momentum")}  # they have no effect on inference
_LATER_SETTINGS = {"padding_mode": "zeros", "ceil_mode": False}  # what a file that does not state them means
_INFERENCE_INPUT = {"by_mode": 1, "track": 0}  # the input that each of these ops passes on at inference
_CONSTANT_TOLERANCE = 1e-6  # relative to the largest value; NumPy's functions round differently on each machine


def _refuse(layer: Entry, difference: str) -> NoReturn:
    raise ValueError(f"it holds another model: the model's {layer['name'] or layer['class']} {difference}")


def _same_constant(saved: Array, ours: Array) -> bool:
    tolerance = _CONSTANT_TOLERANCE * np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return saved.shape == ours.shape and np.allclose(saved, ours, rtol=0, atol=tolerance, equal_nan=True)


def _is_identity_at_inference(layer: Entry) -> bool:
    if layer["class"] == "RandomCrop":
        return layer["settings"].get("size") is None or bool(layer["settings"].get("predict_whole"))
    return layer["class"] == "Dropout" or issubclass(BUILT_IN.get(layer["class"], Layer), Augmentation)


def _active_bodies(layer: Entry, trainable: bool) -> list[Entry]:
    """The bodies that a traced layer uses with this `trainable` flag."""
    frozen = [body for body in layer["bodies"] if body.get("frozen")]
    return frozen if frozen and not trainable else [body for body in layer["bodies"] if not body.get("frozen")]


def _ranks_and_channels(body: Entry) -> list[Any]:
    return [(len(x["sample"]), x["sample"][:1]) for x in body["inputs"]]


def _comparable(saved: Entry, ours: Entry) -> bool:
    """Whether two bodies must have the same ops. A layer that reads spatial sizes may have other ops at each size."""
    any_size = saved["any_size"] and ours["any_size"] and _ranks_and_channels(saved) == _ranks_and_channels(ours)
    return bool(any_size or saved["inputs"] == ours["inputs"])


class Comparison:
    """A walk over both models together, backwards from their outputs.

    Names, initializers, `trainable` flags and input sizes may differ. Without `training`, so may anything that has no
    effect on inference, such as dropout and augmentation.
    """

    def __init__(self, document: Entry, arrays: Mapping[str, Array], model: Serializer, *, training: bool) -> None:
        self.saved, self.saved_arrays = document, arrays
        self.ours, self.our_arrays = model.document, model.arrays
        self.training = training
        self._compared: set[tuple[int, int]] = set()
        self._renumbered: list[Entry] = []  # our layers whose variables have other numbers in the file

    def check(self) -> dict[int, int]:
        """Map our layers' numbers to their numbers in the file, or raise a ValueError that names a difference."""
        self._compare_layers(len(self.saved["layers"]) - 1, len(self.ours["layers"]) - 1)
        # Most other differences also shift the variables' numbers, and have a more helpful message, so this comes last.
        if self._renumbered:
            _refuse(self._renumbered[0], "shares its weights in another way than in the file")
        if len(self.saved["variables"]) != len(self.ours["variables"]):
            _refuse(self.ours["layers"][-1], "has another number of variables than in the file")
        return {ours: saved for saved, ours in self._compared}

    def _compare_layers(self, saved_number: int, our_number: int) -> None:
        if (saved_number, our_number) in self._compared:
            return
        self._compared.add((saved_number, our_number))
        saved, ours = earlier(self.saved["layers"], saved_number, "layer"), self.ours["layers"][our_number]
        saved_settings, our_settings = self._compared_settings(saved), self._compared_settings(ours)
        for key in saved_settings | our_settings:
            if saved_settings.get(key) != our_settings.get(key):
                _refuse(ours, f"has {key} {our_settings.get(key)!r}, not {saved_settings.get(key)!r} as in the file")
        if saved["variables"] != ours["variables"] or saved.get("noise") != ours.get("noise"):
            self._renumbered.append(ours)
        if ours["class"] == "Sequential":
            self._compare_chains(saved, ours)
        elif ours["class"] == "Graph":
            self._compare_bodies(saved["bodies"][0], ours["bodies"][0], ours)
        elif ours["class"] == "Recorded":
            self._compare_traces(saved, ours)

    def _compared_settings(self, layer: Entry) -> dict[str, Any]:
        """What must be equal in the entries of two layers, by the names that an error gives it."""
        settings = {"class": layer["class"]}
        for key, value in (_LATER_SETTINGS | layer.get("settings", {})).items():
            is_ignored = not self.training and (layer["class"], key) in _TRAINING_SETTINGS
            if not (is_ignored or key.endswith("_init")):
                settings[key] = value
        return settings | {"the variables": sorted(layer["variables"])}

    def _is_ignored_layer(self, document: Entry, number: int) -> bool:
        return not self.training and _is_identity_at_inference(earlier(document["layers"], number, "layer"))

    def _compare_chains(self, saved: Entry, ours: Entry) -> None:
        saved_chain = [number for number in saved["chain"] if not self._is_ignored_layer(self.saved, number)]
        our_chain = [number for number in ours["chain"] if not self._is_ignored_layer(self.ours, number)]
        for pair in zip(saved_chain, our_chain, strict=False):
            self._compare_layers(*pair)
        if len(saved_chain) != len(our_chain):
            _refuse(ours, f"has {'fewer' if len(our_chain) < len(saved_chain) else 'more'} layers than in the file")

    def _compare_traces(self, saved: Entry, ours: Entry) -> None:
        saved_bodies, our_bodies = (_active_bodies(layer, saved["trainable"]) for layer in (saved, ours))
        pairs = [(a, b) for a in saved_bodies for b in our_bodies if _comparable(a, b)]
        for pair in pairs:
            self._compare_bodies(*pair, ours)
        if not pairs and saved["recorded_from"] != ours["recorded_from"]:
            _refuse(ours, f"has class {ours['recorded_from']!r}, not {saved['recorded_from']!r} as in the file")

    def _numbered_nodes(self, document: Entry, body: Entry) -> list[Entry]:
        """A body's inputs and nodes, by number. A node that the comparison ignores is replaced by its input."""
        values: list[Entry] = [{"input": number} for number in range(len(body["inputs"]))]
        for node in body["nodes"]:
            passed_input = None if self.training else _INFERENCE_INPUT.get(node.get("op"))
            is_single_call = "layer" in node and len(node["inputs"]) == 1
            if is_single_call and not node["training"] and self._is_ignored_layer(document, node["layer"]):
                passed_input = 0
            values.append(node if passed_input is None else _resolve(values, node["inputs"][passed_input]))
        return values

    def _compare_bodies(self, saved: Entry, ours: Entry, layer: Entry) -> None:
        saved_nodes, our_nodes = self._numbered_nodes(self.saved, saved), self._numbered_nodes(self.ours, ours)
        # The walk starts at a made-up node that reads all the outputs.
        ends = [{"inputs": body["outputs"], "count": len(body["inputs"])} for body in (saved, ours)]
        pending: list[tuple[Entry, Entry]] = [(ends[0], ends[1])]
        seen = set()
        while pending:
            saved_node, our_node = pending.pop()
            if _operation(saved_node) != _operation(our_node):
                _refuse(layer, "has other ops, numbers or connections than in the file")
            if "layer" in saved_node:
                self._compare_layers(saved_node["layer"], our_node["layer"])
            elif "array" in saved_node and not _same_constant(
                self.saved_arrays[saved_node["array"]], self.our_arrays[our_node["array"]]
            ):
                advice = "use tn.load, or keep such an array in a variable from add_state"
                _refuse(layer, f"computes with another constant array than in the file; {advice}")
            elif saved_node.get("variable") != our_node.get("variable"):
                self._renumbered.append(layer)
            for saved_input, our_input in zip(saved_node.get("inputs", ()), our_node.get("inputs", ()), strict=True):
                if (key := str((saved_input, our_input))) not in seen:
                    seen.add(key)
                    pending.append((_resolve(saved_nodes, saved_input), _resolve(our_nodes, our_input)))


def _resolve(values: list[Entry], reference: Any) -> Entry:
    if isinstance(reference, list):  # one of a layer's several results
        return {**earlier(values, reference[0], "node"), "position": reference[1]}
    return earlier(values, reference, "node")


def _operation(node: Entry) -> dict[str, Any]:
    """What a node does, without its references, which each document numbers in its own way."""
    references = {key: None for key in ("layer", "variable", "array") if key in node}
    return {**node, **references, "inputs": len(node.get("inputs", ()))}
