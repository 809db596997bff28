"""The wheel, in an environment that has NumPy and nothing else."""

import json
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx
import pytest

from commands import run
from harness import floats, model_of, node
from shipped import ENTRIES, INPUTS, NETWORK, SIZES, SMOOTHING, STATES, WANT

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bare")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    return folder


@pytest.fixture
def install(package, environment):
    """Gives a function that runs the body of a Python function there, and returns its result."""

    def result_of(body):
        program = f"import json, sys, numpy as np\ndef main():{textwrap.indent(body, ' ')}\n"
        program += "print(json.dumps(main(), default=np.ndarray.tolist))"
        return json.loads(run(environment / "bin/python", "-c", program, PATH="", CC=""))

    def installed(graphs, options):
        (wheel,) = package(graphs, f"--as wheel {options}").glob("*.whl")
        pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python"]
        run(*pip, "uninstall", "--yes", "net")
        run(*pip, "install", wheel)
        return result_of

    return installed


def test_it_runs_with_numpy_alone(install, environment):
    np.savez("inputs.npz", **INPUTS)
    y, named, refusal, modules = install(NETWORK, f"{SIZES} --threads 2")("""
        inputs, before = dict(np.load("inputs.npz")), set(sys.modules)
        import net
        model = net.Model()
        try:
            model(inputs["lambda"], inputs["type"] + 1)
        except net.InputError as error:
            refusal = str(error)
        modules = {name.partition(".")[0] for name in set(sys.modules) - before}
        return model(*inputs.values()), model.run(inputs)["y"], refusal, list(modules)
    """)
    np.testing.assert_allclose([y, named], [WANT, WANT], atol=1e-4)
    assert "out of range" in refusal
    assert set(modules) - sys.stdlib_module_names <= {"net", "numpy"}
    assert not list(environment.glob("lib/*/site-packages/ml_dtypes"))

    Path("typed.py").write_text(
        "import net, numpy as np\n"
        "y = net.Model().run({'lambda': np.ones(1, np.float32), 'type': np.ones(1, np.int64)})\n"
        "reveal_type(y['y'].dtype)\n"
        "y['z']\n"
    )
    mypy = [sys.executable, "-m", "mypy", "--python-executable", environment / "bin/python"]
    revealed, mistake, summary = run(*mypy, "--strict", "typed.py", fails=True).splitlines()
    assert "_32Bit" in revealed and 'no key "z"' in mistake and "1 error" in summary


def test_a_call_releases_the_gil(install):
    nodes = [node("MatMul", "x x", "h"), node("MatMul", "h h")]
    assert install(model_of(nodes, {"x": floats(1200, 1200)}), "--target native")("""
        import net, threading, time
        model, x, done = net.Model(), np.zeros((1200, 1200), np.float32), []
        model(x)
        # No thread is made to give up the lock, so this one runs only if the call does so.
        sys.setswitchinterval(1000)
        threading.Thread(target=lambda: done.append(model(x))).start()
        time.sleep(0.005)
        return not done
    """)


def test_entries_and_states(install):
    assert install(ENTRIES, f"{STATES} --target native")("""
        import net
        model, other, x = net.Model(), net.Model(), np.float32([1, 2])
        calls = [model["add"](x), model["add"](x), other["add"](x)]
        calls += [model["append"](x[:1]), model["append"](x[1:]), model.state["past"]]
        model.reset()
        return [*calls, model["add"](x)]
    """) == [[-6, -9], [-7, -11], [-6, -9], [-1], [-1, -2], [1, 2], [-6, -9]]


def test_a_stream(install):
    assert install(SMOOTHING, "--stream t=2 --target native")("""
        import net
        model = net.Model()
        return [model(np.float32([[[1, 2]]])).ravel(), model.flush(np.float32([[[4]]])).ravel()]
    """) == [[0, 3], [7, 6]]


def test_weights_from_a_file_and_types_that_numpy_lacks(install, tensorkiln):
    def scaling(factor):
        nodes = [node("Mul", "x w", "h"), node("Cast", "h", to=onnx.TensorProto.BFLOAT16)]
        return model_of(nodes, {"x": floats(3)}, {"w": factor * np.float32([1, 2, 3])})

    result_of = install(scaling(1), "--weights file --target native")
    onnx.save(scaling(2), "net.onnx")
    tensorkiln("compile net.onnx --weights file -o retrained")
    assert result_of("""
        import net
        x = np.ones(3, np.float32)
        results = [net.Model(file)(x).astype(float) for file in (None, "retrained/net.weights")]
        try:
            net.Model("net.onnx")
        except net.InputError as error:
            return [*results, error.cause]
    """) == [[1, 2, 3], [2, 4, 6], "net.onnx is damaged, or was packed for another build"]


@pytest.mark.parametrize("arch", ["x86-64", "aarch64"])
def test_auditwheel_agrees_with_the_tag(package, arch):
    pytest.importorskip("auditwheel")
    options = f"--as wheel {SIZES} --threads 2 --os linux --arch {arch}"
    (wheel,) = package(NETWORK, options).glob("*.whl")
    machine = arch.replace("-", "_")
    assert wheel.stem.endswith(f"-py3-none-manylinux2014_{machine}.manylinux_2_17_{machine}")
    verdict = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).split())
    assert any(f'platform tag: "manylinux_2_{x}_{machine}"' in verdict for x in (5, 12, 17))


@pytest.mark.parametrize(
    ("system", "tag", "library"),
    [
        ("windows", "win_amd64", "net-model.dll"),
        ("macos", "macosx_14_0_arm64", "libnet-model.dylib"),
    ],
)
def test_pip_takes_it_for_its_platform(package, system, tag, library):
    (wheel,) = package(NETWORK, f"--as wheel {SIZES} --os {system}").glob("*.whl")
    pip = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", "site", wheel]
    assert "not a supported wheel" in run(*pip, "--platform", "manylinux2014_x86_64", fails=True)
    run(*pip, "--platform", tag)
    assert Path("site/net", library).is_file()
