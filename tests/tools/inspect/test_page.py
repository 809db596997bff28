"""The report in a real browser."""

import contextlib
import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import browser
import tensorkiln as tk
from harness import floats, model_of, node
from reported import HOSTILE, hostile, refused, residual_blocks

expect = pytest.importorskip("playwright.sync_api").expect
expect.set_options(timeout=30_000)

ROWS = ".table .choice"


@pytest.fixture(scope="module")
def chromium():
    with browser.launched() as launched:
        yield launched


@pytest.fixture
def report(chromium, tensorkiln):
    """Opens a model's page with no network, and gives it with the same run's JSON."""
    with contextlib.ExitStack() as stack:

        def open_page(model, *options, status=0):
            onnx.save(model, "net.onnx")
            printed = tensorkiln(
                "inspect net.onnx --json --html", Path("é é.html"), *options, status=status
            )
            page = stack.enter_context(browser.opened(Path("é é.html"), chromium, offline=True))
            return page, json.loads(printed.out)

        yield open_page


def visit(page, view):
    tab = page.locator("nav a", has_text=view)
    tab.click()
    expect(tab).to_have_attribute("aria-current", "page")


def test_a_kernel_leads_from_the_graph_to_its_c_and_its_buffers(report):
    page, found = report(residual_blocks(2))
    visit(page, "graph")
    expect(page.locator(".box.layer")).to_have_count(4)
    page.locator(".box.layer", has_text="kernel #1").click()
    expect(page.locator("aside h2")).to_have_text("MatMul + Add + Tanh")
    code = page.locator("aside pre").text_content()
    assert f"void {found['kernels'][1]['function']}(" in code
    tk.compile("net.onnx").save("out")
    assert code in Path("out/net.c").read_text()

    page.locator("aside a", has_text="block0/add").click()
    expect(page.locator(".box.node.selected")).to_contain_text("block0/add")
    page.go_back()
    page.get_by_text("Show in arena").click()
    expect(page.locator(".buffer")).to_have_count(len(found["buffers"]))
    page.locator(".buffer").first.click()
    expect(page.locator("aside")).to_contain_text("from kernel #0 to #1")
    page.keyboard.press("Escape")
    expect(page.locator("aside")).to_be_hidden()


def test_boxes_show_whole_titles_and_edges_their_types(report):
    names = ["Softplus", "Reciprocal", "HardSigmoid", "LeakyRelu", "Softsign", "Sigmoid", "Tanh"]
    nodes = [node("Conv", "x w", "t0", name="backbone/stage1/" + "W" * 50, pads=[1] * 4)]
    nodes += [node(name, f"t{n}", f"t{n + 1}") for n, name in enumerate(names)]
    page, _ = report(model_of(nodes, {"x": floats(1, 3, 5, 7)}, {"w": floats(8, 3, 3, 3)}))
    visit(page, "graph")
    box = page.locator(".box.layer")
    expect(box).to_have_count(1)
    assert "".join(box.locator(".title").all_text_contents()) == " + ".join(["Conv", *names])
    expect(box).to_contain_text(nodes[0].name)
    expect(box.locator(".label")).to_have_text("float32 1\u00d78\u00d75\u00d77")
    expect(page.locator(".graph .legend")).to_have_text("convolution")
    frame = box.locator(".frame").bounding_box()
    for row in box.locator(".title, .remark").all():
        text = row.bounding_box()
        assert text["x"] + text["width"] < frame["x"] + frame["width"]
        assert text["y"] + text["height"] < frame["y"] + frame["height"]


def test_the_table_sorts_and_filters_and_a_profile_adds_a_roofline(report):
    page, found = report(residual_blocks(3), "--profile")
    visit(page, "kernels")
    positions = page.locator(f"{ROWS} td:first-child")
    seconds = [kernel["seconds"] for kernel in found["kernels"]]
    for sign in (-1, 1):
        page.get_by_role("button", name="time").click()
        order = sorted(range(6), key=lambda position: sign * seconds[position])
        expect(positions).to_have_text(list(map(str, order)))
    page.keyboard.press("/")
    page.keyboard.type("block1 tanh")
    expect(positions).to_have_text(["3"])
    page.keyboard.press("Enter")
    expect(page.locator("aside")).to_contain_text("GFLOP/s")

    visit(page, "roofline")
    expect(page.locator(".plot circle")).to_have_count(6)
    expect(page.locator(".plot circle.selected:not(.faded)")).to_have_count(1)


def test_a_refused_model_shows_its_nodes_and_their_remedies(report):
    page, _ = report(refused(), status=2)
    expect(page.locator(".problem")).to_have_count(3)
    page.get_by_role("link", name="fold2").click()
    expect(page.locator(".box.refused")).to_have_count(4)
    expect(page.locator("aside")).to_contain_text("def definition(x0, *, creases)")


def test_quantization_has_a_row_for_each_layer(report):
    onnx.save(residual_blocks(2), "float.onnx")
    np.savez("data.npz", x=floats(4, 8))
    quantized = tk.quantize("float.onnx", [{"x": floats(4, 8)}])
    page, found = report(quantized, "--float float.onnx --data data.npz")
    visit(page, "quantization")
    ratios = [f"{layer['sqnr_db']:.1f} dB" for layer in found["quantization"]]
    expect(page.locator(".noise .meter")).to_have_text(ratios)


@pytest.mark.parametrize(
    "model", [hostile(), hostile(HOSTILE[0], HOSTILE[1])], ids=["whole", "refused"]
)
def test_hostile_names_stay_text(report, model):
    page, found = report(model, status=2 * bool(model.graph.node[0].domain))
    assert HOSTILE[0] in page.locator("main").text_content()
    selections = ["node/0", "node/1", *["kernel/0", "buffer/0"] * found["compiles"]]
    for view in page.locator("nav a").all_text_contents():
        visit(page, view)
        for selection in selections:
            page.evaluate("address => location.hash = address", f"{view}/{selection}")
            expect(page.locator("nav a").first).to_have_attribute("href", f"#overview/{selection}")
            assert not set("\x1b\x07\u202e") & set(
                "".join(page.locator("main, aside").all_text_contents())
            )
    assert page.evaluate("[window.broken, document.images.length, document.scripts.length]") == [
        None,
        0,
        3,
    ]


def test_models_with_next_to_nothing_in_them(report):
    page, _ = report(model_of([node("Shape", "x")], {"x": floats(2)}))
    for view in page.locator("nav a").all_text_contents():
        visit(page, view)
    for address in ("nonsense", "graph/kernel/99", "graph/constructor/name", "graph/node/length"):
        page.evaluate("address => location.hash = address", address)
        expect(page.locator("aside")).to_be_hidden()
    assert "NaN" not in page.locator("main").inner_html()


@pytest.mark.parametrize("blocks", [30, pytest.param(1000, marks=pytest.mark.slow)])
def test_a_large_model_draws_only_what_is_in_sight(report, blocks):
    page, _ = report(residual_blocks(blocks))
    last = f"block{blocks - 1}/tanh"
    visit(page, "kernels")
    page.locator(".table .scroller").evaluate("box => box.scrollTop = box.scrollHeight")
    expect(page.locator(ROWS).last).to_contain_text(last)
    assert page.locator(ROWS).count() < 50

    visit(page, "graph")
    page.get_by_role("button", name="Nodes").click()
    page.get_by_role("searchbox").fill(last)
    page.keyboard.press("Enter")
    expect(page.locator(".box.selected")).to_be_in_viewport()
    expect(page.locator(".box.selected")).to_contain_text(last)
    assert page.locator(".box").count() < 50
