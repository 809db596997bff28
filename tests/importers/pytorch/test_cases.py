"""At every size in its range, a model gives what eager mode gives, or fails."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import tensorkiln as tk
from exports import Function, as_module, assert_same, eager, in_c, in_onnxruntime, operators
from tensorkiln.importers import pytorch


class Unary(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def sample(shape, n):
    return torch.randn([n if size == "n" else size for size in shape])


def compiled_for(function, shape, example, lo, hi):
    shapes = [{axis: "n" for axis, size in enumerate(shape) if size == "n"}]
    x = sample(shape, example)
    return tk.compile(Unary(function), args=x, dynamic_shapes=shapes, dims={"n": (lo, hi)})


def agrees(compiled, function, *args):
    assert_same(in_c(compiled, [x.numpy() for x in args]), eager(as_module(function), args))


def fails(compiled, *args):
    with pytest.raises(tk.InputError):
        compiled(*(x.numpy() for x in args))


def padded_to_a_window(x):
    if x.shape[-1] % 4:
        x = F.pad(x, (0, 4 - x.shape[-1] % 4), value=1)
    return x.unflatten(-1, (-1, 4)).mean(-1)


WEIGHT = torch.randn(2, 2, 5)
ORDINARY = {
    "one": (lambda x: x - x.mean(0) if x.shape[0] > 1 else x, ["n", 3], 1),
    "zero": (lambda x: x.sum(0) if x.shape[0] > 0 else x.new_ones(3), ["n", 3], 0),
    "threshold": (lambda x: x[:5] * 2 if x.shape[0] > 7 else x + 1, ["n"], 1),
    "slice": (lambda x: x[:9] + 1 if x.shape[0] < 10 else x + 1, ["n"], 1),
    "linear": (lambda x: F.interpolate(x, scale_factor=1.25, mode="linear"), [1, 2, "n"], 1),
    "nearest": (lambda x: F.interpolate(x, scale_factor=(1.2, 2.25)), [1, 2, "n", "n"], 1),
    "squeeze_of_a_quotient": (lambda x: x[:, ::8].squeeze(1).softmax(-1).flatten(), [3, "n"], 1),
    "window": (padded_to_a_window, [2, "n"], 1),
    "squeeze": (lambda x: x.squeeze().softmax(0).reshape(-1, 3), ["n", 1, 3], 1),
    "convolution": (lambda x: F.conv1d(x, WEIGHT, stride=2), [1, 2, "n"], 5),
    "max_pool1d": (lambda x: F.max_pool1d(x, 2), [1, 2, "n"], 2),
    "ceil_mode": (lambda x: F.max_pool2d(x, 3, 3, 1, ceil_mode=True), [1, 2, "n", "n"], 1),
    "dilated": (lambda x: F.max_pool1d(x, 2, 3, 1, 3, ceil_mode=True), [1, 2, "n"], 4),
    "average": (lambda x: F.avg_pool1d(x, 3, 3, 1, ceil_mode=True), [1, 2, "n"], 1),
    "chunk": (lambda x: torch.cat(x.chunk(3)[::-1]), ["n"], 1),
    "unfold": (lambda x: x.unfold(0, 4, 2), ["n"], 4),
    "rfft": (lambda x: torch.fft.rfft(x).abs(), [2, "n"], 1),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_every_size_agrees_with_eager_mode(name):
    function, shape, least = ORDINARY[name]
    compiled = compiled_for(function, shape, 8, least, 13)
    for n in range(least, 14):
        agrees(compiled, function, sample(shape, n))


@pytest.mark.parametrize("example", [0, 1])
def test_the_example_may_be_the_special_size(example):
    def function(x):
        return x.sum(0) * 2 if x.shape[0] > example else x.new_ones(3)

    compiled = compiled_for(function, ["n", 3], example, 0, 4)
    for n in range(5):
        agrees(compiled, function, torch.randn(n, 3))


@pytest.mark.parametrize("opset", [11, 21])
def test_both_sides_are_in_an_exported_model(opset):
    module = Unary(padded_to_a_window)
    model = tk.export(module, torch.randn(2, 8), dynamic_shapes=[{1: Dim.DYNAMIC}], opset=opset)
    onnx.checker.check_model(model, full_check=True)
    for x in (torch.randn(2, n) for n in (1, 4, 18, 5003)):
        assert_same(in_onnxruntime(model, [x.numpy()]), eager(module, (x,)))


def test_a_question_that_changes_nothing_leaves_no_branch():
    module = Unary(lambda x: (x.T.contiguous() if x.shape[0] != 1 else x[:1].T).relu())
    model = tk.export(module, torch.randn(5, 3), dynamic_shapes=[{0: "n"}])
    assert operators(model) == ["Transpose", "Relu"]


def test_two_sizes_may_be_compared():
    def function(a, b):
        return a.sum() if a.shape[0] > b.shape[0] else b.sum()

    shapes, dims = [({0: "a"}, {0: "b"})], {"a": (1, 4), "b": (1, 4)}
    args = torch.randn(2), torch.randn(3)
    compiled = tk.compile(Function(function), args=args, dynamic_shapes=shapes, dims=dims)
    for a, b in np.ndindex(4, 4):
        agrees(compiled, function, torch.randn(a + 1), torch.randn(b + 1))


def test_sizes_at_which_the_module_fails_leave_the_range():
    module = Unary(lambda x: F.conv1d(x, WEIGHT) + torch.arange(20.0)[: x.shape[2] - 4])
    model = tk.export(module, torch.randn(1, 2, 9), dynamic_shapes=[{2: "n"}])
    assert "If" not in operators(model)
    with pytest.raises(tk.ModelError, match=r"exported for n in 5\.\.24"):
        tk.compile(model, dims={"n": (1, 9)})


def test_sizes_at_which_the_module_fails_are_checked(caplog):
    def function(x):
        torch._check(x.shape[0] % 3 != 1)
        return x * 2

    compiled = compiled_for(function, ["n"], 6, 1, 9)
    for n in range(1, 10):
        fails(compiled, torch.randn(n)) if n % 3 == 1 else agrees(
            compiled, function, torch.randn(n)
        )
    assert not [x for x in caplog.records if x.name == "tensorkiln" and x.levelname == "WARNING"]


def test_a_size_that_would_change_the_rank_fails_and_is_announced(caplog):
    compiled = compiled_for(lambda x: x.squeeze(), ["n", 3], 1, 1, 4)
    agrees(compiled, torch.squeeze, torch.randn(4, 3))
    fails(compiled, torch.randn(1, 3))
    assert f"n != 1, at {__file__}" in caplog.text


def test_a_few_sizes_that_the_code_fixes_are_compiled_one_by_one():
    def function(x):
        return sum(x[k] * k for k in range(len(x)))

    compiled = compiled_for(function, ["n", 2], 3, 1, 4)
    for n in range(1, 5):
        agrees(compiled, function, torch.randn(n, 2))


def test_a_size_that_the_code_fixes_is_refused_with_the_line():
    def function(x):
        return torch.stack([row * k for k, row in enumerate(x.unbind())])

    with pytest.raises(tk.ModelError, match=r"'n' should vary.*enumerate\(x.unbind"):
        compiled_for(function, ["n", 2], 4, 1, 100)


def test_an_automatic_size_of_one_may_be_squeezed():
    x = torch.randn(3, 1, 1)
    model = tk.export(Unary(torch.squeeze), x, dynamic_shapes=[[Dim.AUTO] * 3])
    assert_same(in_onnxruntime(model, [x.numpy()]), [x.squeeze().numpy()])
    assert [size.dim_value for size in model.graph.input[0].type.tensor_type.shape.dim] == [0, 1, 1]


def test_the_example_decides_how_many_outputs_there_are():
    compiled = compiled_for(lambda x: x.chunk(3), ["n"], 4, 1, 12)
    agrees(compiled, lambda x: x.chunk(3), torch.randn(4))
    fails(compiled, torch.randn(9))


def test_an_automatic_size_is_not_fixed_in_silence(caplog):
    tk.export(nn.Linear(3, 2), torch.randn(4, 3), dynamic_shapes=[[Dim.AUTO] * 2])
    assert "fixes input_dim1" in caplog.text


def saved(module, args, shapes, folder):
    torch.export.save(torch.export.export(module, args, dynamic_shapes=shapes), folder / "net.pt2")
    return folder / "net.pt2"


@pytest.mark.parametrize("from_file", [False, True])
def test_derived_sizes_are_checked(from_file, tmp_path):
    def function(a, b):
        return a[::2] + b[1:]

    d = Dim("d", min=2, max=6)
    module, args = Function(function), (torch.randn(6), torch.randn(4))
    shapes = [({0: 2 * d}, {0: d + 1})]
    if from_file:
        compiled = tk.compile(saved(module, args, shapes, tmp_path))
    else:
        compiled = tk.compile(module, args=args, dynamic_shapes=shapes)
    agrees(compiled, function, torch.randn(12), torch.randn(7))
    fails(compiled, torch.randn(5), torch.randn(4))
    fails(compiled, torch.randn(6), torch.randn(5))


@pytest.mark.parametrize("kind", [Unary, Function])
def test_the_guards_of_a_file_are_checked(kind, tmp_path):
    def function(x):
        return x + 1 if x.shape[0] % 4 or int(x.shape[0] / 2) == 6 else x * 2

    shapes = [{0: Dim.AUTO}] if kind is Unary else [({0: Dim.AUTO},)]
    path = saved(kind(function), (torch.randn(7),), shapes, tmp_path)
    compiled = tk.compile(path, shapes={"x" if kind is Unary else "args_0": [(2, 20)]})
    agrees(compiled, function, torch.randn(18))
    fails(compiled, torch.randn(8))


def test_a_squeeze_in_a_file_does_not_take_one(tmp_path):
    shapes = [{0: Dim("n", min=1, max=4)}]
    compiled = tk.compile(saved(Unary(torch.squeeze), (torch.randn(3, 1, 2),), shapes, tmp_path))
    agrees(compiled, torch.squeeze, torch.randn(2, 1, 2))
    fails(compiled, torch.randn(1, 1, 2))


def test_an_integer_may_vary():
    def function(x, k):
        return x * k if k > 3 else x - k

    x = torch.randn(3)
    compiled = tk.compile(Function(function), args=(x, 5), dynamic_shapes=[(None, Dim.DYNAMIC)])
    for k in (0, 1, 3, 9):
        assert_same(in_c(compiled, [x.numpy(), np.array(k)]), [function(x, k).numpy()])


def at_most_two(x):
    count = x.sum().long().item()
    torch._check(count <= 2)
    return x * 2


def exactly_two(x):
    chosen = x[x > 0]
    torch._check(chosen.shape[0] == 2)
    return chosen.sum()


def asynchronous(x):
    torch._assert_async(x.sum() <= 2, "too many")
    return x + 1


def in_a_branch(x):
    return torch.cond(x[0] > 0, asynchronous, torch.sin, (x,))


@pytest.mark.parametrize("function", [at_most_two, exactly_two, asynchronous, in_a_branch])
def test_checks_on_data_are_kept(function):
    good, bad = torch.tensor([1.0, 0, 1]), torch.ones(3)
    model = tk.export(Unary(function), good)
    compiled = tk.compile(model)
    agrees(compiled, function, good)
    fails(compiled, bad)
    with pytest.raises(Exception, match="out of data bounds"):
        in_onnxruntime(model, [bad.numpy()])


def test_a_size_that_data_decides_is_not_squeezed_in_silence():
    def function(x):
        return x.nonzero().squeeze()

    compiled = tk.compile(Unary(function), args=torch.ones(3))
    agrees(compiled, function, torch.tensor([1.0, 0, 1]))
    fails(compiled, torch.tensor([0.0, 0, 1]))


def test_the_patches_are_for_the_pytorch_that_is_tested(monkeypatch):
    first, beyond = pytorch.SUPPORTED_RELEASES
    assert torch.__version__.startswith(f"{first}.")
    project = Path(__file__).parents[3] / "pyproject.toml"
    assert f'"torch>={first},<{beyond}"' in project.read_text()
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(f"{beyond}.0"))
    with pytest.raises(tk.UnsupportedError, match=f"needs PyTorch>={first},<{beyond}"):
        tk.export(nn.ReLU(), torch.randn(2))
