"""The commands, their examples, and the exit status for each kind of failure."""

import io
import os
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from tensorkiln.cli import (
    building,
    converting,
    inspecting,
    listing,
    measuring,
    packaging,
    quantizing,
    terminal,
)
from tensorkiln.cli.terminal import Status
from tensorkiln.errors import BudgetError, Error, ToolchainError

_COMMANDS: Sequence[Callable[..., None]] = (
    building.compile,
    packaging.package,
    building.run,
    measuring.verify,
    measuring.bench,
    inspecting.inspect,
    converting.optimize,
    quantizing.quantize,
    converting.export,
    listing.ops,
    converting.patterns,
    listing.targets,
    listing.cache,
)
_STATUSES = {BudgetError: Status.FAILED, ToolchainError: Status.TOOLCHAIN}

# Shown at the end of each --help.
EXAMPLES = {
    "": [
        "inspect model.onnx --html report.html",
        "verify model.onnx",
        "compile model.onnx -o out --dim seq=1..512",
    ],
    "compile": [
        "compile model.onnx -o out --dim seq=1..512",
        "compile kws.onnx -o out --target cortex-m4 --max-ram 64K --testbench",
        "compile decoder.onnx -o out --state present=past --dim length=0..256",
        "compile encode=encoder.onnx decode=decoder.onnx -o out --name net",
        "compile model.onnx -o out --target x86-64-v4,x86-64-v3,x86-64",
    ],
    "package": [
        "package model.onnx --as wheel --name net -o dist",
        "package model.onnx --as library --os windows --name net -o net-windows",
        "package model.onnx --as crate --name net -o net --dim seq=1..512",
    ],
    "run": [
        "run model.onnx --inputs in.npz -o out.npz",
        "run out --inputs in.npz",
    ],
    "verify": [
        "verify model.onnx --dim seq=1..512",
        "verify model.onnx --inputs in.npz --per-node --sanitize",
    ],
    "bench": [
        "bench model.onnx --dim seq=128 --against onnxruntime,openvino",
        "bench kws.onnx --target cortex-m55 --per-kernel",
    ],
    "inspect": [
        "inspect model.onnx",
        "inspect model.onnx --dim seq=128 --profile --html report.html",
        "inspect int8.onnx --float model.onnx --data samples.npz --html report.html",
    ],
    "optimize": [
        "optimize model.onnx -o smaller.onnx --opset 23",
        "optimize model.onnx -o smaller.onnx --explain layer_norm",
    ],
    "quantize": [
        "quantize model.onnx --data samples.npz -o int8.onnx",
        "quantize model.onnx --data samples.npz -o mixed.onnx --min-sqnr 30",
    ],
    "export": ["export program.pt2 -o model.onnx --opset 18"],
    "ops": ["ops --missing", "ops --plugin mine.py"],
    "patterns": ["patterns", "patterns layer_norm"],
    "targets": ["targets --json"],
    "cache": ["cache --clear"],
}


def _epilog(command: str = "") -> str:
    # The backspace tells the formatter not to wrap this paragraph.
    lines = [f"  tensorkiln {example}" for example in EXAMPLES.get(command, ())]
    return "\n".join(["\b", "Examples:", *lines]) if lines else ""


def _application(commands: Sequence[Callable[..., None]], **settings: Any) -> typer.Typer:
    made = typer.Typer(
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
        **settings,
    )
    for command in commands:
        made.command(epilog=_epilog(command.__name__))(command)
    return made


app = _application(_COMMANDS, name="tensorkiln", no_args_is_help=True, epilog=_epilog())


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"tensorkiln {version('tensorkiln')}")
        raise typer.Exit


def _print_cmake_folder(wanted: bool) -> None:
    if wanted:
        print((Path(__file__).parents[1] / "cmake").absolute().as_posix())
        raise typer.Exit


@app.callback()
def _overview(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
    cmake_dir: Annotated[
        bool,
        typer.Option(
            "--cmake-dir", callback=_print_cmake_folder, help="Print Tensorkiln_DIR for CMake."
        ),
    ] = False,
) -> None:
    """Compile neural networks to plain C, with no runtime and no heap.

    Exit status: 0 done, 1 a comparison or budget failed, 2 bad usage, model or input,
    3 the toolchain failed.
    """


def main(arguments: Sequence[str] | None = None) -> None:
    words = list(sys.argv[1:] if arguments is None else arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape the characters that the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with terminal.unwinding_on_termination():
            _dispatch(words)
    except Error as error:
        _fail(error, error, _STATUSES.get(error.kind, Status.USAGE), words)
    except MemoryError as error:
        _fail(error, Error("out of memory", "Use smaller sizes or ranges."), Status.USAGE, words)
    except OSError as error:
        cause = ": ".join(str(part) for part in (error.filename, error.strerror or error) if part)
        _fail(error, Error(cause), Status.USAGE, words)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        fault = Error(
            f"a fault in Tensorkiln ({type(error).__name__} at {Path(place.filename).name}:"
            f"{place.lineno}: {error})",
            "Please report it; TENSORKILN_TRACEBACK=1 shows more.",
        )
        _fail(error, fault, Status.INTERNAL, words)


def _dispatch(words: list[str]) -> None:
    """Build only the named command's parser. Building all would double the time of --help."""
    if named := [command for command in _COMMANDS if [command.__name__] == words[:1]]:
        _application(named, add_completion=False)(words[1:], prog_name=f"tensorkiln {words[0]}")
    else:
        app(words, prog_name="tensorkiln")


def _fail(error: BaseException, shown: Error, status: Status, words: Sequence[str]) -> NoReturn:
    if os.environ.get("TENSORKILN_TRACEBACK"):
        print(terminal.printable("".join(traceback.format_exception(error))), file=sys.stderr)
    terminal.say("error", str(shown))
    if "--json" in words:
        kind = error.kind if isinstance(error, Error) else type(error)
        terminal.print_json({"error": shown.as_json() | {"type": kind.__name__}})
    sys.exit(status)
