"""The command `package`."""

import dataclasses
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.building import Dump, Name, Testbench, WeightsMode, prepare
from tensorkiln.cli.data_options import DataOptions
from tensorkiln.cli.options import (
    AsJson,
    Build,
    Inputs,
    ModelFiles,
    one_of,
    sources,
    valued,
    with_build_options,
)


@dataclasses.dataclass(frozen=True)
class PackageBuild(Build):
    target: Annotated[
        str, valued("--target", "NAME", "One or several processors. Default: all of the family.")
    ] = ""


def _choice(flag: str, meaning: str, *words: str) -> object:
    return valued(flag, "|".join(words), meaning, autocompletion=one_of(*words))


@with_build_options
def package(
    models: ModelFiles,
    kind: Annotated[str, _choice("--as", "For C, Python or Rust.", "library", "wheel", "crate")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder.")],
    build: PackageBuild,
    reading: DataOptions,
    os: Annotated[
        str | None, _choice("--os", "Default: this one.", "linux", "windows", "macos")
    ] = None,
    arch: Annotated[
        str | None,
        _choice("--arch", "Default: this one, or the usual one for --os.", "x86-64", "aarch64"),
    ] = None,
    version: Annotated[str, valued("--version", "X.Y.Z", "The package's version.")] = "0.1.0",
    name: Name = None,
    testbench: Testbench = False,
    inputs: Inputs = None,
    weights: WeightsMode = None,
    dump: Dump = None,
    as_json: AsJson = False,
) -> None:
    """Build a model into a package whose users need no C compiler."""
    from tensorkiln.codegen.emit.text import model_name
    from tensorkiln.tools.package import Destination, Package
    from tensorkiln.tools.verify.verification import add_testbenches

    destination = Destination.of(os, arch, build.target)
    wanted = Package(kind, model_name(sources(models), name), version, destination)
    build = dataclasses.replace(build, target=destination.targets)
    with terminal.observing(dump) as observer, tempfile.TemporaryDirectory() as scratch:
        job, given = prepare(
            models, inputs, build, observer, reading, name=wanted.name, weights=weights
        )
        model = add_testbenches(job, Path(scratch), given) if testbench else job.compiled
        observer.progress(f"Building the {kind}")
        files = wanted.write(model, output)

    if as_json:
        result = {"folder": str(output), "written": [file.as_posix() for file in files]}
        terminal.print_json(model.manifest.as_json() | result)
        return
    print(f"Wrote the {kind} {wanted.name} for {destination} ({model.manifest.target}):")
    terminal.print_table(("file", ">bytes"), [(str(x), f"{x.stat().st_size:,}") for x in files])
