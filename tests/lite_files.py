"""TensorFlow Lite files for tests, written with the schema's builders and run by LiteRT."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
import pytest

from harness import floats

pytest.importorskip("tflite")
schema = pytest.importorskip("ai_edge_litert.schema_py_generated")
litert = pytest.importorskip("ai_edge_litert.interpreter")

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4


@dataclass(eq=False)
class T:
    """A tensor. `array` is a constant's value, an input's sample, or else gives shape and type."""

    array: np.ndarray
    role: str = "input"
    scale: object = None
    zero_point: int = 0
    axis: int = 0
    varying: tuple = ()
    name: str | None = None
    kind: str | None = None
    # A table of the schema that says how it is quantized by blocks.
    details: object = None
    # The whole shape, and the table that says where the elements of `array` lie in it.
    sparse: tuple | None = None


def constant(array, dtype=None, **details):
    return T(np.asarray(array, dtype), "constant", **details)


def i32(*values):
    return constant(values, np.int32)


def blank(*shape, dtype=np.float32, role="result", **details):
    return T(np.zeros(shape, dtype), role, **details)


@dataclass
class Op:
    """`options` is the name of a table of the schema, less "Options", and `fields` its content."""

    kind: str
    inputs: list
    outputs: list
    options: str | None = None
    fields: dict = field(default_factory=dict)
    custom: bytes | None = None
    intermediates: tuple = ()


def file_of(*graphs, signatures=()):
    """Each graph is a list of operators, or a triple of its inputs, operators and outputs.

    The first graphs have the keys in `signatures`.
    """
    model = schema.ModelT()
    model.version, model.buffers, model.operatorCodes = 3, [schema.BufferT()], []
    model.subgraphs = [_subgraph(model, *_with_ports(each)) for each in graphs]
    model.signatureDefs = [_signature(model, *each) for each in enumerate(signatures)]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def weights(*shape, seed=0):
    return constant(floats(*shape, seed=seed) / 2)


def classifier(varying=()):
    image = T(floats(1, 8, 6, 3), name="image", varying=varying)
    features, pooled = blank(1, 4, 3, 4, varying=varying), blank(1, 4)
    window = {"padding": SAME, "strideH": 2, "strideW": 2, "fusedActivationFunction": RELU}
    scores = blank(1, 5, name="scores", varying=varying[:1])
    return file_of(
        [
            Op("CONV_2D", [image, weights(4, 3, 3, 3), weights(4)], [features], "Conv2D", window),
            Op("MEAN", [features, i32(1, 2)], [pooled], "Reducer"),
            Op("FULLY_CONNECTED", [pooled, weights(5, 4), weights(5)], [scores], "FullyConnected"),
        ]
    )


def samples(operators):
    return [tensor.array for tensor in _with_ports(operators)[0]]


def interpreter_of(content, reference=True, **options):
    kinds = litert.OpResolverType
    kernels = kinds.BUILTIN_REF if reference else kinds.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = litert.Interpreter(
        model_content=content, experimental_op_resolver_type=kernels, **options
    )
    interpreter.allocate_tensors()
    return interpreter


def micro(content):
    """A function that calls TensorFlow Lite Micro, which keeps the model's states."""
    runtime = pytest.importorskip("tflite_micro.python.tflite_micro.runtime")
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=1 << 22)
    count = schema.Model.GetRootAs(content).Subgraphs(0).OutputsLength()

    def call(*arrays):
        for number, array in enumerate(arrays):
            interpreter.set_input(array, number)
        interpreter.invoke()
        return [interpreter.get_output(number) for number in range(count)]

    return call


def invoke(interpreter, arrays):
    for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
        if tuple(port["shape"]) != array.shape:
            interpreter.resize_tensor_input(port["index"], array.shape)
    interpreter.allocate_tensors()
    for port, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(port["index"], array)
    interpreter.invoke()
    return [
        np.asarray(interpreter.get_tensor(x["index"])) for x in interpreter.get_output_details()
    ]


def _with_ports(graph):
    if isinstance(graph, tuple):
        return graph
    read = dict.fromkeys(x for each in graph for x in each.inputs if x is not None)
    results = [x for each in graph for x in each.outputs if x not in read]
    return [x for x in read if x.role == "input"], graph, results


def _signature(model, index, key):
    graph = model.subgraphs[index]

    def ports(numbers):
        return [schema.TensorMapT(graph.tensors[number].name, number) for number in numbers]

    return schema.SignatureDefT(ports(graph.inputs), ports(graph.outputs), key, index)


def _subgraph(model, inputs, operators, outputs):
    used = [*inputs, *(x for each in operators for x in each.inputs + each.outputs), *outputs]
    used += [x for each in operators for x in each.intermediates]
    numbers = {x: number for number, x in enumerate(dict.fromkeys(filter(None, used)))}
    graph = schema.SubGraphT()
    graph.tensors = [_tensor(model, x, number) for x, number in numbers.items()]
    graph.inputs, graph.outputs = [numbers[x] for x in inputs], [numbers[x] for x in outputs]
    graph.operators = [_operator(model, each, numbers) for each in operators]
    return graph


def _tensor(model, given, number):
    tensor = schema.TensorT()
    tensor.name = f"t{number}" if given.name is None else given.name
    tensor.shape = list(given.array.shape)
    tensor.type = getattr(schema.TensorType, given.kind or given.array.dtype.name.upper())
    tensor.isVariable = given.role == "state"
    if given.varying:
        tensor.shapeSignature = [
            -1 if n in given.varying else x for n, x in enumerate(tensor.shape)
        ]
    if given.scale is not None:
        tensor.quantization = schema.QuantizationParametersT()
        tensor.quantization.scale = np.atleast_1d(given.scale).tolist()
        tensor.quantization.zeroPoint = [given.zero_point] * np.size(given.scale)
        tensor.quantization.quantizedDimension = given.axis
    if given.details:
        kind = getattr(schema.QuantizationDetails, type(given.details).__name__.removesuffix("T"))
        tensor.quantization = schema.QuantizationParametersT(
            detailsType=kind, details=given.details
        )
    if given.sparse:
        tensor.shape, tensor.sparsity = given.sparse
    if given.role == "constant":
        data = np.frombuffer(given.array.tobytes(), np.uint8)
        if given.kind == "INT4":
            data = data[::2] & 15 | data[1::2] << 4
        tensor.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = data
    return tensor


def _operator(model, given, numbers):
    code, operator = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = getattr(schema.BuiltinOperator, given.kind, schema.BuiltinOperator.CUSTOM)
    code.version = 2 if given.kind == "BROADCAST_TO" else 1
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    if not hasattr(schema.BuiltinOperator, given.kind):
        code.customCode, operator.customOptions = given.kind, list(given.custom or b"")
    operator.opcodeIndex = len(model.operatorCodes)
    model.operatorCodes.append(code)
    operator.inputs = [numbers.get(x, -1) for x in given.inputs]
    operator.outputs = [numbers[x] for x in given.outputs]
    operator.intermediates = [numbers[x] for x in given.intermediates]
    if given.options:
        operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{given.options}Options")
        operator.builtinOptions = getattr(schema, f"{given.options}OptionsT")()
        for name, value in given.fields.items():
            assert hasattr(operator.builtinOptions, name), name
            setattr(operator.builtinOptions, name, value)
    return operator
