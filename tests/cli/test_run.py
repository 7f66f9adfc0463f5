"""`hlocc run`: files in, files out, and the checks."""

import gzip
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from hlocc import pipeline
from hlocc.cli.comparison import Tolerance, compare

DIFFERENCE = """ENTRY main {
  x.1 = bf16[2,3] parameter(0)
  y.1 = bf16[2,3] parameter(1)
  d = bf16[2,3] subtract(x.1, y.1)
  n = s32[2,3] convert(d)
  ROOT t = (bf16[2,3], s32[2,3]) tuple(d, n)
}"""
X = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)
Y = np.full((2, 3), 8, ml_dtypes.bfloat16)


@pytest.fixture
def program(hlocc):
    Path("difference.hlo").write_text(DIFFERENCE)
    return "difference.hlo"


@pytest.mark.parametrize("name", ["softmax.hlo", "mlp.mlir", "diffusion.hlo"])
@pytest.mark.parametrize(
    "where", [(), ("--target", "gfx942", "--device", "emulator")], ids=["cpu", "emulator"]
)
def test_the_examples_pass_their_check(hlocc, examples, name, where):
    assert "check passed" in hlocc("run", examples / name, "--check", *where).out


def test_the_module_runs_as_a_command_on_standard_input(examples, tmp_path):
    x = np.random.default_rng(0).standard_normal((16, 1000), np.float32)
    np.save(tmp_path / "x.npy", x)
    command = [
        sys.executable,
        "-m",
        "hlocc",
        "run",
        "-",
        "-t",
        "cpu",
        "-i",
        "x.npy",
        "-o",
        "y.npy",
        "--timings",
    ]
    text = gzip.compress((examples / "softmax.hlo").read_bytes())
    done = subprocess.run(command, input=text, cwd=tmp_path, capture_output=True, check=True)
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), np.exp(x) / np.exp(x).sum(1, keepdims=True), rtol=1e-5
    )
    assert b"total" in done.stderr


@pytest.mark.parametrize(
    "save",
    [
        lambda: (
            (np.save("x.npy", X), np.save("y.npy", np.asfortranarray(Y.astype(">f8")))) and ["x.npy", "y.npy"]
        ),
        lambda: np.savez("in.npz", X, Y) or ["in.npz"],
        lambda: np.savez_compressed("in.npz", y=Y, x=X) or ["in.npz"],
        lambda: np.savez("in.npz", second_name=X, another=Y.astype(np.int64)) or ["in.npz"],
        lambda: safetensors.numpy.save_file({"arg10": Y, "arg9": X}, "in.bin") or ["in.bin"],
        lambda: safetensors.numpy.save_file({"y": Y, "x": X}, "in.bin") or ["in.bin"],
    ],
    ids=["npy", "npz", "npz by name", "npz in order", "safetensors by number", "safetensors by name"],
)
def test_inputs_reach_the_right_parameters(hlocc, program, save):
    hlocc("run", program, *(f"--input={path}" for path in save()), "--output", "out.npz")
    results = np.load("out.npz")
    np.testing.assert_array_equal(results["arr_0"].view(ml_dtypes.bfloat16), X - Y)
    np.testing.assert_array_equal(results["arr_1"], (X - Y).astype(np.int32))


def test_names_that_match_in_part_show_where_each_array_went(hlocc, program):
    np.savez("in.npz", weights=X, x=Y)
    assert "in.npz (weights) -> x.1\n  in.npz (x) -> y.1" in hlocc("run", program, "-i", "in.npz").err
    np.save("first.npy", X)
    for name, warns in (("x", True), ("y", False), ("other", False)):
        safetensors.numpy.save_file({name: Y}, "second")
        assert (
            f"second ({name}) -> y.1" in hlocc("run", program, "-i", "first.npy", "-i", "second").err
        ) == warns


def test_an_artifact_runs_and_writes_safetensors(hlocc, program):
    np.savez("in.npz", X, Y)
    hlocc("compile", program, "-t", "gfx1100", "-t", "cpu", "-o", "model.hlx")
    for device in ("cpu", "emulator"):
        hlocc("run", "model.hlx", "--device", device, "-i", "in.npz", "-o", f"{device}.safetensors")
        np.testing.assert_array_equal(safetensors.numpy.load_file(f"{device}.safetensors")["arr_0"], X - Y)
    assert "only for gfx1100, cpu" in hlocc("run", "model.hlx", "-t", "gfx90a", status=1).err


def test_random_inputs_follow_the_seed(hlocc, program):
    assert hlocc("run", program).out == hlocc("run", program).out != hlocc("run", program, "--seed", 1).out


def test_mistakes_are_one_message_and_write_nothing(hlocc, program):
    np.save("x.npy", X)
    np.save("row.npy", X[0])
    np.save("huge.npy", np.full((2, 3), 1e300))
    np.save("objects.npy", np.array([None]))
    safetensors.numpy.save_file({"left": X, "right": Y}, "unordered")
    Path("cut.npy").write_bytes(Path("x.npy").read_bytes()[:-3])
    for arguments, message in [
        ("-i x.npy", "takes 2 arguments (bf16[2,3], bf16[2,3]), but the input files hold 1 array"),
        ("-i x.npy -i row.npy", "argument 1 must be bf16[2,3], but row.npy has the shape [3]"),
        ("-i x.npy -i huge.npy", "values that do not fit"),
        ("-i objects.npy", "something other than arrays of numbers"),
        ("-i cut.npy", "cut.npy is damaged"),
        ("-i unordered", "safetensors keeps no order"),
        (f"-i {program}", "is not an .npy, .npz or safetensors file"),
        ("-i absent.npy", "cannot read absent.npy"),
        ("--target gfx9", "gfx9"),
        ("--platform tpu", "unknown platform"),
        ("--disable-passes nonsense", "the optional passes are"),
    ]:
        assert message in hlocc("run", program, "-o", "out.npz", *arguments.split(), status=1).err
    assert "one .npy for each" in hlocc("run", program, "-o", "out.npy", status=1).err
    assert "no folder" in hlocc("run", program, "-o", "absent/out.npz", status=1).err
    assert not list(Path().glob("out*"))


def test_the_flags_of_run_hlo_module(hlocc, program):
    flags = "--reference_platform=interpreter --iterations=2 --abs_error_bound=0.1 --rel_error_bound=0.1"
    np.savez("in.npz", X, Y)
    outcome = hlocc("run", program, "-i", "in.npz", "--platform=CPU", "--print_literals=true", *flags.split())
    assert "[[-8., -7., -6.],\n [-5., -4., -3.]]" in outcome.out and "check passed" in outcome.out
    assert "2 runs" in outcome.err
    assert (
        "against the cpu" in hlocc("run", program, "--platform=interpreter", "--reference_platform=cpu").out
    )


THREE_KERNELS = """sum { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[32,32] parameter(0)
  square = f32[32,32] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
  root = f32[32,32] OPCODE(square), metadata={source_file="model.py" source_line=12}
  ROOT y = f32[32,32] dot(root, x), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}"""


def test_a_failed_check_names_the_first_kernel_that_differs(hlocc, monkeypatch):
    def miscompile(module, context):
        for inst in module.entry.instructions:
            inst.opcode = "cosine" if inst.opcode == "sine" else inst.opcode
        module.entry.instructions = list(module.entry.instructions)

    monkeypatch.setitem(pipeline.PASSES, "cse", pipeline.Pass(miscompile, optional=True))
    Path("wrong.hlo").write_text(THREE_KERNELS.replace("OPCODE", "sine"))
    error = hlocc("run", "wrong.hlo", "--check", status=1).err
    assert "result 0: relative L2 error" in error
    assert "the first kernel that differs" in error and "root at model.py:12" in error


def test_find_nan_names_the_source_line(hlocc):
    Path("nan.hlo").write_text(THREE_KERNELS.replace("OPCODE", "sqrt"))
    assert "1,024 NaN" in hlocc("run", "nan.hlo").out
    assert "model.py:12" in hlocc("run", "nan.hlo", "--find-nan", status=1).err


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([0, 0], [1e-30, 0], False),
        ([1, np.nan], [1, 2], False),
        ([1, np.inf], [1, -np.inf], False),
        ([1e30, np.nan, np.inf], [1.00001e30, np.nan, np.inf], True),
        ([1, 0], [0, 0], False),
    ],
)
def test_agreement(actual, expected, agrees):
    assert compare(np.float32(actual), np.float32(expected), Tolerance()).agrees is agrees
