"""The commands that write ONNX, `optimize` and `export`, and the list of `patterns`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.options import AsJson, Plugins, listed, patterns_with

if TYPE_CHECKING:
    from tensorkiln.rewrite import Report

_MOST_NEAR_MATCHES = 10


def optimize(
    model: Annotated[Path, typer.Argument(help="The ONNX or .tflite file to read.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    opset: Annotated[
        int | None, typer.Option(help="Raise the model's opset, so that more patterns apply.")
    ] = None,
    only: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN,...", help="Apply only these patterns.")
    ] = None,
    skip: Annotated[
        list[str] | None, typer.Option(metavar="PATTERN,...", help="Leave out these patterns.")
    ] = None,
    exact: Annotated[
        bool,
        typer.Option("--exact", help="Allow no change to the arithmetic except the order of sums."),
    ] = False,
    stop_after: Annotated[
        int | None, typer.Option(metavar="N", help="Stop after N rewrites, to find a bad one.")
    ] = None,
    explain: Annotated[
        str | None, typer.Option(metavar="PATTERN", help="Say where and why it nearly matched.")
    ] = None,
    plugin: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Rewrite a graph into fewer, larger operators. The result is standard ONNX."""
    from tensorkiln.rewrite import rewrite_file

    report = rewrite_file(
        model,
        output,
        patterns=patterns_with(plugin),
        opset=opset,
        only=listed(only),
        skip=listed(skip),
        exact=exact,
        stop_after=stop_after,
        explain=explain,
    )
    if report.unsettled:
        names = ", ".join(report.unsettled)
        terminal.say("note", f"stopped {names}, which kept rewriting the results")
    if as_json:
        terminal.print_json(report.as_json())
        return
    _print_counts(report)
    if explain:
        _print_near_matches(report, explain)


def patterns(
    name: Annotated[str | None, typer.Argument(help="Show this pattern's example.")] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Print the built-in patterns with their drawings.")
    ] = False,
    plugin: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """List the patterns that `optimize` and the compiler apply."""
    from tensorkiln.rewrite import catalogue

    entries = catalogue.entries(patterns_with(plugin), name)
    if as_json:
        terminal.print_json({"patterns": entries})
    elif markdown:
        print(catalogue.markdown(), end="")
    elif name:
        print(entries[0]["summary"])
        for side, lines in entries[0].get("example", {}).items():
            print(f"\n{side}:", *lines, sep="\n  ")
    else:
        width = max(len(entry["name"]) for entry in entries)
        print(f"{'pattern':{width}}  opset  what it does")
        for entry in entries:
            print(f"{entry['name']:{width}}  {entry['opset']:5}  {entry['summary']}")


def _print_counts(report: "Report") -> None:
    rows = [*report.counts.most_common(), ("dead nodes", report.dead_nodes)]
    width = max(len(name) for name, _ in rows)
    for name, count in rows:
        print(f"{name:{width}}  {count:6}")
    print(f"\n{report.nodes_before} nodes became {report.nodes_after}.")
    if report.stopped and report.steps:
        last = report.steps[-1]
        print(f"Stopped after rewrite {len(report.steps)}: {last.name} at {last.node}.")


def _print_near_matches(report: "Report", name: str) -> None:
    near_matches = report.near_matches
    print(f"\n{name} fired {report.counts[name]} times; near matches left: {len(near_matches)}")
    for near in near_matches[:_MOST_NEAR_MATCHES]:
        print(f"  {near.matched} nodes matched, ending in {near.end}")
        print(terminal.one_line(f"    at {near.node}: {near.reason}"))
    if len(near_matches) > _MOST_NEAR_MATCHES:
        print("  --json lists the rest")


def export(
    program: Annotated[Path, typer.Argument(help="The .pt2 file that torch.export.save wrote.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The ONNX file to write.")],
    opset: Annotated[int, typer.Option(help="From 9 to the newest.")] = 21,
    input_names: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Rename the inputs, in order.")
    ] = None,
    output_names: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Rename the outputs, in order.")
    ] = None,
    plugin: Plugins = None,
    as_json: AsJson = False,
) -> None:
    """Translate a PyTorch program to ONNX."""
    from tensorkiln import api

    patterns_with(plugin)
    model = api.export(
        program,
        opset=opset,
        input_names=listed(input_names),
        output_names=listed(output_names),
        path=output,
    )
    inputs, outputs = ([x.name for x in each] for each in (model.graph.input, model.graph.output))
    nodes = len(model.graph.node)
    if as_json:
        summary = {"opset": opset, "nodes": nodes, "inputs": inputs, "outputs": outputs}
        terminal.print_json({"file": str(output), **summary})
    else:
        print(f"{output}: {nodes} nodes at opset {opset}")
        print("inputs  ", terminal.one_line(", ".join(inputs)))
        print("outputs ", terminal.one_line(", ".join(outputs)))
