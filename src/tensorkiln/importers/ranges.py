"""The range of each named dimension, where a model's exporter recorded it in the metadata."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TypeAlias

import onnx_ir as ir

from tensorkiln.errors import ModelError

# Both ends are included, and the upper one may be open.
Range: TypeAlias = tuple[int, int | None]

_KEY = "tensorkiln.dims"
_FORMAT_VERSION = 1


def record(model: ir.Model, ranges: Mapping[str, Range]) -> None:
    if ranges:
        model.metadata_props[_KEY] = json.dumps({"format_version": _FORMAT_VERSION, "dims": ranges})


def recorded(model: ir.Model) -> dict[str, Range]:
    if _KEY not in model.metadata_props:
        return {}
    try:
        stored = json.loads(model.metadata_props[_KEY])
        if stored["format_version"] != _FORMAT_VERSION:
            raise ValueError
        pairs = stored["dims"].items()
        return {name: (int(lo), None if hi is None else int(hi)) for name, (lo, hi) in pairs}
    except (ValueError, TypeError, KeyError, AttributeError, OverflowError):
        raise ModelError(
            f"the model's metadata {_KEY!r} is damaged or from a newer Tensorkiln",
            "Export it again.",
        ) from None
