"""Mend digits that have lost a quarter of their pixels, with tiny-dnn's autoencoder and a connection table."""

import numpy as np

import common
import tinynet as tn


def build(backend: str = "auto", seed: int = 0) -> tn.Sequential:
    table = tn.ConnectionTable.lenet5()
    layers = [
        tn.ZeroPad2D(2),
        tn.Conv2D(6, 5, activation="tanh"),
        tn.AvgPool2D(2),
        tn.Conv2D(16, 3, table=table, activation="tanh"),
        tn.Deconv2D(6, 3, table=tn.ConnectionTable(table.connected.T), activation="tanh"),
        tn.AvgUnpool2D(2),
        tn.Deconv2D(1, 5, padding=2, activation="tanh"),
    ]
    return tn.Sequential(layers, input_shape=(1, 28, 28), backend=backend, seed=seed)


def main(argv: list[str] | None = None) -> None:
    args = common.command_line("denoising_autoencoder", __doc__, epochs=10).parse_args(argv)
    net = build(args.backend, args.seed)
    (x, _), (x_test, _) = common.digits(args)
    damaged, damaged_test = tn.datasets.corrupt(x, 0.25, seed=1), tn.datasets.corrupt(x_test, 0.25, seed=2)
    adam = tn.Adam(1e-2, schedule=common.cosine(args, len(x), 16))
    with common.training(net, args):
        net.fit(damaged, x, loss="mse", optimizer=adam, epochs=args.epochs, batch_size=16)
    before, after = np.mean((damaged_test - x_test) ** 2), net.evaluate(damaged_test, x_test, loss="mse").loss
    print(f"test MSE: {after:.5f} (the damaged digits: {before:.5f})")

    common.save_rows(args.out / "denoised.png", x_test[:12], damaged_test[:12], net.predict(damaged_test[:12]))
    net.layers[4].weight_image(zoom=10, signed=True).save(args.out / "deconv_weights.png")


if __name__ == "__main__":
    common.run(main)
