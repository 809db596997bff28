"""What a file does not say about its data, and so the user states."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tensorkiln.errors import InputError

FIRST, LAST = "channels-first", "channels-last"
EITHER_LAYOUT = f"--layout {FIRST} or --layout {LAST}"
RAW_TYPES = (
    *("float32", "float16", "float64", "int8", "uint8", "int16", "uint16"),
    *("int32", "uint32", "int64", "uint64", "bool"),
)
_CHOICES = {
    "layout": (FIRST, LAST),
    "resize": ("stretch", "crop"),
    "raw_type": RAW_TYPES,
    "decimal": ("point", "comma"),
}


@dataclass(frozen=True)
class Conversion:
    """Each field is an option. An input gets (stored * scale - mean) / std."""

    scale: float | None = None
    mean: float | Sequence[float] | None = None
    std: float | Sequence[float] | None = None
    layout: str | None = None
    bgr: bool = False
    resize: str | None = None
    sample_rate: int | None = None
    raw_type: str | None = None
    decimal: str | None = None
    ignore_columns: Sequence[str] = ()
    # The names of the classes, in the order of the model's scores.
    classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (given := getattr(self, name)) not in (None, *choices):
                option = name.replace("_", "-")
                raise InputError(f"--{option} is one of {', '.join(choices)}, not {given!r}")
        for name in ("scale", "mean", "std"):
            if (given := getattr(self, name)) is None:
                continue
            values = [given] if name == "scale" else np.array(given, object).ravel().tolist()
            if not values or not all(map(_is_number, values)):
                raise InputError(f"--{name} takes finite numbers, not {given!r}")
            if name != "mean" and not all(values):
                raise InputError(f"--{name} cannot be 0")
        rate = self.sample_rate
        if rate is not None and not (isinstance(rate, int) and 0 < rate <= 1_000_000):
            raise InputError(f"--sample-rate is in hertz, such as 16000, not {rate!r}")
        for name in ("ignore_columns", "classes"):
            if isinstance(given := getattr(self, name), str):
                raise InputError(f"{name} takes a list of names, not the one text {given!r}")

    @property
    def scales(self) -> bool:
        return any(each is not None for each in (self.scale, self.mean, self.std))


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and math.isfinite(value)
