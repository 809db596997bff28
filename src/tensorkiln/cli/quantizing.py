"""The command `quantize`."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.data_options import DataOptions
from tensorkiln.cli.options import (
    AsJson,
    Build,
    Consts,
    Dims,
    MaxSize,
    ModelFile,
    Plugins,
    Shapes,
    listed,
    valued,
    with_build_options,
)

if TYPE_CHECKING:
    from tensorkiln.tools.quantize.report import LayerReport, Report


@with_build_options
def quantize(
    model: ModelFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="OUT.onnx", help="The model to write.")
    ],
    reading: DataOptions,
    data: Annotated[
        Path | None,
        valued(
            "--data", "DATA", "Typical inputs: NumPy, CSV, .bin, pictures or sounds; or a folder."
        ),
    ] = None,
    eval_data: Annotated[
        Path | None, valued("--eval-data", "DATA", "Score on these inputs, and not on --data.")
    ] = None,
    labels: Annotated[
        str | None,
        valued("--labels", "LABELS", "A file of classes, their array or column, or `folders`."),
    ] = None,
    classes: Annotated[
        list[str] | None, valued("--classes", "NAME,...", "Labels' names, in the scores' order.")
    ] = None,
    weights: Annotated[str, valued("--weights", "TYPE", "int8 or int4.")] = "int8",
    activations: Annotated[
        str,
        valued("--activations", "TYPE", "int8, uint8, int16, dynamic, or float for weights alone."),
    ] = "int8",
    embeddings: Annotated[
        str | None, valued("--embeddings", "TYPE", "int8 or int4, for tables and tied classifiers.")
    ] = None,
    granularity: Annotated[
        str | None, valued("--granularity", "KIND", "A scale for each channel, tensor or block.")
    ] = None,
    block_size: Annotated[
        int | None, valued("--block-size", "N", "The weights in a block; 32 if not given.")
    ] = None,
    asymmetric_weights: Annotated[
        bool, typer.Option("--asymmetric-weights", help="Give weights zero points.")
    ] = False,
    full_range: Annotated[
        bool, typer.Option("--full-range", help="Finer int8 weights, which are slower on AVX2.")
    ] = False,
    symmetric_activations: Annotated[
        bool, typer.Option("--symmetric-activations", help="Centre activations' ranges on 0.")
    ] = False,
    calibration: Annotated[
        str, valued("--calibration", "METHOD", "auto, mse, minmax, percentile or entropy.")
    ] = "auto",
    percentile: Annotated[
        float, valued("--percentile", "P", "What --calibration percentile keeps at each end.")
    ] = 99.99,
    rounding: Annotated[
        str | None,
        valued("--rounding", "METHOD", "nearest, or gptq: the default for int4 and per tensor."),
    ] = None,
    equalize: Annotated[
        bool | None,
        typer.Option(help="Cross-layer equalization. On by default for per-tensor weights."),
    ] = None,
    correct_bias: Annotated[
        bool, typer.Option(help="Correct each bias for the mean error of the rounded weights.")
    ] = True,
    integer_inputs: Annotated[
        bool, typer.Option("--integer-inputs", help="The caller passes integers, not floats.")
    ] = False,
    integer_outputs: Annotated[
        bool, typer.Option("--integer-outputs", help="The caller receives integers, not floats.")
    ] = False,
    keep_float: Annotated[
        list[str] | None,
        valued("--keep-float", "NAME,...", "Leave out these nodes or operators; * is a wildcard."),
    ] = None,
    analyze: Annotated[
        bool, typer.Option("--analyze", help="Rank the layers by the error that each causes.")
    ] = False,
    min_sqnr: Annotated[
        float | None, valued("--min-sqnr", "DB", "Raise layers until each output has this SQNR.")
    ] = None,
    max_drop: Annotated[
        float | None, valued("--max-drop", "POINTS", "Raise layers until top-1 loses no more.")
    ] = None,
    raise_to: Annotated[
        str, valued("--raise-to", "TYPE", "The most that a layer may get: int8, int16 or float.")
    ] = "float",
    encodings: Annotated[
        Path | None, valued("--encodings", "FILE", "Apply AIMET's encodings; do not calibrate.")
    ] = None,
    write_encodings: Annotated[
        Path | None, valued("--write-encodings", "FILE", "Also write AIMET's encodings.")
    ] = None,
    encodings_version: Annotated[
        str, valued("--encodings-version", "V", "The version to write: 0.6.1, 1.0.0 or 2.0.0.")
    ] = "2.0.0",
    write_float: Annotated[
        Path | None, valued("--write-float", "FILE.onnx", "Also write the model they describe.")
    ] = None,
    dims: Dims = None,
    shapes: Shapes = None,
    consts: Consts = None,
    max_size: MaxSize = None,
    plugins: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Quantize a float model, and report the loss of accuracy. The result is ONNX."""
    from tensorkiln import rewrite
    from tensorkiln.importers import load_model
    from tensorkiln.tools.quantize import pipeline, saving
    from tensorkiln.tools.quantize.settings import Settings

    settings = Settings(
        weights=weights,
        activations=activations,
        embeddings=embeddings,
        granularity=granularity,
        block_size=block_size,
        symmetric_weights=not asymmetric_weights,
        full_range=full_range,
        symmetric_activations=symmetric_activations,
        calibration=calibration,
        percentile=percentile,
        rounding=rounding,
        equalize=equalize,
        correct_bias=correct_bias,
        integer_inputs=integer_inputs,
        integer_outputs=integer_outputs,
        keep_float=listed(keep_float),
        min_sqnr=min_sqnr,
        max_drop=max_drop,
        raise_to=raise_to,
        analyze=analyze,
    )
    build = Build(dims=dims, shapes=shapes, consts=consts, max_size=max_size, plugins=plugins)
    options, graph = build.options(model), load_model(model)
    companions = saving.Companions(write_encodings, encodings_version, write_float)
    companions.check(settings, model, [data, eval_data, labels, encodings, *build.files], output)
    job = pipeline.Job(
        settings,
        data,
        eval_data,
        labels,
        encodings,
        options.bindings,
        options.patterns,
        measure=True,
        conversion=reading.conversion(classes),
    )
    with terminal.observing() as observer:
        result = pipeline.quantize(graph, job, observer)
        if result.report.meets_floor:
            rewrite.save(result.model, output)
            companions.save(result, observer.note)
    if as_json:
        terminal.print_json(result.report.as_json())
    else:
        _print_report(result.report, analyze, held_out=eval_data is not None)
    if not result.report.meets_floor:
        terminal.say("error", f"{pipeline.UNMET} Nothing was written.")
        raise typer.Exit(terminal.Status.FAILED)


def _print_report(report: "Report", analyze: bool, held_out: bool) -> None:
    if shown := [layer for layer in report.layers if analyze or layer.raised]:
        _print_layers(shown)
    kinds = Counter(
        f"{x.weights} weights, {x.activations} inputs" if x.activations else f"{x.weights} table"
        for x in report.layers
        if x.weights
    )
    facts = [(terminal.counted(count, "layer"), kind) for kind, count in kinds.most_common()]
    facts += [("weights", f"{report.weight_bytes_before:,} -> {report.weight_bytes_after:,} bytes")]
    if report.calibration:
        facts += [("ranges", f"by {report.calibration}, on {report.calibration_samples:,} samples")]
    for port in report.integer_ports:
        facts += [(port.name, f"{port.dtype}, scale {port.scale:.9g}, zero at {port.zero_point}")]
    quality = report.quality
    if quality and quality.accuracy_before is not None:
        before, after = map(_percent, (quality.accuracy_before, quality.accuracy_after))
        facts += [("accuracy", f"{before} -> {after}")]
    width = max(len(label) for label, _ in facts)
    for label, text in facts:
        print(terminal.printable(f"{label:{width}}  {text}"))
    print()
    if quality is None:
        print("Add --data to measure the loss of accuracy.")
        return
    rows = [(x.name, _decibels(x.sqnr_db), _percent(x.top1_agreement)) for x in quality.outputs]
    terminal.print_table(("output", ">SQNR", ">top-1 agreement"), rows)
    which = "samples" if held_out or not report.calibration_samples else "calibration samples"
    print(f"\nMeasured with {report.measured_with} on {quality.samples:,} {which}.")


def _print_layers(layers: "list[LayerReport]") -> None:
    """Most sensitive layers first. The name is the last column, since it can be very long."""
    ranked = sorted(layers, key=lambda x: (x.sensitivity_db is None, x.sensitivity_db))
    rows = [
        (_decibels(x.sensitivity_db), x.op_type, x.weights, x.activations, x.raised * "yes", x.name)
        for x in ranked
    ]
    terminal.print_table((">SQNR alone", "operator", "weights", "inputs", "raised", "layer"), rows)
    print()


def _percent(value: float | None) -> str | None:
    return None if value is None else f"{value:.2f} %"


def _decibels(value: float | None) -> str | None:
    return None if value is None else f"{value:.1f} dB"
