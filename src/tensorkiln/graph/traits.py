"""What passes over a graph need to know about an operator, short of its formula.

Each operator declares its traits where it is defined: `@operator("Slice", traits=Trait.VIEW)`.
"""

from __future__ import annotations

import functools
import importlib
from enum import Flag, auto

import onnx_ir as ir

from tensorkiln.graph.signatures import subgraphs


class Trait(Flag):
    NONE = 0

    # Its results hold elements of its first input, and perhaps padding.
    MOVES = auto()
    # It moves each element at most once.
    VIEW = auto()
    # It is a view of all elements, in the same order.
    RESHAPE = auto()
    # It combines its inputs element by element, after broadcasting them.
    BROADCASTS = auto()
    # Within each channel of its first input, f(s * x) = s * f(x) for any s > 0.
    HOMOGENEOUS = auto()
    # At some inputs, a change in the last bit changes its result altogether: at a step or a pole.
    ABRUPT = auto()
    # Exact inputs give exact results, as they do where it moves, broadcasts or clamps.
    EXACT = auto()
    RANDOM = auto()
    # It runs a subgraph many times.
    LOOP = auto()
    # It is a recurrent layer, with weights of its own.
    RECURRENT = auto()

    # It reads or writes quantized codes.
    QUANTIZED = auto()
    # It rounds real numbers to codes.
    QUANTIZES = auto()
    # It is a step of TensorFlow Lite Micro's arithmetic, which other runtimes only come near.
    FIXED_POINT = auto()

    # How `quantize` treats it. One that MOVES passes its input's encoding on.
    # With constant weights it always runs in integers, with an int32 bias.
    PRODUCT = auto()
    # It can run in integers, and its result has a range of its own.
    ARITHMETIC = auto()
    # It fuses into the product or arithmetic before it, with no quantizer between them.
    CLAMP = auto()
    # It becomes a table from code to code, with a quantizer on each side.
    TABLE = auto()


_IMPLIED = {Trait.RESHAPE: Trait.VIEW, Trait.VIEW: Trait.MOVES, Trait.QUANTIZES: Trait.QUANTIZED}
_declared: dict[tuple[str, str], Trait] = {}


def declare(domain: str, op_type: str, traits: Trait) -> None:
    """The traits hold for every version of the operator."""
    for stated, implied in _IMPLIED.items():
        if stated in traits:
            traits |= implied
    _declared[domain, op_type] = _declared.get((domain, op_type), Trait.NONE) | traits


def traits_of(op_type: str, domain: str = "") -> Trait:
    _load_definitions()
    return _declared.get(("" if domain == "ai.onnx" else domain, op_type), Trait.NONE)


@functools.cache
def _load_definitions() -> None:
    """The definitions lie above this package, so they are loaded by name, as plugins are."""
    importlib.import_module("tensorkiln.lower.ops")


def has_trait(node: ir.Node | None, traits: Trait) -> bool:
    """Whether the node's operator has any of the traits."""
    return node is not None and bool(traits_of(node.op_type, node.domain) & traits)


def is_quantized(graph: ir.Graph) -> bool:
    return any(has_trait(node, Trait.QUANTIZED) for node in graph.all_nodes())


def is_fixed_point(graph: ir.Graph) -> bool:
    """Whether it has arithmetic of which every bit is prescribed, and which no runtime shares."""
    return any(has_trait(node, Trait.FIXED_POINT) for node in graph.all_nodes())


def is_deterministic(node: ir.Node) -> bool:
    """Whether equal inputs always give equal outputs, so that the node may be folded."""
    if has_trait(node, Trait.RANDOM) and not _is_idle_dropout(node):
        return False
    return all(is_deterministic(inner) for body in subgraphs(node) for inner in body)


def _is_idle_dropout(node: ir.Node) -> bool:
    if node.op_type != "Dropout":
        return False
    if len(node.inputs) < 3 or node.inputs[2] is None:
        return True
    training = ir.convenience.get_const_tensor(node.inputs[2])
    return training is not None and not training.numpy().any()
