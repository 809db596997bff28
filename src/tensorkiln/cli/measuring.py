"""The commands `verify` and `bench`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

import typer

from tensorkiln.cli import terminal
from tensorkiln.cli.building import prepare, subjects_of
from tensorkiln.cli.data_options import DataOptions
from tensorkiln.cli.options import (
    AsJson,
    Build,
    Inputs,
    ModelFiles,
    OneEntry,
    listed,
    one_of,
    with_build_options,
)

if TYPE_CHECKING:
    from tensorkiln.tools.bench.benchmark import Benchmark
    from tensorkiln.tools.bench.emulation import Emulation, KernelCost
    from tensorkiln.tools.bench.profile import Profile
    from tensorkiln.tools.verify.comparison import Difference
    from tensorkiln.tools.verify.divergence import NodeReport
    from tensorkiln.tools.verify.verification import Verdict

_DIFFERENCE = ("rule", ">max error", ">limit", ">RMS error", ">cosine", ">max ULP", "result")
_WIDEST_NODES = 60


@with_build_options
def verify(
    models: ModelFiles,
    build: Build,
    reading: DataOptions,
    entry: OneEntry = None,
    inputs: Inputs = None,
    against: Annotated[
        str | None,
        typer.Option(
            metavar="ORACLE",
            autocompletion=one_of("onnxruntime", "reference", "litert", "tflm", "pytorch"),
            help="onnxruntime, reference, litert, tflm or pytorch. Default: ONNX Runtime if it is "
            "installed, and for a .pt2 file PyTorch too.",
        ),
    ] = None,
    per_node: Annotated[
        bool, typer.Option("--per-node", help="Compare every node; name the first that diverges.")
    ] = False,
    sanitize: Annotated[
        bool, typer.Option("--sanitize", help="Also run under ASan and UBSan.")
    ] = False,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Seeds the inputs.")] = 0,
    as_json: AsJson = False,
) -> None:
    """Compare the C with another runtime or the evaluator."""
    from tensorkiln.tools.verify import verification

    with terminal.observing() as observer:
        job, given = prepare(models, inputs, build, observer, reading, entry)
        with subjects_of(job, entry) as subjects:
            verdict = verification.verify_each(
                subjects,
                given,
                against,
                given.later,
                seed=seed,
                sanitize=sanitize,
                per_node=per_node,
            )
    if as_json:
        terminal.print_json(terminal.fields(verdict))
    else:
        _print_verdict(verdict)
    if not verdict.passed:
        raise typer.Exit(terminal.Status.FAILED)


def _print_verdict(verdict: "Verdict") -> None:
    if verdict.per_node is not None:
        _print_nodes(verdict.per_node)
    rows = [(x.place, each.name, *_figures(each)) for x in verdict.trials for each in x.outputs]
    terminal.print_table(("trial", "output", *_DIFFERENCE), rows)
    for trial in verdict.trials:
        if trial.problem:
            print(terminal.printable(f"\n{trial.place}: {trial.problem}"))
    print(f"\n{verdict.summary}")


def _print_nodes(report: "NodeReport") -> None:
    rows = [(each.node, *_figures(each.difference)) for each in report.nodes]
    terminal.print_table(("node", *_DIFFERENCE), rows)
    print(f"\nThe nodes were compared with {report.against}.", end=" ")
    if report.first_diverging is None:
        print("No node diverges.\n")
    else:
        when = ", once it is fused with the nodes before it" * report.only_when_fused
        print(terminal.printable(f"The first to diverge is {report.first_diverging}{when}.\n"))


def _figures(difference: "Difference") -> Sequence[object]:
    result = "ok"
    if not difference.passed:
        place = f" at {difference.worst_at}" if difference.worst_at else ""
        result = f"FAIL{place} {difference.problem}".rstrip()
    error, limit = _shown(difference.max_error, ".2e"), _shown(difference.limit, ".2e")
    rms, cosine = _shown(difference.rms_error, ".1e"), _shown(difference.cosine, ".7f")
    return difference.rule, error, limit, rms, cosine, difference.max_ulp, result


def _shown(number: float | None, form: str) -> str:
    return "" if number is None else format(number, form)


@with_build_options
def bench(
    models: ModelFiles,
    build: Build,
    reading: DataOptions,
    entry: OneEntry = None,
    inputs: Inputs = None,
    against: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PEER,...",
            autocompletion=one_of("onnxruntime", "openvino", "ncnn", "litert", "none"),
            help="Of onnxruntime, openvino, ncnn and litert, or none. Default: ONNX Runtime.",
        ),
    ] = None,
    per_kernel: Annotated[
        bool, typer.Option("--per-kernel", help="Time each kernel against the machine's limits.")
    ] = False,
    seconds: Annotated[float, typer.Option(metavar="S", min=0, help="How long to time.")] = 2.0,
    as_json: AsJson = False,
) -> None:
    """Time a model beside other runtimes, taking turns in one process."""
    from tensorkiln.tools.bench.benchmark import benchmark

    peers = None if against is None else [name for name in listed(against) if name != "none"]
    with terminal.observing() as observer:
        job, given = prepare(models, inputs, build, observer, reading, entry)
        with subjects_of(job, entry) as subjects:
            results = {
                x.entry: benchmark(
                    x, given.get(x.entry), peers, seconds=seconds, per_kernel=per_kernel
                )
                for x in subjects
            }
    passed = all(result.passed for result in results.values())
    if as_json:
        fields = {name: {"passed": x.passed, **terminal.fields(x)} for name, x in results.items()}
        terminal.print_json(fields.get("") or {"passed": passed, "entries": fields})
    for result in () if as_json else terminal.by_entry(results):
        if result.profile is not None:
            _print_profile(result.profile)
        if result.emulation is None:
            _print_timings(result)
        else:
            _print_emulation(result, result.emulation)
    if not passed:
        terminal.say("error", "no peer gets the same results. `tensorkiln verify` says more.")
        raise typer.Exit(terminal.Status.FAILED)


def _print_timings(result: "Benchmark") -> None:
    rows = [
        (
            timing.runtime,
            timing.seconds and terminal.duration(timing.seconds),
            timing.ratio and f"{timing.ratio:.2f}x",
            "agree" if timing.agrees else timing.problem,
        )
        for timing in result.timings
    ]
    terminal.print_table(("runtime", ">median", ">time over ours", "results"), rows)
    shapes = "".join(f", {name}{shape}" for name, shape in result.shapes.items())
    threads = terminal.counted(result.threads, "thread")
    print(terminal.printable(f"\n{result.target}, {threads}{shapes}"))


def _print_emulation(result: "Benchmark", found: "Emulation") -> None:
    def cost(each: "Emulation | KernelCost") -> str:
        counted = each.instructions is not None
        return f"{each.instructions:,}" if counted else terminal.duration(each.seconds or 0)

    unit = "time" if found.instructions is None else "instructions"
    if found.kernels:
        rows = [
            (
                kernel.function,
                kernel.schedule,
                cost(kernel),
                f"{kernel.share:.1%}",
                f"{kernel.operations:,}",
                _listed_nodes(kernel.nodes),
            )
            for kernel in found.kernels
        ]
        headings = ("kernel", "schedule", f">{unit}", ">share", ">operations", "nodes")
        terminal.print_table(headings, rows)
        print()
    facts = [("target", f"{result.target}, under {found.runner}"), (unit, cost(found))]
    facts += [("stack", f"{found.stack_bytes:,} bytes")] if found.stack_bytes is not None else []
    facts += [(x.runtime, "agrees" if x.agrees else x.problem) for x in result.timings[1:]]
    for label, text in facts:
        print(f"{label:13} {terminal.printable(text)}")
    if found.caveat:
        print(f"\n{found.caveat}")


def _print_profile(profile: "Profile") -> None:
    rows = [
        (
            kernel.function,
            kernel.schedule,
            terminal.duration(kernel.seconds),
            f"{kernel.share:.1%}",
            f"{kernel.gflops:.1f}",
            f"{kernel.gigabytes_per_second:.1f}",
            f"{kernel.fraction:4.0%} of {kernel.ceiling}",
            _listed_nodes(kernel.nodes),
        )
        for kernel in profile.kernels
    ]
    headings = ("kernel", "schedule", ">time", ">share", ">GFLOP/s", ">GB/s", "reaches", "nodes")
    terminal.print_table(headings, rows)
    print(f"\nThe measured peak is {profile.peak_gflops:.1f} GFLOP/s.\n")


def _listed_nodes(nodes: Sequence[str]) -> str:
    return terminal.shortened(", ".join(nodes), _WIDEST_NODES)
