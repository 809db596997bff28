"""What surrounds the operators: inputs, outputs, sizes, states, branches, files and errors."""

import subprocess
import sys
from typing import NamedTuple

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.export import Dim

import tensorkiln as tk
from exports import Function, assert_same, check, eager, in_c, in_onnxruntime, operators
from tensorkiln.importers.pytorch import registry
from tensorkiln.rewrite import output


@pytest.fixture(autouse=True)
def fresh(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(registry, "_users", dict(registry._users))


def small_network():
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.Dropout()
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 2))


def names(values):
    return [value.name for value in values]


def test_a_module_compiles_for_inference_and_is_left_as_it_was():
    module, x = small_network(), torch.randn(2, 3, 8, 8)
    compiled = tk.compile(module, args=(x,))
    assert all(each.training for each in module.modules())
    assert_same(in_c(compiled, [x.numpy()]), eager(module.eval(), (x,)))


def test_layers_stay_whole_and_keep_their_names():
    model = check(small_network(), torch.randn(2, 3, 8, 8))
    whole = ["Conv", "BatchNormalization", "Relu", "GlobalAveragePool", "Reshape", "Gemm"]
    assert operators(model) == whole
    assert model.graph.node[0].name == "0/Conv"
    assert {"0.weight", "1.running_var", "6.bias"} <= {*names(model.graph.initializer)}


class Pair(NamedTuple):
    low: torch.Tensor
    high: torch.Tensor


class Nested(nn.Module):
    def forward(self, pair, count, *, extra, absent=None):
        total = pair[0] + pair[1] * count + extra["bias"]
        return {"total": total, "ends": Pair(total.min(), total.max()), "same": total, "no": None}


def test_keyword_and_nested_inputs_and_outputs_are_flattened():
    x = torch.randn(3)
    model = check(Nested(), [x, x], 3, kwargs={"extra": {"bias": x + 1}, "absent": None})
    assert names(model.graph.input) == ["pair_0", "pair_1", "extra_bias"]
    assert names(model.graph.output) == ["total", "ends_low", "ends_high", "same"]


def test_inputs_and_outputs_can_be_renamed():
    x = torch.randn(3)
    model = check(lambda a, b: (a, b + 1), x, x + 1, input_names=["p"], output_names=["q"])
    assert names(model.graph.input) == ["p", "args_1"]
    assert names(model.graph.output) == ["q", "output_1"]


class Ragged(nn.Module):
    def forward(self, x):
        batch, length, _ = x.shape
        steps = torch.arange(length)[None, :, None] / length
        return (x + steps).reshape(batch * length, 2, 2)[: length // 2 + 1].flip(0), x[:, -1]


@pytest.mark.parametrize("opset", [9, 21])
def test_sizes_vary_within_their_ranges(opset):
    shapes = {"x": {0: Dim("batch", min=1, max=4), 1: Dim("length", min=3, max=9)}}
    others = [(torch.randn(1, 3, 4),), (torch.randn(4, 9, 4),)]
    example = torch.randn(2, 5, 4)
    model = check(Ragged(), example, dynamic_shapes=shapes, others=others, as_c=True, opset=opset)
    sizes = model.graph.input[0].type.tensor_type.shape.dim
    assert [size.dim_param for size in sizes] == ["batch", "length", ""]
    with pytest.raises(tk.ModelError, match=r"exported for length in 3\.\.9"):
        tk.compile(model, dims={"length": (1, 20)})


def test_a_name_serves_for_a_dimension_even_if_its_example_is_one():
    module, x = small_network().eval(), torch.randn(3, 3, 8, 8)
    compiled = tk.compile(module, args=x[:1], dynamic_shapes=[{0: "n"}], dims={"n": (1, 3)})
    assert_same(in_c(compiled, [x.numpy()]), eager(module, (x,)))


@pytest.mark.parametrize("length", ["n", Dim("n", min=1, max=9)])
def test_a_module_that_tests_a_size_against_one_and_against_a_table(length):
    class Biased(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Parameter(torch.randn(16, 16, 3))

        def forward(self, x):
            n = x.shape[0]
            bias = self.table[:n, :n].permute(2, 0, 1)
            return (bias.contiguous() if n != 1 else bias) @ x

    module, shapes = Biased(), [{0: length}]
    compiled = tk.compile(module, args=torch.randn(5, 4), dynamic_shapes=shapes, dims={"n": (1, 9)})
    for x in (torch.randn(1, 4), torch.randn(9, 4)):
        assert_same(in_c(compiled, [x.numpy()]), eager(module, (x,)))


class Average(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(3))
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, x):
        self.total.mul_(self.scale).add_(x)
        return self.total * 2


def test_a_buffer_that_changes_is_a_state():
    module, x = Average(), torch.randn(3)
    model = tk.export(module, (x,))
    assert names(model.graph.input) == ["x", "total"]
    assert names(model.graph.output) == ["output", "total_next"]
    compiled = tk.compile(module, args=(x,))
    for _ in range(3):
        assert_same(in_c(compiled, [x.numpy()]), eager(module, (x,)))


def test_writes_are_seen_through_every_alias():
    def function(x):
        y = x * 2
        row, same = y[0], nn.functional.dropout(y, training=False)
        y += 1
        y[:, 1::2] = 7
        y.diagonal().neg_()
        same.mul_(3)
        y[y > 20] = 0
        return y, row

    check(function, torch.randn(4, 4), as_c=True)


def test_an_input_that_changes_is_also_an_output():
    def function(x):
        x[0] = 5
        return x.sum()

    model = tk.export(Function(function), (torch.zeros(2),))
    assert names(model.graph.output) == ["output", "args_0_next"]
    assert in_onnxruntime(model, [np.ones(2, np.float32)])[1].tolist() == [5, 1]


def test_tied_weights_are_stored_once():
    module = nn.Sequential(nn.Linear(20, 20, bias=False), nn.Linear(20, 20, bias=False))
    module[1].weight = module[0].weight
    assert len(check(module, torch.randn(2, 3, 20)).graph.initializer) == 1


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)

    def forward(self, x):
        return torch.cond(x.sum() > 0, lambda x: self.layer(x).relu(), lambda x: x.cos(), (x,))


def test_cond_is_an_if():
    x = torch.rand(2, 3)
    assert "If" in operators(check(Branching(), x, others=[(-x,)], as_c=True))


def test_while_loop_scan_and_map_are_loops():
    from torch._higher_order_ops import map, scan, while_loop

    def function(x):
        count, grown = while_loop(
            lambda n, y: y.sum() < 50, lambda n, y: (n + 1, y * 2), (torch.tensor(0), x)
        )
        last, sums = scan(lambda total, row: (total + row, total * row), torch.zeros(3), x)
        return count, grown, last, sums, map(lambda row: row.sin(), x)

    x = torch.rand(2, 3)
    assert operators(check(function, x, others=[(x + 20,)], as_c=True)).count("Loop") == 3


def test_sizes_may_depend_on_data():
    def function(x, count):
        n = count.item()
        torch._check(n >= 0)
        return x[x > 0] * 2, torch.ones(n), x.nonzero()

    others = [(-torch.rand(2, 3), torch.tensor(0))]
    check(function, torch.randn(2, 3), torch.tensor(4), others=others, as_c=True)


def test_an_automatic_size_of_one_may_broadcast():
    shapes = [([Dim.AUTO] * 2, [Dim.AUTO])]
    others = [(torch.randn(2, 1), torch.randn(7))]
    check(torch.add, torch.randn(5, 1), torch.randn(3), dynamic_shapes=shapes, others=others)


@torch.library.custom_op("tensorkiln_tests::halves", mutates_args=())
def halves(x: torch.Tensor, gain: float = 2.0) -> tuple[torch.Tensor, torch.Tensor]:
    return x.relu() * gain, x > 0


halves.register_fake(lambda x, gain=2.0: (torch.empty_like(x), torch.empty_like(x, dtype=bool)))


@pytest.mark.parametrize(
    "operator", [halves, "tensorkiln_tests::halves", torch.ops.tensorkiln_tests.halves.default]
)
def test_a_user_translates_an_operator(operator):
    tk.translation(operator)(lambda op, x, gain: [op.Relu(x) * gain, x > 0])
    check(lambda x: halves(x), torch.randn(5))


def test_a_translation_may_use_another_domain():
    @tk.translation(torch.ops.tensorkiln_tests.halves)
    def translate(op, x, gain):
        return op.custom("my.domain", "Halves", x, outputs=2, gain=gain)

    model = tk.export(Function(lambda x: halves(x, 3.0)), (torch.randn(5),))
    onnx.checker.check_model(model)
    assert operators(model) == ["Halves"]
    assert model.graph.output[1].type.tensor_type.elem_type == onnx.TensorProto.BOOL


def test_all_that_cannot_be_exported_is_listed_with_its_line():
    def function(x):
        y = halves(x)[0]
        z = torch.linalg.eigvalsh(y + 1)
        return torch.lgamma(z).exp()

    with pytest.raises(tk.UnsupportedError) as raised:
        tk.export(Function(function), (torch.randn(3, 3),))
    message, first = str(raised.value), function.__code__.co_firstlineno
    for offset, text in enumerate(["y = halves(x)[0]", "z = torch.linalg", "return torch.lg"], 1):
        assert f"{__file__}:{first + offset}: {text}" in message


def test_a_python_branch_on_data_is_explained(capsys):
    def function(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(tk.UnsupportedError, match=r"(?s)torch\.cond.*return x if x\.sum"):
        tk.export(Function(function), (torch.randn(3),))
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"args": None}, "needs example inputs"),
        ({"args": (torch.zeros(1, 5),)}, "cannot capture"),
        ({"opset": 8}, "from 9 to"),
        ({"output_names": ["a", "b"]}, "at most 1"),
        ({"input_names": ["a"], "output_names": ["a"]}, "both an input and an output"),
        ({"dynamic_shapes": [{1: "width"}]}, "width"),
        ({"module": torch.sin}, "not builtin_function"),
    ],
)
def test_bad_arguments_are_explained(options, message):
    with pytest.raises(tk.ModelError, match=message):
        tk.export(**{"module": nn.Linear(3, 2), "args": (torch.zeros(1, 3),), **options})


def test_weights_too_large_for_one_message_go_beside_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(output, "_MOST_INLINE_BYTES", 1000)
    module, x = nn.Linear(30, 30), torch.randn(1, 30)
    with pytest.raises(tk.ModelError, match="path="):
        tk.export(module, (x,))
    tk.export(module, (x,), path=tmp_path / "large.onnx")
    assert (tmp_path / "large.onnx.data").stat().st_size >= 3600
    assert_same(
        in_onnxruntime(onnx.load(tmp_path / "large.onnx"), [x.numpy()]), eager(module, (x,))
    )


def test_a_saved_program_serves_wherever_a_model_does(tensorkiln, tmp_path):
    module, x = small_network().eval(), torch.randn(3, 3, 8, 8)
    program = torch.export.export(module, (x[:2],), dynamic_shapes=[{0: Dim("n", min=1, max=4)}])
    path = tmp_path / "net.pt2"
    torch.export.save(program, path)
    want = eager(module, (x,))
    for source in (path, path.read_bytes(), program, program.run_decompositions()):
        assert_same(list(tk.evaluate(source, {"input": x.numpy()}).values()), want)
    assert_same(in_c(tk.compile(path), [x.numpy()]), want)
    tensorkiln("verify net.pt2")
    tensorkiln("optimize net.pt2 -o optimized.onnx")
    assert "opset 11" in tensorkiln("export net.pt2 -o net.onnx --opset 11").out
    assert_same(in_onnxruntime(onnx.load("net.onnx"), [x.numpy()]), want)
    assert "also an input" in tensorkiln("export net.pt2 -o net.pt2", status=2).err
    assert "no .pt2 file" in tensorkiln("export net.onnx -o other.onnx", status=2).err


def test_a_checkpoint_is_not_taken_for_a_program(tensorkiln):
    torch.save(nn.Linear(2, 2).state_dict(), "weights.pt")
    assert "torch.export.save" in tensorkiln("export weights.pt -o out.onnx", status=2).err
    assert "torch.export.save" in tensorkiln("compile weights.pt -o out", status=2).err


def test_pytorch_is_imported_only_when_it_is_used():
    code = "import sys, tensorkiln as tk; tk.export, tk.translation; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
