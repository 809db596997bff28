from xml.etree import ElementTree

import tensorkiln as tk
from reported import HOSTILE, hostile, residual_blocks


def test_a_notebook_shows_the_interface_and_the_costs():
    model = tk.compile(residual_blocks(2), threads=2)
    text = "".join(ElementTree.fromstring(model._repr_html_()).itertext())
    assert "x: float32[4, 8]" in text and f"{model.weight_bytes:,} bytes" in text
    assert "MatMul + Add + Tanh" in text and "on 2 threads" in text


def test_names_stay_text():
    shown = ElementTree.fromstring(tk.compile(hostile())._repr_html_())
    assert {each.tag for each in shown.iter()} <= {
        "div",
        "p",
        "b",
        "table",
        "tr",
        "th",
        "td",
        "code",
    }
    assert all(name in "".join(shown.itertext()) for name in HOSTILE[:2])
