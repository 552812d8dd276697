"""Several ranks on this machine. Each test starts this file under mpiexec, with the name of one of its jobs."""

import os
import sys
from pathlib import Path

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import (
    LABELS,
    X,
    Y,
    assert_close,
    assert_same,
    fit,
    fit_tokens,
    noisy,
    plain,
    sequence_model,
    values,
)
from tests.helpers.mpi import under_mpiexec


def launch(ranks, job, folder):
    return under_mpiexec(ranks, __name__, job.__name__, folder)


def assert_identical(comm, value):
    assert len({repr(np.asarray(item).tolist()) for item in comm.allgather(value)}) == 1


def matches_one_process(comm):
    def two_heads(backend, seed):
        hidden = tn.Dense(8, activation="tanh")(x := tn.Input(6))
        return tn.Graph(x, [tn.Dense(3)(hidden), tn.Dense(3)(hidden)], backend=backend, seed=seed)

    weighted = {
        "y": [Y, LABELS],
        "loss": ["mse", tn.CrossEntropy(ignore_label=0, class_weight=[1, 2, 5])],
        "sample_weight": np.arange(50),
        "metrics": [[], ["accuracy", "iou"]],
        "validation": (X[:7], [Y[:7], LABELS[:7]]),
    }
    for make, options in [(plain, {"validation": (X[:1], Y[:1])}), (two_heads, weighted)]:
        for kind in (tn.Adam, tn.SGD):  # Batches of 7 give uneven shards, and the last leaves one rank empty.
            alone, shared = make("auto", 0), make("auto", comm.rank)
            expected = fit(alone, optimizer=kind(0.01, clip_norm=0.5), epochs=2, batch_size=7, **options)
            optimizer = kind(0.01, clip_norm=0.5)
            for epoch in range(2):
                history = fit(shared, optimizer=optimizer, batch_size=7, comm=comm, **options)
                assert history == {name: pytest.approx([column[epoch]], 1e-5) for name, column in expected.items()}
            assert_close(alone, shared)
            assert_identical(comm, values(shared))


def shares_statistics_but_not_noise(comm):
    alone, shared, options = noisy(), noisy(), {"batch_size": 49, "x": X[:49], "y": Y[:49]}
    fit(alone, **options)
    fit(shared, comm=comm, on_batch=lambda run: assert_identical(comm, values(shared)), **options)
    np.testing.assert_allclose(shared.layers[1].running_mean, alone.layers[1].running_mean, atol=1e-6)
    net = tn.Sequential([tn.Dense(64, weight_init="ones", bias=False), tn.Dropout(0.5)], 1, seed=0)
    fit(net, np.ones((comm.size, 1)), np.zeros((comm.size, 64)), optimizer=tn.SGD(0.1), comm=comm)
    assert len(np.unique(net.layers[0].weight.round(5))) == comm.size + 1  # Dropout kept it on 0, 1, 2... ranks.


def sorted_rows_give_each_rank_a_fair_share(comm):
    for x in (np.linspace(-3, 3, 400), np.tile([-2.0, 2.0], 200)):
        net = tn.Sequential([tn.BatchNorm(momentum=1)], 1)
        fit(net, x, x, batch_size=len(x), shuffle=False, comm=comm)
        assert net.layers[0].running_var.item() == pytest.approx(x.var(), rel=0.05)


def weighs_by_the_whole_set_and_batch(comm):
    net, rare = tn.Sequential([tn.Dense(1, weight_init="zeros", bias=False)], 1), np.arange(8) == 7
    options = {"batch_size": 4, "shuffle": False, "comm": comm}
    fit(net, np.ones((8, 1)), rare, sample_weight=np.where(rare, 7, 1), optimizer=tn.SGD(1), **options)
    assert net.layers[0].weight.item() == pytest.approx(2 * 7 / 4 / 1.75)
    net, x = tn.Sequential([tn.BatchNorm()], 1), np.array([1, 1, 1, 1, 9.0])
    fit(net, x, x, **options)
    assert net.layers[0].running_mean.item() == pytest.approx(0.1 + 0.025 * 8.9)
    with pytest.raises(ValueError, match="one value a channel"):
        fit(net, x, x, **options | {"batch_size": 2})


def stops_saves_and_resumes(comm, folder):
    resume, unbroken, resumed = tn.Checkpoint(folder / "run", resume=True), noisy(), noisy(seed=None)
    expected = fit(unbroken, epochs=4, comm=comm, progress=True)
    stop = (lambda run: (run.epoch, run.batch) == (3, 2) and run.stop()) if comm.rank == 1 else None
    assert fit(noisy(), epochs=4, comm=comm, checkpoint=resume, on_batch=stop).epochs == 3
    assert fit(resumed, epochs=4, comm=comm, checkpoint=resume) == expected
    assert_same(resumed, unbroken)


def raises_everywhere(comm, folder):
    net, last = plain(), comm.rank == comm.size - 1
    for options, kind, message in [
        ({"x": X * np.nan if last else X}, (ValueError, RuntimeError), "sample 0 of x"),
        ({"x": X + last}, ValueError, "differ in samples"),
        ({"epochs": 1 + last}, ValueError, "differ in epochs"),
        ({"checkpoint": folder / "run"}, (FileExistsError, RuntimeError), "did not write"),
        ({"x": [(X, Y)], "y": None}, ValueError, "not a stream"),
        (
            {"y": np.where(np.arange(50)[:, None], Y, 1e30), "shuffle": False},
            tn.NonFiniteError,
            "batch 1 of epoch 1.*infinity arose in",
        ),
    ]:
        with pytest.raises(kind, match=message):
            fit(net, comm=comm, **options)
    assert_same(net, plain())
    backbone = plain().quantize(X * (1 + last), tolerance=None)
    backbone.trainable = False
    for first in (tn.Normalize.from_data(X + last), backbone):
        with pytest.raises(ValueError, match="differ in the model's constants"):
            fit(tn.Sequential([first, tn.Dense(3)], 6), comm=comm)
    sequences = tn.Sequential([tn.Normalize.from_data(X[:, None]), tn.GRU(3)], (1, 6))
    assert fit(sequences, comm=comm).epochs == 1


def follows_a_whole_recipe(comm):
    def run(seed, schedule, **options):
        optimizer = tn.SGD(0.1, schedule=schedule, ema_decay=0.8)
        options |= {"loss": tn.MSE() + tn.MAE() / 2, "metrics": ["r2", "f1", "auc"], "validation": 0.28}
        fit(net := plain(seed=seed), y=np.eye(3)[LABELS], optimizer=optimizer, epochs=3, batch_size=7, **options)
        return net

    def record(run):
        run.record(score=run.epoch)

    for schedule in (tn.schedules.OneCycle(), tn.schedules.Plateau(patience=0, monitor="score", maximize=False)):
        net, alone = (
            run(comm.rank, schedule, comm=comm, on_epoch=None if comm.rank else record),
            run(0, schedule, on_epoch=record),
        )
        assert_close(net, alone)
        assert_identical(comm, [*values(net), *np.ravel(list(net.history.values()))])
        for name, expected in alone.history.items():
            assert net.history[name] == pytest.approx(expected, rel=1e-4)


def augments_and_resumes(comm, folder):
    def run(epochs, **options):
        layers = [tn.RandomAffine(shift=0.3), tn.Mixup(1), tn.Conv1D(1, 1)]
        fit(net := tn.Sequential(layers, (1, 6), seed=0), y=X, epochs=epochs, comm=comm, **options)
        return net

    resume = tn.Checkpoint(folder / "augmented", resume=True)
    run(1, checkpoint=resume)
    assert_same(resumed := run(2, checkpoint=resume), run(2))
    assert_identical(comm, values(resumed))


def trains_on_tokens(comm):
    alone, shared = sequence_model(dropout=0), sequence_model(comm.rank, dropout=0)
    fit_tokens(alone, optimizer=tn.SGD(0.1), batch_size=7)
    fit_tokens(shared, optimizer=tn.SGD(0.1), batch_size=7, comm=comm)
    assert_close(alone, shared)
    assert_identical(comm, values(shared))


def everything(comm, folder):
    trains_on_tokens(comm)
    augments_and_resumes(comm, folder)
    follows_a_whole_recipe(comm)
    matches_one_process(comm)
    shares_statistics_but_not_noise(comm)
    sorted_rows_give_each_rank_a_fair_share(comm)
    weighs_by_the_whole_set_and_batch(comm)
    stops_saves_and_resumes(comm, folder)
    raises_everywhere(comm, folder)


def one_rank_fails(comm, folder):
    fit(plain(), epochs=10**9, comm=comm, on_batch=lambda run: 1 / (run.rank - 1))


def test_two_ranks(tmp_path):
    result = launch(2, everything, tmp_path)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count("epoch 4/4: loss") == 1
    assert sorted(os.listdir(tmp_path)) == ["augmented", "run"]


def test_a_failure_on_one_rank_ends_the_job(tmp_path):
    result = launch(2, one_rank_fails, tmp_path)
    assert result.returncode != 0
    assert "ZeroDivisionError" in result.stderr


if __name__ == "__main__":
    from mpi4py import MPI

    try:
        globals()[sys.argv[1]](MPI.COMM_WORLD, Path(sys.argv[2]))
    except (AssertionError, pytest.fail.Exception):  # the other rank may be waiting
        sys.excepthook(*sys.exc_info())
        MPI.COMM_WORLD.Abort(2)
