"""Embeddings and attention in whole models: integer inputs, masks, lengths, training and files."""

import numpy as np
import pytest

import tinynet as tn
from tests.helpers.cases.builders import formula_case
from tests.helpers.cases.sequences import ids_of
from tests.helpers.learners import assert_same, fit_tokens, sequence_model
from tests.helpers.parity import Trial, check_backend
from tests.helpers.runtimes import run_onnx
from tests.helpers.support import require
from tinynet import ops

IDS = np.random.default_rng(0).integers(1, 7, (20, 5))


def language_model(backend="numpy"):
    """Id 0 is padding, so the input serves both as indices and as numbers."""
    ids = tn.Input(5)
    x = tn.TransformerBlock(2, 8, causal=True, dropout=0.1)(tn.PositionEmbedding()(tn.Embedding(7, 4)(ids)), ids > 0)
    return tn.Graph(ids, tn.Conv1D(7, 1)(x), backend=backend, seed=0)


def test_embedding_trains_like_pytorch_and_repeats_exactly(backend):
    """With so many rows, a GPU's thread sums several."""
    torch = require("torch")
    ids, y = IDS * 99, np.random.default_rng(1).normal(size=(20, 3, 5))
    nets = [tn.Sequential([tn.Embedding(600, 3)], 5, backend=backend, seed=0) for _ in range(2)]
    weight = torch.tensor(nets[0].layers[0].weight, requires_grad=True)
    for net in nets:
        net.fit(ids, y, loss="mse", optimizer=tn.SGD(1), batch_size=10, shuffle=False, progress=False)
    for rows in (slice(10), slice(10, 20)):
        loss = (weight[torch.tensor(ids[rows])].mT - torch.tensor(y[rows])).square().mean()
        weight = weight - torch.autograd.grad(loss, weight)[0]
    np.testing.assert_allclose(nets[0].layers[0].weight, weight.detach(), atol=1e-6)
    np.testing.assert_array_equal(nets[0].layers[0].weight, nets[1].layers[0].weight)


def test_ids_beyond_the_precision_of_float32_are_exact(backend):
    table, ids = tn.Variable("table", (2**24 + 2,)), tn.Input(2)
    table.host()[-2:] = 1, 2
    table.written()
    program = tn.Program((ids,), (tn.ops.take(table, ids),))
    executable, arrays = backend.compile(program), [np.array([[2**24 + 1, 2**24], [3, 2**24 + 1]])]
    for data in (tn.Data(arrays, 2), backend.stage(arrays, 2)):
        assert executable.run(data)[0].tolist() == [[2, 1], [0, 2]]
    with pytest.raises(ValueError, match="an input that is used for nothing else"):
        backend.compile(tn.Program((ids,), (tn.ops.take(table, ids - 1),)))


@pytest.mark.parametrize("wrong", [7, -1, 2**32 + 1, 2.5, np.nan])
def test_a_wrong_id_names_its_sample(wrong):
    net, ids = tn.Sequential([tn.Embedding(7, 2)], 5, backend="numpy"), IDS.astype(type(wrong))
    ids[13, 2] = wrong
    before, y = net.layers[0].weight, np.zeros((20, 2, 5))
    with pytest.raises(ValueError, match=f"sample 13 of the data gives the index {wrong}, .* from 0 to 6"):
        net.predict(ids)
    with pytest.raises(ValueError, match="sample 13 of x of validation"):
        net.fit(IDS, y, loss="mse", validation=(ids, y), progress=False)
    with pytest.raises(ValueError, match=r"sample 13 of (array|argument) 2"):
        tn.Step(lambda y, x: net(x[::-1]) - y, tn.SGD(), net)(y, ids)
    np.testing.assert_array_equal(net.layers[0].weight, before)


def test_a_column_of_ids_among_numbers():
    x, embedding = tn.Input(2), tn.Embedding(3, 2)
    net = tn.Graph(x, embedding(x[0]) * x[1], backend="numpy")
    np.testing.assert_allclose(net.predict([[2, -0.5]]), -0.5 * embedding.weight[2:])
    with pytest.raises(ValueError, match=r"sample 1 .* index 3"):
        net.predict([[2, 9.5], [3, 0]])


def test_dropout_in_a_block_acts_only_in_training_with_a_mask_for_each_place():
    """Attention gives 1 and the feed-forward part 4, and each is doubled or dropped."""
    block = tn.TransformerBlock(2, 4, dropout=0.5, name="block")
    net, x = tn.Sequential([block], (4, 8), backend="numpy", seed=0), np.zeros((50, 4, 8))
    block.out_proj_weight = block.linear2_weight = np.zeros((4, 4))
    block.out_proj_bias, block.linear2_bias = np.full(4, 1), np.full(4, 4)
    assert (net.predict(x) == 5).all()
    step = tn.Step(lambda x: (net(x) * 0, net(x)), tn.SGD(), net)
    first, second = step(x)[1], step(x)[1]
    values, counts = np.unique(first, return_counts=True)
    assert values.tolist() == [0, 2, 8, 10]
    np.testing.assert_allclose(counts / first.size, 0.25, atol=0.04)
    assert (first != second).mean() > 0.7


def test_a_resumed_run_equals_an_unbroken_one(tmp_path):
    resume, unbroken, resumed = tn.Checkpoint(tmp_path / "run", resume=True), sequence_model(), sequence_model(seed=1)
    fit_tokens(unbroken, epochs=2)
    fit_tokens(sequence_model(), checkpoint=resume)
    fit_tokens(resumed, epochs=2, checkpoint=resume)
    assert_same(resumed, unbroken)


def test_a_block_loads_the_weights_of_pytorch():
    torch = require("torch")
    twin = torch.nn.TransformerEncoderLayer(4, 2, 6, 0, "gelu", batch_first=True, norm_first=True)
    net, x = tn.Sequential([tn.TransformerBlock(2, 6)], (4, 3), backend="numpy"), torch.randn(2, 4, 3)
    net.load_weights(torch.nn.Sequential(twin).state_dict())
    np.testing.assert_allclose(net.predict(x.numpy()), twin(x.mT).mT.detach(), atol=1e-5)


def test_ids_have_no_gradient_but_their_vectors_do():
    net = tn.Sequential([tn.Embedding(7, 2, name="tokens")], 5, backend="numpy")
    assert (net.gradient(IDS, layer="tokens") == 1).all()
    with pytest.raises(ValueError, match="ids have no gradient"):
        net.gradient(IDS)


def test_padding_and_later_steps_change_nothing():
    net = language_model()
    np.testing.assert_allclose(net.predict(IDS[:, :3]), net.predict(IDS)[..., :3], atol=1e-5)
    with pytest.raises(ValueError, match="up to 5 steps"):
        net.predict(np.ones((1, 6), int))

    x, mask, layer = tn.Input((4, 5)), tn.Input(5), tn.MultiHeadAttention(2)
    net, values = tn.Graph([x, mask], layer(x, mask), backend="numpy"), np.random.default_rng(0).normal(size=(2, 4, 5))
    layer.out_proj_bias = [1, 2, 3, 4]
    padded = net.predict([values, [[1, 1, 1, 0, 0], [0] * 5]])
    np.testing.assert_allclose(padded[0, :, :3], net.predict([values[..., :3], np.ones((2, 3))])[0], atol=1e-5)
    assert (layer.out_proj_bias == padded[1].T).all()


def test_a_language_model_learns_and_keeps_its_outputs_in_files(tmp_path):
    net, ids = language_model("auto"), IDS * (np.arange(5) < 4)
    history = net.fit(ids, ids, loss="cross_entropy", optimizer=tn.Adam(0.03), epochs=40, progress=False)
    assert history["loss"][-1] < history["loss"][0] / 5
    expected = net.predict(ids)
    net.save(tmp_path / "model")
    np.testing.assert_array_equal(tn.load(tmp_path / "model").predict(ids), expected)
    net.export_onnx(tmp_path / "model.onnx")
    np.testing.assert_allclose(run_onnx(tmp_path / "model.onnx", ids)[0], expected, atol=1e-4)
    np.testing.assert_allclose(tn.load_onnx(tmp_path / "model.onnx", "numpy").predict(ids), expected, atol=1e-4)
    np.testing.assert_allclose(net.quantize(ids).predict(ids), expected, atol=0.05 * abs(expected).max())


def test_tokens_stream_but_attention_does_not():
    net = tn.Sequential([tn.Embedding(7, 3), tn.GRU(4, sequences=True)], 5, backend="numpy")
    stream = net.stream()
    chunks = [stream.push(IDS[:, :1]), stream.push(IDS[:, 1:])]
    np.testing.assert_allclose(np.concatenate(chunks, 2), net.predict(IDS), atol=1e-6)
    with pytest.raises(ValueError, match=r"cannot stream this model: multiheadattention.* attends to other steps"):
        tn.Sequential([tn.MultiHeadAttention(1, causal=True)], (2, 3), backend="numpy").stream()


def test_lookups_and_products_in_the_cell_of_a_scan(backend):
    def scanned(ids, table):
        def cell(h, token):
            return ops.tanh(h @ ops.take(h, [1, 0]) + ops.take(table, token)), None

        return ops.scan(cell, np.eye(2), ids_of(ids))[0]

    case = formula_case("cell", [(3,)], 3, scanned, None, [(5, 2)])
    check_backend(case, backend)
    trial = Trial(case, "numpy")
    assert tn.gradient_check(trial.net, *trial.x) <= 1e-5


def test_errors_say_what_to_use():
    with pytest.raises(ValueError, match=r"use Conv1D\(3, 1\)"):
        tn.Dense(3)(tn.Input((4, 5)))
    with pytest.raises(ValueError, match="3 heads do not divide 4 features"):
        tn.MultiHeadAttention(3)(tn.Input((4, 5)))
    with pytest.raises(ValueError, match="one value for each of 5 steps"):
        tn.TransformerBlock(2, 8)(tn.Input((4, 5)), tn.Input(4))
    with pytest.raises(ValueError, match=r"context must be \(4, steps\)"):
        tn.MultiHeadAttention(2)(tn.Input((4, 5)), tn.Input((6, 5)))
