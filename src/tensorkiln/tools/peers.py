"""Other runtimes, each as a callable that runs one model on fixed inputs in full precision."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from tensorkiln.errors import Error, ModelError, ToolchainError
from tensorkiln.importers import load_model, tflite
from tensorkiln.rewrite import to_proto

Values: TypeAlias = Mapping[str, Any]
Peer: TypeAlias = Callable[[], dict[str, Any]]

_LONGEST_REASON = 400
_PACKAGES = {"litert": "ai_edge_litert"}


class PeerError(ToolchainError):
    """Another runtime is not installed, or it refuses the model."""


def make_peer(name: str, model: Path, inputs: Values, threads: int = 1) -> Peer:
    """A callable that returns the outputs by name, in the model's order. It has run once."""
    with blaming(name):
        peer = _MAKERS[name](model, inputs, threads)
        peer()
    return peer


def require(name: str) -> None:
    if name not in _MAKERS:
        raise ModelError(f"there is no peer {name!r}. Choose from {', '.join(_MAKERS)}.")
    if not is_installed(name):
        raise PeerError(f"{name} is not installed. Run `pip install {_PACKAGES.get(name, name)}`.")


def is_installed(name: str) -> bool:
    return importlib.util.find_spec(_PACKAGES.get(name, name)) is not None


@contextmanager
def blaming(name: str) -> Iterator[None]:
    """Whatever goes wrong inside is the peer's refusal."""
    require(name)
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
    if b"ZipMap" in content or tflite.is_tflite(content):
        source = to_proto(load_model(model)).SerializeToString()
    return onnxruntime.InferenceSession(source, options, ["CPUExecutionProvider"])


def _onnxruntime(model: Path, inputs: Values, threads: int) -> Peer:
    session = onnxruntime_session(model, threads, optimized=True)
    names, feeds = [output.name for output in session.get_outputs()], dict(inputs)
    return lambda: dict(zip(names, session.run(names, feeds), strict=True))


def litert_runner(model: Path, threads: int, optimized: bool) -> Callable[[Values], dict[str, Any]]:
    """Unless it is `optimized`, LiteRT uses its reference kernels."""
    litert: Any = importlib.import_module("ai_edge_litert.interpreter")
    if not tflite.is_tflite(content := model.read_bytes()):
        raise PeerError("litert cannot run the model: it takes only TensorFlow Lite files")
    kernels = litert.OpResolverType.AUTO if optimized else litert.OpResolverType.BUILTIN_REF
    interpreter = litert.Interpreter(
        model_content=content, num_threads=threads, experimental_op_resolver_type=kernels
    )
    interpreter.allocate_tensors()
    graph, ports = load_model(model).graph, interpreter.get_input_details()
    if len(graph.inputs) != len(ports):
        raise PeerError("litert cannot run the model: it keeps the model's states to itself")
    sources = {x.name or "": port["index"] for x, port in zip(graph.inputs, ports, strict=True)}
    shapes = {port["index"]: tuple(port["shape"]) for port in ports}
    results = zip(graph.outputs, interpreter.get_output_details(), strict=True)
    outputs = {x.name or "": port["index"] for x, port in results}

    def run(inputs: Values) -> dict[str, Any]:
        for name, number in sources.items():
            if inputs[name].shape != shapes[number]:
                shapes[number] = inputs[name].shape
                interpreter.resize_tensor_input(number, shapes[number])
        interpreter.allocate_tensors()
        for name, number in sources.items():
            interpreter.set_tensor(number, inputs[name])
        interpreter.invoke()
        return {name: np.asarray(interpreter.get_tensor(n)) for name, n in outputs.items()}

    return run


def _litert(model: Path, inputs: Values, threads: int) -> Peer:
    return functools.partial(litert_runner(model, threads, optimized=True), inputs)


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
    arrays = [inputs[x.name or ""] for x in graph.graph.inputs if not x.is_initializer()]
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
        raise PeerError("ncnn needs its converter. Run `pip install --no-deps pnnx`.")
    return program


def _output_names(model: Path) -> list[str]:
    return [value.name or "" for value in load_model(model).graph.outputs]


_MAKERS = {"onnxruntime": _onnxruntime, "openvino": _openvino, "ncnn": _ncnn, "litert": _litert}
NAMES = tuple(_MAKERS)
