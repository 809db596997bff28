"""The options that say what a file of data does not."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli.options import listed, valued
from tensorkiln.errors import InputError

if TYPE_CHECKING:
    from tensorkiln.tools.data.conversion import Conversion

_PANEL = "Reading data"


def _stated(flag: str, metavar: str, meaning: str) -> Any:
    return valued(flag, metavar, meaning, rich_help_panel=_PANEL)


@dataclass(frozen=True)
class DataOptions:
    scale: Annotated[
        str | None, _stated("--scale", "S", "Multiply the stored values, as by 1/255.")
    ] = None
    mean: Annotated[
        str | None, _stated("--mean", "M,...", "Then subtract this, or one for each channel.")
    ] = None
    std: Annotated[str | None, _stated("--std", "D,...", "Then divide by this.")] = None
    layout: Annotated[
        str | None, _stated("--layout", "ORDER", "The data's: channels-first or channels-last.")
    ] = None
    bgr: Annotated[
        bool, typer.Option("--bgr", help="The model takes blue first.", rich_help_panel=_PANEL)
    ] = False
    resize: Annotated[
        str | None, _stated("--resize", "stretch|crop", "Fit pictures to the input.")
    ] = None
    sample_rate: Annotated[
        int | None, _stated("--sample-rate", "HZ", "The rate of the sound that the model takes.")
    ] = None
    raw_type: Annotated[
        str | None, _stated("--raw-type", "TYPE", "The elements of .bin files, such as int8.")
    ] = None
    decimal: Annotated[
        str | None, _stated("--decimal", "point|comma", "The decimal mark in CSV files.")
    ] = None
    ignore_columns: Annotated[
        list[str] | None, _stated("--ignore-columns", "NAME,...", "Or their numbers, from 1.")
    ] = None

    def conversion(self, classes: list[str] | None = None) -> "Conversion":
        from tensorkiln.tools.data.conversion import Conversion

        return Conversion(
            scale=None if self.scale is None else _number(self.scale, "--scale"),
            mean=_numbers(self.mean, "--mean"),
            std=_numbers(self.std, "--std"),
            layout=self.layout,
            bgr=self.bgr,
            resize=self.resize,
            sample_rate=self.sample_rate,
            raw_type=self.raw_type,
            decimal=self.decimal,
            ignore_columns=tuple(listed(self.ignore_columns)),
            classes=tuple(listed(classes)),
        )


def data_files(*paths: Path | None) -> list[Path]:
    """The files that the data is read from."""
    if not any(paths):
        return []
    from tensorkiln.tools.data.reading import files_of

    return [file for path in paths if path for file in files_of(path)]


def _numbers(text: str | None, flag: str) -> list[float] | None:
    return None if text is None else [_number(each, flag) for each in text.split(",")]


def _number(text: str, flag: str) -> float:
    above, divides, below = text.partition("/")
    try:
        return float(above) / float(below if divides else 1)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{flag} takes numbers such as 0.5 or 1/255, not {text!r}") from None
