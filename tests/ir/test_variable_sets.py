"""Counting the writes to a set of variables."""

import copy
import pickle
import weakref

import pytest

from tinynet.ir.variable import Variable, VariableSet


def test_a_set_counts_the_writes_to_its_members_only():
    shared, own, other = (Variable(name, ()) for name in ("shared", "own", "other"))
    first, second = VariableSet([shared, own]), VariableSet([shared, other])
    own.value = 1
    assert (first.write_count, second.write_count) == (1, 0)
    shared.value = 1
    assert (first.write_count, second.write_count) == (2, 1)
    assert VariableSet([own, shared]) is first


def test_a_shared_variable_does_not_keep_the_rest_of_a_set_alive():
    shared, own = Variable("shared", ()), Variable("own", ())
    variables, reference = VariableSet([shared, own]), weakref.ref(own)
    del own, variables
    assert reference() is None
    shared.value = 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))], ids=["copy", "pickle"])
def test_a_copy_counts_the_writes_to_its_own_members(duplicate):
    original = VariableSet([Variable("a", ())])
    copied = duplicate(original)
    (member,) = copied
    member.value = 1
    assert (original.write_count, copied.write_count) == (0, 1)
