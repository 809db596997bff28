"""Cursors reach the elements that indices did, by offsets that an instruction can hold."""

import random

import pytest

from tensorkiln.codegen.emit.cursors import Cursor, Move, Point, is_at_a_word, with_cursors
from tensorkiln.codegen.targets.description import Reach
from tensorkiln.dtypes import INT8, INT32
from tensorkiln.loops.buffers import Buffer, Scratch
from tensorkiln.loops.sharing import without_division
from tensorkiln.loops.statements import Assign, For, If, Let
from tensorkiln.te import Axis, as_index, cast
from tensorkiln.te.expr import Load, Var, is_op
from tensorkiln.te.traverse import loads, substitute, walk

BUFFERS = Buffer(1 << 20, INT8, "a"), Scratch(1 << 20, INT8, "b")
TOTAL = Var("total", INT32)


def random_block(draw, variables, depth):
    block = []
    for _ in range(draw.randint(1, 3)):
        kind = draw.random() if depth else 1
        if kind < 0.5:
            varying = [x % 3 for x in variables[-1:]]
            axis = Axis("i", draw.choice([1, 2, 3, *varying]))
            block.append(For(axis, random_block(draw, [*variables, axis], depth - 1)))
        elif kind < 0.6 and variables:
            block.append(If(variables[-1] < 1, random_block(draw, variables, depth - 1)))
        elif kind < 0.7 and variables:
            named = Var("at", lo=0, hi=100)
            block.append(Let(named, variables[-1] // 2 * 5))
            variables = [*variables, named]
        else:
            buffer, base = (
                draw.choice(BUFFERS),
                sum(x * draw.choice([0, 4, 7, 64]) for x in variables),
            )
            for _ in range(draw.randint(1, 6)):
                a, b = (Load(buffer, [as_index(base + draw.randrange(100))]) for _ in range(2))
                block.append(Assign(TOTAL, cast(a, INT32) + cast(b, INT32)))
    return tuple(block)


def accesses(block, values, reach):
    """The elements that each statement reads. `values` has the variables and the cursors."""

    def number(expr):
        expr = as_index(expr)
        return substitute(expr, {x: values[x] for x in expr.free}).lo

    def element(load):
        offset, tensor = number(load.args[0]), load.tensor
        if not isinstance(tensor, Cursor):
            return tensor.name, offset
        assert offset in reach
        assert not is_at_a_word(load) or (tensor.name, (values[tensor] + offset) % 4) == ("b", 0)
        return tensor.name, values[tensor] + offset

    for statement in block:
        match statement:
            case For(axis, body):
                for position in range(number(axis.extent)):
                    values[axis] = position
                    yield from accesses(body, values, reach)
            case If(condition, then):
                if substitute(condition, {x: values[x] for x in condition.free}).value:
                    yield from accesses(then, values, reach)
            case Let(variable, value) | Point(variable, value):
                values[variable] = number(value)
            case Move(cursor, distance):
                values[cursor] += number(distance)
            case Assign(_, value):
                yield set(map(element, loads(value)))


@pytest.mark.parametrize("reach", [range(32), range(-28, 32), range(1024)], ids=str)
def test_the_same_elements_are_read(reach):
    for seed in range(20):
        block = random_block(random.Random(seed), [], 3)
        walked = with_cursors(block, Reach(reach, reach))
        assert list(accesses(walked, {}, reach)) == list(accesses(block, {}, reach)), seed


def test_one_pointer_serves_every_level():
    y, x = Axis("y", 5), Axis("x", 7)
    read = Assign(TOTAL, cast(Load(BUFFERS[0], [100 * y + x + 3]), INT32))
    point, outer = with_cursors((For(y, (For(x, (read,)),)),), Reach(range(32), range(32)))
    inner, to_the_next_line = outer.body
    assert (point.offset.lo, inner.body[-1].distance.lo, to_the_next_line.distance.lo) == (3, 1, 93)


@pytest.mark.parametrize(("extent", "divisor"), [(125, 5), (50, 7), (2304, 48), (700, 699)])
def test_small_indices_are_divided_by_multiplying(extent, divisor):
    i = Axis("i", extent)
    given = (Let(Var("q"), i // divisor), Let(Var("r"), i % divisor))
    quotient, remainder = (each.value for each in without_division(given))
    divisions = (x for x in walk(quotient, remainder) if is_op(x, "floordiv", "mod"))
    assert all(x.args[1].lo.bit_count() == 1 and x.args[0].hi < 2**31 for x in divisions)
    for n in range(0, extent, 1 + extent // 200):
        got = [substitute(x, {i: extent - 1 - n}).lo for x in (quotient, remainder)]
        assert got == list(divmod(extent - 1 - n, divisor))
