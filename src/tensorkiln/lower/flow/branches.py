"""Choosing between two computations, at compile time if that can be done."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.loops.statements import If
from tensorkiln.lower.flow.forms import Form, is_older
from tensorkiln.lower.flow.region import Region, Scope
from tensorkiln.lower.flow.slots import Variable
from tensorkiln.lower.flow.values import Value
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.checks import UnboundedSizeError
from tensorkiln.te.expr import Const
from tensorkiln.te.known import static_shape, symbolic_values

Arm: TypeAlias = Callable[[], Sequence[Value]]


def branch(region: Region, condition: Expr, then: Arm, otherwise: Arm) -> list[Value]:
    """The values of one arm. An arm that these shapes make invalid fails only if it is taken."""
    if isinstance(condition, Const):
        return list((then if condition.value else otherwise)())
    region.flush()
    if condition.reads_memory:
        condition = te.as_index(region.define("taken", te.where(condition, 1, 0), 0, 1)) > 0
    yes_scope, yes = _attempt(region, then)
    no_scope, no = _attempt(region, otherwise)
    if isinstance(yes, ModelError):
        if isinstance(no, ModelError):
            raise yes
        return _only(region, ~condition, no_scope, no, yes)
    if isinstance(no, ModelError):
        return _only(region, condition, yes_scope, yes, no)
    te.require(len(yes) == len(no), f"its branches have {len(yes)} and {len(no)} outputs")
    results: list[Value | Variable] = []
    for a, b in zip(yes, no, strict=True):
        form = Form.of(a).join(Form.of(b)).outside_scope(yes_scope.start)
        if (direct := a if a is b else _selected(condition, a, b, yes_scope.start)) is not None:
            results.append(direct)
            continue
        results.append(variable := Variable(form, "chosen"))
        variable.declare(region)
        for scope, value in ((yes_scope, a), (no_scope, b)):
            with region.inside(scope):
                variable.write(region, value)
    region.add(If(condition, tuple(yes_scope.statements), tuple(no_scope.statements)))
    return [each.read(region) if isinstance(each, Variable) else each for each in results]


def _attempt(region: Region, arm: Arm) -> tuple[Scope, Sequence[Value] | ModelError]:
    scope = Scope()
    try:
        with region.inside(scope):
            return scope, arm()
    except UnboundedSizeError:
        raise
    except ModelError as error:
        return scope, error


def _only(
    region: Region, condition: Expr, scope: Scope, values: Sequence[Value], error: ModelError
) -> list[Value]:
    te.require(condition, f"it must not take the branch that is invalid here ({error})")
    region.adopt(scope)
    return list(values)


def _selected(condition: Expr, a: Value, b: Value, serial: int) -> Tensor | None:
    """Select between two symbolic shape tensors, so that sizes read from them keep bounds."""
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return None
    if a.shape != b.shape or not a.dtype.is_integer:
        return None
    yes, no = symbolic_values(a), symbolic_values(b)
    if yes is None or no is None or not all(is_older(each, serial) for each in yes + no):
        return None
    values = [te.where(condition, *pair) for pair in zip(yes, no, strict=True)]
    return te.from_values(values, static_shape(a, a.name), a.dtype)
