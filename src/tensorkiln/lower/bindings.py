"""Giving every input a type and a shape, from its declaration and the user's options."""

from __future__ import annotations

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx_ir as ir

from tensorkiln import dtypes, limits, te
from tensorkiln.dtypes import DType
from tensorkiln.errors import ModelError, UnsupportedError
from tensorkiln.graph.naming import dimension_name
from tensorkiln.importers.ranges import Range
from tensorkiln.lower.containers import unwrapped
from tensorkiln.te import Dim, Size, Tensor
from tensorkiln.te.checks import LARGEST_SIZE

Extent: TypeAlias = int | tuple[int, int]


@dataclass(frozen=True)
class Bindings:
    """The user's options for a model's inputs. `samples` holds the shapes of example values."""

    dims: Mapping[str, Extent] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[Extent]] = field(default_factory=dict)
    consts: Mapping[str, Any] = field(default_factory=dict)
    samples: Mapping[str, Sequence[int]] = field(default_factory=dict)
    max_size: int | None = None
    max_string: int | None = None
    max_sequence: int | None = None
    # From an output to the input that it is the next value of. Both may be patterns with `*`.
    states: Mapping[str, str] = field(default_factory=dict)
    # The dimension that comes a block at a time, with the size of a block.
    stream: Mapping[str, Extent] = field(default_factory=dict)
    # Whether the weights may be replaced, so that the code must not depend on their values.
    replaceable: bool = False

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        """Both ends of each dimension that varies. `Binder` reports what is not a valid range."""
        ranges = {}
        for name, extent in self.dims.items():
            with contextlib.suppress(TypeError, ValueError):
                lo, hi = _ends(extent)
                if 0 <= lo < hi:
                    ranges[name] = lo, hi
        return ranges


def _ends(extent: Extent) -> tuple[int, int]:
    lo, hi = map(operator.index, extent if isinstance(extent, Iterable) else [extent] * 2)
    return lo, hi


def size_of(label: str, extent: Extent) -> Dim:
    try:
        lo, hi = _ends(extent)
    except (TypeError, ValueError):
        raise ModelError(f"{label} must be a whole number or a pair, not {extent!r}") from None
    if not 0 <= lo <= hi <= LARGEST_SIZE:
        raise ModelError(f"{label} must lie in 0..{LARGEST_SIZE}, smaller end first: {extent}")
    return lo if lo == hi else Size(label, lo, hi)


def forget_overridden_sizes(graph: ir.Graph, bindings: Bindings) -> None:
    """Patterns must not rely on a declared size that the user has replaced.

    A stated shape replaces the fixed sizes, and any name that it gives two different sizes.
    """
    stated = {x: x.shape for x in graph.inputs if x.shape and x.name in bindings.shapes}
    extents: dict[str | None, set[str]] = defaultdict(set)
    for value, shape in stated.items():
        for size, extent in zip(shape, bindings.shapes[value.name or ""], strict=False):
            extents[dimension_name(size)].add(str(np.ravel(extent)))
    kept = {name for name, given in extents.items() if len(given) == 1 or name in bindings.dims}
    for value, shape in stated.items():
        value.shape = ir.Shape([x if x in kept else None for x in map(dimension_name, shape)])


class Binder:
    def __init__(
        self,
        graph: ir.Graph,
        bindings: Bindings,
        note: Callable[[str], None],
        valid: Mapping[str, Range],
        advice: Callable[[], str] = str,
    ) -> None:
        """`valid` has the range that a dimension was exported for, which is also its default.

        `advice` ends the message about sizes that are not bound.
        """
        self._bindings, self._note, self._valid = bindings, note, valid
        self._sizes: dict[str, Dim] = {}
        self._unbound: dict[str, None] = {}
        names = [value.name or "" for value in graph.inputs]
        declared = [self._name(d) for value in graph.inputs for d in value.shape or ()]
        require_known(bindings.dims, [name for name in declared if name], "dimension")
        require_known([*bindings.shapes, *bindings.consts], names, "input")
        for name, extent in bindings.dims.items():
            self._bind(name, extent)
        # Sizes that a shape states come first, as other inputs may share their names.
        ordered = sorted(graph.inputs, key=lambda value: value.name not in bindings.shapes)
        tensors = {value: self._tensor(value) for value in ordered}
        self.tensors = {value: tensors[value] for value in graph.inputs}
        if self._unbound:
            options = " ".join(self._unbound)
            raise ModelError(
                "some input sizes are not fixed",
                f"Add {options}, with a number or a range such as 1..512 for each N (in Python, "
                f"dims= or shapes=).{advice()}",
            )

    def _name(self, dimension: int | ir.SymbolicDim) -> str | None:
        """A label such as "unk" counts as a name if the user gives it a size."""
        label = dimension.value if isinstance(dimension, ir.SymbolicDim) else None
        return label if label in self._bindings.dims else dimension_name(dimension)

    def _tensor(self, value: ir.Value) -> Tensor:
        """The input's placeholder. For a sequence or an optional, that of one item."""
        name = value.name or ""
        _, sequence, declared_type = unwrapped(value.type)
        if not isinstance(declared_type, ir.TensorType):
            raise UnsupportedError(f"the input {name!r} is not declared to hold tensors")
        dtype = dtypes.from_onnx(declared_type.dtype)
        if name in self._bindings.consts:
            if sequence:
                raise UnsupportedError(f"the input {name!r} is a sequence, so it cannot be fixed")
            return _constant(value, dtype, self._bindings.consts[name])
        stated, sample = self._bindings.shapes.get(name), self._bindings.samples.get(name)
        if value.shape is None and stated is None and sample is None:
            raise ModelError(
                f"the input {name!r} has no declared shape", f"Add --shape {name}=NxN."
            )
        if value.shape is None:
            stated = sample if stated is None else stated
        declared = [-1] * len(stated or ()) if value.shape is None else list(value.shape)
        if stated is not None and len(stated) != len(declared):
            raise ModelError(f"the input {name!r} has rank {len(declared)}, not {len(stated)}")
        shape = [self._size(name, declared, axis, stated) for axis in range(len(declared))]
        limits.check_shape(list(map(te.upper, shape)), f"the input {name!r}")
        return te.placeholder(shape, dtype, name)

    def _size(
        self,
        name: str,
        declared: Sequence[int | ir.SymbolicDim],
        axis: int,
        stated: Sequence[Extent] | None,
    ) -> Dim:
        dimension = declared[axis]
        label = self._name(dimension) or f"{name}_dim{axis}"
        if stated is not None:
            return self._bind(label, stated[axis])
        if isinstance(dimension, int) and dimension >= 0:
            return dimension
        if label in self._sizes:
            return self._sizes[label]
        least, most = self._valid.get(label, (0, None))
        if most is not None:
            return self._bind(label, (least, most))
        pattern = "x".join(str(d) if isinstance(d, int) and d >= 0 else "N" for d in declared)
        option = f"--dim {label}=N" if self._name(dimension) else f"--shape {name}={pattern}"
        if axis > 0:
            self._unbound[option] = None
            return 1
        size = next(iter(self._bindings.samples.get(name, ())), max(least, 1))
        self._note(f"the leading size of {name!r} is taken as {size}; {option} sets another")
        return self._bind(label, size)

    def _bind(self, label: str, extent: Extent) -> Dim:
        given = size_of(label, extent)
        lo, hi = te.lower(given), te.upper(given)
        least, most = self._valid.get(label, (0, None))
        if lo < least or (most is not None and hi > most):
            raise ModelError(
                f"the model was exported for {label} in {least}..{most or ''}, and may be wrong "
                "outside that",
                "Stay inside, or export it again with a wider range.",
            )
        size = self._sizes.setdefault(label, given)
        if (te.lower(size), te.upper(size)) != (lo, hi):
            raise ModelError(f"the dimension {label!r} is given two different sizes")
        return size


def require_known(given: Iterable[str], known: Sequence[str], kind: str) -> None:
    for name in given:
        if name not in known:
            choices = ", ".join(map(repr, dict.fromkeys(known))) or "none with a name"
            raise ModelError(f"the model has no {kind} {name!r}", f"It has {choices}.")


def _constant(value: ir.Value, dtype: DType, given: Any) -> Tensor:
    try:
        with np.errstate(all="ignore"):
            array = np.asarray(given).astype(dtype.numpy)
    except (TypeError, ValueError, OverflowError):
        raise ModelError(f"the constant for {value.name!r} is not of type {dtype}") from None
    if not (dtype.is_float or dtype.is_string) and not np.array_equal(array, given):
        raise ModelError(f"the constant for {value.name!r} does not fit its type, {dtype}")
    if value.shape is not None:
        if array.size == 1:
            array = array.reshape([1] * len(value.shape))
        pairs = zip(value.shape, array.shape, strict=False)
        differs = any(isinstance(want, int) and 0 <= want != got for want, got in pairs)
        if differs or len(value.shape) != array.ndim:
            raise ModelError(
                f"the constant for {value.name!r} has shape {list(array.shape)}, not {value.shape}"
            )
    return te.constant(array, name=value.name or "")
