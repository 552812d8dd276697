"""Each example at a small size: the model that it saves has learned its task, and its pictures show something."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw

import common
import signal_denoiser
import tinynet as tn
import upscaler

EXAMPLES = Path(common.__file__).parent


@pytest.fixture(scope="module")
def unseen():
    return [array[:500] for array in tn.datasets.mnist_sample()[1]]


@pytest.fixture
def run(tmp_path, capsys):
    """Runs an example and checks its pictures; gives the saved model and what was printed."""

    def run(name, options, *pictures):
        out = tmp_path / "out"
        importlib.import_module(name).main([*map(str, options), "--out", str(out)])
        assert {path.stem for path in out.glob("*.png")} == set(pictures)
        for path in out.glob("*.png"):
            assert tn.pictures.read_image(path)[:, 1:-1, 1:-1].std() > 0.05
        return tn.load(out / "model.safetensors"), capsys.readouterr().out

    return run


def size(samples, epochs):
    return ["--samples", samples, "--epochs", epochs]


def printed(text, label):
    return float(re.search(rf"{label}: ([\d.]+)", text)[1])


def mse(a, b):
    return np.mean((a - b) ** 2)


def test_autoencoder(run):
    net, text = run("mnist_autoencoder", size(6000, 3), "reconstructions", "conv_weights", "deconv_weights")
    x = tn.datasets.mnist_sample()[1][0]
    error = mse(net.predict(x), x)
    assert error < mse(x.mean(0), x) / 2
    assert printed(text, "test MSE") == pytest.approx(error, abs=1e-5)
    assert net.backend.description in text
    assert printed(text, "training time") > 0


def test_lenet(run, unseen):
    net, _ = run("mnist_lenet", size(3000, 3), "table_weights")
    assert np.mean(net.predict(unseen[0]).argmax(1) == unseen[1]) > 0.9
    assert np.array_equal(net.layers[3].weight.any(axis=(2, 3)).T, tn.ConnectionTable.lenet5().connected)


def test_lenets_shift_moves_each_image_its_own_way_and_only_in_training():
    dot, image = np.zeros((200, 1, 3, 3)), tn.Input((1, 3, 3))
    dot[:, 0, 1, 1] = 1
    shift = importlib.import_module("mnist_lenet").RandomShift()
    moved, kept = tn.Graph(image, [shift(image, training=True), shift(image)], seed=0).predict(dot)
    assert (moved.sum(axis=(1, 2, 3)) == 1).all()
    assert moved.any(axis=0).all()
    assert (kept == dot).all()


def test_mnist_record(run, unseen):
    net, text = run("mnist_record", [*size(2400, 1), "--tune"])
    assert np.mean(net.predict(unseen[0]).argmax(1) == unseen[1]) > 0.9
    assert printed(text, "held-out accuracy") > 90


def test_classifier(run, unseen):
    net, _ = run("classifier", size(2000, 2), "easiest_and_hardest")
    assert np.mean(net.predict(unseen[0]).argmax(1) == unseen[1]) > 0.9


def test_denoising_autoencoder(run, unseen):
    net, _ = run("denoising_autoencoder", size(2000, 2), "denoised", "deconv_weights")
    damaged = tn.datasets.corrupt(unseen[0], 0.25, seed=5)
    assert mse(net.predict(damaged), unseen[0]) < mse(damaged, unseen[0]) / 2


@pytest.mark.slow
def test_unet(run, unseen):
    net, _ = run("unet", size(2000, 3), "segments")
    x, labels = unseen
    found, ink = net.predict(tn.datasets.corrupt(x, noise=0.2, seed=5)).argmax(1), x[:, 0] > 0.5
    assert np.mean((found < 10) == ink) > 0.96
    assert np.mean((found == labels[:, None, None])[ink]) > 0.25  # chance is 0.1


def test_vae(run, unseen):
    net, _ = run("vae", size(4000, 3), "samples", "reconstructions")
    x, (encoder, _) = unseen[0], net.layers
    assert mse(net.predict(x)[0], x) < 0.7 * mse(x.mean(0), x)
    mean, log_variance = np.split(encoder.predict(x), 2, axis=1)
    assert 0.5 < np.mean(mean**2 + np.exp(log_variance)) < 2  # codes spread like the prior that samples come from


@pytest.mark.slow
def test_dcgan(run, unseen):
    generator, _ = run("dcgan", size(4000, 3), "samples")
    real, drawn = unseen[0], generator.predict(np.random.default_rng(0).normal(size=(500, 32)))
    assert np.corrcoef(drawn.mean(0).ravel(), real.mean(0).ravel())[0, 1] > 0.9  # ink where digits have it
    assert drawn.std(0).mean() > real.std(0).mean() / 2  # and not one image over and over


def test_signal_denoiser(run):
    net, _ = run("signal_denoiser", size(1000, 5), "signals")
    noisy, clean = signal_denoiser.waves(50, seed=5)
    assert mse(net.predict(noisy), clean) < mse(noisy, clean) / 4


def test_physics_informed(run):
    net, text = run("physics_informed", size(64, 8), "solution")
    np.testing.assert_allclose(net.predict([[0.5, 0.25], [0.5, 0.75], [0, 0.5]]).ravel(), [1, -1, 0], atol=0.15)
    assert printed(text, "relative error") < 0.15


def draw_photos(folder, sizes):
    rng = np.random.default_rng(0)
    for index, (width, height) in enumerate(sizes):
        image = Image.new("RGB", (width, height))
        for x, y, radius, *colour in rng.integers(0, (width, height, 15, 256, 256, 256), (80, 6)).tolist():
            ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), tuple(colour))
        image.save(folder / f"{index}.png")


def test_upscaler(run, tmp_path):
    draw_photos(tmp_path, [(120, 90), (64, 150), (101, 75)])
    (tmp_path / "out").mkdir()
    Image.new("RGB", (40, 40)).save(tmp_path / "out/enlarged.png")  # an earlier result is no photo to learn from
    _, text = run("upscaler", [tmp_path, *size(1000, 10)], "enlarged", "comparison")
    assert printed(text, "test PSNR") > printed(text, "bicubic")
    assert tn.pictures.read_image(tmp_path / "out/enlarged.png").shape == (3, 150, 202)


def test_upscaler_names_a_photo_that_is_too_small(tmp_path):
    draw_photos(tmp_path, [(31, 90), (64, 64)])
    with pytest.raises(ValueError, match=r"0\.png is smaller than a patch"):
        upscaler.main([str(tmp_path), "--out", str(tmp_path / "out")])


def script(folder, *options):
    command = [sys.executable, EXAMPLES / "mnist_autoencoder.py", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)


def test_a_script_runs_from_any_folder_on_the_back_end_that_it_is_given(tmp_path):
    done = script(tmp_path, "--backend", "numpy", "--samples", "64", "--epochs", "1")
    assert "back end: numpy" in done.stdout, done.stderr
    assert (tmp_path / "out/autoencoder/reconstructions.png").exists()


def test_a_missing_folder_gets_a_message_and_writes_nothing(tmp_path):
    done = script(tmp_path, "--data", "nowhere")
    assert done.returncode == 1
    assert re.fullmatch(r"error: .*nowhere.*\n", done.stderr)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("options", "folder"), [(["--download"], None), (["--data", "here"], "here")])
def test_the_options_choose_the_data(options, folder, monkeypatch):
    monkeypatch.setattr(tn.datasets, "mnist", lambda folder, dtype: (([1, 2, 3], [4, 5, 6]), folder))
    args = common.command_line("test", None, epochs=1).parse_args([*options, "--samples", "2"])
    assert common.digits(args) == (([1, 2], [4, 5]), folder)


@pytest.mark.slow
@pytest.mark.parametrize("model", ["gru", "transformer"])
def test_char_model(run, model, tmp_path):
    line = "a naïve fox jumps over the dog\n"
    (tmp_path / "text").write_text(line * 50, encoding="utf-8")
    _, text = run("char_model", [tmp_path / "text", "--model", model, *size(1600, 1)])
    assert printed(text, "test bits per character") < 1
    assert "fox jumps" in (tmp_path / "out/sample.txt").read_text(encoding="utf-8")[64:]


def test_forecaster(run, tmp_path):
    rows = [f"{day},{100 + day / 20 + 5 * np.sin(day / 2):.2f}\n" for day in range(400)]
    (tmp_path / "data.csv").write_text("\ufeffday,sales\n" + "".join(rows), encoding="utf-8")
    _, text = run("forecaster", [tmp_path / "data.csv", *size(2000, 3)], "forecasts")
    assert printed(text, "test mean absolute error") < printed(text, "repeating the last value") / 4
    (tmp_path / "data.csv").write_text("day,sales\n1,2\n2,\n")
    with pytest.raises(ValueError, match="line 3, column 'sales'"):
        run("forecaster", [tmp_path / "data.csv"])
