"""Telling whether two traces of a module compute the same."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import sympy
import torch
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec
from torch.utils import _pytree as pytree

from tensorkiln.importers.pytorch import tensors
from tensorkiln.importers.pytorch.calls import by_name
from tensorkiln.importers.pytorch.conditions import formula_of
from tensorkiln.importers.pytorch.values import END

aten = torch.ops.aten
# Whether these are called depends on strides, and their results do not.
_COPIES = (aten.contiguous.default, aten.clone.default, aten.alias.default, aten.detach.default)
_ASSERTIONS = (aten._assert_scalar.default, aten._assert_async.msg, aten._assert_async.default)

SizeKey = Callable[[sympy.Basic], Hashable | None]


class Numbering:
    """Value numbering: equal computations get equal numbers, across programs."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}

    def of(
        self, program: ExportedProgram, size_key: SizeKey, *, assertions: bool = True
    ) -> Hashable:
        """The numbers of the results. `size_key` gives None for a size that data decides."""
        specs = program.graph_signature.input_specs
        inputs = [_input_key(program, spec) for spec in specs]
        results, asserted = self._graph(program.graph_module, inputs, functools.cache(size_key))
        return str(program.call_spec.out_spec), results, asserted if assertions else None

    def _graph(
        self, module: fx.GraphModule, inputs: list[Hashable], size_key: SizeKey
    ) -> tuple[Hashable, Hashable]:
        keys: dict[fx.Node, Hashable] = {}
        given = dict(zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True))

        def key_of(item: Any) -> Hashable:
            if isinstance(item, fx.Node):
                return keys[item]
            if isinstance(item, torch.Tensor):
                return item.dtype, *map(key_of, item.shape)
            if isinstance(item, (int, *tensors.SYMBOLIC)):
                return type(item) in (bool, torch.SymBool), size_key(formula_of(item))
            if isinstance(item, list | tuple):
                return tuple(map(key_of, item))
            return repr(item)

        asserted = set()
        for node in module.graph.nodes:
            example = node.meta.get("val")
            key: Hashable = (node.target, key_of(node.args), key_of(sorted(node.kwargs.items())))
            if isinstance(example, (int, *tensors.SYMBOLIC)) and None not in key_of(example):  # type: ignore[operator]
                keys[node] = key_of(example)
                continue
            if node.target in _COPIES or _is_whole_slice(node, size_key):
                keys[node] = keys[node.args[0]]
                continue
            if node.target in _ASSERTIONS:
                asserted.add(key_of(node.args[0]))
            elif node.op == "placeholder":
                key = given[node]
            elif node.op == "get_attr":
                key = self._held(operator.attrgetter(node.target)(module), size_key)
            keys[node] = self._numbers.setdefault((key, key_of(example)), len(self._numbers))
        return key_of(pytree.tree_leaves(node.args)), frozenset(asserted)

    def _held(self, held: Any, size_key: SizeKey) -> Hashable:
        if isinstance(held, fx.GraphModule):
            count = len(held.graph.find_nodes(op="placeholder"))
            return self._graph(held, list(range(count)), size_key)
        return _content(held)


def _is_whole_slice(node: fx.Node, size_key: SizeKey) -> bool:
    """Indexing leaves out such a slice if the size is a plain number."""
    if node.target is not aten.slice.Tensor:
        return False
    examples: Any = fx.map_arg((node.args, node.kwargs), lambda each: each.meta.get("val"))
    x, axis, start, end, step = by_name(node.target, *examples).values()
    ends = formula_of(0 if start is None else start), formula_of(END if end is None else end)
    is_whole = sympy.Eq(ends[0], 0) & sympy.Eq(formula_of(step), 1)
    return size_key(is_whole & (ends[1] >= formula_of(x.shape[axis]))) == size_key(sympy.true)


def _input_key(program: ExportedProgram, spec: InputSpec) -> Hashable:
    # A tensor that `forward` makes is named by a count, which says nothing of its values.
    if spec.kind == InputKind.CONSTANT_TENSOR:
        return _content(program.constants[spec.target or ""])
    return spec.target or spec.arg.name


def _content(held: Any) -> Hashable:
    if not isinstance(held, torch.Tensor):
        return id(held)
    return tensors.to_array(torch.view_as_real(held) if held.is_complex() else held).tobytes()
