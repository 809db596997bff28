"""Layout: giving each tensor a buffer and strides, and turning its indices into offsets.

A contraction puts its vector axis innermost, which makes convolutions channels-last. Other nests
keep the order of what they read. A tensor that is copied into a larger one (a concatenation, a
padded image, an output) is placed there from the start, and the copy disappears.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Sequence

from tensorkiln.codegen.schedules import Machine
from tensorkiln.codegen.schedules.access import activations, pace
from tensorkiln.codegen.schedules.products import as_contraction, best_contraction
from tensorkiln.loops import steps
from tensorkiln.loops.buffers import Argument, Buffer, Persistent, Storage
from tensorkiln.loops.builder import Result
from tensorkiln.loops.program import Port, Program
from tensorkiln.loops.statements import (
    Block,
    For,
    Kernel,
    Nest,
    Statement,
    Store,
    map_expressions,
    statements,
)
from tensorkiln.te import Axis, Expr, Shape, Tensor, index, upper
from tensorkiln.te.expr import Load, Size
from tensorkiln.te.tensor import Assembly, Compute, Constant, Mutable, points
from tensorkiln.te.traverse import loads, replace_loads

_FEWEST_CHANNELS_LAST, _FEWEST_SAMPLED, _MANY_CHANNELS = 4, 8, 16


def lay_out(program: Program, machine: Machine) -> Program:
    layout = _Layout(program, machine)
    bound = dataclasses.replace(
        program,
        inputs=layout.bind(program.inputs),
        outputs=layout.bind(program.outputs),
        states=layout.bind(program.states),
        context=layout.bind(program.context),
    )
    return dataclasses.replace(bound, body=layout.visit(program.body))


def _channels_read_by(nest: Nest, many: int) -> tuple[Tensor, int] | None:
    """If the nest is a convolution over many channels: its input, and which dimension they are.

    Its windows read each element many times, so it pays to transpose on the way there.
    """
    product = as_contraction(nest)
    for load in activations(product.sum.body) if product else []:
        axes = nest.reductions[0].axes
        deep = [axis for axis in axes if axis in load.free and upper(axis.extent) >= many]
        dimensions = [n for n, i in enumerate(load.args) if not i.free.isdisjoint(deep)]
        if len(dimensions) > 1:
            # A window's taps may be as many as the channels, but they slide with the result.
            others = (x.free for x in loads(nest.reductions[0].body) if x is not load)
            sliding = set(nest.axes).difference(*others)
            dimensions = [n for n in dimensions if load.args[n].free.isdisjoint(sliding)]
        if len(dimensions) == 1 and len(load.free.intersection(axes)) > 1:
            return load.tensor, dimensions[0]
    return None


def _channels_sampled_by(nest: Nest) -> tuple[Tensor, int] | None:
    """If it interpolates an image at places that the data decides: the same of that image.

    All the channels of a place share its index, so they are best read as vectors.
    """
    sampled = [x for x in activations(nest.value) if sum(i.reads_memory for i in x.args) > 1]
    if len(sampled) < 2 or len({load.tensor for load in sampled}) > 1:
        return None
    plain = [
        n for n, i in enumerate(sampled[0].args) if i in nest.axes and i.hi >= _FEWEST_SAMPLED - 1
    ]
    return (sampled[0].tensor, plain[-1]) if plain else None


def _without_idle_stores(block: Block) -> Block:
    """Drop the copies of what is already in its place, and their loops."""
    pruned = (statement.with_blocks(_without_idle_stores) for statement in block)
    return tuple(
        each
        for each in pruned
        if not (isinstance(each, Store) and each.value is each.target)
        and not (isinstance(each, For) and not each.body)
    )


class _Layout:
    def __init__(self, program: Program, machine: Machine) -> None:
        self._machine, self._body = machine, program.body
        self._storage: dict[Tensor, Storage] = {}
        self._homes: dict[Tensor, tuple[Tensor, Shape]] = {}
        nests = [each for each in statements(program.body) if isinstance(each, Nest)]
        writes = Counter(nest.target.tensor for nest in nests)
        self._filled = {tensor for tensor in writes if isinstance(tensor, Result)}
        # Only an image whose channels are last can be made a few rows at a time.
        many = 2 if machine.frugal else _MANY_CHANNELS
        found = (_channels_read_by(nest, many) or _channels_sampled_by(nest) for nest in nests)
        self._channels = dict(filter(None, found))
        self._final = {port.tensor for port in program.outputs if writes[port.tensor] == 1}

    def bind(self, ports: Sequence[Port]) -> tuple[Port, ...]:
        bound = []
        for port in ports:
            if container := port.container:
                members = {name: self._argument(x, name) for name, x in container.members.items()}
                container = dataclasses.replace(container, members=members)
            buffer = self._argument(port.tensor, port.name)
            bound.append(dataclasses.replace(port, tensor=buffer, container=container))
        return tuple(bound)

    def _argument(self, tensor: Tensor, name: str) -> Buffer:
        buffer = Argument(tensor.capacity, tensor.dtype, name, not isinstance(tensor.size, int))
        return self._storage.setdefault(tensor, Storage.dense(buffer, tensor.shape)).buffer

    def visit(self, block: Block) -> Block:
        self._find_homes(block)
        result: list[Statement] = []
        for statement in block:
            if isinstance(statement, Nest):
                nest = self._nest(statement)
                if nest.value is not nest.target:
                    result.append(nest)
            elif isinstance(statement, Kernel):
                result += _without_idle_stores(map_expressions([statement], self._flatten))
            else:
                result.append(statement.with_expressions(self._flatten).with_blocks(self.visit))
        return tuple(result)

    def _find_homes(self, block: Block) -> None:
        """Note the tensors of this block that are copied whole into one that never changes."""
        made = {each.target.tensor for each in block if isinstance(each, Nest)}
        for nest in block:
            if not isinstance(nest, Nest) or not isinstance(source := nest.value, Load):
                continue
            whole, part = nest.target.tensor, source.tensor
            settled = isinstance(whole, Assembly) or whole in self._final
            is_formula = part in made and isinstance(part, Compute | Assembly)
            is_finished = isinstance(part, Result) and block is self._body and whole in self._final
            if not settled or not (is_formula or (is_finished and part.home is None)):
                continue
            spanned = tuple(i.extent if isinstance(i, Axis) else 1 for i in source.args)
            if spanned == part.shape and part.rank == whole.rank:
                corner = tuple(a - b for a, b in zip(nest.target.args, source.args, strict=True))
                # A size that is defined later in the run cannot place what is computed before it.
                sizes = [*corner, *(size for size in whole.shape if isinstance(size, Expr))]
                used = {variable for size in sizes for variable in size.free}
                own = {v for size in part.shape if isinstance(size, Expr) for v in size.free}
                early = all(isinstance(v, Size) and v.definition is None for v in used - own)
                # It is written before the check that its sizes are those of the whole.
                ends = zip(corner, part.shape, whole.shape, strict=True)
                if early and all(index.at_most(start + size, end) for start, size, end in ends):
                    self._homes.setdefault(part, (whole, corner))

    def _nest(self, nest: Nest) -> Nest:
        nest = steps.linearize(dataclasses.replace(nest, value=self._flatten(nest.value)))
        tensor = nest.target.tensor
        if tensor not in self._storage:
            order = self._dimension_order(nest)
            whole = self._homes.get(tensor, (tensor,))[0]
            if whole in self._channels and not nest.reductions:
                order.sort(key=lambda dimension: dimension == self._channels[whole])
            self._place(tensor, order)
        target = self._storage[tensor].element([self._flatten(i) for i in nest.target.args])
        return steps.linearize(dataclasses.replace(nest, target=target))

    def _flatten(self, expr: Expr) -> Expr:
        def flat(load: Load) -> Expr | None:
            if isinstance(load.tensor, Constant):
                return None
            return self._place(load.tensor, range(load.tensor.rank)).element(load.args)

        return replace_loads(expr, flat)

    def _place(self, tensor: Tensor, order: Sequence[int]) -> Storage:
        if tensor.home is not None:
            self._storage[tensor] = self._place(tensor.home, order)
        if tensor not in self._storage and tensor in self._homes:
            whole, corner = self._homes[tensor]
            storage = self._place(whole, order)
            innermost = [dimension for dimension in order if tensor.shape[dimension] != 1][-1:]
            if all(storage.strides[dimension] == 1 for dimension in innermost):
                self._storage[tensor] = storage.starting_at(corner)
        if tensor not in self._storage:
            kind = Persistent if isinstance(tensor, Mutable) or tensor in self._filled else Buffer
            buffer = kind(tensor.capacity, tensor.dtype, tensor.name)
            self._storage[tensor] = Storage.dense(buffer, tensor.shape, order)
        return self._storage[tensor]

    def _dimension_order(self, nest: Nest) -> list[int]:
        """The dimensions of the nest's result, from outermost to innermost."""
        axes = self._axis_order(nest)

        def depth(dimension: int) -> int:
            position = nest.target.args[dimension]
            return max((n for n, axis in enumerate(axes) if axis in position.free), default=-1)

        return sorted(range(nest.target.tensor.rank), key=depth)

    def _axis_order(self, nest: Nest) -> list[Axis]:
        if product := best_contraction(nest, self._machine):
            # Prefer channels-last: later layers inherit the order, and channels-first slows them.
            enough = max(_FEWEST_CHANNELS_LAST, self._machine.lanes // 2)
            other = product.swapped
            if other.has_constant_panel and points(other.columns) >= enough:
                product = other
            if product.has_constant_panel:
                return [*product.rows, *product.batch, *product.columns]
            if len(product.sum.axes) == 1:
                return list(nest.axes)
            return [*product.batch, *product.rows, *product.columns]
        read = activations(nest.value)
        if not read:
            return list(nest.axes)
        main = max(
            read, key=lambda load: (len(load.free & set(nest.axes)), upper(load.tensor.size))
        )
        followed = [axis for axis in nest.axes if pace(main, axis)]
        ordered = iter(sorted(followed, key=lambda axis: -pace(main, axis)))
        # An axis that repeats elements, as in an upsampling, goes with the rest of its dimension.
        placed = {axis for i in nest.target.args if i.free & set(followed) for axis in i.free}
        axes = (axis for axis in nest.axes if axis in followed or axis not in placed)
        return [next(ordered) if axis in followed else axis for axis in axes]
