"""The graphs of a build, by the name of their entry point."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import NamedTuple, TypeAlias

import onnx_ir as ir

from tensorkiln import graph
from tensorkiln.errors import Error, ModelError
from tensorkiln.importers.onnx_file import ModelSource, load_model, signature_keys

Sources: TypeAlias = ModelSource | Mapping[str, ModelSource]

_WORD = "[A-Za-z0-9]+"
NAME = re.compile(f"(?=[A-Za-z]){_WORD}(?:_{_WORD})*")


class Origin(NamedTuple):
    source: ModelSource
    # Set if the source is a TensorFlow Lite file with several.
    signature: str | None = None


def origins(sources: Sources) -> dict[str, Origin]:
    """A model that is given alone has the empty name, unless it has several signatures."""
    if isinstance(sources, Mapping):
        check_names(sources)
    found: list[tuple[str, Origin]] = []
    for name, source in sources.items() if isinstance(sources, Mapping) else [("", sources)]:
        if len(keys := signature_keys(source)) < 2:
            found.append((name, Origin(source)))
            continue
        for number, key in enumerate(keys):
            word = "_".join(re.findall(_WORD, f"{name}_{key}")) or str(number)
            found.append((word if word[0].isalpha() else f"entry_{word}", Origin(source, key)))
    # Macros have the names in upper case.
    if twins := [x for x, _ in found if sum(x.upper() == y.upper() for y, _ in found) > 1]:
        raise ModelError(
            f"the entries {twins[0]} and {twins[1]} would have the same name in C", "Rename one."
        )
    return dict(found)


def load_entries(sources: Sources, replaceable: bool = False) -> dict[str, ir.Model]:
    models = {}
    for entry, origin in origins(sources).items():
        with within(entry):
            models[entry] = load_model(*origin, replaceable=replaceable)
            graph.normalize(models[entry])
    return models


def check_names(entries: Mapping[str, object]) -> None:
    if not entries:
        raise ModelError("the dict of entries is empty", "Give each model under its name.")
    for name in entries:
        if not isinstance(name, str) or not NAME.fullmatch(name):
            raise ModelError(
                f"{name!r} cannot name an entry, since it becomes part of a C function's name",
                "Use letters, digits and single underscores, and start with a letter.",
            )


@contextmanager
def within(entry: str) -> Iterator[None]:
    """Say which entry an error is about."""
    try:
        yield
    except Error as error:
        if entry:
            error.locate(f"the entry {entry}")
        raise
