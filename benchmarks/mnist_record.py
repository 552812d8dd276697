"""The recipe of examples/mnist_record.py in PyTorch: python -m benchmarks.mnist_record --data FOLDER"""

import argparse
import math
import time

import torch
from torch import nn
from torch.nn import functional

from tinynet.datasets import mnist

BATCH, ROUNDS, ROUND_SHARE, FOCUS, PLAIN_SHARE = 128, 16, 1 / 8, 3, 1 / 10
RATE, WARMUP_SHARE, WEIGHT_DECAY = 8e-3, 0.1, 0.2
VIEWS = [0, 1, 2]
PREDICTION_BATCH = 256


def build() -> nn.Module:
    layers = [
        *(nn.Conv2d(1, 16, 5, stride=2, bias=False), nn.BatchNorm2d(16), nn.ReLU(True)),
        *(nn.Conv2d(16, 32, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(32), nn.ReLU(True)),
        *(nn.Conv2d(32, 64, 3, padding=1, bias=False), nn.MaxPool2d(2), nn.BatchNorm2d(64), nn.ReLU(True)),
        *(nn.Flatten(), nn.Linear(576, 256, bias=False), nn.BatchNorm1d(256), nn.ReLU(True), nn.Linear(256, 10)),
    ]
    return nn.Sequential(*layers).to(memory_format=torch.channels_last)  # which is the faster layout on a CPU


def augmented(x: torch.Tensor) -> torch.Tensor:
    """The whole batch in one call, which is far quicker than torchvision's transform of each image."""
    limits = torch.tensor([math.radians(10), math.radians(6), 0.1, 2 * 0.07, 2 * 0.07])
    angle, slant, zoom, across, down = ((torch.rand(len(x), 5) * 2 - 1) * limits).T
    cos, sin, tan = angle.cos() / (1 + zoom), angle.sin() / (1 + zoom), slant.tan()
    matrices = torch.stack([cos, sin + cos * tan, across, -sin, cos - sin * tan, down], 1).view(-1, 2, 3)
    return functional.grid_sample(x, functional.affine_grid(matrices, list(x.shape), False), align_corners=False)


def muon_step(weight: torch.Tensor, momentum: torch.Tensor, rate: float) -> None:
    momentum.mul_(0.9).add_(weight.grad)
    x = (weight.grad + 0.9 * momentum).reshape(len(weight), -1)
    x = x / (x.norm() + 1e-7)
    for _ in range(3):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    weight.detach().mul_(1 - rate * WEIGHT_DECAY).sub_(x.view(weight.shape), alpha=rate * 0.4 * math.sqrt(x.shape[1]))


def predict(net: nn.Module, x: torch.Tensor) -> torch.Tensor:
    net.eval()
    with torch.inference_mode():
        return torch.cat([net(batch) for batch in x.split(PREDICTION_BATCH)])


def doubt(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    is_label = functional.one_hot(labels, 10).bool()
    return torch.sigmoid(logits.masked_fill(is_label, -math.inf).amax(1) - logits[is_label])


def train(net: nn.Module, x: torch.Tensor, labels: torch.Tensor) -> None:
    drawn, plain = (math.ceil(share * len(x) / BATCH) * BATCH for share in (ROUND_SHARE, PLAIN_SHARE))
    steps = math.ceil(len(x) / BATCH) + (ROUNDS * drawn + plain) // BATCH
    warmup = round(WARMUP_SHARE * steps)
    rates = (RATE * min((step + 1) / warmup, (steps - step) / (steps - warmup)) for step in range(steps))
    momenta = {weight: torch.zeros_like(weight) for weight in net.parameters() if weight.ndim == 4}
    groups = [
        {"params": [weight for weight in net.parameters() if weight.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, WEIGHT_DECAY), (1, 0))
    ]
    adam = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)

    def train_on(rows: torch.Tensor, augment: bool = True) -> torch.Tensor:
        outputs = []
        for batch, rate in zip(rows.split(BATCH), rates, strict=False):
            net.zero_grad()
            images = x[batch] / 255
            logits = net(augmented(images) if augment else images)
            functional.cross_entropy(logits, labels[batch], label_smoothing=0.15).backward()
            for group in adam.param_groups:
                group["lr"] = rate
            adam.step()
            for weight, momentum in momenta.items():
                muon_step(weight, momentum, rate)
            outputs.append(logits.detach())
        return doubt(torch.cat(outputs), labels[rows])

    rows, difficulty = torch.randperm(len(x)), torch.empty(len(x))
    difficulty[rows] = train_on(rows)
    for _ in range(ROUNDS):
        rows = torch.multinomial(difficulty**FOCUS, drawn)[torch.randperm(drawn)]
        difficulty[rows] = (difficulty[rows] + train_on(rows)) / 2
    train_on(torch.randperm(len(x))[:plain], augment=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", metavar="FOLDER", required=True, help="MNIST's four IDX files")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    (x, labels), (x_test, labels_test) = (map(torch.from_numpy, split) for split in mnist(args.data, dtype="uint8"))
    net, start = build(), time.perf_counter()
    train(net, x, labels)
    print(f"training time: {time.perf_counter() - start:.1f} s")
    padded = functional.pad(x_test / 255, (1, 1, 1, 1))
    logits = torch.stack([predict(net, padded[..., at : at + 28, at : at + 28]) for at in VIEWS]).mean(0)
    print(f"test accuracy: {(logits.argmax(1) == labels_test).double().mean():.2%}")


if __name__ == "__main__":
    main()
