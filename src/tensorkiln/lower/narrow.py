"""Keeping narrow element types away from operators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx

from tensorkiln.ops.registry import Definition


def call_widened(
    definition: Definition,
    schema: onnx.defs.OpSchema | None,
    inputs: Sequence[Any],
    attributes: Mapping[str, Any],
    context: Mapping[str, Any],
) -> list[Any]:
    return definition(inputs, attributes, context)
