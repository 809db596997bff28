"""Compiling and measuring a model in order to describe it, even if it is refused."""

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
from tensorkiln.compiler import compile_graph
from tensorkiln.errors import Error, ModelError, UnsupportedError
from tensorkiln.lower.missing import RefusedNodesError
from tensorkiln.options import Plan
from tensorkiln.rewrite import catalogue
from tensorkiln.runtime import Model
from tensorkiln.runtime.guest import Image
from tensorkiln.tools.bench import emulation
from tensorkiln.tools.bench.profile import profile, profiled
from tensorkiln.tools.costs import Costs
from tensorkiln.tools.data.conversion import Conversion
from tensorkiln.tools.inspect import remedies
from tensorkiln.tools.inspect.graphs import Argument, Node, Source, make_names_unique, nodes_of
from tensorkiln.tools.inspect.kernels import Buffer, Kernel, Rates, buffers_of, kernels_of
from tensorkiln.tools.inspect.layers import Layer, layers_of, title_of
from tensorkiln.tools.quantize.layer_noise import LayerNoise, layer_noise
from tensorkiln.tools.samples import sample_inputs
from tensorkiln.tools.subject import Subject

_PROFILE_SECONDS = 1.0


@dataclass(frozen=True)
class Fired:
    """A pattern that was applied."""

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
    layers: list[Layer] = field(default_factory=list)
    buffers: list[Buffer] = field(default_factory=list)
    arena_in_use: list[int] = field(default_factory=list)
    # In a quantized model, the nodes that still compute in floating point.
    float_nodes: list[str] = field(default_factory=list)
    # The C of each function.
    code: dict[str, str] = field(default_factory=dict)
    # The field that ranks the kernels: "operations", "seconds" or "instructions".
    measure: str = "operations"
    peak_gflops: float | None = None
    quantization: list[LayerNoise] = field(default_factory=list)

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    @property
    def has_other_fault(self) -> bool:
        """Whether something failed besides the nodes in `unsupported`."""
        return self.error is not None and not isinstance(self.error, RefusedNodesError)

    def as_json(self) -> dict[str, Any]:
        plain = dataclasses.replace(self, error=None, nodes=[], layers=[], code={})
        document = dataclasses.asdict(plain)
        for key in ("error", "nodes", "layers", "code"):
            del document[key]
        costs = document.pop("costs") or dict.fromkeys(x.name for x in dataclasses.fields(Costs))
        if self.error is not None:
            document["error"] = self.error.as_json()
        return {"compiles": self.error is None, **costs, **document}


def inspect(subject: Subject) -> Inspection:
    subject.observer.progress("Reading the model")
    model, machine = subject.load(), subject.options.machine
    make_names_unique(model)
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
    found.layers = layers_of(found.kernels, found.nodes)
    for layer in found.layers:
        for position in layer.kernels:
            kernel = found.kernels[position]
            title = title_of(position, kernel, layer)
            found.kernels[position] = dataclasses.replace(kernel, operators=title)
    return found


def _compile(model: ir.Model, subject: Subject, found: Inspection) -> None:
    """Bypass the cache, which keeps the C but not the plan."""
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
    # Any refusal is raised again below, where it refers to this copy's nodes.
    with contextlib.suppress(ModelError, UnsupportedError):
        options = subject.final_options
    with tempfile.TemporaryDirectory() as folder:
        manifest = compile_graph(model, options, Path(folder), observer)
    observer.progress("Describing the kernels")
    _describe(found, manifest, plans[-1])
    found.over_budget = subject.fit.excesses if options.goal.has_budget else []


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


def add_profile(found: Inspection, subject: Subject, inputs: Mapping[str, Any] | None) -> None:
    """Measure each kernel on these inputs, or else on seeded ones of the largest sizes."""
    model = profiled(subject)
    given = sample_inputs(model.manifest, subject.graph) if inputs is None else inputs
    if isinstance(model.code, Image):
        _emulate(found, model, model.code, given)
        if caveat := model.code.platform.caveat:
            found.note(caveat)
            subject.observer.note(caveat)
        return
    measured = profile(model, given, _PROFILE_SECONDS)
    found.measure, found.peak_gflops = "seconds", measured.peak_gflops
    for time in measured.kernels:
        rates = Rates(**{x.name: getattr(time, x.name) for x in dataclasses.fields(Rates)})
        kernel = found.kernels[time.position]
        found.kernels[time.position] = dataclasses.replace(
            kernel, seconds=time.seconds, rates=rates
        )


def add_quantization_error(
    found: Inspection,
    subject: Subject,
    original: Path,
    data: Path,
    conversion: Conversion | None = None,
) -> None:
    """Compare each quantized tensor with the float model's, on the samples in `data`."""
    found.quantization = layer_noise(original, subject.path, data, subject.observer, conversion)
    if not found.quantization:
        raise ModelError(
            f"{subject.path} and {original} share no tensor's name",
            "Give the float model that this one was quantized from.",
        )


def _emulate(found: Inspection, model: Model, image: Image, inputs: Mapping[str, Any]) -> None:
    counts = image.platform.counts_instructions
    found.measure = "instructions" if counts else "seconds"
    amounts = emulation.measure(model, inputs, _PROFILE_SECONDS).kernels
    found.kernels = [
        dataclasses.replace(kernel, instructions=amount or None)
        if counts
        else dataclasses.replace(kernel, seconds=amount / 1e9 or None)
        for kernel, amount in zip(found.kernels, amounts, strict=True)
    ]
