"""`torch.export` programs, and tensors in hlocc's own Python interface."""

import gc

import numpy as np
import pytest
import torch
from pytorch.comparing import assert_same
from torch import nn

import hlocc
from hlocc.cli import main
from hlocc.errors import UnsupportedError, UsageError


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(20, 16), nn.BatchNorm1d(8)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)

    def forward(self, tokens, scale):
        return {
            "hidden": self.norm(self.layer(self.embedding(tokens))).mT * scale,
            "count": (tokens > 5).sum(),
        }


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(4))

    def forward(self, x):
        self.total += x
        return self.total * 2, torch.rand_like(x)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_an_exported_program(device, modules):
    model, tokens = Model().eval(), torch.randint(20, (2, 8))
    executable = hlocc.compile(torch.export.export(model, (tokens, 3)))
    assert_same(
        [torch.from_dlpack(x).cpu() for x in executable(tokens.to(device))], list(model(tokens, 3).values())
    )
    hidden, count = map(np.asarray, executable(tokens + 20))
    assert np.isnan(hidden).all() and count == np.iinfo(np.int64).min


def test_a_pt2_file_on_the_command_line(tmp_path, monkeypatch):
    model, x = nn.Sequential(nn.Linear(6, 4), nn.Softmax(-1)), torch.randn(2, 6)
    torch.export.save(torch.export.export(model, (x,)), tmp_path / "model.pt2")
    monkeypatch.chdir(tmp_path)
    for line in (
        "compile model.pt2 -t cpu -t gfx942 -o model.hlx",
        "compile model.pt2 -t cpu --emit c -o library",
        "inspect model.pt2 -t gfx942 --html report.html",
        "opt model.pt2",
    ):
        monkeypatch.setattr("sys.argv", ["hlocc", *line.split()])
        try:
            main()
        except SystemExit as end:
            assert not end.code
    assert (tmp_path / "library" / "model.h").exists()
    for device in "cpu", "emulator":
        assert_same([torch.from_dlpack(hlocc.load("model.hlx")(x, device=device)[0])], [model(x)])


def test_a_changed_buffer_is_donated_state():
    x = torch.ones(4)
    executable = hlocc.compile(torch.export.export(Counter(), (x,)))
    _, noise, state = executable(x, torch.zeros(4))
    address = state.address
    doubled, other_noise, new_state = executable(x, state, donate=True)
    assert np.asarray(doubled).tolist() == [4] * 4 and new_state.address == address
    assert not np.array_equal(noise, other_noise)
    with pytest.raises(UsageError, match="was donated"):
        executable(x, state)


def test_dynamic_sizes_become_those_of_the_example():
    x = torch.randn(3, 4)
    program = torch.export.export(nn.Flatten(0), (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}])
    with pytest.warns(UserWarning, match="example inputs"):
        assert hlocc.compile(program, "cpu").results[0].shape == (12,)


def test_an_op_without_a_lowering_is_named():
    with pytest.raises(UnsupportedError, match=r"cannot compile aten\.nonzero"):
        hlocc.compile(torch.export.export(Function(lambda x: x.nonzero()), (torch.ones(3),)), "cpu")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool, torch.complex64, torch.float8_e4m3fn])
def test_dlpack_in_both_directions(dtype, device):
    x = torch.randn(19, device=device).relu().to(dtype)[1:].view(3, 6)
    executable = hlocc.compile(torch.export.export(Function(lambda x: x.mT.contiguous()), (x.cpu().clone(),)))
    [result] = executable(x)
    shared, address = torch.from_dlpack(result), result.address
    assert (shared.data_ptr(), shared.dtype, shared.device) == (address, dtype, x.device)
    assert torch.from_dlpack(result, copy=True).data_ptr() != address
    del result
    gc.collect()
    executable(torch.zeros_like(x))
    assert torch.equal(shared.to(torch.complex64), x.mT.to(torch.complex64))
    strided = x.cpu().mT.contiguous().mT
    assert torch.equal(
        torch.from_dlpack(executable(strided)[0]).to(torch.complex64), shared.to(torch.complex64)
    )
    with pytest.raises(UsageError, match="argument 0 must be"):
        executable(x[:2])
