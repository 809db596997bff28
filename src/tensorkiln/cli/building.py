"""The commands `compile` and `run`."""

import functools
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.data_options import DataOptions, data_files
from tensorkiln.cli.options import (
    AsJson,
    Build,
    Inputs,
    ModelFiles,
    OneEntry,
    one_of,
    sources,
    valued,
    with_build_options,
)
from tensorkiln.errors import ModelError, ToolchainError

if TYPE_CHECKING:
    from tensorkiln.codegen.emit import Manifest
    from tensorkiln.options import Observer
    from tensorkiln.runtime import Model
    from tensorkiln.runtime.footprint import Footprint
    from tensorkiln.tools.costs import Costs
    from tensorkiln.tools.subject import Job, Subject


class Given(dict[str, dict[str, Any]]):
    """The first call's arrays, by entry and then by input."""

    # The calls after it, if --inputs holds several samples for one entry.
    later: Sequence[dict[str, Any]] = ()


Name = Annotated[
    str | None,
    valued("--name", "NAME", "The prefix of files and symbols. Default: the file's stem."),
]
Testbench = Annotated[
    bool, typer.Option("--testbench", help="Add a C program that checks the results.")
]
WeightsMode = Annotated[
    str | None,
    valued(
        "--weights",
        "source|incbin|file",
        "Default: source; above 4 MB incbin, except for portable.",
        autocompletion=one_of("source", "incbin", "file"),
    ),
]
Dump = Annotated[Path | None, valued("--dump", "DIR", "Write each stage of the compiler as text.")]


def prepare(
    models: list[str],
    inputs: Path | None,
    build: Build,
    observer: "Observer",
    reading: DataOptions | None = None,
    entry: str | None = None,
    **named: str | None,
) -> "tuple[Job, Given]":
    """The models with their options, and the user's inputs other than those fixed by --const."""
    from tensorkiln.tools.data.inputs import read_calls
    from tensorkiln.tools.subject import Job
    from tensorkiln.tools.tune import tuned

    source, arrays, later = sources(models), None, list[dict[str, Any]]()
    job = Job(source, build.options(source, None, **named), observer)
    if inputs is not None:
        entries = job.signatures if entry is None else [_require_entry(entry, job.signatures)]
        signatures = [job.signatures[each] for each in entries]
        conversion = (reading or DataOptions()).conversion()
        arrays, *later = read_calls(inputs, signatures, conversion, observer.note)
    for name in job.options.bindings.consts:
        if arrays and arrays.pop(name, None) is not None:
            observer.note(f"{name!r} in {inputs} is ignored, since --const fixes it")
    options, given = build.options(source, arrays, **named), Given(job.divide(arrays))
    given.later = later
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
    reading: DataOptions,
    name: Name = None,
    testbench: Testbench = False,
    inputs: Inputs = None,
    weights: WeightsMode = None,
    dump: Dump = None,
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
        job, given = prepare(models, inputs, build, observer, reading, name=name, weights=weights)
        read = [*job.files, *build.files, *data_files(inputs)]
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
        # A stream's states are many, and none is the user's to set.
        for port in function.inputs + function.outputs if function.stream else function.ports:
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
    reading: DataOptions,
    entry: OneEntry = None,
    inputs: Annotated[
        Path | None, typer.Option(metavar="DATA", help="Arrays by input name, or samples.")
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
    from tensorkiln.tools.data.inputs import joined_results

    model = Path(models[0])
    is_compiled = len(models) == 1 and (model.is_dir() or model.suffix == ".json")
    if is_compiled and (reference or build != Build()):
        raise ModelError(f"{model} is compiled already", "To change options, give the model file.")
    with terminal.observing() as observer:
        if is_compiled:
            outputs, read = _run_folder(model, entry, inputs, reading, observer)
        else:
            job, given = prepare(models, inputs, build, observer, reading, entry)
            with job.subjects() as subjects:
                by_entry = {each.entry: each for each in subjects}
                subject = by_entry[_require_entry(entry, by_entry)]
                calls, read = [given.get(subject.entry, {}), *given.later], job.files
                if reference:
                    own = {name: state.source for name, state in subject.own_states.items()}
                    outputs = joined_results(subject.evaluate, calls, own)
                else:
                    outputs = _run(subject.compiled, calls, observer)
    arrays = archives.flattened(outputs)
    if output is not None:
        refuse_overwriting(output, [*read, *build.files, *data_files(inputs)])
        archives.write_arrays(output, arrays)
    _print_outputs(arrays, output, as_json)


def _run_folder(
    folder: Path, entry: str | None, inputs: Path | None, reading: DataOptions, observer: "Observer"
) -> tuple[dict[str, Any], list[Path]]:
    from tensorkiln.runtime.loading import load
    from tensorkiln.tools.data.inputs import Signature, read_calls

    model = load(folder)
    if name := _require_entry(entry, model.entries or [""]):
        model = model[name]
    signatures, calls = [Signature.of_manifest(model.manifest)], [dict[str, Any]()]
    if inputs is not None:
        calls = read_calls(inputs, signatures, reading.conversion(), observer.note)
    outputs = _run(model, calls, observer)
    place = folder if folder.is_dir() else folder.parent
    return outputs, [place / x for x in model.manifest.files]


def _run(model: "Model", calls: list[dict[str, Any]], observer: "Observer") -> dict[str, Any]:
    from tensorkiln.tools.calls import call
    from tensorkiln.tools.data.inputs import joined_results
    from tensorkiln.tools.subject import built

    states = {port.name: port.source for port in model.manifest.states}
    return joined_results(functools.partial(call, built(model, observer)), calls, states)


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
