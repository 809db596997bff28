"""What compiled code is compared with: another runtime, PyTorch, or the evaluator."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx
import onnx_ir as ir

from tensorkiln.errors import InputError, ModelError
from tensorkiln.graph import reference
from tensorkiln.graph.traits import is_fixed_point
from tensorkiln.importers import load_model
from tensorkiln.tools import peers
from tensorkiln.tools.peers import Runner
from tensorkiln.tools.subject import Subject

# These run any ONNX graph, and so can give its inner tensors.
GRAPH_ORACLES = ("onnxruntime", "reference")
NAMES = (*GRAPH_ORACLES, "litert", "tflm", "pytorch")

# On processors without VNNI, ONNX Runtime's kernels for these saturate.
_INTEGER_PRODUCTS = frozenset(
    {"ConvInteger", "MatMulInteger", "MatMulIntegerToFloat", "DynamicQuantizeMatMul"}
    | {"QLinearConv", "QLinearMatMul", "QGemm", "QAttention", "DynamicQuantizeLSTM"}
)


@dataclass(frozen=True)
class Oracle:
    """`start` gives a runner for calls in a row, which raises InputError for unsuitable inputs.

    A runner is fed every state, and gives its next value. Those that are no graph oracles
    carry the model's own states themselves, from the first values that they know.
    """

    name: str
    start: Callable[[], Runner]

    @property
    def carries_states(self) -> bool:
        return self.name not in GRAPH_ORACLES

    @property
    def rounds_otherwise(self) -> bool:
        """Whether it only comes near a TensorFlow Lite file's fixed-point arithmetic."""
        return self.name in ("onnxruntime", "litert")


def choose_oracles(subject: Subject, wish: str | None) -> list[Oracle]:
    """The one that is asked for. Else one for the graph, and for a PyTorch model PyTorch too."""
    if wish is None:
        return [graph_oracle(subject), *([_pytorch(subject)] if subject.pytorch_model else [])]
    if wish not in NAMES:
        raise ModelError(f"there is no oracle {wish!r}", f"Choose from {', '.join(NAMES)}.")
    if wish == "tflm":
        return [_tflm(subject)]
    if wish == "litert" and (origin := subject.origin):
        return [
            _interpreter("litert", lambda: peers.entry_starter(origin, threads=1, optimized=False))
        ]
    if wish == "litert":
        return [litert_oracle(subject.path.read_bytes())]
    return [_pytorch(subject) if wish == "pytorch" else make_oracle(wish, subject.path)]


def graph_oracle(subject: Subject) -> Oracle:
    """ONNX Runtime wherever it can be trusted, and else the evaluator."""
    graph = subject.graph
    if is_fixed_point(graph):
        reason = "ONNX Runtime does not round as TensorFlow Lite Micro does"
    elif not peers.is_installed("onnxruntime"):
        reason = "ONNX Runtime is not installed"
    elif any(node.op_type in _INTEGER_PRODUCTS for node in graph.all_nodes()):
        reason = "ONNX Runtime's integer products can saturate"
    elif any(node.attributes.get_int("sliding_window_cache") for node in graph.all_nodes()):
        reason = "ONNX Runtime leaves the spare rows of a windowed cache uninitialised"
    elif any(map(_has_raw_shares, graph.all_nodes())):
        reason = "ONNX Runtime's QMoE always normalizes its routing weights"
    elif not all(is_in_numpy(value) for value in (*graph.inputs, *graph.outputs)):
        reason = "ONNX Runtime cannot exchange these element types with NumPy"
    else:
        try:
            return make_oracle("onnxruntime", subject.path)
        except peers.PeerError as error:
            reason = error.cause
    subject.observer.note(f"{reason}; comparing with the evaluator")
    return make_oracle("reference", subject.path)


def _has_raw_shares(node: ir.Node) -> bool:
    return node.op_type == "QMoE" and not node.attributes.get_int("normalize_routing_weights")


def make_oracle(name: str, source: Path | onnx.ModelProto) -> Oracle:
    """One of `GRAPH_ORACLES`."""
    runner = {"onnxruntime": _onnxruntime, "reference": _evaluator}[name](source)
    return Oracle(name, lambda: runner)


def litert_oracle(content: bytes, ports: peers.LitePorts | None = None) -> Oracle:
    return _interpreter(
        "litert", lambda: peers.litert_starter(content, threads=1, optimized=False, ports=ports)
    )


def _tflm(subject: Subject) -> Oracle:
    source, signature = (
        (subject.origin.source, subject.origin.signature)
        if subject.origin
        else (subject.path, None)
    )
    if signature is not None or not isinstance(source, Path):
        raise peers.PeerError("tflm cannot run the model: it knows no signatures")
    return _interpreter("tflm", lambda: peers.tflm_starter(source.read_bytes()))


def _interpreter(name: str, starter: Callable[[], Callable[[], Runner]]) -> Oracle:
    with peers.blaming(name):
        start = starter()
        start()
    return Oracle(name, lambda: _refusing(name, start()))


def _pytorch(subject: Subject) -> Oracle:
    if subject.pytorch_model is None:
        raise peers.PeerError("pytorch cannot run the model: it takes only modules and .pt2 files")
    with peers.blaming("pytorch"):
        from tensorkiln.tools.verify.eager import Eager

        eager = Eager(subject.graph, subject.own_states, *subject.pytorch_model)

    def start() -> Runner:
        with peers.blaming("pytorch"):
            return _refusing("pytorch", eager.start())

    return Oracle("pytorch", start)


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


def _refusing(name: str, runner: Runner) -> Runner:
    """A runtime that has loaded the model can fail only because of the inputs."""

    def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
        try:
            with peers.blaming(name):
                return runner(inputs)
        except peers.PeerError as error:
            raise InputError(str(error)) from error

    return run


def is_in_numpy(value: ir.Value) -> bool:
    return not value.dtype or value.dtype.numpy().isbuiltin == 1
