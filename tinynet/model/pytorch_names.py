"""Translating the keys of a PyTorch `state_dict` to the paths of a model's variables."""

import re
from collections.abc import Collection, Iterable

_COUNTER = "num_batches_tracked"  # PyTorch's batch norm keeps it, and tinynet's has no use for it.
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+")  # What `DistributedDataParallel` and `torch.compile` put in front.
_RECURRENT_WEIGHT = re.compile(r"(?P<module>(.*\.)?)(?P<name>\w+_[ih]h)_l(?P<level>\d+)(?P<direction>(_reverse)?)")
_ATTENTION_PART = re.compile(r"(?:self_attn\.)?(in_proj|out_proj|linear[12]|norm[12])[._](weight|bias)$")
_POSITIONAL_KEY = re.compile(r"(\d+\.)*\w+")  # As `torch.nn.Sequential`, or a single layer, names its weights.


def _layer_of(path: str) -> str:
    """Return the path of a variable's layer, with its final dot."""
    return path[: path.rfind(".") + 1]


def _recurrent_name(key: re.Match[str], paths: Collection[str]) -> str:
    """Level k of a stacked module is k recurrent layers after the first whose path begins with the module's."""
    module, level, name = key["module"], int(key["level"]), key["name"] + key["direction"]
    layers = [_layer_of(path) for path in paths if path.endswith(".weight_hh")]
    first = next((position for position, layer in enumerate(layers) if layer.startswith(module)), len(layers))
    if first + level < len(layers):
        return layers[first + level] + name
    return f"{module}{level}.{name}" if level else module + name  # This keeps positional keys in order.


def _by_name(key: str, paths: Collection[str]) -> str:
    """Return the path that a key stands for, where PyTorch names recurrent and attention weights differently."""
    if key in paths:
        return key
    if recurrent := _RECURRENT_WEIGHT.fullmatch(key):
        return _recurrent_name(recurrent, paths)
    joined = _ATTENTION_PART.sub(r"\1_\2", key)
    return joined if any(path.rpartition(".")[2] == joined.rpartition(".")[2] for path in paths) else key


def _by_position(keys: dict[str, str], paths: Collection[str]) -> dict[str, str]:
    """Give keys like "0.weight" the model's names, if both have as many layers with weights and share no name."""
    if not all(map(_POSITIONAL_KEY.fullmatch, keys)) or not keys.keys().isdisjoint(paths):
        return keys
    theirs = sorted(set(map(_layer_of, keys)), key=lambda layer: list(map(int, layer.split(".")[:-1])))
    ours = dict.fromkeys(map(_layer_of, paths))
    if len(theirs) != len(ours):
        return keys
    layers = dict(zip(theirs, ours, strict=True))
    return {layers[_layer_of(name)] + name.rpartition(".")[2]: key for name, key in keys.items()}


def translated_names(keys: Iterable[str], paths: Collection[str]) -> dict[str, str]:
    """Return the keys by their names among `paths`. One that stands for none keeps a name that is not among them."""
    kept = [key for key in keys if key in paths or key.rpartition(".")[2] != _COUNTER]
    is_wrapped = all(map(_WRAPPERS.match, kept)) and not any(map(_WRAPPERS.match, paths))
    names: dict[str, str] = {}
    for key in kept:
        name = _by_name(_WRAPPERS.sub("", key) if is_wrapped else key, paths)
        if names.setdefault(name, key) != key:
            raise ValueError(
                f"both {names[name]!r} and {key!r} stand for the model's {name!r}; a recurrent module needs a layer "
                "for each of its num_layers"
            )
    return _by_position(names, paths)
