"""Compiling a model in order to describe it. One that is refused is described as far as it goes."""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tensorkiln import rewrite
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.manifest import DimInfo, PortInfo
from tensorkiln.compiler import Plan, compile_graph
from tensorkiln.errors import Error, ModelError, UnsupportedError
from tensorkiln.lower.missing import RefusedNodesError
from tensorkiln.rewrite import catalogue
from tensorkiln.tools.budgets import has_budget
from tensorkiln.tools.costs import Costs
from tensorkiln.tools.inspect import remedies
from tensorkiln.tools.inspect.kernels import Buffer, Kernel, buffers_of, kernels_of
from tensorkiln.tools.inspect.nodes import Node, name_apart, nodes_of
from tensorkiln.tools.inspect.source import Argument, Source
from tensorkiln.tools.quantize.layer_noise import LayerNoise
from tensorkiln.tools.subject import Subject


@dataclass(frozen=True)
class Fired:
    name: str
    summary: str
    # The node that each rewrite replaced.
    at: list[str]


@dataclass
class Inspection:
    source: Source
    target: str
    threads: int
    inputs: list[Argument]
    outputs: list[Argument]
    states: list[Argument] = field(default_factory=list)
    dims: list[DimInfo] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    patterns: list[Fired] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)

    # If it does not compile:
    error: Error | None = None
    unsupported: list[remedies.Unsupported] = field(default_factory=list)

    # If it does:
    costs: Costs | None = None
    over_budget: list[str] = field(default_factory=list)
    kernels: list[Kernel] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    arena_in_use: list[int] = field(default_factory=list)
    # In a quantized model, the nodes that still compute in floating point.
    float_nodes: list[str] = field(default_factory=list)
    # The C of each function.
    code: dict[str, str] = field(default_factory=dict)
    # The field of each kernel that best says what it costs: this, "seconds" or "instructions".
    measure: str = "operations"
    peak_gflops: float | None = None
    quantization: list[LayerNoise] = field(default_factory=list)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    @property
    def has_other_fault(self) -> bool:
        """Whether `error` says more than `unsupported` does."""
        return self.error is not None and not isinstance(self.error, RefusedNodesError)

    def as_json(self) -> dict[str, Any]:
        plain = dataclasses.replace(self, error=None, nodes=[], code={})
        document = dataclasses.asdict(plain)
        for key in ("error", "nodes", "code"):
            del document[key]
        costs = document.pop("costs") or dict.fromkeys(x.name for x in dataclasses.fields(Costs))
        if self.error is not None:
            document["error"] = self.error.as_json()
        return {"compiles": self.error is None, **costs, **document}


def inspect(subject: Subject) -> Inspection:
    subject.observer.progress("Reading the model")
    model, machine = subject.load(), subject.options.machine
    name_apart(model)
    found = Inspection(
        source=Source.of(subject.path, model),
        target=machine.target.name,
        threads=machine.threads,
        inputs=list(map(Argument.declared, model.graph.inputs)),
        outputs=list(map(Argument.declared, model.graph.outputs)),
    )
    refused: Mapping[ir.Node, Error | None] = {}
    try:
        _compile(model, subject, found)
    except (ModelError, UnsupportedError) as error:
        refused = remedies.refused_nodes(model, error)
        found.error, found.unsupported = error, remedies.explain(refused, model.opset_imports)
    found.nodes = nodes_of(model, refused)
    return found


def _compile(model: ir.Model, subject: Subject, found: Inspection) -> None:
    """The cache keeps only the C, so this goes past it."""
    plans: list[Plan] = []

    def note(message: str) -> None:
        found.note(message)
        subject.observer.note(message)

    def rewritten(report: rewrite.Report) -> None:
        found.patterns = _fired(report, subject.options.patterns or rewrite.BUILT_IN)

    observer = dataclasses.replace(
        subject.observer, note=note, rewritten=rewritten, planned=plans.append
    )
    options = subject.options
    # A refusal comes again below, with the nodes of this copy of the graph.
    with contextlib.suppress(ModelError, UnsupportedError):
        options = subject.final_options
    with tempfile.TemporaryDirectory() as folder:
        manifest = compile_graph(model, options, Path(folder), observer)
    observer.progress("Describing the kernels")
    _describe(found, manifest, plans[-1])
    found.over_budget = subject.fit.excesses if has_budget(options) else []


def _describe(found: Inspection, manifest: Manifest, plan: Plan) -> None:
    found.inputs, found.outputs, found.states = (
        list(map(_argument, ports))
        for ports in (manifest.inputs, manifest.outputs, manifest.states)
    )
    found.dims, found.costs = manifest.dims, Costs.of(manifest)
    found.kernels, found.buffers = kernels_of(plan, manifest), buffers_of(plan)
    found.arena_in_use = plan.arena.in_use
    found.float_nodes = manifest.float_nodes
    functions = {call.function.name: call.function for call in plan.calls}
    found.code = {name: function.definition for name, function in functions.items()}


def _argument(port: PortInfo) -> Argument:
    return Argument(
        port.name, port.dtype, port.shape, port.container.kind if port.container else ""
    )


def _fired(report: rewrite.Report, patterns: Sequence[rewrite.Pattern]) -> list[Fired]:
    summaries = {entry["name"]: entry["summary"] for entry in catalogue.entries(patterns)}
    places = defaultdict(list)
    for step in report.steps:
        places[step.name].append(step.node)
    return [Fired(x, summaries.get(x, ""), places[x]) for x, _ in report.counts.most_common()]
