"""`load_weights` on the forms in which PyTorch gives its weights."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.support import require

torch = require("torch")

X = np.random.default_rng(0).normal(size=(3, 4, 5)).astype(np.float32)


def stack(levels, name=None):
    names = [name] + [None] * (levels - 1)
    return [tn.GRU(2, sequences=True, bidirectional=True, name=each) for each in names]


@pytest.mark.parametrize(
    ("prefix", "layers"),
    [
        ("", lambda: stack(3)),
        ("0.", lambda: stack(3)),
        ("rnn.", lambda: stack(3, "rnn")),
        ("rnn.", lambda: [tn.Sequential(stack(3), (4, 5), name="rnn")]),
        ("module._orig_mod.rnn.", lambda: stack(3, "rnn")),
    ],
)
def test_a_stacked_recurrent_module_fills_successive_layers(prefix, layers):
    theirs = torch.nn.GRU(4, 2, num_layers=3, bidirectional=True, batch_first=True)
    net = tn.Sequential(layers(), (4, 5), backend="numpy")
    net.load_weights(dict(theirs.named_parameters(prefix.rstrip("."))))
    np.testing.assert_allclose(net.predict(X), theirs(torch.tensor(X).mT)[0].mT.detach(), atol=1e-6)


def test_a_stack_does_not_run_on_into_another_modules_layers():
    theirs = torch.nn.ModuleDict({name: torch.nn.GRU(4, 2, n, bidirectional=True) for name, n in (("a", 2), ("b", 1))})
    net = tn.Sequential([*stack(1, "a"), *stack(1, "b")], (4, 5), backend="numpy")
    with pytest.raises(ValueError, match="a layer for each of its num_layers"):
        net.load_weights(theirs.state_dict(), strict=False)


def test_a_single_layer_in_bfloat16():
    theirs, net = torch.nn.Linear(4, 2).bfloat16(), tn.Sequential([tn.Dense(2)], 4, backend="numpy")
    net.load_weights(theirs.state_dict())
    np.testing.assert_array_equal(net.layers[0].weight, theirs.weight.float().detach())


def test_what_holds_a_state_dict_but_is_none_is_named(tmp_path):
    theirs, net = torch.nn.Linear(4, 2), tn.Sequential([tn.Dense(2)], 4, backend="numpy")
    torch.save(theirs.state_dict(), tmp_path / "state.pt")
    for source, advice in [
        (theirs, r"module\.state_dict\(\)"),
        (net, r"other\.weights"),
        ({"epoch": 3, "model": theirs.state_dict()}, "dicts under 'model'"),
        (tmp_path / "state.pt", r"torch\.load\(path\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=advice):
            net.load_weights(source)
