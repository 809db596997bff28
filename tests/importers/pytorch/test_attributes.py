"""What a module keeps between calls is a state, or makes no difference, or is refused."""

import pytest
import torch
from torch import nn

import tensorkiln as tk
from exports import assert_same, check, eager, in_c


class Cache:
    def __init__(self):
        self.total = torch.ones(3)


class Net(nn.Module):
    def __init__(self, step):
        super().__init__()
        self.step, self.inner = step, nn.Module()
        self.inner.register_buffer("kept", torch.full((3,), 2.0))
        self.register_buffer("last", torch.full((3,), 3.0))
        self.h, self.pair, self.cache = torch.ones(3), (torch.ones(3), torch.zeros(3)), Cache()
        self.lazy, self.count, self.history = None, 0, []

    def forward(self, x):
        return self.step(self, x)


def assigned(self, x):
    self.h = self.h * 0.5 + x
    return self.h


def in_place(self, x):
    self.h[1:].add_(x[1:])
    return self.h * 2


def delayed_twice(self, x):
    oldest, newer = self.pair
    self.pair = newer, x
    return oldest


def in_an_object(self, x):
    self.cache.total = self.cache.total + x
    return self.cache.total * x


def old_buffer(self, x):
    old, self.last = self.last, x
    return old


def inner_buffer(self, x):
    self.inner.kept = self.inner.kept + x
    return self.inner.kept * 2


def only_written(self, x):
    self.lazy = self.h = self.seen = x * 2
    self.last.add_(x)
    return self.lazy + self.last


def cached(self, x):
    if self.lazy is None:
        self.lazy = torch.arange(3) * self.last
    return x + self.lazy


@pytest.mark.parametrize(
    "step",
    [
        assigned,
        in_place,
        delayed_twice,
        in_an_object,
        old_buffer,
        inner_buffer,
        only_written,
        cached,
    ],
)
def test_calls_in_a_row_agree_with_eager_mode(step):
    module = Net(step)
    members, buffers = dict(vars(module)), [name for name, _ in module.named_buffers()]
    compiled = tk.compile(module, args=torch.randn(3))
    assert vars(module).keys() == members.keys()
    assert all(getattr(module, name) is value for name, value in members.items())
    assert [name for name, _ in module.named_buffers()] == buffers
    for x in torch.randn(4, 3):
        assert_same(in_c(compiled, [x.numpy()]), eager(module, (x,)))


def begins_as_none(self, x):
    previous, self.lazy = x if self.lazy is None else self.lazy, x
    return x - previous


def counted(self, x):
    self.count += 1
    return x if self.count < 100 else -x


def appended(self, x):
    self.history.append(x)
    return self.history[-4] if len(self.history) > 3 else x


def growing(self, x):
    self.h = torch.cat([self.h, x])
    return self.h.sum()


OUTSIDE = torch.zeros(3)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (begins_as_none, "self.lazy"),
        (counted, "self.count"),
        (appended, "self.history"),
        (growing, "self.h` is a state"),
        (lambda _, x: OUTSIDE.add_(x) * 2, "no attribute"),
    ],
)
def test_any_other_memory_is_refused(step, message):
    module = Net(step)
    with pytest.raises(tk.UnsupportedError, match=message):
        tk.export(module, torch.randn(3))
    assert (module.lazy, module.count, module.history) == (None, 0, [])


def test_a_recurrent_layer_keeps_its_state_and_its_length_varies():
    class Stream(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.hidden = nn.LSTM(2, 3), (torch.randn(1, 1, 3), torch.randn(1, 1, 3))

        def forward(self, x):
            y, self.hidden = self.lstm(x, self.hidden)
            return y

    module, options = Stream(), {"dynamic_shapes": [{0: "n"}], "dims": {"n": (1, 30)}}
    compiled = tk.compile(module, args=torch.randn(4, 1, 2), **options)
    for x in (torch.randn(n, 1, 2) for n in (30, 1, 5)):
        assert_same(in_c(compiled, [x.numpy()]), eager(module, (x,)))


def test_a_module_s_own_way_into_eval_mode_is_taken_on_a_copy():
    class Merging(nn.Linear):
        def train(self, mode=True):
            if mode != self.training:
                self.weight.data += -1 if mode else 1
            return super().train(mode)

    module, x = Merging(3, 2), torch.randn(1, 3)
    compiled = tk.compile(module, args=x)
    assert tk.verify(module, args=x, against="pytorch")
    assert module.training
    assert_same(in_c(compiled, [x.numpy()]), eager(module.eval(), (x,)))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.spectral_norm])
def test_a_weight_that_a_hook_computes_is_no_state(norm):
    assert len(check(norm(nn.Linear(3, 3)), torch.randn(2, 3)).graph.input) == 1


def test_a_closure_over_a_module_in_training_mode_drops_nothing():
    class Own(torch.nn.Dropout):
        def train(self, mode=True):
            return super().train(mode)

    dropout = Own(0.5)
    module = type("Net", (torch.nn.Module,), {"forward": lambda self, x: dropout(x) + 1})()
    module.dropout, x = dropout, torch.ones(64)
    assert (tk.compile(module, args=(x,))(x.numpy()) == 2).all()
    assert tk.verify(module, args=(x,)) and dropout.training
