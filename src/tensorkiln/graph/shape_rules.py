"""Shapes and contents that ONNX's own inference loses once a size is symbolic.

A rule gets a node that ONNX's inference did not reject. It returns None to add nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.graph import symbolic
from tensorkiln.graph.facts import Content, Facts, fixed
from tensorkiln.graph.signatures import TINY
from tensorkiln.graph.symbolic import Dim, is_non_negative
from tensorkiln.graph.traits import Trait, traits_of

# Exporters write "to the end" as the largest 32-bit or 64-bit integer.
ENDLESS = 2**31 - 1


@dataclass(frozen=True)
class Site:
    """A node with the facts of its inputs, as the newest version of the operator orders them."""

    node: ir.Node
    inputs: list[Facts | None]

    def __getitem__(self, position: int) -> Facts:
        return (self.inputs[position] if position < len(self.inputs) else None) or Facts()

    @property
    def present(self) -> list[Facts]:
        return [facts for facts in self.inputs if facts is not None]

    def content(self, position: int, default: Content) -> Content | None:
        given = position < len(self.inputs) and self.inputs[position] is not None
        return self[position].content if given else default

    def integer(self, name: str, default: int) -> int:
        return self.node.attributes.get_int(name, default)


Rule = Callable[[Site], Content | None]
SHAPES: dict[str | Trait, Rule] = {}
CONTENTS: dict[str | Trait, Rule] = {}


def _rule(table: dict[str | Trait, Rule], *operators: str | Trait) -> Callable[[Rule], Rule]:
    """Enter a rule for operators by their names, or for all that have a trait."""

    def register(rule: Rule) -> Rule:
        table.update(dict.fromkeys(operators, rule))
        return rule

    return register


def rule_for(node: ir.Node, table: dict[str | Trait, Rule]) -> Rule | None:
    keys = (node.op_type, *traits_of(node.op_type))
    return next((table[key] for key in keys if key in table), None)


def _as_sizes(content: Content | None) -> Content | None:
    if content is None:
        return None
    return tuple(size if is_non_negative(size) else None for size in content)


@_rule(SHAPES, Trait.BROADCASTS)
def _broadcast(site: Site) -> Content | None:
    shapes = [facts.shape for facts in site.present if facts.shape is not None]
    if len(shapes) < len(site.inputs) or "broadcast" in site.node.attributes:
        return None
    return symbolic.broadcast_shapes(*shapes)


@_rule(SHAPES, "GroupNormalization", "MeanVarianceNormalization")
def _same_shape(site: Site) -> Content | None:
    return site[0].shape


@_rule(SHAPES, "MatMul")
def _matmul(site: Site) -> Content | None:
    left, right = site[0].shape, site[1].shape
    if left is None or right is None or min(len(left), len(right)) < 2:
        return None
    return (*symbolic.broadcast_shapes(left[:-2], right[:-2]), left[-2], right[-1])


@_rule(SHAPES, "Reshape")
def _reshape(site: Site) -> Content | None:
    source, target = site[0].shape, _elements(site[1])
    if target is None:
        return None
    sizes = list(_as_sizes(target) or ())
    for axis, size in enumerate(target):
        if size == 0 and not site.integer("allowzero", 0):
            sizes[axis] = source[axis] if source and axis < len(source) else None
    # A size that the data gives could be worked out too, but then no run would check it.
    if source is not None and sizes.count(None) == 1 and None not in target:
        others = symbolic.product(size for size in sizes if size is not None)
        sizes[sizes.index(None)] = symbolic.divide(symbolic.product(source), others)
    return tuple(sizes)


@_rule(SHAPES, "Flatten")
def _flatten(site: Site) -> Content | None:
    shape, axis = site[0].shape, site.integer("axis", 1)
    if shape is None:
        return None
    return symbolic.product(shape[:axis]), symbolic.product(shape[axis:])


@_rule(SHAPES, "Expand")
def _expand(site: Site) -> Content | None:
    shape, target = site[0].shape, _elements(site[1])
    if shape is None or target is None:
        return None
    sizes = tuple(
        symbolic.unknown(site.node, "target", axis) if size is None else size
        for axis, size in enumerate(_as_sizes(target) or ())
    )
    return symbolic.broadcast_shapes(shape, sizes)


@_rule(SHAPES, "DepthToSpace", "SpaceToDepth")
def _blocks(site: Site) -> Content | None:
    shape, block = site[0].shape, site.integer("blocksize", 1)
    if shape is None or len(shape) != 4:
        return None
    to_depth = site.node.op_type == "SpaceToDepth"
    depth = symbolic.multiply if to_depth else symbolic.divide
    space = symbolic.divide if to_depth else symbolic.multiply
    return shape[0], depth(shape[1], block * block), space(shape[2], block), space(shape[3], block)


@_rule(SHAPES, "Tile")
def _tile(site: Site) -> Content | None:
    shape, repeats = site[0].shape, _as_sizes(site[1].content)
    if shape is None or repeats is None or len(shape) != len(repeats):
        return None
    return tuple(map(symbolic.multiply, shape, repeats))


@_rule(SHAPES, "ConstantOfShape")
def _constant_of_shape(site: Site) -> Content | None:
    return _as_sizes(_elements(site[0]))


@_rule(SHAPES, "Range")
def _range(site: Site) -> Content | None:
    start, limit, step = (site[position].content for position in range(3))
    if not start or not limit or step != (1,):
        return None
    return _as_sizes((symbolic.subtract(limit[0], start[0]),))


@_rule(SHAPES, "Concat")
def _concat(site: Site) -> Content | None:
    shapes = [facts.shape for facts in site.present if facts.shape is not None]
    if len(shapes) < len(site.inputs) or len(set(map(len, shapes))) != 1 or not shapes[0]:
        return None
    joined = site.integer("axis", 1) % len(shapes[0])
    return tuple(
        symbolic.total(sizes) if axis == joined else _most_definite(sizes)
        for axis, sizes in enumerate(zip(*shapes, strict=True))
    )


def _most_definite(equal_sizes: tuple[Dim, ...]) -> Dim:
    return next((size for size in equal_sizes if isinstance(size, int)), equal_sizes[0])


@_rule(SHAPES, "Slice")
def _slice(site: Site) -> Content | None:
    shape, starts, ends = site[0].shape, _elements(site[1]), _elements(site[2])
    if shape is None or starts is None or ends is None:
        return None
    axes = fixed(site.content(3, tuple(range(len(starts)))))
    steps = site.content(4, (1,) * len(starts))
    if axes is None or steps is None or any(not -len(shape) <= axis < len(shape) for axis in axes):
        return None
    sizes: list[Dim | None] = list(shape)
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=False):
        sizes[axis] = _sliced_size(shape[axis], start, end, step)
    return tuple(sizes)


def _sliced_size(size: Dim, start: Dim | None, end: Dim | None, step: Dim | None) -> Dim | None:
    if numbers := fixed((size, start, end, step)):
        return len(selected(*numbers)) if step else None
    if start == 0 and step == 1 and end is not None and is_non_negative(end):
        return size if isinstance(end, int) and end >= ENDLESS else symbolic.minimum(size, end)
    return symbolic.derived("slice", size, start, end, step)


def selected(size: int, start: int, end: int, step: int) -> range:
    """The positions that Slice takes. Unlike Python, it clamps a backward start to the first."""
    return range(size)[max(start, -size) : end : step]


def _elements(vector: Facts) -> Content | None:
    """A vector's elements, of which at least the number is known."""
    if vector.content is not None:
        return vector.content
    match vector.shape:
        case (int(length),) if length <= TINY:
            return (None,) * length
    return None


@_rule(CONTENTS, "Shape")
def _shape(site: Site) -> Content | None:
    shape = site[0].shape
    return shape and shape[site.integer("start", 0) : site.integer("end", len(shape))]


@_rule(CONTENTS, "Size")
def _size(site: Site) -> Content | None:
    shape = site[0].shape
    return None if shape is None else (symbolic.product(shape),)


@_rule(CONTENTS, Trait.RESHAPE)
def _same_content(site: Site) -> Content | None:
    return site[0].content


@_rule(CONTENTS, "Cast")
def _cast(site: Site) -> Content | None:
    return None if site.integer("to", 0) == ir.DataType.BOOL else site[0].content


@_rule(CONTENTS, "Concat")
def _joined(site: Site) -> Content | None:
    parts = [_elements(facts) if len(facts.shape or ()) == 1 else None for facts in site.present]
    return None if None in parts else tuple(size for part in parts for size in part or ())


@_rule(CONTENTS, "Gather")
def _gathered(site: Site) -> Content | None:
    data, indices = site[0].content, fixed(site[1].content)
    if data is None or indices is None or len(site[0].shape or ()) != 1:
        return None
    return tuple(data[index] if -len(data) <= index < len(data) else None for index in indices)


@_rule(CONTENTS, "Slice")
def _sliced(site: Site) -> Content | None:
    data = site[0].content
    match fixed(site[1].content), fixed(site[2].content), fixed(site.content(4, (1,))):
        case (start,), (end,), (step,) if data and step and len(site[0].shape or ()) == 1:
            return tuple(data[index] for index in selected(len(data), start, end, step))
    return None


@_rule(CONTENTS, "ReduceProd")
def _product(site: Site) -> Content | None:
    data = site[0].content
    if data is None or len(site[0].shape or ()) != 1 or site.integer("noop_with_empty_axes", 0):
        return None
    return (symbolic.product(data),)


def _equal(left: Dim | None, right: Dim | None) -> Dim | None:
    difference = symbolic.subtract(left, right)
    if difference == 0:
        return 1
    for gap in (difference, symbolic.multiply(difference, -1)):
        if is_non_negative(symbolic.subtract(gap, 1)):
            return 0
    return None


def _choose(condition: Dim | None, left: Dim | None, right: Dim | None) -> Dim | None:
    return {0: right, 1: left}.get(condition) if isinstance(condition, int) else None


_ARITHMETIC: dict[str, Callable[..., Dim | None]] = {
    "Add": symbolic.add,
    "Sub": symbolic.subtract,
    "Mul": symbolic.multiply,
    "Div": symbolic.divide,
    "Equal": _equal,
    "Where": _choose,
}


@_rule(CONTENTS, *_ARITHMETIC)
def _elementwise(site: Site) -> Content | None:
    operands = [facts.content for facts in site.present if facts.content]
    if len(operands) < len(site.inputs) or any(len(each.shape or ()) > 1 for each in site.present):
        return None
    length = max(map(len, operands))
    stretched = [operand * length if len(operand) == 1 else operand for operand in operands]
    return tuple(map(_ARITHMETIC[site.node.op_type], *stretched))
