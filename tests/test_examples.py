import os
import shlex
import subprocess
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits

import tensorkiln as tk

DIGITS = Path(__file__).parents[1] / "examples" / "digits"


def test_the_demo_reads_its_drawing(tensorkiln):
    tensorkiln("compile", DIGITS / "digits.onnx", "-o . --target portable")
    sources = [DIGITS / "classify.c", *Path().glob("*.c")]
    subprocess.run([*shlex.split(os.environ["CC"]), "-I.", *sources, "-lm"], check=True)
    assert "This is a 3" in subprocess.check_output("./a.out", text=True)


def test_the_demos_model_knows_digits_that_it_has_not_seen():
    model, digits = tk.compile(DIGITS / "digits.onnx"), load_digits()
    guesses = [model(np.float32([[image]])).argmax() for image in digits.images[1400:]]
    assert np.mean(guesses == digits.target[1400:]) > 0.95
