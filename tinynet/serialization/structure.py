"""Whether a file and a model have the same structure, so that the file's values mean the same in the model."""

from collections.abc import Mapping
from typing import Any, NoReturn, TypeAlias

import numpy as np

from tinynet.ir.tensor import Array
from tinynet.serialization.limits import earlier
from tinynet.serialization.serialize import Serializer

Entry: TypeAlias = Mapping[str, Any]  # a layer, a body or a node, in the form that docs/files.md describes

_TRAINING_SETTINGS = {("Dropout", "rate"), ("BatchNorm", "momentum")}
_INFERENCE_INPUT = {"by_mode": 1, "track": 0}  # the input that each of these ops passes on at inference
_CONSTANT_TOLERANCE = 1e-6  # of the largest value: NumPy's functions differ in the last bits from machine to machine


def _refuse(layer: Entry, difference: str) -> NoReturn:
    raise ValueError(f"it holds another model: the model's {layer['name'] or layer['class']} {difference}")


def _same_constant(saved: Array, ours: Array) -> bool:
    tolerance = _CONSTANT_TOLERANCE * np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return saved.shape == ours.shape and np.allclose(saved, ours, rtol=0, atol=tolerance, equal_nan=True)


def _bodies(layer: Entry, trainable: bool) -> list[Entry]:
    frozen = [body for body in layer["bodies"] if body.get("frozen")]
    return frozen if frozen and not trainable else [body for body in layer["bodies"] if not body.get("frozen")]


def _comparable(saved: Entry, ours: Entry) -> bool:
    """Whether two bodies must have the same ops. A layer that reads sizes has other ops at each size."""
    outlines = [[(len(x["sample"]), x["sample"][:1]) for x in body["inputs"]] for body in (saved, ours)]
    any_size = saved["any_size"] and ours["any_size"] and outlines[0] == outlines[1]
    return bool(any_size or saved["inputs"] == ours["inputs"])


class Comparison:
    """Walks both models together from their outputs. Names, initialisers, `trainable` and input sizes may differ.

    Without `training`, so may what has no effect on inference, such as dropout.
    """

    def __init__(self, document: Entry, arrays: Mapping[str, Array], model: Serializer, *, training: bool) -> None:
        self.saved, self.saved_arrays = document, arrays
        self.ours, self.our_arrays = model.document, model.arrays
        self.training = training
        self._compared: set[tuple[int, int]] = set()
        self._renumbered: list[Entry] = []

    def check(self) -> dict[int, int]:
        """For the model's layers by number, their counterparts in the file; or a ValueError that names a difference."""
        self._layers(len(self.saved["layers"]) - 1, len(self.ours["layers"]) - 1)
        # Any other difference also shifts the numbers of variables, so these come last.
        for layer in self._renumbered:
            _refuse(layer, "shares its weights in another way than in the file")
        if len(self.saved["variables"]) != len(self.ours["variables"]):
            _refuse(self.ours["layers"][-1], "has another number of variables than in the file")
        return {ours: saved for saved, ours in self._compared}

    def _layers(self, saved_number: int, our_number: int) -> None:
        if (saved_number, our_number) in self._compared:
            return
        self._compared.add((saved_number, our_number))
        saved, ours = earlier(self.saved["layers"], saved_number, "layer"), self.ours["layers"][our_number]
        theirs, mine = self._settings(saved), self._settings(ours)
        for key in theirs | mine:
            if theirs.get(key) != mine.get(key):
                _refuse(ours, f"has {key} {mine.get(key)!r}, not {theirs.get(key)!r} as in the file")
        if saved["variables"] != ours["variables"] or saved.get("noise") != ours.get("noise"):
            self._renumbered.append(ours)
        if ours["class"] == "Sequential":
            self._chains(saved, ours)
        elif ours["class"] == "Graph":
            self._nodes(saved["bodies"][0], ours["bodies"][0], ours)
        elif ours["class"] == "Recorded":
            self._recordings(saved, ours)

    def _settings(self, layer: Entry) -> dict[str, Any]:
        kind, ignored = layer["class"], () if self.training else _TRAINING_SETTINGS
        settings = {k: v for k, v in layer.get("settings", {}).items() if "init" not in k and (kind, k) not in ignored}
        return {"class": kind, **settings, "the variables": sorted(layer["variables"])}

    def _is_idle(self, document: Entry, number: int) -> bool:
        return not self.training and earlier(document["layers"], number, "layer")["class"] == "Dropout"

    def _chains(self, saved: Entry, ours: Entry) -> None:
        theirs = [number for number in saved["chain"] if not self._is_idle(self.saved, number)]
        mine = [number for number in ours["chain"] if not self._is_idle(self.ours, number)]
        for pair in zip(theirs, mine, strict=False):
            self._layers(*pair)
        if len(theirs) != len(mine):
            _refuse(ours, f"has {'fewer' if len(mine) < len(theirs) else 'more'} layers than in the file")

    def _recordings(self, saved: Entry, ours: Entry) -> None:
        theirs, mine = (_bodies(layer, saved["trainable"]) for layer in (saved, ours))
        pairs = [(a, b) for a in theirs for b in mine if _comparable(a, b)]
        for pair in pairs:
            self._nodes(*pair, ours)
        if not pairs and saved["recorded_from"] != ours["recorded_from"]:
            _refuse(ours, f"has class {ours['recorded_from']!r}, not {saved['recorded_from']!r} as in the file")

    def _values(self, document: Entry, body: Entry) -> list[Entry]:
        """A body's inputs and nodes by number. A node that is passed over stands for its input."""
        values: list[Entry] = [{"input": number} for number in range(len(body["inputs"]))]
        for node in body["nodes"]:
            passed = None if self.training else _INFERENCE_INPUT.get(node.get("op"))
            if "layer" in node and not node["training"] and self._is_idle(document, node["layer"]):
                passed = 0
            values.append(node if passed is None else _referred(values, node["inputs"][passed]))
        return values

    def _nodes(self, saved: Entry, ours: Entry, layer: Entry) -> None:
        theirs, mine = self._values(self.saved, saved), self._values(self.ours, ours)
        ends = [{"inputs": body["outputs"], "count": len(body["inputs"])} for body in (saved, ours)]
        pending: list[tuple[Entry, Entry]] = [(ends[0], ends[1])]
        seen = set()
        while pending:
            a, b = pending.pop()
            if _action(a) != _action(b):
                _refuse(layer, "has other ops, numbers or connections than in the file")
            if "layer" in a:
                self._layers(a["layer"], b["layer"])
            elif "array" in a and not _same_constant(self.saved_arrays[a["array"]], self.our_arrays[b["array"]]):
                advice = "use tn.load, or keep such an array in a variable from add_state"
                _refuse(layer, f"computes with another constant array than in the file; {advice}")
            elif a.get("variable") != b.get("variable"):
                self._renumbered.append(layer)
            for first, second in zip(a.get("inputs", ()), b.get("inputs", ()), strict=True):
                if (key := str((first, second))) not in seen:
                    seen.add(key)
                    pending.append((_referred(theirs, first), _referred(mine, second)))


def _referred(values: list[Entry], reference: Any) -> Entry:
    if isinstance(reference, list):  # one of a layer's several results
        return {**earlier(values, reference[0], "node"), "position": reference[1]}
    return earlier(values, reference, "node")


def _action(node: Entry) -> dict[str, Any]:
    """A node without its references, which each document numbers in its own way."""
    references = {key: None for key in ("layer", "variable", "array") if key in node}
    return {**node, **references, "inputs": len(node.get("inputs", ()))}
