"""Half precision for what only products read: caches, and the scales of quantized blocks.

Writing a token reads all of both, so their size is its speed. Neither choice depends on the target,
since builds for several targets share their states and their weights.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping

import numpy as np

from tensorkiln import te
from tensorkiln.codegen.plan.layout import lay_out
from tensorkiln.codegen.schedules import Machine
from tensorkiln.codegen.schedules.products import as_contraction
from tensorkiln.dtypes import FLOAT16, FLOAT32
from tensorkiln.loops.buffers import Argument
from tensorkiln.loops.program import Port, Program
from tensorkiln.loops.statements import (
    Block,
    Nest,
    Statement,
    Store,
    element_of,
    statements,
    tensors_read,
)
from tensorkiln.te import Expr, Tensor
from tensorkiln.te.expr import Load
from tensorkiln.te.tensor import Constant
from tensorkiln.te.traverse import loads, replace_loads

_FEWEST_ELEMENTS = 4096


def mark_caches(entries: Mapping[str, Program], machine: Machine) -> Mapping[str, Program]:
    """For programs that are fused. Only their layout shows which tensors lie in a state."""
    if not machine.half or not any(program.states for program in entries.values()):
        return entries
    uses = [use for program in entries.values() for use in _uses(lay_out(program, machine))]
    caches = {name for name, _ in uses} - {name for name, is_factor in uses if not is_factor}

    def marked(program: Program) -> Program:
        states = (dataclasses.replace(x, is_cache=x.name in caches) for x in program.states)
        return dataclasses.replace(program, states=tuple(states))

    return {entry: marked(program) for entry, program in entries.items()}


def narrow_storage(program: Program, machine: Machine) -> Program:
    if not machine.half:
        return program
    twins: dict[Tensor, Tensor] = {
        x: Constant(x.array.astype(np.float16), x.name) for x in set(_scales(program.body))
    }
    for cache in (port.tensor for port in program.states if port.is_cache):
        assert isinstance(cache, Argument)
        twins[cache] = Argument(cache.capacity, FLOAT16, cache.name, cache.varies)
    states = (dataclasses.replace(x, tensor=twins.get(x.tensor, x.tensor)) for x in program.states)
    return dataclasses.replace(program, states=tuple(states), body=_narrowed(program.body, twins))


def _scales(body: Block) -> Iterator[Constant]:
    """Those that float16 holds with all its digits."""
    limits = np.finfo(np.float16)
    for nest in statements(body):
        product = as_contraction(nest) if isinstance(nest, Nest) else None
        if product is None or not product.is_integer or not product.blocks:
            continue
        for scale in (load.tensor for load in loads(product.nest.reductions[-1].body)):
            if isinstance(scale, Constant) and scale.dtype is FLOAT32:
                sizes = np.abs(scale.array[scale.array != 0])
                if np.all((limits.smallest_normal <= sizes) & (sizes <= limits.max)):
                    yield scale


def _uses(program: Program) -> Iterator[tuple[str, bool]]:
    """Each read of a state that might be a cache, and whether it is a product's factor."""
    names = {port.tensor: port.name for port in program.states if _may_be_a_cache(port)}
    for each in statements(program.body):
        if isinstance(each, Nest) and (product := as_contraction(each)):
            yield from (
                (names[x.tensor], True) for x in loads(product.sum.body) if x.tensor in names
            )
            each = product.with_sum(product.sum.initial)
        read = tensors_read([each.with_blocks(lambda _: ())])
        yield from ((names[tensor], False) for tensor in read if tensor in names)


def _may_be_a_cache(port: Port) -> bool:
    is_large = port.dtype is FLOAT32 and port.tensor.capacity >= _FEWEST_ELEMENTS
    return is_large and port.in_struct and (port.first is None or not port.first.any())


def _narrowed(block: Block, twins: Mapping[Tensor, Tensor]) -> Block:
    def widened(load: Load) -> Expr | None:
        twin = twins.get(load.tensor)
        return None if twin is None else te.cast(Load(twin, load.args), FLOAT32)

    def visit(statement: Statement) -> Statement:
        new = statement.with_expressions(lambda expr: replace_loads(expr, widened))
        if isinstance(new, Nest | Store) and not isinstance(new.target, Load):
            value = te.cast(new.value, FLOAT16)
            return dataclasses.replace(new, target=element_of(new.target), value=value)
        return new.with_blocks(lambda inner: _narrowed(inner, twins))

    return tuple(map(visit, block)) if twins else block
