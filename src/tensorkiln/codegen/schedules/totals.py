"""Accumulators in scratch memory, for a sum that is added up in several goes."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tensorkiln import te
from tensorkiln.codegen.schedules import vectors
from tensorkiln.codegen.schedules.machine import Machine
from tensorkiln.codegen.schedules.products import Contraction
from tensorkiln.loops import Builder
from tensorkiln.loops.buffers import Scratch
from tensorkiln.loops.statements import Nest
from tensorkiln.te import Axis
from tensorkiln.te.expr import Load
from tensorkiln.te.tensor import points


@contextmanager
def accumulating(
    code: Builder, product: Contraction, rows: Sequence[Axis], column: Axis, machine: Machine
) -> Iterator[Load]:
    """Gives the total of a row and a column, at its initial value. The epilogue follows."""
    axes = (*rows, column)
    # Each row starts at a whole vector.
    shape = [*(points([x]) for x in rows), -(-points([column]) // machine.lanes) * machine.lanes]
    total = Load(Scratch(math.prod(shape), product.sum.dtype, "totals"), [te.ravel(axes, shape)])
    vectors.emit(code, Nest(axes, total, product.sum.initial), machine)
    yield total
    vectors.emit(code, dataclasses.replace(product.with_sum(total), axes=axes), machine)
