"""The public functions."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias, cast

import onnx
import onnx_ir as ir

from tensorkiln import extending, rewrite
from tensorkiln.codegen.emit import Manifest
from tensorkiln.codegen.emit.text import model_name
from tensorkiln.codegen.plan import Goal
from tensorkiln.codegen.schedules import Machine
from tensorkiln.codegen.targets import variants
from tensorkiln.compiler import compile_model, compile_programs
from tensorkiln.errors import InputError, ModelError
from tensorkiln.files import refuse_overwriting
from tensorkiln.graph import reference
from tensorkiln.importers import ModelSource, load_model, pytorch
from tensorkiln.importers.entries import Sources, check_names, within
from tensorkiln.importers.states import first_values, recorded
from tensorkiln.lower.bindings import Bindings, Extent
from tensorkiln.options import Observer, Options, log
from tensorkiln.rewrite.output import data_file, is_too_large, save
from tensorkiln.runtime import Model, cache
from tensorkiln.runtime.loading import load as load
from tensorkiln.te import Tensor
from tensorkiln.tools import budgets
from tensorkiln.tools.package import Destination, Package
from tensorkiln.tools.subject import Job, Original
from tensorkiln.tools.tune import tuned
from tensorkiln.tools.verify import verification
from tensorkiln.tools.verify.verification import Verdict

if TYPE_CHECKING:
    from torch.export import ExportedProgram
    from torch.nn import Module

    AnyModel: TypeAlias = ModelSource | Module | ExportedProgram


def compile(
    model: AnyModel | Mapping[str, AnyModel],
    *,
    args: object = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    dims: Mapping[str, Extent] | None = None,
    shapes: Mapping[str, Sequence[Extent]] | None = None,
    consts: Mapping[str, Any] | None = None,
    states: Mapping[str, str] | None = None,
    stream: Mapping[str, Extent] | None = None,
    max_size: int | None = None,
    max_string: int | None = None,
    max_sequence: int | None = None,
    target: str = "native",
    threads: int = 1,
    exact: bool = False,
    precision: str = "full",
    optimize_for: str = "speed",
    max_ram: int | None = None,
    max_flash: int | None = None,
    tune: bool = False,
    tuning: str | os.PathLike[str] | None = None,
    name: str | None = None,
    weights: str | None = None,
    patterns: Iterable[rewrite.Pattern] = (),
    dump: str | os.PathLike[str] | None = None,
) -> Model:
    """Compile a model to C. The result can be called, and saved as a folder.

    `dims` fixes named dimensions or gives them ranges, `shapes` does so for whole inputs, and
    `consts` turns inputs into constants. `states` maps an output to the input that it is the next
    value of, and `*` stands for the same text in both. The model's own states need no entry.
    `stream` names a time dimension, and the size of the blocks that it comes in.
    `max_string` is the most bytes in a string, and `max_sequence` tensors in a sequence.
    `patterns` are tried before the built-in ones. `dump` names a folder for every stage's text.
    `tune` chooses each kernel's plan by measuring it, and `tuning` names a record of such choices.
    `optimize_for="ram"` gives up some speed for the least memory. `max_ram` and `max_flash` give up
    only what it takes to fit into so many bytes, or else raise `BudgetError`.
    `precision="half"` lets products be as coarse as those of float16, where that is faster.
    `target` may list several of one family, with commas between, to pick from at run time.
    A PyTorch module needs example inputs: `args`, `kwargs` and `dynamic_shapes` are `export`'s.

    A dict of models gives one build with an entry point for each, and those three are then dicts
    by entry too. The entries share equal weights, and states of one name.
    """
    options = _options(
        model,
        dims=dims,
        shapes=shapes,
        consts=consts,
        states=states,
        stream=stream,
        max_size=max_size,
        max_string=max_string,
        max_sequence=max_sequence,
        target=target,
        threads=threads,
        exact=exact,
        precision=precision,
        optimize_for=optimize_for,
        max_ram=max_ram,
        max_flash=max_flash,
        name=name,
        weights=weights,
        patterns=patterns,
    )
    observer = _observer(dump)
    with _exported(_examples(model, args, kwargs, dynamic_shapes), options) as source:
        if tune or tuning:
            options = tuned(source, options, observer, tune=tune, record=tuning)
        if options.goal.has_budget:
            return budgets.fit(source, options, observer).required()
        return compile_model(source, options, observer)


def verify(
    model: AnyModel | Mapping[str, AnyModel],
    inputs: Mapping[str, Any] | None = None,
    *,
    against: str | None = None,
    seed: int = 0,
    sanitize: bool = False,
    per_node: bool = False,
    args: object = None,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    tune: bool = False,
    tuning: str | os.PathLike[str] | None = None,
    dump: str | os.PathLike[str] | None = None,
    **options: Any,
) -> Verdict:
    """Compile a model and compare the C with an oracle. The result is true if they agree.

    `against` is "onnxruntime", "reference", "litert", "tflm" or "pytorch". The default is ONNX
    Runtime if it is installed, and for a PyTorch model PyTorch too. `inputs` replace seeded ones.
    `per_node` names the first node that diverges, and `sanitize` also runs under ASan and UBSan.
    The other keywords are those of `compile`.
    """
    if not isinstance(inputs, Mapping | None):
        raise InputError("inputs must be a dict from name to array", "Give examples as args=.")
    chosen, observer = _options(model, **options), _observer(dump)
    examples = _examples(model, args, kwargs, dynamic_shapes)
    originals = {
        entry: Original(each.model, each.args, each.kwargs)
        for entry, each in examples.items()
        if pytorch.is_pytorch(each.model)
    }
    with _exported(examples, chosen) as source, _files(source) as paths:
        if tune or tuning:
            chosen = tuned(paths, chosen, observer, tune=tune, record=tuning)
        job = Job(paths, chosen, observer)
        with job.subjects(originals) as subjects:
            return verification.verify_each(
                subjects,
                job.divide(inputs),
                against,
                seed=seed,
                sanitize=sanitize,
                per_node=per_node,
            )


def package(
    model: AnyModel | Mapping[str, AnyModel],
    output: str | os.PathLike[str],
    *,
    kind: str = "library",
    os: str | None = None,
    arch: str | None = None,
    version: str = "0.1.0",
    target: str | None = None,
    name: str | None = None,
    **options: Any,
) -> list[Path]:
    """Build a model into a "library", a "wheel" or a "crate" in `output`, and return its files.

    `os` is "linux", "windows" or "macos", and `arch` is "x86-64" or "aarch64". The default is this
    computer's, with code for every target of its family. The other keywords are those of `compile`.
    """
    wanted = Package(kind, model_name(model, name), version, Destination.of(os, arch, target))
    compiled = compile(model, target=wanted.destination.targets, name=wanted.name, **options)
    return wanted.write(compiled, Path(output))


def _options(
    model: object,
    *,
    dims: Mapping[str, Extent] | None = None,
    shapes: Mapping[str, Sequence[Extent]] | None = None,
    consts: Mapping[str, Any] | None = None,
    states: Mapping[str, str] | None = None,
    stream: Mapping[str, Extent] | None = None,
    target: str = "native",
    threads: int = 1,
    exact: bool = False,
    precision: str = "full",
    optimize_for: str = "speed",
    max_ram: int | None = None,
    max_flash: int | None = None,
    name: str | None = None,
    weights: str | None = None,
    patterns: Iterable[rewrite.Pattern] = (),
    **bounds: Any,
) -> Options:
    return Options(
        name=model_name(model, name),
        machine=Machine.of(target, threads, exact, precision),
        bindings=Bindings(
            dims or {},
            shapes or {},
            consts or {},
            states=states or {},
            stream=stream or {},
            **bounds,
        ),
        weights=weights,
        patterns=tuple(dict.fromkeys((*patterns, *rewrite.BUILT_IN))),
        goal=Goal(optimize_for, max_ram, max_flash),
        targets=variants(target),
    )


class _Example(NamedTuple):
    """A model, and for a PyTorch module what it takes to export it."""

    model: object
    args: object
    kwargs: Any
    dynamic_shapes: Any

    @property
    def needs_export(self) -> bool:
        return pytorch.is_pytorch(self.model) or any(each is not None for each in self[1:])


def _examples(model: object, *tracing: Any) -> dict[str, _Example]:
    """By entry. A model that is given alone has the empty name."""
    if not isinstance(model, Mapping):
        return {"": _Example(model, *tracing)}
    check_names(model)
    for keyword, given in zip(_Example._fields[1:], tracing, strict=True):
        if given is not None and not (isinstance(given, Mapping) and given.keys() <= model.keys()):
            raise InputError(f"{keyword} must be a dict by entry: {', '.join(model)}")
    return {x: _Example(model[x], *((each or {}).get(x) for each in tracing)) for x in model}


@contextmanager
def _exported(examples: Mapping[str, _Example], options: Options) -> Iterator[Sources]:
    """Each PyTorch model as an ONNX file, and any other model as it is."""

    def traced(entry: str, variables: Collection[str] = ()) -> ir.Model:
        model, args, kwargs, shapes = examples[entry]
        ranges = options.bindings.ranges
        with within(entry):
            return pytorch.export(
                model, args, kwargs, dynamic_shapes=shapes, ranges=ranges, variables=variables
            )

    graphs = {entry: traced(entry) for entry, each in examples.items() if each.needs_export}
    # A buffer that one entry changes is no constant to the others.
    states = {name for graph in graphs.values() for name in recorded(graph)}
    for entry, graph in graphs.items():
        if others := states.difference(recorded(graph)):
            graphs[entry] = traced(entry, others)
    sources = {entry: cast(ModelSource, each.model) for entry, each in examples.items()}
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        for entry in list(graphs):
            # As a file, the weights are mapped rather than copied, and may be of any size.
            sources[entry] = file = Path(folder, f"{entry or 'model'}.onnx")
            save(graphs.pop(entry), file, external=True)
        yield sources.get("", sources)


@contextmanager
def _files(sources: Sources) -> Iterator[Path | dict[str, Path]]:
    """Other runtimes read a model as the user gave it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:

        def file(source: ModelSource, name: str) -> Path:
            if isinstance(source, str | os.PathLike):
                return Path(source)
            # What is no model is refused before it is written.
            load_model(source)
            content = source.SerializeToString() if isinstance(source, onnx.ModelProto) else source
            (path := Path(folder, name)).write_bytes(content)
            return path

        if isinstance(sources, Mapping):
            yield {entry: file(source, entry) for entry, source in sources.items()}
        else:
            yield file(sources, "model")


def export(
    module: Module | ExportedProgram | str | os.PathLike[str] | bytes,
    args: object = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    opset: int = pytorch.DEFAULT_OPSET,
    input_names: Sequence[str] = (),
    output_names: Sequence[str] = (),
    path: str | os.PathLike[str] | None = None,
) -> onnx.ModelProto:
    """Translate a PyTorch module, an `ExportedProgram` or a .pt2 file to ONNX.

    `args` and `kwargs` are example inputs, and `dynamic_shapes` is `torch.export`'s, where a name
    also serves for a `Dim`. `path` names a file to write too. Weights above 2 GB need it: they
    go into `PATH.data`, which the result refers to.
    """
    if path is not None and isinstance(module, str | os.PathLike):
        for output in (Path(path), data_file(Path(path))):
            refuse_overwriting(output, [module])
    model = pytorch.export(
        module,
        args,
        kwargs,
        dynamic_shapes=dynamic_shapes,
        opset=opset,
        input_names=input_names,
        output_names=output_names,
    )
    if path is not None:
        save(model, Path(path))
        return onnx.load(path, "protobuf", load_external_data=False)
    if is_too_large(model):
        raise ModelError("a ModelProto holds 2 GB, and the weights are more", "Give path=.")
    return rewrite.to_proto(model)


def build(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor] | Mapping[str, Tensor],
    *,
    target: str = "native",
    threads: int = 1,
    exact: bool = False,
    precision: str = "full",
    name: str | None = None,
    weights: str | None = None,
    dump: str | os.PathLike[str] | None = None,
) -> Model:
    """Compile tensor expressions over `te.placeholder`s into a model. A dict names the outputs."""
    machine = Machine.of(target, threads, exact, precision)
    options = Options(model_name(None, name), machine, weights=weights, targets=variants(target))
    programs, observer = {"": extending.program_of(inputs, outputs)}, _observer(dump)
    folder = cache.entry(None, lambda place: compile_programs(programs, options, place, observer))
    return Model(folder, Manifest.find(folder))


def _observer(dump: str | os.PathLike[str] | None) -> Observer:
    return Observer(note=log.info, dump=None if dump is None else Path(dump))


def evaluate(
    model: ModelSource, inputs: Mapping[str, Any], keep: Sequence[str] = ()
) -> dict[str, Any]:
    """Run a model with NumPy alone. `keep` names inner values to return after the outputs.

    A state of the model's own is an input, which defaults to its first value.
    """
    graph = load_model(model)
    return reference.evaluate(graph, first_values(graph, inputs) | dict(inputs), keep)


def optimize(
    model: ModelSource,
    patterns: Iterable[rewrite.Pattern] | None = None,
    opset: int | None = None,
) -> onnx.ModelProto:
    """Rewrite a graph by patterns: the built-in ones, unless others are given."""
    graph = load_model(model, standard=True)
    rewrite.rewrite(graph, patterns, opset)
    return rewrite.to_proto(graph)
