"""Sound files of each format that is read, and the commands that read damaged copies of them."""

import copy
import dataclasses
import functools
import io
import json
import random
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import onnx_ir as ir

import lite_files
from fuzz import graphs, mutations
from harness import model_of, node
from importers.tflite import test_operators as lite
from official import node_cases, unpacked
from tensorkiln.rewrite import BUILT_IN
from tensorkiln.rewrite.examples import example_model
from tensorkiln.tools.quantize import aimet
from tensorkiln.tools.quantize.encoding import INTEGER_TYPES, Encoding

DIGITS = Path(__file__).parents[2] / "examples" / "digits" / "digits.onnx"
_LARGEST_CASE_BYTES = 3000

STRUCTURED = """
<ir_version: 10, opset_import: ["": 21, "local": 1]>
main (float[n, 4] x, float[2, 4] past, int64 trips) => (float[n, 4] y, float[2, 4] present)
<float[4] w = {1, 2, 3, 4}, float limit = {0}> {
    h = local.Scaled <factor = 2.0> (x, w)
    y = Loop(trips, , h) <body = step (int64 i, bool go, float[n, 4] a) => (bool on, b) {
        total = ReduceSum <keepdims = 0> (a)
        on = Greater(total, limit)
        b = If(on) <then_branch = yes () => (float[n, 4] p) { p = Sub(a, w) },
                    else_branch = no () => (float[n, 4] q) { q = Neg(a) }>
    }>
    present = Add(past, w)
}
<domain: "local", opset_import: ["": 21]>
Scaled <factor> (a, b) => (c) {
    s = Constant <value_float: float = @factor> ()
    t = Mul(a, s)
    c = Add(t, b)
}
"""


@dataclasses.dataclass(frozen=True)
class Trial:
    """A command, and the files to put in its folder first."""

    words: list
    files: dict


def trial(seed, kinds=()):
    draw = random.Random(seed)
    chosen = {kind: share for kind, share in KINDS.items() if kind.__name__ in kinds or not kinds}
    (kind,) = draw.choices(list(chosen), list(chosen.values()))
    return kind(draw)


def _reading(file, draw):
    compiling = ["compile", file, "-o", "out", "--max-size", "50", "--target"]
    compiling.append(draw.choice(["native", "native", "portable", "cortex-m4"]))
    others = ["optimize", file, "-o", "out.onnx"], ["inspect", file, "--html", "out.html"]
    return draw.choices([compiling, *others], [7, 2, 1])[0]


def _damaged_model(model, draw):
    content = mutations.of_onnx(model.SerializeToString(), draw)
    return Trial(_reading("net.onnx", draw), {"net.onnx": content})


@functools.cache
def cases_by_operator():
    found = defaultdict(list)
    for case in node_cases():
        if "expanded" not in case.name and case.model.ByteSize() < _LARGEST_CASE_BYTES:
            found[case.model.graph.node[0].op_type].append(case)
    return [found[name] for name in sorted(found)]


def operators(draw):
    """An official case, with its small inputs or all of them made constants."""
    case = draw.choice(draw.choice(cases_by_operator()))
    model, most = copy.deepcopy(case.model), draw.choice([0, 8, 8, 8, 1000])
    inputs = list(zip(case.model.graph.input, case.data_sets[0][0], strict=False))
    for value, array in inputs if most > 8 else inputs[1:]:
        array = unpacked(array)
        if isinstance(array, np.ndarray | np.generic) and array.size <= most:
            model.graph.initializer.append(
                onnx.numpy_helper.from_array(np.array(array), value.name)
            )
            model.graph.input.remove(value)
    return _damaged_model(model, draw)


def random_graphs(draw):
    seed = draw.randrange(10**6)
    graph = dataclasses.replace(graphs.generate(seed), varying=None)
    return _damaged_model(graphs.model_of([graph], graphs.Settings.of(seed).opset), draw)


def patterns(draw):
    example = draw.choice([pattern.example for pattern in BUILT_IN if pattern.example])
    return _damaged_model(ir.to_proto(example_model(example)), draw)


def structure(draw):
    return _damaged_model(onnx.parser.parse_model(STRUCTURED), draw)


def external_data(draw):
    model, data = onnx.load(DIGITS), io.BytesIO()
    for tensor in model.graph.initializer:
        onnx.external_data_helper.set_external_data(
            tensor, "net.data", data.tell(), data.write(tensor.raw_data)
        )
        tensor.ClearField("raw_data")
    if draw.random() < 0.5:
        entry = draw.choice(draw.choice(model.graph.initializer).external_data)
        entry.value = str(draw.choice(mutations.INTEGERS + mutations.TEXTS))
        damaged = Trial(_reading("net.onnx", draw), {"net.onnx": model.SerializeToString()})
    else:
        damaged = _damaged_model(model, draw)
    return Trial(damaged.words, damaged.files | {"net.data": data.getvalue()})


def tflite(draw):
    if draw.random() < 0.15:
        content = lite_files.classifier()
    else:
        operator = draw.choice(lite.QUANTIZABLE + lite.MOVING + lite.OTHERS)
        in_integers = all(operator is not each for each in lite.OTHERS) and draw.random() < 0.4
        operator = lite.with_shapes(operator)
        content = lite_files.file_of([lite.quantized(operator) if in_integers else operator])
    return Trial(_reading("net.tflite", draw), {"net.tflite": mutations.of_tflite(content, draw)})


def encodings(draw):
    weights = np.linspace(-1, 1, 8, dtype=np.float32).reshape(4, 2)
    model = model_of([node("MatMul", "x w")], {"x": weights.T}, {"w": weights})
    version, int8 = draw.choice(aimet.VERSIONS), INTEGER_TYPES["int8"]
    blocks = version != "0.6.1" and draw.random() < 0.3
    given = dict.fromkeys("xy", Encoding.of_range(-1.0, 2.0, int8, False))
    given["w"] = Encoding.of_values(weights, int8, True, *((0, 2) if blocks else (1,)))
    content = json.dumps(aimet.document(given, ir.from_proto(model).graph, version)).encode()
    files = {"net.onnx": model.SerializeToString(), "net.json": mutations.of_json(content, draw)}
    return Trial(["quantize", "net.onnx", "--encodings", "net.json", "-o", "out.onnx"], files)


def options(draw):
    given = {"--dim": "n=1..4", "--shape": "past=2x4", "--const": "trips=3", "--name": "net"}
    given |= {"--state": "present=past", "--max-size": "9", "--max-ram": "64K", "--threads": "1"}
    given |= {"--max-flash": "1.5M", "--target": "portable", "--weights": "file"}
    given |= {"--max-string": "8", "--max-sequence": "4"}
    flag = draw.choice([*given, "--dim", "--shape", "--const", "--const"])
    given[flag] = mutations.of_word(given[flag], draw)
    words = [f"{flag}={value}" for flag, value in given.items()]
    model = onnx.parser.parse_model(STRUCTURED).SerializeToString()
    return Trial(["compile", "net.onnx", "-o", "out", *words], {"net.onnx": model})


def arrays(draw):
    file = io.BytesIO()
    save = draw.choice([np.save, np.savez, np.savez_compressed])
    save(file, np.ones((1, 1, 8, 8), np.float32))
    files = {"net.onnx": DIGITS.read_bytes(), "in.npz": mutations.of_bytes(file.getvalue(), draw)}
    return Trial(["run", "net.onnx", "--inputs", "in.npz", "--reference"], files)


def tuning_records(draw):
    record = b'{"format_version": 1, "target": "portable", "plans": {"a": "b"}}'
    model = onnx.parser.parse_model(STRUCTURED).SerializeToString()
    words = "compile net.onnx -o out --target portable --tuning plans.json"
    return Trial(words.split(), {"net.onnx": model, "plans.json": mutations.of_json(record, draw)})


# Each kind with its share of the trials.
KINDS = {
    operators: 45,
    random_graphs: 5,
    patterns: 10,
    structure: 5,
    external_data: 2,
    tflite: 20,
    encodings: 6,
    options: 4,
    arrays: 2,
    tuning_records: 1,
}
