"""The commands `compile` and `run`."""

import tempfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.options import (
    AsJson,
    Build,
    Inputs,
    ModelFiles,
    OneEntry,
    one_of,
    sources,
    with_build_options,
)
from tensorkiln.errors import ModelError, ToolchainError

if TYPE_CHECKING:
    from tensorkiln.codegen.emit import Manifest
    from tensorkiln.options import Observer
    from tensorkiln.runtime.footprint import Footprint
    from tensorkiln.tools.costs import Costs
    from tensorkiln.tools.subject import Job, Subject

# Arrays by entry, and then by input.
Given = dict[str, dict[str, Any]]


def prepare(
    models: list[str], inputs: Path | None, build: Build, observer: "Observer", **named: str | None
) -> "tuple[Job, Given]":
    """The models with their options, and the user's inputs other than those fixed by --const."""
    from tensorkiln.tools.archives import read_inputs
    from tensorkiln.tools.subject import Job
    from tensorkiln.tools.tune import tuned

    source, arrays = sources(models), None
    job = Job(source, build.options(source, None, **named), observer)
    if inputs is not None:
        types = {name: x for each in job.input_types.values() for name, x in each.items()}
        arrays = read_inputs(inputs, types)
    for name in job.options.bindings.consts:
        if arrays and arrays.pop(name, None) is not None:
            observer.note(f"{name!r} in {inputs} is ignored, since --const fixes it")
    options, given = build.options(source, arrays, **named), job.divide(arrays)
    if build.tune or build.tuning:
        options = tuned(
            source, options, observer, tune=build.tune, record=build.tuning, inputs=given
        )
    return Job(source, options, observer), given


@contextmanager
def subjects_of(job: "Job", entry: str | None) -> "Iterator[list[Subject]]":
    """Every function of the build, or the one that --entry names."""
    with job.subjects() as subjects:
        if entry is not None:
            _require_entry(entry, [each.entry for each in subjects])
        yield [each for each in subjects if entry in (None, each.entry)]


def _require_entry(entry: str | None, entries: Collection[str]) -> str:
    if (entry or "") not in entries:
        cause = f"the model has no entry {entry!r}" if entry else "the model has entry points"
        raise ModelError(
            cause, f"Give --entry one of {', '.join(entries)}." if any(entries) else "Drop --entry."
        )
    return entry or ""


@with_build_options
def compile(
    models: ModelFiles,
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
    from tensorkiln.tools.verify.verification import add_testbenches

    with terminal.observing(dump) as observer, tempfile.TemporaryDirectory() as scratch:
        job, given = prepare(models, inputs, build, observer, name=name, weights=weights)
        read = [*job.files, *build.files, *filter(None, [inputs])]
        compiled, excesses = job.fit.model, job.fit.excesses
        costs = Costs.of(compiled.manifest)
        manifest, built = compiled.manifest, Footprint()
        if not excesses:
            compiled = add_testbenches(job, Path(scratch), given) if testbench else compiled
            observer.progress("Building the C")
            folder, manifest = packaged(compiled.folder, compiled.manifest)
            for file in manifest.files:
                # A record can be used in place: the new one has all of its plans.
                reused = build.tuning if file == tuning_record(manifest) else None
                refuse_overwriting(output / file, [x for x in read if x != reused])
            publish(folder, manifest, output)
            built = _footprint(folder, manifest, observer)

    if as_json:
        written = None if excesses else str(output)
        result = {"folder": written, "over_budget": excesses, **terminal.fields(costs)}
        result["read_from"] = [file.absolute().as_posix() for file in read]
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
    for function in manifest.functions:
        rows += [("entry", function.entry)] * bool(function.entry)
        for port in function.ports:
            role = "state" if port.source else "input" if port in function.inputs else "output"
            kind = f"{port.container.kind} {port.dtype}" if port.container else port.dtype
            rows.append((role, f"{port.name}: {kind}[{', '.join(map(str, port.shape))}]"))
        rows += [("dimension", f"{dim.name}: {dim.min}..{dim.max}") for dim in function.dims]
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
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL", help="As for compile, or a compiled folder.")
    ],
    build: Build,
    entry: OneEntry = None,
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

    model = Path(models[0])
    is_compiled = len(models) == 1 and (model.is_dir() or model.suffix == ".json")
    if is_compiled and (reference or build != Build()):
        raise ModelError(f"{model} is compiled already", "To change options, give the model file.")
    with terminal.observing() as observer:
        if is_compiled:
            outputs, read = _run_folder(model, entry, inputs, observer)
        else:
            job, given = prepare(models, inputs, build, observer)
            with job.subjects() as subjects:
                by_entry = {each.entry: each for each in subjects}
                subject = by_entry[_require_entry(entry, by_entry)]
                execute = subject.evaluate if reference else subject.run
                outputs, read = execute(given.get(subject.entry, {})), job.files
    arrays = archives.flattened(outputs)
    if output is not None:
        refuse_overwriting(output, [*read, *build.files, inputs])
        archives.write_arrays(output, arrays)
    _print_outputs(arrays, output, as_json)


def _run_folder(
    folder: Path, entry: str | None, inputs: Path | None, observer: "Observer"
) -> tuple[dict[str, Any], list[Path]]:
    from tensorkiln.runtime.loading import load
    from tensorkiln.tools.archives import read_inputs
    from tensorkiln.tools.calls import call
    from tensorkiln.tools.subject import built

    model = load(folder)
    if name := _require_entry(entry, model.entries or [""]):
        model = model[name]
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
