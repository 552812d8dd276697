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


def test_writing_a_whole_set_counts_in_every_set_that_overlaps_it():
    a, b, c = (Variable(name, ()) for name in "abc")
    written, earlier = VariableSet([a, b]), VariableSet([b, c])
    written.all_written()
    later, version = VariableSet([a, b, c]), a.version
    written.all_written()
    assert (written.write_count, earlier.write_count, later.write_count) == (4, 2, 2)
    assert (a.version > version > 0, c.version) == (True, 0)
