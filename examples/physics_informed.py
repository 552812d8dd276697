"""Solve Poisson's equation on the unit square from the equation and its boundary alone, with no measured data.

The equation is u_xx + u_yy = −5π²·sin(πx)·sin(2πy), with u = 0 on the boundary. Its solution is sin(πx)·sin(2πy).
"""

import numpy as np

import common
import tinynet as tn
from tinynet import ops

STEPS_PER_EPOCH = 100
BOUNDARY_POINTS = 100
BOUNDARY_WEIGHT = 10
EIGENVALUE = 5 * np.pi**2
GRID = 64


def build(backend: str = "auto", seed: int = 0) -> tn.Sequential:
    centre = tn.Normalize(mean=0.5, std=0.15)
    hidden = [tn.Dense(32, activation="tanh", weight_init="xavier") for _ in range(3)]
    return tn.Sequential([centre, *hidden, tn.Dense(1)], input_shape=2, backend=backend, seed=seed)


def wave(points: common.Array) -> common.Array:
    """sin(πx)·sin(2πy), which is the shape of both the equation's source term and its solution."""
    values: common.Array = np.sin(np.pi * points[:, 0]) * np.sin(2 * np.pi * points[:, 1])
    return values


def laplacian(u: tn.Tensor, point: tn.Tensor) -> tn.Tensor:
    """u_xx + u_yy, for a `u` that was computed from `point` = (x, y)."""
    slope = ops.grad(u, point)
    return ops.grad(slope[0], point)[0] + ops.grad(slope[1], point)[1]


def boundary_points(rng: np.random.Generator) -> common.Array:
    """Random points, each with one coordinate moved to 0 or 1."""
    points = rng.random((BOUNDARY_POINTS, 2))
    points[np.arange(BOUNDARY_POINTS), rng.integers(2, size=BOUNDARY_POINTS)] = rng.integers(2, size=BOUNDARY_POINTS)
    return points


def main(argv: list[str] | None = None) -> None:
    args = common.command_line("physics_informed", __doc__, epochs=30, samples=256).parse_args(argv)
    net, rng = build(args.backend, args.seed), np.random.default_rng(args.seed)

    def loss(inner: tn.Tensor, source: tn.Tensor, boundary: tn.Tensor) -> tn.Tensor:
        residual = laplacian(net(inner), inner) / EIGENVALUE + source
        return residual**2 + BOUNDARY_WEIGHT * ops.mean(net(boundary) ** 2)

    steps = args.epochs * STEPS_PER_EPOCH
    step = tn.Step(loss, tn.Adam(1e-2, schedule=tn.schedules.Cosine(steps, warmup=steps // 20)), update=net)
    with common.training(net, args):
        for _ in range(steps):
            inner = rng.random((args.samples, 2))
            step(inner, wave(inner), boundary_points(rng))

    grid = np.stack(np.meshgrid(*[np.linspace(0, 1, GRID)] * 2), axis=-1).reshape(-1, 2)
    exact, learned = wave(grid).reshape(GRID, GRID), net.predict(grid).reshape(GRID, GRID)
    print(f"relative error: {np.linalg.norm(learned - exact) / np.linalg.norm(exact):.4f}")
    panels = np.stack([exact, learned, 10 * (learned - exact)])  # the error is magnified to be visible
    tn.pictures.image_grid(panels, columns=3, zoom=3, limits=(-1, 1)).save(args.out / "solution.png")


if __name__ == "__main__":
    common.run(main)
