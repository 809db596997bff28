"""The options that several commands share, and the reading of their values."""

import contextlib
import dataclasses
import functools
import inspect
import json
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.errors import ModelError
from tensorkiln.files import bytes_in

if TYPE_CHECKING:
    from tensorkiln.options import Options
    from tensorkiln.rewrite import Pattern


def valued(flag: str, metavar: str, meaning: str, **settings: Any) -> Any:
    """An option that takes a value."""
    return typer.Option(flag, metavar=metavar, help=meaning, **settings)


def one_of(*words: str) -> Callable[[str], list[str]]:
    """Shell completion from a fixed list."""

    def complete(incomplete: str) -> list[str]:
        return [word for word in words if word.startswith(incomplete)]

    return complete


def _target_names(incomplete: str) -> list[str]:
    from tensorkiln.codegen.targets import TARGETS

    return one_of("native", *TARGETS)(incomplete)


ModelFile = Annotated[Path, typer.Argument(metavar="MODEL", help="The ONNX or .tflite file.")]
ModelFiles = Annotated[
    list[str],
    typer.Argument(
        metavar="MODEL", help="The ONNX or .tflite file, or ENTRY=FILE for each entry point."
    ),
]
OneEntry = Annotated[str | None, valued("--entry", "NAME", "One of several entry points.")]
Inputs = Annotated[
    Path | None,
    valued("--inputs", "DATA", "Arrays by input name, or samples, in place of seeded ones."),
]
Plugins = Annotated[
    list[Path] | None, valued("--plugin", "FILE.py", "Load your own operators and patterns.")
]
Dims = Annotated[
    list[str] | None,
    valued("--dim", "NAME=N", "Fix a named dimension, or let it vary: seq=1..512."),
]
Shapes = Annotated[
    list[str] | None,
    valued("--shape", "INPUT=NxN", "The same for a whole input: x=1x3x32..640x32..640."),
]
Consts = Annotated[
    list[str] | None,
    valued("--const", "INPUT=VALUE", "Make an input a constant: a number, list or FILE.npy."),
]
MaxSize = Annotated[
    int | None, valued("--max-size", "N", "Bound the sizes that only the data decides.", min=0)
]
AsJson = Annotated[bool, typer.Option("--json", help="Print one JSON document.")]


@dataclass(frozen=True)
class Build:
    """How to compile. A command that has a parameter of this type takes each field as an option."""

    dims: Dims = None
    shapes: Shapes = None
    consts: Consts = None
    states: Annotated[
        list[str] | None,
        valued("--state", "OUTPUT=INPUT", "Keep an output as the next call's input: new.*=old.*"),
    ] = None
    stream: Annotated[
        list[str] | None,
        valued("--stream", "NAME=N", "Take a time dimension in blocks: t=64, t=1..512."),
    ] = None
    max_size: MaxSize = None
    max_sequence: Annotated[
        int | None, valued("--max-sequence", "N", "The most tensors in a sequence.", min=1)
    ] = None
    max_string: Annotated[
        int | None, valued("--max-string", "N", "The most bytes in a string.", min=1)
    ] = None
    target: Annotated[
        str,
        valued(
            "--target",
            "NAME",
            "The processor, or several with commas between; `tensorkiln targets` lists them.",
            autocompletion=_target_names,
        ),
    ] = "native"
    threads: Annotated[int, valued("--threads", "N", "Threads for one call.", min=1)] = 1
    exact: Annotated[
        bool, typer.Option("--exact", help="Change no arithmetic but the order of sums.")
    ] = False
    precision: Annotated[
        str,
        valued(
            "--precision",
            "full|half",
            "With half, products may be as coarse as float16's.",
            autocompletion=one_of("full", "half"),
        ),
    ] = "full"
    optimize_for: Annotated[
        str,
        valued(
            "--optimize-for",
            "speed|ram",
            "With ram, wide layers run strip by strip.",
            autocompletion=one_of("speed", "ram"),
        ),
    ] = "speed"
    max_ram: Annotated[
        str | None, valued("--max-ram", "BYTES", "Fit into this much RAM, or fail: 64K, 2M.")
    ] = None
    max_flash: Annotated[
        str | None, valued("--max-flash", "BYTES", "Fit into this much flash, or fail.")
    ] = None
    tune: Annotated[
        bool, typer.Option("--tune", help="Choose each kernel's plan by measuring it here.")
    ] = False
    tuning: Annotated[
        Path | None, valued("--tuning", "RECORD.json", "Reuse the plans that --tune chose.")
    ] = None
    plugins: Plugins = None

    @property
    def files(self) -> list[Path]:
        """All that these options are read from."""
        arrays = [Path(text) for _, text in _pairs(self.consts, "--const") if text.endswith(".npy")]
        return [*arrays, *(self.plugins or ()), *filter(None, [self.tuning])]

    def options(
        self,
        model: Path | Mapping[str, Path],
        samples: Mapping[str, Any] | None = None,
        name: str | None = None,
        weights: str | None = None,
    ) -> "Options":
        from tensorkiln.codegen.emit.text import model_name
        from tensorkiln.codegen.plan import Goal
        from tensorkiln.codegen.schedules import Machine
        from tensorkiln.codegen.targets import variants
        from tensorkiln.lower import Bindings
        from tensorkiln.options import Options

        # A sequence is sampled by its first tensor.
        tensors = {key: x[0] if isinstance(x, list) else x for key, x in (samples or {}).items()}
        bindings = Bindings(
            dims={key: _extent(text, f"--dim {key}") for key, text in _pairs(self.dims, "--dim")},
            shapes={key: _shape(text, key) for key, text in _pairs(self.shapes, "--shape")},
            consts={key: _value(text) for key, text in _pairs(self.consts, "--const")},
            states=dict(_pairs(self.states, "--state")),
            stream={
                key: _extent(x, f"--stream {key}") for key, x in _pairs(self.stream, "--stream")
            },
            samples={key: x.shape for key, x in tensors.items()},
            max_size=self.max_size,
            max_sequence=self.max_sequence,
            max_string=self.max_string,
        )
        return Options(
            model_name(model, name),
            Machine.of(self.target, self.threads, self.exact, self.precision),
            bindings,
            weights,
            patterns=tuple(patterns_with(self.plugins)) if self.plugins else None,
            goal=Goal(
                self.optimize_for,
                _byte_count(self.max_ram, "--max-ram"),
                _byte_count(self.max_flash, "--max-flash"),
            ),
            targets=variants(self.target),
        )


def with_build_options(command: Callable[..., None]) -> Callable[..., None]:
    """Spread each parameter that is a dataclass, as `Build` is, into an option for each field."""
    keyword = inspect.Parameter.KEYWORD_ONLY
    own = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        x.name: x.annotation for x in own if dataclasses.is_dataclass(x.annotation)
    }
    parameters = [each.replace(kind=keyword) for each in own if each.name not in groups]
    parameters += [
        inspect.Parameter(each.name, keyword, default=each.default, annotation=each.type)
        for group in groups.values()
        for each in dataclasses.fields(group)
    ]

    @functools.wraps(command)
    def spread(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{x.name: values.pop(x.name) for x in dataclasses.fields(group)})
        command(**values)

    spread.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread.__annotations__ = {each.name: each.annotation for each in parameters}
    return spread


def sources(models: list[str]) -> Path | dict[str, Path]:
    """The file, or one for each entry. A file's own name may have an equals sign in it."""
    if len(models) == 1 and (not re.match(r"[^/\\=]+=", models[0]) or Path(models[0]).exists()):
        return Path(models[0])
    entries = {}
    for model in models:
        name, _, file = model.partition("=")
        if not file:
            raise ModelError(
                f"each of several models needs the name of its entry, and {model!r} has none",
                "Write them as encode=a.onnx decode=b.onnx.",
            )
        if name in entries:
            raise ModelError(f"two entries are called {name!r}", "Rename one.")
        entries[name] = Path(file).expanduser()
    return entries


def patterns_with(plugins: list[Path] | None) -> "list[Pattern]":
    """Load the plugins, which registers their operators, and give all the patterns."""
    from tensorkiln.rewrite import load_plugin, with_plugins

    with contextlib.redirect_stdout(sys.stderr):
        return with_plugins(*map(load_plugin, plugins or ()))


def listed(options: list[str] | None) -> list[str]:
    """The names in options that may be repeated, or hold several with commas between."""
    names = (name.strip() for option in options or () for name in option.split(","))
    return list(dict.fromkeys(filter(None, names)))


def _byte_count(text: str | None, flag: str) -> int | None:
    if text is None:
        return None
    if (count := bytes_in(text)) is None:
        raise ModelError(f"{flag} takes bytes, such as 65536, 64K or 1.5M, not {text!r}")
    return count


def _pairs(options: list[str] | None, flag: str) -> Iterator[tuple[str, str]]:
    seen: dict[str, str] = {}
    for option in options or ():
        name, equals, text = option.partition("=") if flag == "--const" else option.rpartition("=")
        if not name or not equals:
            raise ModelError(f"{flag} takes NAME=VALUE, not {option!r}")
        if seen.setdefault(name, text) != text:
            raise ModelError(f"{flag} gives {name!r} two values, {seen[name]} and {text}")
        yield name, text


def _extent(text: str, where: str) -> int | tuple[int, int]:
    match = re.fullmatch(r"(\d{1,19})(?:\.\.(\d{1,19}))?", text.strip())
    if match is None:
        raise ModelError(f"{where}: a size is a number or a range such as 1..512, not {text!r}")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _shape(text: str, name: str) -> list[int | tuple[int, int]]:
    return [_extent(size, f"--shape {name}") for size in re.split("[x,]", text)] if text else []


def _value(text: str) -> Any:
    if text.endswith(".npy"):
        from tensorkiln.tools.archives import read_array

        return read_array(Path(text))
    for spelling in (text, text.lower(), f"[{text}]" if text else text):
        try:
            return json.loads(spelling)
        except (ValueError, RecursionError):
            continue
    return text
