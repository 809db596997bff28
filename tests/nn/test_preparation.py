import pickle

import pytest
import torch
from torch.nn import functional as F

import tensorkiln as tk
from tensorkiln import nn


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv2d(4, 4, 3, padding=1)
        self.relu = torch.nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.conv(x)
        self.relu(y)
        y += x
        return F.dropout(self.relu(y), 0.5, self.training)


class Functional(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Block()
        self.filters = torch.nn.Parameter(torch.randn(6, 8, 1, 1))
        self.weight = torch.nn.Parameter(torch.randn(5, 6))

    def forward(self, x, mask=None, *, scale=2.0):
        x = torch.cat([self.block(x), 1 - x], dim=1)
        x = F.max_pool2d(F.silu(F.conv2d(x, self.filters, stride=2)), 2)
        x = F.interpolate(F.pad(x, (1, 1)), scale_factor=2.0).permute(0, 2, 3, 1)
        x = x.reshape(x.size(0), x.shape[1] * x.shape[2], -1)
        x = torch.add(x, x.mean(1, keepdim=True), alpha=2).where(x > 0, x**2 / scale)
        x = F.linear(F.leaky_relu(x, 0.2), self.weight)
        x = x if mask is None else x.masked_fill(mask, 0)
        first, second = x.split(3, dim=2)
        return {"y": F.softmax(first.flatten(1), dim=-1), "z": second.to(torch.float64)}


def sample():
    return torch.randn(2, 4, 8, 8)


def test_every_operation_becomes_a_module():
    original, x = Functional().eval(), sample()
    prepared = nn.prepare(original)
    seen = []
    for module in prepared.modules():
        if module is not prepared and module is not prepared.block.mode:
            module.register_forward_hook(lambda module, *_: seen.append(module))
    torch.testing.assert_close(prepared(x), original(x), rtol=0, atol=1e-4)
    assert len(set(seen)) == len(seen)
    assert " ".join(type(each).__name__ for each in seen) == (
        "Conv2d ReLU Add ReLU Subtract Concat DynamicConv2d Sigmoid Multiply CustomSiLU MaxPool2d "
        "Pad Interpolate Permute Reshape Mean Add Greater Pow Divide Where LeakyReLU DynamicLinear "
        "Split Flatten Softmax Cast"
    )


def test_the_copy_has_the_same_state_and_can_be_pickled_and_exported():
    original, x = Functional().eval(), sample()
    prepared = pickle.loads(pickle.dumps(nn.prepare(original)))
    assert prepared.state_dict().keys() == original.state_dict().keys()
    assert nn.prepare(original).weight is not original.weight
    got = tk.evaluate(tk.export(prepared, (x,)), {"x": x.numpy()})
    torch.testing.assert_close(
        [*map(torch.tensor, got.values())], [*original(x).values()], rtol=0, atol=1e-4
    )


def test_training_can_still_be_switched():
    prepared, x = pickle.loads(pickle.dumps(nn.prepare(torch.nn.Sequential(Block())))), sample()
    assert not torch.equal(prepared(x), prepared(x))
    prepared.eval()
    assert torch.equal(prepared(x), prepared(x))


def test_defaults_are_fixed_unless_an_example_says_otherwise():
    original, x, mask = Functional().eval(), sample(), torch.rand(5) > 0.5
    with pytest.raises(tk.InputError, match="prepared with mask=None"):
        nn.prepare(original)(x, mask)
    prepared = nn.prepare(original, {"x": x, "mask": mask, "scale": 3})
    torch.testing.assert_close(
        prepared(x, ~mask, scale=3), original(x, ~mask, scale=3), rtol=0, atol=1e-4
    )


class Branching(torch.nn.Module):
    def forward(self, x):
        return x + 1 if x.sum() > 0 else x


def test_a_child_that_cannot_be_traced_stays_whole():
    original, x = torch.nn.Sequential(Block(), Branching()).eval(), sample()
    with pytest.warns(match=r"1 cannot be traced at test_preparation\.py:\d+"):
        prepared = nn.prepare(original)
    assert {Branching, nn.Add} <= set(map(type, prepared.modules()))
    assert torch.equal(prepared(x), original(x))
    with pytest.raises(tk.ModelError, match=r"Branching cannot be traced .* child module"):
        nn.prepare(Branching())


class Variadic(torch.nn.Module):
    def forward(self, *tensors):
        return sum(tensors[1:], tensors[0])


def test_an_example_says_how_many_arguments_there_are():
    with pytest.raises(tk.ModelError, match=r"how many \*tensors"):
        nn.prepare(Variadic())
    x = sample()
    assert torch.equal(nn.prepare(Variadic(), (x, x))(x, -x), torch.zeros_like(x))


class Awkward(torch.nn.Module):
    def forward(self, x):
        wide = torch.softmax(x, 1, torch.float64).view(x.shape).to(x.dtype)
        rows = torch.cat(x.split(1)).view(-1), x.view(torch.int32), x.flatten(1, x.dim() - 2)
        return wide, torch.softmax(x, 1, torch.float64), x.size(0) > x, x.dtype == x.dtype, rows


def test_calls_that_no_module_can_take_stay_as_they_are():
    x = sample()
    torch.testing.assert_close(nn.prepare(Awkward())(x), Awkward()(x), rtol=0, atol=0)


def test_a_prepared_module_can_be_simulated():
    original, x = Functional().eval(), sample()
    direct, by_steps = nn.simulate(original, x), nn.simulate(nn.prepare(original), x)
    torch.testing.assert_close(direct(x), by_steps(x), rtol=0, atol=0)
    assert not torch.equal(direct(x)["z"], original(x)["z"])


def aliased(x):
    y = z = x * 2
    y += 1
    y *= x
    y -= 3
    return z * y


def through_a_view(x):
    y = x + 1
    row = y[0]
    row /= 4
    transposed = y.T
    transposed += 1
    return y


def sizes_are_no_aliases(x):
    rows = before = x.size(0)
    rows += 1
    return x * rows + before


def keeps_its_type(x):
    y = x.half()
    y += x
    return y


def asks_for_types(x):
    y = x * 2 if isinstance(x, torch.Tensor) else x
    return y[0] if isinstance(y, tuple) or not torch.is_tensor(y) else y


def module_of(function):
    return type("Net", (torch.nn.Module,), {"forward": lambda self, x: function(x)})()


@pytest.mark.parametrize(
    "function", [aliased, through_a_view, sizes_are_no_aliases, keeps_its_type, asks_for_types]
)
def test_python_means_what_it_means_without_tracing(function):
    x = torch.randn(3, 3)
    prepared = nn.prepare(module_of(function))
    for each in (prepared, nn.prepare(prepared)):
        torch.testing.assert_close(each(x), function(x), rtol=0, atol=0)


def test_a_wrong_guess_of_a_type_is_found():
    with pytest.raises(tk.ModelError, match="tests the type of a tuple"):
        nn.prepare(module_of(lambda x: x if isinstance(x.split(1), tuple) else -x))(sample())
    with pytest.raises(tk.ModelError, match="no longer computes what it did"):
        nn.prepare(module_of(lambda x: x if type(x) is torch.Tensor else -x), sample())


class Remembering(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.last = None

    def forward(self, x):
        self.last = x if self.last is None else x + self.last
        return self.last


def test_a_state_in_an_attribute_is_never_frozen():
    with pytest.raises(tk.ModelError, match=r"assigns to self\.last"):
        nn.prepare(Remembering())
    with pytest.warns(match=r"assigns to self\.last"):
        prepared = nn.prepare(torch.nn.Sequential(Remembering()), torch.ones(1))
    assert [prepared(torch.ones(1)).item() for _ in range(3)] == [1, 2, 3]
