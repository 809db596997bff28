"""`tk.quantize`."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from tensorkiln import rewrite
from tensorkiln.errors import BudgetError, ModelError
from tensorkiln.importers import ModelSource, load_model
from tensorkiln.lower.bindings import Bindings, Extent
from tensorkiln.options import Observer, log
from tensorkiln.tools.data.conversion import Conversion
from tensorkiln.tools.data.reading import Data
from tensorkiln.tools.quantize import pipeline
from tensorkiln.tools.quantize.saving import Companions
from tensorkiln.tools.quantize.settings import Settings


def quantize(
    model: ModelSource,
    batches: Data | None = None,
    weights: str = "int8",
    activations: str = "int8",
    *,
    embeddings: str | None = None,
    granularity: str | None = None,
    block_size: int | None = None,
    symmetric_weights: bool = True,
    full_range: bool = False,
    symmetric_activations: bool = False,
    calibration: str = "auto",
    percentile: float = 99.99,
    rounding: str | None = None,
    equalize: bool | None = None,
    correct_bias: bool = True,
    integer_inputs: bool = False,
    integer_outputs: bool = False,
    keep_float: Sequence[str] = (),
    eval_data: Data | None = None,
    labels: Any = None,
    analyze: bool = False,
    min_sqnr: float | None = None,
    max_drop: float | None = None,
    raise_to: str = "float",
    report: Callable[[dict[str, Any]], object] | None = None,
    encodings: str | os.PathLike[str] | None = None,
    write_encodings: str | os.PathLike[str] | None = None,
    encodings_version: str = "2.0.0",
    write_float: str | os.PathLike[str] | None = None,
    scale: float | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    layout: str | None = None,
    bgr: bool = False,
    resize: str | None = None,
    sample_rate: int | None = None,
    raw_type: str | None = None,
    decimal: str | None = None,
    ignore_columns: Sequence[str] = (),
    classes: Sequence[str] = (),
    dims: Mapping[str, Extent] | None = None,
    shapes: Mapping[str, Sequence[Extent]] | None = None,
    consts: Mapping[str, Any] | None = None,
    max_size: int | None = None,
    patterns: Iterable[rewrite.Pattern] = (),
) -> onnx.ModelProto:
    """Quantize a float model into ONNX that other runtimes run too.

    `batches` holds typical inputs: an iterable of dicts by input name, which is gone through once,
    or arrays, or a path. With `activations` of "float" or "dynamic", none are needed.
    `report` is called with what the result costs, as `tensorkiln quantize --json` prints it.
    The other arguments are that command's options.
    """
    settings = Settings(
        weights=weights,
        activations=activations,
        embeddings=embeddings,
        granularity=granularity,
        block_size=block_size,
        symmetric_weights=symmetric_weights,
        full_range=full_range,
        symmetric_activations=symmetric_activations,
        calibration=calibration,
        percentile=percentile,
        rounding=rounding,
        equalize=equalize,
        correct_bias=correct_bias,
        integer_inputs=integer_inputs,
        integer_outputs=integer_outputs,
        keep_float=keep_float,
        min_sqnr=min_sqnr,
        max_drop=max_drop,
        raise_to=raise_to,
        analyze=analyze,
    )
    if report is not None and not callable(report):
        raise ModelError("report takes a function, such as print or a dict's update")
    graph = load_model(model)
    companions = Companions(_path(write_encodings), encodings_version, _path(write_float))
    companions.check(settings, model, [batches, eval_data, labels, encodings])
    job = pipeline.Job(
        settings,
        batches,
        eval_data,
        labels,
        _path(encodings),
        Bindings(dims or {}, shapes or {}, consts or {}, max_size=max_size),
        tuple(dict.fromkeys((*patterns, *rewrite.BUILT_IN))),
        measure=report is not None,
        conversion=Conversion(
            scale=scale,
            mean=mean,
            std=std,
            layout=layout,
            bgr=bgr,
            resize=resize,
            sample_rate=sample_rate,
            raw_type=raw_type,
            decimal=decimal,
            ignore_columns=ignore_columns,
            classes=classes,
        ),
    )
    result = pipeline.quantize(graph, job, Observer(note=log.info))
    if report is not None:
        report(result.report.as_json())
    if not result.report.meets_floor:
        raise BudgetError(pipeline.UNMET)
    companions.save(result, log.info)
    return rewrite.to_proto(result.model)


def _path(given: str | os.PathLike[str] | None) -> Path | None:
    return None if given is None else Path(given)
