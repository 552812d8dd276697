"""Checks of training. Each takes a `Run`, which has trained without a break, and holds it against an oracle."""

import pickle
import signal

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.combinations.comparing import (
    TOLERANCES,
    assert_close,
    assert_same_history,
    assert_same_weights,
    flat,
)
from tinynet import ops

# A change of the weights is a difference of larger numbers, so it has fewer good digits than they.
CHANGE_TOLERANCES = {"float32": 1e-3, "mixed": 0.1}


class Run:
    """A recipe's model, trained. With `comm`, every rank must make it and call the same checks."""

    def __init__(self, recipe, folder, comm=None, backend=None):
        self.recipe, self.folder, self.comm = recipe, folder, comm
        self.net = recipe.model(backend)
        self.initial, self.options = self.net.weights, recipe.options(self.net)
        self.history = self.net.fit(**self.options, comm=comm)
        self.weights = self.net.weights

    def again(self, net=None, **changes):
        net = net or self.recipe.model()
        net.fit(**self.recipe.options(net) | changes, comm=self.comm)
        return net


def _assert_same_change(actual, expected, initial, precision, what):
    """Compare how far the weights have moved, in the mean square, since a kink of ReLU may move a few of them more."""
    change, wanted = flat(actual) - flat(initial), flat(expected) - flat(initial)
    assert wanted.any(), f"{what}: nothing was learned"
    error = np.linalg.norm(change - wanted) / np.linalg.norm(wanted)
    assert error <= CHANGE_TOLERANCES[precision], f"{what}: the weights' change is off by {error:.2g}"


def _assert_alike(run, other, what):
    precision = run.recipe.precision
    assert list(run.history) == list(other.history)
    for name in {"loss", "val_loss", "lr"}.intersection(other.history):
        assert_close(run.history[name], other.history[name], TOLERANCES[precision], f"{name} against {what}")
    _assert_same_change(run.weights, other.weights, run.initial, precision, what)


def follows_numpy(run):
    _assert_alike(run, Run(run.recipe, run.folder, run.comm, "numpy"), "NumPy")


def ranks_agree(run):
    for weights, history in run.comm.allgather((run.weights, dict(run.history))):
        assert_same_weights(weights, run.weights, "another rank")
        assert_same_history(history, run.history, "another rank")
    if not run.recipe.depends_on_shares(run.net):
        _assert_alike(run, Run(run.recipe, run.folder), "one process")


def frozen_parts_stay(run):
    body = run.net["body"]
    prefix = {None: (), "body": "body.", "first": f"body.{body.layers[0].label}."}[run.recipe.frozen]
    for name, initial in run.initial.items():
        assert not name.startswith(prefix) or np.array_equal(run.weights[name], initial), f"{name} has changed"
    assert not np.array_equal(run.weights["head.weight"], run.initial["head.weight"])


def _kept_epoch(run):
    """The index of the epoch whose weights the model must end with."""
    losses = run.history.get("val_loss", run.history["loss"])
    return np.argmin(losses) if run.options["early_stopping"] else len(losses) - 1


def ends_with_the_right_weights(run):
    """They are those of the best epoch, or their moving average up to it, however often a callback looks at them."""
    steps = []
    watched = run.again(on_batch=lambda state: steps.append((state.epoch, flat(state.model.weights))))
    assert_same_weights(watched.weights, run.weights, "with on_batch")
    kept, decay = _kept_epoch(run), run.options["optimizer"].ema_decay or 0.0
    values = [weights for epoch, weights in steps if epoch <= kept + 1]
    average = np.average(values, axis=0, weights=decay ** np.arange(len(values))[::-1])
    assert_close(flat(run.weights), average, 1e-5, "the final weights")
    loss, validation = run.options["loss"], run.options["validation"]
    if isinstance(validation, tuple) and getattr(loss, "class_weight", None) != "balanced":
        result = run.net.evaluate(*validation, loss=loss, metrics=run.options["metrics"])
        assert_close(run.history["val_loss"][kept], result.loss, TOLERANCES[run.recipe.precision], "val_loss")


class PowerCutError(Exception):
    pass


def resumes(run):
    rng, path = run.recipe.random("interruption"), run.folder / "run.safetensors"
    checkpoint = tn.Checkpoint(path, every=rng.choice([1, 1, 2]), resume=True)
    moment = rng.randint(1, run.history.epochs), rng.randint(1, 2)
    # An error on a rank ends the whole job, so ranks can only stop.
    error = None if run.comm else rng.choice([None, PowerCutError, KeyboardInterrupt])

    def interrupt(state):
        if (state.epoch, state.batch) != moment:
            return
        if error is PowerCutError:
            raise error
        signal.raise_signal(signal.SIGINT) if error else state.stop()

    if error:
        with pytest.raises(error):
            run.again(checkpoint=checkpoint, on_batch=interrupt)
    else:
        run.again(checkpoint=checkpoint, on_batch=interrupt)
    for what in ("resumed", "resumed when finished"):
        resumed = run.again(checkpoint=checkpoint)
        assert_same_weights(resumed.weights, run.weights, what)
        assert_same_history(resumed.history, run.history, what)
        assert resumed.classes == run.net.classes
    if not run.comm or not run.comm.rank:
        assert_close(flat(tn.load(path).weights), flat(run.weights), 0, "the checkpoint as a model")


def a_pickle_carries_on(run):
    """This trains the run's model further, so it comes last."""
    optimizer = run.options["optimizer"]
    copy, copied_optimizer = pickle.loads(pickle.dumps((run.net, optimizer)))
    assert copy.precision == run.net.precision
    run.again(copy, optimizer=copied_optimizer, epochs=2)
    run.again(run.net, optimizer=optimizer, epochs=2)
    assert_close(flat(copy.weights), flat(run.net.weights), 0, "a pickle that trains on")


def steps_of_your_own(run):
    """A loop with a gradient penalty, against NumPy and against one that is saved and resumed."""
    recipe, path = run.recipe, run.folder / "steps.safetensors"
    has_penalty = not recipe.body.has_tokens and recipe.random("penalty").random() < 0.6
    x, y = recipe.x, np.random.default_rng(0).random((len(recipe.x), *run.net.outputs[0].shape))

    def loop(backend=None, seed=None):
        net = recipe.model(backend, seed)

        def loss(x, y):
            output = net(x)
            error = ops.mean((output - y) ** 2)
            return error + ops.mean(ops.grad(ops.tanh(output), x) ** 2) if has_penalty else error

        return net, tn.Step(loss, recipe.optimizer(in_fit=False), net)

    (net, step), (twin, twin_step), (resumed, resumed_step) = loop(), loop("numpy"), loop(seed=recipe.seed + 1)
    losses = [step(x[:12], y[:12])]
    tn.save_checkpoint(path, [step], position=1)
    losses += list(step.run(x, y, batch_size=18))
    expected = [twin_step(x[:12], y[:12]), *twin_step.run(x, y, batch_size=18)]
    assert_close(losses, expected, TOLERANCES[recipe.precision], "the steps' losses against NumPy")
    _assert_same_change(net.weights, twin.weights, run.initial, recipe.precision, "steps against NumPy")
    assert tn.load_checkpoint(path, [resumed_step]) == 1
    assert_close(resumed_step.run(x, y, batch_size=18), losses[1:], 0, "the resumed steps' losses")
    assert_same_weights(resumed.weights, net.weights, "resumed steps")
