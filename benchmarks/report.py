"""How quickly the HTML report answers for a large model, in headless Chromium.

python benchmarks/report.py [NODES]
"""

import statistics
import subprocess
import sys
import time
from pathlib import Path

import onnx

ROOT = Path(__file__).parents[1]
sys.path.append(str(ROOT / "tests"))

import browser  # noqa: E402
from reported import residual_blocks  # noqa: E402

# Milliseconds from an action until the frame that shows it has been drawn.
TIMED = """async ([action, argument]) => {
    const start = performance.now();
    const shown = document.querySelector("main > div:not(.away)");
    if (action === "go") {
        location.hash = argument;
        await new Promise((done) => addEventListener("hashchange", done, {once: true}));
    } else if (action === "click") {
        [...shown.querySelectorAll("button")].find((x) => x.textContent === argument).click();
    } else if (action === "scroll") {
        shown.querySelector(".scroller").scrollTop += argument;
    } else {
        Object.assign(document.getElementById("search"), {value: argument}).oninput();
    }
    await new Promise((done) => requestAnimationFrame(() => setTimeout(done)));
    return performance.now() - start;
}"""
STEPS = [
    ("open the table", "go", "kernels"),
    ("sort it", "click", "bytes"),
    ("scroll it", "scroll", 700),
    ("open the arena", "go", "arena"),
    ("zoom it", "click", "+"),
    ("open the graph", "go", "graph"),
    ("select a kernel", "go", "graph/kernel/900"),
    ("switch to nodes", "click", "Nodes"),
    ("scroll them", "scroll", 700),
    ("search them", "search", "block7"),
]


def page_for(nodes: int) -> Path:
    """Written once, and kept."""
    page = ROOT / "build" / f"report_{nodes}.html"
    if not page.exists():
        page.parent.mkdir(exist_ok=True)
        onnx.save(residual_blocks(nodes // 5), model := page.with_suffix(".onnx"))
        command = [sys.executable, "-m", "tensorkiln", "inspect", model, "--html", page]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    return page


def main() -> None:
    file = page_for(int(sys.argv[1]) if sys.argv[1:] else 5000)
    print(f"{'the file':18} {file.stat().st_size / 1e6:6.1f} MB")
    with browser.launched() as chromium, browser.opened("about:blank", chromium) as page:
        start = time.perf_counter()
        page.goto(file.as_uri())
        page.locator(".tile").first.wait_for()
        print(f"{'load it':18} {1000 * (time.perf_counter() - start):6.0f} ms")
        for name, action, argument in STEPS:
            repeats = 10 if action == "scroll" else 1
            times = [page.evaluate(TIMED, [action, argument]) for _ in range(repeats)]
            print(f"{name:18} {statistics.median(times):6.0f} ms")


if __name__ == "__main__":
    main()
