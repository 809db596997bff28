"""Python's arithmetic on sizes, and on numbers that a program reads from tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tensorkiln.importers.pytorch import tensors
from tensorkiln.importers.pytorch.aten import arithmetic, logic
from tensorkiln.importers.pytorch.values import BOOL, DOUBLE, INT64, Value, op, refuse, tensor

_OPERATORS = {
    "add": "Add",
    "sub": "Sub",
    "mul": "Mul",
    "truediv": "Div",
    "neg": "Neg",
    "abs": "Abs",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "sym_max": "Max",
    "sym_min": "Min",
    "sym_not": "Not",
    "not_": "Not",
    "_sym_sqrt": "Sqrt",
    "sym_sqrt": "Sqrt",
    "sqrt": "Sqrt",
}
_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "floordiv": arithmetic.floor_divide,
    "mod": arithmetic.remainder,
    "pow": arithmetic.power,
    "ceil": arithmetic.ceil,
    "floor": arithmetic.floor,
    "round": arithmetic.round_to_even,
    "ne": logic.not_equal,
    "and_": logic.bitwise_and,
    "or_": logic.bitwise_or,
    # The conversion to the result's type does these.
    **dict.fromkeys(["pos", "sym_float", "sym_int", "trunc"], lambda x: x),
}


def known_number(expected: Any) -> float | None:
    if isinstance(expected, torch.SymInt) and isinstance(tensors.dim_of(expected), int):
        return int(expected.node.expr)
    return expected if isinstance(expected, int | float) else None


def translate(target: Any, args: Sequence[Any], examples: Sequence[Any], expected: Any) -> Value:
    name = getattr(target, "__name__", str(target))
    if name == "sym_ite":
        return op.Where(args[0], *(tensor(x, tensors.type_of(expected)) for x in args[1:]))
    if name == "sym_sum":
        terms = args[0] if isinstance(args[0], list | tuple) else args
        return sum((tensor(x, INT64) for x in terms[1:]), tensor(terms[0], INT64))
    types = {tensors.type_of(x) for x in (*examples, expected)}
    dtype = next(each for each in (DOUBLE, INT64, BOOL) if each in types)
    operands = [tensor(x, dtype) for x in args]
    is_natural = dtype == INT64 and all(statically_known_true(x >= 0) for x in examples)
    if name == "floordiv" and is_natural:
        return operands[0] // operands[1]
    if name in _OPERATORS:
        return op.several(_OPERATORS[name], 1, *operands)[0]
    if name not in _FUNCTIONS:
        refuse(f"Python's `{name}` of a varying number has no translation")
    return _FUNCTIONS[name](*operands)
