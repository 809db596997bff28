"""What compiled code is held against: ONNX Runtime with its optimisations off, or the evaluator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import onnx
import onnx_ir as ir

from tensorkiln.errors import InputError, ModelError
from tensorkiln.graph import reference
from tensorkiln.importers import load_model
from tensorkiln.tools import peers

Runner: TypeAlias = Callable[[Mapping[str, Any]], dict[str, Any]]

# On processors without VNNI, ONNX Runtime's kernels for these saturate.
_INTEGER_PRODUCTS = frozenset(
    {"ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
    | {"QLinearConv", "QLinearMatMul", "QGemm", "QAttention"}
)


@dataclass(frozen=True)
class Oracle:
    """`run` raises InputError for inputs that the model does not accept."""

    name: str
    run: Runner


def choose_oracle(
    path: Path, graph: ir.Graph, wish: str | None, note: Callable[[str], None]
) -> Oracle:
    """The one that is asked for, or else ONNX Runtime wherever it can be trusted."""
    if wish is not None:
        return make_oracle(wish, path)
    if not peers.is_installed("onnxruntime"):
        reason = "ONNX Runtime is not installed"
    elif any(node.op_type in _INTEGER_PRODUCTS for node in graph.all_nodes()):
        reason = "ONNX Runtime's integer products can saturate"
    elif not all(_is_in_numpy(value) for value in (*graph.inputs, *graph.outputs)):
        reason = "ONNX Runtime cannot exchange these element types with NumPy"
    else:
        try:
            return make_oracle("onnxruntime", path)
        except peers.PeerError as error:
            reason = str(error).rstrip(".")
    note(f"{reason}; comparing with the evaluator")
    return make_oracle("reference", path)


def make_oracle(name: str, source: Path | onnx.ModelProto) -> Oracle:
    if name not in NAMES:
        raise ModelError(f"there is no oracle {name!r}. Choose from {', '.join(NAMES)}.")
    return Oracle(name, _MAKERS[name](source))


def _evaluator(source: Path | onnx.ModelProto) -> Runner:
    model = load_model(source)

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            return reference.evaluate(model, inputs)
        except ModelError as error:
            raise InputError(f"the evaluator refuses the inputs: {error}") from error

    return run


def _onnxruntime(source: Path | onnx.ModelProto) -> Runner:
    with peers.blaming("onnxruntime"):
        content = source if isinstance(source, Path) else source.SerializeToString()
        session = peers.onnxruntime_session(content, threads=1, optimized=False)
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        return dict(zip(names, session.run(names, dict(inputs)), strict=True))

    return _refusing("onnxruntime", run)


def _litert(source: Path | onnx.ModelProto) -> Runner:
    if not isinstance(source, Path):
        raise ModelError("litert gives only a model's outputs. Leave out --per-node or --against.")
    with peers.blaming("litert"):
        return _refusing("litert", peers.litert_runner(source, threads=1, optimized=False))


def _refusing(name: str, runner: Runner) -> Runner:
    """Once a runtime has loaded the model, what goes wrong is down to the inputs."""

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            with peers.blaming(name):
                return runner(inputs)
        except peers.PeerError as error:
            raise InputError(str(error)) from error

    return run


def _is_in_numpy(value: ir.Value) -> bool:
    return not value.dtype or value.dtype.numpy().isbuiltin == 1


_MAKERS = {"onnxruntime": _onnxruntime, "reference": _evaluator, "litert": _litert}
NAMES = tuple(_MAKERS)
