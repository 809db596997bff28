"""The examples at the end of each `--help`."""

EXAMPLES = {
    "": [
        "inspect model.onnx --html report.html",
        "verify model.onnx",
        "compile model.onnx -o out --dim seq=1..512",
    ],
    "compile": [
        "compile model.onnx -o out --dim seq=1..512",
        "compile kws.onnx -o out --target cortex-m4 --max-ram 64K --testbench",
        "compile decoder.onnx -o out --state present=past --dim length=0..256",
    ],
    "run": [
        "run model.onnx --inputs in.npz -o out.npz",
        "run out --inputs in.npz",
    ],
    "verify": [
        "verify model.onnx --dim seq=1..512",
        "verify model.onnx --inputs in.npz --per-node --sanitize",
    ],
    "bench": [
        "bench model.onnx --dim seq=128 --against onnxruntime,openvino",
        "bench kws.onnx --target cortex-m55 --per-kernel",
    ],
    "inspect": [
        "inspect model.onnx",
        "inspect model.onnx --dim seq=128 --profile --html report.html",
        "inspect int8.onnx --float model.onnx --data samples.npz --html report.html",
    ],
    "optimize": [
        "optimize model.onnx -o smaller.onnx --opset 23",
        "optimize model.onnx -o smaller.onnx --explain layer_norm",
    ],
    "quantize": [
        "quantize model.onnx --data samples.npz -o int8.onnx",
        "quantize model.onnx --data samples.npz -o mixed.onnx --min-sqnr 30",
    ],
    "export": ["export program.pt2 -o model.onnx --opset 18"],
    "ops": ["ops --missing", "ops --plugin mine.py"],
    "patterns": ["patterns", "patterns layer_norm"],
    "targets": ["targets --json"],
    "cache": ["cache --clear"],
}


def epilog(command: str = "") -> str:
    # The backspace tells the formatter not to wrap this paragraph.
    lines = [f"  tensorkiln {example}" for example in EXAMPLES.get(command, ())]
    return "\n".join(["\b", "Examples:", *lines]) if lines else ""
