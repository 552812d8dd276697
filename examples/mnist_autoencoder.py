"""Squeeze digits into 32 numbers with convolutions, and draw them again with deconvolutions."""

import common
import tinynet as tn


def build(backend: str = "auto", seed: int = 0) -> tn.Sequential:
    layers = [
        tn.Conv2D(16, 4, stride=2, padding="same", activation="relu"),
        tn.Conv2D(32, 4, stride=2, padding="same", activation="relu"),
        tn.Flatten(),
        tn.Dense(32),
        tn.Dense(32 * 7 * 7, activation="relu"),
        tn.Reshape((32, 7, 7)),
        tn.Deconv2D(16, 4, stride=2, padding="same", activation="relu"),
        tn.Deconv2D(1, 4, stride=2, padding="same", activation="sigmoid", bias_init=common.DARK),
    ]
    return tn.Sequential(layers, input_shape=(1, 28, 28), backend=backend, seed=seed)


def main(argv: list[str] | None = None) -> None:
    args = common.command_line("autoencoder", __doc__, epochs=5).parse_args(argv)
    net = build(args.backend, args.seed)
    (x, _), (x_test, _) = common.digits(args)
    adam = tn.Adam(3e-3, schedule=common.cosine(args, len(x), 64))
    with common.training(net, args):
        net.fit(x, x, loss="mse", optimizer=adam, epochs=args.epochs, batch_size=64)
    print(f"test MSE: {net.evaluate(x_test, x_test, loss='mse').loss:.5f}")

    common.save_rows(args.out / "reconstructions.png", x_test[:12], net.predict(x_test[:12]))
    net.layers[0].weight_image(zoom=10, signed=True).save(args.out / "conv_weights.png")
    net.layers[-2].weight_image(zoom=6, signed=True).save(args.out / "deconv_weights.png")


if __name__ == "__main__":
    common.run(main)
