from hypothesis import given, settings
from hypothesis import strategies as st

from tensorkiln import te
from tensorkiln.graph import symbolic
from tensorkiln.te.traverse import substitute

OPERATIONS = [
    (symbolic.add, lambda a, b: a + b),
    (symbolic.subtract, lambda a, b: a - b),
    (symbolic.multiply, lambda a, b: a * b),
    (symbolic.divide, lambda a, b: a // b),
    (symbolic.minimum, min),
]

expressions = st.recursive(
    st.sampled_from(["n", "m", 1, 2, 6]),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=7,
)


def value_of(size, values):
    given = {symbolic.named(name): value for name, value in values.items()}
    return te.as_dim(substitute(te.as_index(size), given))


def both_ways(expression, values):
    """The expression as a size, and as a number; None if either is not defined."""
    if not isinstance(expression, tuple):
        is_name = isinstance(expression, str)
        return (symbolic.named(expression), values[expression]) if is_name else (expression,) * 2
    (on_sizes, on_numbers), *operands = expression
    left, right = (both_ways(operand, values) for operand in operands)
    if left is None or right is None or (on_sizes is symbolic.divide and right[1] == 0):
        return None
    size = on_sizes(left[0], right[0])
    return None if size is None else (size, on_numbers(left[1], right[1]))


@settings(max_examples=500, derandomize=True, deadline=None)
@given(expressions, st.integers(0, 9), st.integers(0, 9))
def test_sizes_agree_with_integer_arithmetic(expression, n, m):
    values = {"n": n, "m": m}
    if results := both_ways(expression, values):
        size, number = results
        assert value_of(size, values) == number
        assert number >= 0 or not symbolic.is_non_negative(size)
