"""Whether a change in a value's last bit would show, as it does in floor(41 * (1 / 41))."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np
import onnx_ir as ir

from tensorkiln.graph.traits import Trait, has_trait

_PASSES_IT_ON = Trait.EXACT | Trait.MOVES | Trait.BROADCASTS | Trait.CLAMP | Trait.HOMOGENEOUS
_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_MOST_FOLLOWED = 64


def node_showing_rounding(values: Iterable[ir.Value]) -> ir.Node | None:
    reached = list(values)
    for value in itertools.islice(reached, _MOST_FOLLOWED):
        for node, position in value.uses():
            if _shows_rounding(node, position):
                return node
            if has_trait(node, _PASSES_IT_ON) or node.op_type == "Cast":
                reached += [each for each in node.outputs if each not in reached]
    return None


def _shows_rounding(node: ir.Node, position: int) -> bool:
    match node.op_type, node.inputs:
        case "Div", _:
            return position == 1
        case "Cast", _:
            return node.attributes.get_int("to") not in _FLOATS
        case "Pow", (_, ir.Value() as exponent):
            known = ir.convenience.get_const_tensor(exponent)
            power = np.nan if known is None else known.numpy().astype(np.float64)
            return position == 0 and not np.all((power >= 0) & (np.floor(power) == power))
    return has_trait(node, Trait.ABRUPT)
