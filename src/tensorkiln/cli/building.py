"""The commands `compile` and `run`."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.options import AsJson, Build, Inputs, ModelFile, one_of, with_build_options
from tensorkiln.errors import ModelError, ToolchainError

if TYPE_CHECKING:
    from tensorkiln.codegen.emit import Manifest
    from tensorkiln.options import Observer
    from tensorkiln.runtime.footprint import Footprint
    from tensorkiln.tools.costs import Costs
    from tensorkiln.tools.subject import Subject


def prepare(
    model: Path, inputs: Path | None, build: Build, observer: "Observer", **settings: str | None
) -> "tuple[Subject, dict[str, Any] | None]":
    """The model with its options, and the user's inputs other than those fixed by --const."""
    from tensorkiln.tools.archives import read_inputs
    from tensorkiln.tools.subject import Subject
    from tensorkiln.tools.tune import tuned

    subject = Subject(model, build.options(model, None, **settings), observer)
    given = None if inputs is None else read_inputs(inputs, subject.input_types)
    for name in subject.options.bindings.consts:
        if given and given.pop(name, None) is not None:
            observer.note(f"{name!r} in {inputs} is ignored, since --const fixes it")
    options = build.options(model, given, **settings)
    if build.tune or build.tuning:
        options = tuned(
            model, options, observer, tune=build.tune, record=build.tuning, inputs=given
        )
    return Subject(model, options, observer), given


@with_build_options
def compile(
    model: ModelFile,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the C.")
    ],
    build: Build,
    name: Annotated[
        str | None,
        typer.Option(
            "--name",
            metavar="NAME",
            help="The prefix of files and symbols. Default: the file's stem.",
        ),
    ] = None,
    testbench: Annotated[
        bool, typer.Option("--testbench", help="Add a C program that checks the results.")
    ] = False,
    inputs: Inputs = None,
    weights: Annotated[
        str | None,
        typer.Option(
            metavar="source|incbin|file",
            help="Default: source; above 4 MB incbin, except for portable.",
            autocompletion=one_of("source", "incbin", "file"),
        ),
    ] = None,
    dump: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write each stage of the compiler as text.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Write a model as C, and print what it costs."""
    from tensorkiln.files import refuse_overwriting
    from tensorkiln.runtime.footprint import Footprint
    from tensorkiln.runtime.publishing import publish, tuning_record
    from tensorkiln.runtime.webassembly import packaged
    from tensorkiln.tools.costs import Costs
    from tensorkiln.tools.verify.verification import add_testbench

    with terminal.observing(dump) as observer, tempfile.TemporaryDirectory() as scratch:
        subject, given = prepare(model, inputs, build, observer, name=name, weights=weights)
        sources = [*subject.files, *build.files, *filter(None, [inputs])]
        compiled, excesses = subject.fit.model, subject.fit.excesses
        costs = Costs.of(compiled.manifest)
        manifest, built = compiled.manifest, Footprint()
        if not excesses:
            compiled = add_testbench(subject, Path(scratch), given) if testbench else compiled
            observer.progress("Building the C")
            folder, manifest = packaged(compiled.folder, compiled.manifest)
            for file in manifest.files:
                # A record can be used in place: the new one has all of its plans.
                reused = build.tuning if file == tuning_record(manifest) else None
                refuse_overwriting(output / file, [x for x in sources if x != reused])
            publish(folder, manifest, output)
            built = _footprint(folder, manifest, observer)

    if as_json:
        written = None if excesses else str(output)
        result = {"folder": written, "over_budget": excesses, **terminal.fields(costs)}
        result["read_from"] = [file.absolute().as_posix() for file in sources]
        terminal.print_json(result | terminal.fields(built) | manifest.as_json())
    else:
        _print_costs(manifest, costs, built)
        if not excesses:
            print(f"\nWrote {len(manifest.files)} files to {output}.")
    for excess in excesses:
        terminal.say("error", excess)
    if excesses:
        raise typer.Exit(terminal.Status.FAILED)


def _footprint(folder: Path, manifest: "Manifest", observer: "Observer") -> "Footprint":
    from tensorkiln.runtime.footprint import Footprint, footprint

    try:
        return footprint(folder, manifest)
    except ToolchainError as error:
        observer.note(f"the stack and the code size are not known, since {error}")
        return Footprint()


def _print_costs(manifest: "Manifest", costs: "Costs", built: "Footprint") -> None:
    rows = [("model", f"{manifest.name}, for {manifest.target}")]
    for port in manifest.ports:
        role = "state" if port.source else "input" if port in manifest.inputs else "output"
        kind = f"{port.container.kind} {port.dtype}" if port.container else port.dtype
        rows.append((role, f"{port.name}: {kind}[{', '.join(map(str, port.shape))}]"))
    rows += [("dimension", f"{dim.name}: {dim.min}..{dim.max}") for dim in manifest.dims]
    rows.append(("RAM", costs.ram_text))
    if built.stack_bytes is not None:
        rows.append(("stack", f"{built.stack_bytes:,} bytes more, at most"))
    rows.append(("weights", f"{costs.weight_bytes:,} bytes ({manifest.weights})"))
    if built.code_bytes is not None:
        rows.append(("code", f"{built.code_bytes:,} bytes"))
    rows.append(("operations", f"{costs.operations:,} in {len(manifest.kernels)} kernels"))
    for label, text in rows:
        print(f"{label:11} {terminal.one_line(text)}")


@with_build_options
def run(
    model: Annotated[
        Path, typer.Argument(metavar="MODEL", help="The model file, or a compiled folder.")
    ],
    build: Build,
    inputs: Annotated[
        Path | None, typer.Option(metavar="IN.npz", help="Arrays by input name.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="OUT.npz", help="Default: print the outputs."),
    ] = None,
    reference: Annotated[
        bool, typer.Option("--reference", help="Use the NumPy evaluator, and no C compiler.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Compile a model and run it on arrays."""
    from tensorkiln.files import refuse_overwriting
    from tensorkiln.tools import archives

    is_compiled = model.is_dir() or model.suffix == ".json"
    if is_compiled and (reference or build != Build()):
        raise ModelError(f"{model} is compiled already", "To change options, give the model file.")
    with terminal.observing() as observer:
        if is_compiled:
            outputs, sources = _run_folder(model, inputs, observer)
        else:
            subject, given = prepare(model, inputs, build, observer)
            execute = subject.evaluate if reference else subject.run
            outputs, sources = execute(given or {}), subject.files
    arrays = archives.flattened(outputs)
    if output is not None:
        refuse_overwriting(output, [*sources, *build.files, inputs])
        archives.write_arrays(output, arrays)
    _print_outputs(arrays, output, as_json)


def _run_folder(
    folder: Path, inputs: Path | None, observer: "Observer"
) -> tuple[dict[str, Any], list[Path]]:
    from tensorkiln import api
    from tensorkiln.tools.archives import read_inputs
    from tensorkiln.tools.calls import call
    from tensorkiln.tools.subject import built

    model = api.load(folder)
    ports = model.manifest.inputs + model.manifest.states
    types = {port.name: port.element_type.numpy for port in ports}
    given = {} if inputs is None else read_inputs(inputs, types)
    outputs = call(built(model, observer), given)
    place = folder if folder.is_dir() else folder.parent
    return outputs, [place / x for x in model.manifest.files]


def _print_outputs(arrays: dict[str, Any], file: Path | None, as_json: bool) -> None:
    entries = [
        {"name": name, "dtype": array.dtype.name, "shape": list(array.shape)}
        | ({"values": array.tolist()} if as_json and file is None else {})
        for name, array in arrays.items()
    ]
    if as_json:
        terminal.print_json({"file": file and str(file), "outputs": entries})
        return
    for entry, array in zip(entries, arrays.values(), strict=True):
        print(terminal.one_line("{name}: {dtype}{shape}".format(**entry)))
        if file is None:
            print(array)
