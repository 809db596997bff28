"""Writing a sum of products in terms of one of the target's multiply-add instructions."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln import te
from tensorkiln.codegen.schedules import staging
from tensorkiln.codegen.schedules.constants import code_bits
from tensorkiln.codegen.schedules.products import Contraction
from tensorkiln.codegen.schedules.reuse import ask
from tensorkiln.codegen.targets import MultiplyAdd, Target
from tensorkiln.dtypes import FLOAT32, INT8, INT32, UINT4, UINT8, Array
from tensorkiln.loops.vectorize import lane, pack, vector_at
from tensorkiln.te import Axis, Dim, Expr, fixed
from tensorkiln.te.expr import Load, Reduce, is_op
from tensorkiln.te.interpret import tabulate
from tensorkiln.te.learned import is_learned
from tensorkiln.te.tensor import points, position_on
from tensorkiln.te.traverse import substitute

# With fewer, widening a row costs more than it saves.
_FEWEST_COLUMNS_WIDENED = 9


def stored(factor: Expr) -> Expr:
    """A factor as it lies in memory: an integer one is widened only to be multiplied."""
    return factor.args[0] if factor.dtype is INT32 and is_op(factor, "cast") else factor


def for_floats(target: Target) -> MultiplyAdd:
    return next(each for each in target.multiply_adds if each.operand is FLOAT32)


def select(product: Contraction, target: Target) -> MultiplyAdd:
    if not product.is_integer:
        return target.multiplies(product.sum.dtype) or for_floats(target)
    operand, weight = stored(product.broadcast).dtype, stored(product.panel).dtype
    accepted = (UINT4, INT8) if _has_unsigned_nibbles(product) else (weight,)
    for each in (each for each in target.multiply_adds if each.weight in accepted):
        shift = staging.shift(operand, each.operand)
        # Changing the sign of a type takes the sums of the panel, so that must be constant.
        fits = shift == 0 or (shift is not None and is_packed_ahead(product))
        if each.most_rows is not None:
            fits &= is_packed_ahead(product) and points(product.rows) <= each.most_rows
        if each.interleaves:
            fits &= is_packed_ahead(product) and points(product.columns) >= _FEWEST_COLUMNS_WIDENED
        if fits and (each.pair_limit is None or _pairs_stay_within(product, each.pair_limit)):
            return each
    return dataclasses.replace(
        target.plain, operand=operand, lanes=target.lanes, weight=accepted[-1]
    )


def is_packed_ahead(product: Contraction) -> bool:
    """The zeros that fill up an integer sum's last step must lie where the sum ends."""
    sizes = (axis.extent for axis in (*product.columns, *product.terms))
    is_fixed = not product.is_integer or all(isinstance(size, int) for size in sizes)
    return product.has_constant_panel and is_fixed


def _weights(product: Contraction, codes: Expr) -> Array:
    """A row for each sum."""
    values = tabulate(codes, [*product.batch, *product.columns, *product.terms])
    return values.reshape(-1, points(product.sum.axes))


def _pairs_stay_within(product: Contraction, limit: int) -> bool:
    def question(codes: Expr) -> bool:
        weights = _weights(product, codes)
        # Weights of 7 bits fit by design, and others only by a chance that may not last.
        if is_learned(codes):
            return bool(np.abs(weights.astype(np.int16)).max(initial=0) <= limit // 2)
        pairs = weights[:, :-1:2].astype(np.int16) + weights[:, 1::2]
        return bool(np.abs(pairs).max(initial=0) <= limit)

    return is_packed_ahead(product) and ask(question, stored(product.panel))


def _has_unsigned_nibbles(product: Contraction) -> bool:
    codes = stored(product.panel)
    return is_op(codes, "cast") and codes.args[0].dtype is UINT4 and is_packed_ahead(product)


def _has_nibbles(product: Contraction, instruction: MultiplyAdd) -> bool:
    """Whether the weights came in 4 bits or fewer, and still fit them without their zero point."""

    def question(codes: Expr) -> bool:
        weights = _weights(product, codes)
        return bool(weights.min() >= -8 and weights.max() < 8)

    if not product.is_integer or not is_packed_ahead(product):
        return False
    can_unpack = instruction.depth > 1 or instruction.lanes == 1
    if not can_unpack or (code_bits(product.panel) or 8) > 4:
        return False
    return _has_unsigned_nibbles(product) or ask(question, stored(product.panel))


@dataclass(frozen=True)
class Steps:
    """A sum in which each step takes several neighbouring terms of `run`, filled up with zeros."""

    outer: Sequence[Axis]
    run: Sequence[Axis]
    step: Axis
    # A byte of 4-bit weights serves two instructions in a row.
    half: Axis
    # The terms of one instruction.
    part: Axis
    # Whether the rows lie in memory just as the instruction takes them.
    in_place: bool
    instruction: MultiplyAdd
    # What is added to a 4-bit weight to store it without a sign.
    excess: int

    @classmethod
    def of(cls, product: Contraction, instruction: MultiplyAdd) -> Steps | None:
        """None if a step takes one term."""
        half = Axis("half", 2 if _has_nibbles(product, instruction) else 1)
        part = Axis("part", instruction.depth)
        if (stride := points([half, part])) == 1:
            return None
        axes, source = product.sum.axes, stored(product.broadcast)
        run = staging.run_of(source, axes)
        length = te.product(axis.extent for axis in run)
        is_whole = isinstance(length, int) and length % stride == 0
        in_place = is_whole and source.dtype is instruction.operand
        # Where vectors multiply, a few zeros cost less than gathering the runs into one.
        is_nearly_whole = isinstance(length, int) and 3 * (-length % stride) <= length
        if not in_place and not (run and is_nearly_whole and instruction.lanes > 1):
            run = axes
        step = Axis("k", te.ceildiv(te.product(axis.extent for axis in run), stride))
        outer, excess = axes[: len(axes) - len(run)], 0 if _has_unsigned_nibbles(product) else 8
        return cls(outer, run, step, half, part, in_place, instruction, excess)

    @property
    def padded_length(self) -> int:
        return points([self.step, self.half, self.part])

    @property
    def first_term(self) -> Expr:
        """Where in the run one instruction starts."""
        return (self.step * self.half.extent + position_on(self.half)) * self.part.extent

    def at(self, expr: Expr, term: Expr) -> Expr:
        digits = te.unravel(term, [axis.extent for axis in self.run])
        return substitute(expr, dict(zip(self.run, digits, strict=True)))

    def _stored_at(self, part: Dim) -> Dim:
        """Where a term lies among those of its instruction, and also which term lies there."""
        return part % 2 * 2 + part // 2 if self.instruction.interleaves else part

    def weight(self, codes: Expr) -> Expr:
        """What is stored for each `step` and `part`."""
        term = self.first_term + self._stored_at(self.part)
        length = te.product(axis.extent for axis in self.run)
        element = te.where(term < length, self.at(codes, term), 0)
        if self.half.extent == 1:
            return te.cast(element, self.instruction.weight.wide)
        low, high = (
            te.cast(substitute(element, {self.half: n}), UINT8) + self.excess for n in (0, 1)
        )
        return te.cast(low | high * 16, self.instruction.weight.wide)

    def element(self, first: Load) -> Expr:
        """The weight of each term, given where the weights of each `step` start."""
        term = te.ravel(self.run, [axis.extent for axis in self.run])
        step, half, part = te.unravel(term, [x.extent for x in (self.step, self.half, self.part)])
        start = substitute(first.args[0], {self.step: step})
        byte = Load(first.tensor, [start + self._stored_at(part)])
        if self.half.extent == 1:
            return byte
        return (te.cast(byte, INT32) >> te.cast(half * 4, INT32) & 15) - self.excess

    def unpacked(self, first: Expr) -> Expr:
        """The weights of one instruction, given where those of its step start."""
        weights = vector_at(first, points([self.part]))
        if self.half.extent == 1:
            return weights
        return (fixed.nibbles if self.excess else fixed.unsigned_nibbles)(weights, self.half * 4)

    def sum(self, row: Expr, weights: Expr, initial: Expr) -> Expr:
        """`row` is the first element that one instruction takes."""
        depth = points([self.part])
        axes = [*self.outer, self.step, *[self.half] * (self.half.extent == 2)]
        if self.instruction.interleaves:
            weights = pack([lane(weights, n) for n in (0, 2, 1, 3)])
        if depth == 1:
            return Reduce("add", te.cast(row, INT32) * te.cast(weights, INT32), initial, axes)
        if self.instruction.is_short:
            return self._in_short_runs(fixed.short_dot(vector_at(row, depth), weights), initial)
        return Reduce("add", fixed.dot(vector_at(row, depth), weights), initial, axes)

    def _in_short_runs(self, term: Expr, initial: Expr) -> Expr:
        count, most = points([self.step]), self.instruction.unroll // points([self.half])
        length = next(n for n in range(most, 0, -1) if count % n == 0)
        run, step = Axis("run", count // length), Axis("k", length)
        term = substitute(term, {self.step: position_on(run) * length + step})
        halves = [self.half] * (self.half.extent == 2)
        shorts = Reduce("add_shorts", term, te.const(0, INT32), [step, *halves])
        # Multiplying by two ones adds a lane's halves in 32 bits.
        widened = fixed.pairs(shorts, te.const(0x10001, INT32))
        return te.sum(widened, [*self.outer, run]) + initial
