"""Export PyTorch's own OpInfo samples, run them, and compare with PyTorch.

python tests/opinfo/sweep.py --record sweep.json
"""

import argparse
import copy
import functools
import json
import logging
import random
import warnings
from collections import Counter
from pathlib import Path

import onnx
import onnx_ir
import torch
from torch.export import Dim
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

import tensorkiln as tk
from exports import Function, arrays, assert_same, in_c, in_onnxruntime, inputs_of
from opinfo.catalogue import CLASSIC
from tensorkiln.importers import ranges

# Functions whose operators have other names.
_OTHER_NAMES = {
    *("interpolate", "upsample_bilinear", "upsample_nearest", "logsigmoid", "unique"),
    *("dropout2d", "dropout3d", "__rsub__", "__rpow__", "__rmod__", "__rdiv__"),
    *("byte", "char", "short", "int", "long", "half", "float", "double"),
}
# Capturing has a fixed cost, so samples go through in groups until one fails.
_GROUP = 40


def is_classic(info):
    name = info.name.removeprefix("nn.functional.").replace(".", "_")
    return name in CLASSIC or name in _OTHER_NAMES


def infos(classic=True, dtype=torch.float32):
    usable = (x for x in op_db if dtype in x.supported_dtypes("cpu"))
    return {x.full_name: x for x in usable if is_classic(x) == classic}


def samples_of(info, limit=None, dtype=torch.float32):
    samples = list(info.sample_inputs("cpu", dtype, requires_grad=False))
    if limit and len(samples) > limit:
        samples = random.Random(info.full_name).sample(samples, limit)
    return [((sample.input, *sample.args), sample.kwargs) for sample in samples]


def _real(x):
    return torch.view_as_real(x.resolve_conj()) if x.is_complex() else x


def _as_module(info, samples):
    """A module that makes every call, with all their tensors as its inputs."""
    leaves, structure = pytree.tree_flatten(samples, is_leaf=lambda x: isinstance(x, torch.Size))

    def calls(*tensors):
        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        results = [info.op(*args, **kwargs) for args, kwargs in structure.unflatten(filled)]
        return pytree.tree_map_only(torch.Tensor, _real, results)

    return Function(calls), tuple(filter(torch.is_tensor, leaves))


def _varying(tensors):
    """Every axis that is as long as the first or the last axis of the first tensor."""
    lengths = {*tensors[0].shape[:1], *tensors[0].shape[-1:]}
    return tuple([Dim.AUTO if size in lengths else None for size in x.shape] for x in tensors)


def _resized(tensors, model, sizes):
    """The tensors stretched, so that their values stay in order and in the function's domain."""
    resized = []
    for x, declared in zip(tensors, model.graph.input, strict=True):
        for axis, dim in enumerate(declared.type.tensor_type.shape.dim):
            if (size := sizes.get(dim.dim_param)) is not None and x.shape[axis]:
                x = x.index_select(axis, torch.arange(size) * x.shape[axis] // max(size, 1))
        resized.append(x)
    return tuple(resized)


def _other_sizes(model):
    """Each size at its smallest, at 1 and at its largest, and then all of them together."""
    stated = ranges.recorded(onnx_ir.from_proto(model))
    bounds = {name: (lo, min(hi or lo + 9, lo + 9)) for name, (lo, hi) in stated.items()}
    choices = [
        {name: min((lo, max(lo, 1), lo + 2, hi)[k], hi) for name, (lo, hi) in bounds.items()}
        for k in range(4)
    ]
    alone = [{name: size} for each in choices for name, size in each.items()]
    return bounds, [dict(x) for x in dict.fromkeys(tuple(x.items()) for x in (*alone, *choices))]


def _trial(info, samples, opset=21, as_c=False, dynamic=False):
    module, tensors = _as_module(info, samples)
    shapes = [_varying(tensors)] if dynamic and tensors else None
    try:
        model = tk.export(module, copy.deepcopy(tensors), opset=opset, dynamic_shapes=shapes)
    except tk.Error as error:
        return "refused", str(error)
    onnx.checker.check_model(model, full_check=True)
    bounds, others = _other_sizes(model)
    run = functools.partial(in_onnxruntime, model)
    if as_c:
        for x, declared in zip(tensors, model.graph.input, strict=True):
            for size, dim in zip(x.shape, declared.type.tensor_type.shape.dim, strict=True):
                if (name := dim.dim_param) in bounds:
                    bounds[name] = (bounds[name][0], max(bounds[name][1], size))
        try:
            run = functools.partial(in_c, tk.compile(model, dims=bounds, max_size=4096))
        except tk.UnsupportedError as error:
            return "refused", str(error)
    is_unspecified = "empty" in info.name or any(
        x.op_type.startswith(("Random", "Multinomial"))
        for x in onnx_ir.from_proto(model).graph.all_nodes()
    )

    def compare(got, want):
        # Inputs that the call changes come last.
        got = got[: len(want)]
        assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
        if not is_unspecified:
            assert_same(got, want)

    compare(run(inputs_of(tensors)), arrays(module(*copy.deepcopy(tensors))))
    stops = []
    for sizes in others:
        resized = _resized(tensors, model, sizes)
        try:
            want = arrays(module(*copy.deepcopy(resized)))
        except (RuntimeError, IndexError, ValueError, AssertionError):
            continue
        try:
            got = run(inputs_of(resized))
        except Exception as error:
            stops.append(f"at {sizes}: {error}")
            continue
        try:
            compare(got, want)
        except AssertionError as error:
            return "wrong", f"at {sizes}: {error}"
    if stops:
        return "stopped", stops[-1]
    return "unspecified" if is_unspecified else "matched", ""


def _outcome(info, samples, **options):
    try:
        with warnings.catch_warnings(action="ignore"):
            return _trial(info, samples, **options)
    except Exception as error:
        return "wrong", f"{type(error).__name__}: {error}"


def outcomes(info, samples, **options):
    """For each sample a verdict and a reason.

    "unspecified" is random or uninitialised. "stopped" matches, but for some size at which the
    model fails and PyTorch does not. "only in C" differs at some size in ONNX Runtime alone.
    """
    # The cases of several samples' sizes would multiply.
    most = 1 if options.get("dynamic") else _GROUP
    if 0 < len(samples) <= most:
        verdict, reason = _outcome(info, samples, **options)
        is_peers = verdict == "wrong" and options.get("dynamic") and not options.get("as_c")
        if is_peers and _outcome(info, samples, **options | {"as_c": True})[0] == "matched":
            verdict = "only in C"
        if verdict == "matched" or len(samples) == 1:
            shown = pytree.tree_map_only(torch.Tensor, lambda x: f"T{list(x.shape)}", samples[:1])
            return [(verdict, reason and f"{reason} {shown}")] * len(samples)
    step = most if len(samples) > most else 5 if len(samples) > 10 else 1
    groups = (samples[start : start + step] for start in range(0, len(samples), step))
    return [each for group in groups for each in outcomes(info, group, **options)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="run these, even if the record has them")
    parser.add_argument("--record", type=Path, help="resume from this file, and keep it current")
    parser.add_argument("--retry", action="store_true", help="run again what did not all match")
    parser.add_argument("--others", action="store_true", help="take the operators not listed")
    parser.add_argument("--c", action="store_true", help="run as C, not in ONNX Runtime")
    parser.add_argument("--dynamic", action="store_true", help="let sizes vary, and try several")
    parser.add_argument("--opset", type=int, default=21)
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--limit", type=int, help="samples for each operator")
    options = parser.parse_args()
    logging.getLogger("tensorkiln").setLevel(logging.ERROR)
    is_resumed = options.record and options.record.exists()
    record = json.loads(options.record.read_text()) if is_resumed else {}
    dtype = getattr(torch, options.dtype)
    table = infos(not options.others, dtype)
    done = {
        name
        for name, x in record.items()
        if not options.retry or not {"wrong", "refused", "stopped"} & {*x}
    }
    for name in options.names or [name for name in table if name not in done]:
        samples = samples_of(table[name], options.limit, dtype)
        how = {"opset": options.opset, "as_c": options.c, "dynamic": options.dynamic}
        results = outcomes(table[name], samples, **how)
        record[name] = Counter(verdict for verdict, _ in results)
        for verdict, reason in {verdict: x for verdict, x in results if x}.items():
            print(name, record[name][verdict], verdict, " ".join(reason.split()), flush=True)
        if options.record:
            options.record.write_text(json.dumps(record))
    print(len(record), "functions:", dict(sum(map(Counter, record.values()), Counter())))


if __name__ == "__main__":
    main()
