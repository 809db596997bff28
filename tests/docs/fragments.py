"""What the pages' setups use: small models, and checks for blocks that are not whole programs."""

import re
import subprocess
import tempfile
from pathlib import Path

import onnx

import tensorkiln as tk
from harness import floats, ints, model_of, node


def shell(script, status=0):
    done = subprocess.run(
        ["sh", "-ec", script], stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    assert done.returncode == status, f"{script}\n{done.stdout}{done.stderr}"
    return done.stdout


def run_statements(fragment, folder, given=""):
    """Build statements with the model in `folder`, and run them after the C in `given`.

    They must leave 0 in a variable `status`.
    """
    manifest = tk.load(folder).manifest
    name, prefix = manifest.name, manifest.name.upper()
    headers = [x for x in (f"{name}.h", f"{name}_pool.h") if x in manifest.files]
    arena = f"static _Alignas({prefix}_ARENA_ALIGN) unsigned char arena[{prefix}_ARENA_BYTES];"
    lines = [f'#include "{header}"' for header in headers]
    lines += ["int main(void) {", arena * ("arena[" not in fragment), given, fragment]
    with tempfile.TemporaryDirectory(dir=".") as place:
        Path(place, "main.c").write_text("\n".join([*lines, "return status;", "}", ""]))
        flags = " ".join(manifest.cflags)
        shell(f"$CC {flags} -I{folder} {place}/main.c {folder}/*.c -lm -pthread -o {place}/main")
        shell(f"{place}/main")


def assert_declared(fragment, *headers):
    """Each line, up to any `...`, is in one of these generated files. Comments may differ."""
    whole = _bare("".join(Path(header).read_text() for header in headers))
    for line in fragment.splitlines():
        assert _bare(line).partition("...")[0] in whole, line


def _bare(code):
    return re.sub(r"/\*.*?\*/|\s", "", code, flags=re.DOTALL)


def save_classifier(path):
    """From `input` [1, 8] to `scores` [1, 4]."""
    nodes = [node("MatMul", "input w", "h"), node("Softmax", "h", "scores")]
    onnx.save(model_of(nodes, {"input": floats(1, 8)}, {"w": floats(8, 4)}), path)


def save_encoder(path):
    """From `ids` [batch, seq], each under 16, to `hidden` [batch, seq, 4]."""
    nodes = [node("Gather", "table ids", "rows"), node("Tanh", "rows", "hidden")]
    inputs, shapes = {"ids": ints([0])}, {"ids": ("batch", "seq")}
    onnx.save(model_of(nodes, inputs, {"table": floats(16, 4)}, shapes=shapes), path)
