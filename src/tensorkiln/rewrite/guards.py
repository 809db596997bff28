"""What must hold of every rewrite, whatever its pattern says."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tensorkiln.graph import Inference, describe
from tensorkiln.graph.rounding import node_showing_rounding
from tensorkiln.graph.symbolic import Dim, broadcast_shapes, symbols
from tensorkiln.graph.traits import Trait, has_trait
from tensorkiln.rewrite.constants import FLOATS
from tensorkiln.rewrite.editor import Editor, can_become_output
from tensorkiln.rewrite.matcher import Match
from tensorkiln.rewrite.rule import Mismatch, require
from tensorkiln.rewrite.terms import Literal


def check_enclosed(match: Match, shares: bool) -> None:
    """Nothing outside the match needs a value that would go with it."""
    inside = set(match.nodes)
    ends = {value.producer() for value in match.outputs}
    for node in dict.fromkeys(match.nodes):
        if shares and node not in ends:
            continue
        for value in node.outputs:
            if value in match.outputs:
                continue
            require(not value.is_graph_output(), f"{value.name!r} is an output of the graph")
            for user, _ in value.uses():
                if user not in inside:
                    raise Mismatch(f"{value.name!r} is also used by {describe(user)}")


def check_numbers(match: Match, facts: Inference) -> None:
    """A tensor that stands for a number does not widen what it is combined with."""
    for term, constant in match.bound.items():
        if not isinstance(term, Literal) or np.ndim(term.value) or facts[constant].shape == ():
            continue
        for node in match.nodes:
            if has_trait(node, Trait.BROADCASTS) and constant in node.inputs:
                others = [
                    facts[each].shape for each in node.inputs if each and each is not constant
                ]
                shapes = [shape for shape in others if shape is not None]
                is_neutral = broadcast_shapes((), *shapes) == facts[node.outputs[0]].shape
                require(is_neutral, f"{constant.name!r} may broadcast {describe(node)} wider")


def check_rounding_unseen(match: Match, facts: Inference) -> None:
    """No node downstream would show a change in the last bit, as floor(41 * (1 / 41)) does."""
    floats = (value for value in match.outputs if facts[value].dtype in (*FLOATS, None))
    if (node := node_showing_rounding(floats)) is not None:
        raise Mismatch(f"{describe(node)} would show a change in rounding")


def insertion_point(
    match: Match, new_nodes: Sequence[ir.Node], results: Sequence[ir.Value], editor: Editor
) -> ir.Node:
    """The first of the nodes that are replaced. All that the new nodes read must precede it."""
    ends = [node for value in match.outputs if (node := value.producer())]
    first = min(ends, key=editor.places.__getitem__)
    read = [value for node in new_nodes for value in node.inputs if value is not None]
    for value in (*read, *results):
        source = value.producer()
        if source is not None and source.graph is first.graph:
            in_time = editor.places[source] < editor.places[first]
            require(in_time, f"{value.name!r} is not computed before {describe(first)}")
    return first


def check_progress(match: Match, results: Sequence[ir.Value]) -> None:
    for old, new in zip(match.outputs, results, strict=True):
        require(new not in match.outputs, "the replacement is the match itself")
        is_alias = len(match.nodes) == 1 and match.nodes[0].op_type == "Identity"
        if is_alias and old.is_graph_output() and new in match.nodes[0].inputs:
            require(can_become_output(new, old.graph), "an output needs a node of its own")


def check_same_type(match: Match, old: ir.Value, new: ir.Value, facts: Inference) -> None:
    """The replacement has the type and the shape of what it replaces."""
    before, after = facts[old], facts[new]
    if before.dtype and after.dtype and before.dtype != after.dtype:
        raise Mismatch(f"the result would be {after.dtype.numpy()}, not {before.dtype.numpy()}")
    if before.shape is None or after.shape is None:
        # Only its author knows the shape that an unknown operator gives.
        producer = new.producer()
        is_foreign = producer is not None and producer.graph is None and producer.domain != ""
        if not is_foreign and _may_widen(match, facts):
            raise Mismatch("the shape of the result is not known, and operands may broadcast")
    elif before.shape != after.shape:
        visible = {
            symbol
            for value in _leaves(match)
            for size in (*(facts[value].shape or ()), *(facts[value].content or ()))
            for symbol in symbols(size)
        }

        def is_opaque(size: Dim) -> bool:
            return any(each.kind == "unknown" and each not in visible for each in symbols(size))

        # Where inference can follow neither side, as through a convolution, the pattern decides.
        agree = len(before.shape) == len(after.shape) and all(
            left == right or (is_opaque(left) and is_opaque(right))
            for left, right in zip(before.shape, after.shape, strict=True)
        )
        require(agree, f"the result's shape would be {list(after.shape)}, not {list(before.shape)}")


def _leaves(match: Match) -> set[ir.Value]:
    inputs = {value for node in match.nodes for value in node.inputs if value is not None}
    return {value for value in inputs if value.producer() not in match.nodes}


def _may_widen(match: Match, facts: Inference) -> bool:
    operands = {v for node in match.nodes if has_trait(node, Trait.BROADCASTS) for v in node.inputs}
    tensors = [
        value
        for value in _leaves(match)
        if facts[value].shape != () and (value in operands or facts[value].tensor is None)
    ]
    return bool(operands) and len(tensors) > 1
