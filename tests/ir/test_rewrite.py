"""The rewrite engine: the order of rules, conditions, use counts, the fixpoint and merging."""

import tinynet as tn
from tinynet import ops
from tinynet.ir.rewrite import Uses, apply_rules, rule, substitute
from tinynet.ir.tensor import topological


def op_names(y):
    return [node.op.name for node in topological([y])]


@rule(ops.exp)
def exp_to_log(match):
    return ops.log(*match.node.inputs)


@rule(ops.log)
def log_to_tanh(match):
    return ops.tanh(*match.node.inputs)


def test_a_replacement_is_rewritten_again_only_at_a_fixpoint():
    y, rules = ops.exp(tn.Input(2)), [exp_to_log, log_to_tanh]
    assert op_names(*apply_rules("test", [y], rules)) == ["input", "log"]
    assert op_names(*apply_rules("test", [y], rules, fixpoint=True)) == ["input", "tanh"]


def test_a_rule_that_declines_passes_the_node_on_and_one_that_keeps_it_does_not():
    y = ops.exp(tn.Input(2))
    decline, keep = rule(ops.exp)(lambda match: None), rule(ops.exp)(lambda match: match.node)
    assert op_names(*apply_rules("test", [y], [decline, exp_to_log])) == ["input", "log"]
    assert apply_rules("test", [y], [keep, exp_to_log], fixpoint=True)[0] is y


def test_the_only_consumer_is_judged_on_the_graph_before_the_pass():
    @rule(ops.sqrt, when=lambda match: match.is_only_consumer())
    def absorb_input(match):
        return ops.sqrt(*match.node.inputs[0].inputs)

    hidden = ops.exp(tn.Input(2))
    y, rules = ops.sqrt(hidden), [exp_to_log, absorb_input]
    assert op_names(apply_rules("test", [y], rules)[0]) == ["input", "sqrt"]
    for other_use in (hidden, ops.tanh(hidden)):
        assert op_names(apply_rules("test", [y, other_use], rules)[0]) == ["input", "log", "sqrt"]


def test_each_read_and_each_output_is_a_use():
    x = tn.Input(2)
    square = x * x
    y = ops.exp(square)
    uses = Uses([y])
    assert [uses.count(node) for node in (x, square, y)] == [2, 1, 1]
    assert [uses.only_consumer(node) for node in (x, square, y)] == [None, y, None]


def test_equal_nodes_merge_but_inputs_of_one_shape_do_not():
    a, b = tn.Input(2), tn.Input(2)
    first, again, other_constant, other_input = apply_rules("test", [a + 1, a + 1, a + 2, b + 1], [], merge_equal=True)
    assert first is again
    assert len({first, other_constant, other_input}) == 3


def test_substituting_another_shape_infers_the_new_types_and_leaves_the_old_graph():
    x = tn.Input(2)
    y = ops.concat(x, ops.exp(x))
    (larger,) = substitute([y], {x: tn.Input(5)})
    assert (y.shape, larger.shape) == ((4,), (10,))
