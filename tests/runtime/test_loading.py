"""Opening a compiled folder."""

import subprocess
import sys

import tensorkiln as tk
from harness import floats, model_of, node


def test_loading_and_calling_import_no_part_of_the_compiler(tmp_path):
    tk.compile(model_of([node("Neg", "x")], {"x": floats(2)})).save(tmp_path)
    code = """if True:
        import sys, tensorkiln as tk
        print(tk.load(".")([1, 2]), {"onnx", "onnx_ir", "tensorkiln.te"} & set(sys.modules))
    """
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == "[-1. -2.] set()\n", done.stderr
