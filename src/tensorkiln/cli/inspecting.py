"""The command `inspect`."""

import shutil
import textwrap
from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.building import prepare, subjects_of
from tensorkiln.cli.data_options import DataOptions, data_files
from tensorkiln.cli.options import AsJson, Build, Inputs, ModelFiles, OneEntry, with_build_options
from tensorkiln.errors import InputError

if TYPE_CHECKING:
    from tensorkiln.tools.costs import Costs
    from tensorkiln.tools.inspect import Inspection
    from tensorkiln.tools.inspect.kernels import Kernel
    from tensorkiln.tools.subject import Job

_MOST_ROWS = 10
_WIDEST_LINE = 100
_WIDEST_OPERATORS = 44


@with_build_options
def inspect(
    models: ModelFiles,
    build: Build,
    reading: DataOptions,
    entry: OneEntry = None,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write the full report, as one page.")
    ] = None,
    profile: Annotated[
        bool, typer.Option("--profile", help="Build the C, and time each kernel.")
    ] = False,
    inputs: Inputs = None,
    float_model: Annotated[
        Path | None,
        typer.Option(
            "--float", metavar="FLOAT.onnx", help="Measure each layer's error against this."
        ),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(metavar="DATA", help="The samples for --float, as in quantize."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Show a model's interface, costs and unsupported nodes."""
    from tensorkiln.files import refuse_overwriting
    from tensorkiln.tools import inspect as report
    from tensorkiln.tools.subject import Job

    if (float_model is None) != (data is None):
        raise InputError("--float and --data go together: the float model, and samples for it")
    results = {}
    with terminal.observing() as observer:
        job, given = prepare(models, inputs, build, observer, reading, entry)
        with subjects_of(job, entry) as subjects:
            pages = _pages(html, [each.entry for each in subjects])
            for page in pages.values():
                originals = Job(float_model, job.options).files if float_model else []
                refuse_overwriting(
                    page, [*job.files, *originals, *build.files, *data_files(inputs, data)]
                )
            for subject in subjects:
                results[subject.entry] = found = report.inspect(subject)
                if profile and found.error is None:
                    report.add_profile(found, subject, given.get(subject.entry))
                if float_model and data and found.error is None:
                    report.add_quantization_error(
                        found, subject, float_model, data, reading.conversion()
                    )
                if html is not None:
                    observer.progress("Writing the page")
                    report.write_page(found, pages[subject.entry])
        compiles = all(found.error is None for found in results.values())
        is_part = "" not in results or len(job.options.targets) > 1
        whole = _costs_of(job) if compiles and is_part else None

    if as_json:
        written = {name: str(page) for name, page in pages.items()}
        each = {name: x.as_json() | {"html": written.get(name)} for name, x in results.items()}
        document = each.get("") or {"compiles": compiles, "entries": each}
        terminal.print_json(document | (terminal.fields(whole) if whole else {}))
    else:
        for found in terminal.by_entry(results):
            _print_summary(found)
            _print_heaviest(found)
            _print_noisiest(found)
            _print_unsupported(found)
        if whole:
            print(f"\nThe whole build has {whole.weight_bytes:,} bytes of weights.")
            print(f"Its RAM is {whole.ram_text}.")
        if pages:
            print(f"\nWrote {', '.join(map(str, pages.values()))}.")
    _exit_on_faults(results)


def _pages(html: Path | None, entries: list[str]) -> dict[str, Path]:
    """Each of several entries has a page of its own."""
    if html is None:
        return {}
    return {x: html.with_stem(f"{html.stem}.{x}") if entries[1:] else html for x in entries}


def _costs_of(job: "Job") -> "Costs":
    from tensorkiln.tools.costs import Costs

    return Costs.of(job.fit.model.manifest)


def _exit_on_faults(results: Mapping[str, "Inspection"]) -> None:
    faulty = {entry: found for entry, found in results.items() if found.error is not None}
    for entry, found in faulty.items():
        refused = terminal.counted(sum(len(x.nodes) for x in found.unsupported), "unsupported node")
        verdict = f"the model does not compile: it has {refused}."
        place = f"the entry {entry}: " * bool(entry)
        terminal.say("error", place + (str(found.error) if found.has_other_fault else verdict))
    if faulty:
        raise typer.Exit(terminal.Status.USAGE)
    excesses = dict.fromkeys(x for found in results.values() for x in found.over_budget)
    for excess in excesses:
        terminal.say("error", excess)
    if excesses:
        raise typer.Exit(terminal.Status.FAILED)


def _print_summary(found: "Inspection") -> None:
    source, costs = found.source, found.costs
    rows = [
        ("model", f"{source.file}, for {found.target}"),
        ("made by", source.producer),
        ("opsets", ", ".join(f"{domain} {version}" for domain, version in source.opsets.items())),
    ]
    roles = {"input": found.inputs, "state": found.states, "output": found.outputs}
    rows += [(role, f"{x.name}: {x.type}") for role, ports in roles.items() for x in ports]
    rows += [("dimension", f"{dim.name}: {dim.min}..{dim.max}") for dim in found.dims]
    stored = f"{source.parameter_bytes:,} bytes in the file"
    rows += [
        ("nodes", f"{source.nodes:,}: {_tally(source.operators)}"),
        ("patterns", _tally({each.name: len(each.at) for each in found.patterns})),
        ("parameters", f"{_tally(source.parameters) or 'none'}; {stored}"),
    ]
    if costs is not None:
        work = f"{costs.operations:,} in {terminal.counted(len(found.kernels), 'kernel')}"
        if any(kernel.in_loop and kernel.operations for kernel in found.kernels):
            work += ", with each loop counted once"
        rows += [
            ("weights", f"{costs.weight_bytes:,} bytes, as packed for the kernels"),
            ("RAM", costs.ram_text),
            ("arena", _fullest(found)),
            (
                "in float",
                _tally(Counter(x.operator for x in found.nodes if x.label in found.float_nodes)),
            ),
            ("operations", work),
        ]
    if found.measure == "instructions":
        rows.append(("executes", f"{sum(_costs(found)):,} instructions"))
    elif found.measure == "seconds":
        time = terminal.duration(sum(_costs(found)))
        if found.peak_gflops:
            time += f"; the measured peak is {found.peak_gflops:.1f} GFLOP/s"
        rows.append(("time", time))
    for label, text in rows:
        if text:
            _print_wrapped(f"{label:12}", text)


def _fullest(found: "Inspection") -> str:
    if not found.buffers:
        return ""
    position = found.arena_in_use.index(most := max(found.arena_in_use))
    return f"fullest in kernel {position} ({_operators(found.kernels[position])}): {most:,} bytes"


def _costs(found: "Inspection") -> list[float]:
    return [getattr(kernel, found.measure) or 0 for kernel in found.kernels]


def _print_heaviest(found: "Inspection") -> None:
    costs = _costs(found)
    if not (total := sum(costs)):
        return
    rows = []
    for position in sorted(range(len(costs)), key=lambda each: -costs[each])[:_MOST_ROWS]:
        kernel = found.kernels[position]
        rows.append(
            (
                position,
                kernel.schedule,
                f"{costs[position] / total:.1%}",
                kernel.seconds and terminal.duration(kernel.seconds),
                kernel.instructions and f"{kernel.instructions:,}",
                kernel.rates and f"{kernel.rates.fraction:4.0%} of {kernel.rates.ceiling}",
                f"{kernel.operations:,}",
                f"{kernel.bytes:,}",
                _operators(kernel),
            )
        )
    print()
    figures = (">share", ">time", ">instructions", "reaches", ">operations", ">bytes")
    terminal.print_table((">kernel", "schedule", *figures, "fused operators"), rows)
    _print_rest(len(costs), "heaviest")


def _print_noisiest(found: "Inspection") -> None:
    if not found.quantization:
        return
    noisiest = sorted(found.quantization, key=lambda each: each.sqnr_db)[:_MOST_ROWS]
    rows = [
        (each.op_type, f"{each.sqnr_db:.1f} dB", f"{each.cosine:.5f}", each.layer)
        for each in noisiest
    ]
    print()
    terminal.print_table(("operator", ">signal to noise", ">cosine", "layer"), rows)
    _print_rest(len(found.quantization), "noisiest")


def _print_rest(total: int, which: str) -> None:
    if total > _MOST_ROWS:
        print(f"These are the {_MOST_ROWS} {which}. --html and --json have all {total:,}.")


def _print_unsupported(found: "Inspection") -> None:
    for each in found.unsupported:
        advice, *code = each.remedy.split("\n")
        print()
        _print_wrapped("unsupported ", f"{each.operator}: {each.reason}")
        _print_wrapped(f"  {'nodes':10}", ", ".join(map(repr, each.nodes)))
        _print_wrapped(f"  {'remedy':10}", advice)
        for line in code:
            print(f"{'':14}{terminal.one_line(line)}")


def _print_wrapped(label: str, text: str) -> None:
    width = max(min(shutil.get_terminal_size((_WIDEST_LINE, 0)).columns, _WIDEST_LINE), 40)
    wrapper = textwrap.TextWrapper(
        width, label, " " * len(label), break_long_words=False, break_on_hyphens=False
    )
    print(wrapper.fill(terminal.one_line(text)))


def _operators(kernel: "Kernel") -> str:
    return terminal.shortened(kernel.operators, _WIDEST_OPERATORS)


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {name}" for name, count in counts.items())
