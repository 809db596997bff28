"""The files that go with a quantized model."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from tensorkiln import rewrite, seals
from tensorkiln.errors import InputError
from tensorkiln.files import refuse_overwriting, replacing
from tensorkiln.importers.onnx_file import external_files
from tensorkiln.tools.data.reading import files_of
from tensorkiln.tools.quantize import aimet
from tensorkiln.tools.quantize.graphs import values_by_name
from tensorkiln.tools.quantize.pipeline import Result
from tensorkiln.tools.quantize.settings import Settings


@dataclass(frozen=True)
class Companions:
    """Where to write AIMET's encodings, and the float model that they describe."""

    encodings: Path | None
    version: str
    float_model: Path | None

    def check(
        self,
        settings: Settings,
        model: object,
        inputs: Sequence[object],
        output: Path | None = None,
    ) -> None:
        """Refuse, before any work is done, an output that is also an input or another output."""
        aimet.check_version(self.version)
        if self.encodings is not None and settings.is_dynamic:
            raise InputError("AIMET's encodings cannot describe --activations dynamic")
        paths = [Path(each) for each in (model, *inputs) if isinstance(each, str | os.PathLike)]
        sources = [file for path in paths for file in files_of(path)]
        if isinstance(model, str | os.PathLike):
            sources += external_files(Path(model))
        models = [path for path in (output, self.float_model) if path]
        outputs = [*models, *map(rewrite.data_file, models), *filter(None, [self.encodings])]
        for position, path in enumerate(outputs):
            refuse_overwriting(path, sources)
            if path.is_dir():
                raise InputError(f"{path} is a folder", "Give the name of a file to write.")
            if path.resolve() in map(Path.resolve, outputs[:position]):
                raise InputError(f"{path} is named for two outputs", "Give each its own file.")

    def save(self, result: Result, note: Callable[[str], None]) -> None:
        if self.encodings is not None:
            content = aimet.document(result.plan.encodings, result.prepared.graph, self.version)
            with replacing(self.encodings, seals.JSON) as path:
                path.write_text(json.dumps(content, indent=1) + "\n", "utf-8", newline="\n")
            if self.float_model is None:
                note("the encodings describe the folded model, which --write-float saves")
            if _is_bypassed(result):
                note("some nodes read a tensor unrounded, which the encodings cannot express")
        if self.float_model is not None:
            rewrite.save(result.float_model, self.float_model)


def _is_bypassed(result: Result) -> bool:
    values, plan = values_by_name(result.prepared.graph), result.plan
    return any(
        node.name not in readers
        for name, readers in plan.readers.items()
        if name in plan.encodings
        for node in values[name].consumers()
    )
