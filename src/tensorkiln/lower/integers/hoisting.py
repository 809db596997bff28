"""Quantizing keeps order, so it can go before whatever only chooses among elements."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32
from tensorkiln.lower.integers.curves import Curves
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Load, Reduce, Var, is_op
from tensorkiln.te.known import is_known
from tensorkiln.te.learned import data_in, is_number, number
from tensorkiln.te.tensor import Assembly, Compute
from tensorkiln.te.traverse import find, replace

_FEW_ELEMENTS = 4096


def quantized_earlier(
    body: Expr, curves: Curves, convert: Callable[[Iterable[Tensor]], None]
) -> Expr | None:
    """The quantizer `body`, moved if it can be. `convert` gets each new tensor of codes."""
    read = data_in(body)
    if len(read) != 1 or read[0].dtype is not FLOAT32 or not _is_rising(body, read[0]):
        return None
    (load,) = read
    if not replace(body, {load: Var("x", FLOAT32)}).free.isdisjoint(load.free):
        return None
    source = load.tensor

    def codes_of(element: Expr) -> Expr:
        if not isinstance(element, Load):
            return replace(body, {load: element})
        return converted(element.tensor)[element.args]

    def converted(real: Tensor) -> Tensor:
        codes = te.compute(real.shape, lambda *i: replace(body, {load: real[i]}), real.name)
        convert([codes])
        return codes

    if isinstance(source, Assembly):
        pieces = [(corner, converted(piece)) for corner, piece in source.pieces]
        return Assembly(source.shape, pieces, source.name)[load.args] if pieces else None
    if not isinstance(source, Compute) or curves.of(body) is not None:
        return None
    inner = data_in(source.body)
    if len(inner) == 1 and source.body is not inner[0] and _is_rising(source.body, inner[0]):
        return quantized_earlier(replace(body, {load: source.at(load.args)}), curves, convert)
    # A few rows that are picked from a large table are better quantized afterwards.
    reads = source.capacity * math.prod(te.upper(x.count) for x in find(Reduce, source.body))
    if any(each.tensor.capacity > 2 * reads + _FEW_ELEMENTS for each in inner):
        return None
    chosen = _choice(source.body, codes_of)
    return None if chosen is None else Compute(source.axes, chosen, source.name)[load.args]


def _is_rising(body: Expr, argument: Expr) -> bool:
    """Whether it only clamps, scales by a positive number, and rounds."""
    while body is not argument:
        varying = [arg for arg in body.args if not is_number(arg)]
        if is_op(body, "mul", "div"):
            fits = number(body.args[1]) > 0
        else:
            fits = is_op(body, "larger", "smaller", "encode", "saturate")
        if not fits or len(varying) != 1:
            return False
        (body,) = varying
    return True


def _choice(body: Expr, change: Callable[[Expr], Expr]) -> Expr | None:
    """If the body only selects elements or constants: the same selection of converted ones."""
    if isinstance(body, Load) or is_known(body):
        return change(body)
    if is_op(body, "where"):
        yes, no = (_choice(side, change) for side in body.args[1:])
        return None if yes is None or no is None else te.where(body.args[0], yes, no)
    if isinstance(body, Reduce) and body.op in ("min", "max"):
        each = _choice(body.body, change)
        return None if each is None else Reduce(body.op, each, change(body.initial), body.axes)
    return None
