"""The nodes that do not compile, each with what to do about it."""

from __future__ import annotations

import difflib
import keyword
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from tensorkiln.errors import Error
from tensorkiln.graph.naming import node_name, operator_name
from tensorkiln.graph.signatures import opset_of
from tensorkiln.lower import is_supported
from tensorkiln.lower.missing import RefusedNodesError, grouped
from tensorkiln.tools.support import supported_operators

_EXPORT_AGAIN = "The exporter left a PyTorch operator in the graph. Try `tensorkiln export`."
_OUTSIDE = "Do this step in the caller, and cut it from the model with onnx.utils.extract_model."

# The remedy for each prefix of an operator's full name.
_REMEDIES = {
    ("com.microsoft.nchwc.", "com.ms.internal.", "com.microsoft.EPContext"): (
        "ONNX Runtime made this node for one machine. Use the model from before it was optimized."
    ),
    ("org.pytorch.", "pkg.torch", "aten.", "prim.", "ATen"): _EXPORT_AGAIN,
    ("ai.onnx.ml.DictVectorizer", "ai.onnx.ml.CastMap", "ai.onnx.ml.ZipMap"): (
        f"Maps have no form in C. {_OUTSIDE}"
    ),
    ("ImageDecoder", "ai.onnx.contrib.", "com.microsoft.extensions."): _OUTSIDE,
    ("ai.onnx.preview.training.",): "This is for training. Export the model for inference.",
}


@dataclass(frozen=True)
class Unsupported:
    """The nodes of one operator that are refused for one reason."""

    operator: str
    nodes: list[str]
    reason: str
    remedy: str


def refused_nodes(model: ir.Model, error: Error) -> Mapping[ir.Node, Error | None]:
    if isinstance(error, RefusedNodesError):
        return error.reasons
    # Compiling failed before lowering, so list the operators that have no definition.
    return {
        node: None
        for node in model.graph.all_nodes()
        if not is_supported(node.domain, node.op_type, opset_of(node, model.opset_imports))
    }


def explain(
    reasons: Mapping[ir.Node, Error | None], opsets: Mapping[str, int]
) -> list[Unsupported]:
    since = {(each.domain, each.name): each.since for each in supported_operators()}
    entries = []
    for (operator, _), nodes in grouped(reasons).items():
        if (reason := reasons[nodes[0]]) is None:
            cause, remedy = _about_undefined(nodes[0], opset_of(nodes[0], opsets), since)
        else:
            general = f"Export the model without that. Or {_own_definition(nodes[0])}"
            cause, remedy = reason.cause, reason.remedy or general
        entries.append(Unsupported(operator, list(map(node_name, nodes)), cause, remedy))
    return entries


def _about_undefined(
    node: ir.Node, opset: int, since: Mapping[tuple[str, str], int]
) -> tuple[str, str]:
    if (first := since.get((node.domain, node.op_type), 0)) > opset:
        remedy = f"Export the model with opset {first} or later."
        return f"it is supported from opset {first} on, and the model has {opset}", remedy
    name = operator_name(node)
    advice = next((text for starts, text in _REMEDIES.items() if name.startswith(starts)), "")
    standard = {known.lower(): known for domain, known in since if not domain}
    close = difflib.get_close_matches(node.op_type.lower(), standard, n=1, cutoff=0.85)
    if close and not advice:
        advice = f"If the standard {standard[close[0]]} does the same, export that."
    own = _own_definition(node)
    return "it has no definition", f"{advice} Or {own}" if advice else own[0].upper() + own[1:]


def _own_definition(node: ir.Node) -> str:
    """Advice to write a plugin, with a function signature that fits the node."""
    parameters = [f"x{number}" for number in range(len(node.inputs))]
    keywords = [x for x in node.attributes if x.isidentifier() and not keyword.iskeyword(x)]
    parameters += ["*", *keywords] if keywords else []
    return (
        "define it in a file, and add --plugin FILE.py:\n"
        f"@tk.operator({node.domain!r}, {node.op_type!r})\n"
        f"def definition({', '.join(parameters)}): ..."
    )
