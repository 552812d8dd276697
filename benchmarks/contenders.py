"""Who takes part in each mode."""

from collections.abc import Collection
from dataclasses import dataclass

from benchmarks.task import Workload


@dataclass(frozen=True)
class Contender:
    name: str
    """A framework and its options, joined by hyphens."""

    @property
    def framework(self) -> str:
        return self.name.split("-")[0]

    @property
    def options(self) -> frozenset[str]:
        return frozenset(self.name.split("-")[1:])

    @property
    def mixed(self) -> bool:
        return "mixed" in self.options

    @property
    def process(self) -> str:
        """Contenders of one framework and precision share a process, except that each compiled one has its own."""
        if "compiled" in self.options:
            return self.name
        return f"{self.framework}-mixed" if self.mixed else self.framework

    def suits(self, workload: Workload, others: Collection["Contender"]) -> bool:
        """Without images channels-last changes nothing, so it runs only in the absence of its plain twin."""
        twin = Contender(self.name.replace("-channels_last", ""))
        return workload.has_images or twin == self or twin not in others

    def build_effort(self, workload: Workload) -> int:
        """A guess at the time to build, good only for ordering: Inductor is slower than XLA, and eager mode is free."""
        return workload.depth() * (3 if "compiled" in self.options else 2 if self.framework == "jax" else 0)


_TORCH = ["torch", "torch-channels_last"]
_COMPILED = ["torch-compiled", "torch-compiled-channels_last"]
_GPU = ["torch", "torch-graphs", "torch-compiled-graphs", "torch-compiled-channels_last-graphs", "jax"]
_PEERS = {
    ("train", False): [*_TORCH, *_COMPILED, "jax"],
    ("predict", False): [*_TORCH, *_COMPILED, "jax", "onnxruntime", "ncnn"],
    ("int8", False): ["tinynet", "onnxruntime-int8", "onnxruntime-int8-qoperator"],
    ("train", True): [*_GPU, "jax-scan"],
    ("predict", True): _GPU,
    ("int8", True): ["tinynet"],
    ("files", False): ["onnxruntime", "ncnn"],
    ("files", True): [],
}
_FAST = {  # the PyTorch and the JAX that usually win
    ("train", False): ["torch-compiled-channels_last", "jax"],
    ("predict", False): ["torch-compiled-channels_last", "jax"],
    ("train", True): ["torch-compiled-channels_last-graphs", "jax-scan"],
    ("predict", True): ["torch-compiled-channels_last-graphs", "jax"],
}


def lineup(mode: str, gpu: bool, peers: list[str] | None, mixed: bool = False) -> list[Contender]:
    """The contenders under test, then the chosen peers: by default all, or by name, or the groups fast, eager, none."""
    if mixed and mode in ("int8", "files"):
        raise ValueError(f"--mixed does not apply to {mode}; use it with train, predict or sweep")
    key = "train" if mode == "sweep" else mode, gpu
    known, groups = _PEERS[key], dict[str, list[str]](none=[])
    if key in _FAST:
        groups |= {"fast": _FAST[key], "eager": [name for name in known if name in _TORCH]}
    if mixed:
        twins = {name: f"{name}-mixed" for name in [*groups["fast"], groups["eager"][-1]]}
        groups = {group: names + [twins[n] for n in names if n in twins] for group, names in groups.items()}
        # Eager bfloat16 can win on a CPU, but on a GPU it only waits for Python.
        default = known + [twin for name, twin in twins.items() if not gpu or name in _FAST[key]]
        known = known + [f"{name}-mixed" for name in known if name.startswith(("torch", "jax"))]
    else:
        default = known
    chosen = [name for word in peers for name in groups.get(word, [word])] if peers else default
    if unknown := [name for name in chosen if name not in known]:
        raise ValueError(f"no peer {', '.join(unknown)} here; choose from {', '.join([*groups, *known])}")
    subjects = ["tinynet-int8"] if mode == "int8" else ["tinynet", "tinynet-mixed"] if mixed else ["tinynet"]
    return [Contender(name) for name in dict.fromkeys(subjects + chosen)]
