"""Draw new digits with a variational autoencoder: a graph with nested models, random sampling and two losses."""

import numpy as np

import common
import tinynet as tn
from tinynet import ops

LATENT = 8


def build(backend: str = "auto", seed: int = 0) -> tn.Graph:
    """From an image to its reconstruction, and the divergence of its code from the standard normal."""
    encoder = [
        tn.Conv2D(16, 4, stride=2, padding="same", activation="relu"),
        tn.Conv2D(32, 4, stride=2, padding="same", activation="relu"),
        tn.Flatten(),
        tn.Dense(2 * LATENT),
    ]
    decoder = [
        tn.Dense(128, activation="relu"),
        tn.Dense(32 * 7 * 7, activation="relu"),
        tn.Reshape((32, 7, 7)),
        tn.Deconv2D(16, 4, stride=2, padding="same", activation="relu"),
        tn.Deconv2D(1, 4, stride=2, padding="same", activation="sigmoid", bias_init=common.DARK),
    ]
    image = tn.Input((1, 28, 28))
    code = tn.Sequential(encoder, image.shape, backend=backend, seed=seed, name="encoder")(image)
    mean, log_variance = code[:LATENT], code[LATENT:]
    z = ops.by_mode(mean + ops.exp(log_variance / 2) * ops.normal(mean), mean)  # predicting takes the mean
    drawn = tn.Sequential(decoder, LATENT, backend=backend, seed=seed + 1, name="decoder")(z)
    divergence = ops.sum(mean * mean + ops.exp(log_variance) - log_variance - 1, keepdims=True) / 2
    return tn.Graph(image, [drawn, divergence], backend=backend, seed=seed)


def main(argv: list[str] | None = None) -> None:
    args = common.command_line("vae", __doc__, epochs=10).parse_args(argv)
    net = build(args.backend, args.seed)
    (x, _), (x_test, _) = common.digits(args)
    adam = tn.Adam(3e-3, schedule=common.cosine(args, len(x), 64))
    with common.training(net, args):
        history = net.fit(
            x,
            [x, np.zeros(len(x))],
            loss=["binary_cross_entropy", "mae"],  # the divergence is never negative, so it is its own error
            loss_weights=[28 * 28, 1],  # the sum over the pixels, not their mean
            optimizer=adam,
            epochs=args.epochs,
            batch_size=64,
        )
    print(f"negative ELBO in the last epoch: {history['loss'][-1]:.1f} nats")

    _, decoder = net.layers
    z = np.random.default_rng(args.seed).standard_normal((64, LATENT))
    tn.pictures.image_grid(decoder.predict(z), zoom=2).save(args.out / "samples.png")
    common.save_rows(args.out / "reconstructions.png", x_test[:12], net.predict(x_test[:12])[0])


if __name__ == "__main__":
    common.run(main)
