"""Other runtimes, each as a callable that runs one model on fixed inputs in full precision."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import math
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from onnx_ir.passes.common import RemoveInitializersFromInputsPass

from tensorkiln.errors import Error, ModelError, ToolchainError
from tensorkiln.importers import load_model, pytorch, tflite
from tensorkiln.importers.entries import Origin
from tensorkiln.importers.tflite.file import read
from tensorkiln.rewrite import to_proto
from tensorkiln.rewrite.output import save

Values: TypeAlias = Mapping[str, Any]
Runner: TypeAlias = Callable[[Values], dict[str, Any]]
Peer: TypeAlias = Callable[[], dict[str, Any]]

_LONGEST_REASON = 400
_FIRST_IR_WITH_UNLISTED_WEIGHTS = 4
_PACKAGES = {"litert": "ai_edge_litert", "pytorch": "torch", "tflm": "tflite_micro"}


class PeerError(ToolchainError):
    """Another runtime is not installed, or it refuses the model."""


def make_peer(
    name: str, model: Path, inputs: Values, threads: int = 1, origin: Origin | None = None
) -> Peer:
    """A callable that returns the outputs by name, in the model's order.

    `origin` is the user's file, if `model` was made of it for an entry.
    """
    require(name)
    if name == "litert" and origin:
        with blaming(name):
            return functools.partial(entry_starter(origin, threads, optimized=True)(), inputs)
    with blaming(name), cleaned(model) as file:
        return _MAKERS[name](file, inputs, threads)


@contextmanager
def cleaned(path: Path) -> Iterator[Path]:
    """The model in a file that lists no weights among its inputs.

    A caller could replace such a weight, so other runtimes would neither fold nor pack it.
    """
    model = load_model(path)
    if not any(value.is_initializer() for value in model.graph.inputs):
        yield path
        return
    RemoveInitializersFromInputsPass()(model)
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_UNLISTED_WEIGHTS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        save(model, file := Path(folder, "model.onnx"))
        yield file


def require(name: str) -> None:
    if name not in _MAKERS:
        raise ModelError(f"there is no peer {name!r}", f"Choose from {', '.join(_MAKERS)}.")
    _require_package(name)


def _require_package(name: str) -> None:
    if not is_installed(name):
        raise PeerError(
            f"{name} is not installed", f"Run `pip install {_PACKAGES.get(name, name)}`."
        )


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(_PACKAGES.get(name, name)) is not None


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Report any foreign exception as a `PeerError` of this runtime."""
    _require_package(name)
    try:
        yield
    except Error:
        raise
    except Exception as error:  # Each runtime has exception classes of its own.
        reason = " ".join(str(error).split())[:_LONGEST_REASON]
        raise PeerError(f"{name} cannot run the model: {reason}") from error


def onnxruntime_session(model: Path | bytes, threads: int, optimized: bool) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if not optimized:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model if isinstance(model, bytes) else str(model)
    # The loader makes a tensor of a classifier's maps, and the results must be comparable.
    content = model.read_bytes() if isinstance(model, Path) else b""
    if b"ZipMap" in content or tflite.is_tflite(content) or pytorch.is_pytorch(content):
        source = to_proto(load_model(model, standard=True)).SerializeToString()
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def _onnxruntime(model: Path, inputs: Values, threads: int) -> Peer:
    session = onnxruntime_session(model, threads, optimized=True)
    names, feeds = [output.name for output in session.get_outputs()], dict(inputs)
    return lambda: dict(zip(names, session.run(names, feeds), strict=True))


class LitePorts(NamedTuple):
    """Tensors of a TensorFlow Lite file by their numbers, with their names in the graph."""

    inputs: list[tuple[str, int]]
    outputs: list[tuple[str, int]]
    states: list[int]

    @classmethod
    def of(cls, content: bytes) -> LitePorts:
        if not tflite.is_tflite(content):
            raise PeerError("litert cannot run the model: it takes only TensorFlow Lite files")
        graph, main = load_model(content).graph, read(content, "the model")[0]
        numbers = {tensor: number for number, tensor in enumerate(main.tensors)}
        # The graph has the states after the file's own inputs and outputs.
        inputs, outputs = (
            [(x.name or "", numbers[tensor]) for x, tensor in zip(values, tensors, strict=False)]
            for values, tensors in ((graph.inputs, main.inputs), (graph.outputs, main.outputs))
        )
        return cls(inputs, outputs, [n for tensor, n in numbers.items() if tensor.is_variable])


def litert_starter(
    content: bytes, threads: int, optimized: bool, ports: LitePorts | None = None
) -> Callable[[], Runner]:
    """Each runner has an interpreter of its own, which keeps the model's states to itself.

    Unless it is `optimized`, LiteRT uses its reference kernels.
    """
    inputs, outputs, states = ports or LitePorts.of(content)

    def start() -> Runner:
        interpreter = _interpreter(content, threads, optimized)
        shapes = {x["index"]: tuple(x["shape"]) for x in interpreter.get_input_details()}

        def resize(values: Values) -> None:
            # Allocating resets the states.
            kept = {number: interpreter.get_tensor(number) for number in states}
            for name, number in inputs:
                shapes[number] = values[name].shape
                interpreter.resize_tensor_input(number, shapes[number])
            interpreter.allocate_tensors()
            for number, state in kept.items():
                interpreter.set_tensor(number, state)

        def run(values: Values) -> dict[str, Any]:
            if any(values[name].shape != shapes[number] for name, number in inputs):
                resize(values)
            for name, number in inputs:
                interpreter.set_tensor(number, values[name])
            interpreter.invoke()
            return {name: np.asarray(interpreter.get_tensor(number)) for name, number in outputs}

        return run

    return start


def entry_starter(origin: Origin, threads: int, optimized: bool) -> Callable[[], Runner]:
    """Like `litert_starter`, for a file that is an entry, or for one of its signatures."""
    assert isinstance(origin.source, Path)
    content = origin.source.read_bytes()
    if origin.signature is None:
        return litert_starter(content, threads, optimized)

    def start() -> Runner:
        call = _interpreter(content, threads, optimized).get_signature_runner(origin.signature)
        names = list(call.get_input_details())
        return lambda values: dict(call(**{name: values[name] for name in names}))

    return start


def _interpreter(content: bytes, threads: int, optimized: bool) -> Any:
    litert: Any = importlib.import_module("ai_edge_litert.interpreter")

    def with_kernels(kernels: Any) -> Any:
        interpreter = litert.Interpreter(
            model_content=content, num_threads=threads, experimental_op_resolver_type=kernels
        )
        interpreter.allocate_tensors()
        return interpreter

    # Some operators, such as MediaPipe's, have no reference kernel.
    if not optimized:
        with suppress(RuntimeError):
            return with_kernels(litert.OpResolverType.BUILTIN_REF)
    return with_kernels(litert.OpResolverType.AUTO)


def tflm_starter(content: bytes) -> Callable[[], Runner]:
    """Like `litert_starter`, with TensorFlow Lite Micro's reference kernels."""
    if not tflite.is_tflite(content):
        raise PeerError("tflm cannot run the model: it takes only TensorFlow Lite files")
    runtime: Any = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
    ports = LitePorts.of(content)
    tensors = [x for subgraph in read(content, "the model") for x in subgraph.tensors]
    # Kernels keep scratch memory of up to 64 bits for each element.
    arena_size = (1 << 20) + sum(16 * math.prod(x.shape) + 256 for x in tensors)

    def start() -> Runner:
        interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena_size)

        def run(values: Values) -> dict[str, Any]:
            for number, (name, _) in enumerate(ports.inputs):
                interpreter.set_input(values[name], number)
            interpreter.invoke()
            return {name: interpreter.get_output(n) for n, (name, _) in enumerate(ports.outputs)}

        return run

    return start


def _litert(model: Path, inputs: Values, threads: int) -> Peer:
    start = litert_starter(model.read_bytes(), threads, optimized=True)
    return functools.partial(start(), inputs)


def _openvino(model: Path, inputs: Values, threads: int) -> Peer:
    import openvino

    core = openvino.Core()
    network = core.read_model(model)
    feeds = {name: value for name, value in inputs.items() if _has_input(network, name)}
    network.reshape({name: openvino.PartialShape(list(x.shape)) for name, x in feeds.items()})
    settings = {
        "INFERENCE_PRECISION_HINT": "f32",
        "INFERENCE_NUM_THREADS": threads,
        "PERFORMANCE_HINT": "LATENCY",
        "ENABLE_CPU_PINNING": False,
    }
    request = core.compile_model(network, "CPU", settings).create_infer_request()
    names = _output_names(model)

    def run() -> dict[str, Any]:
        results = request.infer(feeds, share_inputs=True)
        return dict(zip(names, results.to_tuple(), strict=True))

    return run


def _has_input(network: Any, name: str) -> bool:
    return any(name in port.get_names() for port in network.inputs)


def _ncnn(model: Path, inputs: Values, threads: int) -> Peer:
    ncnn: Any = importlib.import_module("ncnn")
    graph = load_model(model)
    arrays = [inputs[x.name or ""] for x in graph.graph.inputs]
    if any(array.dtype != np.float32 for array in arrays):
        raise PeerError("ncnn cannot run the model: it takes float32 inputs only")
    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in ("fp16_packed", "fp16_storage", "fp16_arithmetic", "bf16_storage"):
        setattr(net.opt, f"use_{option}", False)
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        (folder / "net.onnx").write_bytes(to_proto(graph).SerializeToString())
        shapes = ",".join(f"{list(array.shape)}f32".replace(" ", "") for array in arrays)
        command = [_converter(), "net.onnx", f"inputshape={shapes}", "fp16=0"]
        if subprocess.run(command, cwd=folder, capture_output=True).returncode != 0:
            raise PeerError("ncnn cannot run the model: pnnx fails to convert it")
        files = (str(folder / f"net.ncnn.{kind}") for kind in ("param", "bin"))
        if net.load_param(next(files)) or net.load_model(next(files)):
            raise PeerError("ncnn cannot run the model: it lacks some of its operators")
        # The script that pnnx writes is the only record of which axis it took for the batch.
        script = (folder / "net_ncnn.py").read_text()
    batch_axes = [int(axis) for axis in re.findall(r"batch_index=(\d+)", script)]
    given = [ncnn.Mat(x, batch_index=n).clone() for x, n in zip(arrays, batch_axes, strict=False)]
    wanted = list(zip(_output_names(model), batch_axes[len(arrays) :], strict=True))

    def run() -> dict[str, Any]:
        outputs = {}
        with net.create_extractor() as extractor:
            for number, matrix in enumerate(given):
                extractor.input(f"in{number}", matrix)
            for number, (name, axis) in enumerate(wanted):
                status, result = extractor.extract(f"out{number}")
                if status != 0:
                    raise PeerError(f"ncnn cannot run the model: it returns {status}")
                outputs[name] = np.array(result.numpy(batch_index=axis))
        return outputs

    return run


def _converter() -> str:
    """The program inside the `pnnx` package, whose Python side would import PyTorch."""
    package = importlib.util.find_spec("pnnx")
    places = package.submodule_search_locations if package else None
    program = shutil.which("pnnx", path=places[0] if places else None)
    if program is None:
        raise PeerError("ncnn needs its converter", "Run `pip install --no-deps pnnx`.")
    return program


def _output_names(model: Path) -> list[str]:
    return [value.name or "" for value in load_model(model).graph.outputs]


_MAKERS = {"onnxruntime": _onnxruntime, "openvino": _openvino, "ncnn": _ncnn, "litert": _litert}
NAMES = tuple(_MAKERS)
