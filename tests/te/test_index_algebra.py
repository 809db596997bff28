"""The simplifier against Python's own integers, at every value of the variables."""

import itertools
import operator
import random

import pytest

from tensorkiln import te
from tensorkiln.te import Axis, Size, index
from tensorkiln.te.expr import Apply, Const, Sum, Var
from tensorkiln.te.traverse import substitute, walk

N, M = Size("n", 0, 5), Size("m", 1, 3)
I_, J, K, SIGNED = Axis("i", 6), Axis("j", N), Axis("k", M * 2), Var("s", lo=-3, hi=2)
POINTS = [
    {N: n, M: m, I_: i, J: j, K: k, SIGNED: s}
    for n, m, i, s in itertools.product(range(6), range(1, 4), range(6), range(-3, 3))
    for j, k in itertools.product(range(n), range(2 * m))
]
MEANINGS = {
    "floordiv": operator.floordiv, "mod": operator.mod, "min": min, "max": max,
    "lt": operator.lt, "le": operator.le, "eq": operator.eq,
    "where": lambda condition, a, b: a if condition else b,
}  # fmt: skip


def value(expr, point):
    match expr:
        case int():
            return expr
        case Const():
            return expr.value
        case Var():
            return point[expr]
        case Sum():
            total = 0
            for atoms, factor in expr.terms:
                for atom in atoms:
                    factor *= value(atom, point)
                total += factor
            return total
        case Apply():
            return MEANINGS[expr.op](*(value(arg, point) for arg in expr.args))


def formula(draw, depth):
    """Random index arithmetic, as Python text."""
    if depth == 0 or draw.random() < 0.1:
        return draw.choice(["i", "i", "j", "k", "n", "m", "s", str(draw.randint(-4, 9))])
    a, b = formula(draw, depth - 1), formula(draw, depth - 1)
    d, e = draw.choices(["2", "3", "4", "6", "8", "12", "m", "(2 * m)", "(n + 1)", "(m * m)"], k=2)
    shapes = [
        f"{a} + {b}", f"{a} - {b}", f"{a} * {d} + {b}", f"{a} * {formula(draw, 0)}",
        f"{a} // {d}", f"{a} % {d}", f"{a} // {d} % {e}", f"{a} // {d} * {d} + {a} % {d}",
        f"{a} // {d} % {e} * {d} + {a} % {d}", f"min({a}, {b})", f"max({a}, {b})",
        f"({a} - {a} % {d} + {b}) % {e}", f"where({a} < {b}, {a}, {d})",
    ]  # fmt: skip
    return f"({draw.choice(shapes)})"


def symbolic(text):
    variables = {variable.name: variable for variable in POINTS[0]}
    functions = {"min": index.minimum, "max": index.maximum, "where": te.where}
    return te.as_index(eval(text, variables | functions))


def concrete(text):
    code = compile(text, "formula", "eval")
    return lambda point: eval(code, {v.name: x for v, x in point.items()} | MEANINGS)


@pytest.mark.parametrize("seed", range(8))
def test_simplifying_keeps_values_and_ranges_hold(seed):
    draw = random.Random(seed)
    for _ in range(150):
        text = formula(draw, draw.randint(1, 3))
        expr, truth = symbolic(text), concrete(text)
        for point in draw.sample(POINTS, 25):
            assert value(expr, point) == truth(point), (text, expr, point)
            for node in walk(expr):
                assert node.lo <= value(node, point) <= node.hi, (text, node, point)


@pytest.mark.parametrize("seed", range(4))
def test_what_is_proved_is_true(seed):
    draw, proofs = random.Random(seed), 0
    for _ in range(300):
        texts = formula(draw, 2), formula(draw, 1)
        a, b = map(symbolic, texts)
        for op in ("lt", "le", "eq"):
            if isinstance(verdict := index.compare(op, a, b), Const):
                proofs += 1
                left, right = map(concrete, texts)
                for point in draw.sample(POINTS, 30):
                    assert MEANINGS[op](left(point), right(point)) == verdict.value, (op, texts)
    assert proofs > 50


@pytest.mark.parametrize("seed", range(4))
def test_substitution_and_strides(seed):
    draw = random.Random(seed)
    for _ in range(100):
        text, inner = formula(draw, 2), f"{formula(draw, 1)} % 6"
        expr, truth, position = symbolic(text), concrete(text), concrete(inner)
        moved, slope = substitute(expr, {I_: symbolic(inner)}), index.stride(expr, I_)
        for point in draw.sample(POINTS, 20):
            assert value(moved, point) == truth(point | {I_: position(point)}), (text, inner)
            if slope is not None:
                assert truth(point) - truth(point | {I_: 0}) == value(slope, point) * point[I_]


@pytest.mark.parametrize(
    ("text", "simplest"),
    [
        ("(j * 6 + i) // 6", "j"),
        ("(j * 6 + i) % 6", "i"),
        ("(i * n + j) // n", "i"),
        ("(i * n + j) % n", "j"),
        ("(i * 2 * m + k) // (2 * m)", "i"),
        ("i // 2 * 2 + i % 2", "i"),
        ("(j * 6 + i) // 2 // 3", "j"),
        ("(i + 12 * j) % 4", "i % 4"),
        ("(5 * n - 5 * n % 8 + i) % 8", "i"),
        ("(5 * n - 5 * n % 8 + i) // 8", "5 * n // 8"),
        ("min(j, n)", "j"),
        ("max(k + 1, 2 * m)", "2 * m"),
        ("(n + 1) * (n - 1) - n * n", "-1"),
    ],
)
def test_what_reshapes_leave_behind_folds(text, simplest):
    assert symbolic(text) is symbolic(simplest)


@pytest.mark.parametrize("shape", [(2, 3, 4), (M, 4, 3), (3, M, 2), (1, M, 1, 5), (M, M)], ids=str)
def test_ravel_and_unravel_are_inverses(shape):
    flat = Axis("flat", te.product(shape))
    assert te.ravel(te.unravel(flat, shape), shape) is flat
    digits = tuple(te.as_index(0) if size == 1 else Axis("i", size) for size in shape)
    assert te.unravel(te.ravel(digits, shape), shape) == digits


def test_a_size_that_may_be_zero_is_not_taken_to_be_positive():
    assert not index.at_most(1, N)
    assert not isinstance(te.equal(N * M, 0), Const)


def test_a_divisor_must_be_able_to_be_positive():
    with pytest.raises(ZeroDivisionError):
        I_ // 0


def test_an_equality_is_false_where_a_common_factor_forbids_it():
    for p, q, constant in itertools.product((2, 3, 6), (0, -4, 9), range(-6, 7)):
        if isinstance(equality := te.equal(p * N + q * M, constant), Const):
            sizes = itertools.product(range(N.lo, N.hi + 1), range(M.lo, M.hi + 1))
            assert all(equality.value == (p * n + q * m == constant) for n, m in sizes)
    assert isinstance(te.equal(6 * N, 4 * M + 1), Const)
