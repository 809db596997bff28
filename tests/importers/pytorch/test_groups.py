"""The operators by which a mixture of experts counts its rows and multiplies them."""

import pytest
import torch

import tensorkiln as tk
from exports import Function, check


@pytest.mark.parametrize("limits", [(0, 7), (-2, 3.5), (0, 0)])
def test_histc(limits):
    x = torch.tensor([0, 7, 3.5, 3, 3, -2, 9, 1, 6.0])
    check(Function(lambda x: torch.histc(x, 8, *limits)), x, others=[(torch.full((9,), 2.0),)])


@pytest.mark.slow
def test_grouped_mm_with_an_empty_group():
    def product(x, w, ends):
        return torch._grouped_mm(x.bfloat16(), w.bfloat16(), ends).float()

    x, w = torch.randint(-3, 4, (6, 8)).float(), torch.randint(-3, 4, (3, 8, 16)).float()
    args = x, w, torch.tensor([2, 2, 6], dtype=torch.int32)
    got = tk.compile(Function(product), args=args)(*(each.numpy() for each in args))
    assert torch.equal(torch.from_numpy(got), product(*args))
