"""The whole way from a float graph to a quantized one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tensorkiln import rewrite
from tensorkiln.compiler import Observer
from tensorkiln.errors import InputError, ModelError
from tensorkiln.lower import Bindings
from tensorkiln.quantization import aimet, preparation, qdq, search
from tensorkiln.quantization.equalization import equalize
from tensorkiln.quantization.graphs import name_of
from tensorkiln.quantization.layers import layers_of
from tensorkiln.quantization.placement import Placement
from tensorkiln.quantization.planning import Planner, Precisions, complete
from tensorkiln.quantization.quality import Judge, read_labels
from tensorkiln.quantization.reading import Data
from tensorkiln.quantization.report import LayerReport, Port, Report, weight_bytes
from tensorkiln.quantization.running import Runner
from tensorkiln.quantization.samples import Samples
from tensorkiln.quantization.settings import Settings

UNMET = (
    "no mixture of precisions meets the floor and leaves a layer quantized. Lower the floor, or "
    "allow more with --raise-to."
)


@dataclass(frozen=True)
class Job:
    settings: Settings = field(default_factory=Settings)
    data: Data | None = None
    # What the result is scored on, if that is not `data`. The labels belong to it.
    eval_data: Data | None = None
    labels: Any = None
    # An AIMET file to apply, in place of calibrating.
    encodings: Path | None = None
    bindings: Bindings = field(default_factory=Bindings)
    patterns: Iterable[rewrite.Pattern] | None = None
    # Whether to score the result even if no floor and no analysis need it.
    measure: bool = False


@dataclass(frozen=True)
class Result:
    model: ir.Model
    report: Report
    prepared: ir.Model
    plan: qdq.Plan

    @property
    def float_model(self) -> ir.Model:
        """What the plan's encodings describe: folded, with rounded weights and corrected biases."""
        return qdq.with_constants(self.prepared, self.plan)


def quantize(model: ir.Model, job: Job, observer: Observer) -> Result:
    """`model` is changed on the way."""
    settings, runner = job.settings, Runner(observer, job.bindings.max_size)
    _check(job)
    preparation.bind(model, job.bindings)
    preparation.require_float(model)
    report = Report(weight_bytes(model))

    observer.progress("Reading the data")
    samples, scored = (
        None if data is None else Samples(data, model.graph, observer.note)
        for data in (job.data, job.eval_data)
    )
    scored = scored or samples
    labels = None if job.labels is None else read_labels(job.labels, observer.note)

    observer.progress("Preparing the graph")
    if job.encodings is None:
        placement, precisions = _prepare(model, job)
    else:
        # The file knows tensors by name, so none may be rewritten.
        preparation.raise_opset(model)

    judge = None
    if scored is not None and (job.measure or settings.has_floor or settings.analyze):
        judge = Judge(runner.compiled(model, scored), scored, labels)
    if job.encodings is None:
        planner = Planner(model, placement, settings)
        if samples is not None:
            planner.calibrate(precisions, samples, runner)
            report.calibration_samples = len(samples)
        plan = _choose(planner, precisions, judge, runner, settings, report)
    else:
        plan = complete(model.graph, aimet.read(job.encodings, model.graph, observer.note))
        report.layers = [LayerReport.of(layer.node, plan) for layer in layers_of(model.graph)]

    if judge is not None:
        if report.quality is None:
            run = runner.compiled(qdq.quantized(model, plan), judge.samples)
            observer.progress(f"Scoring on {len(judge.samples)} samples")
            report.quality = judge.assess(run)
        report.measured_with = "the evaluator" if runner.fell_back else "compiled C"
    report.integer_ports = _integer_ports(model, plan, settings)
    result = qdq.quantized(model, plan, settings.integer_inputs, settings.integer_outputs)
    report.weight_bytes_after = weight_bytes(result)
    return Result(result, report, model, plan)


def _check(job: Job) -> None:
    settings = job.settings
    searches = settings.has_floor or settings.analyze
    if job.encodings is not None and (searches or settings.keep_float):
        raise ModelError(
            "--encodings fixes every layer's precision, so it excludes --min-sqnr, --max-drop, "
            "--analyze and --keep-float"
        )
    if job.data is not None:
        return
    if job.encodings is None and (settings.activations != "float" or settings.rounding == "gptq"):
        raise InputError(
            "integer activations and --rounding gptq need sample inputs. Add --data DATA.npz, or "
            "quantize the weights alone with --activations float."
        )
    if job.eval_data is None and (searches or job.labels is not None):
        raise InputError("labels, floors and --analyze need samples to score. Add --data DATA.npz.")


def _prepare(model: ir.Model, job: Job) -> tuple[Placement, Precisions]:
    """Rewrite the model, and say which of its groups are to be quantized."""
    settings, precision = job.settings, job.settings.precision
    selection = preparation.Selection(model.graph, settings.keep_float)
    preparation.simplify(model, job.patterns)
    if precision.activations:
        preparation.convolve_batch_norms(model)
    preparation.regularize(model, add_biases=settings.correct_bias and job.data is not None)
    if settings.equalizes:
        equalize(model.graph)
    placement = Placement(model, settings.integer_inputs, settings.integer_outputs)
    kept = selection.nodes_in(model.graph)
    precisions = {
        group: precision
        for group in placement.computing
        if (group.layer or precision.activations) and kept.isdisjoint(group.nodes)
    }
    if not precisions:
        raise ModelError(
            "there is nothing to quantize: outside branches, loops and --keep-float, the model has "
            "no Conv, ConvTranspose, Gemm, MatMul or Gather with constant float32 weights"
        )
    return placement, precisions


def _choose(
    planner: Planner,
    asked: Precisions,
    judge: Judge | None,
    runner: Runner,
    settings: Settings,
    report: Report,
) -> qdq.Plan:
    """The plan that meets the floor, if there is one. The report gains a row for each layer."""
    chosen, ranking = asked, {}
    if judge is not None:
        trials = search.Trials(planner, judge, runner)
        if settings.has_floor:
            report.quality = trials.compiled(asked)
            report.meets_floor = search.meets(report.quality, settings)
        if settings.analyze or not report.meets_floor:
            ranking = search.sensitivities(trials, asked)
        if not report.meets_floor:
            chosen, report.quality = search.raise_to_floor(trials, asked, list(ranking), settings)
            is_quantized = any(precision.weights for precision in chosen.values())
            report.meets_floor = is_quantized and search.meets(report.quality, settings)
    plan = planner.plan(chosen)
    report.layers = [
        dataclasses.replace(
            LayerReport.of(group.nodes[0], plan),
            raised=chosen.get(group) != asked.get(group),
            sensitivity_db=ranking.get(group),
        )
        for group in planner.placement.computing
        if group.layer or settings.precision.activations
    ]
    return plan


def _integer_ports(model: ir.Model, plan: qdq.Plan, settings: Settings) -> list[Port]:
    values = [*model.graph.inputs] if settings.integer_inputs else []
    values += [*model.graph.outputs] if settings.integer_outputs else []
    ports = []
    for value in values:
        if encoding := plan.encodings.get(name := name_of(value)):
            ports.append(
                Port(name, encoding.dtype.name, encoding.scale.item(), encoding.zero_point.item())
            )
        elif value.dtype == ir.DataType.FLOAT:
            raise ModelError(
                f"{name!r} has no encoding, so it cannot be an integer input or output"
            )
    return ports
