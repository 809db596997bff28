"""Following sums of scaled integers through expressions, and from tensor to tensor."""

from __future__ import annotations

import dataclasses
import math
import operator
from collections.abc import Iterable, Sequence

from tensorkiln import te
from tensorkiln.dtypes import FLOAT32, INT32, INT64
from tensorkiln.lower.integers.affine import ONE, Affine, Term
from tensorkiln.lower.integers.softmax import Scores
from tensorkiln.lower.ops.softmax import Softmax
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Apply, Const, Load, is_op
from tensorkiln.te.known import is_known
from tensorkiln.te.learned import is_number, number
from tensorkiln.te.tensor import Assembly, Compute, position_on
from tensorkiln.te.traverse import loads, substitute, walk


class Forms:
    def __init__(self) -> None:
        # Each is written in terms of the tensor's own axes.
        self._forms: dict[Tensor, Affine] = {}
        self._assemblies: dict[Tensor, tuple[Term, Tensor]] = {}

    def is_dequantized(self, tensor: Tensor) -> bool:
        return tensor in self._forms and bool(self._forms[tensor].terms)

    def record(self, tensor: Tensor, form: Affine | None) -> None:
        if form is not None:
            self._forms[tensor] = form

    def of(self, expr: Expr) -> Affine | None:
        if is_op(expr, "decode"):
            return self.of(expr.args[0]) or Affine((Term.of(expr.args[0]),))
        if isinstance(expr, Load):
            return self._of_load(expr)
        if expr.dtype is INT64 and is_op(expr, "cast") and expr.args[0].dtype is INT32:
            return self.of(expr.args[0])
        if expr.dtype is INT32:
            term = Term.of(expr)
            return None if term.code is expr else Affine((term,))
        if expr.dtype is not FLOAT32 or not isinstance(expr, Apply | Const):
            return None
        if is_known(expr) and not any(is_op(node, "decode") for node in walk(expr)):
            return Affine(offset=expr)
        if is_op(expr, "where"):
            return self._of_leak(*expr.args)
        forms = [self.of(arg) for arg in expr.args]
        form = _of_arithmetic(expr, *forms) if len(forms) == 2 else None
        return form or _of_constants(expr, forms)

    def term(self, expr: Expr) -> Term | None:
        form = self.of(expr)
        return form.only_term if form else None

    def note_assembly(self, whole: Assembly) -> None:
        """Pieces with one encoding are laid side by side as codes. Zeros become its zero point."""
        encoding: Term | None = None
        codes: dict[Tensor, Tensor] = {}
        for _, piece in whole.pieces:
            if isinstance(piece, Compute) and isinstance(piece.body, Const) and not piece.body:
                continue
            axes = [te.Axis("i", size) for size in piece.shape]
            term = self.term(Load(piece, axes))
            if term is None or not (term.scale.free | term.zero.free).isdisjoint(axes):
                return
            encoding = encoding or term
            if _encoding(term) != _encoding(encoding):
                return
            codes[piece] = _tensor_of(term.code, axes, piece.name)
            encoding = max(encoding, term, key=lambda each: each.bound)
        if encoding is not None:
            zero, dtype = encoding.zero, encoding.code.dtype
            pieces = [
                (corner, codes.get(piece) or te.full(piece.shape, zero, dtype))
                for corner, piece in whole.pieces
            ]
            self._assemblies[whole] = encoding, Assembly(whole.shape, pieces, whole.name)

    def note_softmax(self, tensor: Softmax) -> None:
        term = self.term(Load(tensor.scores, tensor.axes))
        if term is None or term.code.dtype.bits != 8 or not term.zero.free.isdisjoint(tensor.axes):
            return
        if 0 < number(term.scale) < math.inf:
            codes = _tensor_of(term.code, tensor.axes, tensor.scores.name)
            scores = Scores(codes, term.scale, tensor.along)
            form = scores.log_probability if tensor.is_logarithmic else scores.probability
            self._forms[tensor] = form(tensor.axes)

    def _of_load(self, load: Load) -> Affine | None:
        tensor = load.tensor
        if tensor in self._assemblies:
            term, codes = self._assemblies[tensor]
            return Affine((dataclasses.replace(term, code=codes[load.args]),))
        if isinstance(tensor, Compute) and tensor in self._forms:
            position = dict(zip(tensor.axes, load.args, strict=True))
            return self._forms[tensor].map(lambda part: substitute(part, position))
        return Affine(offset=load) if load.dtype is FLOAT32 and is_known(load) else None

    def _of_leak(self, condition: Expr, leak: Expr, x: Expr) -> Affine | None:
        """where(x < 0, x * slope, x) = max(x, 0) + slope * min(x, 0)"""
        if condition is not (x < 0) or not is_op(leak, "mul") or leak.args[0] is not x:
            return None
        term, slope = self.term(x), self.of(leak.args[1])
        if not (term and slope and number(term.scale) > 0):
            return None
        above = Term(term.scale, te.maximum(term.steps, 0), bound=term.bound)
        below = Term(term.scale * slope.value, te.minimum(term.steps, 0), bound=term.bound)
        return Affine((above, below))


def _of_arithmetic(expr: Expr, a: Affine | None, b: Affine | None) -> Affine | None:
    x, y = expr.args
    if is_op(expr, "larger", "smaller") and isinstance(x, Const) and b and b.terms:
        return b.clamped(lo=x.value) if is_op(expr, "larger") else b.clamped(hi=x.value)
    if is_op(expr, "sub"):
        b = b and b.scaled(operator.mul, -ONE)
    if is_op(expr, "add", "sub"):
        return a and b and a.plus(b)
    if is_op(expr, "mul") and a and b and a.terms and b.terms:
        product = a.times(b)
        return a.scaled(operator.mul, b.value) if not product and is_known(b.value) else product
    if is_op(expr, "mul") and not (a and a.terms):
        a, b, y = b, a, x
    # A factor that only the run knows may be a scale too, as in dynamic quantization.
    if is_op(expr, "mul", "div") and a and (b or _is_coarser(y, a.only_term)):
        op = operator.mul if is_op(expr, "mul") else operator.truediv
        return a.scaled(op, b.value if b else y)
    return None


def _is_coarser(factor: Expr, term: Term | None) -> bool:
    """Whether many codes share each value of the factor: all, or those of a row or a block."""
    if term is None:
        return False
    return not factor.free or 0 < _elements_read(factor) < _elements_read(term.code)


def _elements_read(expr: Expr) -> int:
    return max((load.tensor.capacity for load in loads(expr)), default=0)


def _of_constants(expr: Expr, forms: Sequence[Affine | None]) -> Affine | None:
    """Any function of constants is a constant, such as a batch normalization's factor."""
    values = [form.value for form in forms if form is not None]
    are_known = len(values) == len(forms) and all(map(is_known, values))
    return Affine(offset=expr.rebuild(values)) if are_known else None


def _encoding(term: Term) -> tuple[object, ...]:
    return *(number(x) if is_number(x) else x for x in (term.scale, term.zero)), term.code.dtype


def _tensor_of(element: Expr, axes: Iterable[te.Axis], name: str) -> Tensor:
    """The tensor that is read, if it is read whole, so that its producer can be placed."""
    view = Compute(list(axes), element, name)
    in_order = element.args == tuple(map(position_on, view.axes))
    if isinstance(element, Load) and in_order and element.tensor.shape == view.shape:
        return element.tensor
    return view
