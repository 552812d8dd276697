"""Summaries, drawings, layer outputs, profiles and charts."""

import html
import io
import itertools
import shutil
import timeit
from xml.etree import ElementTree

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinynet as tn
from tests.helpers.models_to_keep import chain, inputs_for, tangle
from tests.helpers.support import require, unavailable
from tinynet.pictures import plots

NAMES = ['a "b" c', "<b>bold</b>", "cost $5 & $6 &amp;", "back\\slash \\N\\", "a:b -> c;", "$\\frac{$"]


def model_with_awkward_names():
    return tn.Sequential([tn.Dense(2, name=name) for name in [*NAMES, "two\nlines"]], 2, name="<i>", backend="numpy")


def summary_rows(net):
    return [line.split() for line in net.summary().splitlines()]


def test_summary_gives_shapes_counts_and_the_back_end(backend):
    net = chain(backend)
    assert ["first", "Conv2D", "(6,", "8,", "8)", "60"] in summary_rows(net)
    assert ["conv_4", "Conv2D", "(16,", "2,", "2)", str(60 * 9 + 16)] in summary_rows(net)  # connected pairs only
    assert f"{60 + 12 + 556 + 128 + 195} parameters" in net.summary()
    assert backend.description in net.summary()
    assert repr(net.summary()) == str(net.summary())


def test_repr_gives_shapes_and_counts_in_one_line():
    net = tn.Sequential([tn.Flatten(), tn.Dense(10)], (1, 28, 28), backend="numpy")
    assert repr(net) == "<Sequential: (1, 28, 28) -> (10,); 2 layers, 7,850 parameters>"
    a, b = tn.Input(3), tn.Input(2)
    graph = tn.Graph([a, b], [tn.Dense(2)(a) + b, b * 2], backend="numpy", name="two\nlines")
    assert repr(graph) == r"<Graph 'two\nlines': (3,), (2,) -> (2,), (2,); 1 layer, 8 parameters>"


def test_summary_of_a_graph_shows_sources_and_counts_shared_layers_once():
    net = tangle()
    assert ["shared#2", "Conv2D", "input_2", "(2,", "6,", "6)", "38"] in summary_rows(net)
    assert ["conv_1", "Conv2D", "(2,", "6,", "6)", "6"] in summary_rows(
        net
    )  # at the size where the nested model is used
    assert f"{38 + 10 + 44 + 8} parameters" in net.summary()


def test_names_are_escaped_in_tables():
    net = model_with_awkward_names()
    assert len(net.summary().splitlines()) == len(NAMES) + 8
    for markup in (net._repr_html_(), net.profile([[1, 2]], repeats=1)._repr_html_()):
        assert "<b>bold" not in markup
        assert "<i>" not in markup
        assert all(f">{html.escape(name)}<" in markup for name in [*NAMES, "two\\nlines"])


def rendered_svg(net):
    require("graphviz")
    if not shutil.which("dot"):
        unavailable("needs Graphviz's dot program")
    return ElementTree.fromstring(net.to_graphviz().pipe("svg"))


def test_names_are_escaped_in_graphviz():
    texts = {element.text for element in rendered_svg(model_with_awkward_names()).findall(".//{*}text")}
    assert texts >= {*NAMES, "two\\nlines"}


def test_the_drawing_has_every_connection():
    kinds = [group.get("class") for group in rendered_svg(tangle()).findall(".//{*}g")]
    assert (kinds.count("node"), kinds.count("edge")) == (2 + 13 + 2, 16 + 2)


def test_layer_outputs_are_those_of_the_layers_so_far(backend):
    net = chain(backend)
    x = inputs_for(net)
    outputs = net.layer_outputs(x)
    assert list(outputs) == [layer.name for layer in net.layers]
    for count, output in enumerate(outputs.values(), 1):
        assert_allclose(output, tn.Sequential(net.layers[:count], (1, 8, 8), backend="numpy").predict(x), atol=1e-5)


def test_layer_images_have_a_tile_for_each_channel():
    net = tn.Sequential([tn.Activation("relu", name="maps"), tn.Flatten(name="vector")], (2, 1, 2), backend="numpy")
    images = net.layer_images([[[[-1, 2]], [[4, 0]]]] * 2, zoom=1)
    assert np.array(images["maps"])[1::2].tolist() == [[255, 0, 128, 255, 255, 0, 255]] * 2
    assert np.array(images["vector"])[1, 1::2].tolist() == [0, 128, 255, 0]


def test_profile_times_each_layer_on_the_models_back_end(backend, monkeypatch):
    ticks = itertools.count(1)

    def repeat(run, number, repeat):
        run()
        return [1e9, *[next(ticks)] * (repeat - 1)]

    monkeypatch.setattr(timeit, "repeat", repeat)
    net = tangle(backend)
    profile = net.profile(inputs_for(net))
    assert list(profile.layers.items())[:3] == [("shared", 2), ("multiply", 3), ("shared#2", 4)]
    assert (profile.total, len(profile.layers)) == (1, 13)
    assert backend.description in str(profile)


def test_loss_curves_pair_training_with_validation():
    require("matplotlib")
    figure = plots.loss_curves({"loss": [3, 2, 1], "$\\frac{$": [0.5, 0.6, 0.7], "val_loss": [4, 3, 2], "none": []})
    assert [len(axes.lines) for axes in figure.axes] == [2, 1]
    assert figure.axes[0].lines[1].get_xydata().tolist() == [[1, 4], [2, 3], [3, 2]]
    assert figure._repr_png_().startswith(b"\x89PNG")
    with pytest.raises(ValueError, match="empty"):
        plots.loss_curves({"loss": []})


def test_confusion_matrix_has_true_classes_in_rows():
    require("matplotlib")
    figure = plots.confusion_matrix([[1234567, 1], [0, 0]], ["$\\frac{$", "b"])
    assert {(t.get_position(), t.get_text()) for t in figure.axes[0].texts} == {((0, 0), "1234567"), ((1, 0), "1")}
    figure.savefig(io.BytesIO(), format="png")  # a formula would not parse
    for matrix, labels in [([[1, 2]], None), ([[1]], "ab"), ([[-1]], None)]:
        with pytest.raises(ValueError, match="matrix"):
            plots.confusion_matrix(matrix, labels)
