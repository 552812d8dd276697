"""A model as a Graphviz graph."""

import itertools
from typing import Any

from tinynet._util.extras import require
from tinynet.inspection.stages import input_names, stages
from tinynet.inspection.summary import parameter_count
from tinynet.inspection.tables import escape_control_characters
from tinynet.layers.network import Network


def to_graphviz(model: Network) -> Any:
    """Return a `graphviz.Digraph` with a box for each call of a layer, and shapes on the edges."""
    graphviz = require("graphviz", "plot")
    font = {"fontname": "Helvetica", "fontsize": "11"}
    graph = graphviz.Digraph(
        graph_attr={"ranksep": "0.25"},
        node_attr=font | {"style": "filled,rounded", "color": "gray40", "height": "0.3"},
        edge_attr=font | {"fontsize": "9", "color": "gray40", "arrowsize": "0.7"},
    )
    numbers = itertools.count()  # Nodes get numbers, since Graphviz would read a colon in a layer's name as a port.

    def add_node(shape: str, colour: str, *lines: str) -> str:
        texts = (graphviz.escape(escape_control_characters(line).replace("&", "&amp;")) for line in lines)
        graph.node(node := f"n{next(numbers)}", graphviz.nohtml("\\n".join(texts)), shape=shape, fillcolor=colour)
        return node

    sources = {x: add_node("box", "honeydew", name) for x, name in input_names(model).items()}
    edges = []
    for stage in stages(model):
        count = parameter_count(stage.variables)
        if stage.layer:
            node = add_node("box", "aliceblue", stage.name, stage.kind + (f", {count:,} parameters" if count else ""))
        else:
            node = add_node("ellipse", "white", stage.outputs[0].op.name)
        edges += [(x, node) for x in stage.inputs]
        sources |= dict.fromkeys(stage.outputs, node)
    for number, y in enumerate(model.outputs, 1):
        edges.append((y, add_node("box", "honeydew", "output" if model.single_output else f"output_{number}")))
    for x, node in edges:
        graph.edge(sources[x], node, " " + "×".join(map(str, x.shape)))
    return graph
