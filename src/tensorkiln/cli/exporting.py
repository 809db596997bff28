"""The command `export`."""

from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.options import AsJson, Plugins, listed, patterns_with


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
