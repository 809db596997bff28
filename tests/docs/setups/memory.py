import onnx

from convnets import separable
from docs.fragments import shell
from harness import model_of

onnx.save(model_of(*separable(1)), "model.onnx")


def is_printed(text):
    command = "tensorkiln compile model.onnx -o build --target portable --max-ram 32K 2>&1"
    assert text in shell(command, status=1)
