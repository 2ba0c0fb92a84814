"""Size expressions, against Python's own arithmetic."""

import operator

import pytest
from hypothesis import given
from hypothesis import strategies as st

from vkrun.executable import sizes

N, M = sizes.argument(0), sizes.dimension(1, 0)
OPERATORS = {
    "arith.addi": operator.add,
    "arith.subi": operator.sub,
    "arith.muli": operator.mul,
    "arith.minsi": min,
    "arith.maxsi": max,
}
TREES = st.recursive(
    st.sampled_from([N, M]) | st.integers(-3, 3),
    lambda inner: st.tuples(st.sampled_from(sorted(OPERATORS)), inner, inner),
    max_leaves=8,
)


def built(tree):
    return sizes.apply(tree[0], *map(built, tree[1:])) if isinstance(tree, tuple) else tree


def computed(tree, values):
    if isinstance(tree, tuple):
        return OPERATORS[tree[0]](*(computed(each, values) for each in tree[1:]))
    return values.get(tree, tree)


@given(TREES, st.integers(-50, 50), st.integers(0, 50))
def test_folding_keeps_the_value(tree, n, m):
    assert sizes.SizeScope({N: n, M: m}).evaluate(built(tree)) == computed(tree, {N: n, M: m})


def test_equal_expressions_are_one_object():
    assert (N + 1) * M is (1 + N) * M
    assert N * 1 + 0 is N


def test_a_deep_expression_with_shared_operands_stays_small():
    size = N
    for _ in range(5000):
        size = sizes.apply("arith.maxsi", size, size + 1)
    assert len([*sizes.walk([size])]) == 10_001
    assert sizes.SizeScope({N: 7}).evaluate(size) == 5007
    assert len(sizes.to_text(size)) < 1_000_000


def test_only_the_chosen_side_of_a_select_may_divide_by_zero():
    quotient = sizes.apply("arith.divsi", M, N)
    assert sizes.SizeScope({N: 0, M: 6}).evaluate(sizes.apply("arith.select", N, quotient, 9)) == 9
    with pytest.raises(ZeroDivisionError):
        sizes.SizeScope({N: 0, M: 6}).evaluate(quotient)
