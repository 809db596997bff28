"""The public functions."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from tensorkiln import builds, reference, rewrite, targets
from tensorkiln.compiler import Observer, Options
from tensorkiln.emit import Manifest
from tensorkiln.errors import ModelError
from tensorkiln.frontends import ModelSource, load_model
from tensorkiln.lower.bindings import Bindings, Extent
from tensorkiln.runtime import Model
from tensorkiln.schedules import Machine


def compile(
    model: ModelSource,
    *,
    dims: Mapping[str, Extent] | None = None,
    shapes: Mapping[str, Sequence[Extent]] | None = None,
    consts: Mapping[str, Any] | None = None,
    max_size: int | None = None,
    target: str = "native",
    threads: int = 1,
    exact: bool = False,
    name: str | None = None,
    weights: str | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Model:
    """Compile a model to C. The result can be called, and saved as a folder.

    `dims` fixes named dimensions or gives them ranges, `shapes` does so for whole inputs, and
    `consts` turns inputs into constants. `dump` names a folder for the text of every stage.
    """
    options = Options(
        name=builds.model_name(model, name),
        machine=Machine(targets.resolve(target), threads, exact),
        bindings=Bindings(dims or {}, shapes or {}, consts or {}, max_size=max_size),
        weights=weights,
    )
    observer = Observer(note=builds.log.info, dump=None if dump is None else Path(dump))
    return builds.generate(model, options, observer)


def load(folder: str | os.PathLike[str]) -> Model:
    """Open what `Model.save` or `tensorkiln compile` wrote: the folder, or its .json file."""
    path = Path(folder).absolute()
    if not path.exists():
        raise ModelError(f"{folder} does not exist. Check the path.")
    if path.is_file():
        return Model(path.parent, Manifest.read(path))
    return Model(path, Manifest.find(path))


def evaluate(
    model: ModelSource, inputs: Mapping[str, Any], keep: Sequence[str] = ()
) -> dict[str, Any]:
    """Run a model with NumPy alone. `keep` names inner values to return after the outputs."""
    return reference.evaluate(load_model(model), inputs, keep)


def optimize(
    model: ModelSource,
    patterns: Iterable[rewrite.Pattern] | None = None,
    opset: int | None = None,
) -> onnx.ModelProto:
    """Rewrite a graph by patterns: the built-in ones, unless others are given."""
    graph = load_model(model)
    rewrite.rewrite(graph, patterns, opset)
    return rewrite.to_proto(graph)
