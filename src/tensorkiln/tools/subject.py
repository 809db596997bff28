"""Model files with the options that they are compiled under: what every analysis starts from."""

from __future__ import annotations

import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
import onnx_ir as ir

from tensorkiln import graph
from tensorkiln.compiler import compile_model
from tensorkiln.dtypes import Array
from tensorkiln.errors import ModelError
from tensorkiln.graph import reference
from tensorkiln.importers import load_model, pytorch, states
from tensorkiln.importers.entries import Origin, load_entries, origins
from tensorkiln.importers.onnx_file import external_files
from tensorkiln.lower.entries import divided, join
from tensorkiln.options import Observer, Options
from tensorkiln.rewrite.output import save
from tensorkiln.runtime import Model
from tensorkiln.tools import budgets, calls
from tensorkiln.tools.data.inputs import Signature


class Original(NamedTuple):
    """A PyTorch module with its example inputs, an exported program or a .pt2 file."""

    source: object
    args: object = None
    kwargs: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class Job:
    """All that goes into one build: a file, or one for each entry."""

    source: Path | Mapping[str, Path]
    options: Options
    observer: Observer = field(default_factory=Observer)

    @cached_property
    def fit(self) -> budgets.Fit:
        return budgets.fit(self.source, self.options, self.observer)

    @cached_property
    def compiled(self) -> Model:
        if self.options.goal.has_budget:
            return self.fit.required()
        return compile_model(self.source, self.options, self.observer)

    @property
    def files(self) -> list[Path]:
        """All that the models are read from."""
        paths = [self.source] if isinstance(self.source, Path) else self.source.values()
        return [file for path in paths for file in (path, *external_files(path))]

    @cached_property
    def signatures(self) -> dict[str, Signature]:
        """By entry."""
        models = load_entries(self.source).items()
        return {entry: Signature.of_model(model, self.options.bindings) for entry, model in models}

    def divide(self, inputs: Mapping[str, Any] | None) -> dict[str, dict[str, Any]]:
        """The arrays for each entry that has inputs of their names."""
        if inputs is None or "" in origins(self.source):
            return {} if inputs is None else {"": dict(inputs)}
        names = {
            entry: [x.name or "" for x in each.inputs] for entry, each in self.signatures.items()
        }
        return {entry: x for entry, x in divided(inputs, names, "input").items() if x}

    @contextmanager
    def subjects(self, originals: Mapping[str, Original] = {}) -> Iterator[list[Subject]]:
        """One for each function of the build. `originals` go by the name of their entry.

        An entry gets a file of its own, in which its states have both their inputs and outputs.
        """
        options, found = self.options.alone, origins(self.source)
        if isinstance(self.source, Path) and "" in found:
            yield [Subject(self.source, options, self.observer, originals.get(""), self)]
            return
        models = load_entries(self.source)
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            subjects = []
            for entry, bindings in join(models, options.bindings).items():
                save(models.pop(entry), path := Path(folder, f"{entry}.onnx"))
                own, observer = replace(options, bindings=bindings), self.observer.about(entry)
                original = originals.get(entry)
                subjects.append(Subject(path, own, observer, original, self, entry, found[entry]))
            yield subjects


@dataclass(frozen=True)
class Subject:
    """One function of a build. Under its options the file compiles by itself, for one target."""

    path: Path
    options: Options
    observer: Observer = field(default_factory=Observer)
    # What the file was exported from, if that is at hand.
    original: Original | None = None
    # The build that it is part of. The default is one of this file alone.
    job: Job | None = None
    entry: str = ""
    # For an entry, the user's own file.
    origin: Origin | None = None

    @cached_property
    def _job(self) -> Job:
        return self.job or Job(self.path, self.options, self.observer)

    @cached_property
    def _model(self) -> ir.Model:
        return self.load()

    @property
    def graph(self) -> ir.Graph:
        """The model's graph with its local functions inlined. It must not be changed."""
        return self._model.graph

    @cached_property
    def own_states(self) -> dict[str, states.OwnState]:
        return states.recorded(self._model)

    @cached_property
    def pytorch_model(self) -> Original | None:
        path = cast(Path, self.origin.source) if self.origin else self.path
        if self.original is None and pytorch.is_pytorch(path.read_bytes()):
            return Original(path)
        return self.original

    @property
    def fit(self) -> budgets.Fit:
        return self._job.fit

    @property
    def final_options(self) -> Options:
        """A budget can call for another goal than the given one."""
        goal = self.options.goal
        return replace(self.options, goal=self.fit.options.goal if goal.has_budget else goal)

    @cached_property
    def compiled(self) -> Model:
        """An entry has states of its own, which calls of the other subjects leave alone."""
        model = self._job.compiled
        return Model(model.folder, model[self.entry].manifest) if self.entry else model

    @property
    def files(self) -> list[Path]:
        return self._job.files

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return calls.call(built(self.compiled, self.observer), inputs)

    def evaluate(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        self.observer.progress("Evaluating")
        model, feeds = load_model(self.path), self.feeds(inputs)
        return reference.evaluate(model, states.first_values(model, feeds) | feeds)

    def load(self) -> ir.Model:
        model = load_model(self.path)
        graph.normalize(model)
        return model

    def completed(self, values: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, int]]:
        """Like `calls.completed`, with the first values that the file itself gives its states."""
        full, sizes = calls.completed(self.compiled.manifest, values)
        for name, state in self.own_states.items():
            if name in full and name not in values:
                full[name] = np.broadcast_to(state.first, full[name].shape).copy()
        return full, sizes

    def feeds(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """The compiled model's inputs, and those that other runtimes need beside them."""
        consts = self.options.bindings.consts
        declared = {value.name: value for value in self.graph.inputs}
        typed = {name: typed_constant(x, declared.get(name)) for name, x in consts.items()}
        return {**typed, **inputs}


def typed_constant(constant: Any, value: ir.Value | None) -> Array:
    if value is None or value.dtype is None:
        return np.asarray(constant)
    try:
        array = np.asarray(constant).astype(value.dtype.numpy())
    except (TypeError, ValueError, OverflowError):
        raise ModelError(f"the constant for {value.name!r} is not of its type") from None
    single = array.size == 1 and value.shape is not None
    return array.reshape([1] * len(value.shape or ())) if single else array


def built(model: Model, observer: Observer) -> Model:
    """Run the C compiler now, rather than in the first call."""
    observer.progress("Building the C")
    _ = model.code
    return model
