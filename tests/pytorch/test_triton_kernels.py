"""Users' Triton kernels inside `torch.compile`. Without a GPU they run on the AMD emulator."""

import pytest
import torch
import triton
import triton.language as tl
from pytorch.comparing import assert_same, compiled


@pytest.fixture(autouse=True)
def some_gpu(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("HLOCC_TARGET", "gfx942")
        monkeypatch.setenv("HLOCC_DEVICE", "emulator")
        monkeypatch.setattr("torch.utils._triton.has_triton", lambda: True)  # or Dynamo knows no kernels


@triton.autotune([triton.Config({"BLOCK": 16}, num_warps=1), triton.Config({"BLOCK": 64})], key=[])
@triton.jit
def add_rows(x, total, doubled, row_stride, column_stride, columns, scale, BLOCK: tl.constexpr):
    row, column = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, place = column < columns, row * columns + column
    values = tl.load(x + row * row_stride + column * column_stride, mask=inside)
    tl.store(total + place, tl.load(total + place, mask=inside) + scale * values, mask=inside)
    tl.store(doubled + place, 2 * values, mask=inside)


def test_a_kernel_is_compiled_with_the_ops_around_it(device, modules):
    def step(x, total):
        x, doubled = x.sin().T, torch.empty_like(total)
        rows, columns = x.shape
        grid = lambda meta: (rows, triton.cdiv(columns, meta["BLOCK"]))  # noqa: E731
        add_rows[grid](x, total, doubled, *x.stride(), columns, 0.5)
        return doubled + 1

    ours = compiled(step)
    for columns in (40, 23):
        x, total = torch.randn(columns, 3, device=device), torch.randn(3, columns, device=device)
        expected = [2 * x.sin().T + 1, total + 0.5 * x.sin().T]
        assert_same([ours(x, total), total], expected)
    assert len(modules) == 2
