"""The .wasm file and its JavaScript module, as a page or a Node.js program uses them."""

import json
import math
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import browser
import shipped
import tensorkiln as tk
from elsewhere import require
from harness import floats, ints, model_of, node, onnx_runtime
from tensorkiln.importers.states import OwnState, as_metadata

EXAMPLES = Path(__file__).parents[3] / "examples"
INPUTS = {"x": floats(3, 5), "__proto__": ints(2, 0)}
# The sine comes from the C library.
NETWORK = model_of(
    [node("MatMul", "x w", "h"), node("Sin", "h", "s"), node("Gather", "s picks", axis=1)],
    {"x": INPUTS["x"], "picks": INPUTS["__proto__"]},
    {"w": floats(5, 6)},
    shapes={"x": ["rows", 5]},
)
NETWORK.graph.input[1].name = NETWORK.graph.node[2].input[1] = "__proto__"
ARGUMENTS = f"""{{
    x: Float32Array.from({INPUTS["x"].ravel().tolist()}), ["__proto__"]: BigInt64Array.of(2n, 0n)
}}"""


@pytest.fixture(autouse=True)
def tools():
    require("wasm32")


def in_node(folder, graph, body, **options):
    """What the body of a JavaScript function returns, given the loaded `model`."""
    tk.compile(graph, target="wasm32", name="net", **options).save(folder)
    (folder / "main.mjs").write_text(f"""
        import {{ readFileSync }} from "node:fs";
        import {{ load }} from "./net.mjs";
        const model = await load();
        const refusal = (call) => {{ try {{ call(); }} catch (error) {{ return error.message; }} }};
        console.log(JSON.stringify(await (async () => {{ {body} }})()));
    """)
    done = subprocess.run(["node", "main.mjs"], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(params=["found", pytest.param("ziglang", marks=pytest.mark.slow)])
def compiler(request, monkeypatch):
    """Zig takes half a minute to build its C library, once."""
    if request.param == "ziglang":
        pytest.importorskip("ziglang")
        command = [sys.executable, "-m", "ziglang", "cc", "--target=wasm32-wasi"]
        monkeypatch.setenv("TENSORKILN_CC_WASM32", shlex.join(command))


@pytest.mark.parametrize("weights", ["source", "incbin", "file"])
def test_the_module_imports_nothing_and_gets_the_right_answer(compiler, weights, tmp_path):
    body = f"""
        const module = new WebAssembly.Module(readFileSync("net.wasm"));
        const {{ y }} = (await load(module)).run({ARGUMENTS});
        return [WebAssembly.Module.imports(module), [...y]];
    """
    imports, y = in_node(tmp_path, NETWORK, body, dims={"rows": (1, 4)}, weights=weights)
    assert imports == []
    np.testing.assert_allclose(y, onnx_runtime(NETWORK, INPUTS)["y"].ravel(), atol=1e-5)


def test_numbers_as_text_need_no_imports_either(tmp_path):
    graph = model_of(
        [node("Cast", "x", "text", to=8), node("Cast", "text", to=1)], {"x": floats(2)}
    )
    body = "return [...model.run({ x: Float32Array.of(1.5, -300) }).y];"
    assert in_node(tmp_path, graph, body) == [1.5, -300]


def test_bad_arguments_are_refused_in_words(tmp_path):
    body = f"""
        const good = {ARGUMENTS};
        model.run(good);
        return [
            model.dims,
            refusal(() => model.run({{ ...good, x: [1, 2, 3, 4, 5] }})),
            refusal(() => model.run({{ ...good, x: new Float32Array(7) }})),
            refusal(() => model.run({{ ...good, x: new Float32Array(25) }})),
            refusal(() => model.run(good, {{ rows: 2 }})),
            refusal(() => model.run(good, {{ columns: 2 }})),
            refusal(() => model.run({{ ...good, ["__proto__"]: BigInt64Array.of(6n, 0n) }})),
        ];
    """
    assert in_node(tmp_path, NETWORK, body, dims={"rows": (1, 4)}) == [
        {"rows": 3},
        "the input x must be a Float32Array",
        "the input x has 7 elements, but its shape is [rows,5]",
        "rows is 5, but this build takes 1..4",
        "the input x has 15 elements, but its shape is [rows,5]",
        "there is no dimension columns",
        "an index is out of range",
    ]


def test_a_state_grows_until_it_is_reset(tmp_path):
    nodes = [node("Concat", "past x", "present", axis=0), node("Neg", "present")]
    graph = model_of(nodes, {"past": floats(2), "x": floats(1)}, {}, "y present", 21, {"past": "n"})
    body = """
        const step = (x) => [...model.run({ x: Float32Array.of(x) }).y];
        return [step(1), step(2), model.reset(), step(3)];
    """
    got = in_node(tmp_path, graph, body, dims={"n": (0, 4)}, states={"present": "past"})
    assert got == [[-1], [-1, -2], None, [-3]]


@pytest.mark.parametrize("states", [{}, {"next": "total"}], ids=str)
def test_a_state_starts_and_resets_to_its_first_value(states, tmp_path):
    nodes = [node("Add", "total x", "next"), node("Neg", "next")]
    graph = model_of(nodes, {"total": floats(2), "x": floats(2)}, {}, "y next")
    helper.set_model_props(graph, as_metadata({"total": OwnState("next", np.float32([5, 7]))}))
    body = """
        const step = () => [...model.run({ x: Float32Array.of(1, 2) }).y];
        return [step(), step(), model.reset(), step()];
    """
    assert in_node(tmp_path, graph, body, states=states) == [[-6, -9], [-7, -11], None, [-6, -9]]


def test_random_numbers_are_those_of_the_host(tmp_path):
    graph = model_of(
        [node("RandomUniformLike", "x", "r"), node("Add", "r w")],
        {"x": floats(4)},
        {"w": floats(4)},
    )
    body = "model.seed(7); return [0, 1].map(() => [...model.run({ x: new Float32Array(4) }).y]);"
    host = tk.compile(graph)
    host.seed(7)
    want = [host(floats(4)) for _ in range(2)]
    np.testing.assert_allclose(in_node(tmp_path, graph, body, weights="file"), want, atol=1e-6)


def test_the_types_name_each_tensor_and_size():
    folder = tk.compile(NETWORK, target="wasm32", name="net", dims={"rows": (1, 4)}).folder
    types = (folder / "net.d.mts").read_text()
    for line in ('"x": Float32Array;', '"__proto__": BigInt64Array;', '"rows": number;'):
        assert line in types


def ellipse(x, y, across, down):
    turn = [step * math.tau / 16 for step in range(17)]
    return [(x + across * math.sin(angle), y - down * math.cos(angle)) for angle in turn]


DRAWINGS = {
    0: [ellipse(128, 128, 55, 90)],
    2: [[(75, 70), (100, 40), (140, 40), (160, 80), (140, 130), (80, 210), (190, 210)]],
    4: [[(130, 30), (60, 150), (190, 150)], [(160, 90), (130, 225)]],
    # Small, and in a corner.
    7: [[(20, 20), (70, 20), (40, 100)], [(30, 60), (75, 60)]],
}


def test_the_example_page_reads_drawn_digits(tensorkiln, tmp_path):
    shutil.copytree(EXAMPLES / "web", tmp_path / "web")
    tensorkiln("compile", EXAMPLES / "digits" / "digits.onnx", "--target wasm32 -o web/model")
    with browser.serving(tmp_path / "web") as address, browser.opened(address) as page:
        corner = page.locator("canvas").bounding_box()
        for digit, strokes in DRAWINGS.items():
            page.get_by_text("Ready.").wait_for()
            for stroke in strokes:
                for number, (x, y) in enumerate(stroke):
                    page.mouse.move(corner["x"] + x, corner["y"] + y)
                    if number == 0:
                        page.mouse.down()
                page.mouse.up()
            assert page.locator("output").inner_text() == f"This is a {digit}."
            page.get_by_role("button", name="Clear").click()


def test_entries_share_the_states(tmp_path):
    body = """
        const { add, append } = model.entries;
        const call = (entry, ...x) => [...entry.run({ x: Float32Array.from(x) }).y];
        const round = () => [call(add, 1, 2), call(append, 1), call(add, 1, 2), call(append, 2)];
        return [round(), model.reset(), round(), append.dims.n];
    """
    got = in_node(tmp_path, shipped.ENTRIES, body, dims={"n": (0, 3)}, states={"present": "past"})
    want = [[-6, -9], [-1], [-7, -11], [-1, -2]]
    assert got == [want, None, want, 2]


def test_a_stream_gives_its_tail(tmp_path):
    body = """
        const block = (...x) => [...model.run({ x: Float32Array.from(x) }).y];
        const first = block(1, 2);
        model.streamEnd(1);
        return [...first, ...block(4, 99)].slice(model.streamDelay);
    """
    assert in_node(tmp_path, shipped.SMOOTHING, body, stream={"t": 2}) == [3, 7, 6]


@pytest.mark.slow
def test_scales_come_with_a_weights_file(tmp_path):
    body = "return model.quantization;"
    assert in_node(tmp_path, shipped.QUANTIZED, body, weights="file") == {
        "x": {"scale": 0.5, "zeroPoint": -3}
    }
