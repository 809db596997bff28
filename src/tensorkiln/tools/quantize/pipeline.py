"""The quantizer's steps, from a float graph to a quantized one."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import onnx_ir as ir

from tensorkiln import rewrite
from tensorkiln.errors import InputError, ModelError, UnsupportedError
from tensorkiln.lower import Bindings
from tensorkiln.options import Observer
from tensorkiln.tools.data.conversion import Conversion
from tensorkiln.tools.data.labels import read_labels
from tensorkiln.tools.data.reading import Data
from tensorkiln.tools.quantize import aimet, preparation, probing, qdq, search
from tensorkiln.tools.quantize.graphs import callers_ports, name_of, samples_for
from tensorkiln.tools.quantize.layers import layers_of
from tensorkiln.tools.quantize.placement import Group, Placement
from tensorkiln.tools.quantize.planning import Planner, Precisions, complete
from tensorkiln.tools.quantize.quality import Judge
from tensorkiln.tools.quantize.report import LayerReport, Port, Report
from tensorkiln.tools.quantize.running import Runner
from tensorkiln.tools.quantize.settings import Settings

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
    conversion: Conversion = field(default_factory=Conversion)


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
    _check(job)
    preparation.bind(model, job.bindings)
    preparation.require_float(model)
    work, settings = _Work(model, job, observer), job.settings
    plan = work.calibrated() if job.encodings is None else work.imported(job.encodings)
    work.score(plan)
    result = qdq.quantized(model, plan, settings.integer_inputs, settings.integer_outputs)
    work.report.integer_ports = _integer_ports(model, plan, settings)
    work.report.weight_bytes_after = rewrite.stored_bytes(result)
    return Result(result, work.report, model, plan)


class _Work:
    """The steps from the data to a plan, each of which adds to the report."""

    def __init__(self, model: ir.Model, job: Job, observer: Observer) -> None:
        self._model, self._job, self._settings = model, job, job.settings
        self._observer, self._runner = observer, Runner(observer, job.bindings.max_size)
        self.report = Report(weight_bytes_before=rewrite.stored_bytes(model))
        observer.progress("Reading the data")
        named = job.labels if isinstance(job.labels, str) else None
        self._samples, held_out = (
            None if data is None else samples_for(model, data, observer.note, job.conversion, named)
            for data in (job.data, job.eval_data)
        )
        self._scored = held_out or self._samples
        self._labels = None
        if job.labels is not None and self._scored is not None:
            within = self._scored.labels
            self._labels = read_labels(job.labels, within, job.conversion.classes, observer.note)
        self._judge: Judge | None = None

    def imported(self, encodings: Path) -> qdq.Plan:
        graph = self._model.graph
        preparation.raise_opset(self._model)
        plan = complete(graph, aimet.read(encodings, graph, self._observer.note))
        self.report.layers = [LayerReport.of(layer.node, plan) for layer in layers_of(graph)]
        self._judge = self._make_judge()
        return plan

    def calibrated(self) -> qdq.Plan:
        placement, asked = self._prepare()
        planner = Planner(self._model, placement, self._settings)
        self._judge = self._make_judge()
        if self._samples is not None:
            self._observer.progress(f"Calibrating on {len(self._samples)} samples")
            planner.calibrate(asked, self._samples, self._runner)
            self.report.calibration_samples = len(self._samples)
            if self._settings.precision.activations:
                if self._settings.calibration == "auto":
                    search.choose_calibration(planner, asked, self._samples)
                self.report.calibration = planner.method
        elif "int4" in (self._settings.weights, self._settings.embeddings):
            self._probe(planner, asked)
        chosen, ranking = self._search(planner, asked)
        plan = planner.plan(chosen)
        self.report.layers = [
            dataclasses.replace(
                LayerReport.of(group.nodes[0], plan),
                raised=chosen.get(group) != asked.get(group),
                sensitivity_db=ranking.get(group),
            )
            for group in placement.computing
            if group.layer or self._settings.precision.activations
        ]
        return plan

    def score(self, plan: qdq.Plan) -> None:
        if (judge := self._judge) is None or self._scored is None:
            return
        if self.report.quality is None:
            self._observer.progress(f"Scoring on {len(self._scored)} samples")
            run = self._runner.compiled(qdq.quantized(self._model, plan), self._scored)
            self.report.quality = judge.assess(run)
        self.report.measured_with = "the evaluator" if self._runner.fell_back else "compiled C"

    def _make_judge(self) -> Judge | None:
        """This comes early, so that labels which do not fit are refused before the long work."""
        is_wanted = self._job.measure or self._settings.has_floor or self._settings.analyze
        if self._scored is None or not is_wanted:
            return None
        self._observer.progress("Running the float model")
        return Judge(self._runner.compiled(self._model, self._scored), self._scored, self._labels)

    def _prepare(self) -> tuple[Placement, Precisions]:
        """Rewrite the model, and say which of its groups are to be quantized."""
        self._observer.progress("Preparing the graph")
        model, settings, precision = self._model, self._settings, self._settings.precision
        selection = preparation.Selection(model.graph, settings.keep_float)
        add_biases = settings.correct_bias and self._samples is not None
        placement = preparation.prepare(model, settings, self._job.patterns, add_biases)
        kept = selection.nodes_in(model.graph)
        tied = placement.ties.values()
        precisions = {
            group: settings.table_precision if group.is_table or group in tied else precision
            for group in placement.computing
            if (group.layer or precision.activations) and kept.isdisjoint(group.nodes)
        }
        if not precisions:
            raise ModelError(
                "there is nothing to quantize: outside branches, loops and --keep-float, the model "
                "has no Conv, ConvTranspose, Gemm, MatMul or Gather with constant float32 weights"
            )
        if left := preparation.unreached_weights(model.graph):
            counts = ", ".join(f"{count} {kind}" for kind, count in left.items())
            self._observer.note(f"these nodes keep float weights: {counts}")
        return placement, precisions

    def _probe(self, planner: Planner, asked: Precisions) -> None:
        if (inputs := probing.random_tokens(self._model)) is not None:
            self._observer.progress("Running random tokens")
            try:
                planner.probe(asked, inputs)
            except (InputError, ModelError, UnsupportedError) as error:
                self._observer.note(f"--data would help, as random tokens do not run: {error}")

    def _search(self, planner: Planner, asked: Precisions) -> tuple[Precisions, dict[Group, float]]:
        """The precisions that meet the floor, if there is one, and the ranking, if one was made."""
        if self._judge is None or self._scored is None:
            return asked, {}
        settings, report = self._settings, self.report
        trials = search.Trials(planner, self._judge, self._runner, self._scored)
        chosen, ranking = asked, {}
        if settings.has_floor:
            report.quality = trials.compiled(asked)
            report.meets_floor = search.meets(report.quality, settings)
        if settings.analyze or not report.meets_floor:
            ranking = search.sensitivities(trials, asked)
        if not report.meets_floor:
            chosen, report.quality = search.raise_to_floor(trials, asked, list(ranking), settings)
            is_quantized = any(precision.weights for precision in chosen.values())
            report.meets_floor = is_quantized and search.meets(report.quality, settings)
        return chosen, ranking


def _check(job: Job) -> None:
    settings = job.settings
    searches = settings.has_floor or settings.analyze
    if job.encodings is not None and (searches or settings.keep_float or settings.is_dynamic):
        raise ModelError(
            "--encodings fixes every layer's precision, so it excludes --min-sqnr, --max-drop, "
            "--analyze, --keep-float and --activations dynamic"
        )
    if job.data is not None:
        return
    if job.encodings is None and (settings.precision.activations or settings.rounding == "gptq"):
        raise InputError(
            "integer activations and --rounding gptq need sample inputs",
            "Add --data DATA.npz. --activations float and --activations dynamic need none.",
        )
    if job.eval_data is None and (searches or job.labels is not None):
        raise InputError(
            "labels, floors and --analyze need samples to score", "Add --data DATA.npz."
        )


def _integer_ports(model: ir.Model, plan: qdq.Plan, settings: Settings) -> list[Port]:
    inputs, outputs = callers_ports(model)
    values = inputs if settings.integer_inputs else []
    values += outputs if settings.integer_outputs else []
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
