import shlex
import tomllib

from docs.blocks import ROOT
from docs.fragments import run_statements, save_encoder, shell
from harness import ints

save_encoder("model.onnx")
ids = ints([3, 1, 4])


def installs(script):
    """These commands make the environment that runs this test, so they are only rehearsed."""
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"][
        "optional-dependencies"
    ]
    for line in script.splitlines():
        match shlex.split(line, comments=True):
            case ["make", target]:
                shell(shlex.join(["make", "--dry-run", "-C", str(ROOT), target]))
            case ["pip", "install", wanted]:
                assert set(wanted.removeprefix(".[").removesuffix("]").split(",")) <= set(extras)
            case _:
                raise AssertionError(line)


def encodes(fragment):
    given = "static int64_t ids[MODEL_IDS_CAPACITY]; static float hidden[MODEL_HIDDEN_CAPACITY];"
    run_statements(fragment, "out", given)
