"""Draw new digits with a DCGAN: two models, two steps and a training loop of your own."""

import numpy as np

import common
import tinynet as tn
from tinynet import ops

LATENT = 32
BATCH = 32


def build(backend: str = "auto", seed: int = 0) -> tn.Sequential:
    """The generator."""
    layers = [
        tn.Dense(32 * 7 * 7, bias=False),
        tn.Reshape((32, 7, 7)),
        tn.BatchNorm(activation="relu"),
        tn.Deconv2D(16, 4, stride=2, padding="same", bias=False),
        tn.BatchNorm(activation="relu"),
        tn.Deconv2D(1, 4, stride=2, padding="same", activation="sigmoid", bias_init=common.DARK),
    ]
    return tn.Sequential(layers, LATENT, backend=backend, seed=seed)


def build_critic(backend: str = "auto", seed: int = 0) -> tn.Sequential:
    """Its output is a logit: above zero for an image that it takes for real."""
    leaky = tn.Activation("leaky_relu", slope=0.2)
    layers = [
        tn.Normalize(mean=0.5, std=0.5),
        tn.Conv2D(16, 4, stride=2, padding="same", activation=leaky),
        tn.Conv2D(32, 4, stride=2, padding="same", activation=leaky),
        tn.Flatten(),
        tn.Dense(64, activation=leaky),
        tn.Dense(1),
    ]
    return tn.Sequential(layers, (1, 28, 28), backend=backend, seed=seed)


def main(argv: list[str] | None = None) -> None:
    args = common.command_line("dcgan", __doc__, epochs=15).parse_args(argv)
    generator, critic = build(args.backend, args.seed), build_critic(args.backend, args.seed + 1)
    (x, _), _ = common.digits(args)

    def fake_score() -> tn.Tensor:
        score: tn.Tensor = critic(generator(ops.normal((LATENT,))))
        return score

    def adam() -> tn.Adam:
        return tn.Adam(2e-3, betas=(0.5, 0.999), schedule=common.cosine(args, len(x), BATCH))

    critic_step = tn.Step(lambda real: ops.softplus(-critic(real)) + ops.softplus(fake_score()), adam(), [critic])
    generator_step = tn.Step(lambda: ops.softplus(-fake_score()), adam(), [generator])

    rng = np.random.default_rng(args.seed)
    with common.training(generator, args):
        for epoch in range(1, args.epochs + 1):
            batches = np.split(rng.permutation(len(x)), range(BATCH, len(x), BATCH))
            losses = np.mean([(critic_step(x[batch]), generator_step(samples=BATCH)) for batch in batches], axis=0)
            print(f"epoch {epoch}/{args.epochs}: critic loss {losses[0]:.3f}, generator loss {losses[1]:.3f}")

    tn.pictures.image_grid(generator.predict(rng.standard_normal((64, LATENT))), zoom=2).save(args.out / "samples.png")


if __name__ == "__main__":
    common.run(main)
