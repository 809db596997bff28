"""What a user asks of the quantizer."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

from tensorkiln.dtypes import INT8, INT16, DType
from tensorkiln.errors import ModelError
from tensorkiln.tools.quantize.encoding import INTEGER_TYPES
from tensorkiln.tools.quantize.observers import METHODS

_CHOICES = {
    "weights": ("int8", "int4"),
    "activations": ("int8", "uint8", "int16", "dynamic", "float"),
    "embeddings": ("int8", "int4", None),
    "granularity": ("channel", "tensor", "block", None),
    "calibration": ("auto", *METHODS),
    "rounding": ("gptq", "nearest", None),
    "raise_to": ("int8", "int16", "float"),
}
_USUAL_BLOCK = 32
# The sizes that ONNX Runtime has for MatMulNBits.
_DYNAMIC_BLOCKS = (16, 32, 64, 128, 256)


@dataclass(frozen=True)
class Precision:
    """The types of a layer's weights and of the activations that it reads.

    None is float. Dynamic activations count as float, since they need no calibrated range.
    """

    weights: DType | None
    activations: DType | None


FLOAT = Precision(None, None)


@dataclass(frozen=True)
class Settings:
    """Each field is an argument of `tk.quantize`. None leaves the choice to the other fields."""

    weights: str = "int8"
    activations: str = "int8"
    embeddings: str | None = None
    granularity: str | None = None
    block_size: int | None = None
    symmetric_weights: bool = True
    full_range: bool = False
    symmetric_activations: bool = False
    calibration: str = "auto"
    percentile: float = 99.99
    rounding: str | None = None
    equalize: bool | None = None
    correct_bias: bool = True
    integer_inputs: bool = False
    integer_outputs: bool = False
    keep_float: Sequence[str] = ()
    min_sqnr: float | None = None
    max_drop: float | None = None
    raise_to: str = "float"
    analyze: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (given := getattr(self, name)) not in choices:
                listed = ", ".join(filter(None, choices))
                raise ModelError(f"{_option(name)} is one of {listed}, not {given!r}")
        for name in ("percentile", "min_sqnr", "max_drop"):
            given = getattr(self, name)
            if given is not None and not (isinstance(given, numbers.Real) and math.isfinite(given)):
                raise ModelError(f"{_option(name)} must be a number, not {given!r}")
        if not 50 < (self.percentile or 0) <= 100:
            raise ModelError(f"--percentile lies above 50 and up to 100, not {self.percentile}")
        if self.max_drop is not None and self.max_drop < 0:
            raise ModelError("--max-drop is the points of accuracy that may be lost: 0 or more")
        if self.block_size is not None:
            if not isinstance(self.block_size, int) or self.block_size < 2:
                raise ModelError(f"--block-size is a whole number from 2, not {self.block_size!r}")
            if self.granularity not in ("block", None):
                raise ModelError(f"--block-size contradicts --granularity {self.granularity}")
        if not self.precision.activations and (self.integer_inputs or self.integer_outputs):
            raise ModelError(
                "integer inputs and outputs need integer --activations: int8, uint8 or int16"
            )
        if self.is_dynamic and (
            self.granularity not in ("block", None) or self.block not in _DYNAMIC_BLOCKS
        ):
            raise ModelError(
                "--activations dynamic works by blocks of 16, 32, 64, 128 or 256 weights",
                "Leave out --granularity, and give one of those as --block-size, or none.",
            )

    @property
    def is_dynamic(self) -> bool:
        return self.activations == "dynamic"

    @property
    def precision(self) -> Precision:
        return Precision(INTEGER_TYPES[self.weights], INTEGER_TYPES.get(self.activations))

    @property
    def table_precision(self) -> Precision:
        """For a table of embeddings, and for a product that is tied to one."""
        weights = self.embeddings or ("int8" if self.is_dynamic else self.weights)
        return Precision(INTEGER_TYPES[weights], self.precision.activations)

    @property
    def higher_precisions(self) -> list[Precision]:
        """What a layer may be raised to, the cheapest first."""
        activations = self.precision.activations
        steps = [Precision(INT8, activations), Precision(INT8, activations and INT16), FLOAT]
        allowed = steps[: _CHOICES["raise_to"].index(self.raise_to) + 1]
        return [step for step in dict.fromkeys(allowed) if step != self.precision]

    @property
    def block(self) -> int:
        """The weights that share a scale, or 0. Integer kernels are faster with no blocks."""
        suits = self.granularity is None and (self.weights, self.activations) == ("int4", "float")
        has_blocks = suits or self.is_dynamic or self.granularity == "block"
        return self.block_size or (_USUAL_BLOCK if has_blocks else 0)

    @property
    def equalizes(self) -> bool:
        """A scale for each channel already does what equalization does for one shared scale."""
        return self.granularity == "tensor" if self.equalize is None else self.equalize

    @property
    def rounds_by_data(self) -> bool:
        """Eight bits for each channel leave too little error to be worth the time."""
        coarse = self.weights == "int4" or self.granularity == "tensor"
        return coarse if self.rounding is None else self.rounding == "gptq"

    @property
    def has_floor(self) -> bool:
        return self.min_sqnr is not None or self.max_drop is not None


def _option(field: str) -> str:
    return f"--{field.replace('_', '-')}"
