"""Who takes part in each mode."""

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
    def process(self) -> str:
        """Contenders of one framework share a process, except that PyTorch compiles in processes of their own."""
        return self.name if "compiled" in self.options else self.framework

    def suits(self, workload: Workload) -> bool:
        return workload.has_images or "channels_last" not in self.options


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
}


def lineup(mode: str, gpu: bool, peers: list[str] | None) -> list[Contender]:
    """The contender under test, then the chosen peers."""
    known = _PEERS["train" if mode == "sweep" else mode, gpu]
    if peers is None:
        peers = [name for name in known if name in _TORCH] if mode == "sweep" else known
    if peers == ["none"]:
        peers = []
    if unknown := [name for name in peers if name not in known]:
        raise ValueError(f"no peer {', '.join(unknown)} here; choose none, or from {', '.join(known)}")
    return [Contender(name) for name in dict.fromkeys(["tinynet-int8" if mode == "int8" else "tinynet", *peers])]
