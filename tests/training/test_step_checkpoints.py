"""A loop of `Step`s resumes from its checkpoint bit for bit, and a file of another loop is refused."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.learners import X, Y, fit, noisy, plain, values

BATCH_SIZES = [16, 16, 5, 16]  # The short batch comes first after the break, where only the file shows it to be short.


class Loop:
    """Two models with every kind of state, a plain layer, a schedule, a changing rate and a NumPy generator."""

    def __init__(self, backend="numpy", seed=0, width=3, beta=0.9):
        self.first, self.head = noisy(backend, seed), tn.ScaleShift()
        self.second = tn.Sequential([tn.Dense(width, activation="tanh"), tn.Dense(1)], 3, backend=backend, seed=seed)
        self.head(tn.Input(3))
        self.steps = [
            tn.Step(
                lambda x, y: (self.head(self.first(x)) - y) ** 2,
                tn.Adam(0.01, (beta, 0.99), schedule=tn.schedules.Cosine(9)),
                [self.first, self.head],
            ),
            tn.Step(lambda x, y: self.second(self.first(x) + tn.ops.normal(y)) ** 2, tn.SGD(0.1, 0.9), self.second),
        ]
        self.rng = np.random.default_rng(seed)
        self.parts = [*self.steps, self.rng]

    def train(self, start, stop):
        losses = []
        for size in BATCH_SIZES[start:stop]:
            rows = self.rng.choice(len(X), size)
            losses += [step(X[rows], Y[rows]) for step in self.steps]
            self.steps[1].optimizer.lr /= 2
        return losses

    def values(self):
        head = [variable.value.ravel() for variable in self.head.variables.values()]
        return np.concatenate([values(self.first), values(self.second), *head])


@pytest.fixture
def saved(tmp_path):
    loop = Loop()
    loop.train(0, 2)
    tn.save_checkpoint(tmp_path / "loop", loop.parts, position={"batch": np.int64(2), "losses": (0.1, None)})
    return loop, tmp_path / "loop"


def test_a_loop_resumes_bit_for_bit(backend, tmp_path):
    unbroken, resumed = Loop(backend), Loop(backend, seed=1)
    unbroken.train(0, 2)
    tn.save_checkpoint(tmp_path / "loop", unbroken.parts, position=2)
    start = tn.load_checkpoint(tmp_path / "loop", resumed.parts)
    assert resumed.train(start, 4) == unbroken.train(2, 4)
    np.testing.assert_array_equal(resumed.values(), unbroken.values())
    assert (resumed.first.seed, resumed.first.name, unbroken.first.name) == (0, None, None)


def test_a_loop_resumes_on_another_back_end(saved, backend):
    (original, path), resumed = saved, Loop(backend, seed=1)
    assert tn.load_checkpoint(path, resumed.parts) == {"batch": 2, "losses": [0.1, None]}
    np.testing.assert_array_equal(resumed.values(), original.values())
    assert resumed.train(2, 4) == pytest.approx(original.train(2, 4), rel=1e-4)


def test_a_running_loop_rolls_back_and_takes_the_saved_frozen_layers(saved):
    loop, path = saved
    expected = loop.train(2, 4)
    loop.first.layers[1].trainable = False
    tn.load_checkpoint(path, loop.parts)
    assert loop.train(2, 4) == expected


@pytest.mark.parametrize(
    ("options", "choose_parts", "message"),
    [
        ({"width": 4}, list, "cannot load"),
        ({"beta": 0.5}, list, "differs in its optimizers"),
        ({}, lambda parts: parts[:2], "differs in its random generators"),
        ({}, lambda parts: parts[1:], "differs in its number of models"),
        ({}, lambda parts: parts[::-1], "same order"),
    ],
)
def test_another_loop_is_refused_and_left_unchanged(saved, options, choose_parts, message):
    other, untouched = Loop(seed=1, **options), Loop(seed=1, **options)
    with pytest.raises(ValueError, match=message):
        tn.load_checkpoint(saved[1], choose_parts(other.parts))
    assert other.train(0, 1) == untouched.train(0, 1)


def test_an_optimizer_needs_its_own_model(tmp_path):
    nets, optimizers = [plain(), plain()], [tn.Adam(), tn.Adam()]
    for net, optimizer in zip(nets, optimizers, strict=True):
        fit(net, optimizer=optimizer)
    with pytest.raises(ValueError, match="optimizer 1 holds the state of a model that is not listed"):
        tn.save_checkpoint(tmp_path / "loop", [nets[0], *optimizers])
    tn.save_checkpoint(tmp_path / "loop", [*nets, *optimizers])
    with pytest.raises(ValueError, match="belongs to another of the models"):
        tn.load_checkpoint(tmp_path / "loop", [*nets, *optimizers[::-1]])


@pytest.mark.parametrize("position", [{1: 2}, float("nan"), object()])
def test_a_position_that_would_not_come_back_is_refused_and_the_file_kept(saved, position):
    loop, path = saved
    before = path.read_bytes()
    with pytest.raises(TypeError, match="position may hold only"):
        tn.save_checkpoint(path, loop.parts, position=position)
    assert path.read_bytes() == before


def test_the_two_kinds_of_checkpoint_are_told_apart(saved, tmp_path):
    loop, path = saved
    with pytest.raises(ValueError, match=r"opens with tn\.load_checkpoint"):
        fit(plain(), checkpoint=tn.Checkpoint(path, resume=True))
    fit(plain(), checkpoint=tmp_path / "fit")
    with pytest.raises(ValueError, match=r"not written by tn\.save_checkpoint"):
        tn.load_checkpoint(tmp_path / "fit", loop.parts)
