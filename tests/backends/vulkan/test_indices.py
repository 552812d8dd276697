"""Symbolic indices against Python's own integers."""

import operator
from random import Random

import pytest

from tinynet.backends.vulkan.spirv.indices import condition, flatten, unflatten, variable, within
from tinynet.backends.vulkan.spirv.opcodes import Op
from tinynet.backends.vulkan.spirv.values import U32, Value, u32

OPERATIONS = {
    Op.I_ADD: operator.add,
    Op.I_MUL: operator.mul,
    Op.U_DIV: operator.floordiv,
    Op.U_MOD: operator.mod,
    Op.U_LESS_THAN: operator.lt,
    Op.LOGICAL_AND: operator.and_,
    Op.CONSTANT_TRUE: lambda: True,
    Op.CONSTANT_FALSE: lambda: False,
}


def run(value, given):
    """What a shader would compute, in 32 bits without a sign."""
    if value in given:
        return given[value]
    if value.op == Op.CONSTANT:
        return value.args[0]
    return OPERATIONS[value.op](*(run(arg, given) for arg in value.args)) % 2**32


@pytest.mark.parametrize("seed", range(4))
def test_simplification_changes_no_value_and_bounds_hold(seed):
    rng = Random(seed)
    for _ in range(100):
        sizes = [rng.choice([2, 3, 4, 8, 12, 32]) for _ in range(3)]
        given = {Value(U32, Op.LOAD): rng.randrange(size) for size in sizes}
        pool = [(variable(value, size), number) for (value, number), size in zip(given.items(), sizes, strict=True)]
        for _ in range(12):
            (a, x), (b, y), n = rng.choice(pool), rng.choice(pool), rng.choice([2, 3, 4, 6, 8, 16])
            k = rng.choice([-3, -1, 1, 2, 4, 8])
            index, number = rng.choice(
                [
                    (a * k + b, x * k + y),
                    (a + k, x + k),
                    (a // n, x // n),
                    (a % n, x % n),
                    (flatten((a // n, b % n), (1, n)), x // n * n + y % n),
                ]
            )
            assert run(index.value, given) == number % 2**32
            assert index.bounds[0] <= number <= index.bounds[1]
            assert run(condition(within(index, n)), given) == (0 <= number < n)
            pool.append((index, number))


def test_flattening_undoes_unflattening_without_a_division():
    index = variable(u32(0), 100) * 4 + 1
    assert flatten(unflatten(index, (5, 7, 12)), (5, 7, 12)) == index


def test_the_elements_of_an_aligned_vector_share_their_bounds_check():
    first = variable(u32(0), 100) * 4 - 4
    assert len({within(first + lane, 40) for lane in range(4)}) == 1
    assert within(first, 42) != within(first + 3, 42)
