"""Fusion: writing a tensor's formula into its reader, so that the tensor is never stored.

A formula that only moves data, or that reads only constants, goes into every reader. Any other
goes into its only reader if that computes no element twice. A reduction goes into a reader that
has none, which becomes its epilogue.
"""

from __future__ import annotations

import dataclasses
import math
from collections import defaultdict
from dataclasses import dataclass

from tensorkiln import te
from tensorkiln.loops import steps
from tensorkiln.loops.program import Program
from tensorkiln.loops.statements import (
    Block,
    Check,
    Kernel,
    Nest,
    Statement,
    map_expressions,
    statements,
    tensors_read,
    tensors_written,
)
from tensorkiln.te import Expr, Tensor, index
from tensorkiln.te.expr import Apply, Load, Sum, is_op
from tensorkiln.te.tensor import Assembly, Compute, Constant, is_unwieldy
from tensorkiln.te.traverse import loads, replace_loads, unguarded, walk

# Bounds the work of fusing a long chain, and the size of what is unrolled later.
_LARGEST_FORMULA = 120
# Every later stage recurses, several calls to a level.
_DEEPEST_FORMULA = 72


def fuse(program: Program) -> Program:
    return dataclasses.replace(program, body=_Fusion(program.body).run(program.body))


def constant_tensors(body: Block) -> set[Tensor]:
    """The constants, and the formulas of them that need no loop."""
    known: set[Tensor] = {tensor for tensor in tensors_read(body) if isinstance(tensor, Constant)}
    for nest in statements(body):
        if not isinstance(nest, Nest) or not isinstance(nest.target.tensor, Compute):
            continue
        if not nest.reductions and all(load.tensor in known for load in loads(nest.value)):
            known.add(nest.target.tensor)
    return known


@dataclass(eq=False)
class _Slot:
    """A statement that is kept, as fusion has changed it so far."""

    statement: Statement
    region: object
    # The nodes to name, if the statement ends up with none.
    helps: tuple[str, ...] = ()


class _Fusion:
    """Goes backwards, so that all readers of a tensor are settled when its turn comes."""

    def __init__(self, body: Block) -> None:
        self._readers: dict[Tensor, dict[_Slot, None]] = defaultdict(dict)
        self._inner: dict[_Slot, list[list[_Slot]]] = {}
        self._constant = constant_tensors(body)
        reducing = [each for each in statements(body) if isinstance(each, Nest) and each.reductions]
        self._reducing = {node for nest in reducing for node in nest.nodes}
        self._reduced = {x.target.tensor for x in reducing if isinstance(x.target.tensor, Compute)}

    def run(self, body: Block) -> Block:
        return self._assemble(self._visit(body))

    def _visit(self, block: Block) -> list[_Slot]:
        kept, region = [], object()
        for statement in reversed(block):
            helps: tuple[str, ...] = ()
            if isinstance(statement, Nest):
                statement = steps.drop_unit_axes(statement)
                if self._is_side_work(statement):
                    helps, statement = statement.nodes, dataclasses.replace(statement, nodes=())
            if self._is_dead(statement) or self._inlined(statement, region):
                continue
            slot = _Slot(statement, region, helps)
            if statement.blocks and not isinstance(statement, Kernel):
                self._inner[slot] = [self._visit(inner) for inner in statement.blocks]
                slot.statement = statement.with_blocks(lambda _: ())
            self._note_reads(slot)
            kept.append(slot)
        return kept[::-1]

    def _assemble(self, slots: list[_Slot]) -> Block:
        def whole(slot: _Slot) -> Statement:
            if isinstance(slot.statement, Nest) and not slot.statement.nodes:
                return dataclasses.replace(slot.statement, nodes=slot.helps)
            if slot not in self._inner:
                return slot.statement
            blocks = map(self._assemble, self._inner[slot])
            return slot.statement.with_blocks(lambda _: next(blocks))

        return tuple(map(whole, slots))

    def _is_side_work(self, nest: Nest) -> bool:
        """A convolution's padding or bias. The kernel that takes it over is not named for that."""
        if nest.reductions or not self._reducing.issuperset(nest.nodes):
            return False
        if any(each.reads_memory for load in loads(nest.value) for each in load.args):
            return False
        return len({load.tensor for load in loads(nest.value)} - self._constant) <= 1

    def _note_reads(self, slot: _Slot) -> None:
        for tensor in tensors_read([slot.statement]):
            self._readers[tensor][slot] = None

    def _is_dead(self, statement: Statement) -> bool:
        if isinstance(statement, Nest):
            tensor = statement.target.tensor
            return isinstance(tensor, Compute | Assembly) and not self._readers[tensor]
        if not isinstance(statement, Kernel):
            return False
        checks = any(isinstance(inner, Check) for inner in statements([statement]))
        return not checks and not any(self._readers[each] for each in tensors_written([statement]))

    def _inlined(self, nest: Statement, region: object) -> bool:
        if not isinstance(nest, Nest) or not isinstance(tensor := nest.target.tensor, Compute):
            return False
        if nest.schedule is not None:
            return False
        readers = list(self._readers[tensor])
        if any(_is_full(slot.statement, nest) for slot in readers):
            return False
        mirrored = (_slides_over_mirrored_view(tensor, slot.statement) for slot in readers)
        if tensor not in self._constant and any(mirrored):
            return False
        if not (tensor in self._constant or _only_moves(nest.value)):
            if len(readers) != 1 or readers[0].region is not region:
                return False
            reader = readers[0].statement
            if not isinstance(reader, Nest) or not _computes_once(nest, reader):
                return False
            if _narrows(nest) and self._is_an_epilogue(reader):
                return False
        for slot in readers:
            slot.statement = _with_formula(slot.statement, tensor, nest)
            self._note_reads(slot)
        return True

    def _is_an_epilogue(self, nest: Nest) -> bool:
        """Whether it has a reduction, or may still be given one, and so can take no other."""
        wide = (x.tensor for x in loads(nest.value) if x.dtype.size > nest.value.dtype.size)
        return bool(nest.reductions) or not self._reduced.isdisjoint(wide)


def _narrows(nest: Nest) -> bool:
    """Whether it quantizes, so that storing its result is cheaper than storing what it reads."""
    result = nest.target.tensor
    read = [load.tensor for load in loads(nest.value) if load.tensor.capacity >= result.capacity]
    return not nest.reductions and any(each.dtype.size > result.dtype.size for each in read)


def _is_full(reader: Statement, producer: Nest) -> bool:
    """Views of views, and formulas that read their neighbours, can double at every step."""
    reads = [load for load in loads(*reader.expressions) if load.tensor is producer.target.tensor]
    deep = any(expr.depth + producer.value.depth > _DEEPEST_FORMULA for expr in reader.expressions)
    return deep or len(reads) > _LARGEST_FORMULA or any(map(is_unwieldy, reads))


def _only_moves(value: Expr) -> bool:
    return isinstance(value, Load) and not any(i.reads_memory for i in value.args)


def _slides_over_mirrored_view(view: Compute, reader: Statement) -> bool:
    """Whether windows slide along an axis that the view mirrors or repeats. A copy is faster."""
    if not isinstance(reader, Nest) or not reader.reductions or not _only_moves(view.body):
        return False
    uneven = {axis for x in walk(view.body) if isinstance(x, Apply) for axis in x.free}
    reads = (load for load in loads(*reader.reductions) if load.tensor is view)
    pairs = (pair for load in reads for pair in zip(view.axes, load.args, strict=True))
    return any(axis in uneven and _overlaps(position) for axis, position in pairs)


def _overlaps(position: Expr) -> bool:
    """Whether several points of its axes give the same position."""
    points = math.prod(x.hi + 1 for x in position.free if isinstance(x, te.Axis))
    return isinstance(position, Sum) and len(position.free) > 1 and points > position.hi + 1


def _computes_once(producer: Nest, reader: Nest) -> bool:
    tensor = producer.target.tensor
    reads = [load for load in loads(reader.value) if load.tensor is tensor]
    if len(reads) != 1 or sum(1 for _ in walk(reader.value)) > _LARGEST_FORMULA:
        return False
    around = [each for each in reader.reductions if reads[0] in loads(each)]
    axes = [*reader.axes, *(axis for each in around for axis in each.axes)]
    times = te.product(axis.extent for axis in axes)
    if not producer.reductions:
        return index.at_most(times, tensor.size) and len(around) <= 1
    if reader.reductions or times != tensor.size or reads[0] not in unguarded(reader.value):
        return False
    # The reduction's own schedule must still find its axes.
    position = steps.linearize(dataclasses.replace(reader, value=reads[0])).value
    return _only_moves(position) and not any(is_op(x, "floordiv", "mod") for x in walk(position))


def _with_formula(statement: Statement, tensor: Compute, producer: Nest) -> Statement:
    def formula(load: Load) -> Expr | None:
        return tensor.at(load.args) if load.tensor is tensor else None

    (changed,) = map_expressions([statement], lambda expr: replace_loads(expr, formula))
    if not isinstance(changed, Nest):
        return changed
    nodes = tuple(dict.fromkeys(producer.nodes + changed.nodes))
    exposure = max(changed.exposure, producer.exposure)
    return dataclasses.replace(changed, nodes=nodes, exposure=exposure)
