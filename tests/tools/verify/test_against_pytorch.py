import pytest

import tensorkiln as tk
from tensorkiln.importers.pytorch import registry

torch = pytest.importorskip("torch")


class Smoother(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.dropout = torch.nn.Linear(4, 4), torch.nn.Dropout()
        self.register_buffer("level", torch.full((4,), 0.5))

    def forward(self, x, *, gain):
        y = torch.nn.functional.gelu(self.dropout(self.dense(x)))
        self.level.mul_(0.9).add_(y.mean(0))
        return {"y": y * gain + self.level, "peak": y.amax()}


def verified(module, **options):
    examples = {"args": (torch.ones(3, 4),), "kwargs": {"gain": torch.ones(4)}}
    shapes = {"x": {0: "n"}, "gain": None}
    return tk.verify(module, **examples, dynamic_shapes=shapes, dims={"n": (1, 5)}, **options)


@pytest.fixture
def rough_gelu(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})

    @tk.translation("aten::gelu")
    def gelu(op, x, approximate):
        return op.Gelu(x, approximate="tanh")


def test_a_module_is_compared_with_itself_and_left_as_it_was():
    module = Smoother()
    verdict = verified(module)
    assert verdict.summary == "PASS against onnxruntime and pytorch"
    assert {x.sizes["n"] for x in verdict.trials if x.against == "pytorch"} == {1, 2, 3, 4, 5}
    assert module.training and module.level.tolist() == [0.5] * 4


def test_only_pytorch_sees_a_wrong_translation(rough_gelu):
    module = torch.nn.GELU()
    assert tk.verify(module, args=(torch.ones(99),)).summary == "FAIL against pytorch"


def test_a_file_is_run_by_pytorch(tensorkiln, request):
    torch.export.save(torch.export.export(torch.nn.GELU(), (torch.ones(99),)), "net.pt2")
    assert "PASS against pytorch" in tensorkiln("verify net.pt2 --against pytorch").out
    request.getfixturevalue("rough_gelu")
    printed = tensorkiln("verify net.pt2 --per-node", status=1)
    assert "FAIL against pytorch" in printed.out and "the export differs" in printed.err


def test_a_module_that_tracing_misreads_fails():
    class TwoFaced(torch.nn.Module):
        def forward(self, x):
            return x + torch.compiler.is_exporting()

    assert tk.verify(TwoFaced(), args=(torch.ones(3),)).summary == "FAIL against pytorch"


def test_an_input_that_is_changed_in_place_is_compared():
    class Doubler(torch.nn.Module):
        def forward(self, x, steps):
            return x.mul_(2).sum() + steps

    verdict = tk.verify(Doubler(), args=(torch.ones(3), 4), against="pytorch")
    assert verdict and len(verdict.trials[0].outputs) == 2
