"""The benchmark programs on each AMD chip: right on the emulator, readable by LLVM's tools, free of spills."""

import functools
import re
import shutil
import subprocess

import accuracy
import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from gpu_kernels import CHIPS
from workloads import WORKLOADS

import hlocc
from hlocc.runtime.emulated.hip import EmulatedHip
from hlocc.targets import parse_target
from hlocc.toolchain.resources import kernel_resources

_QUICK = {
    ("softmax", "gfx90a"),
    ("layernorm_grad", "gfx1030"),
    ("graph_messages", "gfx1201"),
    ("nbody", "gfx950"),
}


def _cases(chips):
    for name in WORKLOADS:
        for chip in chips:
            yield pytest.param(name, chip, marks=[] if (name, chip) in _QUICK else [pytest.mark.slow])


def _cast(tree, source, dtype):
    return jax.tree.map(lambda x: x.astype(dtype) if x.dtype == source else x, tree)


def _lower(function, args):
    return jax.jit(function, keep_unused=True).lower(*args)


def _on_emulator(executable, args):
    return [np.asarray(result) for result in executable(*jax.tree.leaves(args), device="emulator")]


@functools.cache
def _problem(name, dtype):
    """The program, its inputs, XLA's results for them widened, and how far XLA itself is from those."""
    function, args = WORKLOADS[name]("tiny")
    function, args = getattr(function, "gradients", function), _cast(args, np.float32, dtype)
    wide = np.float64 if dtype == np.float32 else np.float32
    with jax.enable_x64(wide == np.float64), jax.default_matmul_precision("highest"):
        expected = [np.asarray(x) for x in jax.tree.leaves(jax.jit(function)(*_cast(args, dtype, wide)))]
    own = list(map(accuracy.deviation, jax.tree.leaves(jax.jit(function)(*args)), expected))
    return _lower(function, args), args, expected, own


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("name", "chip"), list(_cases(CHIPS)))
def test_results_agree_with_xla(name, chip, dtype):
    lowered, args, expected, own = _problem(name, dtype)
    results = _on_emulator(hlocc.compile(lowered, target=chip), args)
    verdict = accuracy.judge(list(map(accuracy.deviation, results, expected)), own)
    assert verdict.passed, verdict


@pytest.mark.parametrize(("name", "chip"), list(_cases(["gfx942", "gfx1030", "gfx1100"])))
def test_results_do_not_depend_on_the_order_of_waves(name, chip, monkeypatch):
    lowered, args, _, _ = _problem(name, np.float32)
    executable = hlocc.compile(lowered, target=chip, deterministic=True)
    outcomes = []
    for order in ("forward", "reverse"):
        monkeypatch.setattr(EmulatedHip, "order", order)
        outcomes.append(_on_emulator(executable, args))
    for forward, backward in zip(*outcomes):
        np.testing.assert_array_equal(forward, backward)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("chip", CHIPS)
def test_a_matmul_of_several_tiles(chip, dtype):
    rng = np.random.default_rng(0)
    a, b = (rng.integers(-3, 4, shape).astype(dtype) for shape in ((300, 200), (200, 272)))
    lowered = _lower(functools.partial(jnp.matmul, preferred_element_type=np.float32), (a, b))
    (product,) = _on_emulator(hlocc.compile(lowered, target=chip), (a, b))
    np.testing.assert_array_equal(product, a.astype(np.float32) @ b.astype(np.float32))


@pytest.mark.parametrize("size", ["tiny", "gpu"])
@pytest.mark.parametrize(("name", "chip"), list(_cases(["gfx942", "gfx1100"])))
def test_no_kernel_spills(name, chip, size):
    executable = hlocc.compile(_lower(*WORKLOADS[name](size, blank=True)), target=chip)
    used = {kernel.name: kernel_resources(kernel, parse_target(chip)) for kernel in executable.kernels}
    assert {name: each for name, each in used.items() if each.spilled_registers or each.scratch_bytes} == {}


def _tool(name, option, binary):
    if not shutil.which(f"llvm-{name}-22"):
        pytest.skip(f"llvm-{name}-22 is not installed")
    done = subprocess.run(
        [f"llvm-{name}-22", *option.split(), "-"], input=binary, capture_output=True, check=True
    )
    assert not done.stderr
    return done.stdout.decode()


@pytest.mark.parametrize("dialect", ["stablehlo", "hlo"])
@pytest.mark.parametrize(("name", "chip"), list(_cases(["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])))
def test_llvms_tools_read_every_code_object(name, chip, dialect):
    lowered = _problem(name, np.float32)[0]
    text = lowered.as_text() if dialect == "stablehlo" else lowered.compiler_ir("hlo").as_hlo_text()
    kernels = hlocc.compile(text, target=chip, fill_constants=True).kernels
    assert kernels
    for binary, symbol in {kernel.binary: kernel.name for kernel in kernels}.items():
        headers = _tool("readelf", "--file-header --dyn-syms --notes", binary)
        assert re.search(rf"Flags: .*{chip}", headers)
        assert f"{symbol}.kd" in headers
        assert not re.search(r" UND \S", headers)
        listing = _tool("objdump", "--disassemble", binary)
        assert "s_endpgm" in listing
        assert ".long" not in listing


SCATTER_ADD = """
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT sum = f32[] add(a, b) }
ENTRY main {
  table = f32[5000,8] parameter(0)
  places = s32[9000,1] parameter(1)
  updates = f32[9000,8] parameter(2)
  ROOT result = f32[5000,8] scatter(table, places, updates), update_window_dims={1}, inserted_window_dims={0},
    scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=add
}"""


@pytest.mark.parametrize("chip", ["gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"])
def test_scatter_add_uses_the_hardwares_atomic(chip):
    kernels = hlocc.compile(SCATTER_ADD, target=chip).kernels
    listing = "".join(_tool("objdump", "--disassemble", kernel.binary) for kernel in kernels)
    assert "global_atomic_add_f32" in listing
    assert "cmpswap" not in listing
