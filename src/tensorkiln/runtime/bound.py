"""The call of a small model, with its arguments bound ahead of time.

Copying a few kilobytes into arrays whose addresses are known takes less time than asking for the
addresses of the caller's.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tensorkiln.codegen.emit import Manifest
from tensorkiln.dtypes import Array
from tensorkiln.runtime.workspace import Workspace

_MOST_BYTES = 32 * 1024


def can_be_bound(manifest: Manifest) -> bool:
    """For a model of plain arrays that remembers nothing: whether they are fixed and small."""
    size = sum(port.capacity * port.element_type.size for port in manifest.ports)
    return not manifest.dims and size <= _MOST_BYTES


class BoundCall:
    """Only whoever holds the workspace may use it."""

    def __init__(self, manifest: Manifest, workspace: Workspace) -> None:
        inputs, outputs = (
            {x.name: np.empty(manifest.largest_shape(x), x.element_type.numpy) for x in ports}
            for ports in (manifest.inputs, manifest.outputs)
        )
        self._inputs = [(name, x, x.shape, x.dtype) for name, x in inputs.items()]
        self._outputs = [*outputs.items()]
        self._call = workspace.bind([*inputs.values(), *outputs.values()], manifest.entry)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Array] | None:
        """None if an input needs converting or the call fails, which the checked call explains."""
        for name, array, shape, dtype in self._inputs:
            value = inputs.get(name)
            if type(value) is not np.ndarray or value.dtype != dtype or value.shape != shape:
                return None
            array[...] = value
        if len(inputs) != len(self._inputs) or self._call():
            return None
        outputs = {}
        for name, array in self._outputs:
            outputs[name] = array.copy()
        return outputs
