"""Lowering a model for one long signal, and finding the lengths that it accepts."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import onnx_ir as ir

from tensorkiln import te
from tensorkiln.errors import ModelError
from tensorkiln.importers import ranges
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import Check, Let, tensors_written
from tensorkiln.lower.bindings import Bindings
from tensorkiln.lower.model import lower
from tensorkiln.lower.streaming.positions import NotStreamableError, Rhythm, is_position, sweep
from tensorkiln.lower.streaming.signals import Length
from tensorkiln.te import Size

# So long that no slice or window is cut short. The later ones are for models whose tensors would
# outgrow the index algebra: those that upsample, or that compare all pairs of times.
_LENGTHS = (1 << 22, 1 << 18, 1 << 14, 1 << 10)


def lower_whole(
    model: ir.Model, bindings: Bindings, dimension: str, note: Callable[[str], None], exact: bool
) -> Program:
    # A stream outlasts any range that the model was exported for.
    ranges.record(model, ranges.recorded(model) | {dimension: (0, None)})
    outcomes: list[tuple[Program | ModelError, list[str]]] = []
    for least in _LENGTHS:
        # In a range this narrow, a mirrored border folds to a plain index.
        dims = {**bindings.dims, dimension: (least, least + least // 4)}
        notes: list[str] = []
        try:
            program = lower(model, dataclasses.replace(bindings, dims=dims), notes.append, exact)
        except ModelError as error:
            outcomes.append((error, notes))
            continue
        outcomes.append((program, notes))
        if not any(map(_defines_an_opaque_size, program.body)):
            del outcomes[:-1]
            break
    outcome, notes = outcomes[0]
    if isinstance(outcome, ModelError):
        raise outcome
    for each in notes:
        note(each)
    return outcome


def _defines_an_opaque_size(statement: object) -> bool:
    """One that follows from other sizes, in arithmetic that is no index algebra."""
    if not isinstance(statement, Let) or not isinstance(statement.variable, Size):
        return False
    return not statement.value.reads_memory and not is_position(statement.value)


def lengths(program: Program, length: Size) -> list[Length]:
    """What to assume of a signal's length, from the least to the most.

    Some models take only a multiple of their strides, and others pad by the remainder.
    """
    checks = [x for x in program.body if isinstance(x, Check) and is_about(x, length)]
    sizes = {te.as_index(size) for x in tensors_written(program.body) for size in x.shape}
    period = 1
    for expr in (*sizes, *(check.condition for check in checks)):
        try:
            period = np.lcm(period, Rhythm.of([expr], {length: Fraction(1)}).period).item()
        except NotStreamableError:
            # It is refused with its node, if a stage has that size.
            continue
    first = -(-length.lo // period)
    fits = np.ones(period, bool)
    for check in checks:
        fits &= sweep(check.condition, {length: first * period + np.arange(period)})[:, 0]
        if not fits.any():
            raise NotStreamableError(f"no long signal passes the check of {check.message}")
    count = Size(length.name, first, max(length.hi // period - 1, first + 1))
    multiples = Length(count, period, int(fits.argmax()))
    return [Length(length)] * bool(fits.all()) + [multiples] * (period > 1)


def is_about(check: Check, length: Size) -> bool:
    return check.condition.free == {length} and not check.condition.reads_memory
