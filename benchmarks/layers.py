"""The rows of the operator sweep: common operators at realistic and at awkward shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
import onnx.parser


@dataclass(frozen=True)
class Layer:
    """A graph in ONNX's text form. A constant is an array, or the shape of a seeded one."""

    name: str
    inputs: str
    body: str
    constants: dict[str, Any] = field(default_factory=dict)
    # For each varying size: the one that is timed, and the largest that the build takes.
    sizes: dict[str, tuple[int, int]] = field(default_factory=dict)
    # Turns normally distributed numbers into an input's values.
    values: dict[str, Callable[[np.ndarray], np.ndarray]] = field(default_factory=dict)

    @property
    def ranges(self) -> dict[str, tuple[int, int]]:
        return {name: (1, largest) for name, (_, largest) in self.sizes.items()}

    @property
    def is_quantized(self) -> bool:
        return "Quantize" in self.body

    def build(self) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
        random, header = np.random.default_rng(0), '<ir_version: 10, opset_import: ["": 21]>'
        model = onnx.parser.parse_model(f"{header} g ({self.inputs}) => (y) {{ {self.body} }}")
        for name, given in self.constants.items():
            array = np.asarray(given)
            if isinstance(given, tuple):
                array = random.standard_normal(given, np.float32) / math.prod(given[1:]) ** 0.5
            model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
        inputs = {}
        for value in model.graph.input:
            kind = value.type.tensor_type
            shape = [
                self.sizes[x.dim_param][0] if x.dim_param else x.dim_value for x in kind.shape.dim
            ]
            drawn = self.values.get(value.name, np.asarray)(random.standard_normal(shape))
            inputs[value.name] = drawn.astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
        return model, inputs


def _of(op: str, shape: str, *constants: Any, dtype: str = "float", **fields: Any) -> Layer:
    """One operator on an input of this shape, and on constants. None leaves an input out."""
    named = {f"c{n}": x for n, x in enumerate(constants) if x is not None}
    operands = ["x", *('""' if x is None else f"c{n}" for n, x in enumerate(constants))]
    sizes = (f"{name}={now} of {most}" for name, (now, most) in fields.get("sizes", {}).items())
    shown = (str(list(x) if isinstance(x, tuple) else x) for x in constants if _is_short(x))
    name = " ".join([op, f"{dtype * (dtype != 'float')}[{shape}]", *shown, *sizes])
    return Layer(name, f"{dtype}[{shape}] x", f"y = {op}({', '.join(operands)})", named, **fields)


def _is_short(constant: Any) -> bool:
    return isinstance(constant, tuple | list)


def _of_two(op: str, first: str, second: str, dtype: str = "float", **fields: Any) -> Layer:
    inputs = f"{dtype}[{first}] x, {dtype}[{second}] z"
    return Layer(f"{op} {inputs}", inputs, f"y = {op}(x, z)", **fields)


def _conv(
    shape: str,
    filters: int,
    kernel: int,
    stride: int = 1,
    dilation: int = 1,
    group: int = 1,
    **fields: Any,
) -> Layer:
    _, channels, *space = shape.split(",")
    rank = len(space)
    attributes = [f"pads={[kernel // 2 * dilation] * 2 * rank}"]
    attributes += [f"strides={[stride] * rank}"] * (stride > 1)
    attributes += [f"dilations={[dilation] * rank}"] * (dilation > 1)
    attributes += [f"group={group}"] * (group > 1)
    weights = (filters, int(channels) // group, *[kernel] * rank)
    return _of(
        f"Conv<{','.join(attributes).replace(' ', '')}>", shape, weights, (filters,), **fields
    )


def _convolutions() -> Iterator[Layer]:
    yield _conv("1,3,224,224", 64, 7, stride=2)
    yield _conv("1,3,224,224", 32, 3, stride=2)
    yield _conv("1,1,28,28", 32, 5)
    yield _conv("1,64,56,56", 64, 3)
    yield _conv("1,64,56,56", 128, 3, stride=2)
    yield _conv("1,64,56,56", 256, 1)
    yield _conv("1,256,56,56", 64, 1)
    yield _conv("1,512,7,7", 512, 3)
    yield _conv("1,1024,14,14", 256, 1)
    yield _conv("8,32,17,23", 50, 3)
    yield _conv("1,64,128,128", 3, 3)
    yield _conv("1,19,37,41", 23, 3)
    yield _conv("1,128,28,28", 128, 3, group=32)
    yield _conv("1,128,28,28", 128, 3, group=4)
    yield _conv("1,128,33,33", 128, 3, dilation=6)
    yield _conv("1,256,33,33", 128, 3, dilation=36)
    yield _conv("1,32,112,112", 32, 3, group=32)
    yield _conv("1,96,56,56", 96, 3, stride=2, group=96)
    yield _conv("1,96,56,56", 96, 7, group=96)
    yield _conv("1,512,7,7", 512, 3, group=512)
    yield _conv("1,240,14,14", 240, 5, group=240)
    yield _conv("1,64,56,56", 64, 31, group=64)
    yield _conv("1,80,3000", 384, 3)
    yield _conv("1,1,16000", 64, 11, stride=5)
    yield _conv("1,256,500", 256, 31, group=256)
    yield _conv("1,16,16,32,32", 16, 3)
    yield _conv("1,128,h,v", 128, 3, sizes={"h": (7, 128), "v": (7, 128)})
    yield _conv("1,32,h,v", 32, 3, sizes={"h": (100, 128), "v": (90, 128)})
    yield _conv("1,64,h,v", 64, 3, group=64, sizes={"h": (20, 256), "v": (20, 256)})
    yield _of("Conv<strides=[16,16]>", "1,3,224,224", (192, 3, 16, 16))
    yield _of("ConvTranspose<strides=[2,2]>", "1,64,32,32", (64, 32, 2, 2))
    yield _of("ConvTranspose<strides=[2,2],pads=[1,1,1,1]>", "1,64,32,32", (64, 32, 4, 4))
    yield _of("ConvTranspose<strides=[8],pads=[4,4]>", "1,256,200", (256, 128, 16))
    body = "c = Conv<pads=[1,1,1,1]>(x, w) n = BatchNormalization(c, s, s, s, s) y = Relu(n)"
    constants = {"w": (64, 64, 3, 3), "s": np.full(64, 0.9, np.float32)}
    yield Layer("Conv, BatchNormalization, Relu", "float[1,64,28,28] x", body, constants)


def _products() -> Iterator[Layer]:
    for rows, depth, columns in [
        (1, 768, 3072), (4, 768, 768), (128, 384, 1536), (197, 197, 197), (1000, 16, 16),
        (1000, 512, 1), (4096, 3, 64), (256, 4096, 1024), (128, 16384, 512),
    ]:  # fmt: skip
        yield _of("MatMul", f"{rows},{depth}", (depth, columns))
    yield _of("MatMul", "n,768", (768, 768), sizes={"n": (1, 512)})
    yield _of("MatMul", "n,256", (256, 256), sizes={"n": (1, 512)})
    yield _of("MatMul", "n,768", (768, 768), sizes={"n": (77, 512)})
    yield _of("Gemm<transB=1>", "32,1024", (1000, 1024), (1000,))
    yield _of_two("MatMul", "512,512", "512,512")
    yield _of_two("MatMul", "512,4096", "4096,512")
    yield _of_two("MatMul", "256,16384", "16384,256")
    yield _of_two("MatMul", "1,1024", "1024,1024")
    yield _of_two("MatMul", "1024,1024", "1024,1")
    yield _of_two("MatMul", "12,128,64", "12,64,128")
    yield _of_two("MatMul", "4096,4,4", "4096,4,4")
    yield _of_two("Gemm<transA=1>", "512,256", "512,256")
    yield _of_two("Gemm<transB=1>", "256,512", "256,512")
    yield _of_two('Einsum<equation="bik,bjk->bij">', "8,100,64", "8,100,64")
    yield _of_two("MatMul", "256,256", "256,256", "double")
    yield _of("MatMul", "1,1024", np.ones((1024, 1024)), dtype="double")
    yield _of("MatMul", "64,768", np.full((768, 768), 0.01, np.float16), dtype="float16")


def _attention() -> Iterator[Layer]:
    body = "t = Transpose<perm=[0,2,1]>(k) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, v)"
    for heads, queries, keys, depth, sizes in [
        (12, 197, 197, 64, {}), (64, 49, 49, 32, {}), (8, 1, 400, 64, {}), (2, 24, 24, 9216, {}),
        (8, "q", "n", 64, {"q": (1, 512), "n": (400, 512)}),
        (8, "q", "n", 64, {"q": (100, 512), "n": (100, 512)}),
    ]:  # fmt: skip
        x, k = (f"float[{heads},{count},{depth}]" for count in (queries, keys))
        name = f"attention, {heads} heads, {queries} by {keys} by {depth} {sizes or ''}"
        yield Layer(name.strip(), f"{x} x, {k} k, {k} v", body, sizes=sizes)


def _elementwise() -> Iterator[Layer]:
    anywhere = "Relu Sigmoid Tanh Erf Exp Gelu Softplus Elu HardSwish Mish LeakyRelu Sin Tan Atan"
    for op in [*anywhere.split(), "Sinh", "Asinh", "Floor", "Round", "Sign", "Reciprocal", "IsNaN"]:
        yield _of(op, "256,1024")
    for op in ("Log", "Sqrt", "Acosh"):
        yield _of(op, "256,1024", values={"x": lambda x: 1 + abs(x)})
    for op in ("Asin", "Acos", "Atanh"):
        yield _of(op, "256,1024", values={"x": np.tanh})
    for op in ("Add", "Div", "Max", "Less", "Mod<fmod=1>"):
        yield _of_two(op, "256,1024", "256,1024")
    yield _of_two("Pow", "256,1024", "256,1024", values={"x": abs})
    yield _of_two("Add", "1,64,56,56", "64,1,1")
    yield _of_two("Mul", "50000,3", "3")
    yield _of_two("Sub", "500,1,4", "1,500,4")
    for dtype in ("double", "float16", "int64"):
        yield _of_two("Add", "256,1024", "256,1024", dtype)
    spread = {"x": lambda x: 1000 * x, "z": lambda x: 1 + 9 * abs(x)}
    yield _of_two("Mod", "256,1024", "256,1024", "int32", values=spread)
    yield _of("Relu", "n,1024", sizes={"n": (4, 8192)})
    yield _of("PRelu", "1,64,56,56", (64, 1, 1))
    yield _of("Clip", "256,1024", np.float32(0), np.float32(6))
    for to in (6, 7, 10):
        yield _of(f"Cast<to={to}>", "256,1024")
    yield _of("Cast<to=1>", "256,1024", dtype="uint8", values={"x": abs})
    yield Layer(
        "Where",
        "bool[256,1024] m, float[256,1024] x",
        "n = Neg(x) y = Where(m, x, n)",
        values={"m": lambda x: x > 0},
    )


def _reductions() -> Iterator[Layer]:
    for op in ("ReduceSum", "ReduceMax"):
        for shape, axes in [
            ("1024,1024", [1]), ("1024,1024", [0]), ("1024,1024", [0, 1]), ("8400,80", [1]),
            ("50000,4", [1]), ("50000,4", [0]), ("1,64,56,56", [1]),
        ]:  # fmt: skip
            yield _of(op, shape, axes)
    yield _of("ReduceMean", "1,512,7,7", [2, 3])
    yield _of("ReduceL2", "512,768", [1])
    yield _of("ReduceLogSumExp", "512,768", [1])
    yield _of("ArgMax<axis=1>", "8400,80")
    yield _of("ArgMax<axis=1>", "1,50257")
    yield _of("ArgMax<axis=1>", "1,21,128,128")
    for axis in (0, 1):
        yield _of("CumSum", "512,512", np.int64(axis))
    for shape in ("1536,128", "1,50257", "8400,2", "8400,17"):
        yield _of("Softmax", shape)
    yield _of("Softmax<axis=1>", "1,21,128,128")
    yield _of("Softmax", "n,m", sizes={"n": (12, 512), "m": (30, 512)})
    yield _of("LogSoftmax", "64,1000")
    yield _of("LayerNormalization", "197,768", (768,), (768,))
    yield _of("LayerNormalization", "4096,24", (24,), (24,))
    yield _of("InstanceNormalization", "1,32,128,128", (32,), (32,))
    yield _of("GroupNormalization<num_groups=32>", "1,320,32,32", (320,), (320,))
    yield _of("BatchNormalization", "1,64,56,56", (64,), (64,), (64,), np.ones(64, np.float32))
    yield _of("LRN<size=5>", "1,96,27,27")


def _pools() -> Iterator[Layer]:
    for op in ("MaxPool", "AveragePool"):
        for shape, kernel, stride, pad in [
            ("1,64,112,112", 3, 2, 1), ("1,64,112,112", 2, 2, 0), ("1,256,20,20", 5, 1, 2),
            ("1,256,20,20", 13, 1, 6), ("1,3,224,224", 3, 1, 1),
        ]:  # fmt: skip
            geometry = f"kernel_shape={[kernel] * 2},strides={[stride] * 2},pads={[pad] * 4}"
            yield _of(f"{op}<{geometry.replace(' ', '')}>", shape)
    yield _of("MaxPool<kernel_shape=[4],strides=[4]>", "1,64,4000")
    yield _of("GlobalAveragePool", "1,2048,7,7")
    yield _of("GlobalMaxPool", "1,64,56,56")


def _movement() -> Iterator[Layer]:
    for shape, order in [
        ("1024,1024", "1,0"), ("197,771", "1,0"), ("1,64,56,56", "0,2,3,1"),
        ("1,56,56,64", "0,3,1,2"), ("1,224,224,3", "0,3,1,2"), ("1,3,224,224", "0,2,3,1"),
        ("1,128,12,64", "0,2,1,3"), ("1,128,12,64", "0,2,3,1"), ("1,84,8400", "0,2,1"),
    ]:  # fmt: skip
        yield _of(f"Transpose<perm=[{order}]>", shape)
    yield _of("Transpose<perm=[1,0]>", "512,512", dtype="uint8", values={"x": abs})
    yield _of_two("Concat<axis=1>", "1,64,56,56", "1,64,56,56")
    yield _of_two("Concat<axis=1>", "8400,4", "8400,1")
    yield _of("Slice", "1,64,112,112", [0, 0], [112, 112], [2, 3], [2, 2])
    yield _of("Slice", "512,512", [-1], [-513], [1], [-1])
    for mode in ("constant", "reflect", "edge"):
        yield _of(f'Pad<mode="{mode}">', "1,32,64,64", [0, 0, 3, 3, 0, 0, 3, 3])
    yield _of("Tile", "64,64", [8, 8])
    yield _of("Expand", "1,768", [512, 768])
    yield _of("DepthToSpace<blocksize=2>", "1,64,56,56")
    yield _of("SpaceToDepth<blocksize=2>", "1,16,112,112")
    yield _of("Trilu", "512,512")
    yield _of("Col2Im<pads=[1,1,1,1]>", "1,288,3136", [56, 56], [3, 3])
    yield _of("Col2Im<strides=[4,4]>", "1,512,784", [112, 112], [4, 4])
    double = np.float32([1, 1, 2, 2])
    for mode in ("nearest", "linear", "cubic"):
        yield _of(f'Resize<mode="{mode}">', "1,32,40,40", None, double)
    yield _of('Resize<mode="linear">', "1,3,480,640", None, None, [1, 3, 224, 224])
    for mode in ("nearest", "linear"):
        sizes = {"h": (20, 256), "v": (20, 256)}
        yield _of(f'Resize<mode="{mode}">', "1,32,h,v", None, double, sizes=sizes)
    yield _of_two("GridSample", "1,16,64,64", "1,64,64,2", values={"z": np.tanh})


def _boxes(x: np.ndarray) -> np.ndarray:
    """Squares of side 3, all over a field of 20 by 20."""
    return (x % 1 * 20)[..., [0, 1, 0, 1]] + [0, 0, 3, 3]


def _selection() -> Iterator[Layer]:
    places = {"i": lambda x: abs(x) * 1e6 % 512}
    for name, indices in [
        ("Gather", "1024"), ("Gather<axis=1>", "256"), ("GatherElements<axis=1>", "512,64"),
        ("GatherND", "4096,2"),
    ]:  # fmt: skip
        yield Layer(
            name, f"float[512,512] x, int64[{indices}] i", f"y = {name}(x, i)", values=places
        )
    inputs = "float[512,512] x, int64[512,64] i, float[512,64] u"
    body = 'y = ScatterElements<axis=1,reduction="add">(x, i, u)'
    yield Layer("ScatterElements", inputs, body, values=places)
    constants = {"depth": np.int64(512), "v": np.float32([0, 1])}
    yield Layer("OneHot", "int64[512] i", "y = OneHot(i, depth, v)", constants, values=places)
    yield _of("NonZero", "256,256", values={"x": lambda x: x > 1})
    for shape, count in [("1,50257", 50), ("64,1000", 5), ("1,25200", 1000), ("16,4096", 4096)]:
        yield Layer(
            f"TopK {count} of [{shape}]", f"float[{shape}] x", "y, i = TopK(x, k)", {"k": [count]}
        )
    body = "y = NonMaxSuppression(b, x, most, overlap, least)"
    boxes = {"b": _boxes}
    for classes, most, least in [(1, 1000, -9), (80, 100, 2)]:
        constants = {"most": [most], "overlap": np.float32([0.5]), "least": np.float32([least])}
        inputs = f"float[1,5000,4] b, float[1,{classes},5000] x"
        yield Layer(f"NonMaxSuppression, {classes} classes", inputs, body, constants, values=boxes)


def _recurrent() -> Iterator[Layer]:
    for op, gates in (("LSTM", 4), ("GRU", 3)):
        for batch in (1, 16):
            weights = (1, gates * 128, 128)
            yield _of(f"{op}<hidden_size=128>", f"50,{batch},128", weights, weights)


def _quantized() -> Iterator[Layer]:
    codes = np.random.default_rng(0).integers(-63, 64, (64, 64, 3, 3), np.int8)
    constants = {"s": np.float32(0.03), "z": np.uint8(128), "t": np.float32(0.001)}
    yield _of("QuantizeLinear", "256,1024", constants["s"], constants["z"])
    values = {"x": lambda x: (128 + 30 * x).clip(0, 255)}
    norm = "n = BatchNormalization({}, g, g, g, g) r = Relu(n)".format
    rounding = "q = QuantizeLinear(c, s, z) d = DequantizeLinear(q, s, z)"
    for name, between in [
        ("int8 Conv", "r = Identity(c)"),
        ("int8 Conv, BatchNormalization", norm("c")),
        ("int8 Conv, quantizer, BatchNormalization", f"{rounding} {norm('d')}"),
    ]:
        body = "a = DequantizeLinear(x, s, z) b = DequantizeLinear(w, t)"
        body += f" c = Conv<pads=[1,1,1,1]>(a, b) {between} y = QuantizeLinear(r, s, z)"
        given = constants | {"w": codes} | {"g": np.linspace(0.5, 1, 64, dtype=np.float32)}
        yield Layer(name, "uint8[1,64,28,28] x", body, given, values=values)


_FAMILIES = (
    _convolutions, _products, _attention, _elementwise, _reductions, _pools, _movement, _selection,
    _recurrent, _quantized,
)  # fmt: skip
LAYERS = [layer for family in _FAMILIES for layer in family()]
